//! The status of services, from their routes and their groups' commits.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use postroad_core::{
    Pattern, Result, SmolStr,
    transport::{Backlog, ServiceStatus},
};
use rdkafka::{Message, Offset, consumer::Consumer as _};

use crate::{
    broker::{Broker, Listing},
    client::{Consumer, LOOKUP_TIMEOUT, PartitionId, Reader, partition_list},
    fleet,
    group::{Bookmark, bookmarks},
    listener::places_of,
    names::Place,
    operations::live_letters,
    registry::{Routes, clock_reading},
    scan::peek,
    wire::Content,
};

const SERVICES_AT_ONCE: usize = 4;
const FETCH_WAIT: Duration = Duration::from_millis(10);
const INBOX: &str = "(inbox)";
const HAND_OVER: &str = "(hand-over";

pub(crate) async fn of_services(
    broker: &Arc<Broker>,
    only: Option<&str>,
) -> Result<Vec<ServiceStatus>> {
    let names = &broker.wire.names;
    let mut peers = broker.unblock(|broker| fleet::services(broker)).await?;
    peers.retain(|(service, _)| only.is_none_or(|only| only == service));
    let named = only.map(SmolStr::new);
    let only = only.map(|service| names.topic(&Place::Routes(service.into())));
    let topics = Arc::new(broker.unblock(|broker| broker.list_topics()).await?);
    let is_asked = |topic: &&SmolStr| {
        names.is_routes(topic) && only.as_ref().is_none_or(|only| only == *topic)
    };
    let asked: Vec<_> = topics.keys().filter(is_asked).cloned().collect();
    let statuses =
        stream::iter(asked).map(|topic| of_service(Arc::clone(broker), topic, Arc::clone(&topics)));
    let statuses: Vec<_> = statuses.buffered(SERVICES_AT_ONCE).try_collect().await?;
    let mut statuses: Vec<_> = statuses.into_iter().flatten().collect();
    for (service, members) in peers {
        match statuses.iter_mut().find(|status| status.service == service) {
            Some(status) => add_peers(status, members),
            None => {
                let topics = Arc::clone(&topics);
                let status = broker.unblock(move |broker| of_peer(broker, &service, &topics));
                let mut status = status.await?;
                add_peers(&mut status, members);
                statuses.push(status);
            }
        }
    }
    statuses
        .extend(broker.unblock(move |broker| of_unknown_targets(broker, named, &topics)).await?);
    statuses.sort_by(|a, b| a.service.cmp(&b.service));
    Ok(statuses)
}

async fn of_service(
    broker: Arc<Broker>,
    topic: SmolStr,
    topics: Arc<Listing>,
) -> Result<Option<ServiceStatus>> {
    let routes = broker.unblock(move |broker| Routes::read(broker, &topic)).await?;
    let Some(service) = routes.service.clone() else { return Ok(None) };
    if broker.clock.now().is_none() {
        // A user who may not write makes do with this host's clock.
        let _ = broker.write(Place::Routes(service.clone()), clock_reading()).await;
    }
    broker.unblock(move |broker| describe(broker, &service, &routes, &topics).map(Some)).await
}

/// An Asena service records no routes, and reads all of the fleet's events if any.
fn of_peer(broker: &Broker, service: &SmolStr, topics: &Listing) -> Result<ServiceStatus> {
    let routes = Routes { patterns: [(Pattern::new("*")?, 0)].into(), ..Routes::default() };
    let mut status = describe(broker, service, &routes, topics)?;
    status.patterns.clear();
    Ok(status)
}

/// Asena's replicas send no heartbeats, and read only the fleet's own topics.
fn add_peers(status: &mut ServiceStatus, members: Vec<String>) {
    if !members.is_empty() {
        let is_fleets = |source: &str| source != INBOX && !source.starts_with(HAND_OVER);
        status
            .backlogs
            .iter_mut()
            .for_each(|backlog| backlog.is_read |= is_fleets(&backlog.source));
        status.replicas.extend(members);
    }
}

