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
    client::{Consumer, LOOKUP_TIMEOUT, PartitionId, Role, partition_list},
    fleet,
    group::bookmarks,
    listener::places_of,
    names::Place,
    operations::live_letters,
    registry::{Routes, clock_reading},
    threads::Detached,
};

const SERVICES_AT_ONCE: usize = 4;
const FETCH_WAIT: Duration = Duration::from_millis(10);

pub(crate) async fn of_services(
    broker: &Arc<Broker>,
    only: Option<&str>,
) -> Result<Vec<ServiceStatus>> {
    let names = &broker.wire.names;
    let mut peers = broker.unblock(|broker| fleet::services(broker)).await?;
    peers.retain(|(service, _)| only.is_none_or(|only| only == service));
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
        if statuses.iter().all(|status| status.service != service) {
            let topics = Arc::clone(&topics);
            statuses.push(
                broker.unblock(move |broker| of_peer(broker, &service, members, &topics)).await?,
            );
        }
    }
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
fn of_peer(
    broker: &Broker,
    service: &SmolStr,
    replicas: Vec<String>,
    topics: &Listing,
) -> Result<ServiceStatus> {
    let routes = Routes { patterns: [(Pattern::new("*")?, 0)].into(), ..Routes::default() };
    let mut status = describe(broker, service, &routes, topics)?;
    status.backlogs.iter_mut().for_each(|backlog| backlog.is_read = !replicas.is_empty());
    status.replicas = replicas;
    status.patterns.clear();
    Ok(status)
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
    add(Place::Inbox(service.clone()), "(inbox)".into(), !replicas.is_empty());
    // Patterns that name a segment go first, since a topic's name may not spell it in full.
    let mut patterns: Vec<_> = routes.patterns.keys().collect();
    patterns.sort_by_key(|pattern| pattern.first_segment().is_none());
    for pattern in patterns {
        let is_read = live_patterns.contains(pattern);
        add(
            Place::HandOver(service.clone(), pattern.clone()),
            format!("(hand-over {pattern})"),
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
        let reader = Detached::new(broker.consumer(Role::Reader {
            name: "status",
            group: &group,
            wait: FETCH_WAIT,
        })?);
        for (partitions, topic, Queue { mut backlog, .. }) in own {
            let ids: Vec<_> = (0..partitions).map(|partition| (topic.clone(), partition)).collect();
            measure(broker, &reader, &ids, &replicas, &mut backlog)?;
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
    replicas: &[String],
    backlog: &mut Backlog,
) -> Result<()> {
    let mut oldest = Vec::new();
    for ((id, mark), log) in ids.iter().zip(bookmarks(reader, ids)?).zip(broker.bounds(ids)?) {
        let mark = mark.unwrap_or_default();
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
