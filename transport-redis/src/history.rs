//! Trimming what every service is done with.

use std::{fmt::Write, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use postroad_core::{Counter, Result};
use tokio::time::Instant;

use crate::{
    hub::Hub,
    names::Family,
    registry::{self, Records},
    script,
    wire::EntryId,
};

/// How much of each first segment stays once every service is done with it, for services that
/// start later. The first limit that is reached applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// What a stream keeps for a first subscriber that has yet to come. Age does not count.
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

/// Senders and readers both trim, since a stream may have only one of them.
#[derive(Default)]
pub(crate) struct Trimmer {
    families: Mutex<HashMap<Family, Activity>>,
    request_streams: Mutex<HashSet<Arc<str>>>,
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
    }

    pub async fn trim_due(&self, hub: &Hub) {
        self.trim(hub, |activity| activity.marks.len() > 1 || activity.since.elapsed() >= REST)
            .await;
    }

    pub async fn trim_active(&self, hub: &Hub) {
        self.trim(hub, |_| true).await;
    }

    /// At `maxmemory` the script removes all settled history, so this makes what room there is.
    pub async fn trim_everything(&self, hub: &Hub) {
        hub.registry.current().families.keys().for_each(|family| self.settled(family));
        self.trim_active(hub).await;
    }

    async fn trim(&self, hub: &Hub, is_due: fn(&Activity) -> bool) {
        let records = &hub.registry.current();
        let mut trims = Vec::new();
        for (family, activity) in self.families.lock().extract_if(|_, activity| is_due(activity)) {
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
                let call = script::call("trim_settled", &*stream, group);
                if hub.servers.query::<()>(&stream, call).await.is_err() {
                    self.answered(&stream);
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
        let shards = registry::shard_count(hub, family, 0).await?;
        // The registry may have been lost while the stream was created again by a reader.
        if records.families.get(family) != Some(&shards) {
            registry::record_families(hub, &[(family, shards)]).await?;
        }
        let keys = hub.names.family(family);
        // BunSane trims no inbox, so those of its apps are left as they are.
        if matches!(family, Family::Inbox(app) if keys.is_foreign() && !records.services.contains_key(app))
        {
            return Ok(());
        }
        let subscribers = records.subscribers(family);
        let is_unsubscribed = subscribers.is_empty() && !keys.is_foreign();
        let History { events, bytes, age } = match family {
            Family::HandOver(..) => History { events: 0, ..hub.config.history },
            _ if is_unsubscribed => UNSUBSCRIBED,
            _ => hub.config.history,
        };
        let mut listed = String::new();
        for Mark { id, events, bytes } in marks {
            let _ = write!(listed, "{} {events} {bytes},", id.next());
        }
        let age = u64::try_from(age.as_millis()).unwrap_or(u64::MAX);
        let call = script::call(
            "trim",
            (keys.meta(), keys.marks(), keys.all_streams(shards)),
            (listed, events, bytes, age, &subscribers),
        );
        let cut: u64 = hub.servers.query(keys.stream(), call).await?;
        if is_unsubscribed && cut > 0 {
            hub.identity.counters.add(Counter::UnsubscribedTrimmed, cut);
            let mut last_warning = self.last_warning.lock();
            if last_warning.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
                *last_warning = Some(Instant::now());
                tracing::warn!(
                    "no service subscribes to {family}, so its oldest events are trimmed"
                );
            }
        }
        Ok(())
    }
}
