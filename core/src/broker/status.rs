//! Putting a service's status together from its records and the broker's counts.

use std::{collections::BTreeSet, time::Duration};

use futures::future::try_join_all;

use super::{Capacity, GroupState, Inspect, connection::Connection, replica::Replica};
use crate::{
    Result,
    cluster::{
        Address, Checkpoint, Destination, Directory, Document, Members, ServiceRecord, Stream,
    },
    transport::{Backlog, ServiceStatus},
};

/// Every service that has listened, or that events wait for, or only the named one.
pub(super) async fn status(replica: &Replica, only: Option<&str>) -> Result<Vec<ServiceStatus>> {
    let connection = &*replica.connection;
    let directory = replica.monitor.refresh().await?;
    // A full broker may be unable to tell the time, and its status matters all the more.
    let _ = connection.read_clock().await;
    let names = match only {
        Some(name) => BTreeSet::from([name.into()]),
        None => {
            let mut names = BTreeSet::from_iter(ServiceRecord::names(connection).await?);
            names.extend(directory.topics().filter_map(|topic| topic.service().map(Into::into)));
            names
        }
    };
    let mut all = Vec::new();
    for name in names {
        all.extend(status_of(connection, &directory, &name).await?);
    }
    Ok(all)
}

/// Whether no running replica has an event or a request left to read or to settle.
pub(super) async fn is_settled(replica: &Replica) -> Result<bool> {
    let connection = &*replica.connection;
    for service in status(replica, None).await? {
        if service.backlogs.iter().any(|it| it.is_read && it.unread + it.in_hand > 0) {
            return Ok(false);
        }
        for subject in service.requests {
            for target in [None, Some(service.service.as_str().into())] {
                let address = Destination::Requests(subject.clone(), target).address();
                let group = connection.group(&address, Destination::RESPONDERS).await?;
                if group.is_some_and(|group| group.unread + group.in_flight > 0) {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}

async fn status_of(
    connection: &Connection,
    directory: &Directory,
    service: &str,
) -> Result<Option<ServiceStatus>> {
    let found = ServiceRecord::find(connection, service).await?;
    let has_listened = found.is_some();
    let record = found.unwrap_or_default();
    let members = Members::living(connection, service, connection.clock.earliest()).await?;
    let live_routes = members.routes();
    let is_running = members.iter().next().is_some();

    let mut backlogs = Vec::new();
    for topic in directory.topics().filter(|topic| topic.is_read_by(service, &record.routes)) {
        let is_read = is_running && topic.is_read_by(service, &live_routes);
        let mut backlog = Backlog { source: topic.label(), is_read, ..Backlog::default() };
        let streams = directory.streams_of(&topic);
        let depths = streams.iter().map(|stream| depth(connection, service, &record, stream));
        for (state, age) in try_join_all(depths).await? {
            backlog.unread += state.unread;
            // What a replica left unsettled waits like the rest until another reads it.
            *(if is_read { &mut backlog.in_hand } else { &mut backlog.unread }) += state.in_flight;
            backlog.age = backlog.age.max(age);
        }
        backlogs.push(backlog);
    }
    if !has_listened && backlogs.iter().all(|backlog| backlog.unread == 0) {
        return Ok(None);
    }
    let letters = Destination::DeadLetters(service.into()).address();
    Ok(Some(ServiceStatus {
        service: service.into(),
        replicas: members.iter().map(|(id, _)| id.to_string()).collect(),
        patterns: record.routes.events.into_iter().collect(),
        live_patterns: live_routes.events.into_iter().collect(),
        requests: live_routes.requests.into_iter().collect(),
        backlogs,
        dead_letters: connection.count(&letters, 0).await?,
        stalls: members.iter().flat_map(|(_, member)| member.stalls.clone()).collect(),
    }))
}

/// How far the service has got in `stream`, and the age of its oldest unsettled event.
async fn depth(
    connection: &Connection,
    service: &str,
    record: &ServiceRecord,
    stream: &Stream,
) -> Result<(GroupState, Option<Duration>)> {
    let address = stream.address();
    let stored = match stream.shard {
        Some(_) => shard_state(connection, service, &address).await?,
        None => connection.group(&address, &Address::word(service).to_string()).await?,
    };
    let state = match stored {
        Some(state) => state,
        None => {
            let settled_to = record.start_of(stream);
            let unread = connection.count(&address, settled_to).await?;
            GroupState { settled_to, in_flight: 0, unread }
        }
    };
    if state.unread + state.in_flight == 0 {
        return Ok((state, None));
    }
    let one = Capacity { messages: 1, bytes: 1 };
    let oldest = connection.read_now(&address, state.settled_to, one).await?;
    let age = oldest.first().map(|it| connection.clock.earliest().saturating_sub(it.stored_at));
    Ok((state, age.map(Duration::from_millis)))
}

async fn shard_state(
    connection: &Connection,
    service: &str,
    shard: &Address,
) -> Result<Option<GroupState>> {
    let document =
        Document::<Checkpoint>::load(connection, Checkpoint::key(service, shard)).await?;
    if document.version().is_none() {
        return Ok(None);
    }
    let checkpoint = document.value();
    Ok(Some(GroupState {
        settled_to: checkpoint.settled_to(),
        in_flight: checkpoint.unsettled_count,
        unread: connection.count(shard, checkpoint.read_to).await?,
    }))
}
