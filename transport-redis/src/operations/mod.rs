//! The operations for people.

mod backlog;
mod peers;
mod status;
mod tail;

use std::sync::Arc;

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use postroad_core::{
    Envelope, Pattern, Result, SmolStr,
    transport::{Operations, ServiceStatus, StoredDeadLetter},
};

use crate::{
    RedisTransport,
    connection::{Purpose, Slot, command},
    dialect::letters,
    hub::Hub,
    names::Family,
    registry::{self, Records, Registry, Routes, subscription_field},
    script,
    wire::{self, EntryId},
};
pub(crate) use backlog::Counted;
use peers::Replay;

/// Entries read at a time. One may hold a megabyte.
const PAGE: usize = 16;

#[async_trait]
impl Operations for RedisTransport {
    async fn status(&self, service: Option<&str>) -> Result<Vec<ServiceStatus>> {
        status::of_services(self.hub()?, service).await
    }

    async fn is_unknown_target(&self, service: &str) -> Result<bool> {
        let hub = self.hub()?;
        // A TypeScript service records nothing.
        if hub.peer().is_some() {
            return Ok(false);
        }
        let [subscriptions, families] =
            ["subscriptions", "families"].map(|part| hub.names.registry(part));
        let inbox = Family::Inbox(service.into()).to_string();
        let questions =
            [command!("HEXISTS", &subscriptions, service), command!("HEXISTS", families, inbox)];
        let (has_listened, has_inbox): (bool, bool) =
            hub.servers.query_all(hub.servers.slot(&subscriptions), questions).await?;
        Ok(has_inbox && !has_listened)
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        tail::follow(Arc::clone(self.hub()?), pattern.clone()).await
    }

    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let hub = Arc::clone(self.hub()?);
        let key = hub.names.dead_letters(service);
        let (last, service) = (last_id(&hub, &key).await?, SmolStr::new(service));
        let pages = stream::try_unfold(EntryId::default(), move |first| {
            let (hub, key, service) = (Arc::clone(&hub), key.clone(), service.clone());
            async move {
                let page = command!("XRANGE", &key, first, last, "COUNT", PAGE);
                let entries =
                    wire::entries(hub.servers.query_for(Purpose::Transfers, &key, page).await?);
                let Some(next) = entries.last().map(|entry| entry.id.next()) else {
                    return Result::<_>::Ok(None);
                };
                let letters = entries.into_iter().filter_map(move |entry| {
                    let letter = match hub.dialect() {
                        None => wire::decode_dead_letter(&entry, &key),
                        Some(dialect) => letters::read(dialect, &entry, &service)?,
                    };
                    Some(Ok(StoredDeadLetter::new(letter, entry.id.to_string())))
                });
                Ok(Some((stream::iter(letters), next)))
            }
        });
        Ok(pages.try_flatten().boxed())
    }

    async fn replay(&self, event: &Envelope, position: &str) -> Result<bool> {
        let hub = self.hub()?;
        match peers::replay(hub, event, position).await? {
            Replay::Emit => Ok(false),
            Replay::Inbox => {
                self.add_event(hub.names.family_of(event), event.clone(), None)?.await.map(|_| true)
            }
            Replay::Done => Ok(true),
        }
    }

    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()> {
        let hub = self.hub()?;
        let key = hub.names.dead_letters(service);
        let deletions: Vec<_> =
            positions.chunks(1000).map(|ids| command!("XDEL", &key, ids)).collect();
        Ok(hub.servers.query_all(hub.servers.slot(&key), deletions).await?)
    }

    async fn remove_service(&self, service: &str, pattern: Option<&Pattern>) -> Result<()> {
        let hub = self.hub()?;
        let records = Records::read(hub).await?;
        let patterns = records.services.get(service).cloned().unwrap_or_default();
        let (removed, kept): (Vec<_>, Vec<_>) =
            patterns.into_iter().partition(|own| pattern.is_none_or(|pattern| pattern == own));
        if pattern.is_none() {
            peers::check_none_may_run(hub, service).await?;
        }
        let mut released = Vec::new();
        for family in records.families.keys() {
            let stays = pattern.is_some() && family.is_read_by(service, &kept);
            if family.is_read_by(service, &removed) && !stays {
                released.extend(forget(hub, family, service).await?.then_some(family));
            }
        }
        // A TypeScript service has no patterns on record.
        for (_, family) in peers::services(hub).await?.iter().filter(|(own, _)| own == service) {
            if pattern.is_none() {
                forget(hub, family, service).await?;
            }
        }
        // Last, so that a removal that is cut short can be run again.
        let whole = pattern.is_none().then_some(None);
        let fields =
            removed.iter().map(Some).chain(whole).map(|own| subscription_field(service, own));
        let key = hub.names.registry("subscriptions");
        let mut removals: Vec<_> = fields.map(|field| command!("HDEL", &key, field)).collect();
        if pattern.is_none() {
            removals.push(command!("DEL", &Routes::keys(hub, service)));
        }
        hub.servers.query_all::<()>(hub.servers.slot(&key), removals).await?;
        registry::ring(hub, Registry::BELL).await?;

        hub.registry.records.send_replace(Arc::new(Records::read(hub).await?));
        released.into_iter().for_each(|family| hub.trimmer.settled(family));
        hub.trimmer.trim_active(hub).await;
        Ok(())
    }

    async fn remove_namespace(&self) -> Result<()> {
        let hub = self.hub()?;
        hub.trimmer.forget_all();
        hub.expiries.forget_all();
        for slot in hub.servers.one_slot_each().await? {
            let mut cursor = Some(0);
            while let Some(at) = cursor {
                let keys;
                (cursor, keys) = scan(hub, slot, at, hub.names.glob()).await?;
                let deletions: Vec<_> = keys.iter().map(|key| command!("UNLINK", key)).collect();
                hub.servers.query_all::<()>(slot, deletions).await?;
            }
        }
        Ok(())
    }
}

