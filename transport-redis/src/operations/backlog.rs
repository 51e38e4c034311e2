//! Counting a service's backlog in one family.
//!
//! Redis counts entries, and an entry holds 1 to 64 events, so every entry has to be looked at. Unread
//! entries do not change, so a process that counts again looks only at the two ends.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use postroad_core::{Result, transport::Backlog};

use crate::{connection::parse, hub::Hub, names::Family, registry, script, wire::EntryId};

/// So many events follow the chunk before, up to the entry `last`.
struct Chunk {
    last: EntryId,
    events: u64,
}

type ChunksByStream = HashMap<String, VecDeque<Chunk>>;

/// The unread entries that this process has counted, by family and service.
#[derive(Default)]
pub(crate) struct Counted(Mutex<HashMap<(Family, String), Count>>);

struct Count {
    /// How many connections had been dialled. After a reconnect Redis may have lost entries.
    dials: u64,
    chunks: ChunksByStream,
}

/// A stream's key, the service's position, its oldest pending id, and its first and last unread ids.
type Position = (String, EntryId, Option<EntryId>, Option<(EntryId, EntryId)>);

pub(super) async fn count(hub: &Hub, family: &Family, service: &str) -> Result<Backlog> {
    let keys = hub.names.family(family);
    let streams = keys.all_streams(registry::shard_count(hub, family).await?);
    let (now, positions): (u64, Vec<redis::Value>) =
        hub.servers.query(keys.stream(), script::call("positions", streams, service)).await?;

    let (name, dials) = ((family.clone(), service.to_owned()), hub.servers.dials());
    let mut before = match hub.counted.0.lock().remove(&name) {
        Some(count) if count.dials == dials => count.chunks,
        _ => HashMap::default(),
    };
    let (mut backlog, mut counted) = (Backlog::default(), ChunksByStream::default());
    for position in positions {
        let (stream, position, pending, unread): Position = parse(position)?;
        if pending.is_some() {
            let progress = keys.progress(service);
            backlog.in_hand += count_pending(hub, &progress, &stream, service, position).await?;
        }
        if let Some((first, last)) = unread {
            let mut chunks = before.remove(&stream).unwrap_or_default();
            chunks.retain(|chunk| (first..=last).contains(&chunk.last));
            backlog.unread += count_unread(hub, &stream, position, last, &mut chunks).await?;
            counted.insert(stream, chunks);
        }
        let oldest = pending.or(unread.map(|(first, _)| first));
        let age = oldest.map(|id| Duration::from_millis(now.saturating_sub(id.millis)));
        backlog.age = backlog.age.max(age);
    }
    if !counted.is_empty() {
        hub.counted.0.lock().insert(name, Count { dials, chunks: counted });
    }
    Ok(backlog)
}

/// Brings `chunks` up to date, so that they cover the entries after `position` up to `last`.
async fn count_unread(
    hub: &Hub,
    stream: &str,
    position: EntryId,
    last: EntryId,
    chunks: &mut VecDeque<Chunk>,
) -> Result<u64> {
    // Some of the first chunk may have been read since.
    if let Some(first) = chunks.pop_front() {
        for chunk in count_range(hub, stream, position, first.last).await?.into_iter().rev() {
            chunks.push_front(chunk);
        }
    }
    let counted_to = chunks.back().map_or(position, |chunk| chunk.last);
    chunks.extend(count_range(hub, stream, counted_to, last).await?);
    Ok(chunks.iter().map(|chunk| chunk.events).sum())
}

async fn count_range(
    hub: &Hub,
    stream: &str,
    mut after: EntryId,
    last: EntryId,
) -> Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    while after < last {
        let step = script::call("count_entries", stream, (after, last));
        let (Some(reached), events) = hub.servers.query(stream, step).await? else { break };
        chunks.push(Chunk { last: reached, events });
        after = reached;
    }
    Ok(chunks)
}

/// The unsettled events in the pending entries up to `last`.
async fn count_pending(
    hub: &Hub,
    progress: &str,
    stream: &str,
    service: &str,
    last: EntryId,
) -> Result<u64> {
    let (mut after, mut total) = (EntryId::default(), 0);
    loop {
        let step = script::call("count_pending", (progress, stream), (after, last, service));
        let (reached, events, settled): (_, u64, Vec<u64>) =
            hub.servers.query(stream, step).await?;
        let Some(reached) = reached else { return Ok(total) };
        let settled = settled.iter().map(|mask| u64::from(mask.count_ones())).sum();
        total += events.saturating_sub(settled);
        after = reached;
    }
}
