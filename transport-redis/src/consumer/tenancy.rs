//! A replica's lease on one source: the commands that renew and end it, and acting on their answers.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use postroad_core::Result;
use redis::{Cmd, Value};
use tokio::time::Instant;

use super::{
    holding::Holding,
    shards::{Census, Shards},
    site::{Site, Source},
};
use crate::{connection::parse, expiry, script};

/// This replica's hold on one source.
pub(super) struct Tenancy {
    pub source: Arc<Source>,
    /// One for each of the source's streams, once the first renewal has succeeded.
    pub holdings: Vec<Arc<Holding>>,
    pub shards: Shards,
    /// How many events were ever written to the family, as Redis last said.
    written: u64,
}

/// What Redis answers to a renewal.
pub(super) struct Renewal {
    pub now: u64,
    /// Whether the lease still stood.
    was_live: bool,
    has_new_group: bool,
    has_new_stream: bool,
    /// Whether more of this replica's entries are to be kept from seeming idle to peers.
    is_unfinished: bool,
    written: u64,
    /// The positions of the streams with entries to adopt.
    orphaned: Vec<usize>,
    pub census: Census,
}

impl Renewal {
    pub fn parse(reply: Value) -> Result<Self> {
        let (
            now,
            was_live,
            has_new_group,
            has_new_stream,
            is_unfinished,
            written,
            orphaned,
            count,
            staying,
            owners,
        ) = parse(reply)?;
        let census = Census { count, staying, owners };
        Ok(Self {
            now,
            was_live,
            has_new_group,
            has_new_stream,
            is_unfinished,
            written,
            orphaned,
            census,
        })
    }
}

impl Tenancy {
    pub fn new(source: Source) -> Self {
        Self {
            source: Arc::new(source),
            holdings: Vec::new(),
            shards: Shards::default(),
            written: 0,
        }
    }

    /// Releases what this replica has in the streams that all replicas read.
    pub fn farewell(&self, site: &Site) -> Cmd {
        let (source, class) = (&self.source, self.source.class());
        let keys = (source.keys.replicas(&source.group), source.stream_keys());
        script::call("leave", keys, (site.consumer(class), &*source.group, site.lease_epoch(class)))
    }

    /// Puts the released entries of a BunSane inbox where BunSane reads.
    pub fn hand_back(&self) -> Option<Cmd> {
        let Source { keys, group, .. } = &*self.source;
        let records = (keys.replicas(group), keys.progress(group));
        keys.is_foreign()
            .then(|| script::call("hand_back", (records, keys.stream()), group.as_str()))
    }

    fn all_holdings(&self) -> impl Iterator<Item = &Arc<Holding>> {
        self.holdings.iter().chain(self.shards.holdings())
    }

    pub fn renewal(&self, site: &Site, is_stopping: bool) -> Cmd {
        let Source { keys, group, family, .. } = &*self.source;
        let lease = site.hub.identity.settings.lease.as_millis() as u64;
        let claim_idle = site.hub.claim_idle_millis(keys);
        let recorded =
            family.as_ref().and_then(|own| site.hub.registry.current().families.get(own).copied());
        let shards = match self.shards.count() {
            0 => recorded.unwrap_or(0),
            known => known,
        };
        script::call(
            "tend",
            (keys.replicas(group), keys.owners(group), keys.meta(), self.source.stream_keys()),
            (
                site.consumer(self.source.class()),
                group.as_str(),
                lease,
                is_stopping,
                shards,
                claim_idle,
            ),
        )
    }

    pub fn renewed(&mut self, site: &Site, until: Instant, renewal: &Renewal) {
        let Renewal { was_live, has_new_group, has_new_stream, written, ref orphaned, .. } =
            *renewal;
        let (source, written_before) =
            (&self.source, std::mem::replace(&mut self.written, written));
        if has_new_group && !self.holdings.is_empty() {
            site.hub.report_loss(format_args!("a group on {} is gone", source.keys.stream()));
        } else if has_new_stream && written > 0 {
            site.hub.report_loss(format_args!("{} is gone", source.keys.stream()));
        } else if written < written_before {
            site.hub
                .report_loss(format_args!("{} is back at an earlier state", source.keys.stream()));
        }
        if renewal.is_unfinished {
            site.ledger.poke.notify_one();
        }
        if source.family.is_none() {
            let records =
                [source.keys.replicas(&source.group), source.keys.progress(&source.group)];
            let own_streams =
                if source.keys.is_foreign() { Vec::new() } else { source.stream_keys() };
            for key in records.iter().map(String::as_str).chain(own_streams) {
                site.hub.expiries.extend(key, expiry::REQUESTS);
            }
        }
        if !was_live || has_new_group {
            self.all_holdings().for_each(|holding| holding.lease.revoke());
        }
        let is_intact =
            self.holdings.iter().filter(|holding| !holding.lease.renew(until)).count() == 0;
        if !is_intact {
            tracing::warn!(
                "the lease on {} was lost, so its work is cancelled",
                source.keys.stream()
            );
            self.holdings.drain(..).for_each(|holding| holding.lease.revoke());
            site.note_lost_lease(source.class());
        }
        if self.holdings.is_empty() {
            self.holdings.extend(source.streams.iter().map(|(key, lane)| {
                let lease = site.feed.lease();
                lease.renew(until);
                Holding::new(source, Arc::clone(key), lane.clone(), lease, &site.ledger)
            }));
        }
        for holding in orphaned.iter().filter_map(|&position| self.holdings.get(position)) {
            holding.has_orphans.store(true, SeqCst);
        }
        self.all_holdings().for_each(|holding| holding.note_partly_done());
    }
}
