//! Removes the messages that every reader has finished with, beyond a recent history.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{History, Inspect, connection::Connection, monitor::Monitor};
use crate::{
    Counter, Result,
    cluster::{
        Address, Checkpoint, Destination, Directory, Document, Members, Position, ProgressStore,
        ServiceRecord, Stream, Topic,
    },
};

/// Messages that nobody reads get this many times the room of the history.
const STRANDED_FACTOR: u64 = 10;
/// An address with little traffic is trimmed this long after it was first used.
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// Trimming follows the traffic: whoever writes or reads an address trims it now and then.
pub(super) struct Trimmer {
    connection: Arc<Connection>,
    monitor: Arc<Monitor>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    traffic: HashMap<Destination, Traffic>,
    trimming: HashSet<Destination>,
    has_timer: bool,
    has_warned_of: HashSet<Topic>,
}

/// What this replica has seen of an address since it last trimmed it.
struct Traffic {
    messages: u64,
    bytes: u64,
    /// Trimming is due at either of these.
    due_at: History,
    /// The mean size of the messages that were last seen.
    message_size: u64,
}

impl Traffic {
    /// Trimming is due after a random part of the history, at most a quarter. So a crowd of processes
    /// that each write a few events trims about as often as one that writes them all.
    fn new(history: History) -> Self {
        let part = |whole: u64| fastrand::u64(..=whole / 4);
        let due_at = History { events: part(history.events), bytes: part(history.bytes) };
        Self { messages: 0, bytes: 0, due_at, message_size: 0 }
    }

    fn is_due(&self) -> bool {
        self.messages > self.due_at.events || self.bytes > self.due_at.bytes
    }
}

/// The groups that must not lose the messages of an address.
struct Readers {
    /// Each one's name, and the position up to which it has settled.
    groups: Vec<(String, Position)>,
    /// Nobody may ever come for the messages, so even unsettled ones are limited.
    is_stranded: bool,
}

impl Trimmer {
    pub fn new(connection: &Arc<Connection>, monitor: &Arc<Monitor>) -> Self {
        Self {
            connection: Arc::clone(connection),
            monitor: Arc::clone(monitor),
            state: Mutex::default(),
        }
    }

    /// Counts messages that were written or read, and starts to trim their address when that is due.
    pub fn note(self: &Arc<Self>, destination: &Destination, messages: usize, bytes: usize) {
        if !matches!(destination, Destination::Events(_) | Destination::Requests(..)) {
            return;
        }
        let mut state = self.state.lock();
        if !state.traffic.contains_key(destination) {
            state
                .traffic
                .insert(destination.clone(), Traffic::new(self.connection.broker().history()));
        }
        if let Some(traffic) = state.traffic.get_mut(destination) {
            traffic.messages += messages as u64;
            traffic.bytes += bytes as u64;
            traffic.message_size = traffic.bytes / traffic.messages.max(1);
        }
        self.start_if_due(&mut state, destination);
        if !std::mem::replace(&mut state.has_timer, true) {
            self.connection.tasks.spawn("the trimmer's timer", Arc::clone(self).trim_all_later());
        }
    }

    async fn trim_all_later(self: Arc<Self>) {
        sleep(LONGEST_DELAY).await;
        let mut state = self.state.lock();
        state.has_timer = false;
        for (destination, traffic) in std::mem::take(&mut state.traffic) {
            self.start(&mut state, &destination, traffic.message_size);
        }
    }

    fn start_if_due(self: &Arc<Self>, state: &mut State, destination: &Destination) {
        let Some(traffic) = state.traffic.get_mut(destination) else { return };
        if traffic.is_due() && !state.trimming.contains(destination) {
            // The entry stays for the timer, since the latest messages are not settled yet.
            let message_size = traffic.message_size;
            *traffic = Traffic { message_size, ..Traffic::new(self.connection.broker().history()) };
            self.start(state, destination, message_size);
        }
    }

    fn start(self: &Arc<Self>, state: &mut State, destination: &Destination, size: u64) {
        if !state.trimming.insert(destination.clone()) {
            return;
        }
        let (trimmer, destination) = (Arc::clone(self), destination.clone());
        self.connection.tasks.spawn_finishing("the trimmer", async move {
            // The next traffic brings another try.
            if let Err(error) = trimmer.trim(&destination, size).await {
                tracing::debug!("could not trim {}: {error}", destination.address());
            }
            trimmer.state.lock().trimming.remove(&destination);
            // Enough may have come meanwhile for another round.
            trimmer.start_if_due(&mut trimmer.state.lock(), &destination);
        });
    }

    async fn trim(&self, destination: &Destination, message_size: u64) -> Result<()> {
        let (connection, address) = (&*self.connection, destination.address());
        let history = connection.broker().history();
        let room = history.events.min(history.bytes / message_size.max(1));
        let (readers, counts, history_kept) = match destination {
            Destination::Events(stream) => {
                let counts = self.counts_of(&stream.topic).await?;
                // Only a first segment has readers to come. The latest event shows that nothing was lost.
                let is_segment = stream.topic.service().is_none();
                let kept = if is_segment { share_of(room, &counts) } else { 1 };
                (self.readers_of(stream).await?, counts, kept)
            }
            _ => (self.responders(&address).await?, Vec::new(), 1),
        };
        let settled_to =
            readers.groups.iter().map(|(_, settled_to)| *settled_to).min().unwrap_or(0);
        let mut up_to = 0;
        if settled_to > 0 {
            up_to = self.position_leaving(&address, history_kept).await?.min(settled_to);
        }
        if readers.is_stranded {
            let kept = share_of(room.saturating_mul(STRANDED_FACTOR), &counts);
            up_to = up_to.max(self.position_leaving(&address, kept).await?);
        }
        if up_to > 0 {
            self.remove(destination, settled_to, up_to).await?;
        }
        for (group, settled_to) in readers.groups {
            let progress = ProgressStore::new(&address, &group);
            progress.remove_up_to(connection, settled_to.max(up_to)).await?;
        }
        Ok(())
    }

