//! Reading and claiming entries. Each reader has a connection of its own, since its reads block.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use foldhash::HashMap;
use futures::StreamExt;
use postroad_core::{
    Result,
    transport::{Room, Settle},
};
use redis::Value;
use tokio::time::Instant;

use super::{
    selection::{Selection, Selector},
    slot_state::{ReaderKind, SlotState},
    stream::{Arrival, LeasedStream},
};
use crate::{
    connection::{Connection, SILENCE_LIMIT, command, parse, pipeline},
    registry::POLL_INTERVAL,
    script::{Call, results},
    wire::{self, Entry},
};

results! {
    struct Claimed {
        has_more: bool,
        /// How many pending entries turned out to have been deleted.
        deleted: u64,
        entries: Vec<ClaimedEntry>,
    }
}

results! {
    struct ClaimedEntry {
        entry: Value,
        takeovers: u32,
        record: Option<Vec<u8>>,
    }
}

/// A blocked read cannot be woken, so it is brief while another stream waits for room.
const BRIEF_BLOCK: Duration = Duration::from_millis(5);
/// After so long without a read, any stream may have a backlog.
const LONG_PAUSE: Duration = Duration::from_millis(100);

struct Reader {
    state: Arc<SlotState>,
    kind: ReaderKind,
    connection: Option<Connection>,
    selector: Selector,
    last_read: Instant,
    /// Whether a read has worked on this connection. The first does not block, so that health is known at once.
    has_read: bool,
}

/// Keeps the lease manager from giving up streams while a read of them is in flight.
struct Reading<'a>(&'a [Arc<LeasedStream>]);

impl<'a> Reading<'a> {
    /// Returns `None` if a lease has ended since the streams were chosen.
    fn begin(streams: &'a [Arc<LeasedStream>]) -> Option<Self> {
        streams.iter().for_each(|stream| stream.is_being_read.store(true, SeqCst));
        let (reading, now) = (Self(streams), Instant::now());
        streams.iter().all(|stream| stream.lease().is_held(now)).then_some(reading)
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|stream| stream.is_being_read.store(false, SeqCst));
    }
}

pub(super) async fn keep_reading(state: Arc<SlotState>, kind: ReaderKind) {
    let mut vital = state.shared.vitals.register(match kind {
        ReaderKind::Events => "the Redis event reader",
        ReaderKind::Shards => "the Redis keyed event reader",
        ReaderKind::Requests => "the Redis request reader",
    });
    let (mut room, mut streams) =
        (state.feed.watch_room(), state.assignment(kind).streams.subscribe());
    let mut reader = Reader {
        state: Arc::clone(&state),
        kind,
        connection: None,
        selector: Selector::default(),
        last_read: Instant::now(),
        has_read: false,
    };
    let reading = async {
        loop {
            let current = Arc::clone(&streams.borrow_and_update());
            let outcome = reader.step(&current).await;
            if outcome.is_err() {
                // The read may have run, or may yet, with nobody to see its entries.
                state.next_epoch(kind);
                current.iter().for_each(|stream| stream.claim_first_if_ordered());
                reader.connection = None;
                reader.selector = Selector::default();
                reader.has_read = false;
            }
            if vital.report(outcome).await == Some(false) {
                tokio::select! {
                    () = room.changed(), if !current.is_empty() => {}
                    () = state.room_freed.notified(), if kind == ReaderKind::Events => {}
                    _ = streams.changed() => {}
                }
            }
        }
    };
    // Entries that a cancelled read took are released when the replica leaves.
    tokio::select! {
        biased;
        () = state.feed.stopped() => {}
        () = reading => {}
    }
}

