//! Packing a round's messages into entries, for streams that exist.

use foldhash::HashMap;
use futures::future::join_all;
use postroad_core::Result;
use redis::{Cmd, Pipeline};

use super::{Place, Write, round::Writer};
use crate::{
    connection::{Slot, command},
    hub::Hub,
    names::{Family, shard_of},
    registry,
    replies::REPLY_EXPIRY_MILLIS,
    script,
    wire::{self, Batch},
};

const MOST_ENTRY_BYTES: usize = 64 * 1024;

/// An entry of this round.
pub(super) struct Packed {
    /// Tells the streams of a round apart.
    pub stream: usize,
    /// Positions in the round.
    pub writes: Vec<usize>,
    pub bytes: usize,
    /// The position of its `XADD` in the pipeline.
    pub command: usize,
}

/// What goes to one slot.
#[derive(Default)]
pub(super) struct Parcel {
    pub pipeline: Pipeline,
    pub entries: Vec<Packed>,
}

impl Writer {
    /// Entries are added with `NOMKSTREAM`, so that no stream exists without the registry knowing.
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
        for (family, shards) in missing.into_keys().zip(created) {
            match shards {
                Ok(shards) => drop(self.families.insert(family, shards)),
                Err(error) => {
                    // Its unkeyed events must not overtake the keyed ones that wait.
                    self.families.remove(&family);
                    self.last_fault = Some(error.message().into());
                }
            }
        }
    }

    /// The write's shard and the count, or `None` if its stream is not known to exist.
    fn shard_of(&self, family: &Family, write: &Write) -> Option<Option<(u16, u16)>> {
        match (*self.families.get(family)?, write.key()) {
            (_, None) => Some(None),
            (0, Some(_)) => None,
            (shards, Some(key)) => Some(Some((shard_of(key, shards), shards))),
        }
    }

    pub fn pack(&mut self) -> HashMap<Slot, Parcel> {
        let mut by_stream = HashMap::<_, Vec<usize>>::default();
        for (position, write) in self.round.iter().enumerate().filter(|(_, write)| !write.has_ended)
        {
            let shard = match &write.place {
                Place::Events(family) => self.shard_of(family, write),
                _ => Some(None),
            };
            if let Some(shard) = shard {
                by_stream.entry((&write.place, shard)).or_default().push(position);
            }
        }
        let mut parcels = HashMap::<Slot, Parcel>::default();
        for (stream, ((place, shard), positions)) in by_stream.into_iter().enumerate() {
            let key = key_of(&self.hub, place, shard);
            let parcel = parcels.entry(self.hub.servers.slot(&key)).or_default();
            let mut positions = positions.into_iter().peekable();
            while let Some(&first) = positions.peek() {
                if let Some(alone) = &self.round[first].alone {
                    let (bytes, command) = (self.round[first].size(), parcel.pipeline.len());
                    let writes = Vec::from_iter(positions.next());
                    parcel.entries.push(Packed { stream, writes, bytes, command });
                    parcel.pipeline.add_command(Cmd::clone(alone));
                    continue;
                }
                self.batch.clear();
                let mut writes = Vec::with_capacity(positions.len().min(self.hub.config.batch));
                while let Some(position) = positions.next_if(|&next| {
                    let fits =
                        self.batch.bytes().len() + self.round[next].size() <= MOST_ENTRY_BYTES;
                    self.batch.count() == 0 || (fits && self.batch.count() < self.hub.config.batch)
                }) {
                    self.round[position].encode(&mut self.batch);
                    writes.push(position);
                }
                let (bytes, command) = (self.batch.bytes().len(), parcel.pipeline.len());
                parcel.entries.push(Packed { stream, writes, bytes, command });
                parcel.pipeline.add_command(add_entry(&self.hub, place, &key, &self.batch));
            }
            if matches!(place, Place::Replies(_)) && !self.hub.publishes_replies() {
                parcel.pipeline.add_command(command!("PEXPIRE", &key, REPLY_EXPIRY_MILLIS));
            }
        }
        if let replicas @ 1.. = self.replicas_needed() {
            let limit = self.hub.identity.settings.publish_timeout.as_millis() as u64 / 2 + 1;
            for parcel in parcels.values_mut() {
                parcel.pipeline.add_command(command!("WAIT", replicas, limit));
            }
        }
        parcels
    }
}

/// Creates the family's streams, and gives its shard count.
async fn create(hub: &Hub, family: &Family, is_keyed: bool) -> Result<u16> {
    let shards =
        registry::shard_count(hub, family, if is_keyed { hub.config.shards } else { 0 }).await?;
    let keys = hub.names.family(family);
    let call = script::call("create", (keys.meta(), keys.all_streams(shards)), None::<u8>);
    hub.servers.query::<()>(keys.stream(), call).await?;
    registry::record_families(hub, &[(family, shards)]).await?;
    // This process's own readers need not wait for the next pulse.
    hub.wake.notify_one();
    Ok(shards)
}

fn key_of(hub: &Hub, place: &Place, shard: Option<(u16, u16)>) -> String {
    match (place, shard) {
        (Place::Events(family), Some((shard, of))) => hub.names.family(family).shard(shard, of),
        (Place::Events(family), None) => hub.names.family(family).stream().into(),
        (Place::Requests(subject, target), _) => hub.names.requests(subject, target.as_deref()),
        (Place::Replies(replica), _) => hub.names.replies(replica),
    }
}

fn add_entry(hub: &Hub, place: &Place, key: &str, batch: &Batch) -> Cmd {
    let mut command = Cmd::with_capacity(10, key.len() + batch.bytes().len() + 80);
    command.arg("XADD").arg(key).arg((!matches!(place, Place::Replies(_))).then_some("NOMKSTREAM"));
    command.arg("*").arg(wire::BATCH).arg(batch.bytes());
    if matches!(place, Place::Requests(..)) {
        command.arg(wire::REPLY_TO).arg(&*hub.identity.replica);
        // Each node of a cluster has a clock of its own.
        command.arg(
            hub.clock.now().filter(|_| !hub.servers.is_cluster()).map(|now| (wire::SENT_AT, now)),
        );
    }
    command
}
