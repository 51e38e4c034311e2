//! The URL, and connecting.

use std::{
    fmt,
    num::NonZeroUsize,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_nats::{Auth, AuthError, Client, ConnectErrorKind, ConnectOptions};
use parking_lot::Mutex;
use postroad_core::{
    Error, ErrorKind, Result, async_trait,
    broker::{Broker, Connector, History, Managed},
    transport::{BrokerUrl, DynTransport, Identity, IntoTransport},
};

use crate::{
    broker::{NatsBroker, ROOM_FOR_HEADERS},
    streams::Streams,
};

const DEFAULT_PORT: u16 = 4222;

/// Events and calls over NATS JetStream 2.9 or later. Give it to an app's `transport`.
pub struct NatsTransport {
    url: BrokerUrl,
    needs_tls: bool,
    ca_file: Option<PathBuf>,
    replicas: Option<usize>,
    history: History,
    /// The servers that the cluster last named, for when those of the URL are down.
    discovered: Mutex<Vec<String>>,
}

impl NatsTransport {
    /// A transport for `nats://[user:password@]host[:port][,host[:port]…][?option=value…]`.
    ///
    /// A user with no password is a token. It connects when the app starts.
    pub fn new(url: &str) -> Result<Self> {
        let url = BrokerUrl::parse(url)?;
        if url.scheme != "nats" || !url.path.is_empty() {
            return Err(invalid("write the URL as nats://[user:password@]host[:port]"));
        }
        let (mut needs_tls, mut ca_file, mut replicas) = (false, None, None);
        let mut history = History::default();
        for (name, value) in &url.options {
            match name.as_str() {
                "tls" => needs_tls = parse(name, value, "true or false")?,
                "ca_file" => ca_file = Some(value.into()),
                "replicas" => {
                    replicas = Some(parse::<NonZeroUsize>(name, value, "a number above 0")?.get())
                }
                "history_events" => history.events = parse(name, value, "a number")?,
                "history_bytes" => history.bytes = parse(name, value, "a number")?,
                // The name may be the end of a password with a bare `?`, so it stays out of the error.
                _ => {
                    return Err(invalid(
                        "the NATS URL has an unknown option; the options are tls, ca_file, \
                         replicas, history_events and history_bytes",
                    ));
                }
            }
        }
        Ok(Self { url, needs_tls, ca_file, replicas, history, discovered: Mutex::default() })
    }

    /// Connects once. The client must not reconnect by itself: it would go on with a batch whose
    /// beginning was lost, and so store a key's events out of order.
    async fn dial(&self, identity: &Identity) -> Result<Client> {
        let mut servers = Vec::from_iter(self.url.hosts.iter().map(|it| it.address(DEFAULT_PORT)));
        let named = servers.join(", ");
        servers.extend(self.discovered.lock().iter().cloned());

        let mut auth = Auth::new();
        match self.url.password {
            Some(_) => {
                (auth.username, auth.password) = (self.url.user.clone(), self.url.password.clone())
            }
            None => auth.token.clone_from(&self.url.user),
        }
        let has_connected = Arc::new(AtomicBool::new(false));
        let is_second = Arc::clone(&has_connected);
        let log_in_once = move |_nonce| {
            let refusal = AuthError::new("the connection was lost");
            std::future::ready(if is_second.load(SeqCst) { Err(refusal) } else { Ok(auth.clone()) })
        };
        let mut options = ConnectOptions::with_auth_callback(log_in_once)
            .name(format!("postroad {} {}", identity.service, identity.replica))
            .max_reconnects(servers.len())
            .reconnect_delay_callback(|_| Duration::ZERO)
            .connection_timeout(Duration::from_secs(3))
            .request_timeout(None)
            .no_echo()
            .require_tls(self.needs_tls || self.ca_file.is_some());
        if let Some(file) = &self.ca_file {
            options = options.add_root_certificates(file.clone());
        }
        let client = options.connect(servers).await.map_err(|error| {
            let kind = match error.kind() {
                ConnectErrorKind::Dns | ConnectErrorKind::TimedOut | ConnectErrorKind::Io => {
                    ErrorKind::Unavailable
                }
                _ => ErrorKind::InvalidConfig,
            };
            Error::new(kind, format_args!("could not connect to NATS at {named}: {error}"))
                .with_source(error)
        })?;
        has_connected.store(true, SeqCst);
        *self.discovered.lock() = client.server_info().connect_urls;
        Ok(client)
    }
}

#[async_trait]
impl Connector for NatsTransport {
    fn name(&self) -> &'static str {
        "nats"
    }

    async fn connect(&self, identity: &Identity) -> Result<Box<dyn Broker>> {
        let client = self.dial(identity).await?;
        let server = client.server_info();
        if !server.jetstream {
            return Err(invalid(
                "the NATS server runs without JetStream: start it with --jetstream",
            ));
        }
        let needed = identity.settings.max_message_size + 2 * ROOM_FOR_HEADERS;
        if server.max_payload < needed {
            return Err(invalid(format_args!(
                "the NATS server's max_payload is {}, and this app's largest message needs {needed}: \
                 raise it, or lower max_message_size",
                server.max_payload
            )));
        }
        let streams = Streams::new(client, &identity.settings.namespace);
        streams.create_missing(self.replicas).await?;
        Ok(Box::new(NatsBroker::new(streams, self.history)))
    }
}

impl IntoTransport for NatsTransport {
    fn into_transport(self) -> DynTransport {
        Arc::new(Managed::new(self))
    }
}

impl fmt::Debug for NatsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NatsTransport").field(&self.url).finish()
    }
}

fn parse<T: std::str::FromStr>(option: &str, value: &str, expected: &str) -> Result<T> {
    value.parse().map_err(|_| invalid(format_args!("the NATS option {option} must be {expected}")))
}

fn invalid(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, why)
}
