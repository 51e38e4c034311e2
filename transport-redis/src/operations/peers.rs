//! The operations' view of a fleet's TypeScript services, which record nothing in the registry.

use std::collections::{BTreeSet, HashMap};

use postroad_core::{Envelope, Error, ErrorKind, Result, SmolStr, check_name};

use super::scan;
use crate::{
    connection::command,
    dialect::{System, letters},
    hub::Hub,
    names::Family,
    registry::{Records, Routes},
    script, server_check, wire,
};

/// The services that the peers' streams show, each with the family that it reads.
pub(super) async fn services(hub: &Hub) -> Result<BTreeSet<(SmolStr, Family)>> {
    let Some(dialect) = &hub.config.dialect else { return Ok(BTreeSet::new()) };
    let mut found = BTreeSet::new();
    if dialect.system == System::Asena {
        let groups = groups(hub, &Family::Fleet).await?;
        found.extend(groups.into_iter().map(|group| (group.into(), Family::Fleet)));
    } else {
        let literal: String = dialect.prefix.chars().flat_map(|c| ['\\', c]).collect();
        let mut cursor = Some(0);
        while let Some(at) = cursor {
            let streams;
            (cursor, streams) = scan(hub, 0, at, (literal.clone() + "*", "TYPE", "stream")).await?;
            let apps = streams.iter().filter_map(|key| key.get(dialect.prefix.len()..));
            for app in apps.filter_map(|app| str::from_utf8(app).ok()) {
                let inbox = Family::Inbox(app.into());
                // Its group tells an app such as `prod:orders` from a stream of dead letters.
                if check_name("service name", app).is_ok() || has_group(hub, app, &inbox).await? {
                    found.insert((app.into(), inbox));
                }
            }
        }
    }
    Ok(found)
}

async fn groups(hub: &Hub, family: &Family) -> Result<Vec<String>> {
    let keys = hub.names.family(family);
    Ok(hub.servers.query(keys.stream(), script::call("groups", keys.stream(), None::<u8>)).await?)
}

async fn has_group(hub: &Hub, service: &str, family: &Family) -> Result<bool> {
    Ok(groups(hub, family).await?.iter().any(|group| group == service))
}

/// The TypeScript consumers that have lately read `family` for `service`.
pub(super) async fn replicas(hub: &Hub, service: &str, family: &Family) -> Result<Vec<String>> {
    let keys = hub.names.family(family);
    let call = script::call("peers", keys.stream(), (service, hub.claim_idle_millis(&keys)));
    Ok(hub.servers.query(keys.stream(), call).await?)
}

/// Whether the service's group in `family` is one that an idle TypeScript replica could read unseen.
/// Before 7.2, Redis notes a consumer only when it gets entries.
async fn is_unsure(hub: &Hub, service: &str, family: &Family) -> Result<bool> {
    let info =
        hub.servers.query(hub.names.family(family).stream(), command!("INFO", "server")).await;
    let hides_idle_readers = info.map_or(true, |info| server_check::is_older_than(&info, 7, 2));
    Ok(hides_idle_readers && has_group(hub, service, family).await?)
}

/// Whether a TypeScript replica of `service` reads `family`, or may do so.
pub(super) async fn may_run(hub: &Hub, service: &str, family: &Family) -> Result<bool> {
    Ok(!replicas(hub, service, family).await?.is_empty() || is_unsure(hub, service, family).await?)
}

/// Refuses the removal of a service where its TypeScript replicas cannot be seen.
pub(super) async fn check_none_may_run(hub: &Hub, service: &str) -> Result<()> {
    let family = match hub.system() {
        Some(System::BunSane) => Family::Inbox(service.into()),
        Some(System::Asena) => Family::Fleet,
        None => return Ok(()),
    };
    if !is_unsure(hub, service, &family).await? {
        return Ok(());
    }
    let keys = hub.names.family(&family);
    let why = format_args!(
        "a TypeScript replica of {service} may be running, since Redis before 7.2 does not show an \
         idle one: if you are sure that none is, run XGROUP DESTROY {} {service} first",
        keys.stream()
    );
    Err(Error::new(ErrorKind::Unsupported, why))
}

/// How many letters each service has, where all share one stream.
pub(super) async fn shared_letters(hub: &Hub) -> Result<Option<HashMap<String, u64>>> {
    if hub.system() != Some(System::Asena) {
        return Ok(None);
    }
    let key = hub.names.dead_letters("");
    let (mut counts, mut after) = (HashMap::new(), Some("0-0".to_owned()));
    while let Some(id) = after {
        let call = script::call("values_after", &key, (id, letters::ORIGIN_GROUP));
        let groups: Vec<Vec<u8>>;
        (after, groups) = hub.servers.query(&key, call).await?;
        for group in groups {
            *counts.entry(String::from_utf8_lossy(&group).into_owned()).or_default() += 1;
        }
    }
    Ok(Some(counts))
}

/// What becomes of a dead letter that is replayed.
pub(super) enum Replay {
    /// It is emitted to its service, like any event.
    Emit,
    /// It goes to the inbox that only Postroad's replicas read.
    Inbox,
    Done,
}

pub(super) async fn replay(hub: &Hub, event: &Envelope, position: &str) -> Result<Replay> {
    let (Some((system, peer)), Some(service)) = (hub.dialect(), &event.target) else {
        return Ok(Replay::Emit);
    };
    let key = hub.names.dead_letters(service);
    let stored = hub.servers.query(&key, command!("XRANGE", &key, position, position)).await?;
    // Someone else has replayed or purged it meanwhile.
    let Some(letter) = wire::entries(stored).pop() else { return Ok(Replay::Done) };
    let original = letters::original(system, &letter);
    if let Some(fault) = peer.replay_fault(&original) {
        return Err(fault);
    }
    if system == System::BunSane {
        return Ok(Replay::Emit);
    }

    // Written to Asena's stream again, the event would reach every service.
    let is_ours = Records::read(hub).await?.services.contains_key(service);
    if is_ours && (event.handler.is_some() || !Routes::read(hub, service, &[]).await?.is_empty()) {
        return Ok(Replay::Inbox);
    }
    let stream = hub.names.family(&Family::Fleet).stream().to_owned();
    let reopen = script::call("reopen", &stream, (service.as_str(), original.id));
    let is_from_fleet = letter.text(letters::ORIGIN_STREAM) == Some(&stream);
    if is_from_fleet && hub.servers.query(&stream, reopen).await? {
        return Ok(Replay::Done);
    }
    let why = format_args!(
        "Asena cannot send to {service} alone, and {stream} no longer has the event or the group"
    );
    if is_ours { Ok(Replay::Inbox) } else { Err(Error::new(ErrorKind::Unsupported, why)) }
}
