//! The messages of one address, and the groups that read them.

use std::{
    collections::{BTreeMap, VecDeque, vec_deque},
    sync::Arc,
};

use foldhash::HashMap;
use postroad_core::broker::{Capacity, Frame, GroupState, Outcome, Position, Received, Stored};
use tokio::{sync::Notify, time::Instant};

/// Tells one app's connections from another's.
pub(crate) type LinkId = u64;

#[derive(Default)]
pub(crate) struct Log {
    messages: VecDeque<Stored>,
    latest_position: Position,
    pub groups: HashMap<String, Group>,
    /// Rung when there is something new to read or fetch.
    pub has_news: Arc<Notify>,
    /// Rung when a group has fetched.
    pub was_fetched: Arc<Notify>,
    /// A group fell behind and did not catch up soon, so senders do not wait for it until it has.
    pub has_slow_group: bool,
}

#[derive(Default)]
pub(crate) struct Group {
    /// Every message up to this position has been fetched.
    pub cursor: Position,
    /// Messages to fetch again, with how often each has been.
    returned: BTreeMap<Position, u32>,
    held: BTreeMap<Position, Hold>,
    /// No hold runs out before this.
    first_expiry: Option<Instant>,
    /// The link of each subscription, by the subscription's id.
    pub readers: HashMap<u64, LinkId>,
    /// The reader that last got messages, if it has others to take turns with.
    pub last_served: Option<u64>,
}

struct Hold {
    link: LinkId,
    deliveries: u32,
    until: Instant,
}

impl Log {
    pub fn append(&mut self, frame: Frame, now: u64) {
        self.latest_position += 1;
        self.messages.push_back(Stored::new(self.latest_position, now, frame));
    }

    pub fn after(&self, position: Position) -> vec_deque::Iter<'_, Stored> {
        self.messages.range(index_after(&self.messages, position)..)
    }

    pub fn read(&self, after: Position, capacity: Capacity) -> Vec<Stored> {
        let mut bytes = 0;
        let has_room = |message: &&Stored| {
            let had_room = bytes < capacity.bytes;
            bytes += message.frame.size();
            had_room
        };
        self.after(after).take(capacity.messages).take_while(has_room).cloned().collect()
    }

    pub fn last(&self) -> Position {
        self.messages.back().map_or(0, |message| message.position)
    }

    pub fn trim(&mut self, up_to: Position) {
        self.messages.drain(..index_after(&self.messages, up_to));
        for group in self.groups.values_mut() {
            group.returned.retain(|&position, _| position > up_to);
        }
    }

    pub fn delete(&mut self, position: Position) {
        if let Ok(index) = self.messages.binary_search_by_key(&position, |it| it.position) {
            self.messages.remove(index);
        }
    }

    /// Gives a reader its share of what the group has to offer, or `None` if it is not in the group.
    pub fn fetch(
        &mut self,
        group: &str,
        reader: u64,
        capacity: Capacity,
        until: Instant,
    ) -> Option<Vec<Received>> {
        let group = self.groups.get_mut(group)?;
        let link = *group.readers.get(&reader)?;
        group.expire_holds();
        let mut unread = self.messages.range(index_after(&self.messages, group.cursor)..);
        let share = (group.returned.len() + unread.len()).div_ceil(group.readers.len().max(1));
        let (mut fetched, mut bytes) = (Vec::with_capacity(share.min(capacity.messages)), 0);
        while fetched.len() < share.min(capacity.messages) && bytes < capacity.bytes {
            let (message, deliveries) = if let Some((position, before)) = group.returned.pop_first()
            {
                let found = self.messages.binary_search_by_key(&position, |it| it.position);
                // It was trimmed while a reader held it.
                let Ok(index) = found else { continue };
                (&self.messages[index], before + 1)
            } else if let Some(message) = unread.next() {
                group.cursor = message.position;
                (message, 1)
            } else {
                break;
            };
            bytes += message.frame.size();
            group.held.insert(message.position, Hold { link, deliveries, until });
            group.first_expiry.get_or_insert(until);
            fetched.push(Received::new(message.clone(), deliveries));
        }
        if !fetched.is_empty() && group.readers.len() > 1 {
            group.last_served = Some(reader);
        }
        Some(fetched)
    }

    pub fn state_of(&self, group: &str) -> Option<GroupState> {
        let group = self.groups.get(group)?;
        let oldest =
            [group.held.keys().next(), group.returned.keys().next()].into_iter().flatten().min();
        Some(GroupState {
            settled_to: oldest.map_or(group.cursor, |position| position - 1),
            in_flight: (group.held.len() + group.returned.len()) as u64,
            unread: self.after(group.cursor).len() as u64,
        })
    }

    /// How many messages the slowest group that has readers has yet to fetch.
    pub fn longest_queue(&self) -> u64 {
        let read = self.groups.values().filter(|group| !group.readers.is_empty());
        read.map(|group| self.latest_position.saturating_sub(group.cursor)).max().unwrap_or(0)
    }
}

impl Group {
    pub fn starting_after(cursor: Position) -> Self {
        Self { cursor, ..Self::default() }
    }

    /// A group of the same name that was made after a loss of data has none of the old readers.
    pub fn has_reader(&self, reader: u64) -> bool {
        self.readers.contains_key(&reader)
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn extend(&mut self, position: Position, link: LinkId, until: Instant) {
        if let Some(hold) = self.held.get_mut(&position).filter(|hold| hold.link == link) {
            hold.until = until;
        }
    }

    pub fn settle(&mut self, position: Position, link: LinkId, outcome: Outcome) {
        if let std::collections::btree_map::Entry::Occupied(hold) = self.held.entry(position)
            && hold.get().link == link
        {
            let deliveries = hold.remove().deliveries;
            if outcome == Outcome::Released {
                self.returned.insert(position, deliveries);
            }
        }
    }

    /// Ends a subscription. With a link's last one, all that the link held goes to the others.
    pub fn leave(&mut self, subscription: u64) {
        if let Some(link) = self.readers.remove(&subscription)
            && !self.readers.values().any(|other| *other == link)
        {
            self.take_back(|hold| hold.link == link);
        }
    }

    fn expire_holds(&mut self) {
        let now = Instant::now();
        if self.first_expiry.is_some_and(|expiry| expiry <= now) {
            self.take_back(|hold| hold.until <= now);
            self.first_expiry = self.held.values().map(|hold| hold.until).min();
        }
    }

    fn take_back(&mut self, is_over: impl Fn(&Hold) -> bool) {
        let ended = self.held.extract_if(.., |_, hold| is_over(hold));
        self.returned.extend(ended.map(|(position, hold)| (position, hold.deliveries)));
    }
}

fn index_after(messages: &VecDeque<Stored>, position: Position) -> usize {
    messages.partition_point(|message| message.position <= position)
}
