//! Reading a shard of keyed events, which one replica of a service does at a time.
//!
//! The broker only gives the events after a position. The owner, and what it has settled, are in the
//! shard's [`Checkpoint`].

use std::{collections::BTreeMap, future::pending, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Inspect, Stored,
    connection::RETRY,
    membership::Membership,
    replica::Replica,
    settler::{Mailbox, Settlements, Settler, id_at, wait_for_room},
};
use crate::{
    Result,
    cluster::{
        Address, Checkpoint, Destination, Document, LAST_POSITION, Members, Position,
        ProgressRecord, ProgressStore, Store, Stream, Unsettled, owner_of,
    },
    transport::{Feed, Lease, Receipt, Vital},
};

/// Reading pauses at this many ranges of unsettled events, so that the checkpoint fits the store.
const MOST_RANGES: usize = 10_000;
/// A checkpoint takes time in proportion to the unsettled events, so many of them make it rarer.
const PAUSE_FOR_A_THOUSAND_EVENTS: Duration = Duration::from_micros(500);

pub(super) struct ShardReader {
    replica: Replica,
    feed: Feed,
    membership: Arc<Membership>,
    stream: Stream,
    address: Address,
    /// Where the service begins, if the shard has no checkpoint yet.
    start: Position,
    progress: ProgressStore,
}

/// One spell of owning the shard.
struct Ownership {
    lease: Lease,
    mailbox: Arc<Mailbox>,
    unsettled: Mutex<Unsettled>,
    /// Whether the checkpoint has room for more ranges.
    has_room: tokio::sync::watch::Sender<bool>,
}

impl ShardReader {
    pub fn new(
        replica: &Replica,
        feed: &Feed,
        membership: &Arc<Membership>,
        stream: Stream,
        start: Position,
    ) -> Self {
        let address = stream.address();
        Self {
            replica: replica.clone(),
            feed: feed.clone(),
            membership: Arc::clone(membership),
            progress: ProgressStore::new(&address, &replica.identity().service),
            stream,
            address,
            start,
        }
    }

    /// Reads whenever the shard is assigned to this replica. After `stop` it returns once it has
    /// given the shard up.
    pub async fn run(self, stop: CancellationToken) {
        let connection = &self.replica.connection;
        let mut vital = connection.vitals.register(format!("reading {}", self.address));
        let key = Checkpoint::key(&connection.identity.service, &self.address);
        let mut checkpoint = Document::new(key);
        let crashed = &self.replica.crashed;
        while !self.feed.is_stopped() && !stop.is_cancelled() && !crashed.is_cancelled() {
            if !self.is_assigned(&self.membership.roster().borrow()) {
                vital.up();
                stop.run_until_cancelled(self.until_assigned(true)).await;
                continue;
            }
            // A later heartbeat must not hide that this one ran out while the shard was being claimed.
            let term = *self.membership.term().borrow();
            match vital.report(self.claim(&mut checkpoint, term).await).await {
                Some(true) => self.own(&mut checkpoint, term, &stop, &mut vital).await,
                Some(false) => drop(stop.run_until_cancelled(self.until_news(&checkpoint)).await),
                None => {}
            }
        }
    }

    fn is_assigned(&self, roster: &Members) -> bool {
        let (identity, topic) = (self.replica.identity(), &self.stream.topic);
        let readers = roster.readers_of(&identity.service, topic);
        let owner = self.stream.shard.and_then(|shard| owner_of(shard, &readers));
        owner == Some(identity.replica.as_str())
    }

    async fn until_assigned(&self, wanted: bool) {
        // This cannot fail, since the membership has the sender.
        let _ = self.membership.roster().wait_for(|it| self.is_assigned(it) == wanted).await;
    }

    /// Waits for anything that may have made the shard free to claim.
    async fn until_news(&self, checkpoint: &Document<Checkpoint>) {
        let (mut roster, mut term) = (self.membership.roster(), self.membership.term());
        let owner = checkpoint.value().owner.as_deref().unwrap_or_default();
        let was_alive = roster.borrow().contains(owner);
        tokio::select! {
            () = self.replica.connection.changed(checkpoint.key(), checkpoint.version()) => {}
            _ = roster.wait_for(|roster| !roster.contains(owner)), if was_alive => {}
            // This replica's roster is behind the broker's, or its own heartbeat is late.
            () = sleep(RETRY.first), if !was_alive => {}
            _ = term.changed() => {}
        }
    }

