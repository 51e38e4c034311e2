//! A service's compacted topic of routes: its replicas' heartbeats, the patterns it has had, and
//! copies of its commits.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use postroad_core::{
    Pattern, Result, SmolStr, Subject,
    transport::{Stall, Subscriptions},
};
use rdkafka::{Message, message::BorrowedMessage};
use serde::{Deserialize, Serialize};

use crate::{
    broker::Broker,
    client::PartitionId,
    names::Place,
    record::Record,
    scan::Scan,
    table::{Table, View},
};

const SERVICE_KEY: &str = "service";
const REPLICA_PREFIX: &str = "replica/";
const PATTERN_PREFIX: &str = "pattern/";
const POSITION_PREFIX: &str = "position/";

/// The value of every key. Only a heartbeat or a position has more than the version and the service.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Value {
    v: u32,
    service: SmolStr,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease_ms: Option<i64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    events: Vec<SmolStr>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    requests: Vec<SmolStr>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stalls: Vec<Stall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    commit: Option<Position>,
}

/// A copy of a partition's commit. Kafka drops the commit itself some days after the service stops.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub offset: i64,
    pub metadata: String,
}

impl Value {
    fn of(service: &SmolStr) -> Self {
        Self { v: 1, service: service.clone(), ..Self::default() }
    }

    fn to_bytes(&self) -> Bytes {
        serde_json::to_vec(self).unwrap_or_default().into()
    }
}

pub(crate) struct Replica {
    pub events: Vec<Pattern>,
    pub requests: Vec<Subject>,
    pub stalls: Vec<Stall>,
    /// The time of its last heartbeat, by the broker's clock.
    seen_at: i64,
    lease_ms: i64,
    /// The heartbeat as it was read, so that an equal one need not be parsed.
    value: Vec<u8>,
}

/// What the topic holds.
#[derive(Default)]
pub(crate) struct Routes {
    pub service: Option<SmolStr>,
    pub replicas: BTreeMap<SmolStr, Replica>,
    /// When each was first listened to, by the broker's clock.
    pub patterns: BTreeMap<Pattern, i64>,
    pub positions: BTreeMap<PartitionId, Position>,
}

impl Routes {
    pub fn read(broker: &Broker, topic: &SmolStr) -> Result<Self> {
        let mut routes = Self::default();
        let mut scan = Scan::new(broker, topic)?;
        let end = scan.end(broker)?;
        while let Some(message) = scan.next_before(end)? {
            routes.apply(&message, "");
        }
        Ok(routes)
    }

    pub fn running_at(&self, now: i64) -> impl Iterator<Item = (&SmolStr, &Replica)> {
        let is_running =
            move |replica: &Replica| now.saturating_sub(replica.seen_at) <= replica.lease_ms;
        self.replicas.iter().filter(move |(_, replica)| is_running(replica))
    }

    pub fn patterns_running_at(&self, now: i64) -> Vec<Pattern> {
        let all: BTreeSet<_> =
            self.running_at(now).flat_map(|(_, replica)| &replica.events).collect();
        all.into_iter().cloned().collect()
    }

    /// The time of a replica's last heartbeat. A replica uses its own as the present when it judges
    /// the others, so that an outage which they all share makes none of them look dead.
    pub fn time_of(&self, replica: &str) -> i64 {
        self.replicas.get(replica).map_or(0, |own| own.seen_at)
    }

    /// Does not count a gap in our own heartbeats against the others. While ours did not get
    /// through, theirs may not have either.
    fn forgive_silence(&mut self, silence: i64, lease_ms: i64) {
        if silence > lease_ms / 2 {
            for other in self.replicas.values_mut() {
                other.seen_at = other.seen_at.saturating_add(silence);
            }
        }
    }
}

impl View for Routes {
    fn apply(&mut self, message: &BorrowedMessage<'_>, own_id: &str) {
        let key = message.key().and_then(|key| str::from_utf8(key).ok()).unwrap_or_default();
        let time = message.timestamp().to_millis().unwrap_or_default();
        let parse = |value| serde_json::from_slice(value).ok().filter(|value: &Value| value.v == 1);
        if key == SERVICE_KEY {
            self.service = message.payload().and_then(parse).map(|value| value.service);
        } else if let Some(Ok(pattern)) = key.strip_prefix(PATTERN_PREFIX).map(Pattern::new) {
            match message.payload() {
                Some(_) => _ = self.patterns.entry(pattern).or_insert(time),
                None => _ = self.patterns.remove(&pattern),
            }
        } else if let Some(id) = key.strip_prefix(POSITION_PREFIX).and_then(parse_partition) {
            match message.payload().and_then(parse).and_then(|value| value.commit) {
                Some(position) => _ = self.positions.insert(id, position),
                None => _ = self.positions.remove(&id),
            }
        } else if let Some(id) = key.strip_prefix(REPLICA_PREFIX) {
            let known = self.replicas.remove(id);
            if id == own_id
                && let Some(own) = &known
            {
                self.forgive_silence(time.saturating_sub(own.seen_at), own.lease_ms);
            }
            let replica = message.payload().and_then(|bytes| {
                known
                    .filter(|known| known.value == bytes)
                    .or_else(|| Some(Replica::new(parse(bytes)?, bytes)))
            });
            self.replicas
                .extend(replica.map(|replica| (id.into(), Replica { seen_at: time, ..replica })));
        }
    }
}

