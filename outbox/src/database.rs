//! How this crate talks to PostgreSQL.
//!
//! Outside a caller's transaction every query is one message of the simple protocol. sqlx prepares
//! and runs a statement in two steps, which a transaction pooler may give to different servers, and
//! a transaction of several steps would keep its locks while the process is frozen.

use std::{fmt, time::Duration};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result};
use sqlx::{AssertSqlSafe, FromRow, PgConnection, PgExecutor, PgPool, postgres::PgRow};
use tokio::{sync::Semaphore, time::timeout};

use crate::sql::Sql;

/// How long background work waits for a connection and an answer.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(15);

/// Runs `sql` and gives its rows.
pub(crate) async fn rows(on: impl PgExecutor<'_>, sql: Sql) -> Result<Vec<PgRow>> {
    on.fetch_all(AssertSqlSafe(sql.to_string())).await.map_err(failed)
}

/// Runs `sql` and gives the number of rows that it changed.
pub(crate) async fn execute(on: impl PgExecutor<'_>, sql: Sql) -> Result<u64> {
    Ok(on.execute(AssertSqlSafe(sql.to_string())).await.map_err(failed)?.rows_affected())
}

/// Reads each row as a tuple.
pub(crate) fn decode<T: for<'r> FromRow<'r, PgRow>>(rows: Vec<PgRow>) -> Result<Vec<T>> {
    rows.iter().map(|row| T::from_row(row).map_err(failed)).collect()
}

/// The database's error, with its code in the extension `sqlstate`.
pub(crate) fn failed(cause: sqlx::Error) -> Error {
    const UNDEFINED_TABLE: &str = "42P01";
    let Some(refusal) = cause.as_database_error() else {
        return unavailable(&cause).with_source(cause);
    };
    let code = refusal.code().unwrap_or_default();
    let fix = if code == UNDEFINED_TABLE { "; run `postroad outbox migrate`" } else { "" };
    unavailable(format_args!("{}{fix}", refusal.message()))
        .with_extensions([("sqlstate".into(), code.into())])
        .with_source(cause)
}

fn unavailable(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("PostgreSQL: {cause}"))
}

/// Fails `work` if the database takes longer than [`TIME_LIMIT`].
pub(crate) async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| unavailable(format_args!("no connection or no answer within {TIME_LIMIT:?}"));
    timeout(TIME_LIMIT, work).await.map_err(late)?
}

/// Connections for background work. They are made by the app's pool, so that its hooks apply, but
/// taken out of it, so that handlers and the relay never wait for each other.
pub(crate) struct Connections {
    pool: PgPool,
    idle: Mutex<Vec<PgConnection>>,
    permits: Semaphore,
}

impl Connections {
    pub fn new(pool: PgPool, max: usize) -> Self {
        Self { pool, idle: Mutex::default(), permits: Semaphore::new(max) }
    }

    /// Runs `sql` within the time limit. A connection is used again only after a whole answer.
    pub async fn rows(&self, sql: Sql) -> Result<Vec<PgRow>> {
        let answer = in_time(async {
            let _permit = self.permits.acquire().await;
            let idle = self.idle.lock().pop();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.pool.acquire().await.map_err(failed)?.detach(),
            };
            let rows = rows(&mut connection, sql).await?;
            self.idle.lock().push(connection);
            Ok(rows)
        });
        // What broke one connection has most likely broken the others.
        answer.await.inspect_err(|_| self.idle.lock().clear())
    }

    /// Closes each connection properly, so that the server logs no broken one.
    pub async fn close(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        futures::future::join_all(idle.into_iter().map(sqlx::Connection::close)).await;
    }
}
