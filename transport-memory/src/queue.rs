//! Messages that wait for, or are held by, one group of readers.

use std::{
    collections::{VecDeque, hash_map::Entry},
    hash::BuildHasher,
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, quality::FixedState};
use postroad_core::{
    Envelope,
    transport::{Delivery, Lane, Progress, Receipt, Room},
};
use slab::Slab;
use tokio::time::Instant;

use crate::{
    brake::{Brake, Pause},
    link::{Hold, Link},
};

/// Keeps the broker's lock short.
const MAX_BATCH: usize = 256;
/// Expired requests are left for a responder to count, until this many requests wait.
const MAX_IDLE_REQUESTS: usize = 10_000;

pub(crate) type QueueId = usize;

pub(crate) struct Message {
    envelope: Arc<Envelope>,
    /// With the key's hash, it spares the broker's lock a look into another core's cache.
    size: usize,
    /// Two keys with one hash merely take turns.
    key: Option<u64>,
    stored: Instant,
    /// Who waits for the reply, if it is a request.
    caller: Option<Arc<Link>>,
    pub progress: Option<Box<Progress>>,
    pub takeovers: u32,
}

impl Message {
    pub fn new(envelope: Arc<Envelope>, stored: Instant, caller: Option<Arc<Link>>) -> Self {
        let key = envelope.key.as_ref().filter(|_| caller.is_none());
        let key =
            key.map(|key| FixedState::default().hash_one((envelope.subject.first_segment(), key)));
        Self { size: envelope.size(), key, envelope, stored, caller, progress: None, takeovers: 0 }
    }

    pub fn answer(&self, reply: postroad_core::transport::Reply) {
        if let Some(caller) = &self.caller {
            caller.calls.complete(&self.envelope.id, reply);
        }
    }
}

/// A message that a reader has.
struct Held {
    /// Its place in the low half, and in the high half a number that tells it from earlier ones there.
    tag: u64,
    /// The id of the holder's link.
    holder: u64,
    message: Message,
}

fn place_of(tag: u64) -> usize {
    tag as u32 as usize
}

/// One replica's way of reading a queue.
pub(crate) struct Reader {
    pub lane: Lane,
    pub hold: Arc<Hold>,
}

/// Only the oldest event of a key is ever ready or held, which keeps keys in order across replicas
/// and lets any replica take the next.
#[derive(Default)]
pub(crate) struct Queue {
    /// Given back by a reader, and read first.
    returned: VecDeque<Message>,
    ready: VecDeque<Message>,
    behind_key: HashMap<u64, VecDeque<Message>>,
    held: Slab<Held>,
    brake: Brake,
    /// The events that have come with no reader there, since a reader last took any.
    stranded: Room,
    pub has_trimmed: bool,
    /// The next to be served first.
    pub readers: VecDeque<Reader>,
}

impl Queue {
    pub fn push(&mut self, message: Message) {
        match message.key.map(|key| self.behind_key.entry(key)) {
            Some(Entry::Occupied(mut behind)) => return behind.get_mut().push_back(message),
            Some(Entry::Vacant(free)) => drop(free.insert(VecDeque::new())),
            None => {}
        }
        self.announce();
        self.ready.push_back(message);
    }

    /// Adds an event that no replica reads for now, and returns how many old ones had to go.
    pub fn push_stranded(&mut self, event: Message, (events, bytes): (usize, usize)) -> u64 {
        self.stranded.messages += 1;
        self.stranded.bytes += event.size;
        self.push(event);
        let mut trimmed = 0;
        while (self.stranded.messages > events || self.stranded.bytes > bytes)
            && let Some(oldest) = self.ready.pop_front()
        {
            self.stranded.messages = self.stranded.messages.saturating_sub(1);
            self.stranded.bytes = self.stranded.bytes.saturating_sub(oldest.size);
            self.pass_key_on(&oldest);
            trimmed += 1;
        }
        trimmed
    }

    /// Adds a request for the caller to [`deal`](Self::deal), which saves waking a reader.
    pub fn push_request(&mut self, request: Message) {
        let has_expired = |old: &mut Message| old.envelope.time_left() == Some(Duration::ZERO);
        while self.ready.len() >= MAX_IDLE_REQUESTS
            && self.ready.pop_front_if(has_expired).is_some()
        {}
        self.ready.push_back(request);
    }

    /// Call this before adding. While messages are left over, it is room that readers wait for.
    fn announce(&self) {
        if self.readable() == 0 {
            self.readers.iter().for_each(|reader| reader.hold.link.wake.notify_one());
        }
    }

