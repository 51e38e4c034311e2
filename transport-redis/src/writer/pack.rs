//! Packing a round's messages into entries, for streams that exist.

use std::collections::BTreeMap;

use foldhash::HashMap;
use redis::Cmd;

use super::{
    pipeline::{PackedEntry, RoundPipeline},
    round::Writer,
    write::{Destination, Encoding, Write},
};
use crate::{
    connection::{arguments_of, command},
    names::Topic,
    script::{self, Call},
    shared::Shared,
    slot::shard_of,
    upkeep::expiry,
    wire::{self, Batch},
};

const MOST_ENTRY_BYTES: usize = 64 * 1024;

/// A shard's number and the count, or `None` for a stream that is no shard.
type Shard = Option<(u16, u16)>;

impl Writer {
    /// The write's shard, or `None` if its stream is not known to exist.
    pub fn shard_of(&self, topic: &Topic, write: &Write) -> Option<Shard> {
        match (*self.topics.get(topic)?, write.key()) {
            (_, None) => Some(None),
            (0, Some(_)) => None,
            (shards, Some(key)) => Some(Some((shard_of(key, shards), shards))),
        }
    }

    pub fn pack(&mut self) -> RoundPipeline {
        let mut by_destination = HashMap::<_, BTreeMap<Shard, Vec<usize>>>::default();
        for (position, write) in self.round.iter().enumerate().filter(|(_, write)| !write.has_ended)
        {
            let shard = match &write.destination {
                Destination::Events(topic) => self.shard_of(topic, write),
                _ => Some(None),
            };
            if let Some(shard) = shard {
                by_destination
                    .entry(&write.destination)
                    .or_default()
                    .entry(shard)
                    .or_default()
                    .push(position);
            }
        }
        let mut pipeline = RoundPipeline::default();
        for (destination, shards) in by_destination {
            let mut entries = Vec::new();
            for (shard, positions) in shards {
                let (key, stream) =
                    (key_of(&self.shared, destination, shard), pipeline.streams.len());
                let mut positions = &positions[..];
                while !positions.is_empty() {
                    let (writes, bytes, command) = next_entry(
                        &self.shared,
                        &self.round,
                        &mut positions,
                        &key,
                        &mut self.batch,
                    );
                    entries.push((PackedEntry { stream, writes, bytes, command: 0 }, command));
                }
                if matches!(destination, Destination::Replies(_)) {
                    self.upkeep.expiries.extend(&key, expiry::REPLIES);
                }
                pipeline.streams.push(key);
            }
            self.add_entries(&mut pipeline, destination, entries);
        }
        if let replicas @ 1.. = self.replicas_needed() {
            let limit = self.shared.identity.settings.publish_timeout.as_millis() as u64 / 2 + 1;
            pipeline.commands.add_command(command!("WAIT", replicas, limit));
        }
        pipeline
    }

    fn add_entries(
        &self,
        pipeline: &mut RoundPipeline,
        destination: &Destination,
        entries: Vec<(PackedEntry, Cmd)>,
    ) {
        // A reply or a hand-over lets another entry be settled, so a full Redis must take it.
        let is_forced = self.has_made_room
            && match destination {
                Destination::Events(topic) => matches!(topic, Topic::HandOver(..)),
                Destination::Replies(_) => true,
                Destination::Requests(..) | Destination::Channel(_) => false,
            };
        // Close to its memory limit Redis may refuse one entry and take the next, which would
        // reorder a key's events. Only events in batches have keys.
        let is_batch =
            |entry: &PackedEntry| matches!(self.round[entry.writes[0]].encoding, Encoding::Batch);
        let is_transaction = matches!(destination, Destination::Events(_))
            && entries.len() > 1
            && is_batch(&entries[0].0)
            && !is_forced;
        if is_forced {
            // The script is loaded first. A NOSCRIPT would have the whole pipeline sent again,
            // which would write its other entries twice.
            pipeline.commands.add_command(script::load());
        }
        if is_transaction {
            pipeline.commands.add_command(command!("MULTI"));
            let first = pipeline.commands.len();
            pipeline.transactions.push(first..first + entries.len());
        }
        for (entry, add) in entries {
            let command = pipeline.commands.len();
            pipeline.commands.add_command(if is_forced {
                Call::new("force_add")
                    .key("stream", &pipeline.streams[entry.stream])
                    .list("xadd_arguments", Vec::from_iter(arguments_of(&add).skip(2)))
                    .build()
            } else {
                add
            });
            pipeline.entries.push(PackedEntry { command, ..entry });
        }
        if is_transaction {
            pipeline.commands.add_command(command!("EXEC"));
        }
    }
}

/// Takes the writes of one entry from the front of `positions`. Returns them, with the entry's size
/// and its command.
fn next_entry(
    shared: &Shared,
    round: &[Write],
    positions: &mut &[usize],
    key: &str,
    batch: &mut Batch,
) -> (Vec<usize>, usize, Cmd) {
    let first = &round[positions[0]];
    let (count, bytes, command) = match &first.encoding {
        Encoding::Command(command) => (1, first.size(), Cmd::clone(command)),
        Encoding::Batch => {
            batch.clear();
            for write in
                positions.iter().take(shared.config.batch).map(|&position| &round[position])
            {
                if batch.count() > 0 && batch.bytes().len() + write.size() > MOST_ENTRY_BYTES {
                    break;
                }
                write.add_to(batch);
            }
            (batch.count(), batch.bytes().len(), add_entry(shared, &first.destination, key, batch))
        }
    };
    let (taken, rest) = positions.split_at(count);
    *positions = rest;
    (taken.to_vec(), bytes, command)
}

fn key_of(shared: &Shared, destination: &Destination, shard: Shard) -> String {
    match (destination, shard) {
        (Destination::Events(topic), Some((shard, of))) => {
            shared.keys.topic(topic).shard(shard, of)
        }
        (Destination::Events(topic), None) => shared.keys.topic(topic).stream().into(),
        (Destination::Requests(subject, target), _) => {
            shared.keys.requests(subject, target.as_deref())
        }
        (Destination::Replies(address), _) => shared.keys.replies(address),
        (Destination::Channel(name), _) => name.to_string(),
    }
}

fn add_entry(shared: &Shared, destination: &Destination, key: &str, batch: &Batch) -> Cmd {
    let mut command = Cmd::with_capacity(10, key.len() + batch.bytes().len() + 80);
    command.arg("XADD").arg(key);
    if !matches!(destination, Destination::Replies(_)) {
        command.arg("NOMKSTREAM");
    }
    command.arg("*").arg(wire::BATCH).arg(batch.bytes());
    if matches!(destination, Destination::Requests(..)) {
        command.arg(wire::REPLY_TO).arg(&*shared.identity.replica);
        // Each node of a cluster has a clock of its own, and we follow only one.
        if !shared.servers.is_cluster()
            && let Some(now) = shared.clock.now()
        {
            command.arg(wire::SENT_AT).arg(now);
        }
    }
    command
}
