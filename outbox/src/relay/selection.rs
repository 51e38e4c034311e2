//! Saying which rows a query is about: by their queue, their `seq` and the time of their commit.

use std::sync::Arc;

use crate::sql::{READY, Sql, sql};

/// The rows of one service for one transport. A broker that is down holds up only its own queues.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Queue {
    pub service: String,
    pub transport: String,
}

impl Queue {
    /// The condition of the queue's ready rows in `range`.
    pub fn rows(&self, SeqRange { first, last }: SeqRange) -> Sql {
        sql!(
            "{all} AND {READY} AND seq BETWEEN {first} AND {last}",
            all = self.all_rows(),
            READY,
            first,
            last
        )
    }

    /// The condition of all the queue's rows, also the scheduled and the parked ones.
    pub fn all_rows(&self) -> Sql {
        let Self { service, transport } = self;
        sql!("service = {service} AND transport = {transport}", service, transport)
    }

    /// The queues as an SQL table of services and transports.
    pub fn table<'a>(queues: impl Iterator<Item = &'a Self> + Clone) -> Sql {
        let services = Sql::text_array(queues.clone().map(|queue| &*queue.service));
        let transports = Sql::text_array(queues.map(|queue| &*queue.transport));
        sql!("unnest({services}, {transports})", services, transports)
    }
}

/// A range of `seq`, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SeqRange {
    pub first: i64,
    pub last: i64,
}

impl SeqRange {
    /// The smallest range that covers both.
    pub fn cover(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    /// Whether it comes from a full scan, which tells only where the rows begin.
    pub fn is_open_ended(self) -> bool {
        self.last == i64::MAX
    }

    /// What is left after `seq`.
    pub fn after(self, seq: i64) -> Option<Self> {
        (seq < self.last).then(|| Self { first: seq + 1, ..self })
    }
}

/// The transactions that had ended at one moment, as the text of a `pg_snapshot`.
#[derive(Clone, Debug)]
pub(super) struct Snapshot(pub Arc<str>);

impl Snapshot {
    /// The condition of the rows that were committed by then. A visible row from a transaction
    /// that has not begun was restored from another cluster.
    pub fn rows(&self) -> Sql {
        sql!(
            "(pg_visible_in_snapshot(txid, {snapshot}) \
             OR txid >= pg_snapshot_xmax(pg_current_snapshot()))",
            snapshot = *self.0
        )
    }

    /// The first transaction id that had not been given out by then.
    pub fn next_txid(&self) -> Option<u64> {
        self.0.split(':').nth(1)?.parse().ok()
    }
}
