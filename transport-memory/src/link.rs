//! One app's connection: writing and reading messages.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use postroad_core::{
    Error, ErrorKind, Result, SmolStr, async_trait,
    broker::{
        Address, AddressKind, Broker, Capacity, Frame, GroupState, History, Inspect, LAST_POSITION,
        Position, PublishError, Stored, SubscribeOptions, Subscription, Wait,
    },
};

use crate::{
    log::{LinkId, Log},
    state::{State, take_one},
};

/// Senders wait while a group has more than this to fetch, until half are left.
const LONG_QUEUE: u64 = 1024;
/// A group that takes longer for that half is slow.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// What a reader does when it looks at a log.
pub(crate) enum Take<T> {
    /// It takes these messages, or waits for news if there are none.
    Now(Vec<T>),
    /// It lets other tasks run, and looks again.
    AfterOthers,
}

#[derive(Clone)]
pub(crate) struct Link {
    pub id: LinkId,
    pub state: Arc<Mutex<State>>,
    pub namespace: SmolStr,
    /// The broker's own look at its namespaces works during an outage too.
    pub ignores_outages: bool,
}

impl Link {
    /// The broker's state, unless the broker is down.
    pub fn reach(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.faults.is_down && !self.ignores_outages {
            return Err(Error::new(ErrorKind::Unavailable, "the broker is down"));
        }
        Ok(state)
    }

    /// Repeats `take` until it gives some messages or fails. In an outage there are none to take.
    pub async fn take_or_wait<T>(
        &self,
        address: &Address,
        wait: Wait,
        mut take: impl FnMut(&mut Log) -> Result<Take<T>>,
    ) -> Result<Vec<T>> {
        let mut over = std::pin::pin!(wait.over());
        loop {
            let news = {
                let mut state = self.state.lock();
                let is_up = !state.faults.is_down || self.ignores_outages;
                let log = state.log(&self.namespace, address);
                let taken = if is_up { take(log)? } else { Take::Now(Vec::new()) };
                match taken {
                    Take::Now(messages) if !messages.is_empty() => return Ok(messages),
                    Take::Now(_) => Some(Arc::clone(&log.has_news).notified_owned()),
                    Take::AfterOthers => None,
                }
            };
            let Some(news) = news else {
                tokio::task::yield_now().await;
                continue;
            };
            tokio::select! {
                biased;
                () = &mut over => return Ok(Vec::new()),
                () = news => {}
            }
        }
    }

    /// Stores the frames, and says whether their readers are far behind.
    fn append(&self, to: &Address, frames: &[Frame]) -> Result<bool, PublishError> {
        let mut state = self.reach().map_err(PublishError::NotSent)?;
        if to.kind() == AddressKind::DeadLetters && state.faults.refuses_dead_letters {
            let refusal = Error::new(ErrorKind::Unavailable, "the broker refuses dead letters");
            return Err(PublishError::Refused(refusal));
        }
        if let (AddressKind::Events | AddressKind::Requests, Some(journal)) =
            (to.kind(), &mut state.journal)
        {
            journal.extend(frames.iter().map(|frame| frame.to_envelope(|| "unnamed".into())));
        }
        let is_event = to.kind() == AddressKind::Events;
        let (now, mut duplicates) = (state.now(), state.faults.events_to_duplicate);
        let log = state.log(&self.namespace, to);
        for frame in frames {
            if is_event && take_one(&mut duplicates) {
                log.append(frame.clone(), now);
            }
            log.append(frame.clone(), now);
        }
        log.has_news.notify_waiters();
        log.has_slow_group &= log.longest_queue() > LONG_QUEUE / 2;
        let is_behind = is_event && !log.has_slow_group && log.longest_queue() > LONG_QUEUE;
        state.faults.events_to_duplicate = duplicates;
        state.note_write();
        Ok(is_behind)
    }

    /// A write costs nothing here, so a loop of emits would take the threads from a quick handler and
    /// fill the memory. A slow handler must not slow its senders, though: that is what a queue is for.
    async fn apply_back_pressure(&self, address: &Address) {
        let catch_up = async {
            loop {
                let fetched = {
                    let mut state = self.state.lock();
                    let log = state.log(&self.namespace, address);
                    if log.longest_queue() <= LONG_QUEUE / 2 {
                        return;
                    }
                    Arc::clone(&log.was_fetched).notified_owned()
                };
                fetched.await;
            }
        };
        if tokio::time::timeout(LONGEST_PAUSE, catch_up).await.is_err() {
            self.state.lock().log(&self.namespace, address).has_slow_group = true;
        }
    }

    fn look<T>(&self, address: &Address, look: impl FnOnce(&Log) -> T) -> Result<Option<T>> {
        Ok(self.reach()?.namespace(&self.namespace).logs.get(address).map(look))
    }

    fn change(&self, address: &Address, change: impl FnOnce(&mut Log)) -> Result<()> {
        let mut state = self.reach()?;
        state.namespace(&self.namespace).logs.get_mut(address).map(change);
        state.note_write();
        Ok(())
    }
}

#[async_trait]
impl Broker for Link {
    async fn publish(&self, to: &Address, frames: &[Frame]) -> Result<(), PublishError> {
        if self.append(to, frames)? {
            Box::pin(self.apply_back_pressure(to)).await;
        }
        Ok(())
    }

    async fn read(
        &self,
        from: &Address,
        after: Position,
        capacity: Capacity,
        wait: Wait,
    ) -> Result<Vec<Stored>> {
        self.take_or_wait(from, wait, |log| Ok(Take::Now(log.read(after, capacity)))).await
    }

    async fn subscribe(
        &self,
        to: &Address,
        how: &SubscribeOptions,
    ) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(crate::subscription::Reader::join(self, to, how)?))
    }

    async fn now(&self) -> Result<u64> {
        Ok(self.reach()?.now())
    }

    fn history(&self) -> History {
        self.state.lock().history
    }
}

#[async_trait]
impl Inspect for Link {
    async fn count(&self, address: &Address, after: Position) -> Result<u64> {
        Ok(self.look(address, |log| log.after(after).len() as u64)?.unwrap_or(0))
    }

    async fn last(&self, address: &Address) -> Result<Position> {
        Ok(self.look(address, Log::last)?.unwrap_or(0))
    }

    async fn group(&self, address: &Address, group: &str) -> Result<Option<GroupState>> {
        Ok(self.look(address, |log| log.state_of(group))?.flatten())
    }

    async fn trim(&self, address: &Address, up_to: Position) -> Result<()> {
        if address.kind() == AddressKind::Replies && up_to == LAST_POSITION {
            // Its caller is gone, and each would otherwise leave an empty log behind.
            self.reach()?.namespace(&self.namespace).logs.remove(address);
        }
        self.change(address, |log| log.trim(up_to))
    }

    async fn delete(&self, address: &Address, position: Position) -> Result<()> {
        self.change(address, |log| log.delete(position))
    }

    async fn delete_group(&self, address: &Address, group: &str) -> Result<()> {
        self.change(address, |log| drop(log.groups.remove(group)))
    }

    async fn delete_namespace(&self) -> Result<()> {
        let mut state = self.reach()?;
        state.wake_all();
        state.namespaces.remove(&self.namespace);
        Ok(())
    }
}
