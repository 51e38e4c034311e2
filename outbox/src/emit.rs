//! Emitting within a transaction.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use postroad_core::{Emit, Error, ErrorKind, MessageId, Result, SmolStr, Staged};
use sqlx::{PgConnection, PgExecutor};
use tokio::sync::watch;

use crate::{
    database, headers,
    sql::{LONGEST, sql},
};

/// Lets an emit join a transaction.
pub trait EmitWithin {
    /// Writes the event to the outbox, and not to the broker: it is sent if the transaction commits.
    ///
    /// Pass `&mut` a sqlx `Transaction` or an [`Inbox`](crate::Inbox). An event that is misnamed or
    /// too large is refused before the insert, so the transaction stays usable.
    fn within(self, transaction: &mut PgConnection) -> OutboxEmit<'_>;
}

impl EmitWithin for Emit {
    fn within(self, transaction: &mut PgConnection) -> OutboxEmit<'_> {
        OutboxEmit { emit: self, transaction, due: Due::AtCommit }
    }
}

/// An event that is written to the outbox when awaited, and then gives its id.
#[must_use = "an event is written only when it is awaited"]
pub struct OutboxEmit<'t> {
    emit: Emit,
    transaction: &'t mut PgConnection,
    due: Due,
}

#[derive(Clone, Copy, Debug)]
enum Due {
    AtCommit,
    After(Duration),
    At(SystemTime),
}

impl OutboxEmit<'_> {
    /// Sends the event no sooner than `delay` from now. Until then, [`cancel`] withdraws it.
    pub fn after(self, delay: Duration) -> Self {
        Self { due: Due::After(delay), ..self }
    }

    /// Sends the event no sooner than `time`, by the database's clock.
    pub fn at(self, time: impl Into<SystemTime>) -> Self {
        Self { due: Due::At(time.into()), ..self }
    }

    async fn insert(self) -> Result<MessageId> {
        const INSERT: &str = "INSERT INTO postroad_outbox (service, subject, id, key, key_bytes, \
                payload, payload_bytes, headers, target, transport, created_at, due_at) \
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, to_timestamp($11 / 1000), \
                coalesce(clock_timestamp() + make_interval(secs => $12), to_timestamp($13)))";
        let (delay, time) = match self.due {
            Due::AtCommit => (None, None),
            Due::After(delay) => (Some(seconds(delay)?), None),
            Due::At(time) => {
                let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                (None, Some(seconds(since_epoch)?))
            }
        };
        let Staged { transport, envelope } = Staged::new(self.emit).await?;
        let id = envelope.id.to_string();
        check_id(&id)?;
        let (key, key_bytes) = text_or_bytes(&envelope.key);
        let (payload, payload_bytes) = text_or_bytes(&envelope.payload);
        sqlx::query(INSERT)
            // A named statement would not survive a transaction pooler.
            .persistent(false)
            .bind(envelope.source.as_str())
            .bind(envelope.subject.as_str())
            .bind(id)
            .bind(key)
            .bind(key_bytes)
            .bind(payload)
            .bind(payload_bytes)
            .bind(headers::encode(&envelope.headers)?)
            .bind(envelope.target.as_deref())
            .bind(transport.as_str())
            .bind(envelope.timestamp as f64)
            .bind(delay)
            .bind(time)
            .execute(self.transaction)
            .await
            .map_err(database::failed)?;
        staged_count(&envelope.source).send_modify(|count| *count += 1);
        Ok(envelope.id)
    }
}

impl<'t> IntoFuture for OutboxEmit<'t> {
    type Output = Result<MessageId>;
    type IntoFuture = BoxFuture<'t, Result<MessageId>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.insert())
    }
}

impl fmt::Debug for OutboxEmit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutboxEmit").field("emit", &self.emit).field("due", &self.due).finish()
    }
}

/// Withdraws a scheduled event, on a pool or within a transaction.
///
/// `true` means that it will not be sent. `false` means that no scheduled event has this id:
/// the relay has taken it, or it never existed.
pub async fn cancel(on: impl PgExecutor<'_>, id: &MessageId) -> Result<bool> {
    let id = id.to_string();
    let delete = sql!("DELETE FROM postroad_outbox WHERE due_at IS NOT NULL AND id = {id}", id);
    Ok(database::execute(on, delete).await? > 0)
}

/// The count of events that this process has written for `service`. Its relay reports the count,
/// and wakes when it rises.
pub(crate) fn staged_count(service: &SmolStr) -> watch::Sender<u64> {
    static COUNTS: Mutex<BTreeMap<SmolStr, watch::Sender<u64>>> = Mutex::new(BTreeMap::new());
    COUNTS.lock().entry(service.clone()).or_default().clone()
}

pub(crate) fn check_id(id: &str) -> Result<()> {
    let longest = MessageId::MAX_LEN;
    if (1..=longest).contains(&id.len()) && !id.contains(char::is_control) {
        return Ok(());
    }
    let rule = format_args!("a message id has 1 to {longest} bytes and no control character");
    Err(Error::new(ErrorKind::InvalidPayload, rule))
}

fn seconds(duration: Duration) -> Result<f64> {
    if duration > LONGEST {
        let rule = "an event cannot be scheduled for a thousand years ahead";
        return Err(Error::new(ErrorKind::InvalidConfig, rule));
    }
    Ok(duration.as_secs_f64())
}

/// The values of a text column and of the `bytea` column that stands in for it. Text is UTF-8 without NUL.
fn text_or_bytes(value: &Option<Bytes>) -> (Option<&str>, Option<&[u8]>) {
    let bytes = value.as_deref();
    match bytes.map(str::from_utf8) {
        Some(Ok(text)) if !text.contains('\0') => (Some(text), None),
        _ => (None, bytes),
    }
}