impl Reader {
    /// Makes one read. Returns false if no stream may be read now.
    async fn step(&mut self, streams: &[Arc<LeasedStream>]) -> Result<bool> {
        let (state, now) = (Arc::clone(&self.state), Instant::now());
        let consumer = state.consumer_name(self.kind);
        let group = state.group(self.kind, &consumer);
        let events_room = state.feed.events().room();
        let mut least = Room { messages: usize::MAX, bytes: usize::MAX };
        let (mut eligible, mut any_waits) = (Vec::with_capacity(streams.len()), false);
        for stream in streams.iter().filter(|stream| stream.lease().is_held(now)) {
            let room = match self.kind {
                ReaderKind::Requests => stream.lane.room(),
                ReaderKind::Events | ReaderKind::Shards => {
                    let wanted = events_room.filter(|_| !stream.awaits_predecessor.load(SeqCst));
                    stream.source.format.room(stream, wanted)
                }
            };
            let is_in_group = self.kind != ReaderKind::Shards || stream.pending.group() == group;
            match room {
                Some(room) if is_in_group && !stream.lease().is_paused() => {
                    least = least.min(room);
                    eligible.push(stream);
                }
                _ => {
                    if self.kind == ReaderKind::Requests {
                        stream.has_backlog.store(true, SeqCst);
                    }
                    any_waits |= room.is_none();
                }
            }
        }
        if now - self.last_read > LONG_PAUSE {
            streams.iter().for_each(|stream| stream.has_backlog.store(true, SeqCst));
        }
        if eligible.is_empty() {
            // A reader that failed is not healthy merely because it has nothing to do.
            if !streams.is_empty() {
                self.connection().await?;
            }
            return Ok(false);
        }
        if let Some(&stream) =
            eligible.iter().find(|stream| stream.pending.has_unclaimed.load(SeqCst))
        {
            self.claim(stream, &consumer, &group, least).await?;
            return Ok(true);
        }
        let selection = self.selector.select(&eligible, least);
        // Long reads of many streams keep an idle service cheap; short ones notice new streams soon.
        let usual = (Duration::from_millis(1) * eligible.len() as u32)
            .clamp(POLL_INTERVAL, 5 * POLL_INTERVAL);
        let may_block = selection.is_complete && selection.reads == 1 && self.has_read;
        let block = may_block.then_some(if any_waits { BRIEF_BLOCK } else { usual });
        self.read(selection, &consumer, &group, block).await?;
        (self.last_read, self.has_read) = (Instant::now(), true);
        Ok(true)
    }

