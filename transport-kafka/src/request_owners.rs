//! Which group reads the calls to each subject.
//!
//! All responders of a subject must be in one group, whatever their service, so that a call runs
//! once. A group for each subject would take too many clients. So the first service to serve a
//! subject becomes its owner, and any other joins the owner's group.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::try_join_all;
use postroad_core::{Result, SmolStr, Subject};
use rdkafka::Message;
use serde::{Deserialize, Serialize};

use crate::{broker::Broker, names::Place, record::Record, scan::Scan};

/// The owner of each subject.
pub(crate) type Owners = BTreeMap<Subject, SmolStr>;

#[derive(Serialize, Deserialize)]
struct Claim {
    v: u32,
    service: SmolStr,
}

/// Finds the owners of these subjects. One that has none gets the `proposed` owner, unless another
/// replica's proposal reaches the broker first.
pub(crate) async fn agree(broker: &Arc<Broker>, proposed: &Owners) -> Result<Owners> {
    if proposed.is_empty() || !broker.format.shares_request_groups() {
        return Ok(proposed.clone());
    }
    let mut log = broker.unblock(|broker| Log::open(broker)).await?;
    loop {
        log = broker.unblock(|broker| log.read_on(broker)).await?;
        let (known, unowned): (Vec<_>, Vec<_>) =
            proposed.iter().partition(|(subject, _)| log.owners.contains_key(*subject));
        if unowned.is_empty() {
            return Ok(known.iter().filter_map(|(own, _)| log.owners.remove_entry(*own)).collect());
        }
        let claims = unowned.into_iter().map(|(subject, service)| {
            let claim = serde_json::to_vec(&Claim { v: 1, service: service.clone() });
            broker.write(
                Place::RequestOwners,
                Record::entry(subject.to_string(), claim.ok().map(Into::into)),
            )
        });
        try_join_all(claims).await?;
    }
}

/// The topic of claims, as far as it has been read.
struct Log {
    scan: Scan,
    owners: Owners,
}

impl Log {
    fn open(broker: &Broker) -> Result<Self> {
        broker.ensure(&[Place::RequestOwners])?;
        let scan = Scan::new(broker, &broker.format.topic(&Place::RequestOwners))?;
        Ok(Self { scan, owners: Owners::new() })
    }

    fn read_on(mut self, broker: &Broker) -> Result<Self> {
        let end = self.scan.end(broker)?;
        if end < self.scan.position() {
            return Err(crate::client::unavailable(
                "read the subjects' owners",
                "their topic is new",
            ));
        }
        while let Some(record) = self.scan.next_before(end)? {
            let subject = record.key().and_then(|key| str::from_utf8(key).ok()?.parse().ok());
            let claim = record.payload().and_then(|json| serde_json::from_slice(json).ok());
            if let (Some(subject), Some(Claim { service, .. })) = (subject, claim) {
                self.owners.entry(subject).or_insert(service);
            }
        }
        Ok(self)
    }
}
