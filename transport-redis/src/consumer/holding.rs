//! The unsettled entries of one stream, under one lease.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use async_trait::async_trait;
use foldhash::HashSet;
use parking_lot::Mutex;
use postroad_core::{
    MessageId, Result, SmolStr,
    transport::{DeadLetter, Lane, Lease, Progress, Reply, Room, Settle},
};
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::{ledger::Ledger, site::Source};
use crate::{
    dialect::letters::Origin,
    wire::{Entry, EntryId, MAX_BATCH},
    writer::{Content, Place, Write},
};

/// How far an entry's messages have got, as stored for whoever has it next.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// A bit for each settled message, the first message lowest.
    pub done: u64,
    /// By position in the entry.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub progress: BTreeMap<u8, Progress>,
}

impl Record {
    pub fn is_open(&self, position: usize) -> bool {
        self.done >> position & 1 == 0
    }
}

/// An entry that was read. It is acknowledged when all its messages are done.
pub(super) struct Held {
    pub id: EntryId,
    pub record: Record,
    /// Messages that the engine has not settled.
    pub open: u8,
    /// For requests: the replica to answer, and their ids.
    pub calls: Option<Box<(SmolStr, Vec<MessageId>)>>,
    /// The mask that Redis has, if it has a record.
    pub stored: Option<u64>,
    pub has_released: bool,
    pub is_queued: bool,
    bytes: usize,
}

impl Held {
    pub fn new(entry: &Entry, messages: usize, record: Option<Record>) -> Self {
        let stored = record.as_ref().map(|record| record.done);
        let record = record.unwrap_or_default();
        Self {
            id: entry.id,
            open: (0..messages).filter(|&position| record.is_open(position)).count() as u8,
            record,
            calls: None,
            stored,
            has_released: false,
            is_queued: false,
            bytes: entry.size(),
        }
    }
}

/// What to tell Redis about an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Acknowledge,
    /// Acknowledge, and delete the record.
    Done,
    Note,
    Release,
}

pub(super) struct Change {
    slot: usize,
    pub id: EntryId,
    pub action: Action,
    pub record: String,
}

pub(super) struct Holding {
    pub source: Arc<Source>,
    pub key: Arc<str>,
    pub lane: Lane,
    pub lease: Lease,
    /// Entries that no replica works on are to be adopted before anything newer is read.
    pub has_orphans: AtomicBool,
    /// The last read did not reach the stream's end, or there has been none for a while.
    pub has_backlog: AtomicBool,
    pub is_being_read: AtomicBool,
    state: Mutex<State>,
    ledger: Arc<Ledger>,
    this: Weak<Self>,
}

#[derive(Default)]
struct State {
    group: SmolStr,
    entries: Slab<Held>,
    ids: HashSet<EntryId>,
    bytes: usize,
    /// Entries with news for Redis.
    queued: Vec<usize>,
    /// Whether the ledger lists this holding. Listed twice, one flush could settle an entry twice.
    is_in_ledger: bool,
}

