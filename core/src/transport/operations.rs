//! What people ask of a broker: status, dead letters and watching.

use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::{DeadLetter, Stall};
use crate::{Envelope, Pattern, Result, Subject};

/// A transport's optional second trait. All of it stays within the app's namespace.
#[async_trait]
pub trait Operations: Send + Sync {
    /// Every service that has listened and was not removed, or only the named one. One that has
    /// never listened is included while events that were sent with `to` wait for it.
    async fn status(&self, service: Option<&str>) -> Result<Vec<ServiceStatus>>;

    /// Whether events that were sent with `to` wait for `service`, though it has never listened.
    ///
    /// A sender asks after its first event to a service, and again now and then while this is true.
    async fn is_unknown_target(&self, _service: &str) -> Result<bool> {
        Ok(false)
    }

    /// Events that match and are emitted after this returns. It takes them from nobody, and leaves
    /// nothing on the broker.
    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>>;

    /// The dead letters that `service` has now, oldest first, read a page at a time.
    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>>;

    /// Sends a dead letter's event again in the transport's own way, and says whether it has.
    /// If not, `event` is emitted. Its target is the service, and the letter is at `position`.
    ///
    /// `UNSUPPORTED` says that the letter can never be replayed, and it is kept.
    async fn replay(&self, _event: &Envelope, _position: &str) -> Result<bool> {
        Ok(false)
    }

    /// Deletes dead letters by their [`position`](StoredDeadLetter::position). One that was written
    /// again since it was listed stays.
    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()>;

    /// Forgets a service, or one of its patterns, so that its backlog can be trimmed. Dead letters
    /// stay. The caller has checked that no replica still runs with it.
    async fn remove_service(&self, service: &str, pattern: Option<&Pattern>) -> Result<()>;

    /// Deletes all that the broker holds in this namespace, dead letters too. It is meant for
    /// scratch namespaces, once their apps have stopped.
    async fn remove_namespace(&self) -> Result<()>;
}

/// One service as the broker knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceStatus {
    /// Its name.
    pub service: String,
    /// The ids of its running replicas.
    pub replicas: Vec<String>,
    /// Every event pattern that it has listened to and that was not removed.
    pub patterns: Vec<Pattern>,
    /// Those of them that a running replica listens to.
    pub live_patterns: Vec<Pattern>,
    /// The requests that its running replicas serve.
    pub requests: Vec<Subject>,
    /// Its unsettled events, by where they wait.
    pub backlogs: Vec<Backlog>,
    /// How many dead letters it has.
    pub dead_letters: u64,
    /// The work that its running replicas cannot go on with.
    pub stalls: Vec<Stall>,
}

/// A service's unsettled events in one first segment, its inbox or a hand-over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// The first segment, `(inbox)`, or `(hand-over PATTERN)`.
    pub source: String,
    /// Events that no replica has read. A broker that cannot count them cheaply estimates.
    pub unread: u64,
    /// Events that a replica has read and not settled, where the broker knows.
    pub in_hand: u64,
    /// How long the oldest of either has waited.
    pub age: Option<Duration>,
    /// Whether a running replica reads it.
    pub is_read: bool,
}

/// A dead letter and where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredDeadLetter {
    /// The letter.
    pub letter: DeadLetter,
    /// Its place on the broker, in the transport's own terms.
    pub position: String,
}

impl StoredDeadLetter {
    /// The letter at `position`.
    pub fn new(letter: DeadLetter, position: impl Into<String>) -> Self {
        Self { letter, position: position.into() }
    }
}
