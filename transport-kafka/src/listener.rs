//! A listening replica: which topics it reads, in which groups, and how that follows its siblings.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::{join_all, join3, try_join_all};
use postroad_core::{
    ErrorKind, Pattern, Result, StartFrom,
    transport::{Feed, Subscriptions},
};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{Broker, Listing, QUIET_LISTING},
    config::invalid,
    directory::Directory,
    format::Format,
    group::{Begin, Group, Plan, Sharing, Source, Sources, update_sources},
    names::Place,
    record::Content,
    registry::Registry,
    responder::Responder,
};

const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// How much longer a start waits than a dead member or a drain can hold a join up.
const JOIN_MARGIN: Duration = Duration::from_secs(10);

pub(crate) struct Listener {
    pub registry: Arc<Registry>,
    stop: CancellationToken,
    task: JoinHandle<Vec<Group>>,
}

impl Listener {
    pub async fn start(
        broker: &Arc<Broker>,
        directory: &Arc<Directory>,
        wanted: &Subscriptions,
        feed: Feed,
    ) -> Result<Self> {
        let format = &broker.format;
        if let Some(subject) = wanted.requests.iter().find(|s| format.externals().contains(s)) {
            return Err(invalid(format!("{subject} is an external topic, which takes no calls")));
        }
        wanted.requests.iter().try_for_each(|subject| format.check_request_subject(subject))?;
        let registry = Registry::new(broker, wanted);
        let mut responder = Responder::new(broker, directory, &registry, &wanted.requests, &feed);
        let mut watcher = Watcher::new(broker, &registry, wanted, feed);
        let give_up = Instant::now() + broker.failover_timeout();
        while let Err(error) = watcher.prepare(&mut responder).await {
            if error.kind() != ErrorKind::Unavailable || Instant::now() > give_up {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let mut groups = watcher.join_groups()?;
        responder.join_groups()?;
        groups.append(&mut responder.joined);
        let stop = broker.closed.child_token();
        let settings = &broker.identity.settings;
        let join_timeout =
            settings.lease + settings.drain + JOIN_MARGIN.max(broker.failover_timeout());
        // Heartbeats must go on while a join waits.
        let (on_joined, joined) = tokio::sync::oneshot::channel();
        let task = tokio::spawn({
            let (stop, supervisor) = (stop.clone(), broker.identity.supervisor.clone());
            async move {
                let joins = async {
                    _ = on_joined.send(try_join_all(groups.iter_mut().map(Group::joined)).await)
                };
                let watching = supervisor.watch("announcing this replica", watcher.watch());
                let responding = supervisor.watch("announcing its subjects", responder.watch());
                stop.run_until_cancelled(join3(joins, watching, responding)).await;
                groups.extend(watcher.later_groups.into_iter().chain(responder.joined));
                groups
            }
        });
        let listener = Self { registry, stop, task };
        match tokio::time::timeout(join_timeout, joined).await {
            Ok(Ok(Ok(_))) => Ok(listener),
            Ok(Ok(Err(error))) => Err(error),
            _ => Err(crate::client::unavailable(
                "join a group",
                format_args!("no answer in {join_timeout:?}"),
            )),
        }
    }

    /// Waits for the groups to be left, which they do once the feed has stopped.
    pub async fn finish(&mut self) {
        self.stop.cancel();
        let groups = (&mut self.task).await.unwrap_or_default();
        let left = join_all(groups.into_iter().map(Group::left));
        // Without the withdrawal the heartbeat just runs out.
        let _ = futures::join!(left, self.registry.withdraw());
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

/// The topics that hold events for `pattern`: those that it names, and any of `topics` it reaches.
pub(crate) fn places_of(
    format: &dyn Format,
    pattern: &Pattern,
    topics: &Listing,
) -> Vec<(Place, Content)> {
    let externals = format.externals().subjects().filter(|subject| pattern.matches(subject));
    let mut places: Vec<_> =
        externals.map(|s| (Place::External(s.as_str().into()), Content::External(s))).collect();
    if format.externals().contains(pattern.as_str()) {
        return places;
    }
    match format.event_place(pattern.first_segment()) {
        Some(place) => places.push((place, Content::Events)),
        None => {
            let found = topics.keys().filter(|topic| format.names().segment_of(topic).is_some());
            places.extend(found.map(|topic| (Place::Named(topic.clone()), Content::Events)));
        }
    }
    places
}

/// Sends this replica's heartbeats, and tells its groups of events what to read.
struct Watcher {
    broker: Arc<Broker>,
    registry: Arc<Registry>,
    feed: Feed,
    patterns: Vec<Pattern>,
    /// The topics that the service's group cannot do without.
    event_places: Vec<Place>,
    events: watch::Sender<Sources>,
    hand_overs: watch::Sender<Sources>,
    reads_hand_overs: bool,
    /// The groups that the start does not wait for.
    later_groups: Vec<Group>,
    listed_at: Instant,
    losses: u64,
    /// Until this time the topics are listed in every round. New ones may appear after data was
    /// lost, or while replicas have different patterns.
    unsettled_until: Instant,
}

impl Watcher {
    fn new(
        broker: &Arc<Broker>,
        registry: &Arc<Registry>,
        wanted: &Subscriptions,
        feed: Feed,
    ) -> Self {
        let service = &broker.identity.service;
        let mut event_places =
            vec![Place::Inbox(service.clone()), broker.format.dead_letter_place(service)];
        for pattern in &wanted.events {
            for (place, _) in places_of(&*broker.format, pattern, &Listing::new()) {
                if !event_places.contains(&place) {
                    event_places.push(place);
                }
            }
        }
        Self {
            broker: Arc::clone(broker),
            registry: Arc::clone(registry),
            feed,
            patterns: wanted.events.clone(),
            event_places,
            events: watch::Sender::default(),
            hand_overs: watch::Sender::default(),
            reads_hand_overs: false,
            later_groups: Vec::new(),
            listed_at: Instant::now(),
            losses: broker.losses(),
            unsettled_until: Instant::now(),
        }
    }

    async fn prepare(&self, responder: &mut Responder) -> Result<()> {
        let mut places = self.event_places.clone();
        places.push(Place::Routes(self.broker.identity.service.clone()));
        places.extend(responder.required_places());
        let own = self.broker.unblock(move |broker| broker.ensure(&places)).await?;
        futures::try_join!(responder.announce(), self.registry.table.catch_up())?;
        self.registry.beat().await?;
        self.registry.table.catch_up().await?;
        let mut topics = self.broker.unblock(|broker| broker.list_topics()).await?;
        topics.extend(own);
        if !self.broker.format.reads_earlier_requests() {
            let started = self.registry.routes().time_of(&self.broker.identity.replica);
            responder.begin = Begin::At(started);
        }
        self.publish(&topics);
        responder.follow(topics, false).await
    }

    fn join_groups(&mut self) -> Result<Vec<Group>> {
        let (format, service) = (&self.broker.format, &self.broker.identity.service);
        let events = Plan {
            name: format.service_group(service),
            sharing: Sharing::Anchors(format.topic(&Place::Inbox(service.clone()))),
            required: self.event_places.clone(),
            sources: self.events.subscribe(),
            registry: Some(Arc::clone(&self.registry)),
        };
        let groups = vec![Group::join(&self.broker, &self.feed, events)?];
        self.read_hand_overs()?;
        Ok(groups)
    }

    /// Hand-overs are rare, so their group is joined only once there is one.
    fn read_hand_overs(&mut self) -> Result<()> {
        if !self.reads_hand_overs && !self.hand_overs.borrow().is_empty() {
            let plan = Plan {
                name: self.broker.format.names().hand_over_group(&self.broker.identity.service),
                sharing: Sharing::Cooperative,
                required: Vec::new(),
                sources: self.hand_overs.subscribe(),
                registry: Some(Arc::clone(&self.registry)),
            };
            self.later_groups.push(Group::join(&self.broker, &self.feed, plan)?);
            self.reads_hand_overs = true;
        }
        Ok(())
    }

    async fn watch(&mut self) {
        let mut vital = self.broker.vitals.register("announcing this replica");
        let beat_interval = self.broker.identity.settings.lease / 4;
        let mut beaten_at = Instant::now();
        let round = beat_interval.min(LONGEST_ROUND);
        loop {
            tokio::time::sleep(round).await;
            let is_due = beaten_at.elapsed() + round > beat_interval;
            if is_due {
                beaten_at = Instant::now();
            }
            while vital.report(self.round(is_due).await).await.is_none() {}
        }
    }

    async fn round(&mut self, beats: bool) -> Result<()> {
        if beats {
            self.registry.beat().await?;
        }
        self.registry.table.catch_up().await?;
        let (now, losses) = (Instant::now(), self.broker.losses());
        let replicas_differ = {
            let routes = self.registry.routes();
            routes.replicas.values().any(|replica| replica.events != self.patterns)
        };
        let has_lost_data = std::mem::replace(&mut self.losses, losses) != losses;
        if replicas_differ || has_lost_data {
            self.unsettled_until = now + QUIET_LISTING;
        }
        let reads_any_topic = self.patterns.iter().any(|pattern| pattern.first_segment().is_none());
        if reads_any_topic || now < self.unsettled_until || now > self.listed_at + QUIET_LISTING {
            let topics = self.broker.unblock(|broker| broker.list_topics()).await?;
            self.listed_at = now;
            self.publish(&topics);
        }
        self.read_hand_overs()
    }

    fn publish(&self, topics: &Listing) {
        let (format, identity) = (&*self.broker.format, &self.broker.identity);
        let source = |place: &Place, content, begin| {
            let name = format.topic(place);
            let partitions = *topics.get(&name)?;
            let is_serial = format.is_serial(place, partitions);
            Some((name, Source { partitions, content, begin, is_serial }))
        };
        let inbox = source(&Place::Inbox(identity.service.clone()), Content::Events, Begin::Oldest);

        // A replica reads its share of every topic, even of one that only its siblings have handlers
        // for. The engine hands those events over.
        let mut events = Sources::from_iter(inbox);
        let routes = self.registry.routes();
        let running = routes.patterns_running_at(routes.time_of(&identity.replica));
        for pattern in running.iter().chain(&self.patterns) {
            let starts_now = identity.settings.start_from == StartFrom::Now;
            let begin = match routes.patterns.get(pattern) {
                Some(&first_listened) if starts_now => Begin::At(first_listened),
                _ => Begin::Oldest,
            };
            for (place, content) in places_of(format, pattern, topics) {
                let Some((name, found)) = source(&place, content, begin) else { continue };
                let known = events.entry(name).or_insert(found);
                known.begin = known.begin.min(begin);
            }
        }
        update_sources(&self.events, events, &self.event_places, format);

        let places =
            self.patterns.iter().map(|p| Place::HandOver(identity.service.clone(), p.clone()));
        let hand_overs = places.filter_map(|place| source(&place, Content::Events, Begin::Zero));
        update_sources(&self.hand_overs, hand_overs.collect(), &[], format);
    }
}