impl Holding {
    pub fn new(
        source: &Arc<Source>,
        key: Arc<str>,
        lane: Lane,
        lease: Lease,
        ledger: &Arc<Ledger>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            state: Mutex::new(State { group: source.group.clone(), ..State::default() }),
            source: Arc::clone(source),
            key,
            lane,
            lease,
            has_orphans: false.into(),
            has_backlog: true.into(),
            is_being_read: false.into(),
            ledger: Arc::clone(ledger),
            this: this.clone(),
        })
    }

    pub fn group(&self) -> SmolStr {
        self.state.lock().group.clone()
    }

    /// For a shard, whose pending entries have just been moved to this group.
    pub fn enter_group(&self, group: SmolStr, has_pending: bool, has_unread: bool) {
        self.has_orphans.store(has_pending, SeqCst);
        self.has_backlog.store(has_unread, SeqCst);
        self.state.lock().group = group;
    }

    /// Whether nothing is read, unsettled or unwritten.
    pub fn is_idle(&self) -> bool {
        !self.is_being_read.load(SeqCst) && self.state.lock().entries.is_empty()
    }

    /// The entries that Redis has yet to be told are settled, and their bytes.
    pub fn load(&self) -> Room {
        let state = self.state.lock();
        Room { messages: state.entries.len(), bytes: state.bytes }
    }

    /// Takes an entry on, unless it is held already. Gives the tag of its first message.
    pub fn hold(&self, entry: Held) -> Option<u64> {
        let mut state = self.state.lock();
        if !state.ids.insert(entry.id) {
            return None;
        }
        let is_finished = entry.open == 0;
        state.bytes += entry.bytes;
        let slot = state.entries.insert(entry);
        if is_finished {
            self.queue(&mut state, slot);
        }
        Some((slot * MAX_BATCH) as u64)
    }

    fn queue(&self, state: &mut State, slot: usize) {
        if std::mem::replace(&mut state.entries[slot].is_queued, true) {
            return;
        }
        state.queued.push(slot);
        if !std::mem::replace(&mut state.is_in_ledger, true) {
            self.ledger.enter(self.this.clone());
        }
    }

    /// Changes the entry of the message with `tag`, and queues it if `change` says so.
    fn update(&self, tag: u64, change: impl FnOnce(&mut Held, u8) -> bool) {
        let (slot, position) = (tag as usize / MAX_BATCH, (tag as usize % MAX_BATCH) as u8);
        let mut state = self.state.lock();
        if state.entries.get_mut(slot).is_some_and(|entry| change(entry, position)) {
            self.queue(&mut state, slot);
        }
    }

    /// Queues the entries that are partly done, so that a takeover repeats little.
    pub fn note_partly_done(&self) {
        let mut state = self.state.lock();
        let is_behind = |entry: &Held| entry.record.done != entry.stored.unwrap_or(0);
        let behind: Vec<_> =
            state.entries.iter().filter(|(_, e)| is_behind(e)).map(|(slot, _)| slot).collect();
        behind.into_iter().for_each(|slot| self.queue(&mut state, slot));
    }

    /// The news for Redis, and the group to tell it in. [`conclude`](Self::conclude) must follow.
    pub fn take_changes(&self) -> (SmolStr, Vec<Change>) {
        let State { group, entries, queued, is_in_ledger, .. } = &mut *self.state.lock();
        *is_in_ledger = false;
        let changes = queued.drain(..).map(|slot| {
            let entry = &mut entries[slot];
            entry.is_queued = false;
            let action = match (entry.open, entry.has_released, entry.stored) {
                (0, false, None) => Action::Acknowledge,
                (0, false, Some(_)) => Action::Done,
                (0, true, _) => Action::Release,
                _ => Action::Note,
            };
            let Record { done, progress } = &entry.record;
            let has_news = *done != 0 || !progress.is_empty();
            let mut record = String::new();
            if has_news && matches!(action, Action::Note | Action::Release) {
                record = serde_json::to_string(&entry.record).unwrap_or_default();
                entry.stored = Some(*done);
            }
            Change { slot, id: entry.id, action, record }
        });
        (group.clone(), changes.collect())
    }

    /// Forgets the entries that Redis has settled, or queues all again if the write failed.
    pub fn conclude(&self, changes: &[Change], is_written: bool) {
        let mut state = self.state.lock();
        for change in changes {
            if !is_written {
                self.queue(&mut state, change.slot);
            } else if change.action != Action::Note {
                state.ids.remove(&change.id);
                let entry = state.entries.remove(change.slot);
                state.bytes -= entry.bytes;
                if entry.is_queued {
                    state.queued.retain(|&slot| slot != change.slot);
                }
            }
        }
    }
}

#[async_trait]
impl Settle for Holding {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, tag: u64) {
        self.update(tag, |entry, position| {
            entry.record.done |= 1 << position;
            entry.record.progress.remove(&position);
            entry.open -= 1;
            entry.open == 0
        });
    }

    fn reply(&self, tag: u64, reply: Reply) {
        let mut caller = None;
        self.update(tag, |entry, position| {
            let calls = entry.calls.as_deref();
            caller =
                calls.map(|(replica, ids)| (replica.clone(), ids[usize::from(position)].clone()));
            false
        });
        let hub = &self.ledger.hub;
        match caller.zip(self.this.upgrade()) {
            Some(((replica, id), this)) => {
                let alone = hub.peer().map(|peer| peer.write_reply(&replica, &id, &reply));
                let content = Content::Reply(id, reply, this, tag);
                // Once the transport has closed, the request stays pending for another replica.
                let _ =
                    hub.writers.push(hub, Write::new(hub, Place::Replies(replica), content, alone));
            }
            None => self.done(tag),
        }
    }

    fn release(&self, tag: u64, progress: Option<Progress>) {
        self.update(tag, |entry, position| {
            entry.record.progress.extend(progress.map(|progress| (position, progress)));
            entry.has_released = true;
            entry.open -= 1;
            entry.open == 0
        });
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.update(tag, |entry, position| {
            entry.record.progress.insert(position, progress);
            true
        });
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        self.note(tag, progress);
        self.ledger.flush().await
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        let id = self.state.lock().entries.get(tag as usize / MAX_BATCH).map(|entry| entry.id);
        let id = id.unwrap_or_default();
        let is_foreign = self.ledger.hub.peer_of(&self.source.keys).is_some();
        self.ledger.bury(Origin { stream: &self.key, id, is_foreign }, letter).await
    }
}
