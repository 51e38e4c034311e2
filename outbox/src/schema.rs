//! The versioned schema.

use postroad_core::{Error, ErrorKind, Result};
use sqlx::{PgConnection, PgPool};

use crate::{
    database::{self, failed},
    sql::Sql,
};

/// The SQL of each version of the schema, oldest first, for those who run their own migrations.
pub const MIGRATIONS: &[&str] = &[include_str!("../schema/1.sql")];

/// Queues migrations behind each other. One that freezes loses the lock after ten seconds.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL idle_in_transaction_session_timeout = '10s'; \
    SELECT pg_advisory_xact_lock(x'706f7374726f6164'::bigint)";

/// Applies the missing versions. With none missing it needs no right to create anything.
pub(crate) async fn migrate(pool: &PgPool) -> Result<()> {
    let mut transaction =
        database::in_time(async { pool.begin_with(BEGIN).await.map_err(failed) }).await?;
    let found = database::in_time(version(&mut transaction)).await?;
    let Some(missing) = MIGRATIONS.get(found..) else {
        let known = MIGRATIONS.len();
        return Err(unsuitable(format!(
            "the outbox's schema is at version {found}, and this program knows only {known}: \
             upgrade Postroad"
        )));
    };
    for (migration, version) in missing.iter().zip(found + 1..) {
        database::in_time(database::execute(&mut *transaction, Sql::fixed(migration))).await?;
        tracing::info!(version, "applied the outbox's schema");
    }
    database::in_time(async { transaction.commit().await.map_err(failed) }).await
}

/// The database's version of the schema; 0 if it has none.
async fn version(connection: &mut PgConnection) -> Result<usize> {
    // `to_regclass` could answer from a cache filled before the lock was granted.
    let query = "SELECT current_setting('server_encoding'), EXISTS (SELECT FROM pg_class \
               WHERE relname = 'postroad_schema' AND pg_table_is_visible(oid))";
    let facts: Vec<(String, bool)> =
        database::decode(database::rows(&mut *connection, Sql::fixed(query)).await?)?;
    match facts.first() {
        Some((encoding, _)) if encoding != "UTF8" => Err(unsuitable(format!(
            "the outbox needs a database in UTF8, and this is in {encoding}"
        ))),
        Some((_, true)) => {
            let query = "SELECT version FROM postroad_schema";
            let versions: Vec<(i32,)> =
                database::decode(database::rows(connection, Sql::fixed(query)).await?)?;
            Ok(versions.iter().map(|(version,)| version.unsigned_abs() as usize).max().unwrap_or(0))
        }
        _ => Ok(0),
    }
}

fn unsuitable(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}
