//! Reading rows as envelopes, and settling them.

use bytes::Bytes;
use postroad_core::{Envelope, Error, ErrorKind, Headers, Outlet, Result, Subject};
use sqlx::{Decode, Postgres, Row as _, postgres::PgRow};

use super::{
    selection::{Queue, SeqRange, Snapshot},
    sequence,
};
use crate::{
    database::{self, Connections},
    emit::check_id,
    headers,
    sql::{BY_INDEX, Sql, sql},
};

const MAX_ROWS: usize = 2000;
const MAX_BYTES: usize = 2 << 20;
/// A whole batch of rows up to this size is within the limit.
const SMALL_ROW: usize = MAX_BYTES / MAX_ROWS;

/// What a row may hold beyond the size of its message: names, and the JSON around its headers.
const ROW_OVERHEAD: usize = 7 * Headers::MAX_SIZE;

/// The columns of any length, in the order in which [`envelope`] reads them.
const CONTENT: [&str; 8] =
    ["id", "subject", "target", "headers", "key", "key_bytes", "payload", "payload_bytes"];

pub(super) struct Row {
    pub seq: i64,
    /// The event, or why the row does not make one.
    pub event: Result<Envelope>,
}

/// Reads the first rows of `range` that were committed by `snapshot`. It takes no lock.
///
/// The first query leaves out the content of large rows. A second fetches those that fit the batch.
pub(super) async fn read(
    connections: &Connections,
    queue: &Queue,
    outlet: &Outlet,
    range: SeqRange,
    snapshot: &Snapshot,
) -> Result<Vec<Row>> {
    let limit = outlet.identity().settings.max_message_size;
    let largest = limit + ROW_OVERHEAD;
    let (mut rows, large) = loop {
        let waiting = committed_in(queue, range, snapshot);
        let mut rows = select(connections, &waiting, SMALL_ROW).await?;
        // From here on a row is known by its `seq` alone, so another row with the same
        // `seq` would be deleted unsent.
        if rows.windows(2).any(|pair| pair[0].seq == pair[1].seq) {
            sequence::renumber(connections, queue).await?;
            return Ok(Vec::new());
        }
        rows.truncate(MAX_ROWS);
        let mut total = 0;
        rows.retain(|row| {
            let has_room = total < MAX_BYTES;
            total += row.size;
            has_room
        });
        let is_large = |row: &&Selected| (SMALL_ROW + 1..=largest).contains(&row.size);
        let seqs = rows.iter().filter(is_large).map(|row| row.seq);
        let Some(those) = exactly(queue, snapshot, seqs.clone()) else { break (rows, Vec::new()) };
        let large = select(connections, &those, largest).await?;
        // Fewer come back if another relay has taken some meanwhile. Then the batch is read again.
        if large.len() == seqs.count() {
            break (rows, large);
        }
    };
    for whole in large {
        if let Ok(place) = rows.binary_search_by_key(&whole.seq, |row| row.seq) {
            rows[place] = whole;
        }
    }
    let sendable = outlet.transport().check_service_name(&queue.service);
    let rows = rows.into_iter().map(|Selected { seq, size, columns }| {
        let event = sendable.clone().and_then(|()| {
            if size > largest {
                let fault = format_args!("the row has {size} bytes; the limit is {limit}");
                return Err(Error::new(ErrorKind::TooLarge, fault));
            }
            envelope(&columns, &queue.service, outlet)
        });
        Row { seq, event }
    });
    Ok(rows.collect())
}

struct Selected {
    seq: i64,
    size: usize,
    columns: PgRow,
}

/// The first rows that meet `condition`: a batch, and one more that shows a repeated `seq`.
/// The content of those above `largest` stays on the server.
async fn select(
    connections: &Connections,
    condition: &Sql,
    largest: usize,
) -> Result<Vec<Selected>> {
    let columns = CONTENT.map(Sql::fixed);
    // `octet_length` does not load a large value.
    let sizes = columns.iter().map(|column| sql!("coalesce(octet_length({column}), 0)", column));
    let content = columns
        .iter()
        .map(|column| sql!("CASE WHEN size <= {largest} THEN {column} END", largest, column));
    let select = sql!(
        "{BY_INDEX} SET LOCAL bytea_output = hex;
         SELECT {content}, seq, size,
             least(greatest(date_part('epoch', created_at) * 1000, 0), 9e15)::bigint
         FROM (
             SELECT {columns}, seq, created_at, {size} AS size FROM postroad_outbox
             WHERE {condition} ORDER BY seq LIMIT {MAX_ROWS} + 1
         ) AS first ORDER BY seq",
        BY_INDEX,
        MAX_ROWS,
        condition,
        content = Sql::join(",", content),
        columns = Sql::join(",", &columns),
        size = Sql::join(" + ", sizes),
    );
    let rows = connections.rows(select).await?.into_iter().map(|columns| {
        let size = get::<i32>(&columns, 9)?.unsigned_abs() as usize;
        Ok(Selected { seq: get(&columns, 8)?, size, columns })
    });
    rows.collect()
}

