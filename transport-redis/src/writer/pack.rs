//! Packing a round's messages into entries, for streams that exist.

use std::collections::BTreeMap;

use foldhash::HashMap;
use redis::Cmd;

use super::{
    Place, Write,
    parcel::{Packed, Parcel},
    round::Writer,
};
use crate::{
    connection::{arguments_of, command},
    expiry,
    hub::Hub,
    names::{Family, shard_of},
    script,
    wire::{self, Batch},
};

const MOST_ENTRY_BYTES: usize = 64 * 1024;

/// A shard's number and the count, or `None` for a stream that is no shard.
type Shard = Option<(u16, u16)>;

impl Writer {
    /// The write's shard, or `None` if its stream is not known to exist.
    pub fn shard_of(&self, family: &Family, write: &Write) -> Option<Shard> {
        match (*self.families.get(family)?, write.key()) {
            (_, None) => Some(None),
            (0, Some(_)) => None,
            (shards, Some(key)) => Some(Some((shard_of(key, shards), shards))),
        }
    }

    pub fn pack(&mut self) -> Parcel {
        let mut by_place = HashMap::<_, BTreeMap<Shard, Vec<usize>>>::default();
        for (position, write) in self.round.iter().enumerate().filter(|(_, write)| !write.has_ended)
        {
            let shard = match &write.place {
                Place::Events(family) => self.shard_of(family, write),
                _ => Some(None),
            };
            if let Some(shard) = shard {
                by_place.entry(&write.place).or_default().entry(shard).or_default().push(position);
            }
        }
        let mut parcel = Parcel::default();
        for (place, shards) in by_place {
            let mut entries = Vec::new();
            for (shard, positions) in shards {
                let (key, stream) = (key_of(&self.hub, place, shard), parcel.streams.len());
                let mut positions = &positions[..];
                while !positions.is_empty() {
                    let (writes, bytes, command) =
                        next_entry(&self.hub, &self.round, &mut positions, &key, &mut self.batch);
                    entries.push((Packed { stream, writes, bytes, command: 0 }, command));
                }
                if matches!(place, Place::Replies(_)) && !self.hub.publishes_replies() {
                    self.hub.expiries.extend(&key, expiry::REPLIES);
                }
                parcel.streams.push(key);
            }
            self.add_entries(&mut parcel, place, entries);
        }
        if let replicas @ 1.. = self.replicas_needed() {
            let limit = self.hub.identity.settings.publish_timeout.as_millis() as u64 / 2 + 1;
            parcel.pipeline.add_command(command!("WAIT", replicas, limit));
        }
        parcel
    }

    fn add_entries(&self, parcel: &mut Parcel, place: &Place, entries: Vec<(Packed, Cmd)>) {
        // A reply or a hand-over lets another entry be settled, so a full Redis must take it.
        let is_forced = self.has_made_room
            && match place {
                Place::Events(family) => matches!(family, Family::HandOver(..)),
                Place::Requests(..) => false,
                Place::Replies(_) => !self.hub.publishes_replies(),
            };
        // Close to its limit, Redis may refuse one entry and take the next. A dialect has no keys.
        let is_transaction = matches!(place, Place::Events(_))
            && entries.len() > 1
            && self.hub.peer().is_none()
            && !is_forced;
        if is_forced {
            // After a NOSCRIPT the whole pipeline would be sent again, with the other entries.
            parcel.pipeline.add_command(script::load());
        }
        if is_transaction {
            parcel.pipeline.add_command(command!("MULTI"));
            let first = parcel.pipeline.len();
            parcel.transactions.push(first..first + entries.len());
        }
        for (entry, add) in entries {
            let command = parcel.pipeline.len();
            parcel.pipeline.add_command(if is_forced {
                let arguments = Vec::from_iter(arguments_of(&add).skip(2));
                script::call("add", &parcel.streams[entry.stream], arguments)
            } else {
                add
            });
            parcel.entries.push(Packed { command, ..entry });
        }
        if is_transaction {
            parcel.pipeline.add_command(command!("EXEC"));
        }
    }
}

/// Takes the writes of one entry from the front of `positions`. Gives them, its size and its command.
fn next_entry(
    hub: &Hub,
    round: &[Write],
    positions: &mut &[usize],
    key: &str,
    batch: &mut Batch,
) -> (Vec<usize>, usize, Cmd) {
    let first = &round[positions[0]];
    let (count, bytes, command) = match &first.alone {
        Some(alone) => (1, first.size(), Cmd::clone(alone)),
        None => {
            batch.clear();
            for write in positions.iter().take(hub.config.batch).map(|&position| &round[position]) {
                if batch.count() > 0 && batch.bytes().len() + write.size() > MOST_ENTRY_BYTES {
                    break;
                }
                write.encode(batch);
            }
            (batch.count(), batch.bytes().len(), add_entry(hub, &first.place, key, batch))
        }
    };
    let (taken, rest) = positions.split_at(count);
    *positions = rest;
    (taken.to_vec(), bytes, command)
}

fn key_of(hub: &Hub, place: &Place, shard: Shard) -> String {
    match (place, shard) {
        (Place::Events(family), Some((shard, of))) => hub.names.family(family).shard(shard, of),
        (Place::Events(family), None) => hub.names.family(family).stream().into(),
        (Place::Requests(subject, target), _) => hub.names.requests(subject, target.as_deref()),
        (Place::Replies(replica), _) => hub.names.replies(replica),
    }
}

fn add_entry(hub: &Hub, place: &Place, key: &str, batch: &Batch) -> Cmd {
    let mut command = Cmd::with_capacity(10, key.len() + batch.bytes().len() + 80);
    command.arg("XADD").arg(key).arg((!matches!(place, Place::Replies(_))).then_some("NOMKSTREAM"));
    command.arg("*").arg(wire::BATCH).arg(batch.bytes());
    if matches!(place, Place::Requests(..)) {
        command.arg(wire::REPLY_TO).arg(&*hub.identity.replica);
        // Each node of a cluster has a clock of its own.
        command.arg(
            hub.clock.now().filter(|_| !hub.servers.is_cluster()).map(|now| (wire::SENT_AT, now)),
        );
    }
    command
}
