//! Telling Redis what is settled, in batches and off the handlers' path.

use std::{
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    time::Duration,
};

use postroad_core::Result;
use redis::Cmd;
use tokio::{sync::Semaphore, time::Instant};

use super::pending::{Action, Change, ChangedStreams, PendingStream};
use crate::{
    connection::{Purpose, command},
    script::Call,
    shared::Shared,
    slot::Slot,
    upkeep::Upkeep,
    wire::Fields,
};

/// How long acknowledgements gather. A crash repeats what finished in this time.
const GATHERING: Duration = Duration::from_millis(5);
const MOST_DEAD_LETTERS_IN_FLIGHT: usize = 64;

pub(super) struct Acknowledger {
    upkeep: Arc<Upkeep>,
    slot: Slot,
    pub changed: Arc<ChangedStreams>,
    /// Every command that moves this replica's pending entries holds this lock until its result is
    /// applied. So none of them finds an entry pending that another has just settled.
    pub pending_lock: tokio::sync::Mutex<()>,
    dead_letter_permits: Semaphore,
}

/// The changes in flight. If their write fails or is cancelled, they are queued again.
struct Flush {
    changes: Vec<(Arc<PendingStream>, Vec<Change>)>,
    is_written: bool,
}

impl Drop for Flush {
    fn drop(&mut self) {
        for (stream, changes) in &self.changes {
            stream.conclude(changes, self.is_written);
        }
    }
}

impl Acknowledger {
    pub fn new(upkeep: Arc<Upkeep>, slot: Slot) -> Self {
        Self {
            upkeep,
            slot,
            changed: Arc::default(),
            pending_lock: tokio::sync::Mutex::default(),
            dead_letter_permits: Semaphore::new(MOST_DEAD_LETTERS_IN_FLIGHT),
        }
    }

    pub async fn keep_flushing(self: Arc<Self>) {
        let mut vital = self.upkeep.shared.vitals.register("acknowledging to Redis");
        loop {
            self.changed.arrival.notified().await;
            tokio::time::sleep(GATHERING).await;
            vital.report(self.flush().await).await;
        }
    }

    pub async fn flush(&self) -> Result<()> {
        let Upkeep { shared, registry, trimmer, .. } = &*self.upkeep;
        let lock = self.pending_lock.lock().await;
        let changed = std::mem::take(&mut *self.changed.streams.lock());
        let mut flush = Flush { changes: Vec::new(), is_written: false };
        let mut commands = Vec::new();
        for stream in changed.iter().filter_map(Weak::upgrade) {
            let (group, changes) = stream.take_changes();
            self.add_commands(&stream, &group, &changes, &mut commands);
            flush.changes.push((stream, changes));
        }
        shared.servers.query_all::<()>(self.slot, commands).await?;
        flush.is_written = true;

        let mut has_released = false;
        for (stream, changes) in &flush.changes {
            match &stream.topic {
                Some(topic) => trimmer.schedule(topic),
                None => trimmer.schedule_requests(&stream.key),
            }
            if changes.iter().any(|change| change.action == Action::Release) {
                stream.has_unclaimed.store(true, SeqCst);
                has_released = true;
            }
        }
        drop(flush);
        drop(lock);
        if has_released {
            registry.notify_siblings_soon();
        }
        Ok(())
    }

    fn add_commands(
        &self,
        stream: &PendingStream,
        group: &str,
        changes: &[Change],
        commands: &mut Vec<Cmd>,
    ) {
        // Once the lease is lost, this replica may have claimed the entry again under a new one.
        // Saving or releasing would then act on that newer delivery.
        let is_lost = !stream.lease.is_recalled() && stream.lease.is_lost(Instant::now());
        let (mut acknowledged, mut scripted) = (Vec::new(), Vec::new());
        for change in changes {
            match change.action {
                Action::Acknowledge => acknowledged.push(change.id),
                Action::AcknowledgeAndDeleteRecord => scripted.push(("done", change)),
                Action::SaveRecord | Action::Release if is_lost => {}
                Action::SaveRecord => scripted.push(("save", change)),
                Action::Release => scripted.push(("release", change)),
            }
        }
        if !acknowledged.is_empty() {
            commands.push(command!("XACK", &*stream.key, group, acknowledged));
        }
        for some in scripted.chunks(1000) {
            let call = Call::new("settle")
                .key("progress", &stream.progress_key)
                .key("stream", &stream.key)
                .text("replica", &*self.upkeep.shared.identity.replica)
                .text("group", group)
                .list("actions", Vec::from_iter(some.iter().map(|(action, _)| action)))
                .list("ids", Vec::from_iter(some.iter().map(|(_, change)| change.id)))
                .list("records", Vec::from_iter(some.iter().map(|(_, change)| &change.record)));
            commands.push(call.build());
        }
    }

    /// Writes a dead letter of about `size` bytes. `fields` is awaited only once it is the letter's turn.
    pub async fn write_dead_letter(
        &self,
        size: usize,
        fields: impl Future<Output = Result<Fields>>,
    ) -> Result<()> {
        let Shared { identity, keys, servers, .. } = &*self.upkeep.shared;
        let _permit = self.dead_letter_permits.acquire().await;
        let fields = fields.await?;
        let pairs = Vec::from_iter(fields.iter().map(|(name, value)| (&name[..], &value[..])));
        let key = keys.dead_letters(&identity.service);
        let call = Call::new("force_add").key("stream", &key).list("xadd_arguments", ("*", pairs));
        Ok(servers.query_for(Purpose::for_size(size), &key, call.build()).await?)
    }
}