/// One page of the keys that match, and where the next begins.
async fn scan(
    hub: &Hub,
    slot: Slot,
    cursor: u64,
    matching: impl redis::ToRedisArgs,
) -> Result<(Option<u64>, Vec<Vec<u8>>)> {
    let scan = command!("SCAN", cursor, "COUNT", 1000, "MATCH", matching);
    let ((next, keys),): ((u64, _),) = hub.servers.query_all(slot, [scan]).await?;
    Ok(((next != 0).then_some(next), keys))
}

/// Removes the service's groups from a family, or the whole family if it is the service's own.
/// Returns whether the family is still there.
async fn forget(hub: &Hub, family: &Family, service: &str) -> Result<bool> {
    let keys = hub.names.family(family);
    let streams = keys.all_streams(registry::shard_count(hub, family).await?);
    // With a TypeScript replica in it, the group is not ours to remove.
    if keys.is_foreign() && peers::may_run(hub, service, family).await? {
        return Ok(true);
    }
    let records = (keys.replicas(service), keys.owners(service), keys.progress(service));
    hub.servers
        .query::<()>(keys.stream(), script::call("forget", (records, &streams), service))
        .await?;
    if matches!(family, Family::Segment(_)) || keys.is_foreign() {
        return Ok(true);
    }
    hub.servers
        .query::<()>(keys.stream(), command!("UNLINK", keys.meta(), keys.marks(), streams))
        .await?;
    let families = hub.names.registry("families");
    hub.servers.query::<()>(&families, command!("HDEL", &families, family.to_string())).await?;
    Ok(false)
}

/// The id of the stream's newest entry, or the lowest id if it has none.
async fn last_id(hub: &Hub, key: &str) -> Result<EntryId> {
    let read = command!("XREVRANGE", key, "+", "-", "COUNT", 1);
    let newest = hub.servers.query_for(Purpose::Transfers, key, read).await?;
    Ok(wire::entries(newest).first().map(|entry| entry.id).unwrap_or_default())
}
