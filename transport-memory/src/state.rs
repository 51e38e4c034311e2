//! All that the broker holds, under one lock: publishing, settling and faults.

use std::sync::Arc;

use foldhash::HashMap;
use postroad_core::{Counter, Envelope, Error, ErrorKind, Result};
use tokio::{sync::oneshot, time::Instant};

use crate::{
    brake::Pause,
    link::{Link, Settlement, Verdict},
    namespace::Namespace,
    queue::Message,
};

#[derive(Default)]
pub(crate) struct State {
    pub namespaces: HashMap<String, Namespace>,
    pub history_limit: Option<usize>,
    pub journal: Option<Vec<Arc<Envelope>>>,
    pub is_down: bool,
    pub refuses_dead_letters: bool,
    pub publishes_to_fail: usize,
    pub events_to_duplicate: usize,
    /// What was published during the outage, in order.
    parked: Vec<(Arc<Link>, Publish, oneshot::Sender<Result<()>>)>,
    settled_watchers: Vec<oneshot::Sender<()>>,
    /// Tags, link ids and positions are never used twice, so a stale one finds nothing.
    last_number: u64,
    spare_settlements: Vec<Settlement>,
    /// Settled messages, for a pump to free once it has let go of the lock.
    pub spent: Vec<Message>,
}

pub(crate) enum Publish {
    Event(Arc<Envelope>),
    Request(Arc<Envelope>),
}

/// What a sender waits for.
pub(crate) enum Published {
    /// It is stored.
    Now(Option<Box<Pause>>),
    /// It will be, once the outage ends.
    Later(oneshot::Receiver<Result<()>>),
}

impl State {
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn namespace(&mut self, link: &Link) -> &mut Namespace {
        self.namespaces.entry(link.namespace().into()).or_default()
    }

