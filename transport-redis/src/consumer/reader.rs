//! Reading one class of a site's streams, on a connection of its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use foldhash::HashMap;
use futures::{StreamExt, stream};
use postroad_core::{Result, transport::Room};
use redis::Value;
use tokio::time::Instant;

use super::{
    foreign,
    holding::Holding,
    selection::{Selection, Selector},
    site::{Class, Site},
    unpack::{Arrival, unpack},
};
use crate::{
    connection::{Connection, PATIENCE, command, parse, pipeline},
    hub::PULSE,
    script,
    wire::{self, Entry},
};

/// A blocked read cannot be woken, so it is brief while another stream waits for room.
const BRIEF_BLOCK: Duration = Duration::from_millis(5);
/// After so long without a read, any stream may have a backlog.
const LONG_PAUSE: Duration = Duration::from_millis(100);

struct Reader {
    site: Arc<Site>,
    class: Class,
    connection: Option<Connection>,
    selector: Selector,
    last_read: Instant,
    /// Whether a read has worked on this connection. The first does not block, so that health is prompt.
    has_read: bool,
}

/// Keeps the keeper from giving up streams while a read of them is under way.
struct Reading<'a>(&'a [Arc<Holding>]);

impl<'a> Reading<'a> {
    /// `None` if a lease has ended since the streams were chosen.
    fn begin(streams: &'a [Arc<Holding>]) -> Option<Self> {
        streams.iter().for_each(|holding| holding.is_being_read.store(true, SeqCst));
        let (reading, now) = (Self(streams), Instant::now());
        streams.iter().all(|holding| holding.lease.is_held(now)).then_some(reading)
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|holding| holding.is_being_read.store(false, SeqCst));
    }
}

pub(super) async fn keep_reading(site: Arc<Site>, class: Class) {
    let mut vital = site.hub.vitals.register(match class {
        Class::Events => "the Redis event reader",
        Class::Shards => "the Redis keyed event reader",
        Class::Requests => "the Redis request reader",
    });
    let (mut room, mut holdings) = (site.feed.watch_room(), site.post(class).holdings.subscribe());
    let mut reader = Reader {
        site: Arc::clone(&site),
        class,
        connection: None,
        selector: Selector::default(),
        last_read: Instant::now(),
        has_read: false,
    };
    let reading = async {
        loop {
            let current = Arc::clone(&holdings.borrow_and_update());
            let outcome = reader.step(&current).await;
            if outcome.is_err() {
                // The read may have run, or may yet, with nobody to see its entries.
                site.change_consumer(class);
                (reader.connection, reader.selector) = (None, Selector::default());
                reader.has_read = false;
            }
            if vital.report(outcome).await == Some(false) {
                tokio::select! {
                    () = room.changed(), if !current.is_empty() => {}
                    _ = holdings.changed() => {}
                }
            }
        }
    };
    // Entries that a cancelled read took are released when the replica leaves.
    tokio::select! {
        biased;
        () = site.feed.stopped() => {}
        () = reading => {}
    }
}

impl Reader {
    /// Makes one read. Returns false if no stream may be read now.
    async fn step(&mut self, holdings: &[Arc<Holding>]) -> Result<bool> {
        let (site, now) = (Arc::clone(&self.site), Instant::now());
        let consumer = site.consumer(self.class);
        let group = site.group(self.class, &consumer);
        let events_room = site.feed.events().room();
        let mut least = Room { messages: usize::MAX, bytes: usize::MAX };
        let (mut eligible, mut any_waits) = (Vec::with_capacity(holdings.len()), false);
        for holding in holdings.iter().filter(|holding| holding.lease.is_held(now)) {
            let room = match self.class {
                Class::Requests => holding.lane.room(),
                _ if holding.source.request_lanes.is_empty() => events_room,
                _ => foreign::room_in_mixed(&site, holding),
            };
            let is_in_group = self.class != Class::Shards || holding.group() == group;
            match room.filter(|_| is_in_group && !holding.lease.is_paused()) {
                Some(room) => {
                    least = least.min(room);
                    eligible.push(holding);
                }
                None => {
                    holding.has_backlog.fetch_or(self.class == Class::Requests, SeqCst);
                    any_waits |= room.is_none();
                }
            }
        }
        if now - self.last_read > LONG_PAUSE {
            holdings.iter().for_each(|holding| holding.has_backlog.store(true, SeqCst));
        }
        if eligible.is_empty() {
            // A reader that failed is not healthy merely because it has nothing to do.
            if !holdings.is_empty() {
                self.connection().await?;
            }
            return Ok(false);
        }
        if let Some(&holding) = eligible.iter().find(|holding| holding.has_orphans.load(SeqCst)) {
            self.adopt(holding, &consumer, &group, least).await?;
            return Ok(true);
        }
        let selection = self.selector.select(&eligible, least);
        // Long reads of many streams keep an idle service cheap; short ones notice new streams soon.
        let usual = (Duration::from_millis(1) * eligible.len() as u32).clamp(PULSE, 5 * PULSE);
        let may_block = selection.is_complete && selection.reads == 1 && self.has_read;
        let block = may_block.then_some(if any_waits { BRIEF_BLOCK } else { usual });
        self.read(selection, &consumer, &group, block).await?;
        (self.last_read, self.has_read) = (Instant::now(), true);
        Ok(true)
    }

