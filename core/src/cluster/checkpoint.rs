//! How far a service has got in one shard, and which replica reads it.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Address, Position};

/// A service's state in one shard. Its owner writes it with compare-and-set before it starts any
/// event that it has read. So a replica that has lost the shard can start nothing more.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// The replica that reads the shard, or did when it died.
    pub owner: Option<SmolStr>,
    /// No owner has read beyond this position.
    pub read_to: Position,
    /// The events up to `read_to` that are not settled, in order.
    pub unsettled: Vec<Range>,
    /// How many events those are.
    pub unsettled_count: u64,
}

/// Events that follow each other in their shard, and are all unsettled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(Position, Position, u32)", into = "(Position, Position, u32)")]
pub(crate) struct Range {
    first: Position,
    last: Position,
    /// How many owners died while they held them.
    deaths: u32,
}

impl From<(Position, Position, u32)> for Range {
    fn from((first, last, deaths): (Position, Position, u32)) -> Self {
        Self { first, last, deaths }
    }
}

impl From<Range> for (Position, Position, u32) {
    fn from(range: Range) -> Self {
        (range.first, range.last, range.deaths)
    }
}

impl Checkpoint {
    pub fn key(service: &str, shard: &Address) -> String {
        format!("checkpoint.{shard}.{}", Address::word(service))
    }

    /// Every event up to this position is settled.
    pub fn settled_to(&self) -> Position {
        self.unsettled.first().map_or(self.read_to, |range| range.first.saturating_sub(1))
    }

    /// Makes `replica` the owner. If another still was, that one has died with what it held.
    pub fn take_over(&mut self, replica: &SmolStr) {
        let earlier = self.owner.replace(replica.clone());
        if earlier.is_some_and(|earlier| earlier != *replica) {
            for range in &mut self.unsettled {
                range.deaths = range.deaths.saturating_add(1);
            }
        }
    }
}

/// The unsettled events of a shard, as its owner tracks them.
pub(crate) struct Unsettled {
    /// The last position that this owner has read.
    cursor: Position,
    read_to: Position,
    /// What earlier owners left, and this one has yet to read again.
    inherited: VecDeque<Range>,
    inherited_count: u64,
    held: BTreeMap<Position, Held>,
    /// How many events this owner has read, settled ones included.
    events_read: u64,
}

struct Held {
    /// Positions may have gaps, so only this number tells whether two events are neighbours.
    number: u64,
    deaths: u32,
}

impl Unsettled {
    pub fn resume(checkpoint: &Checkpoint) -> Self {
        Self {
            cursor: checkpoint.settled_to(),
            read_to: checkpoint.read_to,
            inherited: checkpoint.unsettled.iter().copied().collect(),
            inherited_count: checkpoint.unsettled_count,
            held: BTreeMap::new(),
            events_read: 0,
        }
    }

    /// The position after which to read next.
    pub fn cursor(&self) -> Position {
        self.cursor
    }

    /// Whether events that an earlier owner had read are still to come.
    pub fn is_catching_up(&self) -> bool {
        !self.inherited.is_empty()
    }

    /// Takes in the next event that was read. Gives the number of its holders that died, or `None`
    /// if an earlier owner settled it.
    pub fn admit(&mut self, position: Position) -> Option<u32> {
        self.cursor = position;
        self.events_read += 1;
        let deaths = if position > self.read_to {
            self.read_to = position;
            self.inherited.clear();
            0
        } else {
            self.inherit(position)?
        };
        self.held.insert(position, Held { number: self.events_read, deaths });
        Some(deaths)
    }

    fn inherit(&mut self, position: Position) -> Option<u32> {
        // Such ranges were trimmed away.
        while self.inherited.pop_front_if(|range| range.last < position).is_some() {}
        let range = self.inherited.front_mut().filter(|range| range.first <= position)?;
        let deaths = range.deaths;
        if range.last == position {
            self.inherited.pop_front();
        } else {
            range.first = position + 1;
        }
        self.inherited_count = self.inherited_count.saturating_sub(1);
        Some(deaths)
    }

    pub fn settle(&mut self, position: Position) {
        self.held.remove(&position);
    }

    pub fn checkpoint(&self, owner: Option<SmolStr>) -> Checkpoint {
        let mut unsettled = Vec::<Range>::new();
        let mut next_number = 0;
        for (&position, &Held { number, deaths }) in &self.held {
            match unsettled.last_mut() {
                Some(range) if number == next_number && deaths == range.deaths => {
                    range.last = position;
                }
                _ => unsettled.push(Range { first: position, last: position, deaths }),
            }
            next_number = number + 1;
        }
        unsettled.extend(&self.inherited);
        let inherited_count = if self.inherited.is_empty() { 0 } else { self.inherited_count };
        let unsettled_count = self.held.len() as u64 + inherited_count;
        Checkpoint { owner, read_to: self.read_to, unsettled, unsettled_count }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_owner_gets_just_what_was_left_unsettled_with_its_deaths() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let shard = Vec::from_iter((1..200).filter(|_| random.u8(..3) > 0));
            // The deaths of each event that is not settled. An event that was never read has `None`.
            let mut expected = BTreeMap::from_iter(shard.iter().map(|&at| (at, None::<u32>)));
            let mut stored = Checkpoint::default();
            for owner in 0..8 {
                let (owner, dies) = (SmolStr::from(owner.to_string()), random.bool());
                stored.take_over(&owner);
                let mut unsettled = Unsettled::resume(&stored);
                let start = unsettled.cursor();
                for &position in shard.iter().filter(|&&at| at > start).take(random.usize(..60)) {
                    let due = expected.get_mut(&position).map(|deaths| *deaths.get_or_insert(0));
                    assert_eq!(unsettled.admit(position), due, "seed {seed}, at {position}");
                    if due.is_some() && random.bool() {
                        unsettled.settle(position);
                        expected.remove(&position);
                    }
                }
                stored = unsettled.checkpoint(dies.then_some(owner));
                assert_eq!(stored.unsettled_count as usize, expected.values().flatten().count());
                expected.values_mut().flatten().for_each(|deaths| *deaths += u32::from(dies));
            }
        }
    }

    #[test]
    fn neighbours_share_a_range_however_far_apart_their_positions_are() {
        let mut unsettled = Unsettled::resume(&Checkpoint::default());
        for position in [10, 20, 30, 40] {
            unsettled.admit(position);
        }
        unsettled.settle(30);
        let json = serde_json::to_string(&unsettled.checkpoint(None).unsettled).unwrap();
        assert_eq!(json, "[[10,20,0],[40,40,0]]");
    }
}
