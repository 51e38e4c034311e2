//! Finding the rows that were committed since the last look.
//!
//! A cursor over `seq` would miss a transaction that commits late, and a scan from the start would
//! walk over every deleted row that vacuum has not removed. So each row carries the id of its
//! transaction, and the relay asks for the transactions that ended between two snapshots.

use std::{sync::Arc, time::Duration};

use postroad_core::Result;
use tokio::time::Instant;

use crate::sql::{self, BY_INDEX, Connections, Literal, READY};

/// How often the whole table is looked at, for rows that were restored or edited by hand.
const SURVEY_INTERVAL: Duration = Duration::from_secs(60);

/// The most scheduled rows of a lane that are made ready at once.
const RELEASE_BATCH: usize = 2000;

/// The rows of one service for one transport. A broker that is down holds up only its own lanes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub service: String,
    pub transport: String,
}

impl Lane {
    /// The condition of the lane's ready rows in `span`.
    pub fn rows(&self, Span { first, last }: Span) -> String {
        format!("{} AND {READY} AND seq BETWEEN {first} AND {last}", self.all_rows())
    }

    fn all_rows(&self) -> String {
        format!("service = {} AND transport = {}", Literal(&self.service), Literal(&self.transport))
    }

    /// The lanes as an SQL table of services and transports.
    pub fn table<'a>(lanes: impl Iterator<Item = &'a Self> + Clone) -> String {
        let services = sql::array(lanes.clone().map(|lane| &*lane.service));
        format!("unnest({services}, {})", sql::array(lanes.map(|lane| &*lane.transport)))
    }
}

/// A range of `seq`, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub first: i64,
    pub last: i64,
}