    async fn remove(
        &self,
        from: &Destination,
        settled_to: Position,
        up_to: Position,
    ) -> Result<()> {
        let (connection, address) = (&*self.connection, from.address());
        let Destination::Events(Stream { topic, .. }) = from else {
            return connection.trim(&address, up_to).await;
        };
        if !self.monitor.directory().is_trimmed(topic) {
            let mark = |directory: &mut Directory| {
                directory.mark_trimmed(topic);
                Ok(())
            };
            self.monitor.update(mark).await?;
        }
        let mut unhandled = 0;
        if up_to > settled_to {
            let before = connection.count(&address, settled_to).await?;
            unhandled = before.saturating_sub(connection.count(&address, up_to).await?);
        }
        connection.trim(&address, up_to).await?;
        connection.identity.counters.add(Counter::UnsubscribedTrimmed, unhandled);
        if unhandled > 0 && self.state.lock().has_warned_of.insert(topic.clone()) {
            tracing::warn!("{}, so its oldest events are dropped", why_stranded(topic));
        }
        Ok(())
    }

    /// A position after which the address has at least `kept` messages, and not many more. It is 0 if
    /// the address has no more than that.
    async fn position_leaving(&self, address: &Address, kept: u64) -> Result<Position> {
        let connection = &*self.connection;
        if connection.count(address, 0).await? <= kept {
            return Ok(0);
        }
        let last = connection.last(address).await?;
        // Positions may have gaps, so this looks twice as far back until it has passed enough messages.
        let mut distance = kept;
        while distance < last && connection.count(address, last - distance).await? < kept {
            distance = distance.saturating_mul(2);
        }
        if distance == kept {
            return Ok(last.saturating_sub(distance));
        }
        let (mut enough, mut too_few) = (last.saturating_sub(distance), last - distance / 2);
        for _ in 0..4 {
            let middle = enough.midpoint(too_few);
            if connection.count(address, middle).await? >= kept {
                enough = middle;
            } else {
                too_few = middle;
            }
        }
        Ok(enough)
    }

    /// How many messages each of the topic's streams has, fewest first.
    async fn counts_of(&self, topic: &Topic) -> Result<Vec<u64>> {
        let mut counts = Vec::new();
        for stream in self.monitor.directory().streams_of(topic) {
            counts.push(self.connection.count(&stream.address(), 0).await?);
        }
        counts.sort_unstable();
        Ok(counts)
    }

    async fn readers_of(&self, stream: &Stream) -> Result<Readers> {
        let (connection, topic) = (&*self.connection, &stream.topic);
        let mut groups = Vec::new();
        for (service, record) in ServiceRecord::all(connection).await? {
            if topic.is_read_by(&service, &record.routes) {
                let settled_to = self.settled_to(&service, stream).await?;
                groups.push((service.into(), settled_to.max(record.start_of(stream))));
            }
        }
        let mut is_stranded = groups.is_empty();
        if let Topic::HandOver(service, _) = topic {
            let members = Members::living(connection, service, connection.clock.earliest()).await?;
            is_stranded = !topic.is_read_by(service, &members.routes());
        }
        Ok(Readers { groups, is_stranded })
    }

    async fn settled_to(&self, service: &str, stream: &Stream) -> Result<Position> {
        let (connection, address) = (&*self.connection, stream.address());
        if stream.shard.is_some() {
            let key = Checkpoint::key(service, &address);
            return Ok(Document::<Checkpoint>::load(connection, key).await?.value().settled_to());
        }
        let group = connection.group(&address, &Address::word(service).to_string()).await?;
        Ok(group.unwrap_or_default().settled_to)
    }

    /// Requests are always limited, since their callers give up and their responders may never return.
    async fn responders(&self, address: &Address) -> Result<Readers> {
        let group = self.connection.group(address, Destination::RESPONDERS).await?;
        let settled_to = group.unwrap_or_default().settled_to;
        Ok(Readers {
            groups: vec![(Destination::RESPONDERS.into(), settled_to)],
            is_stranded: true,
        })
    }
}

/// How many messages each of a topic's streams may keep, so that together they keep `room`.
/// What a short stream does not need goes to the longer ones. `counts` are in rising order.
fn share_of(room: u64, counts: &[u64]) -> u64 {
    let mut left = room;
    for (shorter, &count) in counts.iter().enumerate() {
        let share = left.div_ceil((counts.len() - shorter) as u64);
        if count > share {
            return share.max(1);
        }
        left -= count;
    }
    room.max(1)
}

fn why_stranded(topic: &Topic) -> String {
    match topic {
        Topic::Segment(segment) => format!("no service subscribes to {segment}.*"),
        Topic::Unknown(name) => format!("nothing reads {name}"),
        Topic::Inbox(service) => format!("the service {service} has never run"),
        Topic::HandOver(service, pattern) => {
            format!("no replica of {service} listens to {pattern}")
        }
    }
}

#[test]
fn a_topics_streams_together_keep_its_room() {
    for (counts, share) in [
        (&[][..], 100),
        (&[0, 0, 500], 100),
        (&[10, 20, 500], 70),
        (&[10, 500, 500], 45),
        (&[10, 20, 30], 100),
    ] {
        assert_eq!(share_of(100, counts), share, "{counts:?}");
    }
}
