//! Reading, as one replica of a service.
//!
//! The [`Consumer`] finds out which families to read and gives each to the [`Site`] of its slot.
//! There a keeper renews the leases, readers fill each [`holding`] and the [`ledger`] settles them.

mod advert;
mod foreign;
mod holding;
mod keeper;
mod ledger;
mod reader;
mod selection;
mod shards;
mod site;
mod tenancy;
mod unpack;

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use postroad_core::{
    Result, StartFrom,
    transport::{Feed, Subscriptions},
};

use crate::{
    connection::Slot,
    history,
    hub::Hub,
    names::Family,
    registry::{self, Records},
    script,
};
use advert::Advert;
use site::{Site, Source};

pub(crate) struct Consumer {
    hub: Arc<Hub>,
    wanted: Subscriptions,
    feed: Feed,
    pub advert: Advert,
    sites: Mutex<HashMap<Slot, Arc<Site>>>,
    /// The families that a site has been given.
    families: Mutex<BTreeSet<Family>>,
}

impl Consumer {
    pub fn new(hub: Arc<Hub>, wanted: Subscriptions, feed: Feed) -> Arc<Self> {
        let (sites, families) = Default::default();
        Arc::new(Self { advert: Advert::new(&wanted), hub, wanted, feed, sites, families })
    }

    pub async fn start(self: Arc<Self>) -> Result<()> {
        let hub = &self.hub;
        let records = Records::read(hub).await?;
        self.choose_positions(&records).await?;
        registry::record_subscriptions(hub, &self.wanted.events).await?;
        self.advert.renew(hub).await?;
        for source in Source::of_requests(hub, &self.wanted.requests, &self.feed) {
            // Another service may have answered what a peer's stream holds.
            if source.keys.is_foreign() {
                let call = script::call(
                    "start_at_end",
                    (source.keys.meta(), source.stream_keys()),
                    &*source.group,
                );
                hub.servers.query::<()>(source.keys.stream(), call).await?;
            }
            self.site_of(&source).add(source);
        }
        self.discover(&records).await?;
        try_join_all(self.sites().iter().map(|site| site.tend())).await?;
        // Siblings have shards to share with this replica.
        registry::ring(hub, &hub.identity.service).await?;
        self.sites().iter().for_each(Site::start);
        hub.spawn("following the Redis registry", Arc::clone(&self).keep_discovering());
        Ok(())
    }

    /// Deals with the history of each family that the service has not subscribed to before.
    async fn choose_positions(&self, records: &Records) -> Result<()> {
        let (hub, service) = (&self.hub, self.hub.identity.service.as_str());
        let families = self.wanted_families(records);
        let new = families.iter().filter(|family| !records.subscribers(family).contains(&service));
        let choices = new.map(async |family| {
            let keys = hub.names.family(family);
            // What was sent to the service is never skipped, except that in BunSane the inbox is
            // all the history that there is.
            let is_history = family.owner().is_none() || keys.is_foreign();
            if hub.identity.settings.start_from != StartFrom::Now || !is_history {
                return history::log_reach(hub, family).await;
            }
            let streams = keys.all_streams(registry::shard_count(hub, family).await?);
            let call = script::call("start_at_end", (keys.meta(), streams), service);
            Ok(hub.servers.query(keys.stream(), call).await?)
        });
        try_join_all(choices.collect::<Vec<_>>()).await.map(drop)
    }

    fn wanted_families(&self, records: &Records) -> BTreeSet<Family> {
        let (service, patterns) = (&self.hub.identity.service, &self.wanted.events);
        let known = records.families.keys().filter(|family| family.is_read_by(service, patterns));
        let named = self.hub.names.families_for(patterns).into_iter();
        named.chain(known.cloned()).chain([Family::Inbox(service.clone())]).collect()
    }

    /// Takes on the families that are new to this replica, and records those that the registry lacks.
    async fn discover(&self, records: &Records) -> Result<()> {
        for family in self.wanted_families(records) {
            if self.families.lock().insert(family.clone()) {
                let source = Source::of_events(&self.hub, family, &self.wanted, &self.feed);
                self.site_of(&source).add(source);
            }
        }
        let mut unknown = self.families.lock().clone();
        unknown.retain(|family| !records.families.contains_key(family));
        let unknown = Vec::from_iter(unknown.iter().map(|family| (family, 0)));
        Ok(registry::record_families(&self.hub, &unknown).await?)
    }

    async fn keep_discovering(self: Arc<Self>) {
        let hub = &self.hub;
        let mut vital = hub.vitals.register("the Redis registry");
        let mut changes = hub.registry.records.subscribe();
        loop {
            let records = Arc::clone(&changes.borrow_and_update());
            let round = async {
                let was_listed = self.advert.renew(hub).await?;
                let recorded = records.services.get(&hub.identity.service);
                let has_all =
                    |own: &Vec<_>| self.wanted.events.iter().all(|pattern| own.contains(pattern));
                if !was_listed || !recorded.is_some_and(has_all) {
                    registry::record_subscriptions(hub, &self.wanted.events).await?;
                }
                self.discover(&records).await
            };
            let outcome = round.await;
            self.sites().iter().for_each(Site::start);
            if vital.report(outcome).await.is_some()
                && tokio::time::timeout(keeper::tick(hub), changes.changed()).await.is_ok()
            {
                self.sites().iter().for_each(|site| site.ledger.poke.notify_one());
            }
        }
    }

    fn site_of(&self, source: &Source) -> Arc<Site> {
        let slot = self.hub.servers.slot(source.keys.stream());
        let new = || Site::new(Arc::clone(&self.hub), slot, self.feed.clone());
        Arc::clone(self.sites.lock().entry(slot).or_insert_with(new))
    }

    fn sites(&self) -> Vec<Arc<Site>> {
        self.sites.lock().values().cloned().collect()
    }

    /// Writes out what is settled, releases the rest, and removes this replica's names.
    pub async fn leave(&self) -> Result<()> {
        let left = join_all(self.sites().iter().map(|site| site.leave())).await;
        self.advert.withdraw(&self.hub).await?;
        registry::ring(&self.hub, &self.hub.identity.service).await?;
        left.into_iter().collect()
    }
}
