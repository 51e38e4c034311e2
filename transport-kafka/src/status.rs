//! The status of services, from their routes and their groups' commits.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use postroad_core::{
    Result, SmolStr,
    transport::{Backlog, ServiceStatus},
};
use rdkafka::{Message, Offset, consumer::Consumer as _};

use crate::{
    broker::{Broker, Listing},
    client::{Consumer, LOOKUP_TIMEOUT, PartitionId, Reader, partition_list},
    format_operations::FormatOperations,
    group::{CommitState, read_commits},
    listener::places_of,
    names::Place,
    registry::{Routes, clock_reading},
};

const SERVICES_AT_ONCE: usize = 4;
const FETCH_WAIT: Duration = Duration::from_millis(10);
pub(crate) const INBOX: &str = "(inbox)";
pub(crate) const HAND_OVER: &str = "(hand-over";

pub(crate) async fn of_services(
    broker: &Arc<Broker>,
    operations: &Arc<dyn FormatOperations>,
    only: Option<&str>,
) -> Result<Vec<ServiceStatus>> {
    let format = &broker.format;
    let only_routes = only.map(|service| format.topic(&Place::Routes(service.into())));
    let topics = Arc::new(broker.unblock(|broker| broker.list_topics()).await?);
    let is_asked = |topic: &&SmolStr| {
        format.names().is_routes(topic) && only_routes.as_ref().is_none_or(|only| only == *topic)
    };
    let asked: Vec<_> = topics.keys().filter(is_asked).cloned().collect();
    let statuses = stream::iter(asked).map(|topic| {
        of_service(Arc::clone(broker), Arc::clone(operations), topic, Arc::clone(&topics))
    });
    let statuses: Vec<_> = statuses.buffered(SERVICES_AT_ONCE).try_collect().await?;
    let mut statuses: Vec<_> = statuses.into_iter().flatten().collect();

    let (operations, only) = (Arc::clone(operations), only.map(SmolStr::new));
    let complete = move |broker: &Arc<Broker>| {
        operations.complete_status(broker, only.as_deref(), &topics, &mut statuses)?;
        statuses.sort_by(|a, b| a.service.cmp(&b.service));
        Ok(statuses)
    };
    broker.unblock(complete).await
}

async fn of_service(
    broker: Arc<Broker>,
    operations: Arc<dyn FormatOperations>,
    topic: SmolStr,
    topics: Arc<Listing>,
) -> Result<Option<ServiceStatus>> {
    let routes = broker.unblock(move |broker| Routes::read(broker, &topic)).await?;
    let Some(service) = routes.service.clone() else { return Ok(None) };
    if broker.clock.now().is_none() {
        // A user who may not write makes do with this host's clock.
        let _ = broker.write(Place::Routes(service.clone()), clock_reading()).await;
    }
    broker
        .unblock(move |broker| describe(broker, &*operations, &service, &routes, &topics).map(Some))
        .await
}

/// A topic in which events wait for a service.
struct Queue {
    backlog: Backlog,
    is_hand_over: bool,
}

/// The status of a service that has these routes. It blocks.
pub(crate) fn describe(
    broker: &Broker,
    operations: &dyn FormatOperations,
    service: &SmolStr,
    routes: &Routes,
    topics: &Listing,
) -> Result<ServiceStatus> {
    let (format, now) = (&*broker.format, broker.clock.best_guess());
    let replicas: Vec<_> = routes.running_at(now).map(|(id, _)| id.to_string()).collect();
    let live_patterns = routes.patterns_running_at(now);
    let requests: BTreeSet<_> =
        routes.running_at(now).flat_map(|(_, r)| r.requests.clone()).collect();

    let mut queues = BTreeMap::<SmolStr, Queue>::new();
    let mut add = |place: Place, source: String, is_read: bool| {
        let is_hand_over = matches!(place, Place::HandOver(..));
        let mut backlog = Backlog::default();
        backlog.source = source;
        let queue = queues.entry(format.topic(&place)).or_insert(Queue { backlog, is_hand_over });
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
        for (place, _) in places_of(&*broker.format, pattern, topics) {
            let source = match &place {
                Place::Events(segment) => segment.to_string(),
                other => {
                    let topic = format.topic(other);
                    format.names().segment_of(&topic).unwrap_or(&topic).into()
                }
            };
            add(place, source, is_read);
        }
    }

    let mut backlogs = Vec::new();
    for (group, hand_overs) in
        [(format.service_group(service), false), (format.names().hand_over_group(service), true)]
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
    status.dead_letters = count_dead_letters(broker, operations, service, topics)?;
    Ok(status)
}

/// Metrics ask every few seconds, so the letters are read only if their topic has changed.
fn count_dead_letters(
    broker: &Broker,
    operations: &dyn FormatOperations,
    service: &SmolStr,
    topics: &Listing,
) -> Result<u64> {
    let topic = broker.format.topic(&Place::DeadLetters(service.clone()));
    // A format may keep the letters in one topic, and their removals in another.
    let written = broker.format.topic(&broker.format.dead_letter_place(service));
    let existing =
        BTreeSet::from([&topic, &written]).into_iter().filter(|t| topics.contains_key(*t));
    let logs = broker.bounds(&Vec::from_iter(existing.map(|topic| (topic.clone(), 0))))?;
    let end = logs.iter().map(|log| log.end).sum();
    let (counted_at, count) = broker.letter_counts.lock().get(&topic).copied().unwrap_or_default();
    if counted_at == end {
        return Ok(count);
    }
    let count = operations.live_letters(broker, service)?.len() as u64;
    broker.letter_counts.lock().insert(topic, (end, count));
    Ok(count)
}

/// Fills in a backlog from the group's commits for the partitions of one topic.
fn measure(
    broker: &Broker,
    reader: &Consumer,
    ids: &[PartitionId],
    routes: &Routes,
    replicas: &[String],
    backlog: &mut Backlog,
) -> Result<()> {
    let mut oldest = Vec::new();
    for ((id, state), log) in ids.iter().zip(read_commits(reader, ids)?).zip(broker.bounds(ids)?) {
        let copy = || {
            let copy = routes.positions.get(id)?;
            Some(CommitState::read(copy.offset, &copy.metadata)).filter(|copy| copy.next <= log.end)
        };
        let state = state.or_else(copy).unwrap_or_default();
        let unsettled = state.unsettled.range(log.start..).count() as u64;
        let unread = (log.end - state.next.max(log.start)).max(0).unsigned_abs();
        let is_held =
            state.holder.as_ref().is_some_and(|holder| replicas.iter().any(|id| id == holder));
        if is_held {
            backlog.in_hand += unsettled;
        } else {
            backlog.unread += unsettled;
        }
        backlog.unread += unread;
        if unsettled + unread > 0 {
            oldest.push((id, Offset::Offset(state.offset().max(log.start))));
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
