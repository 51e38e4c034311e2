//! Sending and listening in the native format.

use std::sync::Arc;

use async_trait::async_trait;
use postroad_core::{
    Envelope, Pattern, Result,
    transport::{
        Deliveries, Feed, Identity, MicroserviceTransport, Operations, PendingCalls, Reply,
        Subscriptions, TransportHealth,
    },
};

use super::{
    entries::NativeEntries,
    keys::{NativeKeys, RESPONDERS},
    operations::NativeOperations,
};
use crate::{
    config::Config,
    consumer::{EntryFormat, ReadPlan, Source},
    endpoint::{Connected, Endpoint},
    names::{Namespace, Topic},
    replies::ReplyReader,
    shared::Shared,
    wire::{self, Entry},
    writer::Encoding,
};

pub(crate) struct NativeTransport {
    endpoint: Arc<Endpoint>,
    operations: NativeOperations,
}

impl NativeTransport {
    pub fn new(config: Config) -> Self {
        let endpoint = Arc::new(Endpoint::new(config));
        Self { operations: NativeOperations::new(Arc::clone(&endpoint)), endpoint }
    }
}

#[async_trait]
impl MicroserviceTransport for NativeTransport {
    fn name(&self) -> &'static str {
        "redis"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let keys = NativeKeys(Namespace::new(&*identity.settings.namespace));
        let Connected { shared, upkeep, .. } = self.endpoint.connect(identity, keys).await?;
        let (stream, shared) = (reply_stream(shared), Arc::clone(shared));
        let complete_calls = move |entry: &Entry| complete_calls(&shared.calls, entry);
        ReplyReader { upkeep: Arc::clone(upkeep), stream, entries_per_read: 32, complete_calls }
            .start();
        Ok(())
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if !wanted.is_empty() {
            let connected = self.endpoint.connected()?;
            let plan = read_plan(&connected.shared, &wanted, &feed);
            connected.consume(wanted, feed, plan).await?;
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        let Connected { shared, writers, .. } = self.endpoint.connected()?;
        let call = shared.calls.register(request.id.clone());
        writers.add_request(request, Encoding::Batch)?;
        call.reply().await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        let topic = match &event.target {
            Some(service) => Topic::Inbox(service.clone()),
            None => Topic::Segment(event.subject.first_segment().into()),
        };
        self.endpoint.connected()?.writers.add_event(topic, event, Encoding::Batch)?.await.map(drop)
    }

    async fn destroy(&self) -> Result<()> {
        if let Some(connected) = self.endpoint.open() {
            let replies = reply_stream(&connected.shared);
            connected.stop(connected.delete_key(&replies)).await;
        }
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        self.endpoint.health()
    }

    async fn probe(&self) -> Result<()> {
        self.endpoint.probe().await
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        self.endpoint.sibling_patterns().await
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        let Connected { shared, writers, .. } = self.endpoint.connected()?;
        let topic = Topic::HandOver(shared.identity.service.clone(), pattern.clone());
        writers.add_event(topic, event, Encoding::Batch)?.await.map(drop)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(&self.operations)
    }
}

fn reply_stream(shared: &Shared) -> String {
    shared.keys.replies(&shared.identity.replica)
}

fn complete_calls(calls: &PendingCalls, entry: &Entry) {
    let batch = entry.field(wire::BATCH).ok_or("it has no postroad field");
    match batch.and_then(wire::decode_replies) {
        Ok(replies) => replies.into_iter().for_each(|(id, reply)| calls.complete(&id, reply)),
        Err(flaw) => tracing::warn!("reply entry {} does not decode: {flaw}", entry.id),
    }
}

/// A topic for each first segment. Each request subject has a stream for the calls to any service,
/// and one for those to this service.
fn read_plan(shared: &Arc<Shared>, wanted: &Subscriptions, feed: &Feed) -> ReadPlan {
    let format: Arc<dyn EntryFormat> = Arc::new(NativeEntries { events: feed.events().clone() });
    let targets = [None, Some(shared.identity.service.as_str())];
    let mut requests = Source::of_requests(
        shared,
        feed,
        &wanted.requests,
        &targets,
        RESPONDERS,
        Arc::clone(&format),
    );
    for source in &mut requests {
        source.expiring_keys.extend(source.streams.iter().map(|(key, _)| key.to_string()));
    }
    let segments = wanted.events.iter().filter_map(Pattern::first_segment);
    let (shared, feed) = (Arc::clone(shared), feed.clone());
    ReadPlan {
        topics: segments.map(|segment| Topic::Segment(segment.into())).collect(),
        requests,
        request_group: RESPONDERS.into(),
        renew_within: shared.identity.settings.lease,
        room_freed: Arc::default(),
        source_of: Box::new(move |topic| {
            Source::of_topic(&shared, &feed, topic, Arc::clone(&format))
        }),
    }
}
