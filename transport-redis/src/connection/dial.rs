//! Making connections, and using one within a time limit.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::Result;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, RedisConnectionInfo, RedisResult, Value,
    aio::{MultiplexedConnection, PubSub},
};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    commands::{arguments_of, command, pipeline},
    fault::{Cause, Fault, parse},
    socket::{self, Traffic},
};
use crate::config::{Address, Config, Login};

/// How long a server may be silent before its connection counts as dead.
pub(crate) const SILENCE_LIMIT: Duration = Duration::from_secs(3);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// One socket. Clones share it, and all give up as soon as one finds it dead.
#[derive(Clone)]
pub(crate) struct Connection {
    socket: MultiplexedConnection,
    state: Arc<State>,
}

struct State {
    address: Address,
    traffic: Arc<Traffic>,
    broken: CancellationToken,
    /// The task that moves the bytes. If it ends, commands fail and the connection is dialled again.
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub fn is_broken(&self) -> bool {
        self.state.broken.is_cancelled()
    }

    pub fn close(&self) {
        self.state.broken.cancel();
    }

    pub(super) fn address(&self) -> &Address {
        &self.state.address
    }

    /// Fails once Redis has been silent for `limit`, however long the replies take to arrive.
    pub(super) async fn run(
        &mut self,
        pipeline: &Pipeline,
        limit: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let State { traffic, broken, .. } = &*self.state;
        let _unanswered = traffic.send(bytes_in(pipeline));
        let cause = tokio::select! {
            biased;
            replies = self.socket.send_packed_commands(pipeline, 0, pipeline.len()) => match replies {
                Ok(replies) => return Ok(replies),
                Err(cause) => Cause::new(format!("the connection to Redis failed: {cause}"), cause),
            },
            () = traffic.silence(limit) => format!("Redis did not answer within {limit:.1?}").into(),
            () = broken.cancelled() => "the connection to Redis was given up".into(),
        };
        broken.cancel();
        Err(Fault::Ambiguous(cause))
    }

    pub(super) async fn query<T: FromRedisValue>(&mut self, command: Cmd) -> Result<T, Fault> {
        parse(self.run(&pipeline([command]), SILENCE_LIMIT).await?.pop().unwrap_or_default())
    }
}

/// The bytes in a pipeline's arguments.
fn bytes_in(pipeline: &Pipeline) -> usize {
    pipeline.cmd_iter().flat_map(arguments_of).map(<[u8]>::len).sum()
}

/// A connection whose subscription is confirmed.
pub(crate) struct Subscription {
    pub socket: PubSub,
    pub traffic: Arc<Traffic>,
    /// It is cancelled when the connection must be given up.
    pub broken: CancellationToken,
}

pub(super) struct Dialer {
    login: Login,
    database: u16,
    tls: Option<TlsConnector>,
    publish_timeout: Duration,
    /// The parent of every open connection's token. It is `None` once the transport has closed.
    open: Mutex<Option<CancellationToken>>,
}

impl Dialer {
    pub fn new(config: &Config, publish_timeout: Duration) -> Result<Self> {
        Ok(Self {
            login: config.login.clone(),
            database: config.database,
            tls: config.tls.as_ref().map(socket::tls_connector).transpose()?,
            publish_timeout,
            open: Mutex::new(Some(CancellationToken::new())),
        })
    }

    pub fn close_connections(&self) {
        if let Some(open) = &mut *self.open.lock() {
            std::mem::take(open).cancel();
        }
    }

    pub fn close(&self) {
        if let Some(open) = self.open.lock().take() {
            open.cancel();
        }
    }

    pub async fn primary(&self, address: &Address) -> Result<Connection, Fault> {
        self.dial(address, &self.login, self.database).await
    }

    /// Connects and waits for a first answer, so that nothing is written to a server that is frozen.
    pub async fn dial(
        &self,
        address: &Address,
        login: &Login,
        database: u16,
    ) -> Result<Connection, Fault> {
        let (broken, traffic) = (self.token()?, Traffic::new(self.publish_timeout));
        let connect = async {
            let stream = socket::open(address, self.tls.as_ref(), Arc::clone(&traffic)).await?;
            // Time limits are ours, since they differ by command.
            let no_limit = AsyncConnectionConfig::new().set_response_timeout(None);
            let settings = settings(login, database);
            let (mut socket, driver) =
                MultiplexedConnection::new_with_config(&settings, stream, no_limit).await?;
            let until_broken = broken.clone().run_until_cancelled_owned(driver);
            let _driver = AbortOnDropHandle::new(tokio::spawn(async { _ = until_broken.await }));
            command!("PING").exec_async(&mut socket).await?;
            let state = Arc::new(State { address: address.clone(), traffic, broken, _driver });
            Ok(Connection { socket, state })
        };
        connected(address, connect).await
    }

    pub async fn subscribe(&self, address: &Address, channel: &str) -> Result<Subscription, Fault> {
        let (broken, traffic) = (self.token()?, Traffic::new(self.publish_timeout));
        let connect = async {
            let stream = socket::open(address, self.tls.as_ref(), Arc::clone(&traffic)).await?;
            let mut socket = PubSub::new(&settings(&self.login, self.database), stream).await?;
            socket.subscribe(channel).await?;
            Ok(Subscription { socket, traffic, broken })
        };
        connected(address, connect).await
    }

    fn token(&self) -> Result<CancellationToken, Fault> {
        let token = self.open.lock().as_ref().map(CancellationToken::child_token);
        token.ok_or_else(|| Fault::NotSent("the transport has closed".into()))
    }
}

fn settings(login: &Login, database: u16) -> RedisConnectionInfo {
    let mut settings =
        RedisConnectionInfo::default().set_db(database.into()).set_skip_set_lib_name();
    if let Some(user) = &login.user {
        // Without a password the crate would not log in, and so act as the default user.
        settings = settings.set_username(user).set_password("");
    }
    if let Some(password) = &login.password {
        settings = settings.set_password(password);
    }
    settings
}

async fn connected<T>(
    address: &Address,
    connect: impl Future<Output = RedisResult<T>>,
) -> Result<T, Fault> {
    let failed = |why: &str| format!("cannot connect to Redis at {address}: {why}");
    let cause = match timeout(CONNECT_TIMEOUT, connect).await {
        Ok(Ok(socket)) => return Ok(socket),
        Ok(Err(cause)) => cause,
        Err(_) => {
            let why = failed(&format!("no answer within {CONNECT_TIMEOUT:?}"));
            return Err(Fault::NotSent(why.into()));
        }
    };
    let why = if cause.code() == Some("NOAUTH") {
        failed("it needs a password, as in redis://:PASSWORD@host")
    } else if cause.kind() == redis::ErrorKind::AuthenticationFailed {
        failed("authentication failed: the user name or password is wrong")
    } else {
        failed(&cause.to_string())
    };
    Err(Fault::NotSent(Cause::new(why, cause)))
}
