//! Telling Redis what is settled, in batches and off the handlers' path.

use std::{
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Result, transport::DeadLetter};
use redis::Cmd;
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};

use super::holding::{Action, Change, Holding};
use crate::{
    connection::{Purpose, Slot, command},
    dialect::letters::{self, Origin},
    hub::Hub,
    registry, script, wire,
};

/// How long acknowledgements gather. A crash repeats what finished in this time.
const GATHERING: Duration = Duration::from_millis(5);

pub(super) struct Ledger {
    pub hub: Arc<Hub>,
    slot: Slot,
    changed: Mutex<Vec<Weak<Holding>>>,
    arrival: Notify,
    /// Held across each command that moves this replica's pending entries, and across noting its
    /// result. So none sees an entry as pending that another has just settled.
    pub turn: tokio::sync::Mutex<()>,
    /// Has the keeper look at the leases now.
    pub poke: Notify,
    burials: Semaphore,
}

/// Changes under way. If the write does not succeed, or is cancelled, they are queued again.
struct Flush {
    changes: Vec<(Arc<Holding>, Vec<Change>)>,
    is_written: bool,
}

impl Drop for Flush {
    fn drop(&mut self) {
        self.changes
            .iter()
            .for_each(|(holding, changes)| holding.conclude(changes, self.is_written));
    }
}

impl Ledger {
    pub fn new(hub: Arc<Hub>, slot: Slot) -> Self {
        let (changed, arrival, turn, poke) = Default::default();
        Self { hub, slot, changed, arrival, turn, poke, burials: Semaphore::new(64) }
    }

    pub fn enter(&self, holding: Weak<Holding>) {
        self.changed.lock().push(holding);
        self.arrival.notify_one();
    }

    pub async fn keep_flushing(self: Arc<Self>) {
        let mut vital = self.hub.vitals.register("acknowledging to Redis");
        loop {
            self.arrival.notified().await;
            tokio::time::sleep(GATHERING).await;
            vital.report(self.flush().await).await;
        }
    }

    pub async fn flush(&self) -> Result<()> {
        let turn = self.turn.lock().await;
        let changed = std::mem::take(&mut *self.changed.lock());
        let mut flush = Flush { changes: Vec::new(), is_written: false };
        let mut commands = Vec::new();
        for holding in changed.iter().filter_map(Weak::upgrade) {
            let (group, changes) = holding.take_changes();
            self.add_commands(&holding, &group, &changes, &mut commands);
            flush.changes.push((holding, changes));
        }
        self.hub.servers.query_all::<()>(self.slot, commands).await?;
        flush.is_written = true;

        let mut has_released = false;
        for (holding, changes) in &flush.changes {
            match &holding.source.family {
                Some(family) => self.hub.trimmer.settled(family),
                None => self.hub.trimmer.answered(&holding.key),
            }
            if changes.iter().any(|change| change.action == Action::Release) {
                holding.has_orphans.store(true, SeqCst);
                has_released = true;
            }
        }
        drop((flush, turn));
        if has_released {
            registry::ring_soon(&self.hub);
        }
        Ok(())
    }

    fn add_commands(
        &self,
        holding: &Holding,
        group: &str,
        changes: &[Change],
        commands: &mut Vec<Cmd>,
    ) {
        // Under a lost lease this replica may hold the entry anew, and must not release that.
        let is_lost = !holding.lease.is_recalled() && holding.lease.is_lost(Instant::now());
        let (mut acknowledged, mut scripted) = (Vec::new(), Vec::new());
        for Change { id, action, record, .. } in changes {
            match action {
                Action::Acknowledge => acknowledged.push(*id),
                Action::Done => scripted.push(("done", *id, record)),
                Action::Note if !is_lost => scripted.push(("note", *id, record)),
                Action::Release if !is_lost => scripted.push(("release", *id, record)),
                Action::Note | Action::Release => {}
            }
        }
        if !acknowledged.is_empty() {
            commands.push(command!("XACK", &*holding.key, group, acknowledged));
        }
        for some in scripted.chunks(1000) {
            let keys = (holding.source.keys.progress(&holding.source.group), &*holding.key);
            commands.push(script::call("settle", keys, (&*self.hub.identity.replica, group, some)));
        }
    }

    pub async fn bury(&self, origin: Origin<'_>, letter: &DeadLetter) -> Result<()> {
        let _permit = self.burials.acquire().await;
        let key = self.hub.names.dead_letters(&self.hub.identity.service);
        let call = match self.hub.dialect() {
            None => script::call("add", &key, ("*", wire::encode_dead_letter(letter))),
            Some(dialect) => {
                let fields = letters::write(&self.hub, dialect, origin, letter).await?;
                let fields = fields.iter().map(|(name, value)| (&name[..], &value[..]));
                script::call("add", &key, ("*", Vec::from_iter(fields)))
            }
        };
        let purpose = Purpose::for_size(letter.envelope.size());
        Ok(self.hub.servers.query_for(purpose, &key, call).await?)
    }
}
