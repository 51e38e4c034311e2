//! Applying each message once.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use postroad_core::{
    FromMessage, HandlerError, Inbound, MessageId, Result, SmolStr, engine::RouteKind,
};
use postroad_interceptors::{FromFn, Next, from_fn};
use sqlx::{PgConnection, PgPool, PgTransaction};
use tokio::{
    sync::{Mutex, OnceCell, OwnedMutexGuard},
    time::Instant,
};

use crate::{
    database::{self, failed},
    outbox::identity,
    schema,
    sql::{BY_INDEX, Sql, ToSql, sql},
};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
const CLEANUP_BATCH: u64 = 5000;

/// The transaction of a handler wrapped in [`Outbox::once`](crate::Outbox::once).
///
/// The message's id is already recorded in it. It commits when the handler succeeds, and rolls
/// back otherwise. Use it as a sqlx transaction: `query.execute(&mut *inbox)`.
pub struct Inbox(OwnedMutexGuard<PgTransaction<'static>>);

/// The transaction on its way from the layer to the handler, and back.
type SharedTransaction = Arc<Mutex<PgTransaction<'static>>>;

impl<S: Sync> FromMessage<S> for Inbox {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        let unwrapped = "a handler that takes an `Inbox` must be wrapped: `outbox.once(name, …)`";
        let shared = Arc::clone(message.extension::<SharedTransaction>().ok_or(unwrapped)?);
        Ok(Self(shared.try_lock_owned().map_err(|_| "a handler can take only one `Inbox`")?))
    }
}

impl Deref for Inbox {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for Inbox {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Inbox")
    }
}

/// The layer that runs one handler in a transaction, unless it has handled the message before.
pub(crate) fn layer(pool: PgPool, name: &str, retention: Duration) -> FromFn<Inbound> {
    let (name, migrated, next_cleanup) = (name.into(), OnceCell::new(), Arc::default());
    let deduplicator = Arc::new(Deduplicator { pool, name, retention, migrated, next_cleanup });
    from_fn(move |message, next| Arc::clone(&deduplicator).handle(message, next))
}

/// Records the messages that one handler has handled, and skips those that come again.
struct Deduplicator {
    pool: PgPool,
    name: SmolStr,
    retention: Duration,
    migrated: OnceCell<()>,
    /// This is locked while expired records are being deleted.
    next_cleanup: Arc<Mutex<Option<Instant>>>,
}

impl Deduplicator {
    async fn handle(
        self: Arc<Self>,
        mut message: Inbound,
        next: Next<Inbound>,
    ) -> Result<Bytes, HandlerError> {
        self.migrated.get_or_try_init(|| schema::migrate(&self.pool)).await?;
        self.clean_up_if_due();
        let mut transaction = self.pool.begin().await.map_err(failed)?;
        if database::execute(&mut *transaction, self.insert_query(&message)?).await? == 0 {
            tracing::debug!(id = ?message.envelope().id, handler = %self.name, "skipped a duplicate");
            return match message.route().kind {
                RouteKind::Event => Ok(Bytes::new()),
                RouteKind::Request => Err(HandlerError::new(
                    "DUPLICATE",
                    "this call has taken effect, but its reply was lost",
                )),
            };
        }
        let shared: SharedTransaction = Arc::new(Mutex::new(transaction));
        message.insert_extension(Arc::clone(&shared));
        let reply = next.run(message).await?;
        commit(shared).await?;
        Ok(reply)
    }

    /// The query that records `message` as handled.
    ///
    /// The insert waits for another replica that has the same message, until that one commits or
    /// rolls back. The timeout ends the transaction of a replica that froze.
    fn insert_query(&self, message: &Inbound) -> Result<Sql> {
        let identity = identity(message.client())?;
        let timeout = message.route().settings.timeout.unwrap_or(identity.settings.handler_timeout);
        Ok(sql!(
            "SET LOCAL idle_in_transaction_session_timeout = {millis}; \
             INSERT INTO postroad_inbox (service, handler, id, expires_at) \
             VALUES ({service}, {handler}, {id}, now() + {retention}) ON CONFLICT DO NOTHING",
            millis = timeout.as_millis().clamp(1, i32::MAX as u128),
            service = identity.service,
            handler = self.name,
            id = stored_id(&message.envelope().id),
            retention = self.retention,
        ))
    }

    /// Deletes expired records in the background. The table grows only while handlers run.
    fn clean_up_if_due(&self) {
        let Ok(mut next_cleanup) = Arc::clone(&self.next_cleanup).try_lock_owned() else { return };
        if next_cleanup.is_some_and(|due| Instant::now() < due) {
            return;
        }
        let (pool, interval) = (self.pool.clone(), CLEANUP_INTERVAL.min(self.retention));
        tokio::spawn(async move {
            if let Err(error) = delete_expired(&pool).await {
                tracing::warn!("could not delete the inbox's expired records: {error}");
            }
            *next_cleanup = Some(Instant::now() + interval);
        });
    }
}

async fn commit(shared: SharedTransaction) -> Result<()> {
    let mut transaction = shared.lock().await;
    // PostgreSQL answers the COMMIT of a failed transaction with a silent rollback, so a handler
    // that ignored an error would lose its event. The SELECT fails in that case. The BEGIN is for
    // sqlx, which rolls back a transaction that it has not seen end.
    database::execute(&mut **transaction, Sql::fixed("SELECT; COMMIT; BEGIN")).await.map(drop)
}

async fn delete_expired(pool: &PgPool) -> Result<()> {
    let delete = sql!(
        "{BY_INDEX} DELETE FROM postroad_inbox WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM postroad_inbox WHERE expires_at < now()
             LIMIT {CLEANUP_BATCH} FOR UPDATE SKIP LOCKED))",
        BY_INDEX,
        CLEANUP_BATCH
    );
    while database::in_time(database::execute(pool, delete.clone())).await? == CLEANUP_BATCH {}
    Ok(())
}

/// The id as SQL. Other producers' ids may not fit an index or a text column, and are hashed.
fn stored_id(id: &MessageId) -> Sql {
    let text = id.to_string();
    if text.len() <= 200 && !text.contains('\0') {
        return text.to_sql();
    }
    sql!("'sha256:' || encode(sha256(decode({hex}, 'hex')), 'hex')", hex = hex::encode(text))
}
