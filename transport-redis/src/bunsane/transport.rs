//! Sending and listening in a BunSane fleet.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use postroad_core::{
    Envelope, MessageId, Pattern, Result,
    transport::{
        BrokerIds, Deliveries, Feed, Identity, MicroserviceTransport, Operations, Reply,
        Subscriptions, TransportHealth,
    },
};
use tokio::sync::watch;

use super::{
    calls_ahead::{self, CallMover},
    codec::Codec,
    entries::{BunSaneEntries, Inbox},
    in_order::InOrder,
    keys::BunSaneKeys,
    operations::BunSaneOperations,
};
use crate::{
    config::Config,
    consumer::{ReadPlan, Source, run_until_finished},
    dialect::Dialect,
    endpoint::{Connected, Endpoint},
    fleet::{
        self, ClaimIdle,
        entries::{add_entry, complete_call},
    },
    names::Topic,
    replies::ReplyReader,
    script::Call,
    shared::Shared,
    wire::Entry,
    writer::Confirmation,
};

pub(crate) struct BunSaneTransport {
    endpoint: Arc<Endpoint>,
    dialect: Dialect,
    codec: Arc<Codec>,
    operations: BunSaneOperations,
    /// The streams to which this replica moves calls.
    call_streams: OnceLock<Vec<String>>,
}

impl BunSaneTransport {
    pub fn new(config: Config, dialect: Dialect) -> Self {
        let endpoint = Arc::new(Endpoint::new(fleet::with_fleet_history(config)));
        let codec = Arc::new(Codec::new(dialect.secret.as_deref()));
        let operations =
            BunSaneOperations::new(Arc::clone(&endpoint), Arc::clone(&codec), &dialect);
        Self { endpoint, dialect, codec, operations, call_streams: OnceLock::new() }
    }

    fn add_to_inbox(&self, event: Envelope, keeps_id: bool) -> Result<Confirmation> {
        // An event with no target is refused when it is encoded.
        let inbox = Topic::Inbox(event.target.clone().unwrap_or_default());
        self.add_event(inbox, event, keeps_id)
    }

    fn add_event(&self, topic: Topic, event: Envelope, keeps_id: bool) -> Result<Confirmation> {
        let Connected { shared, writers, .. } = self.endpoint.connected()?;
        let fields = self.codec.write_event(&event, keeps_id)?;
        let encoding = add_entry(shared.keys.topic(&topic).stream(), &fields);
        writers.add_event(topic, event, encoding)
    }

    /// Requests come in the inbox. They have a source of their own only to pass events that go in order.
    fn read_plan(&self, shared: &Arc<Shared>, wanted: &Subscriptions, feed: &Feed) -> ReadPlan {
        let claim_idle = ClaimIdle(self.dialect.claim_idle);
        let lanes = wanted.requests.iter().filter_map(|subject| feed.requests(subject));
        let inbox = Inbox {
            claim_idle,
            request_lanes: lanes.cloned().collect(),
            has_event_handlers: !wanted.events.is_empty(),
            is_waiting: watch::Sender::new(false),
        };
        let room_freed = Arc::default();
        let start_in_order = || InOrder::start(shared, feed.clone(), Arc::clone(&room_freed));
        let entries = BunSaneEntries {
            shared: Arc::clone(shared),
            codec: Arc::clone(&self.codec),
            feed: feed.clone(),
            in_order: self.dialect.in_order.unwrap_or(true).then(start_in_order),
            inbox: None,
        };
        let mut requests = Vec::new();
        if entries.in_order.is_some() && !wanted.requests.is_empty() {
            let format = Arc::new(BunSaneEntries { in_order: None, ..entries.clone() });
            let source = calls_ahead::source(shared, feed, &wanted.requests, format);
            let streams = || source.stream_keys().into_iter().map(String::from).collect();
            self.call_streams.get_or_init(streams);
            requests.push(source);
            let mover = CallMover {
                shared: Arc::clone(shared),
                codec: Arc::clone(&self.codec),
                subjects: wanted.requests.clone(),
                is_inbox_waiting: inbox.is_waiting.subscribe(),
            };
            mover.start(feed.clone());
        }
        let source_of = move |topic| {
            let BunSaneEntries { shared, feed, .. } = &entries;
            if !matches!(topic, Topic::Inbox(_)) {
                return Source::of_topic(shared, feed, topic, Arc::new(entries.clone()));
            }
            let format = Arc::new(BunSaneEntries { inbox: Some(inbox.clone()), ..entries.clone() });
            // The inbox is all the history that there is.
            Source { is_history: true, ..Source::of_topic(shared, feed, topic, format) }
        };
        ReadPlan {
            topics: Vec::new(),
            source_of: Box::new(source_of),
            requests,
            request_group: shared.identity.service.clone(),
            renew_within: claim_idle.renew_within(&shared.identity),
            room_freed,
        }
    }
}