    async fn connection(&mut self) -> Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(open) => open,
            None => Box::pin(self.site.hub.servers.dial(self.site.slot)).await?,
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
        let site = Arc::clone(&self.site);
        let connection = self.connection().await?.clone();
        let Some(_reading) = Reading::begin(&streams) else { return Ok(()) };
        let mut read = command!("XREADGROUP", "GROUP", group, consumer, "COUNT", count);
        read.arg(block.map(|block| ("BLOCK", block.as_millis() as u64))).arg("STREAMS");
        for holding in &streams {
            read.arg(&*holding.key);
        }
        streams.iter().for_each(|_| _ = read.arg(">"));
        let limit = PATIENCE + block.unwrap_or_default();
        let (servers, read) = (&site.hub.servers, &pipeline([read]));
        let run =
            |mut connection| async move { servers.run_on(&mut connection, read, limit).await };
        let (goes_on, expected) = (AtomicBool::new(true), self.selector.entry_bytes());
        let wanted = std::iter::repeat_n(connection, reads).take_while(|_| goes_on.load(SeqCst));
        let mut replies = stream::iter(wanted).map(run).buffered(2);
        while let Some(reply) = replies.next().await {
            self.deliver(&streams, count, parse(reply?.pop().unwrap_or_default())?);
            // The reads were planned for a backlog of entries like the last.
            let has_more = streams.iter().any(|holding| holding.has_backlog.load(SeqCst));
            goes_on.store(has_more && self.selector.entry_bytes() <= expected * 2, SeqCst);
        }
        Ok(())
    }

    fn deliver(&mut self, streams: &[Arc<Holding>], count: usize, reply: Value) {
        streams.iter().for_each(|holding| holding.has_backlog.store(false, SeqCst));
        let mut by_key: Option<HashMap<_, _>> = None;
        let (mut entries_read, mut messages, mut largest) = (0, 0, 0);
        for (key, entries) in wire::streams(reply) {
            let holding = if streams.len() <= 64 {
                streams.iter().find(|holding| holding.key.as_bytes() == key)
            } else {
                let index =
                    || streams.iter().map(|holding| (holding.key.as_bytes(), holding)).collect();
                by_key.get_or_insert_with(index).get(&key[..]).copied()
            };
            let Some(holding) = holding else { continue };
            holding.has_backlog.store(entries.len() >= count, SeqCst);
            if let Some((family, last)) = holding.source.family.as_ref().zip(entries.last()) {
                self.site.hub.losses.saw(&self.site.hub, family, &holding.key, last.id);
            }
            entries_read += entries.len();
            largest = entries.iter().map(Entry::size).fold(largest, usize::max);
            messages += unpack(&self.site, holding, entries.into_iter().map(Arrival::fresh));
        }
        self.selector.observe(entries_read, messages, largest);
    }

    async fn adopt(
        &mut self,
        holding: &Arc<Holding>,
        consumer: &str,
        group: &str,
        room: Room,
    ) -> Result<()> {
        // The reply may be large, so it must not hold up the connection that renews leases.
        let mut connection = self.connection().await?.clone();
        let (site, source) = (&self.site, &holding.source);
        let Some(_reading) = Reading::begin(std::slice::from_ref(holding)) else { return Ok(()) };
        let _turn = site.ledger.turn.lock().await;
        // Cleared first, since the keeper may find more meanwhile. After a failure it finds them again.
        holding.has_orphans.store(false, SeqCst);
        let call = script::call(
            "adopt",
            (
                source.keys.replicas(&source.group),
                source.keys.progress(&source.group),
                &*holding.key,
            ),
            (
                consumer,
                group,
                self.selector.entries_for(room).min(256),
                room.bytes,
                site.hub.claim_idle_millis(&source.keys),
                site.lease_epoch(self.class),
            ),
        );
        let mut replies =
            site.hub.servers.run_on(&mut connection, &pipeline([call]), PATIENCE).await?;
        let (has_more, vanished, adopted): (bool, u64, Vec<Value>) =
            parse(replies.pop().unwrap_or_default())?;
        holding.has_orphans.fetch_or(has_more, SeqCst);
        if vanished > 0 {
            site.hub.report_loss(format_args!(
                "{vanished} unsettled entries of {} were deleted",
                holding.key
            ));
        }
        let mut arrivals = Vec::new();
        for item in adopted {
            let (entry, takeovers, record): (Value, u32, Option<Vec<u8>>) = parse(item)?;
            let record = record.map(|json| serde_json::from_slice(&json).unwrap_or_default());
            arrivals.extend(Entry::from_reply(entry).map(|entry| Arrival {
                entry,
                takeovers,
                record,
            }));
        }
        let (entries, largest) = (arrivals.len(), arrivals.iter().map(|a| a.entry.size()).max());
        let messages = unpack(site, holding, arrivals.into_iter());
        self.selector.observe(entries, messages, largest.unwrap_or(0));
        Ok(())
    }
}