    pub fn check_reachable(&self, link: &Link) -> Result<()> {
        let problem = if link.has_crashed() {
            "this replica has crashed"
        } else if link.is_closed() {
            "the transport is closed"
        } else if self.is_down {
            "the broker is down"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unavailable, problem))
    }

    pub fn publish(&mut self, link: &Arc<Link>, message: Publish) -> Result<Published> {
        if link.is_closed() {
            return Err(Error::new(ErrorKind::Shutdown, "the transport is closed"));
        }
        if link.has_crashed() {
            return Err(Error::new(ErrorKind::PublishFailed, "this replica has crashed"));
        }
        if take_one(&mut self.publishes_to_fail) {
            return Err(Error::new(ErrorKind::PublishFailed, "the broker refused the write"));
        }
        if self.is_down {
            if self.parked.len() == self.parked.capacity() {
                self.parked.retain(|(.., sender)| !sender.is_closed());
                self.parked.reserve(self.parked.len());
            }
            let (sender, confirmation) = oneshot::channel();
            self.parked.push((Arc::clone(link), message, sender));
            return Ok(Published::Later(confirmation));
        }
        let (Publish::Event(envelope) | Publish::Request(envelope)) = &message;
        let record = self.journal.is_some().then(|| Arc::clone(envelope));
        let pause = match message {
            Publish::Event(event) => self.store(link, event),
            Publish::Request(request) => self.request(link, request).map(|()| None)?,
        };
        if let Some((journal, record)) = self.journal.as_mut().zip(record) {
            journal.push(record);
        }
        Ok(Published::Now(pause))
    }

    fn store(&mut self, link: &Link, event: Arc<Envelope>) -> Option<Box<Pause>> {
        let space = self.namespaces.get_mut(link.namespace())?;
        let copy = take_one(&mut self.events_to_duplicate).then(|| Arc::clone(&event));
        let mut store = |event| {
            let stored = space.store(event, self.history_limit);
            if stored.trimmed > 0 {
                link.identity.counters.add(Counter::UnsubscribedTrimmed, stored.trimmed);
            }
            stored.pause
        };
        copy.map(&mut store);
        store(event)
    }

    fn request(&mut self, link: &Arc<Link>, request: Arc<Envelope>) -> Result<()> {
        let address = (request.subject.clone(), request.target.clone());
        let space = self.namespaces.get_mut(link.namespace());
        let Some(queue) = space.and_then(|s| s.queues.get_mut(*s.requests.get(&address)?)) else {
            let why = match address {
                (subject, Some(service)) => format!("{service} does not serve {subject}"),
                (subject, None) => format!("nothing serves {subject}"),
            };
            return Err(Error::new(ErrorKind::NotFound, why));
        };
        queue.push_request(Message::new(request, Instant::now(), Some(Arc::clone(link))));
        while queue.deal(&mut self.last_number) {}
        Ok(())
    }

    /// One round of a replica's pump. Returns whether it delivered anything.
    pub fn serve(&mut self, link: &Link) -> bool {
        if self.is_down {
            return false;
        }
        self.apply_settlements(link);
        self.report_if_settled();
        let Some(space) = self.namespaces.get_mut(link.namespace()) else { return false };
        let Some(replica) = space.replicas.get_mut(&link.id) else { return false };
        let deal = |&queue: &usize| space.queues[queue].deal(&mut self.last_number);
        let dealt = replica.reads.iter().position(deal);
        dealt.inspect(|position| replica.reads.rotate_left(position + 1)).is_some()
    }

    pub fn apply_settlements(&mut self, link: &Link) {
        let mut settlements = std::mem::take(&mut self.spare_settlements);
        link.swap_settlements(&mut settlements);
        if let Some(space) = self.namespaces.get_mut(link.namespace()) {
            self.spent.extend(settlements.drain(..).filter_map(|one| apply(space, link, one)));
        }
        self.spare_settlements = settlements;
    }

    pub fn apply(&mut self, link: &Link, settlement: Settlement) {
        if let Some(space) = self.namespaces.get_mut(link.namespace()) {
            apply(space, link, settlement);
        }
    }

    /// What the replica holds is taken over as its engine lets go, so no key runs in two places.
    pub fn crash(&mut self, link: &Link) {
        self.apply_settlements(link);
        link.mark_crashed();
        let space = self.namespace(link);
        for &queue in space.replicas.get(&link.id).iter().flat_map(|replica| &replica.reads) {
            space.queues[queue].remove_reader(link);
        }
        self.parked.retain(|(sender, ..)| sender.id != link.id);
        self.report_if_settled();
    }

    pub fn disconnect(&mut self, link: &Link) {
        self.apply_settlements(link);
        link.mark_closed();
        let space = self.namespace(link);
        for queue in space.replicas.remove(&link.id).into_iter().flat_map(|replica| replica.reads) {
            space.queues[queue].remove_reader(link);
            space.queues[queue].give_back_all(link);
        }
        self.parked.retain(|(sender, ..)| sender.id != link.id);
        self.report_if_settled();
    }

    pub fn come_back(&mut self) {
        self.is_down = false;
        for (link, message, sender) in std::mem::take(&mut self.parked) {
            if !sender.is_closed() {
                let _ = sender.send(self.publish(&link, message).map(drop));
            }
        }
        let replicas = self.namespaces.values().flat_map(|space| space.replicas.values());
        replicas.for_each(|replica| replica.link.wake.notify_one());
        self.report_if_settled();
    }

    /// Empties the namespace of `link` on purpose, or with `None` every namespace by accident.
    pub fn lose_data(&mut self, link: Option<&Link>) {
        match link {
            Some(link) => self.namespace(link).lose_data(),
            None => {
                tracing::error!("the broker has lost its data");
                for space in self.namespaces.values_mut() {
                    space.lose_data();
                    for replica in space.replicas.values() {
                        replica.link.identity.counters.add(Counter::DataLosses, 1);
                    }
                }
            }
        }
        self.report_if_settled();
    }

    pub fn watch_settled(&mut self) -> oneshot::Receiver<()> {
        let (sender, settled) = oneshot::channel();
        self.settled_watchers.retain(|watcher| !watcher.is_closed());
        self.settled_watchers.push(sender);
        self.report_if_settled();
        settled
    }

    pub fn report_if_settled(&mut self) {
        let mut queues = self.namespaces.values().flat_map(|space| &space.queues);
        if !self.settled_watchers.is_empty() && queues.all(|(_, queue)| queue.is_settled()) {
            for watcher in self.settled_watchers.drain(..) {
                let _ = watcher.send(());
            }
        }
    }
}

/// Gives the event, if that was the end of it.
fn apply(space: &mut Namespace, link: &Link, settlement: Settlement) -> Option<Message> {
    let Settlement { queue, tag, verdict } = settlement;
    let queue = space.queues.get_mut(queue)?;
    match verdict {
        Verdict::Note(_) if link.has_crashed() => {}
        _ if link.has_crashed() => queue.give_back(tag, true),
        Verdict::Done => return queue.finish(tag),
        Verdict::Reply(reply) => {
            if let Some(request) = queue.finish(tag) {
                request.answer(reply);
            }
        }
        Verdict::Note(progress) => {
            if let Some(event) = queue.held(tag) {
                event.progress = Some(progress);
            }
        }
        Verdict::Release(progress) => {
            if let Some(event) = queue.held(tag).filter(|_| progress.is_some()) {
                event.progress = progress;
            }
            queue.give_back(tag, false);
        }
    }
    None
}

/// Uses up one of a counted fault.
fn take_one(left: &mut usize) -> bool {
    left.checked_sub(1).inspect(|&fewer| *left = fewer).is_some()
}
