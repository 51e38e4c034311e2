//! Which group reads the calls to each subject.
//!
//! All responders of a subject must be in one group, whatever their service, so that a call runs
//! once. A group for each subject would take too many clients. So the first service to serve a
//! subject is its home, and any other joins that service's group.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::try_join_all;
use postroad_core::{Result, SmolStr, Subject};
use rdkafka::Message;
use serde::{Deserialize, Serialize};

use crate::{broker::Broker, names::Place, scan::Scan, wire::Record};

/// The home of each subject.
pub(crate) type Homes = BTreeMap<Subject, SmolStr>;

#[derive(Serialize, Deserialize)]
struct Claim {
    v: u32,
    service: SmolStr,
}

/// The homes of these subjects. One that has none gets the `proposed`, unless another replica's
/// proposal reaches the broker first.
pub(crate) async fn agree(broker: &Arc<Broker>, proposed: &Homes) -> Result<Homes> {
    // In a fleet each service has a group of its own, as Asena's do.
    if proposed.is_empty() || broker.wire.asena.is_some() {
        return Ok(proposed.clone());
    }
    let mut log = broker.unblock(|broker| Log::open(broker)).await?;
    loop {
        log = broker.unblock(|broker| log.read_on(broker)).await?;
        let (known, homeless): (Vec<_>, Vec<_>) =
            proposed.iter().partition(|(subject, _)| log.homes.contains_key(*subject));
        if homeless.is_empty() {
            return Ok(known.iter().filter_map(|(own, _)| log.homes.remove_entry(*own)).collect());
        }
        let claims = homeless.into_iter().map(|(subject, service)| {
            let claim = serde_json::to_vec(&Claim { v: 1, service: service.clone() });
            broker
                .write(Place::Homes, Record::entry(subject.to_string(), claim.ok().map(Into::into)))
        });
        try_join_all(claims).await?;
    }
}

/// The topic of claims, as far as it has been read.
struct Log {
    scan: Scan,
    homes: Homes,
}

impl Log {
    fn open(broker: &Broker) -> Result<Self> {
        broker.ensure(&[Place::Homes])?;
        let scan = Scan::new(broker, &broker.wire.names.topic(&Place::Homes))?;
        Ok(Self { scan, homes: Homes::new() })
    }

    fn read_on(mut self, broker: &Broker) -> Result<Self> {
        let end = self.scan.end(broker)?;
        if end < self.scan.position() {
            return Err(crate::client::unavailable(
                "read the subjects' homes",
                "their topic is new",
            ));
        }
        while let Some(record) = self.scan.next_before(end)? {
            let subject = record.key().and_then(|key| str::from_utf8(key).ok()?.parse().ok());
            let claim = record.payload().and_then(|json| serde_json::from_slice(json).ok());
            if let (Some(subject), Some(Claim { service, .. })) = (subject, claim) {
                self.homes.entry(subject).or_insert(service);
            }
        }
        Ok(self)
    }
}
