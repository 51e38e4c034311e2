//! The topics from which a replica reads calls, and the groups in which it reads them.
//!
//! Most calls come through the service's one topic. A subject has a topic of its own only if several
//! services answer it, or if calls to it were handed over. Those topics are read in other groups,
//! so that the service's topic goes on while they come and go.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use postroad_core::{Result, Subject, transport::Feed};
use tokio::sync::watch;

use crate::{
    broker::{Broker, Listing, QUIET_LISTING},
    directory::Directory,
    group::{Begin, Group, Plan, Sharing, Source, Sources, update_sources},
    names::Place,
    record::Content,
    registry::Registry,
    request_owners::{self, Owners},
};

const ROUND: Duration = Duration::from_secs(1);
/// For how long the topics are listed in every round, once there is a sign that they have changed.
const UNSETTLED: Duration = Duration::from_secs(3);

pub(crate) struct Responder {
    broker: Arc<Broker>,
    directory: Arc<Directory>,
    registry: Arc<Registry>,
    feed: Feed,
    subjects: Vec<Subject>,
    /// Those of the subjects that another service answers too.
    shared: Vec<Subject>,
    owners: Owners,
    /// What is read in each group, by the group's name.
    groups: BTreeMap<String, Share>,
    /// Where a new group begins.
    pub begin: Begin,
    /// The groups that it has joined. The start takes the first ones, to wait for them.
    pub joined: Vec<Group>,
    listed_at: Instant,
    unsettled_until: Instant,
    /// When the owners of its subjects are next checked against the broker's.
    owners_due: Instant,
    losses: u64,
    topic_hints: u64,
}

#[derive(Default)]
struct Share {
    places: Vec<Place>,
    /// Those of the places that the group creates again if they vanish.
    required: Vec<Place>,
    sources: watch::Sender<Sources>,
    is_joined: bool,
}

impl Responder {
    pub fn new(
        broker: &Arc<Broker>,
        directory: &Arc<Directory>,
        registry: &Arc<Registry>,
        subjects: &[Subject],
        feed: &Feed,
    ) -> Self {
        let now = Instant::now();
        Self {
            broker: Arc::clone(broker),
            directory: Arc::clone(directory),
            registry: Arc::clone(registry),
            feed: feed.clone(),
            subjects: subjects.into(),
            shared: Vec::new(),
            owners: Owners::new(),
            groups: BTreeMap::new(),
            begin: Begin::Oldest,
            joined: Vec::new(),
            listed_at: now,
            unsettled_until: now,
            owners_due: now + QUIET_LISTING,
            losses: broker.losses(),
            topic_hints: broker.topic_hints(),
        }
    }

    /// The topics that it cannot do without.
    pub fn required_places(&self) -> Vec<Place> {
        if self.subjects.is_empty() || self.broker.format.has_topic_per_subject() {
            return self.subjects.iter().map(|own| Place::Requests(own.clone(), None)).collect();
        }
        vec![Place::ServiceRequests(self.broker.identity.service.clone())]
    }

    /// Tells callers of its subjects, and finds out which of them are shared.
    pub async fn announce(&mut self) -> Result<()> {
        if self.subjects.is_empty() || self.broker.format.has_topic_per_subject() {
            return Ok(());
        }
        let shared = self.directory.announce(&self.subjects).await?;
        if shared != self.shared {
            self.shared = shared;
            self.broker.hint_at_topics();
        }
        Ok(())
    }

