//! Mending the order of rows whose sequence has gone back.
//!
//! Rows are sent in the order of `seq`. Logical replication and some restores copy the rows but not
//! the sequence, so new rows then get values below those of older ones, or the same.

use postroad_core::{Error, Result};

use super::news::{Lane, Span};
use crate::sql::{BY_INDEX, Connections, Literal};

/// Bounds the time of the search for repeated values under a very large backlog.
const MOST_ROWS_SEARCHED: usize = 1_000_000;

const EVERY_VALUE: Span = Span { first: i64::MIN + 1, last: i64::MAX };

/// Renumbers the lane's rows if they are out of order, judging by those in `span`. Returns whether it did.
pub(super) async fn mend_if_behind(
    database: &Connections,
    lane: &Lane,
    span: Span,
) -> Result<bool> {
    let is_behind =
        is_next_value_taken(database, lane).await? || has_repeats(database, lane, span).await?;
    if is_behind {
        renumber(database, lane).await?;
    }
    Ok(is_behind)
}

/// Asks with an insert that is rolled back, since reading a sequence needs a right of its own.
async fn is_next_value_taken(database: &Connections, lane: &Lane) -> Result<bool> {
    // Rows can be sent without the right to insert, and while a migration has the table locked.
    const NOT_PERMITTED_OR_LOCKED: [&str; 2] = ["42501", "55P03"];
    let cannot_ask = |error: &Error| {
        let code = error.extensions().get("sqlstate").and_then(|code| code.as_str());
        code.is_some_and(|code| NOT_PERMITTED_OR_LOCKED.contains(&code))
    };
    let ask = format!(
        "BEGIN; {BY_INDEX} SET LOCAL lock_timeout = '250ms';
         WITH probe AS (INSERT INTO postroad_outbox (service, subject) VALUES ({}, 'probe') RETURNING seq)
         SELECT FROM probe WHERE seq <= (SELECT max(seq) FROM postroad_outbox WHERE {});
         ROLLBACK",
        Literal(&lane.service),
        lane.rows(EVERY_VALUE),
    );
    match database.rows(ask).await {
        Err(error) if cannot_ask(&error) => Ok(false),
        answer => Ok(!answer?.is_empty()),
    }
}

/// A sequence that has since passed the older rows again shows only by this.
async fn has_repeats(database: &Connections, lane: &Lane, span: Span) -> Result<bool> {
    let ask = format!(
        "{BY_INDEX} SELECT FROM (
             SELECT seq FROM postroad_outbox WHERE {} ORDER BY seq LIMIT {MOST_ROWS_SEARCHED}
         ) AS first GROUP BY seq HAVING count(*) > 1 LIMIT 1",
        lane.rows(span),
    );
    Ok(!database.rows(ask).await?.is_empty())
}

/// Writes the lane's ready rows again, in the order of the transactions that wrote them here.
///
/// They get negative values. So rows that are inserted meanwhile come after them, and neither the
/// table nor the sequence has to be locked. The relay finds them as it finds any new rows.
pub(super) async fn renumber(database: &Connections, lane: &Lane) -> Result<()> {
    const KEPT: &str = "service, subject, id, key, key_bytes, payload, payload_bytes, headers, \
        target, transport, created_at";
    // `xmin` is this server's own record of the writer, while `txid` may be another server's. The
    // two also differ within a savepoint, whose rows must stay with the rest of their transaction.
    let renumber = format!(
        "{BY_INDEX} SET LOCAL lock_timeout = '1s';
         SELECT pg_advisory_xact_lock(x'706f737473657173'::bigint);
         WITH old AS (
             DELETE FROM postroad_outbox WHERE {}
             RETURNING *, age(xmin) AS age, age(xmin) <= age(txid::xid) AS is_local
         ), aged AS (
             SELECT *, max(age) OVER (PARTITION BY txid, is_local) AS writer_age FROM old
         )
         INSERT INTO postroad_outbox ({KEPT}, seq) OVERRIDING SYSTEM VALUE
         SELECT {KEPT}, least(min(seq) OVER (), 0) - count(*) OVER () - 1
             + row_number() OVER (ORDER BY writer_age DESC, seq)
         FROM aged",
        lane.rows(EVERY_VALUE),
    );
    database.rows(renumber).await?;
    let Lane { service, transport } = lane;
    tracing::warn!(
        service,
        transport,
        "the outbox's sequence was behind its rows, so they were renumbered"
    );
    Ok(())
}