    fn readable(&self) -> usize {
        self.returned.len() + self.ready.len()
    }

    /// Gives each reader that has room a batch of at most its share. Returns whether any had.
    pub fn deal(&mut self, next_tag: &mut u64) -> bool {
        let share = self.readable().div_ceil(self.readers.len().max(1)).min(MAX_BATCH);
        let mut last_served = None;
        for (position, Reader { lane, hold }) in self.readers.iter().enumerate() {
            let wanted = share.min(self.returned.len() + self.ready.len());
            if wanted == 0 {
                break;
            }
            let Some(room) = lane.room().filter(|_| !hold.lease.is_paused()) else { continue };
            let (wanted, mut bytes) = (wanted.min(room.messages), 0);
            let mut batch = Vec::with_capacity(wanted);
            while batch.len() < wanted
                && bytes < room.bytes
                && let Some(message) = self.returned.pop_front().or_else(|| self.ready.pop_front())
            {
                *next_tag += 1;
                bytes += message.size;
                let tag = *next_tag << 32 | self.held.vacant_key() as u64;
                let receipt = Receipt::new(hold.clone(), tag);
                let mut delivery = Delivery::new(Arc::clone(&message.envelope), receipt);
                delivery.progress.clone_from(&message.progress);
                delivery.takeovers = message.takeovers;
                batch.push(delivery);
                self.held.insert(Held { tag, holder: hold.link.id, message });
            }
            lane.push_with(Room { messages: batch.len(), bytes }, || batch);
            self.stranded = Room::default();
            last_served = Some(position);
        }
        self.brake.ease(self.ready.len());
        last_served.inspect(|position| self.readers.rotate_left(position + 1)).is_some()
    }

    pub fn held(&mut self, tag: u64) -> Option<&mut Message> {
        let held = self.held.get_mut(place_of(tag)).filter(|held| held.tag == tag);
        held.map(|held| &mut held.message)
    }

    fn take_held(&mut self, tag: u64) -> Option<Message> {
        self.held(tag)?;
        Some(self.held.remove(place_of(tag)).message)
    }

    /// Takes a held message out for good, and passes its key on.
    pub fn finish(&mut self, tag: u64) -> Option<Message> {
        let message = self.take_held(tag)?;
        self.pass_key_on(&message);
        Some(message)
    }

    fn pass_key_on(&mut self, message: &Message) {
        if let Some(Entry::Occupied(mut behind)) = message.key.map(|k| self.behind_key.entry(k)) {
            if let Some(next) = behind.get_mut().pop_front() {
                self.announce();
                self.ready.push_back(next);
            } else {
                behind.remove();
            }
        }
    }

    pub fn give_back(&mut self, tag: u64, holder_died: bool) {
        if let Some(mut message) = self.take_held(tag) {
            message.takeovers += u32::from(holder_died);
            self.announce();
            self.returned.push_back(message);
        }
    }

    /// Stops delivering to `link`, and cancels the work that it holds.
    pub fn remove_reader(&mut self, link: &Link) {
        self.readers.retain(|Reader { hold, .. }| {
            let is_leaving = hold.link.id == link.id;
            if is_leaving {
                hold.lease.revoke();
            }
            !is_leaving
        });
    }

    pub fn give_back_all(&mut self, link: &Link) {
        let held = self.held.iter().filter(|(_, held)| held.holder == link.id);
        let mut tags: Vec<_> = held.map(|(_, held)| held.tag).collect();
        tags.sort_unstable();
        tags.into_iter().for_each(|tag| self.give_back(tag, link.has_crashed()));
    }

    pub fn clear(&mut self) {
        *self = Self { readers: std::mem::take(&mut self.readers), ..Self::default() };
    }

    /// What a sender should wait for, if senders are outrunning the readers.
    pub fn pause(&mut self) -> Option<Box<Pause>> {
        if self.readers.is_empty() { None } else { self.brake.apply(self.ready.len()) }
    }

    pub fn is_settled(&self) -> bool {
        self.held.is_empty() && (self.readable() == 0 || self.readers.is_empty())
    }

    pub fn unread(&self) -> usize {
        self.readable() + self.behind_key.values().map(VecDeque::len).sum::<usize>()
    }

    pub fn in_hand(&self) -> usize {
        self.held.len()
    }

    /// How long the oldest unsettled message has waited.
    pub fn age(&self) -> Option<Duration> {
        let held = self.held.iter().map(|(_, held)| &held.message);
        let messages = held.chain(&self.returned).chain(&self.ready);
        messages.map(|message| message.stored).min().map(|stored| stored.elapsed())
    }
}
