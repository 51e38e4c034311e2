//! Making connections, and using one within a time limit.

use std::{path::PathBuf, time::Duration};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, FromRedisValue,
    IntoConnectionInfo, Pipeline, RedisConnectionInfo, RedisResult, TlsCertificates, Value,
    aio::{MultiplexedConnection, PubSub},
    io::tcp::TcpSettings,
};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Fault, PATIENCE, command, parse, pipeline};
use crate::config::{Address, Config, Login, Tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// One socket. Clones share it, and all give up as soon as one finds it dead.
#[derive(Clone)]
pub(crate) struct Connection {
    socket: MultiplexedConnection,
    broken: CancellationToken,
}

impl Connection {
    pub fn is_broken(&self) -> bool {
        self.broken.is_cancelled()
    }

    pub fn hang_up(&self) {
        self.broken.cancel();
    }

    pub(super) async fn run(
        &mut self,
        pipeline: &Pipeline,
        limit: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let replies = timeout(limit, self.socket.send_packed_commands(pipeline, 0, pipeline.len()));
        let cause = tokio::select! {
            biased;
            replies = replies => match replies {
                Ok(Ok(replies)) => return Ok(replies),
                Ok(Err(cause)) => format!("the connection to Redis failed: {cause}"),
                Err(_) => format!("Redis did not answer within {limit:.1?}"),
            },
            () = self.broken.cancelled() => "the connection to Redis was given up".into(),
        };
        self.hang_up();
        Err(Fault::Ambiguous(cause))
    }

    pub(super) async fn query<T: FromRedisValue>(&mut self, command: Cmd) -> Result<T, Fault> {
        parse(self.run(&pipeline([command]), PATIENCE).await?.pop().unwrap_or_default())
    }
}

pub(super) struct Dialer {
    login: Login,
    database: u16,
    certificates: Option<TlsCertificates>,
    /// The parent of every open connection's token; `None` once the transport has closed.
    open: Mutex<Option<CancellationToken>>,
}

impl Dialer {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            login: config.login.clone(),
            database: config.database,
            certificates: config.tls.as_ref().map(read_certificates).transpose()?,
            open: Mutex::new(Some(CancellationToken::new())),
        })
    }

    pub fn hang_up_all(&self) {
        if let Some(open) = &mut *self.open.lock() {
            std::mem::take(open).cancel();
        }
    }

    pub fn close(&self) {
        self.open.lock().take().inspect(CancellationToken::cancel);
    }

    pub async fn primary(&self, address: &Address) -> Result<Connection, Fault> {
        self.dial(address, &self.login, self.database).await
    }

    /// Connects and has a first answer, so that nothing is written to a server that is frozen.
    pub async fn dial(
        &self,
        address: &Address,
        login: &Login,
        database: u16,
    ) -> Result<Connection, Fault> {
        let broken = self.token()?;
        let connect = async {
            // Time limits are ours, since they differ by command.
            let no_limits = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let client = self.client(address, login, database)?;
            let mut socket =
                client.get_multiplexed_async_connection_with_config(&no_limits).await?;
            command!("PING").exec_async(&mut socket).await?;
            RedisResult::Ok(socket)
        };
        Ok(Connection { socket: connected(address, connect).await?, broken })
    }

    /// A connection whose subscription is confirmed, and the token that says to give it up.
    pub async fn subscribe(
        &self,
        address: &Address,
        channel: &str,
    ) -> Result<(PubSub, CancellationToken), Fault> {
        let broken = self.token()?;
        let connect = async {
            let client = self.client(address, &self.login, self.database)?;
            let mut subscription = client.get_async_pubsub().await?;
            subscription.subscribe(channel).await.map(|()| subscription)
        };
        Ok((connected(address, connect).await?, broken))
    }

    fn token(&self) -> Result<CancellationToken, Fault> {
        let token = self.open.lock().as_ref().map(CancellationToken::child_token);
        token.ok_or_else(|| Fault::NotSent("the transport has closed".into()))
    }

    fn client(&self, address: &Address, login: &Login, database: u16) -> RedisResult<Client> {
        let Address { host, port } = address.clone();
        let mut settings =
            RedisConnectionInfo::default().set_db(database.into()).set_skip_set_lib_name();
        if let Some(user) = &login.user {
            // Without a password the crate would not log in, and so act as the default user.
            settings = settings.set_username(user).set_password("");
        }
        if let Some(password) = &login.password {
            settings = settings.set_password(password);
        }
        let address = match self.certificates {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let info = address.into_connection_info()?.set_redis_settings(settings);
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        match &self.certificates {
            Some(certificates) => Client::build_with_tls(info, certificates.clone()),
            None => Client::open(info),
        }
    }
}

async fn connected<T>(
    address: &Address,
    connect: impl Future<Output = RedisResult<T>>,
) -> Result<T, Fault> {
    let cause = match timeout(CONNECT_TIMEOUT, connect).await {
        Ok(Ok(socket)) => return Ok(socket),
        Ok(Err(cause)) if cause.code() == Some("NOAUTH") => {
            "it needs a password, as in redis://:PASSWORD@host".into()
        }
        Ok(Err(cause)) if cause.kind() == redis::ErrorKind::AuthenticationFailed => {
            "authentication failed: the user name or password is wrong".into()
        }
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => format!("no answer within {CONNECT_TIMEOUT:?}"),
    };
    Err(Fault::NotSent(format!("cannot connect to Redis at {address}: {cause}")))
}

fn read_certificates(tls: &Tls) -> Result<TlsCertificates> {
    // The `redis` crate panics if a program has two providers and chose neither. A choice stands.
    #[allow(deprecated, reason = "the other provider, aws-lc, is a far heavier build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let read = |option: &str, path: &Option<PathBuf>| {
        path.as_ref().map(std::fs::read).transpose().map_err(|cause| {
            let why = format_args!("cannot read the file in the Redis option `{option}`: {cause}");
            Error::new(ErrorKind::InvalidConfig, why)
        })
    };
    let client = read("cert", &tls.cert)?.zip(read("key", &tls.key)?);
    Ok(TlsCertificates {
        root_cert: read("ca", &tls.ca)?,
        client_tls: client
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key }),
    })
}