    /// Tells each group which of `topics` to read. With `checks_owners` it asks the broker even for
    /// the owners that it knows, and a broker that has lost them is told again.
    pub async fn follow(&mut self, mut topics: Listing, checks_owners: bool) -> Result<()> {
        let broker = Arc::clone(&self.broker);
        let (format, service) = (&*broker.format, &broker.identity.service);
        let shared = self.shared.iter().map(|subject| Place::Requests(subject.clone(), None));
        let missing: Vec<_> = shared.filter(|it| !topics.contains_key(&format.topic(it))).collect();
        topics.extend(broker.unblock(move |broker| broker.ensure(&missing)).await?);
        let required = self.required_places();
        let is_read =
            |place: &Place| topics.contains_key(&format.topic(place)) || required.contains(place);

        let with_topic =
            self.subjects.iter().filter(|&s| is_read(&Place::Requests(s.clone(), None)));
        let owner_of = |subject| self.owners.get(subject).unwrap_or(service).clone();
        let proposed: Owners = with_topic.map(|own| (own.clone(), owner_of(own))).collect();
        if checks_owners || proposed != self.owners {
            self.owners = request_owners::agree(&broker, proposed).await?;
        }

        self.groups.values_mut().for_each(|share| share.places.clear());
        let mut read_in = |group: String, place: Place| {
            if is_read(&place) {
                self.groups.entry(group).or_default().places.push(place);
            }
        };
        let names = format.names();
        for (subject, owner) in &self.owners {
            read_in(names.subjects_group(owner), Place::Requests(subject.clone(), None));
        }
        if !format.has_topic_per_subject() {
            read_in(names.request_group(service), Place::ServiceRequests(service.clone()));
            for subject in &self.subjects {
                let handed_over = Place::Requests(subject.clone(), Some(service.clone()));
                read_in(names.subjects_group(service), handed_over);
            }
        }
        for share in self.groups.values_mut() {
            share.required =
                required.iter().filter(|it| share.places.contains(it)).cloned().collect();
            let found = share.places.iter().filter_map(|place| {
                let name = format.topic(place);
                let content = match place {
                    Place::Requests(subject, _) => Content::Requests(subject.clone()),
                    _ => Content::ServiceRequests,
                };
                let partitions = *topics.get(&name)?;
                Some((name, Source { partitions, content, begin: self.begin, is_serial: false }))
            });
            update_sources(&share.sources, found.collect(), &share.required, format);
        }
        Ok(())
    }

    /// Joins the groups that it is not in yet.
    pub fn join_groups(&mut self) -> Result<()> {
        for (name, share) in self.groups.iter_mut().filter(|(_, share)| !share.is_joined) {
            let plan = Plan {
                name: name.clone(),
                sharing: Sharing::Calls,
                required: share.required.clone(),
                sources: share.sources.subscribe(),
                registry: None,
            };
            self.joined.push(Group::join(&self.broker, &self.feed, plan)?);
            share.is_joined = true;
        }
        Ok(())
    }

    /// Follows the store and the topics. This is apart from the heartbeats, which must go on while
    /// the store cannot be reached.
    pub async fn watch(&mut self) {
        if self.subjects.is_empty() {
            return;
        }
        let mut vital = self.broker.vitals.register("announcing its subjects");
        loop {
            tokio::time::sleep(ROUND).await;
            while vital.report(self.round().await).await.is_none() {}
        }
    }

    async fn round(&mut self) -> Result<()> {
        self.announce().await?;
        let (now, losses, hints) =
            (Instant::now(), self.broker.losses(), self.broker.topic_hints());
        let has_hint = std::mem::replace(&mut self.topic_hints, hints) != hints;
        let has_lost_data = std::mem::replace(&mut self.losses, losses) != losses;
        if has_lost_data {
            self.owners_due = now;
        }
        if has_hint || has_lost_data || self.may_get_hand_overs() {
            self.unsettled_until = now + UNSETTLED;
        }
        if self.listed_at < self.unsettled_until || now > self.listed_at + QUIET_LISTING {
            let topics = self.broker.unblock(|broker| broker.list_topics()).await?;
            let checks_owners = now >= self.owners_due;
            self.follow(topics, checks_owners).await?;
            self.join_groups()?;
            if checks_owners {
                self.owners_due = now + QUIET_LISTING;
            }
            self.listed_at = now;
        }
        Ok(())
    }

    /// Whether a sibling has other subjects, and so may hand calls over at any time.
    fn may_get_hand_overs(&self) -> bool {
        self.registry.routes().replicas.values().any(|replica| replica.requests != self.subjects)
    }
}
