//! Trimming what every service is done with.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use foldhash::{HashMap, HashSet};
use futures::future::{join, join_all};
use parking_lot::Mutex;
use postroad_core::{Counter, Result};
use tokio::time::Instant;

use crate::{
    history::History,
    names::{Topic, WithoutSubscriber},
    registry::{self, Records, Registry},
    script::{Call, results},
    shared::Shared,
    slot::Slot,
    wire::EntryId,
};

/// What a topic keeps for a reader that may never come. Age does not count.
const UNSUBSCRIBED: History = History { events: 1_000_000, bytes: 256 << 20, age: Duration::ZERO };

/// How soon a topic is trimmed again, unless much was written to it.
const TRIM_PAUSE: Duration = Duration::from_secs(1);

/// How many events and bytes were written since the mark before, up to the entry `id`.
#[derive(Clone, Copy)]
struct Mark {
    id: EntryId,
    events: u64,
    bytes: u64,
}

/// What has happened in a topic since it was last trimmed.
struct Activity {
    since: Instant,
    marks: Vec<Mark>,
}

/// A stream in which settled entries are left behind a pending one.
struct HeldUp {
    /// The settled entries before this id are to be deleted.
    cut: EntryId,
    subscribers: Vec<String>,
}

results! {
    struct Trimmed {
        /// How many events went over the limits.
        events_cut: u64,
        /// The id up to which the streams were to be trimmed.
        cut: EntryId,
        /// The streams in which a pending entry stopped that.
        held_up: Vec<String>,
    }
}

results! {
    struct Deleted {
        /// The id after which the next step begins, unless this was the last.
        reached: Option<EntryId>,
        /// How many entries had to stay.
        kept: u32,
    }
}

/// Senders and readers both trim, since a stream may have only one of them.
pub(crate) struct Trimmer {
    shared: Arc<Shared>,
    registry: Arc<Registry>,
    topics: Mutex<HashMap<Topic, Activity>>,
    request_streams: Mutex<HashSet<Arc<str>>>,
    held_up: Mutex<HashMap<String, HeldUp>>,
    /// When each held-up stream may next be searched for settled entries.
    next_search: Mutex<HashMap<String, Instant>>,
    last_warning: Mutex<Option<Instant>>,
}

impl Trimmer {
    pub fn new(shared: Arc<Shared>, registry: Arc<Registry>) -> Self {
        Self {
            shared,
            registry,
            topics: Mutex::default(),
            request_streams: Mutex::default(),
            held_up: Mutex::default(),
            next_search: Mutex::default(),
            last_warning: Mutex::default(),
        }
    }

    fn with_marks(&self, topic: &Topic, change: impl FnOnce(&mut Vec<Mark>)) {
        let fresh = || Activity { since: Instant::now(), marks: Vec::new() };
        change(&mut self.topics.lock().entry(topic.clone()).or_insert_with(fresh).marks);
    }

    /// Counts a confirmed entry. A mark grows to a sixteenth of the history, so trimming is that exact.
    pub fn count_written(&self, topic: &Topic, id: EntryId, events: u64, bytes: u64) {
        let history = &self.shared.config.history;
        self.with_marks(topic, |marks| match marks.last_mut() {
            Some(last)
                if last.events * 16 < history.events.max(256)
                    && last.bytes * 16 < history.bytes.max(4096) =>
            {
                *last = Mark { id, events: last.events + events, bytes: last.bytes + bytes };
            }
            _ => marks.push(Mark { id, events, bytes }),
        });
    }

    /// Has the topic trimmed soon.
    pub fn schedule(&self, topic: &Topic) {
        self.with_marks(topic, |_| {});
    }

    /// Has the request stream trimmed soon.
    pub fn schedule_requests(&self, stream: &Arc<str>) {
        self.request_streams.lock().insert(Arc::clone(stream));
    }

    pub fn forget_all(&self) {
        self.topics.lock().clear();
        self.request_streams.lock().clear();
        self.held_up.lock().clear();
    }

    pub async fn trim_due(&self) {
        self.trim(|_, activity| activity.marks.len() > 1 || activity.since.elapsed() >= TRIM_PAUSE)
            .await;
        self.next_search.lock().retain(|_, at| *at > Instant::now());
        let is_due =
            |stream: &String, _: &mut HeldUp| !self.next_search.lock().contains_key(stream);
        let due = Vec::from_iter(self.held_up.lock().extract_if(is_due));
        join_all(due.into_iter().map(|(stream, held_up)| self.delete_settled(stream, held_up)))
            .await;
    }

    /// Trims all that is scheduled, whether or not it is due.
    pub async fn trim_active(&self) {
        self.trim(|_, _| true).await;
    }

    /// At `maxmemory` the script removes all settled history, so this makes what room there is.
    /// It waits only for `slot`, since another node of a cluster may not answer.
    pub async fn make_room(&self, slot: Slot) {
        self.registry.current().topics.keys().for_each(|topic| self.schedule(topic));
        self.trim(|topic, _| !self.shared.servers.is_cluster() || topic.slot() == slot).await;
    }

    async fn trim(&self, is_due: impl Fn(&Topic, &Activity) -> bool) {
        let records = &self.registry.current();
        let due =
            Vec::from_iter(self.topics.lock().extract_if(|topic, since| is_due(topic, since)));
        let topics = join_all(due.into_iter().map(async |(topic, activity)| {
            if let Err(error) = self.trim_topic(records, &topic, &activity.marks).await {
                tracing::debug!("could not trim {topic}: {error}");
                // The marks are not sent again. If they counted twice, they would cut the history short.
                self.schedule(&topic);
            }
        }));
        let streams = std::mem::take(&mut *self.request_streams.lock());
        let requests = join_all(streams.into_iter().map(|stream| self.trim_requests(stream)));
        join(topics, requests).await;
    }

