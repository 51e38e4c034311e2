//! Letting calls pass the events that wait in the inbox.
//!
//! An inbox is read in order, so a call behind a backlog would wait for all of it. While the inbox is
//! not being read, a replica therefore looks ahead, and moves each call to a stream of our own.

use std::{sync::Arc, time::Duration};

use postroad_core::{Result, Subject, transport::Feed};
use redis::Value;
use tokio::sync::watch;

use super::codec::Codec;
use crate::{
    consumer::{EntryFormat, Source},
    fleet::entries::Message,
    names::{Topic, escaped},
    script::{Call, results},
    shared::Shared,
    wire::{Entry, EntryId},
};

/// How long a call behind a backlog may go unnoticed.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

results! {
    struct Found {
        /// The last entry that was looked at, if there was one.
        reached: Option<EntryId>,
        /// The entries that may be calls.
        entries: Vec<Value>,
    }
}

/// The streams that calls are moved to, one for each subject.
pub(super) fn source(
    shared: &Shared,
    feed: &Feed,
    subjects: &[Subject],
    format: Arc<dyn EntryFormat>,
) -> Source {
    let app = &shared.identity.service;
    let keys = shared.keys.namespace().calls_of(app);
    let stream =
        |subject| Some((stream_of(shared, subject).into(), feed.requests(subject)?.clone()));
    let records = [keys.replicas(app), keys.progress(app)];
    Source {
        expiring_keys: subjects.iter().map(|it| stream_of(shared, it)).chain(records).collect(),
        streams: subjects.iter().filter_map(stream).collect(),
        keys,
        topic: None,
        group: app.clone(),
        format,
        is_history: false,
    }
}

fn stream_of(shared: &Shared, subject: &Subject) -> String {
    let keys = shared.keys.namespace().calls_of(&shared.identity.service);
    format!("{}:subject:{}", keys.stream(), escaped(subject.as_str()))
}

pub(super) struct CallMover {
    pub shared: Arc<Shared>,
    pub codec: Arc<Codec>,
    pub subjects: Vec<Subject>,
    /// Whether the reader has no room for what the inbox holds next.
    pub is_inbox_waiting: watch::Receiver<bool>,
}

impl CallMover {
    pub fn start(self, feed: Feed) {
        Arc::clone(&self.shared).spawn("looking for BunSane calls", async move {
            tokio::select! {
                () = feed.stopped() => {}
                () = self.keep_moving() => {}
            }
        });
    }

    async fn keep_moving(mut self) {
        let mut vital = self.shared.vitals.register("looking for calls in Redis");
        let mut after = EntryId::default();
        loop {
            // There is nothing to fail at while the reader keeps up.
            if !*self.is_inbox_waiting.borrow() {
                vital.up();
            }
            if self.is_inbox_waiting.wait_for(|&is_waiting| is_waiting).await.is_err() {
                return;
            }
            match vital.report(self.move_next(after).await).await {
                Some(Some(reached)) => after = reached,
                _ => tokio::time::sleep(LOOK_INTERVAL).await,
            }
        }
    }

    /// Moves the calls among the next unread entries. Returns the last entry that it looked at.
    async fn move_next(&self, after: EntryId) -> Result<Option<EntryId>> {
        let Shared { identity, keys, servers, .. } = &*self.shared;
        let inbox = keys.topic(&Topic::Inbox(identity.service.clone()));
        let inbox = inbox.stream();
        let call =
            |operation| Call::new(operation).key("stream", inbox).text("group", &*identity.service);
        let find = call("find_calls").text("after", after).build();
        let Found { reached, entries } = servers.query(inbox, find).await?;
        let moves = entries.into_iter().filter_map(Entry::from_reply).filter_map(|entry| {
            let to = self.destination(&entry)?;
            Some(call("move_call").key("to", &to).text("id", entry.id).build())
        });
        let moves = Vec::from_iter(moves);
        if !moves.is_empty() {
            servers.query_all::<()>(servers.slot(inbox), moves).await?;
        }
        Ok(reached)
    }

    /// What is no call, or fails the check of its signature, stays in its place.
    fn destination(&self, entry: &Entry) -> Option<String> {
        let Ok(Message::Request(request, _)) = self.codec.read(entry) else { return None };
        // A call with no route is answered with NOT_FOUND from whichever stream it is in.
        let subject = self.subjects.iter().find(|subject| **subject == request.subject);
        Some(stream_of(&self.shared, subject.or(self.subjects.first())?))
    }
}