/// Whether senders have made an inbox for a service that has never listened.
pub(crate) fn is_unknown_target(broker: &Broker, service: &SmolStr) -> Result<bool> {
    let names = &broker.wire.names;
    Ok(broker.wire.asena.is_none()
        && broker.partitions(&names.topic(&Place::Routes(service.clone())))?.is_none()
        && broker.partitions(&names.topic(&Place::Inbox(service.clone())))?.is_some())
}

/// The services that have never listened and have events waiting: all, or `only` one.
fn of_unknown_targets(
    broker: &Broker,
    only: Option<SmolStr>,
    topics: &Listing,
) -> Result<Vec<ServiceStatus>> {
    let (names, mut statuses) = (&broker.wire.names, Vec::new());
    let only = only.map(|service| names.topic(&Place::Inbox(service)));
    for (topic, &partitions) in topics {
        let Some(routes) = names.routes_beside(topic) else { continue };
        let is_asked = only.as_ref().is_none_or(|only| only == topic);
        if !is_asked || topics.contains_key(&routes) || broker.wire.asena.is_some() {
            continue;
        }
        // A topic's name may not spell the service's in full, but each event names its target.
        let ids: Vec<_> = (0..partitions).map(|partition| (topic.clone(), partition)).collect();
        let logs = broker.bounds(&ids)?;
        let first = ids.iter().zip(logs).find(|(_, log)| !log.is_empty());
        let first = Vec::from_iter(first.map(|(id, log)| (id, log.start)));
        let targets = peek(broker, &first, |record| {
            broker.wire.read(&Content::Events, record).envelope.target
        })?;
        if let Some(service) = targets.into_iter().flatten().flatten().next() {
            statuses.push(describe(broker, &service, &Routes::default(), topics)?);
        }
    }
    Ok(statuses)
}

/// A topic in which events wait for a service.
struct Queue {
    backlog: Backlog,
    is_hand_over: bool,
}

fn describe(
    broker: &Broker,
    service: &SmolStr,
    routes: &Routes,
    topics: &Listing,
) -> Result<ServiceStatus> {
    let (names, now) = (&broker.wire.names, broker.clock.best_guess());
    let replicas: Vec<_> = routes.running_at(now).map(|(id, _)| id.to_string()).collect();
    let live_patterns = routes.patterns_running_at(now);
    let requests: BTreeSet<_> =
        routes.running_at(now).flat_map(|(_, r)| r.requests.clone()).collect();

    let mut queues = BTreeMap::<SmolStr, Queue>::new();
    let mut add = |place: Place, source: String, is_read: bool| {
        let is_hand_over = matches!(place, Place::HandOver(..));
        let mut backlog = Backlog::default();
        backlog.source = source;
        let queue = queues.entry(names.topic(&place)).or_insert(Queue { backlog, is_hand_over });
        queue.backlog.is_read |= is_read;
    };
    add(Place::Inbox(service.clone()), INBOX.into(), !replicas.is_empty());
    // Patterns that name a segment go first, since a topic's name may not spell it in full.
    let mut patterns: Vec<_> = routes.patterns.keys().collect();
    patterns.sort_by_key(|pattern| pattern.first_segment().is_none());
    for pattern in patterns {
        let is_read = live_patterns.contains(pattern);
        add(
            Place::HandOver(service.clone(), pattern.clone()),
            format!("{HAND_OVER} {pattern})"),
            is_read,
        );
        for (place, _) in places_of(&broker.wire, pattern, topics) {
            let source = match &place {
                Place::Events(segment) => segment.to_string(),
                other => {
                    let topic = names.topic(other);
                    names.segment_of(&topic).unwrap_or(&topic).into()
                }
            };
            add(place, source, is_read);
        }
    }

    let mut backlogs = Vec::new();
    for (group, hand_overs) in
        [(names.service_group(service), false), (names.hand_over_group(service), true)]
    {
        let own = queues.extract_if(.., |_, queue| queue.is_hand_over == hand_overs);
        let own: Vec<_> =
            own.filter_map(|(topic, queue)| Some((*topics.get(&topic)?, topic, queue))).collect();
        if own.is_empty() {
            continue;
        }
        let reader = broker
            .reader(Reader { group: &group, ..broker.reader_settings("status", FETCH_WAIT) })?;
        for (partitions, topic, Queue { mut backlog, .. }) in own {
            let ids: Vec<_> = (0..partitions).map(|partition| (topic.clone(), partition)).collect();
            measure(broker, &reader, &ids, routes, &replicas, &mut backlog)?;
            backlogs.push(backlog);
        }
    }
    let mut status = ServiceStatus::default();
    status.service = service.to_string();
    status.replicas = replicas;
    status.patterns = routes.patterns.keys().cloned().collect();
    status.live_patterns = live_patterns;
    status.requests = requests.into_iter().collect();
    status.backlogs = backlogs;
    status.stalls =
        routes.running_at(now).flat_map(|(_, replica)| replica.stalls.clone()).collect();
    status.dead_letters = count_dead_letters(broker, service, topics)?;
    Ok(status)
}

