//! The connection, its names, and the queue that keeps its writes in order.

use std::{fmt::Display, sync::Arc, time::Duration};

use async_nats::{Client, ConnectOptions, HeaderMap, Message, ServerAddr, jetstream};
use futures::future::BoxFuture;
use percent_encoding::percent_decode_str;
use postroad_core::{
    Bytes, Error, ErrorKind, MessageId, Result,
    transport::{Decoded, HeaderFormat, Identity, PendingCalls, RawHeader, Vitals},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) const FORMAT: HeaderFormat = HeaderFormat::Text;

pub(crate) struct Link {
    pub client: Client,
    pub jetstream: jetstream::Context,
    pub identity: Identity,
    pub calls: PendingCalls,
    pub vitals: Vitals,
    /// Tasks that end by themselves when the app stops, and release what they have read.
    pub readers: TaskTracker,
    pub closed: CancellationToken,
    writes: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
}

impl Link {
    pub async fn connect(server: &ServerAddr, identity: &Identity) -> Result<Arc<Self>> {
        // Unanswered pings make the client redial a connection that has gone silent.
        let mut options =
            ConnectOptions::new().ping_interval(Duration::from_secs(5)).reconnect_delay_callback(
                |failures| Duration::from_millis(25 * failures.min(10) as u64),
            );
        if let Some((user, password)) = server.username().zip(server.password()) {
            let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            options = options.user_and_password(decode(user), decode(password));
        }
        let limit = identity.settings.publish_timeout;
        let client = within(limit, options.connect(server)).await?;
        let (writes, mut queued) = mpsc::unbounded_channel();
        let link = Self {
            jetstream: jetstream::ContextBuilder::new().timeout(limit).build(client.clone()),
            client,
            identity: identity.clone(),
            calls: PendingCalls::default(),
            vitals: Vitals::default(),
            readers: TaskTracker::new(),
            closed: CancellationToken::new(),
            writes,
        };
        link.spawn(async move {
            while let Some(write) = queued.recv().await {
                write.await;
            }
        });
        Ok(Arc::new(link))
    }

    /// Runs `task` until the link is closed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    /// A NATS subject within the namespace.
    pub fn subject(&self, rest: impl Display) -> String {
        format!("postroad.{}.{rest}", token(&self.identity.settings.namespace))
    }

    /// Publishes after all earlier writes, without waiting or confirmation.
    pub fn post(&self, subject: async_nats::Subject, headers: HeaderMap, body: Bytes) {
        let client = self.client.clone();
        let _ = self.writes.send(Box::pin(async move {
            let _ = client.publish_with_headers(subject, headers, body).await;
        }));
    }

    /// Runs `write` after all earlier writes, unless its caller has given up by then.
    pub async fn in_turn<T: Send + 'static, E: Display>(
        &self,
        write: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Result<T> {
        let (sender, written) = oneshot::channel();
        let _ = self.writes.send(Box::pin(async move {
            if !sender.is_closed() {
                let _ = sender.send(write.await.map_err(unavailable));
            }
        }));
        written.await.map_err(unavailable)?
    }

    /// Gives `write` the publish timeout, and its errors the kind that senders expect.
    pub async fn publish<T>(&self, write: impl Future<Output = Result<T>>) -> Result<T> {
        let write = async { write.await.map_err(|error| error.message().to_owned()) };
        let written = within(self.identity.settings.publish_timeout, write).await;
        written.map_err(|error| Error::new(ErrorKind::PublishFailed, error.message()))
    }

    pub async fn close(&self, limit: Duration) {
        self.calls.close();
        self.readers.close();
        let _ = timeout(limit, self.readers.wait()).await;
        let client = self.client.clone();
        let last_write = self.in_turn(async move { client.flush().await });
        // What could not be written comes back when its lease runs out.
        let _ = timeout(limit, last_write).await;
        self.closed.cancel();
    }
}

/// A service's or namespace's name as one token of a NATS name. Those never hold a `~`.
pub(crate) fn token(name: &str) -> String {
    name.replace('.', "~")
}

pub(crate) fn unavailable(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}

pub(crate) async fn within<T, E: Display>(
    limit: Duration,
    operation: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let late = |_| unavailable(format_args!("NATS did not answer within {limit:?}"));
    timeout(limit, operation).await.map_err(late)?.map_err(unavailable)
}

/// Where [`FORMAT`] writes headers.
pub(crate) fn put(headers: &mut HeaderMap) -> impl FnMut(&str, Option<&[u8]>) {
    |name, value| headers.insert(name, &*String::from_utf8_lossy(value.unwrap_or_default()))
}

pub(crate) fn headers_of(message: &Message) -> impl Iterator<Item = RawHeader<'_>> + Clone {
    message.headers.iter().flat_map(HeaderMap::iter).flat_map(|(name, values)| {
        values.iter().map(move |value| (name.as_ref(), Some(value.as_str().as_bytes())))
    })
}

/// `name` is the id of a message that has none.
pub(crate) fn decode(message: &Message, name: impl FnOnce() -> MessageId) -> Decoded {
    FORMAT.read(headers_of(message), None, Some(message.payload.clone()), name)
}
