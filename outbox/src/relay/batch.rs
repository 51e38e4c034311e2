//! Reading rows as envelopes, and settling them.

use bytes::Bytes;
use postroad_core::{Envelope, Error, ErrorKind, Headers, Outlet, Result, Subject, check_name};
use sqlx::{Decode, Postgres, Row as _, postgres::PgRow};

use super::{
    news::{Lane, Snapshot, Span},
    sequence,
};
use crate::{
    emit::check_id,
    headers,
    sql::{self, BY_INDEX, Connections, Literal},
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
    /// The event, or why the row is none.
    pub event: Result<Envelope>,
}

/// Reads the first rows of `span` that were committed by `snapshot`. It takes no lock.
pub(super) async fn read(
    database: &Connections,
    lane: &Lane,
    outlet: &Outlet,
    span: Span,
    snapshot: &Snapshot,
) -> Result<Vec<Row>> {
    let limit = outlet.identity().settings.max_message_size;
    let largest = limit + ROW_OVERHEAD;
    let (mut rows, large) = loop {
        let waiting = format!("{} AND {}", lane.rows(span), snapshot.rows());
        let mut rows = select(database, &waiting, SMALL_ROW).await?;
        // From here on a row is known by its `seq` alone, so a twin would be deleted unsent.
        if rows.windows(2).any(|pair| pair[0].seq == pair[1].seq) {
            sequence::renumber(database, lane).await?;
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
        let Some(those) = exactly(lane, snapshot, seqs.clone()) else { break (rows, Vec::new()) };
        let large = select(database, &those, largest).await?;
        // Unless another relay has taken some meanwhile.
        if large.len() == seqs.count() {
            break (rows, large);
        }
    };
    for whole in large {
        if let Ok(place) = rows.binary_search_by_key(&whole.seq, |row| row.seq) {
            rows[place] = whole;
        }
    }
    let sendable = check_name("service name", &lane.service);
    let rows = rows.into_iter().map(|Selected { seq, size, columns }| {
        let event = sendable.clone().and_then(|()| {
            if size > largest {
                let fault = format_args!("the row has {size} bytes; the limit is {limit}");
                return Err(Error::new(ErrorKind::TooLarge, fault));
            }
            envelope(&columns, &lane.service)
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

/// The first rows that meet `condition`: a batch, and one more that could be a twin of its last.
/// The content of those above `largest` stays on the server.
async fn select(database: &Connections, condition: &str, largest: usize) -> Result<Vec<Selected>> {
    // `octet_length` does not load a large value.
    let size = CONTENT.map(|column| format!("coalesce(octet_length({column}), 0)")).join(" + ");
    let content = CONTENT.map(|column| format!("CASE WHEN size <= {largest} THEN {column} END"));
    let select = format!(
        "{BY_INDEX} SET LOCAL bytea_output = hex;
         SELECT {}, seq, size, least(greatest(date_part('epoch', created_at) * 1000, 0), 9e15)::bigint
         FROM (
             SELECT {}, seq, created_at, {size} AS size FROM postroad_outbox
             WHERE {condition} ORDER BY seq LIMIT {MAX_ROWS} + 1
         ) AS first ORDER BY seq",
        sql::list(content),
        sql::list(CONTENT),
    );
    let rows = database.rows(select).await?.into_iter().map(|columns| {
        let size = get::<i32>(&columns, 9)?.unsigned_abs() as usize;
        Ok(Selected { seq: get(&columns, 8)?, size, columns })
    });
    rows.collect()
}

fn envelope(row: &PgRow, service: &str) -> Result<Envelope> {
    let id: &str = get(row, 0)?;
    check_id(id)?;
    let subject = Subject::new(get(row, 1)?)?;
    let target = get::<Option<&str>>(row, 2)?.filter(|target| *target != "*");
    let misnamed = |error: Error| Error::new(ErrorKind::InvalidTarget, error.message());
    target.map(|target| check_name("target", target).map_err(misnamed)).transpose()?;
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
    row.try_get_unchecked(column).map_err(sql::failed)
}

/// Deletes the rows that were sent, and parks those that never can be.
pub(super) async fn settle(
    database: &Connections,
    lane: &Lane,
    snapshot: &Snapshot,
    sent: impl Iterator<Item = i64> + Clone,
    parked: &[(i64, Error)],
) -> Result<()> {
    let mut changes = String::new();
    if let Some(rows) = exactly(lane, snapshot, sent) {
        changes += &format!("DELETE FROM postroad_outbox WHERE {rows};");
    }
    if let Some(rows) = exactly(lane, snapshot, parked.iter().map(|(seq, _)| *seq)) {
        let reason = |(seq, error): &(i64, Error)| {
            format!("WHEN {seq} THEN {} ", Literal(&error.to_string()))
        };
        let reasons: String = parked.iter().map(reason).collect();
        changes += &format!(
            "UPDATE postroad_outbox SET parked_reason = CASE seq {reasons} END WHERE {rows};"
        );
    }
    if !changes.is_empty() {
        // A crash that undoes this costs only duplicates, so it need not wait for the disk.
        database.rows(format!("{BY_INDEX} SET LOCAL synchronous_commit = off; {changes}")).await?;
    }
    Ok(())
}

/// The condition of just these rows, of those that were committed by `snapshot`.
fn exactly(
    lane: &Lane,
    snapshot: &Snapshot,
    seqs: impl Iterator<Item = i64> + Clone,
) -> Option<String> {
    let span = Span { first: seqs.clone().min()?, last: seqs.clone().max()? };
    let rows = format!("{} AND {}", lane.rows(span), snapshot.rows());
    let has_no_gap = seqs.clone().count() as u64 > span.last.abs_diff(span.first);
    if has_no_gap {
        return Some(rows);
    }
    // The `+ 0` makes it one scan of the index, not one for each.
    Some(format!("{rows} AND seq + 0 = ANY ('{{{}}}'::bigint[])", sql::list(seqs)))
}