    async fn trim_requests(&self, stream: Arc<str>) {
        let group = self.shared.keys.request_group();
        let call = Call::new("trim_requests").key("stream", &stream).list("subscribers", group);
        match self.shared.servers.query(&stream, call.build()).await {
            Ok(trimmed) => self.remember_held_up(&trimmed, group.as_slice()),
            Err(_) => self.schedule_requests(&stream),
        }
    }

    async fn trim_topic(&self, records: &Records, topic: &Topic, marks: &[Mark]) -> Result<()> {
        let shared = &self.shared;
        let keys = shared.keys.topic(topic);
        let mut subscribers = records.subscribers(topic);
        let mut keeps_backlog = false;
        let call = if let Topic::HandOver(service, _) = topic {
            subscribers = vec![service];
            keeps_backlog = true;
            Call::new("trim_hand_over")
                .key("replicas", &keys.replicas(service))
                .text("service", service.as_str())
        } else {
            if subscribers.is_empty() {
                match shared.keys.without_subscriber(topic) {
                    WithoutSubscriber::LargeBacklog => keeps_backlog = true,
                    WithoutSubscriber::UsualHistory => {}
                    WithoutSubscriber::Untrimmed => return Ok(()),
                }
            }
            Call::new("trim").list("subscribers", &subscribers)
        };
        let limits = if keeps_backlog { UNSUBSCRIBED } else { shared.config.history };
        let shards = registry::shard_count(shared, topic).await?;
        let as_text = |Mark { id, events, bytes }: &Mark| format!("{} {events} {bytes}", id.next());
        let call = call
            .key("meta", &keys.meta())
            .key("marks", &keys.marks())
            .keys("streams", keys.all_streams(shards))
            .list("new_marks", Vec::from_iter(marks.iter().map(as_text)))
            .number("most_events", limits.events)
            .number("most_bytes", limits.bytes)
            .number("age", u64::try_from(limits.age.as_millis()).unwrap_or(u64::MAX));
        let trimmed: Option<Trimmed> = shared.servers.query(keys.stream(), call.build()).await?;
        let Some(trimmed) = trimmed else { return Ok(()) };
        self.remember_held_up(&trimmed, &subscribers);
        if keeps_backlog && trimmed.events_cut > 0 {
            self.report_unread_trimmed(topic, trimmed.events_cut);
        }
        // The registry may have been lost while the stream stayed, or was created again by a reader.
        if records.topics.get(topic).is_none_or(|&recorded| recorded < shards) {
            self.registry.record_topics(&[topic], shards).await?;
        }
        Ok(())
    }

    fn report_unread_trimmed(&self, topic: &Topic, events: u64) {
        self.shared.identity.counters.add(Counter::UnsubscribedTrimmed, events);
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
            *last_warning = Some(Instant::now());
            tracing::warn!("no service reads {topic}, so its oldest events are trimmed");
        }
    }

    fn remember_held_up(&self, trimmed: &Trimmed, subscribers: &[&str]) {
        for stream in &trimmed.held_up {
            let subscribers = subscribers.iter().map(ToString::to_string).collect();
            let held_up = HeldUp { cut: trimmed.cut, subscribers };
            let is_new = self.held_up.lock().insert(stream.clone(), held_up).is_none();
            if is_new {
                // The first search waits, since the pending entry is most likely settled soon.
                let first_search = Instant::now() + TRIM_PAUSE;
                self.next_search.lock().entry(stream.clone()).or_insert(first_search);
            }
        }
    }

    /// Deletes the settled entries behind pending ones, which costs more than trimming.
    async fn delete_settled(&self, stream: String, held_up: HeldUp) {
        let (mut after, mut kept) = (Some(EntryId::default()), 0_u32);
        while let Some(id) = after {
            let call = Call::new("delete_settled")
                .key("stream", &stream)
                .text("after", id)
                .text("cut", held_up.cut)
                .list("subscribers", &held_up.subscribers);
            let Ok(step) = self.shared.servers.query::<Deleted>(&stream, call.build()).await else {
                self.held_up.lock().entry(stream.clone()).or_insert(held_up);
                break;
            };
            after = step.reached;
            kept = kept.saturating_add(step.kept);
        }
        // Each search passes all the pending entries again, so with many it comes less often.
        let pause = TRIM_PAUSE + Duration::from_micros(100) * kept;
        self.next_search.lock().insert(stream, Instant::now() + pause);
    }

    /// Logs how far back a topic reaches, if some of its history is gone.
    pub async fn log_history_start(&self, topic: &Topic) -> Result<()> {
        let meta = self.shared.keys.topic(topic).meta();
        let call = Call::new("history_start").key("meta", &meta);
        let start: Option<u64> = self.shared.servers.query(&meta, call.build()).await?;
        let Some(millis) = start else { return Ok(()) };
        // Formatting fails after the year 9999.
        let start = UNIX_EPOCH + Duration::from_millis(millis.min(253_402_300_799_000));
        tracing::warn!(
            "the history of {} reaches back to {}: Redis no longer has what came before",
            topic.label(),
            humantime::format_rfc3339_seconds(start)
        );
        Ok(())
    }
}
