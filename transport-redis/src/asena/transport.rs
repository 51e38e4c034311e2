//! Sending and listening in an Asena fleet.

use std::sync::Arc;

use async_trait::async_trait;
use postroad_core::{
    Envelope, MessageId, Pattern, Result,
    transport::{
        BrokerIds, Deliveries, Feed, Identity, MicroserviceTransport, Operations, Reply,
        Subscriptions, TransportHealth,
    },
};

use super::{
    codec,
    entries::{AsenaEntries, PrivateEntries},
    keys::AsenaKeys,
    operations::AsenaOperations,
    replies::ReplyChannel,
};
use crate::{
    config::Config,
    consumer::{self, EntryFormat, ReadPlan, Source},
    dialect::Dialect,
    endpoint::{Connected, Endpoint},
    fleet::{self, ClaimIdle, entries::add_entry},
    names::Topic,
    native::NativeEntries,
    shared::Shared,
    writer::{Confirmation, Encoding},
};

pub(crate) struct AsenaTransport {
    endpoint: Arc<Endpoint>,
    prefix: String,
    /// Every reply channel of the fleet begins with this.
    reply_prefix: String,
    claim_idle: ClaimIdle,
    replies: Arc<ReplyChannel>,
    operations: AsenaOperations,
}

impl AsenaTransport {
    pub fn new(config: Config, dialect: Dialect) -> Self {
        let endpoint = Arc::new(Endpoint::new(fleet::with_fleet_history(config)));
        let claim_idle = ClaimIdle(dialect.claim_idle);
        let reply_prefix = format!("{}:reply:", dialect.prefix);
        Self {
            operations: AsenaOperations::new(Arc::clone(&endpoint), claim_idle),
            replies: Arc::new(ReplyChannel::new(&reply_prefix)),
            endpoint,
            prefix: dialect.prefix,
            reply_prefix,
            claim_idle,
        }
    }

    fn add_event(&self, event: Envelope, keeps_id: bool) -> Result<Confirmation> {
        let Connected { shared, writers, .. } = self.endpoint.connected()?;
        let fields = codec::write_event(&event, keeps_id)?;
        let encoding = add_entry(shared.keys.topic(&Topic::AllEvents).stream(), &fields);
        writers.add_event(Topic::AllEvents, event, encoding)
    }

    /// Each service has a group of its own on a request stream, so each that serves a call answers it.
    fn read_plan(&self, shared: &Arc<Shared>, wanted: &Subscriptions, feed: &Feed) -> ReadPlan {
        let service = &shared.identity.service;
        let public: Arc<dyn EntryFormat> = Arc::new(AsenaEntries {
            shared: Arc::clone(shared),
            feed: feed.clone(),
            patterns: wanted.events.clone(),
            reply_prefix: self.reply_prefix.clone(),
            claim_idle: self.claim_idle,
        });
        let private: Arc<dyn EntryFormat> = Arc::new(PrivateEntries {
            native: NativeEntries { events: feed.events().clone() },
            service: service.clone(),
        });
        let requests = Source::of_requests(
            shared,
            feed,
            &wanted.requests,
            &[None],
            service,
            Arc::clone(&public),
        );
        let (own_shared, feed) = (Arc::clone(shared), feed.clone());
        let source_of = move |topic| {
            let format = if topic == Topic::AllEvents { &public } else { &private };
            Source::of_topic(&own_shared, &feed, topic, Arc::clone(format))
        };
        ReadPlan {
            topics: if wanted.events.is_empty() { Vec::new() } else { vec![Topic::AllEvents] },
            source_of: Box::new(source_of),
            requests,
            request_group: service.clone(),
            renew_within: self.claim_idle.renew_within(&shared.identity),
            room_freed: Arc::default(),
        }
    }
}

#[async_trait]
impl MicroserviceTransport for AsenaTransport {
    fn name(&self) -> &'static str {
        "redis"
    }

    fn check_service_name(&self, name: &str) -> Result<()> {
        fleet::check_service_name(name)
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let prefix = self.prefix.clone();
        let keys = AsenaKeys { namespace: fleet::namespace(identity, "asena", &prefix), prefix };
        let shared = &self.endpoint.connect(identity, keys).await?.shared;
        let reading = Arc::clone(&self.replies).keep_reading(Arc::clone(shared));
        shared.spawn("the Redis reply subscription", reading);
        Ok(())
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if !wanted.is_empty() {
            let connected = self.endpoint.connected()?;
            let plan = self.read_plan(&connected.shared, &wanted, &feed);
            // Another service may have answered the requests that a stream holds already.
            for source in &plan.requests {
                consumer::start_at_end(&connected.shared, &source.keys, source.stream_keys())
                    .await?;
            }
            connected.consume(wanted, feed, plan).await?;
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        let Connected { shared, upkeep, writers, .. } = self.endpoint.connected()?;
        let stream = shared.keys.requests(&request.subject, None);
        let encoding = add_entry(&stream, &codec::write_request(&request, &self.replies.name)?);
        let mut reply = std::pin::pin!(shared.calls.register(request.id.clone()).reply());
        if !self.replies.is_subscribed() {
            let subscribed = self.replies.subscribed(shared.identity.settings.publish_timeout);
            tokio::select! {
                subscribed = Box::pin(subscribed) => subscribed?,
                stopped = &mut reply => return stopped,
            }
        }
        writers.add_request(request, encoding)?;
        // Asena's responders leave trimming to their callers.
        upkeep.trimmer.schedule_requests(&stream.into());
        reply.await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        self.add_event(event, true)?.await.map(drop)
    }

    async fn destroy(&self) -> Result<()> {
        if let Some(connected) = self.endpoint.open() {
            connected.stop(async { Ok(()) }).await;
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

    fn broker_ids(&self) -> Option<&dyn BrokerIds> {
        Some(self)
    }
}

#[async_trait]
impl BrokerIds for AsenaTransport {
    async fn emit_unnamed(&self, event: Envelope) -> Result<MessageId> {
        self.add_event(event, false)?.await.map(MessageId::from)
    }
}
