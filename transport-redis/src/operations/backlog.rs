//! Counting a service's backlog in one topic.
//!
//! Redis counts entries, and an entry holds 1 to 64 events, so every entry has to be looked at. Unread
//! entries do not change, so a process that counts again looks only at the two ends.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use postroad_core::{Result, transport::Backlog};

use crate::{
    connection::Servers,
    names::Topic,
    registry,
    script::{Call, results},
    shared::Shared,
    wire::EntryId,
};

/// So many events follow the chunk before, up to the entry `last`.
struct Chunk {
    last: EntryId,
    events: u64,
}

type ChunksByStream = HashMap<String, VecDeque<Chunk>>;

/// Counts backlogs, and remembers the unread entries that it has counted, by topic and service.
#[derive(Default)]
pub(crate) struct BacklogCounter(Mutex<HashMap<(Topic, String), Count>>);

struct Count {
    /// How many connections had been dialled. After a reconnect Redis may have lost entries.
    dials: u64,
    chunks: ChunksByStream,
}

results! {
    struct Positions {
        /// Redis's time, in Unix milliseconds.
        now: u64,
        positions: Vec<Position>,
    }
}

results! {
    /// Where a service stands in one stream.
    struct Position {
        stream: String,
        last_read: EntryId,
        oldest_pending: Option<EntryId>,
        oldest_unread: Option<EntryId>,
        newest_unread: Option<EntryId>,
    }
}

results! {
    struct CountStep {
        /// The last entry that was counted, if there was one.
        reached: Option<EntryId>,
        events: u64,
        /// For pending entries, a bit for each of their events that is settled.
        settled_masks: Vec<u64>,
    }
}

impl BacklogCounter {
    pub(super) async fn count(
        &self,
        shared: &Shared,
        topic: &Topic,
        service: &str,
    ) -> Result<Backlog> {
        let (keys, servers) = (shared.keys.topic(topic), &shared.servers);
        let streams = keys.all_streams(registry::shard_count(shared, topic).await?);
        let call = Call::new("positions").keys("streams", streams).text("service", service);
        let Positions { now, positions } = servers.query(keys.stream(), call.build()).await?;

        let (name, dials) = ((topic.clone(), service.to_owned()), servers.dials());
        let mut before = match self.0.lock().remove(&name) {
            Some(count) if count.dials == dials => count.chunks,
            _ => HashMap::default(),
        };
        let (mut backlog, mut counted) = (Backlog::default(), ChunksByStream::default());
        for Position { stream, last_read, oldest_pending, oldest_unread, newest_unread } in
            positions
        {
            if oldest_pending.is_some() {
                let progress = keys.progress(service);
                backlog.in_hand +=
                    count_pending(servers, &progress, &stream, service, last_read).await?;
            }
            if let Some((first, last)) = oldest_unread.zip(newest_unread) {
                let mut chunks = before.remove(&stream).unwrap_or_default();
                chunks.retain(|chunk| (first..=last).contains(&chunk.last));
                backlog.unread +=
                    count_unread(servers, &stream, last_read, last, &mut chunks).await?;
                counted.insert(stream, chunks);
            }
            let oldest = oldest_pending.or(oldest_unread);
            let age = oldest.map(|id| Duration::from_millis(now.saturating_sub(id.millis)));
            backlog.age = backlog.age.max(age);
        }
        if !counted.is_empty() {
            self.0.lock().insert(name, Count { dials, chunks: counted });
        }
        Ok(backlog)
    }
}

/// Brings `chunks` up to date, so that they cover the entries after `last_read` up to `last`.
async fn count_unread(
    servers: &Servers,
    stream: &str,
    last_read: EntryId,
    last: EntryId,
    chunks: &mut VecDeque<Chunk>,
) -> Result<u64> {
    // Some of the first chunk may have been read since.
    if let Some(first) = chunks.pop_front() {
        for chunk in count_range(servers, stream, last_read, first.last).await?.into_iter().rev() {
            chunks.push_front(chunk);
        }
    }
    let counted_to = chunks.back().map_or(last_read, |chunk| chunk.last);
    chunks.extend(count_range(servers, stream, counted_to, last).await?);
    Ok(chunks.iter().map(|chunk| chunk.events).sum())
}

async fn count_range(
    servers: &Servers,
    stream: &str,
    mut after: EntryId,
    last: EntryId,
) -> Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    while after < last {
        let call = Call::new("count_entries")
            .key("stream", stream)
            .text("after", after)
            .text("last", last);
        let step: CountStep = servers.query(stream, call.build()).await?;
        let Some(reached) = step.reached else { break };
        chunks.push(Chunk { last: reached, events: step.events });
        after = reached;
    }
    Ok(chunks)
}

/// The unsettled events in the pending entries up to `last`.
async fn count_pending(
    servers: &Servers,
    progress: &str,
    stream: &str,
    service: &str,
    last: EntryId,
) -> Result<u64> {
    let (mut after, mut total) = (EntryId::default(), 0);
    loop {
        let call = Call::new("count_pending")
            .key("progress", progress)
            .key("stream", stream)
            .text("after", after)
            .text("last", last)
            .text("service", service);
        let step: CountStep = servers.query(stream, call.build()).await?;
        let Some(reached) = step.reached else { return Ok(total) };
        let settled = step.settled_masks.iter().map(|mask| u64::from(mask.count_ones())).sum();
        total += step.events.saturating_sub(settled);
        after = reached;
    }
}
