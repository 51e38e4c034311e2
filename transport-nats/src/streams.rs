//! A namespace's four streams, and the names of things in them.

use std::time::Duration;

use async_nats::{
    Client, Request,
    jetstream::{
        self, ErrorCode,
        context::{CreateStreamErrorKind, GetStreamErrorKind},
        stream::{self, LastRawMessageErrorKind},
    },
};
use futures::StreamExt;
use postroad_core::{
    Result,
    broker::{Address, AddressKind},
    transport::stable_hash,
};

use crate::failed;

pub(crate) const FIRST_PATIENCE: Duration = Duration::from_millis(300);

pub(crate) const STORE: &str = "store";
const EVENTS: &str = "events";
pub(crate) const ALL: [&str; 4] = [EVENTS, "calls", "dead", STORE];

/// Each address is a subject in one of the streams, and each key of the store a subject in the last.
#[derive(Clone)]
pub(crate) struct Streams {
    pub client: Client,
    pub jetstream: jetstream::Context,
    pub is_cluster: bool,
    namespace: String,
}

impl Streams {
    pub fn new(client: Client, namespace: &str) -> Self {
        // `Managed` has its own, shorter limits.
        let builder = jetstream::ContextBuilder::new().timeout(Duration::from_secs(24 * 3600));
        let namespace = in_name(&Address::word(namespace).to_string());
        let is_cluster = client.server_info().cluster.is_some();
        Self { jetstream: builder.build(client.clone()), client, is_cluster, namespace }
    }

    pub fn name(&self, stream: &str) -> String {
        format!("postroad_{}_{stream}", self.namespace)
    }

    pub fn subject(&self, stream: &str, rest: &str) -> String {
        format!("postroad.{}.{stream}.{rest}", self.namespace)
    }

    pub fn name_for(&self, address: &Address) -> String {
        self.name(stream_of(address))
    }

    pub fn subject_of(&self, address: &Address) -> String {
        self.subject(stream_of(address), address.as_str())
    }

    pub async fn handle(&self, name: String) -> Result<stream::Stream<()>> {
        self.jetstream.get_stream_no_info(name).await.map_err(failed)
    }

    /// The latest message with this subject. The stream's leader answers, so it is never stale.
    pub async fn latest(
        &self,
        name: String,
        subject: &str,
    ) -> Result<Option<jetstream::message::StreamMessage>> {
        match self.handle(name).await?.get_last_raw_message_by_subject(subject).await {
            Ok(message) => Ok(Some(message)),
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    /// Streams that exist stay as they are, so an operator may create or tune them.
    pub async fn create_missing(&self, replicas: Option<usize>) -> Result<()> {
        if self.missing().await?.is_empty() {
            return Ok(());
        }
        // NATS 2.9 damages a stream that two clients create at once. So a creator first asks whether
        // another is at work, and answers that question itself until it is done.
        let subject = self.subject("setup", "busy");
        let mut questions = self.client.subscribe(subject.clone()).await.map_err(failed)?;
        let answer = async {
            while let Some(question) = questions.next().await {
                if let Some(asker) = question.reply {
                    self.client.publish(asker, "busy".into()).await.map_err(failed)?;
                }
            }
            Err(failed("the connection was lost"))
        };
        let create = async {
            let question = Request::new().timeout(Some(Duration::from_secs(1)));
            if self.client.send_request(subject, question).await.is_ok() {
                // Two that have each heard the other must not try again in step.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..20))).await;
                return Err(failed("another replica is creating the namespace's streams"));
            }
            // Another may have finished meanwhile.
            let missing = self.missing().await?;
            if missing.contains(&EVENTS) && !missing.contains(&STORE) {
                // Positions begin again, so the stored ones would skip new events. With the records
                // gone too, running replicas report a loss of data and start afresh.
                self.handle(self.name(STORE)).await?.purge().await.map_err(failed)?;
            }
            for stream in missing {
                self.create(stream, replicas).await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = answer => outcome,
            outcome = create => outcome,
        }
    }

    /// In the order of their creation. It looks in the opposite order, so that streams which are
    /// being created never look like a store whose events were deleted.
    async fn missing(&self) -> Result<Vec<&'static str>> {
        let mut missing = Vec::new();
        for stream in ALL.into_iter().rev() {
            if !self.exists(stream).await? {
                missing.insert(0, stream);
            }
        }
        Ok(missing)
    }

    async fn exists(&self, stream: &str) -> Result<bool> {
        let Err(error) = self.jetstream.get_stream(self.name(stream)).await else {
            return Ok(true);
        };
        match error.kind() {
            GetStreamErrorKind::JetStream(why)
                if why.error_code() == ErrorCode::STREAM_NOT_FOUND =>
            {
                Ok(false)
            }
            _ => Err(failed(error)),
        }
    }

    /// Unless the user has chosen, a stream gets three copies on a cluster and one on a lone server.
    async fn create(&self, stream: &str, replicas: Option<usize>) -> Result<()> {
        let config = |num_replicas| stream::Config {
            name: self.name(stream),
            subjects: vec![self.subject(stream, ">")],
            max_messages_per_subject: if stream == STORE { 1 } else { -1 },
            num_replicas,
            ..Default::default()
        };
        let mut created = self.jetstream.get_or_create_stream(config(replicas.unwrap_or(3))).await;
        if replicas.is_none()
            && let Err(error) = &created
            && let CreateStreamErrorKind::JetStream(why) = error.kind()
            && why.error_code() == ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED
        {
            created = self.jetstream.create_stream(config(1)).await;
        }
        let name = self.name(stream);
        created
            .map(drop)
            .map_err(|error| failed(format!("could not create the stream {name}: {error}")))
    }
}

/// Repeats a request that is safe to repeat, until it gets an answer.
///
/// A cluster gives none during an election, or when it has chosen a node that is down. Each try
/// waits longer than the last, in case it is the link that is slow.
pub(crate) async fn until_answered<F: Future>(request: impl Fn() -> F) -> F::Output {
    let mut patience = FIRST_PATIENCE;
    loop {
        match tokio::time::timeout(patience, request()).await {
            Ok(answer) => return answer,
            Err(_) => patience += FIRST_PATIENCE / 2,
        }
    }
}

fn stream_of(address: &Address) -> &'static str {
    match address.kind() {
        AddressKind::Requests | AddressKind::Replies => "calls",
        AddressKind::DeadLetters => "dead",
        _ => EVENTS,
    }
}

/// The durable consumer of a group. An address may be too long for a name, so it has the address's hash.
pub(crate) fn consumer_name(address: &Address, group: &str) -> String {
    format!("{}_{:016x}", in_name(group), stable_hash(address.as_str().as_bytes()))
}

/// NATS 2.9 takes a `%` in the name of a stream or consumer for a formatting directive.
fn in_name(word: &str) -> String {
    word.replace('%', "~")
}
