//! Finding the rows that were committed since the last poll.
//!
//! A cursor over `seq` would miss a transaction that commits late, and a scan from the start would
//! walk over every deleted row that vacuum has not removed. So each row carries the id of its
//! transaction, and the relay asks for the transactions that ended between two snapshots.

use std::time::Duration;

use postroad_core::Result;
use tokio::time::Instant;

use super::selection::{Queue, SeqRange, Snapshot};
use crate::{
    database::{self, Connections},
    sql::{BY_INDEX, READY, Sql, sql},
};

/// How often the whole table is scanned, for rows that were restored or edited by hand.
const FULL_SCAN_INTERVAL: Duration = Duration::from_secs(60);

/// The most scheduled rows of a queue that are made ready at once.
const PROMOTION_BATCH: usize = 2000;

#[derive(Default)]
pub(super) struct NewRows {
    /// Each queue with new rows, and where the ready ones are, if it has any.
    pub queues: Vec<(Queue, Option<SeqRange>)>,
    /// The queues with scheduled rows that are due.
    pub due: Vec<Queue>,
}

pub(super) struct Poller {
    service: Option<String>,
    seen: Option<Snapshot>,
    next_full_scan: Instant,
}

impl Poller {
    pub fn new(service: Option<String>) -> Self {
        Self { service, seen: None, next_full_scan: Instant::now() }
    }

    /// The moment up to which all rows have been reported.
    pub fn seen(&self) -> Option<&Snapshot> {
        self.seen.as_ref()
    }

    /// Makes the next poll report every row.
    pub fn forget(&mut self) {
        self.seen = None;
    }

    /// Reports what is new, and which of the queues in the [`Queue::table`] `held` have rows due.
    pub async fn poll(&mut self, connections: &Connections, held: &Sql) -> Result<NewRows> {
        if Instant::now() >= self.next_full_scan {
            self.forget();
        }
        let before = self.seen.take();
        let (settings, queues) = match &before {
            Some(seen) => (Sql::fixed(""), self.since(seen)),
            None => {
                self.next_full_scan = Instant::now() + FULL_SCAN_INTERVAL;
                (BY_INDEX, self.full_scan())
            }
        };
        let query = sql!(
            "{settings} SELECT 'queue', * FROM ({queues}) AS queues
             UNION ALL SELECT 'snapshot', pg_current_snapshot()::text, '', NULL, NULL
             UNION ALL SELECT 'due', *, NULL, NULL FROM {held} AS held (service, transport)
             WHERE now() >= (SELECT due_at FROM postroad_outbox
                 WHERE service = held.service AND transport = held.transport
                 AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)",
            settings,
            queues,
            held
        );
        type Answer = (String, String, String, Option<i64>, Option<i64>);
        let mut new_rows = NewRows::default();
        for (kind, text, transport, first, last) in
            database::decode::<Answer>(connections.rows(query).await?)?
        {
            let range = first.zip(last).map(|(first, last)| SeqRange { first, last });
            match kind.as_str() {
                "queue" => new_rows.queues.push((Queue { service: text, transport }, range)),
                "due" => new_rows.due.push(Queue { service: text, transport }),
                _ => self.seen = Some(Snapshot(text.into())),
            }
        }
        // Transaction ids go back after a failover to a standby that lagged. Only a full scan finds
        // every row then.
        self.seen.take_if(|now| before.is_some_and(|before| now.next_txid() < before.next_txid()));
        Ok(new_rows)
    }

    /// The query for where the rows are that were committed after `seen`.
    fn since(&self, seen: &Snapshot) -> Sql {
        let scope = Sql::filter("service", self.service.as_deref());
        sql!("SELECT * FROM postroad_outbox_since({seen}) WHERE {scope}", seen = *seen.0, scope)
    }

    /// The query for the first row of every queue. It skips through the indexes from one queue to
    /// the next, so its cost does not grow with the backlog.
    fn full_scan(&self) -> Sql {
        let (from, to) = match &self.service {
            Some(service) => {
                (sql!("service >= {service}", service), sql!("service <= {service}", service))
            }
            None => (Sql::fixed("true"), Sql::fixed("true")),
        };
        let first_rows = |name: Sql, rows: Sql, order: Sql| {
            let first = |after: &Sql| {
                sql!(
                    "SELECT service, transport, seq FROM postroad_outbox
                     WHERE {rows} AND {after} AND {to} ORDER BY service, transport, {order} LIMIT 1",
                    rows, after, to, order
                )
            };
            sql!(
                "{name} AS (({start}) UNION ALL SELECT hop.* FROM {name}, LATERAL ({next}) AS hop)",
                name,
                start = first(&from),
                next =
                    first(&sql!("(service, transport) > ({name}.service, {name}.transport)", name)),
            )
        };
        sql!(
            "WITH RECURSIVE {ready}, {scheduled}
             SELECT service, transport, seq, {open_end} FROM ready
             UNION ALL SELECT service, transport, NULL, NULL FROM scheduled",
            ready = first_rows(sql!("ready"), READY, sql!("seq")),
            scheduled = first_rows(sql!("scheduled"), sql!("due_at IS NOT NULL"), sql!("due_at")),
            open_end = i64::MAX,
        )
    }

    /// Whether any row for the SQL array `transports` that was committed by `snapshot` still waits.
    pub async fn has_waiting_rows(
        &self,
        connections: &Connections,
        transports: &Sql,
        snapshot: &Snapshot,
    ) -> Result<bool> {
        let query = sql!(
            "{BY_INDEX} SELECT FROM postroad_outbox
             WHERE {READY} AND {scope} AND transport = ANY ({transports}) AND {committed} LIMIT 1",
            BY_INDEX,
            READY,
            transports,
            scope = Sql::filter("service", self.service.as_deref()),
            committed = snapshot.rows()
        );
        Ok(!connections.rows(query).await?.is_empty())
    }
}

/// Moves the due rows of `queue` to its end, in the order of their times. A row is
/// either moved or cancelled, whichever locks it first. Returns whether any moved.
pub(super) async fn promote_due(connections: &Connections, queue: &Queue) -> Result<bool> {
    const KEPT: Sql = Sql::fixed(
        "service, subject, id, key, key_bytes, payload, payload_bytes, headers, target, transport",
    );
    let query = sql!(
        "{BY_INDEX} WITH due AS (
             DELETE FROM postroad_outbox WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM postroad_outbox WHERE {rows} AND due_at <= now()
                 ORDER BY due_at, seq LIMIT {PROMOTION_BATCH} FOR UPDATE SKIP LOCKED))
             RETURNING *
         ), moved AS (
             INSERT INTO postroad_outbox ({KEPT}, created_at)
             SELECT {KEPT}, greatest(created_at, due_at) FROM due ORDER BY due_at, seq
         )
         SELECT FROM due LIMIT 1",
        BY_INDEX,
        PROMOTION_BATCH,
        KEPT,
        rows = queue.all_rows()
    );
    Ok(!connections.rows(query).await?.is_empty())
}