    /// Makes this replica the owner, unless a living one is. Says whether it did.
    async fn claim(&self, checkpoint: &mut Document<Checkpoint>, term: Instant) -> Result<bool> {
        let connection = &*self.replica.connection;
        let identity = &connection.identity;
        if term <= Instant::now() {
            return Ok(false);
        }
        checkpoint.refresh(connection).await?;
        let mut claimed = checkpoint.value().clone();
        if let Some(owner) = claimed.owner.as_ref().filter(|owner| **owner != identity.replica) {
            // The members are read after the checkpoint. An owner that comes back from the dead claims
            // the shard anew, and then one of the two writes fails.
            let now = connection.clock.earliest();
            if Members::living(connection, &identity.service, now).await?.contains(owner) {
                return Ok(false);
            }
        }
        if checkpoint.version().is_none() {
            claimed.read_to = self.start;
        } else if connection.last(&self.address).await? < claimed.read_to {
            self.replica.monitor.report_loss(&format!("events of {}", self.address));
            self.progress.remove_up_to(connection, LAST_POSITION).await?;
            claimed = Checkpoint::default();
        }
        claimed.take_over(&identity.replica);
        checkpoint.replace(connection, claimed).await
    }

    async fn own(
        &self,
        checkpoint: &mut Document<Checkpoint>,
        term: Instant,
        stop: &CancellationToken,
        vital: &mut Vital,
    ) {
        let ownership = Ownership {
            lease: self.feed.lease(),
            mailbox: Arc::default(),
            unsettled: Mutex::new(Unsettled::resume(checkpoint.value())),
            has_room: tokio::sync::watch::Sender::new(true),
        };
        ownership.lease.renew(term);
        let settler = Settler::new(&self.replica, &ownership.lease, &ownership.mailbox);
        let _revoke_at_the_end = scopeguard::guard(ownership.lease.clone(), |it| it.revoke());
        tokio::select! {
            biased;
            () = self.replica.crashed.cancelled() => {}
            () = self.renew(&ownership.lease) => {}
            () = self.read_then_drain(&ownership, settler, stop, vital) => {}
            () = self.write_checkpoints(&ownership, checkpoint) => {}
        }
        ownership.lease.revoke();
        ownership.mailbox.discard_all().await;
    }

    /// Renews the lease with each heartbeat. It never returns.
    async fn renew(&self, lease: &Lease) {
        let mut term = self.membership.term();
        loop {
            lease.renew(*term.borrow_and_update());
            // This cannot fail, since the membership has the sender.
            let _ = term.changed().await;
        }
    }

