//! Which group reads the topic of a subject that several services answer.
//!
//! All its responders must be in one group, whatever their service, so that a call runs once. A
//! group for each subject would take too many clients. So the first service to claim a subject
//! becomes its owner, and any other joins the owner's group.

use std::{collections::BTreeMap, sync::Arc};

use postroad_core::{Result, SmolStr, Subject};
use rdkafka::{Message, message::BorrowedMessage};
use serde::{Deserialize, Serialize};

use crate::{
    broker::Broker,
    names::Place,
    record::Record,
    table::{Table, View},
};

/// The owner of each subject.
pub(crate) type Owners = BTreeMap<Subject, SmolStr>;

#[derive(Serialize, Deserialize)]
struct Claim {
    v: u32,
    service: SmolStr,
}

impl View for Owners {
    fn apply(&mut self, record: &BorrowedMessage<'_>, _: &str) {
        let subject = record.key().and_then(|key| str::from_utf8(key).ok()?.parse().ok());
        let claim = record.payload().and_then(|json| serde_json::from_slice(json).ok());
        if let (Some(subject), Some(Claim { service, .. })) = (subject, claim) {
            self.entry(subject).or_insert(service);
        }
    }
}

/// Finds the owners of these subjects. One that has none gets the `proposed` owner, unless another
/// replica's proposal reaches the broker first.
pub(crate) async fn agree(broker: &Arc<Broker>, proposed: Owners) -> Result<Owners> {
    if proposed.is_empty() || broker.format.has_topic_per_subject() {
        return Ok(proposed);
    }
    let table = Table::<Owners>::new(broker, Place::RequestOwners);
    loop {
        table.catch_up().await?;
        let mut owners = table.view().clone();
        owners.retain(|subject, _| proposed.contains_key(subject));
        if owners.len() == proposed.len() {
            return Ok(owners);
        }
        let unowned = proposed.iter().filter(|(subject, _)| !owners.contains_key(*subject));
        let claims = unowned.map(|(subject, service)| {
            let claim = serde_json::to_vec(&Claim { v: 1, service: service.clone() });
            Record::entry(subject.to_string(), claim.ok().map(Into::into))
        });
        table.write(claims.collect()).await?;
    }
}
