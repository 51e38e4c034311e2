//! The groups in which a replica reads calls: one for each home of its subjects.

use std::{collections::BTreeMap, sync::Arc};

use postroad_core::{Result, SmolStr, Subject, transport::Feed};
use tokio::sync::watch;

use crate::{
    broker::{Broker, Listing},
    group::{Begin, Group, Plan, Sharing, Source, Sources, update_sources},
    homes::{self, Homes},
    names::Place,
    wire::Content,
};

pub(crate) struct Responder {
    broker: Arc<Broker>,
    homes: Homes,
    by_home: BTreeMap<SmolStr, Share>,
    /// Where a new group begins.
    pub begin: Begin,
}

/// What is read in one group.
#[derive(Default)]
struct Share {
    places: Vec<Place>,
    sources: watch::Sender<Sources>,
    is_joined: bool,
}

impl Responder {
    pub fn new(broker: &Arc<Broker>, subjects: &[Subject]) -> Self {
        let own = |subject: &Subject| (subject.clone(), broker.identity.service.clone());
        let homes = subjects.iter().map(own).collect();
        Self { broker: Arc::clone(broker), homes, by_home: BTreeMap::new(), begin: Begin::Oldest }
    }

    /// The topics of its subjects.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        let (names, service) = (&self.broker.wire.names, &self.broker.identity.service);
        self.homes.keys().flat_map(|subject| names.served_requests(subject, service))
    }

    /// Finds the subjects' homes. A broker that has lost them is told those that it had.
    pub async fn find_homes(&mut self) -> Result<()> {
        self.homes = homes::agree(&self.broker, &self.homes).await?;
        self.by_home.values_mut().for_each(|share| share.places.clear());
        for place in self.places().collect::<Vec<_>>() {
            let Place::Requests(subject, target) = &place else { continue };
            let Some(home) = target.as_ref().or(self.homes.get(subject)) else { continue };
            self.by_home.entry(home.clone()).or_default().places.push(place);
        }
        Ok(())
    }

    /// Tells each group which of `topics` to read.
    pub fn publish(&self, topics: &Listing) {
        let names = &self.broker.wire.names;
        for Share { places, sources, .. } in self.by_home.values() {
            let found = places.iter().filter_map(|place| {
                let Place::Requests(subject, _) = place else { return None };
                let (name, content) = (names.topic(place), Content::Requests(subject.clone()));
                let partitions = *topics.get(&name)?;
                Some((name, Source { partitions, content, begin: self.begin, is_serial: false }))
            });
            update_sources(sources, found.collect(), places, names);
        }
    }

    /// Joins the groups that it is not in yet, and adds them to `groups`.
    pub fn join_groups(&mut self, feed: &Feed, groups: &mut Vec<Group>) -> Result<()> {
        for (home, share) in self.by_home.iter_mut().filter(|(_, share)| !share.is_joined) {
            let plan = Plan {
                name: self.broker.wire.names.request_group(home),
                sharing: Sharing::Calls,
                required: share.places.clone(),
                sources: share.sources.subscribe(),
                registry: None,
            };
            groups.push(Group::join(&self.broker, feed, plan)?);
            share.is_joined = true;
        }
        Ok(())
    }
}
