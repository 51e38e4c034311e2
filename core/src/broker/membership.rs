//! This replica's heartbeat, and its view of its siblings.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use crate::{
    Result,
    cluster::{Document, Member, Members, Routes, Store},
};

/// A change of stalls brings the next heartbeat forward to this. Stalls that flap share one write.
const STALL_DELAY: Duration = Duration::from_millis(200);

pub(super) struct Membership {
    connection: Arc<Connection>,
    routes: Routes,
    /// The living replicas. It changes when one comes, begins to stop or goes.
    roster: watch::Sender<Members>,
    /// Until when the other replicas count this one as alive.
    term: watch::Sender<Instant>,
}

impl Membership {
    /// Writes the first heartbeat.
    pub async fn join(connection: &Arc<Connection>, routes: Routes) -> Result<Self> {
        let membership = Self {
            connection: Arc::clone(connection),
            routes,
            roster: watch::Sender::default(),
            term: watch::Sender::new(Instant::now()),
        };
        let mut members = membership.document();
        membership.beat(&mut members, false).await?;
        membership.publish_roster(&members);
        Ok(membership)
    }

    pub fn roster(&self) -> watch::Receiver<Members> {
        self.roster.subscribe()
    }

    pub fn term(&self) -> watch::Receiver<Instant> {
        self.term.subscribe()
    }

    /// Keeps this replica alive and the roster up to date. It never returns.
    pub async fn run(&self, stop: &CancellationToken) {
        let connection = &*self.connection;
        let mut vital = connection.vitals.register("the heartbeat");
        let mut members = self.document();
        let mut next_beat = Instant::now() + connection.heartbeat_interval();
        let mut has_told_of_stop = false;
        let mut stalls = connection.identity.stalls.watch_kinds();
        loop {
            tokio::select! {
                _ = timeout_at(next_beat, connection.changed(members.key(), members.version())) => {}
                () = stop.cancelled(), if !has_told_of_stop => {}
                _ = stalls.changed() => next_beat = next_beat.min(Instant::now() + STALL_DELAY),
            }
            let (now, is_stopping) = (Instant::now(), stop.is_cancelled());
            if now >= next_beat || is_stopping != has_told_of_stop {
                if vital.report(self.beat(&mut members, is_stopping).await).await.is_none() {
                    continue;
                }
                (next_beat, has_told_of_stop) =
                    (now + connection.heartbeat_interval(), is_stopping);
            } else if vital.report(members.refresh(connection).await).await.is_none() {
                continue;
            }
            self.publish_roster(&members);
        }
    }

    /// Tells the others at once that this replica is gone.
    pub async fn leave(&self) -> Result<()> {
        let connection = &*self.connection;
        let mut members = self.document();
        members.refresh(connection).await?;
        let leave = |members: &mut Members| {
            members.remove(&connection.identity.replica);
            Ok(())
        };
        members.update(connection, leave).await
    }

    fn document(&self) -> Document<Members> {
        Document::new(Members::key(&self.connection.identity.service))
    }

    async fn beat(&self, members: &mut Document<Members>, is_stopping: bool) -> Result<()> {
        let connection = &*self.connection;
        let (identity, clock) = (&connection.identity, &connection.clock);
        connection.read_clock().await?;
        let term = Instant::now() + identity.settings.lease;
        let lease_millis = identity.settings.lease.as_millis() as u64;
        let member = Member {
            expires_at: clock.latest().saturating_add(lease_millis),
            lease_millis,
            is_stopping,
            stalls: identity.stalls.list(),
        };
        let renew = |members: &mut Members| {
            members.remove_dead(connection, clock.earliest());
            members.insert(&identity.replica, &self.routes, member.clone());
            Ok(())
        };
        members.update(connection, renew).await?;
        self.term.send_replace(term);
        Ok(())
    }

    fn publish_roster(&self, members: &Document<Members>) {
        let mut living = members.value().clone();
        living.remove_dead(&*self.connection, self.connection.clock.earliest());
        let roster = living.roster();
        if *self.roster.borrow() != roster {
            self.roster.send_replace(roster);
        }
    }
}
