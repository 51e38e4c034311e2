//! Trimming what every service is done with.

use std::{
    fmt::Write,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use foldhash::{HashMap, HashSet};
use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use postroad_core::{Counter, Result};
use tokio::time::Instant;

use crate::{
    connection::Slot,
    hub::Hub,
    names::Family,
    registry::{self, Records},
    script,
    wire::EntryId,
};

/// How much of each first segment stays once every service is done with it, for services that
/// start later. The first limit that is reached applies.
///
/// ```
/// let mut history = postroad_redis::History::default();
/// history.events = 500_000;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// About this many events. Default: 100,000.
    pub events: u64,
    /// About this many bytes. Default: 32 MiB.
    pub bytes: u64,
    /// Events up to this age. Default: 24 h.
    pub age: Duration,
}

impl Default for History {
    fn default() -> Self {
        Self { events: 100_000, bytes: 32 << 20, age: Duration::from_secs(24 * 3600) }
    }
}

/// What a family keeps for a reader that may never come. Age does not count.
const UNSUBSCRIBED: History = History { events: 1_000_000, bytes: 256 << 20, age: Duration::ZERO };

/// How soon a family is looked at again, unless much was written to it.
const REST: Duration = Duration::from_secs(1);

/// So many events and bytes were written, up to this entry.
#[derive(Clone, Copy)]
struct Mark {
    id: EntryId,
    events: u64,
    bytes: u64,
}

/// What has happened in a family since it was last trimmed.
struct Activity {
    since: Instant,
    marks: Vec<Mark>,
}

/// A stream in which settled entries are left behind a pending one.
#[derive(Clone)]
struct HeldUp {
    /// Settled entries before this id are to go.
    cut: EntryId,
    subscribers: Vec<String>,
}

/// How many events went over the limits, the id that trimming aimed at, and the held-up streams.
type Trimmed = (u64, EntryId, Vec<String>);

/// Senders and readers both trim, since a stream may have only one of them.
#[derive(Default)]
pub(crate) struct Trimmer {
    families: Mutex<HashMap<Family, Activity>>,
    request_streams: Mutex<HashSet<Arc<str>>>,
    held_up: Mutex<HashMap<String, HeldUp>>,
    /// When each held-up stream may next be searched for settled entries.
    resting: Mutex<HashMap<String, Instant>>,
    last_warning: Mutex<Option<Instant>>,
}

impl Trimmer {
    fn with_activity(&self, family: &Family, change: impl FnOnce(&mut Vec<Mark>)) {
        let fresh = || Activity { since: Instant::now(), marks: Vec::new() };
        change(&mut self.families.lock().entry(family.clone()).or_insert_with(fresh).marks);
    }

    /// Marks are a sixteenth of the history each, which is how exact trimming is.
    pub fn wrote(&self, family: &Family, id: EntryId, events: u64, bytes: u64, history: &History) {
        self.with_activity(family, |marks| match marks.last_mut() {
            Some(last)
                if last.events * 16 < history.events.max(256)
                    && last.bytes * 16 < history.bytes.max(4096) =>
            {
                *last = Mark { id, events: last.events + events, bytes: last.bytes + bytes };
            }
            _ => marks.push(Mark { id, events, bytes }),
        });
    }

    pub fn settled(&self, family: &Family) {
        self.with_activity(family, |_| {});
    }

    pub fn answered(&self, stream: &Arc<str>) {
        self.request_streams.lock().insert(Arc::clone(stream));
    }

    pub fn forget_all(&self) {
        self.families.lock().clear();
        self.request_streams.lock().clear();
        self.held_up.lock().clear();
    }

    pub async fn trim_due(&self, hub: &Hub) {
        self.trim(hub, |_, activity| activity.marks.len() > 1 || activity.since.elapsed() >= REST)
            .await;
        self.resting.lock().retain(|_, until| *until > Instant::now());
        let is_due = |stream: &String, _: &mut HeldUp| !self.resting.lock().contains_key(stream);
        let due = Vec::from_iter(self.held_up.lock().extract_if(is_due));
        join_all(
            due.into_iter().map(|(stream, held_up)| self.delete_settled(hub, stream, held_up)),
        )
        .await;
    }

    pub async fn trim_active(&self, hub: &Hub) {
        self.trim(hub, |_, _| true).await;
    }

    /// At `maxmemory` the script removes all settled history, so this makes what room there is.
    /// It waits only for `slot`, since another node of a cluster may not answer.
    pub async fn make_room(&self, hub: &Hub, slot: Slot) {
        hub.registry.current().families.keys().for_each(|family| self.settled(family));
        self.trim(hub, |family, _| !hub.servers.is_cluster() || family.slot() == slot).await;
    }