fn envelope(row: &PgRow, service: &str, outlet: &Outlet) -> Result<Envelope> {
    let id: &str = get(row, 0)?;
    check_id(id)?;
    let subject = Subject::new(get(row, 1)?)?;
    let target = get::<Option<&str>>(row, 2)?.filter(|target| *target != "*");
    if let Some(target) = target {
        let misnamed = |error: Error| Error::new(ErrorKind::InvalidTarget, error.message());
        outlet.transport().check_service_name(target).map_err(misnamed)?;
    }
    let timestamp = get::<i64>(row, 10)?.unsigned_abs();
    let payload = text_or_bytes(row, 6)?;
    let mut event = Envelope::received(id.into(), subject, service.into(), timestamp, payload);
    event.target = target.map(Into::into);
    event.headers =
        get::<Option<&str>>(row, 3)?.map(headers::decode).transpose()?.unwrap_or_default();
    event.key = text_or_bytes(row, 4)?;
    Ok(event)
}

/// The value of a text column, or of the `bytea` column after it.
fn text_or_bytes(row: &PgRow, column: usize) -> Result<Option<Bytes>> {
    match (get::<Option<&str>>(row, column)?, get::<Option<Vec<u8>>>(row, column + 1)?) {
        (Some(text), None) => Ok(Some(Bytes::copy_from_slice(text.as_bytes()))),
        (None, bytes) => Ok(bytes.map(Bytes::from)),
        (Some(_), Some(_)) => {
            let name = CONTENT[column];
            let fault = format_args!("both `{name}` and `{name}_bytes` are set");
            Err(Error::new(ErrorKind::InvalidPayload, fault))
        }
    }
}

fn get<'r, T: Decode<'r, Postgres>>(row: &'r PgRow, column: usize) -> Result<T> {
    row.try_get_unchecked(column).map_err(database::failed)
}

/// Deletes the rows that were sent, and parks those that never can be.
pub(super) async fn settle(
    connections: &Connections,
    queue: &Queue,
    snapshot: &Snapshot,
    sent: impl Iterator<Item = i64> + Clone,
    parked: &[(i64, Error)],
) -> Result<()> {
    let mut changes = Vec::new();
    if let Some(rows) = exactly(queue, snapshot, sent) {
        changes.push(sql!("DELETE FROM postroad_outbox WHERE {rows}", rows));
    }
    if let Some(rows) = exactly(queue, snapshot, parked.iter().map(|(seq, _)| *seq)) {
        let reason = |(seq, error): &(i64, Error)| {
            sql!("WHEN {seq} THEN {reason}", seq, reason = error.to_string())
        };
        let reasons = Sql::join(" ", parked.iter().map(reason));
        changes.push(sql!(
            "UPDATE postroad_outbox SET parked_reason = CASE seq {reasons} END WHERE {rows}",
            reasons,
            rows
        ));
    }
    if !changes.is_empty() {
        // A crash that undoes this costs only duplicates, so it need not wait for the disk.
        let changes = Sql::join("; ", changes);
        let query =
            sql!("{BY_INDEX} SET LOCAL synchronous_commit = off; {changes}", BY_INDEX, changes);
        connections.rows(query).await?;
    }
    Ok(())
}

/// The condition of the ready rows in `range` that were committed by `snapshot`.
fn committed_in(queue: &Queue, range: SeqRange, snapshot: &Snapshot) -> Sql {
    sql!("{ready} AND {committed}", ready = queue.rows(range), committed = snapshot.rows())
}

/// The condition of just these rows, of those that were committed by `snapshot`.
fn exactly(
    queue: &Queue,
    snapshot: &Snapshot,
    seqs: impl Iterator<Item = i64> + Clone,
) -> Option<Sql> {
    let range = SeqRange { first: seqs.clone().min()?, last: seqs.clone().max()? };
    let rows = committed_in(queue, range, snapshot);
    let has_no_gap = seqs.clone().count() as u64 > range.last.abs_diff(range.first);
    if has_no_gap {
        return Some(rows);
    }
    // The `+ 0` makes PostgreSQL scan the index once, and not once for each value.
    Some(sql!(
        "{rows} AND seq + 0 = ANY ('{{{seqs}}}'::bigint[])",
        rows,
        seqs = Sql::join(",", seqs)
    ))
}
