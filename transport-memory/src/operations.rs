//! Status, dead letters and watching.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use postroad_core::{
    Envelope, Error, ErrorKind, Pattern, Result,
    transport::{Backlog, Operations, ServiceStatus, StoredDeadLetter},
};
use tokio::sync::mpsc;

use crate::{
    MemoryTransport,
    namespace::{Namespace, Service, Source},
    queue::Queue,
};

/// How far a tail may fall behind before it is cut off.
const TAIL_BUFFER: usize = 100_000;

#[async_trait]
impl Operations for MemoryTransport {
    async fn status(&self, only: Option<&str>) -> Result<Vec<ServiceStatus>> {
        let (mut state, link) = self.reach()?;
        let space = state.namespace(link);
        let services = space.services.iter();
        let services = services.filter(|(name, _)| only.is_none_or(|only| only == *name));
        Ok(services.map(|(name, service)| status(space, name, service)).collect())
    }

    async fn is_unknown_target(&self, service: &str) -> Result<bool> {
        let (mut state, link) = self.reach()?;
        Ok(state.namespace(link).services.get(service).is_some_and(|known| !known.has_listened))
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        let (mut state, link) = self.reach()?;
        let (sender, mut events) = mpsc::channel(TAIL_BUFFER);
        state.namespace(link).tails.push((pattern.clone(), sender));
        let events = stream::poll_fn(move |cx| events.poll_recv(cx));
        let cut_off = Error::new(ErrorKind::Unavailable, "the tail fell too far behind");
        Ok(events.map(|event| Ok((*event).clone())).chain(stream::iter([Err(cut_off)])).boxed())
    }

    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let (mut state, link) = self.reach()?;
        let letters = state.namespace(link).dead_letters.get(service).cloned().unwrap_or_default();
        let stored =
            |(position, letter): (u64, _)| Ok(StoredDeadLetter::new(letter, position.to_string()));
        Ok(stream::iter(letters).map(stored).boxed())
    }

    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()> {
        let (mut state, link) = self.reach()?;
        if let Some(letters) = state.namespace(link).dead_letters.get_mut(service) {
            for position in positions.iter().filter_map(|position| position.parse().ok()) {
                letters.remove(&position);
            }
        }
        Ok(())
    }

    async fn remove_service(&self, service: &str, only: Option<&Pattern>) -> Result<()> {
        let (mut state, link) = self.reach()?;
        let is_removed = |pattern: &Pattern| only.is_none_or(|only| only == pattern);
        state.namespace(link).forget(service, is_removed, only.is_none());
        Ok(())
    }

    async fn remove_namespace(&self) -> Result<()> {
        let (mut state, link) = self.reach()?;
        state.lose_data(Some(link));
        Ok(())
    }
}

fn status(space: &Namespace, name: &str, service: &Service) -> ServiceStatus {
    let replicas = || space.replicas.values().filter(|replica| replica.runs_as(name));
    let requests: BTreeSet<_> = replicas().flat_map(|replica| &replica.wanted.requests).collect();
    let backlogs = service.queues.iter().map(|(source, &id)| backlog(source, &space.queues[id]));
    let mut status = ServiceStatus::default();
    status.service = name.into();
    status.replicas = replicas().map(|replica| replica.link.identity.replica.to_string()).collect();
    status.patterns = service.patterns.iter().cloned().collect();
    status.live_patterns = space.live_patterns(name);
    status.requests = requests.into_iter().cloned().collect();
    status.backlogs = backlogs.collect();
    status.dead_letters = space.dead_letters.get(name).map_or(0, BTreeMap::len) as u64;
    status.stalls = replicas().flat_map(|replica| replica.link.identity.stalls.list()).collect();
    status
}

fn backlog(source: &Source, queue: &Queue) -> Backlog {
    let mut backlog = Backlog::default();
    backlog.source = match source {
        Source::Segment(name) => name.to_string(),
        Source::Inbox => "(inbox)".into(),
        Source::HandOver(pattern) => format!("(hand-over {pattern})"),
    };
    backlog.unread = queue.unread() as u64;
    backlog.in_hand = queue.in_hand() as u64;
    backlog.age = queue.age();
    backlog.is_read = !queue.readers.is_empty();
    backlog
}
