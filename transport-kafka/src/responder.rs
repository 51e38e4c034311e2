//! The groups in which a replica reads calls: one for each owner of its subjects.

use std::{collections::BTreeMap, sync::Arc};

use postroad_core::{Result, SmolStr, Subject, transport::Feed};
use tokio::sync::watch;

use crate::{
    broker::{Broker, Listing},
    group::{Begin, Group, Plan, Sharing, Source, Sources, update_sources},
    names::Place,
    record::Content,
    request_owners::{self, Owners},
};

pub(crate) struct Responder {
    broker: Arc<Broker>,
    owners: Owners,
    by_owner: BTreeMap<SmolStr, Share>,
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
        let owners = subjects.iter().map(own).collect();
        Self { broker: Arc::clone(broker), owners, by_owner: BTreeMap::new(), begin: Begin::Oldest }
    }

    /// The topics of its subjects.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        let (format, service) = (&self.broker.format, &self.broker.identity.service);
        self.owners.keys().flat_map(|subject| format.request_places(subject, service))
    }

    /// Finds the subjects' owners. A broker that has lost them is told those that it had.
    pub async fn find_owners(&mut self) -> Result<()> {
        self.owners = request_owners::agree(&self.broker, &self.owners).await?;
        self.by_owner.values_mut().for_each(|share| share.places.clear());
        for place in self.places().collect::<Vec<_>>() {
            let Place::Requests(subject, target) = &place else { continue };
            let Some(owner) = target.as_ref().or(self.owners.get(subject)) else { continue };
            self.by_owner.entry(owner.clone()).or_default().places.push(place);
        }
        Ok(())
    }

    /// Tells each group which of `topics` to read.
    pub fn publish(&self, topics: &Listing) {
        let format = &*self.broker.format;
        for Share { places, sources, .. } in self.by_owner.values() {
            let found = places.iter().filter_map(|place| {
                let Place::Requests(subject, _) = place else { return None };
                let (name, content) = (format.topic(place), Content::Requests(subject.clone()));
                let partitions = *topics.get(&name)?;
                Some((name, Source { partitions, content, begin: self.begin, is_serial: false }))
            });
            update_sources(sources, found.collect(), places, format);
        }
    }

    /// Joins the groups that it is not in yet, and adds them to `groups`.
    pub fn join_groups(&mut self, feed: &Feed, groups: &mut Vec<Group>) -> Result<()> {
        for (owner, share) in self.by_owner.iter_mut().filter(|(_, share)| !share.is_joined) {
            let plan = Plan {
                name: self.broker.format.names().request_group(owner),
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
