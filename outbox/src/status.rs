//! What waits in an outbox.

use postroad_core::Result;
use serde::Serialize;
use sqlx::{PgPool, postgres::PgRow};

use crate::{
    database,
    sql::{READY, Sql, sql},
};

/// The state of one service's outbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutboxStatus {
    /// The service that the rows belong to.
    pub service: String,
    /// Rows that wait for the relay, including scheduled ones that are due.
    pub pending: u64,
    /// Rows that are not due yet.
    pub scheduled: u64,
    /// Rows that cannot be sent as they are.
    pub parked: u64,
    /// How long the oldest pending row has waited; 0 with none.
    pub lag_seconds: f64,
    /// The replica whose relay holds the lease. If its transports have several, commas separate them.
    pub relay: Option<String>,
    /// The transports that pending rows name and no running relay has.
    pub unrelayed_transports: Vec<String>,
    /// The oldest parked rows, at most [`MAX_LISTED`](Self::MAX_LISTED).
    pub parked_rows: Vec<ParkedRow>,
}

impl OutboxStatus {
    /// The most parked rows that are listed for a service.
    pub const MAX_LISTED: usize = 100;
}

/// A row that cannot be sent as it is. Its texts are whatever was inserted, cut to 500 characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ParkedRow {
    /// The message's id.
    pub id: String,
    /// Its subject.
    pub subject: String,
    /// Why it cannot be sent, beginning with an error code.
    pub reason: String,
}

pub(crate) async fn read(pool: &PgPool, service: Option<&str>) -> Result<Vec<OutboxStatus>> {
    let mut statuses = decode_counts(database::rows(pool, count_query(service)).await?)?;
    for status in statuses.iter_mut().filter(|status| status.parked > 0) {
        let select = sql!(
            "SELECT left(id, 500), left(subject, 500), left(parked_reason, 500) \
             FROM postroad_outbox WHERE parked_reason IS NOT NULL AND service = {service} \
             ORDER BY seq LIMIT {limit}",
            service = status.service,
            limit = OutboxStatus::MAX_LISTED
        );
        let rows = database::decode(database::rows(pool, select).await?)?.into_iter();
        status.parked_rows =
            rows.map(|(id, subject, reason)| ParkedRow { id, subject, reason }).collect();
    }
    for status in statuses.iter_mut().filter(|status| status.pending > 0) {
        let select = sql!(
            "SELECT left(transport, 500) FROM (
                 SELECT transport FROM postroad_outbox WHERE service = {service}
                 AND parked_reason IS NULL AND (due_at IS NULL OR due_at <= now())
                 EXCEPT SELECT transport FROM postroad_outbox_lease
                 WHERE service = {service} AND expires_at > now()
             ) AS unrelayed ORDER BY 1 LIMIT {limit}",
            service = status.service,
            limit = OutboxStatus::MAX_LISTED
        );
        let rows = database::decode(database::rows(pool, select).await?)?.into_iter();
        status.unrelayed_transports = rows.map(|(transport,)| transport).collect();
    }
    if statuses.is_empty()
        && let Some(service) = service
    {
        statuses.push(OutboxStatus { service: service.into(), ..OutboxStatus::default() });
    }
    Ok(statuses)
}

/// The query for all of a status but its lists.
pub(crate) fn count_query(service: Option<&str>) -> Sql {
    let scope = Sql::filter("service", service);
    sql!(
        "SELECT service, sum(pending)::bigint, sum(scheduled)::bigint, sum(parked)::bigint,
             least(greatest(date_part('epoch', now()) - date_part('epoch', min(oldest)), 0), 1e12),
             string_agg(DISTINCT holder, ',')
         FROM (
             SELECT service, count(*), 0, 0, min(created_at), NULL
             FROM postroad_outbox WHERE {READY} AND {scope} GROUP BY service
             UNION ALL
             SELECT service, count(*) FILTER (WHERE due_at <= now()),
                 count(*) FILTER (WHERE due_at > now()), 0, min(due_at), NULL
             FROM postroad_outbox WHERE due_at IS NOT NULL AND {scope} GROUP BY service
             UNION ALL
             SELECT service, 0, 0, count(*), NULL, NULL
             FROM postroad_outbox WHERE parked_reason IS NOT NULL AND {scope} GROUP BY service
             UNION ALL
             SELECT service, 0, 0, 0, NULL, holder
             FROM postroad_outbox_lease WHERE expires_at > now() AND {scope}
         ) AS parts (service, pending, scheduled, parked, oldest, holder)
         GROUP BY service ORDER BY service",
        READY,
        scope
    )
}

/// Reads the answer to [`count_query`].
pub(crate) fn decode_counts(rows: Vec<PgRow>) -> Result<Vec<OutboxStatus>> {
    let rows: Vec<(_, i64, i64, i64, _, _)> = database::decode(rows)?;
    let statuses =
        rows.into_iter().map(|(service, pending, scheduled, parked, lag_seconds, relay)| {
            let [pending, scheduled, parked] = [pending, scheduled, parked].map(i64::unsigned_abs);
            let empty = OutboxStatus::default();
            OutboxStatus { service, pending, scheduled, parked, lag_seconds, relay, ..empty }
        });
    Ok(statuses.collect())
}