#[async_trait]
impl MicroserviceTransport for BunSaneTransport {
    fn name(&self) -> &'static str {
        "redis"
    }

    fn check_service_name(&self, name: &str) -> Result<()> {
        fleet::check_service_name(name)
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let prefix = self.dialect.prefix.clone();
        let keys =
            BunSaneKeys { namespace: fleet::namespace(identity, "bunsane", &prefix), prefix };
        let Connected { shared, upkeep, .. } = self.endpoint.connect(identity, keys).await?;
        let (shared, codec) = (Arc::clone(shared), Arc::clone(&self.codec));
        let reader = ReplyReader {
            upkeep: Arc::clone(upkeep),
            stream: codec.reply_address.clone(),
            entries_per_read: 256,
            complete_calls: move |entry: &Entry| {
                complete_call(&shared.calls, codec.read_reply(entry))
            },
        };
        reader.start();
        Ok(())
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if !wanted.is_empty() {
            let connected = self.endpoint.connected()?;
            let plan = self.read_plan(&connected.shared, &wanted, &feed);
            connected.consume(wanted, feed, plan).await?;
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        let Connected { shared, writers, .. } = self.endpoint.connected()?;
        let inbox = shared.keys.requests(&request.subject, request.target.as_deref());
        let encoding = add_entry(&inbox, &self.codec.write_request(&request)?);
        let call = shared.calls.register(request.id.clone());
        writers.add_request(request, encoding)?;
        call.reply().await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        self.add_to_inbox(event, true)?.await.map(drop)
    }

    async fn destroy(&self) -> Result<()> {
        if let Some(connected) = self.endpoint.open() {
            let last_steps = async {
                if connected.is_consuming() {
                    let call_streams = self.call_streams.get().map_or(&[][..], Vec::as_slice);
                    hand_back(&connected.shared, call_streams).await?;
                }
                connected.delete_key(&self.codec.reply_address).await
            };
            connected.stop(last_steps).await;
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
        let app = self.endpoint.connected()?.shared.identity.service.clone();
        self.add_event(Topic::HandOver(app, pattern.clone()), event, true)?.await.map(drop)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(&self.operations)
    }

    fn broker_ids(&self) -> Option<&dyn BrokerIds> {
        Some(self)
    }
}

#[async_trait]
impl BrokerIds for BunSaneTransport {
    async fn emit_unnamed(&self, event: Envelope) -> Result<MessageId> {
        self.add_to_inbox(event, false)?.await.map(MessageId::from)
    }
}

/// BunSane never reads what is pending, so the last of our replicas makes what was released new again.
async fn hand_back(shared: &Shared, call_streams: &[String]) -> Result<()> {
    let app = &shared.identity.service;
    let keys = shared.keys.topic(&Topic::Inbox(app.clone()));
    let call = Call::new("hand_back")
        .key("replicas", &keys.replicas(app))
        .key("progress", &keys.progress(app))
        .key("stream", keys.stream())
        .keys("calls", call_streams)
        .text("group", &**app);
    run_until_finished(&shared.servers, shared.servers.slot(keys.stream()), vec![call.build()])
        .await
}
