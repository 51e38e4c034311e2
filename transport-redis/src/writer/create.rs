//! Creating a family before its first event is written.
//!
//! Entries are added with `NOMKSTREAM`, so that no stream exists without the registry knowing.

use foldhash::HashMap;
use futures::future::join_all;
use postroad_core::{Error, ErrorKind};

use super::{Place, barrier::Reach, round::Writer};
use crate::{connection::Fault, hub::Hub, names::Family, registry, script};

impl Writer {
    pub async fn create_missing_families(&mut self, hub: &Hub) {
        let mut missing = HashMap::<Family, bool>::default();
        for write in &self.round {
            if let Place::Events(family) = &write.place
                && self.shard_of(family, write).is_none()
            {
                *missing.entry(family.clone()).or_default() |= write.key().is_some();
            }
        }
        if missing.is_empty() {
            return;
        }
        let creations =
            join_all(missing.iter().map(|(family, &is_keyed)| create(hub, family, is_keyed)));
        let created = self.meanwhile_expire(creations).await;
        for (family, outcome) in missing.into_keys().zip(created) {
            match outcome {
                Ok(Some(shards)) => drop(self.families.insert(family, shards)),
                Ok(None) => {
                    let (error, place) = (too_many(hub, &family), Place::Events(family));
                    let refused = (0..self.round.len()).filter(|&at| self.round[at].place == place);
                    self.fail(&refused.collect::<Vec<_>>(), Reach::Family, error);
                }
                Err(fault) => {
                    // Its unkeyed events must not overtake the keyed ones that wait.
                    self.families.remove(&family);
                    self.last_fault = Some(fault);
                }
            }
        }
    }
}

/// Creates the family's streams and gives its shard count, or `None` if there are too many families.
async fn create(hub: &Hub, family: &Family, is_keyed: bool) -> Result<Option<u16>, Fault> {
    let recorded = hub.registry.current().families.get(family).copied();
    if recorded.is_none() && !registry::admit(hub, family).await? {
        return Ok(None);
    }
    let keys = hub.names.family(family);
    let mut shards = match recorded.unwrap_or(0) {
        0 if is_keyed => hub.config.shards,
        recorded => recorded,
    };
    let is_lost = loop {
        let call = script::call("create", (keys.meta(), keys.all_streams(shards)), shards);
        let (stored, is_lost): (u16, bool) = hub.servers.query(keys.stream(), call).await?;
        if std::mem::replace(&mut shards, stored) == stored {
            break is_lost;
        }
    };
    if is_lost {
        hub.report_loss(format_args!("a stream of {} is gone", keys.stream()));
    }
    if recorded.unwrap_or(0) != shards {
        registry::record_families(hub, &[(family, shards)]).await?;
    }
    // This process's own readers need not wait for the next pulse.
    hub.wake.notify_one();
    Ok(Some(shards))
}

fn too_many(hub: &Hub, family: &Family) -> Error {
    let most = hub.config.max_segments;
    let error = match family {
        Family::Segment(segment) => Error::new(
            ErrorKind::InvalidSubject,
            format_args!(
                "the first segment {segment} is new, and Redis has {most} already, each with \
                 streams of its own: keep ids out of first segments, as in user.updated with the \
                 key 42, or raise the option max_segments"
            ),
        ),
        _ => Error::new(
            ErrorKind::InvalidTarget,
            format_args!(
                "the {family} is new, and Redis has {most} of its kind already: free some with \
                 `postroad service remove`, or raise the option max_segments"
            ),
        ),
    };
    error.confined()
}