    /// Reads until the shard must move, and then gives its handlers time to end. It never returns.
    async fn read_then_drain(
        &self,
        ownership: &Ownership,
        settler: Arc<Settler>,
        stop: &CancellationToken,
        vital: &mut Vital,
    ) {
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = self.until_assigned(false) => {}
            () = self.read_all(ownership, &settler, stop, vital) => {}
        }
        drop(settler);
        // A stopping app drains by itself.
        if !self.feed.is_stopped() {
            ownership.lease.recall();
            sleep(self.replica.identity().settings.drain).await;
            ownership.lease.revoke();
        }
        pending().await
    }

    async fn read_all(
        &self,
        ownership: &Ownership,
        settler: &Arc<Settler>,
        stop: &CancellationToken,
        vital: &mut Vital,
    ) {
        let (connection, lane) = (&self.replica.connection, self.feed.events());
        while let Some(room) = wait_for_room(&self.feed, lane, &ownership.lease).await {
            let (cursor, is_catching_up) = {
                let unsettled = ownership.unsettled.lock();
                (unsettled.cursor(), unsettled.is_catching_up())
            };
            if !is_catching_up {
                // This cannot fail, since `ownership` has the sender.
                let _ = ownership.has_room.subscribe().wait_for(|&has_room| has_room).await;
            }
            let read = async {
                let events = connection.read(&self.address, cursor, room, stop).await?;
                let mut records = BTreeMap::new();
                if is_catching_up {
                    let positions = Vec::from_iter(events.iter().map(|event| event.position));
                    records = self.progress.load(&**connection, &positions).await?;
                }
                Ok((events, records))
            };
            if let Some((events, records)) = vital.report(read.await).await
                && !events.is_empty()
            {
                self.deliver(ownership, settler, events, records).await;
            }
        }
    }

    async fn deliver(
        &self,
        ownership: &Ownership,
        settler: &Arc<Settler>,
        events: Vec<Stored>,
        mut records: BTreeMap<Position, ProgressRecord>,
    ) {
        let bytes = events.iter().map(|event| event.frame.size()).sum();
        self.replica.trimmer.note(&Destination::Events(self.stream.clone()), events.len(), bytes);
        let mut deliveries = Vec::with_capacity(events.len());
        for Stored { position, frame, .. } in events {
            let Some(deaths) = ownership.unsettled.lock().admit(position) else { continue };
            let receipt = Receipt::new(Arc::clone(settler) as _, position);
            let mut delivery = frame.into_event(receipt, || id_at(&self.address, position));
            delivery.takeovers = deaths;
            delivery.progress = records.remove(&position).and_then(|it| it.progress).map(Box::new);
            deliveries.push(delivery);
        }
        // The checkpoint must say that they may have run before they do.
        if settler.flush().await.is_ok() {
            self.feed.events().push(deliveries);
        }
    }

    /// Returns once the shard is given up, or another replica has taken it.
    async fn write_checkpoints(
        &self,
        ownership: &Ownership,
        checkpoint: &mut Document<Checkpoint>,
    ) {
        let mut pending = Settlements::default();
        let mut failures = 0_u32;
        loop {
            ownership.mailbox.collect(&mut pending).await;
            match self.write_checkpoint(ownership, checkpoint, &mut pending).await {
                Ok(is_still_owner) if is_still_owner && !pending.is_last => {
                    failures = 0;
                    pending.wake_waiters();
                    let thousands = (checkpoint.value().unsettled_count / 1000) as u32;
                    if thousands > 8 {
                        sleep(PAUSE_FOR_A_THOUSAND_EVENTS * thousands).await;
                    }
                }
                Ok(_) => return,
                Err(error) => {
                    tracing::debug!("could not write the checkpoint of {}: {error}", self.address);
                    failures = failures.saturating_add(1);
                    sleep(RETRY.wait(failures)).await;
                }
            }
        }
    }

    /// Says whether this replica still owned the shard.
    async fn write_checkpoint(
        &self,
        ownership: &Ownership,
        checkpoint: &mut Document<Checkpoint>,
        pending: &mut Settlements,
    ) -> Result<bool> {
        let connection = &*self.replica.connection;
        // Later events of its key must not overtake one that was released, so the shard starts over.
        if !pending.released.is_empty() {
            ownership.lease.recall();
        }
        for position in &pending.done {
            ownership.unsettled.lock().settle(*position);
            pending.progress.remove(position);
        }
        let record = |(position, progress): (&Position, &_)| {
            let progress = Some(Clone::clone(progress));
            (*position, ProgressRecord { progress, ..ProgressRecord::default() })
        };
        self.progress.save(connection, &pending.progress.iter().map(record).collect()).await?;

        let this_replica = Some(connection.identity.replica.clone());
        let owner = if pending.is_last { None } else { this_replica.clone() };
        let next = ownership.unsettled.lock().checkpoint(owner);
        ownership.has_room.send_replace(next.unsettled.len() < MOST_RANGES);
        // A write of this replica's own comes first if it was stored though its answer was lost.
        while next != *checkpoint.value() && !checkpoint.replace(connection, next.clone()).await? {
            checkpoint.refresh(connection).await?;
            if checkpoint.value().owner != this_replica {
                return Ok(false);
            }
        }
        pending.done.clear();
        pending.released.clear();
        pending.progress.clear();
        Ok(true)
    }
}