    async fn trim(&self, hub: &Hub, is_due: impl Fn(&Family, &Activity) -> bool) {
        let records = &hub.registry.current();
        let mut trims = Vec::new();
        for (family, activity) in
            self.families.lock().extract_if(|family, activity| is_due(family, activity))
        {
            let trim = async move {
                if let Err(error) = self.trim_family(hub, records, &family, &activity.marks).await {
                    tracing::debug!("could not trim {family}: {error}");
                    // Its marks are not sent again: counted twice, they would cut history short.
                    self.settled(&family);
                }
            };
            trims.push(trim.boxed());
        }
        for stream in self.request_streams.lock().drain() {
            let trim = async move {
                // In a dialect each service has a group, and the caller does not know which serve.
                let group = hub.peer().is_none().then(|| hub.names.responders(""));
                let call = script::call("trim_requests", &*stream, group);
                match hub.servers.query(&stream, call).await {
                    Ok(trimmed) => self.note_held_up(&trimmed, group.as_slice()),
                    Err(_) => self.answered(&stream),
                }
            };
            trims.push(trim.boxed());
        }
        join_all(trims).await;
    }

    async fn trim_family(
        &self,
        hub: &Hub,
        records: &Records,
        family: &Family,
        marks: &[Mark],
    ) -> Result<()> {
        let shards = registry::shard_count(hub, family).await?;
        let keys = hub.names.family(family);
        // BunSane trims no inbox, so those of its apps are left as they are.
        if matches!(family, Family::Inbox(app) if keys.is_foreign() && !records.services.contains_key(app))
        {
            return Ok(());
        }
        let mut listed = String::new();
        for Mark { id, events, bytes } in marks {
            let _ = write!(listed, "{} {events} {bytes},", id.next());
        }
        let (mut subscribers, streams) = (records.subscribers(family), keys.all_streams(shards));
        let is_unsubscribed = subscribers.is_empty() && !keys.is_foreign();
        let call = if let Family::HandOver(service, _) = family {
            subscribers = vec![service];
            let keys = (keys.meta(), keys.marks(), keys.replicas(service), streams);
            let History { events, bytes, .. } = UNSUBSCRIBED;
            script::call("trim_hand_over", keys, (listed, events, bytes, service.as_str()))
        } else {
            let History { events, bytes, age } =
                if is_unsubscribed { UNSUBSCRIBED } else { hub.config.history };
            let age = u64::try_from(age.as_millis()).unwrap_or(u64::MAX);
            let keys = (keys.meta(), keys.marks(), streams);
            script::call("trim", keys, (listed, events, bytes, age, &subscribers))
        };
        let trimmed: Option<Trimmed> = hub.servers.query(keys.stream(), call).await?;
        let Some(trimmed) = trimmed else { return Ok(()) };
        self.note_held_up(&trimmed, &subscribers);
        let (events_cut, ..) = trimmed;
        if events_cut > 0 && (is_unsubscribed || matches!(family, Family::HandOver(..))) {
            hub.identity.counters.add(Counter::UnsubscribedTrimmed, events_cut);
            let mut last_warning = self.last_warning.lock();
            if last_warning.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
                *last_warning = Some(Instant::now());
                tracing::warn!("no service reads {family}, so its oldest events are trimmed");
            }
        }
        // The registry may have been lost while the stream stayed, or was created again by a reader.
        if records.families.get(family).is_none_or(|&recorded| recorded < shards) {
            registry::record_families(hub, &[(family, shards)]).await?;
        }
        Ok(())
    }

    fn note_held_up(&self, (_, cut, streams): &Trimmed, subscribers: &[&str]) {
        for stream in streams {
            let subscribers = subscribers.iter().map(ToString::to_string).collect();
            if self
                .held_up
                .lock()
                .insert(stream.clone(), HeldUp { cut: *cut, subscribers })
                .is_none()
            {
                // The pending entry is most likely settled by then.
                self.resting.lock().entry(stream.clone()).or_insert_with(|| Instant::now() + REST);
            }
        }
    }

    /// Deletes the settled entries behind pending ones, which costs more than trimming.
    async fn delete_settled(&self, hub: &Hub, stream: String, held_up: HeldUp) {
        let (mut after, mut kept) = (Some(EntryId::default()), 0_u32);
        while let Some(id) = after {
            let step =
                script::call("delete_settled", &stream, (id, held_up.cut, &held_up.subscribers));
            let Ok((reached, its_kept)) = hub.servers.query::<(_, u32)>(&stream, step).await else {
                self.held_up.lock().entry(stream.clone()).or_insert(held_up);
                break;
            };
            (after, kept) = (reached, kept.saturating_add(its_kept));
        }
        // Each search passes all the pending entries again, so with many it comes less often.
        let rest = REST + Duration::from_micros(100) * kept;
        self.resting.lock().insert(stream, Instant::now() + rest);
    }
}

/// Says how far back a family reaches, if some of its history is gone.
pub(crate) async fn log_reach(hub: &Hub, family: &Family) -> Result<()> {
    let meta = hub.names.family(family).meta();
    let call = script::call("history_start", &meta, None::<u8>);
    let Some(millis) = hub.servers.query::<Option<u64>>(&meta, call).await? else { return Ok(()) };
    // Formatting fails after the year 9999.
    let start = UNIX_EPOCH + Duration::from_millis(millis.min(253_402_300_799_000));
    tracing::warn!(
        "the history of {} reaches back to {}: Redis no longer has what came before",
        family.label(),
        humantime::format_rfc3339_seconds(start)
    );
    Ok(())
}