impl Replica {
    fn new(parsed: Value, value: &[u8]) -> Self {
        Self {
            events: parsed.events.iter().filter_map(|text| text.parse().ok()).collect(),
            requests: parsed.requests.iter().filter_map(|text| text.parse().ok()).collect(),
            stalls: parsed.stalls,
            seen_at: 0,
            lease_ms: parsed.lease_ms.unwrap_or_default(),
            value: value.into(),
        }
    }
}

pub(crate) fn forget_pattern(pattern: &Pattern) -> Record {
    Record::entry(format!("{PATTERN_PREFIX}{pattern}"), None)
}

pub(crate) fn forget_position(id: &PartitionId) -> Record {
    Record::entry(position_key(id), None)
}

fn position_key((topic, partition): &PartitionId) -> String {
    format!("{POSITION_PREFIX}{topic}/{partition}")
}

fn parse_partition(text: &str) -> Option<PartitionId> {
    let (topic, partition) = text.split_once('/')?;
    Some((topic.into(), partition.parse().ok()?))
}

/// A record that changes nothing, whose append time shows the broker's clock.
pub(crate) fn clock_reading() -> Record {
    Record::entry("clock", None)
}

/// One replica's part in its service's routes.
pub(crate) struct Registry {
    broker: Arc<Broker>,
    pub table: Arc<Table<Routes>>,
    patterns: Vec<Pattern>,
    heartbeat: Value,
}

impl Registry {
    pub fn new(broker: &Arc<Broker>, wanted: &Subscriptions) -> Arc<Self> {
        let service = &broker.identity.service;
        let heartbeat = Value {
            lease_ms: Some(broker.identity.settings.lease.as_millis() as i64),
            events: wanted.events.iter().map(|pattern| pattern.as_str().into()).collect(),
            requests: wanted.requests.iter().map(|subject| subject.as_str().into()).collect(),
            ..Value::of(service)
        };
        Arc::new(Self {
            broker: Arc::clone(broker),
            table: Table::new(broker, Place::Routes(service.clone())),
            patterns: wanted.events.clone(),
            heartbeat,
        })
    }

    /// The routes as they were last read.
    pub fn routes(&self) -> parking_lot::MutexGuard<'_, Routes> {
        self.table.view()
    }

    /// Writes a heartbeat, adds what the routes lack of this replica, and removes dead replicas.
    pub async fn beat(&self) -> Result<()> {
        let identity = &self.broker.identity;
        let heartbeat = Value { stalls: identity.stalls.list(), ..self.heartbeat.clone() };
        let mut records = vec![replica_entry(&identity.replica, Some(heartbeat.to_bytes()))];
        {
            let routes = self.routes();
            let service = routes.service.is_none().then(|| SERVICE_KEY.to_owned());
            let patterns = self.patterns.iter().filter(|own| !routes.patterns.contains_key(own));
            let keys = patterns.map(|pattern| format!("{PATTERN_PREFIX}{pattern}")).chain(service);
            records.extend(
                keys.map(|key| Record::entry(key, Some(Value::of(&identity.service).to_bytes()))),
            );
            // Only replicas that have long been silent are deleted. Otherwise the deletion could land
            // after the heartbeat of one that has come back.
            let now = routes.time_of(&identity.replica);
            let is_dead = |other: &Replica| now.saturating_sub(other.seen_at) / 3 > other.lease_ms;
            let dead = routes.replicas.iter().filter(|(_, other)| is_dead(other));
            records.extend(dead.map(|(id, _)| replica_entry(id, None)));
        }
        self.table.write(records).await
    }

    /// Writes a copy of a commit, unless the routes have it. It does not block.
    pub fn save_position(&self, id: &PartitionId, position: Position) {
        if self.routes().positions.get(id) == Some(&position) {
            return;
        }
        let value = Value { commit: Some(position), ..Value::of(&self.broker.identity.service) };
        let record = Record::entry(position_key(id), Some(value.to_bytes()));
        // If it fails, the copy stays behind until the next one. That can only repeat events.
        self.broker.spawn_task("saving a position", self.table.write(vec![record]));
    }

    pub async fn withdraw(&self) -> Result<()> {
        let record = replica_entry(&self.broker.identity.replica, None);
        self.table.write(vec![record]).await
    }
}

fn replica_entry(replica: &str, value: Option<Bytes>) -> Record {
    Record::entry(format!("{REPLICA_PREFIX}{replica}"), value)
}
