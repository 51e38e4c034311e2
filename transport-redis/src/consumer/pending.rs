//! The entries of one stream that this replica has read, until Redis knows that they are settled.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, atomic::AtomicBool},
};

use foldhash::HashSet;
use parking_lot::Mutex;
use postroad_core::{
    MessageId, SmolStr,
    transport::{Lease, Progress, Room},
};
use serde::{Deserialize, Serialize};
use slab::Slab;
use tokio::sync::Notify;

use crate::{
    names::Topic,
    wire::{Entry, EntryId, MAX_BATCH},
};

/// How far an entry's messages have got, as stored for whoever has it next.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// A bit for each settled message, the first message lowest.
    pub done: u64,
    /// The progress of messages, by their position in the entry.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub progress: BTreeMap<u8, Progress>,
}

impl Record {
    pub fn is_open(&self, position: usize) -> bool {
        self.done >> position & 1 == 0
    }
}

/// Where the replies to an entry's requests go.
pub(crate) struct Callers {
    pub address: SmolStr,
    /// The id of each request, in the entry's order.
    pub ids: Vec<MessageId>,
}

/// An entry that was read. It is acknowledged when all its messages are done.
pub(crate) struct PendingEntry {
    pub record: Record,
    /// How many of its messages the engine has yet to settle.
    pub open: u8,
    pub callers: Option<Box<Callers>>,
    id: EntryId,
    /// The mask of settled messages that Redis has, if it has a record.
    stored_mask: Option<u64>,
    has_released: bool,
    is_queued: bool,
    bytes: usize,
}

impl PendingEntry {
    pub fn new(entry: &Entry, messages: usize, record: Option<Record>) -> Self {
        let stored_mask = record.as_ref().map(|record| record.done);
        let record = record.unwrap_or_default();
        Self {
            id: entry.id,
            open: (0..messages).filter(|&position| record.is_open(position)).count() as u8,
            record,
            callers: None,
            stored_mask,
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
    AcknowledgeAndDeleteRecord,
    SaveRecord,
    /// This saves the record too.
    Release,
}

pub(super) struct Change {
    /// The entry's index in the slab.
    index: usize,
    pub id: EntryId,
    pub action: Action,
    /// The record as JSON, or nothing if there is none to save.
    pub record: String,
}

/// The streams that have changes for Redis.
#[derive(Default)]
pub(super) struct ChangedStreams {
    pub streams: Mutex<Vec<Weak<PendingStream>>>,
    pub arrival: Notify,
}

/// The pending entries of one stream, under one lease.
///
/// A message is known by its tag, which combines its entry's index with its position in the entry.
pub(crate) struct PendingStream {
    pub key: Arc<str>,
    pub lease: Lease,
    /// It is `None` for a request stream.
    pub(super) topic: Option<Topic>,
    pub(super) progress_key: String,
    /// Whether Redis has entries that no replica works on. They are claimed before newer ones are read.
    pub(super) has_unclaimed: AtomicBool,
    state: Mutex<State>,
    changed: Arc<ChangedStreams>,
    this: Weak<Self>,
}

#[derive(Default)]
struct State {
    group: SmolStr,
    entries: Slab<PendingEntry>,
    ids: HashSet<EntryId>,
    bytes: usize,
    /// The indices of the entries that have a change for Redis.
    queued: Vec<usize>,
    /// Whether the stream is in [`ChangedStreams`]. If it were there twice, one flush could settle
    /// an entry twice.
    is_listed: bool,
}

/// The index of a message's entry, and the message's position in it.
fn split_tag(tag: u64) -> (usize, u8) {
    (tag as usize / MAX_BATCH, (tag as usize % MAX_BATCH) as u8)
}

impl PendingStream {
    pub(super) fn new(
        key: Arc<str>,
        lease: Lease,
        topic: Option<Topic>,
        group: SmolStr,
        progress_key: String,
        changed: Arc<ChangedStreams>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            key,
            lease,
            topic,
            progress_key,
            has_unclaimed: false.into(),
            state: Mutex::new(State { group, ..State::default() }),
            changed,
            this: this.clone(),
        })
    }

    pub(super) fn group(&self) -> SmolStr {
        self.state.lock().group.clone()
    }

    pub(super) fn set_group(&self, group: SmolStr) {
        self.state.lock().group = group;
    }

    /// How many entries there are, and their bytes.
    pub fn size(&self) -> Room {
        let state = self.state.lock();
        Room { messages: state.entries.len(), bytes: state.bytes }
    }

