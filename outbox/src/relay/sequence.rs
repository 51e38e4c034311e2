//! Repairing the order of rows whose sequence has gone back.
//!
//! Rows are sent in the order of `seq`. Logical replication and some restores copy the rows but not
//! the sequence, so new rows then get values below those of older ones, or the same.

use postroad_core::{Error, Result};

use super::selection::{Queue, SeqRange};
use crate::{
    database::Connections,
    sql::{BY_INDEX, Sql, sql},
};

/// The search for repeated values stops after this many rows, so that it is quick on any backlog.
const MAX_ROWS_SEARCHED: usize = 1_000_000;

const EVERY_VALUE: SeqRange = SeqRange { first: i64::MIN + 1, last: i64::MAX };

/// Renumbers the queue's rows if they are out of order, judging by those in `range`. Returns
/// whether it did.
pub(super) async fn renumber_if_behind(
    connections: &Connections,
    queue: &Queue,
    range: SeqRange,
) -> Result<bool> {
    let is_behind = is_next_value_taken(connections, queue).await?
        || has_repeats(connections, queue, range).await?;
    if is_behind {
        renumber(connections, queue).await?;
    }
    Ok(is_behind)
}

/// Whether the sequence's next value is at or below the queue's rows. It finds out with an insert
/// that is rolled back, since reading a sequence needs a privilege of its own.
async fn is_next_value_taken(connections: &Connections, queue: &Queue) -> Result<bool> {
    // Rows can be sent without the right to insert, and while a migration has the table locked.
    const NOT_PERMITTED_OR_LOCKED: [&str; 2] = ["42501", "55P03"];
    let cannot_insert = |error: &Error| {
        let code = error.extensions().get("sqlstate").and_then(|code| code.as_str());
        code.is_some_and(|code| NOT_PERMITTED_OR_LOCKED.contains(&code))
    };
    let query = sql!(
        "BEGIN; {BY_INDEX} SET LOCAL lock_timeout = '250ms';
         WITH probe AS (INSERT INTO postroad_outbox (service, subject) VALUES ({service}, 'probe')
             RETURNING seq)
         SELECT FROM probe WHERE seq <= (SELECT max(seq) FROM postroad_outbox WHERE {rows});
         ROLLBACK",
        BY_INDEX,
        service = queue.service,
        rows = queue.rows(EVERY_VALUE),
    );
    match connections.rows(query).await {
        Err(error) if cannot_insert(&error) => Ok(false),
        answer => Ok(!answer?.is_empty()),
    }
}

/// Whether two rows have the same `seq`. That is the only sign of a sequence that went back and
/// has since passed the older rows again.
async fn has_repeats(connections: &Connections, queue: &Queue, range: SeqRange) -> Result<bool> {
    let query = sql!(
        "{BY_INDEX} SELECT FROM (
             SELECT seq FROM postroad_outbox WHERE {rows} ORDER BY seq LIMIT {MAX_ROWS_SEARCHED}
         ) AS first GROUP BY seq HAVING count(*) > 1 LIMIT 1",
        BY_INDEX,
        MAX_ROWS_SEARCHED,
        rows = queue.rows(range),
    );
    Ok(!connections.rows(query).await?.is_empty())
}

/// Writes the queue's ready rows again, in the order of the transactions that wrote them here.
///
/// They get negative values. So rows that are inserted meanwhile come after them, and neither the
/// table nor the sequence has to be locked. The relay finds them as it finds any new rows.
pub(super) async fn renumber(connections: &Connections, queue: &Queue) -> Result<()> {
    const KEPT: Sql = Sql::fixed(
        "service, subject, id, key, key_bytes, payload, payload_bytes, headers, \
        target, transport, created_at",
    );
    // `xmin` is this server's own record of the writer, while `txid` may be another server's. The
    // two also differ within a savepoint, whose rows must stay with the rest of their transaction.
    let renumber = sql!(
        "{BY_INDEX} SET LOCAL lock_timeout = '1s';
         SELECT pg_advisory_xact_lock(x'706f737473657173'::bigint);
         WITH old AS (
             DELETE FROM postroad_outbox WHERE {rows}
             RETURNING *, age(xmin) AS age, age(xmin) <= age(txid::xid) AS is_local
         ), aged AS (
             SELECT *, max(age) OVER (PARTITION BY txid, is_local) AS writer_age FROM old
         )
         INSERT INTO postroad_outbox ({KEPT}, seq) OVERRIDING SYSTEM VALUE
         SELECT {KEPT}, least(min(seq) OVER (), 0) - count(*) OVER () - 1
             + row_number() OVER (ORDER BY writer_age DESC, seq)
         FROM aged",
        BY_INDEX,
        KEPT,
        rows = queue.rows(EVERY_VALUE),
    );
    connections.rows(renumber).await?;
    let Queue { service, transport } = queue;
    tracing::warn!(
        service,
        transport,
        "the outbox's sequence was behind its rows, so they were renumbered"
    );
    Ok(())
}