impl Span {
    /// The least span that covers both.
    pub fn cover(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    /// Whether it comes from a look at the whole table, which tells only where the rows begin.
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
pub(super) struct Snapshot(Arc<str>);

impl Snapshot {
    /// The condition of the rows that were committed by then. A visible row from a transaction
    /// that has not begun was restored from another cluster.
    pub fn rows(&self) -> String {
        format!(
            "(pg_visible_in_snapshot(txid, {}) OR txid >= pg_snapshot_xmax(pg_current_snapshot()))",
            Literal(&self.0)
        )
    }

    fn next_txid(&self) -> Option<u64> {
        self.0.split(':').nth(1)?.parse().ok()
    }
}

#[derive(Default)]
pub(super) struct News {
    /// Each lane with new rows, and where the ready ones are, if it has any.
    pub lanes: Vec<(Lane, Option<Span>)>,
    /// The lanes with scheduled rows that are due.
    pub due: Vec<Lane>,
}

pub(super) struct Lookout {
    service: Option<String>,
    seen: Option<Snapshot>,
    next_survey: Instant,
}

impl Lookout {
    pub fn new(service: Option<String>) -> Self {
        Self { service, seen: None, next_survey: Instant::now() }
    }

    /// The moment up to which all rows have been reported.
    pub fn seen(&self) -> Option<&Snapshot> {
        self.seen.as_ref()
    }

    /// Makes the next look report every row.
    pub fn forget(&mut self) {
        self.seen = None;
    }

    /// Reports what is new, and which of the lanes in the [`Lane::table`] `held` have rows due.
    pub async fn look(&mut self, database: &Connections, held: &str) -> Result<News> {
        let before = self.seen.take().filter(|_| Instant::now() < self.next_survey);
        let (settings, lanes) = match &before {
            Some(seen) => ("", self.since(seen)),
            None => {
                self.next_survey = Instant::now() + SURVEY_INTERVAL;
                (BY_INDEX, self.survey())
            }
        };
        let ask = format!(
            "{settings} SELECT 'lane', * FROM ({lanes}) AS lanes
             UNION ALL SELECT 'snapshot', pg_current_snapshot()::text, '', NULL, NULL
             UNION ALL SELECT 'due', *, NULL, NULL FROM {held} AS held (service, transport)
             WHERE now() >= (SELECT due_at FROM postroad_outbox
                 WHERE service = held.service AND transport = held.transport
                 AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)"
        );
        type Answer = (String, String, String, Option<i64>, Option<i64>);
        let mut news = News::default();
        for (kind, text, transport, first, last) in
            sql::decode::<Answer>(database.rows(ask).await?)?
        {
            let span = first.zip(last).map(|(first, last)| Span { first, last });
            match kind.as_str() {
                "lane" => news.lanes.push((Lane { service: text, transport }, span)),
                "due" => news.due.push(Lane { service: text, transport }),
                _ => self.seen = Some(Snapshot(text.into())),
            }
        }
        // Transaction ids go back after a failover to a standby that lagged.
        self.seen.take_if(|now| before.is_some_and(|before| now.next_txid() < before.next_txid()));
        Ok(news)
    }

    fn since(&self, seen: &Snapshot) -> String {
        let scope = sql::only("service", self.service.as_deref());
        format!("SELECT * FROM postroad_outbox_since({}) WHERE {scope}", Literal(&seen.0))
    }

    /// Hops through the indexes from one lane to the next.
    fn survey(&self) -> String {
        let (from, to) = match self.service.as_deref().map(Literal) {
            Some(service) => (format!("service >= {service}"), format!("service <= {service}")),
            None => ("true".into(), "true".into()),
        };
        let hops = |name: &str, rows: &str, order: &str| {
            let first = |after: &str| {
                format!(
                    "SELECT service, transport, seq FROM postroad_outbox
                     WHERE {rows} AND {after} AND {to} ORDER BY service, transport, {order} LIMIT 1"
                )
            };
            let next = first(&format!("(service, transport) > ({name}.service, {name}.transport)"));
            let start = first(&from);
            format!(
                "{name} AS (({start}) UNION ALL SELECT hop.* FROM {name}, LATERAL ({next}) AS hop)"
            )
        };
        format!(
            "WITH RECURSIVE {}, {}
             SELECT service, transport, seq, {} FROM ready
             UNION ALL SELECT service, transport, NULL, NULL FROM scheduled",
            hops("ready", READY, "seq"),
            hops("scheduled", "due_at IS NOT NULL", "due_at"),
            i64::MAX,
        )
    }

    /// Whether any row for the SQL array `transports` that was committed by `snapshot` still waits.
    pub async fn any_waits(
        &self,
        database: &Connections,
        transports: &str,
        snapshot: &Snapshot,
    ) -> Result<bool> {
        let ask = format!(
            "{BY_INDEX} SELECT FROM postroad_outbox
             WHERE {READY} AND {} AND transport = ANY ({transports}) AND {} LIMIT 1",
            sql::only("service", self.service.as_deref()),
            snapshot.rows()
        );
        Ok(!database.rows(ask).await?.is_empty())
    }
}

/// Moves the due rows of `lane` to its end, in the order of their times. A row is
/// either moved or cancelled, whichever locks it first. Returns whether any moved.
pub(super) async fn release_due(database: &Connections, lane: &Lane) -> Result<bool> {
    const KEPT: &str =
        "service, subject, id, key, key_bytes, payload, payload_bytes, headers, target, transport";
    let release = format!(
        "{BY_INDEX} WITH due AS (
             DELETE FROM postroad_outbox WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM postroad_outbox WHERE {} AND due_at <= now()
                 ORDER BY due_at, seq LIMIT {RELEASE_BATCH} FOR UPDATE SKIP LOCKED))
             RETURNING *
         ), moved AS (
             INSERT INTO postroad_outbox ({KEPT}, created_at)
             SELECT {KEPT}, greatest(created_at, due_at) FROM due ORDER BY due_at, seq
         )
         SELECT FROM due LIMIT 1",
        lane.all_rows()
    );
    Ok(!database.rows(release).await?.is_empty())
}