    async fn connection(&mut self) -> Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(open) => open,
            None => Box::pin(self.state.shared.servers.dial(self.state.slot)).await?,
        };
        Ok(self.connection.insert(connection))
    }

    async fn read(
        &mut self,
        selection: Selection,
        consumer: &str,
        group: &str,
        block: Option<Duration>,
    ) -> Result<()> {
        let Selection { streams, count, reads, .. } = selection;
        let state = Arc::clone(&self.state);
        let connection = self.connection().await?.clone();
        let Some(_reading) = Reading::begin(&streams) else { return Ok(()) };
        let mut read = command!("XREADGROUP", "GROUP", group, consumer, "COUNT", count);
        read.arg(block.map(|block| ("BLOCK", block.as_millis() as u64))).arg("STREAMS");
        for stream in &streams {
            read.arg(stream.key());
        }
        for _ in &streams {
            read.arg(">");
        }
        let limit = SILENCE_LIMIT + block.unwrap_or_default();
        let (servers, read) = (&state.shared.servers, &pipeline([read]));
        let run =
            |mut connection| async move { servers.run_on(&mut connection, read, limit).await };
        let (goes_on, expected) = (AtomicBool::new(true), self.selector.entry_bytes());
        let wanted = std::iter::repeat_n(connection, reads).take_while(|_| goes_on.load(SeqCst));
        let mut replies = futures::stream::iter(wanted).map(run).buffered(2);
        while let Some(reply) = replies.next().await {
            self.deliver(&streams, count, parse(reply?.pop().unwrap_or_default())?);
            // The further reads are made only if there is still a backlog, of entries no larger than planned.
            let has_more = streams.iter().any(|stream| stream.has_backlog.load(SeqCst));
            goes_on.store(has_more && self.selector.entry_bytes() <= expected * 2, SeqCst);
        }
        Ok(())
    }

    fn deliver(&mut self, streams: &[Arc<LeasedStream>], count: usize, reply: Value) {
        streams.iter().for_each(|stream| stream.has_backlog.store(false, SeqCst));
        let mut by_key: Option<HashMap<_, _>> = None;
        let (mut entries_read, mut messages, mut largest) = (0, 0, 0);
        for (key, entries) in wire::streams(reply) {
            let stream = if streams.len() <= 64 {
                streams.iter().find(|stream| stream.key().as_bytes() == key)
            } else {
                let index =
                    || streams.iter().map(|stream| (stream.key().as_bytes(), stream)).collect();
                by_key.get_or_insert_with(index).get(&key[..]).copied()
            };
            let Some(stream) = stream else { continue };
            stream.has_backlog.store(entries.len() >= count, SeqCst);
            if let Some((topic, last)) = stream.source.topic.as_ref().zip(entries.last()) {
                self.state.upkeep.losses.saw(topic, stream.key(), last.id);
            }
            entries_read += entries.len();
            largest = entries.iter().map(Entry::size).fold(largest, usize::max);
            let mut arrivals =
                entries.into_iter().map(|entry| Arrival { entry, takeovers: 0, record: None });
            messages += stream.source.format.deliver(stream, &mut arrivals, &self.state.clock);
        }
        self.selector.observe(entries_read, messages, largest);
    }

    /// Claims entries that no replica works on.
    async fn claim(
        &mut self,
        stream: &Arc<LeasedStream>,
        consumer: &str,
        group: &str,
        room: Room,
    ) -> Result<()> {
        // The reply may be large, so it must not hold up the connection that renews leases.
        let mut connection = self.connection().await?.clone();
        let (state, source) = (&self.state, &stream.source);
        let Some(_reading) = Reading::begin(std::slice::from_ref(stream)) else { return Ok(()) };
        let _lock = state.acks.pending_lock.lock().await;
        // The flag is cleared first, since a renewal may find more entries meanwhile. If the claim
        // fails, the next renewal finds these again.
        stream.pending.has_unclaimed.store(false, SeqCst);
        let call = Call::new("claim")
            .key("replicas", &source.keys.replicas(&source.group))
            .key("progress", &stream.pending.progress_key)
            .key("stream", stream.key())
            .text("consumer", consumer)
            .text("group", group)
            .number("most_entries", self.selector.entries_for(room).min(256))
            .number("most_bytes", room.bytes)
            .number("lease_epoch", state.lease_epoch(self.kind));
        let claim = pipeline([source.format.add_group_rules(call).build()]);
        let mut replies =
            state.shared.servers.run_on(&mut connection, &claim, SILENCE_LIMIT).await?;
        let Claimed { has_more, deleted, entries } = parse(replies.pop().unwrap_or_default())?;
        stream.pending.has_unclaimed.fetch_or(has_more, SeqCst);
        if deleted > 0 {
            let key = stream.key();
            state
                .upkeep
                .losses
                .report(format_args!("{deleted} unsettled entries of {key} were deleted"));
        }
        let mut arrivals = Vec::new();
        for ClaimedEntry { entry, takeovers, record } in entries {
            let Some(entry) = Entry::from_reply(entry) else { continue };
            let record = record.map(|json| serde_json::from_slice(&json).unwrap_or_default());
            arrivals.push(Arrival { entry, takeovers, record });
        }
        let (entries, largest) = (arrivals.len(), arrivals.iter().map(|a| a.entry.size()).max());
        let messages = source.format.deliver(stream, &mut arrivals.into_iter(), &state.clock);
        self.selector.observe(entries, messages, largest.unwrap_or(0));
        Ok(())
    }
}
