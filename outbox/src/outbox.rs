//! The handle on a database's outbox and inbox.

use std::{fmt, time::Duration};

use postroad_core::{Client, Error, ErrorKind, MessageId, Outlet, Result, transport::Identity};
use postroad_interceptors::{Endpoint, Handler};
use sqlx::{ConnectOptions, Connection, PgPool, postgres::PgConnectOptions};

use crate::{
    OutboxStatus, Relay, database, inbox, schema,
    sql::{Sql, sql},
    status,
};

/// The outbox and inbox of one database. It is cheap to clone.
#[derive(Clone)]
pub struct Outbox {
    pool: PgPool,
    inbox_retention: Duration,
}

impl Outbox {
    /// The outbox in the database of `pool`.
    pub fn new(pool: PgPool) -> Self {
        Self { pool, inbox_retention: Duration::from_secs(7 * 24 * 3600) }
    }

    /// Connects to a URL such as `postgres://user:password@localhost/shop`.
    pub async fn connect(url: &str) -> Result<Self> {
        let options = parse(url.trim())?;
        // A pool would try again for half a minute, and then hide the cause.
        let first_connection = async { options.connect().await?.close().await };
        database::in_time(async { first_connection.await.map_err(database::failed) }).await?;
        Ok(Self::new(PgPool::connect_lazy_with(options)))
    }

    /// The pool, to begin transactions on.
    pub fn pool(&self) -> &PgPool {
        &self.pool
    }

    /// Brings the schema up to date. It is safe to call from many replicas at once.
    ///
    /// The relay and the inbox do this by themselves.
    pub async fn migrate(&self) -> Result<()> {
        schema::migrate(&self.pool).await
    }

    /// The relay, which sends the app's committed rows. Pass it to `AppBuilder::component`.
    pub fn relay(&self) -> Relay {
        Relay::new(self.pool.clone())
    }

    /// Makes `handler` take effect once for each message id: see [`Inbox`](crate::Inbox).
    ///
    /// `name` is stored with each id and names the handler. Keep it the same from one release to
    /// the next. An app that uses it for two routes does not start.
    pub fn once<T, S, H: Handler<T, S>>(
        &self,
        name: impl AsRef<str>,
        handler: H,
    ) -> Endpoint<S, H::Signature> {
        let layer = inbox::layer(self.pool.clone(), name.as_ref(), self.inbox_retention);
        handler.layer(layer).recorded_as(name)
    }

    /// How long handlers made by [`once`](Self::once) from now on remember an id. Default: 7 days.
    #[must_use]
    pub fn inbox_retention(self, inbox_retention: Duration) -> Self {
        Self { inbox_retention, ..self }
    }

    /// The state of `service`, or of every service that has rows or a relay, by name.
    pub async fn status(&self, service: Option<&str>) -> Result<Vec<OutboxStatus>> {
        status::read(&self.pool, service).await
    }

    /// Gives the parked rows of `service`, or of all, back to the relay. Returns their number.
    pub async fn retry(&self, service: Option<&str>) -> Result<u64> {
        self.unpark(Sql::filter("service", service)).await
    }

    /// Gives one parked row back to the relay. Returns whether one had this id.
    pub async fn retry_one(&self, id: &MessageId) -> Result<bool> {
        Ok(self.unpark(Sql::filter("id", Some(&id.to_string()))).await? > 0)
    }

    async fn unpark(&self, condition: Sql) -> Result<u64> {
        // The relay finds rows by the transaction that wrote them.
        let update = sql!(
            "UPDATE postroad_outbox SET parked_reason = NULL, txid = DEFAULT \
             WHERE parked_reason IS NOT NULL AND {condition}",
            condition
        );
        database::execute(&self.pool, update).await
    }
}

/// The service and settings of the app that `client` belongs to, which all its transports share.
pub(crate) fn identity(client: &Client) -> Result<&Identity> {
    match Outlet::all_of(client).first() {
        Some(outlet) => Ok(outlet.identity()),
        None => Outlet::of(client).map(Outlet::identity),
    }
}

fn parse(url: &str) -> Result<PgConnectOptions> {
    let invalid = |fault: &dyn fmt::Display| {
        Error::new(ErrorKind::InvalidConfig, format_args!("the database's URL {fault}"))
    };
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(invalid(&"must begin with postgres://"));
    }
    // sqlx would log the value of a parameter that it does not know.
    if url.contains("sslpassword=") {
        return Err(invalid(&"has `sslpassword`, but encrypted keys are not supported"));
    }
    url.parse().map_err(|cause| invalid(&format_args!("is not valid: {cause}")))
}

// A pool's options hold the password.
impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").finish_non_exhaustive()
    }
}