    /// Adds an entry, and returns the tag of its first message. One that is here already gives `None`.
    pub fn insert(&self, entry: PendingEntry) -> Option<u64> {
        let mut state = self.state.lock();
        if !state.ids.insert(entry.id) {
            return None;
        }
        let is_finished = entry.open == 0;
        state.bytes += entry.bytes;
        let index = state.entries.insert(entry);
        if is_finished {
            self.queue(&mut state, index);
        }
        Some((index * MAX_BATCH) as u64)
    }

    pub(super) fn entry_id(&self, tag: u64) -> Option<EntryId> {
        self.state.lock().entries.get(split_tag(tag).0).map(|entry| entry.id)
    }

    /// The reply address and the id of a request.
    pub(super) fn caller(&self, tag: u64) -> Option<(SmolStr, MessageId)> {
        let (index, position) = split_tag(tag);
        let state = self.state.lock();
        let callers = state.entries.get(index)?.callers.as_deref()?;
        Some((callers.address.clone(), callers.ids[usize::from(position)].clone()))
    }

    pub(super) fn done(&self, tag: u64) {
        self.update(tag, |entry, position| {
            entry.record.done |= 1 << position;
            entry.record.progress.remove(&position);
            entry.open -= 1;
            entry.open == 0
        });
    }

    pub(super) fn release(&self, tag: u64, progress: Option<Progress>) {
        self.update(tag, |entry, position| {
            entry.record.progress.extend(progress.map(|progress| (position, progress)));
            entry.has_released = true;
            entry.open -= 1;
            entry.open == 0
        });
    }

    pub(super) fn save_progress(&self, tag: u64, progress: Progress) {
        self.update(tag, |entry, position| {
            entry.record.progress.insert(position, progress);
            true
        });
    }

    /// Changes the entry of the message with `tag`, and queues it if `change` returns true.
    fn update(&self, tag: u64, change: impl FnOnce(&mut PendingEntry, u8) -> bool) {
        let (index, position) = split_tag(tag);
        let mut state = self.state.lock();
        let Some(entry) = state.entries.get_mut(index) else { return };
        if change(entry, position) {
            self.queue(&mut state, index);
        }
    }

    fn queue(&self, state: &mut State, index: usize) {
        if state.entries[index].is_queued {
            return;
        }
        state.entries[index].is_queued = true;
        state.queued.push(index);
        if !state.is_listed {
            state.is_listed = true;
            self.changed.streams.lock().push(self.this.clone());
            self.changed.arrival.notify_one();
        }
    }

    /// Queues the entries that are partly done, so that a takeover repeats little.
    pub(super) fn save_partly_done(&self) {
        let mut state = self.state.lock();
        let is_unsaved = |entry: &PendingEntry| entry.record.done != entry.stored_mask.unwrap_or(0);
        let unsaved = state.entries.iter().filter(|(_, entry)| is_unsaved(entry));
        for index in Vec::from_iter(unsaved.map(|(index, _)| index)) {
            self.queue(&mut state, index);
        }
    }

    /// The changes for Redis, and the group to make them in. [`conclude`](Self::conclude) must follow.
    pub(super) fn take_changes(&self) -> (SmolStr, Vec<Change>) {
        let State { group, entries, queued, is_listed, .. } = &mut *self.state.lock();
        *is_listed = false;
        let changes = queued.drain(..).map(|index| {
            let entry = &mut entries[index];
            entry.is_queued = false;
            let action = if entry.open > 0 {
                Action::SaveRecord
            } else if entry.has_released {
                Action::Release
            } else if entry.stored_mask.is_some() {
                Action::AcknowledgeAndDeleteRecord
            } else {
                Action::Acknowledge
            };
            let Record { done, progress } = &entry.record;
            let has_content = *done != 0 || !progress.is_empty();
            let mut record = String::new();
            if has_content && matches!(action, Action::SaveRecord | Action::Release) {
                record = serde_json::to_string(&entry.record).unwrap_or_default();
                entry.stored_mask = Some(*done);
            }
            Change { index, id: entry.id, action, record }
        });
        (group.clone(), changes.collect())
    }

    /// Removes the entries that Redis has settled, or queues all again if the write failed.
    pub(super) fn conclude(&self, changes: &[Change], is_written: bool) {
        let mut state = self.state.lock();
        for change in changes {
            if !is_written {
                self.queue(&mut state, change.index);
            } else if change.action != Action::SaveRecord {
                state.ids.remove(&change.id);
                let entry = state.entries.remove(change.index);
                state.bytes -= entry.bytes;
                if entry.is_queued {
                    state.queued.retain(|&index| index != change.index);
                }
            }
        }
    }
}