/// Metrics ask every few seconds, so the letters are read only if their topic has changed.
fn count_dead_letters(broker: &Broker, service: &SmolStr, topics: &Listing) -> Result<u64> {
    let topic = broker.wire.names.topic(&Place::DeadLetters(service.clone()));
    // In a fleet the letters have one topic, and their removals another.
    let written = broker.wire.names.topic(&broker.wire.names.dead_letters(service));
    let existing =
        BTreeSet::from([&topic, &written]).into_iter().filter(|t| topics.contains_key(*t));
    let logs = broker.bounds(&Vec::from_iter(existing.map(|topic| (topic.clone(), 0))))?;
    let end = logs.iter().map(|log| log.end).sum();
    let (counted_at, count) = broker.letter_counts.lock().get(&topic).copied().unwrap_or_default();
    if counted_at == end {
        return Ok(count);
    }
    let count = live_letters(broker, service)?.len() as u64;
    broker.letter_counts.lock().insert(topic, (end, count));
    Ok(count)
}

fn measure(
    broker: &Broker,
    reader: &Consumer,
    ids: &[PartitionId],
    routes: &Routes,
    replicas: &[String],
    backlog: &mut Backlog,
) -> Result<()> {
    let mut oldest = Vec::new();
    for ((id, mark), log) in ids.iter().zip(bookmarks(reader, ids)?).zip(broker.bounds(ids)?) {
        let copy = || {
            let copy = routes.positions.get(id)?;
            Some(Bookmark::read(copy.offset, &copy.metadata)).filter(|copy| copy.next <= log.end)
        };
        let mark = mark.or_else(copy).unwrap_or_default();
        let unsettled = mark.unsettled.range(log.start..).count() as u64;
        let unread = (log.end - mark.next.max(log.start)).max(0).unsigned_abs();
        let is_held =
            mark.holder.as_ref().is_some_and(|holder| replicas.iter().any(|id| id == holder));
        *if is_held { &mut backlog.in_hand } else { &mut backlog.unread } += unsettled;
        backlog.unread += unread;
        if unsettled + unread > 0 {
            oldest.push((id, Offset::Offset(mark.offset().max(log.start))));
        }
    }
    let waited =
        earliest_time(reader, &oldest).map(|time| broker.clock.best_guess().saturating_sub(time));
    backlog.age = waited.map(|millis| Duration::from_millis(millis.max(0).unsigned_abs()));
    Ok(())
}

/// The earliest timestamp of these records, of those that can be read in a moment.
fn earliest_time(reader: &Consumer, records: &[(&PartitionId, Offset)]) -> Option<i64> {
    let mut unseen: BTreeSet<_> = records.iter().map(|&(id, _)| id.clone()).collect();
    reader.assign(&partition_list(records.iter().copied())).ok()?;
    let deadline = Instant::now() + LOOKUP_TIMEOUT / 3;
    let mut times = Vec::new();
    while !unseen.is_empty() && Instant::now() < deadline {
        let Some(Ok(message)) = reader.poll(FETCH_WAIT) else { continue };
        let id = (message.topic().into(), message.partition());
        if unseen.remove(&id) {
            times.extend(message.timestamp().to_millis());
            reader.incremental_unassign(&partition_list([(&id, Offset::Invalid)])).ok()?;
        }
    }
    times.into_iter().min()
}
