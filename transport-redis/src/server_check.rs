//! What a start checks: each primary's `INFO`, and the user's permissions.

use postroad_core::{Error, ErrorKind, Result};
use redis::{InfoDict, Value};

use crate::{
    config::Config,
    connection::{Servers, command, parse, pipeline},
    names::Namespace,
};

/// Refuses a server that cannot keep the guarantees, and warns of one that does not persist.
pub(crate) async fn check(servers: &Servers, config: &Config) -> Result<()> {
    let mut lacks_aof = false;
    for slot in servers.one_slot_each().await? {
        let reply = servers.run(slot, &pipeline([command!("INFO")])).await?.pop();
        // A user that may not run INFO goes unchecked.
        let Ok(info) = parse::<InfoDict>(reply.unwrap_or_default()) else { continue };
        if let Some(fault) = fault_of(&info, servers, config) {
            return Err(Error::new(ErrorKind::InvalidConfig, fault));
        }
        lacks_aof |= info.get::<String>("aof_enabled").as_deref() == Some("0");
    }
    if lacks_aof {
        tracing::warn!(
            target: "postroad::persistence",
            "Redis has no append-only file (AOF), so its crash loses every event since its last \
             snapshot: set appendonly yes"
        );
    }
    Ok(())
}

/// Warns if the user may not run the commands that the transport needs only on a full Redis.
pub(crate) async fn check_permissions(servers: &Servers, namespace: &Namespace) -> Result<()> {
    let key = namespace.registry("unused");
    let tries = pipeline([command!("PERSIST", &key), command!("MULTI"), command!("EXEC")]);
    let replies = servers.run(servers.slot(&key), &tries).await?;
    let is_denied =
        |reply| parse::<Value>(reply).is_err_and(|fault| fault.to_string().contains("NOPERM"));
    if replies.into_iter().any(is_denied) {
        tracing::warn!(
            target: "postroad::persistence",
            "the Redis user needs +multi +exec +persist: without them a full Redis can store a \
             key's events out of order, and evict the keys that release 0.1.0 gave a TTL"
        );
    }
    Ok(())
}

/// Whether the server gives a version, and that is before `major.minor`.
pub(crate) fn is_older_than(info: &InfoDict, major: u32, minor: u32) -> bool {
    let version = info.get::<String>("redis_version").unwrap_or_default();
    let numbers: Vec<u32> = version.split('.').filter_map(|part| part.parse().ok()).collect();
    !numbers.is_empty() && numbers < vec![major, minor]
}

fn fault_of(info: &InfoDict, servers: &Servers, config: &Config) -> Option<String> {
    let text = |field| info.get::<String>(field).unwrap_or_default();
    let policy = text("maxmemory_policy");
    let evicts = text("maxmemory") != "0" && policy.starts_with("allkeys");
    Some(if is_older_than(info, 6, 2) {
        format!("Redis {} is too old: Postroad needs 6.2 or later", text("redis_version"))
    } else if evicts && !config.allow_eviction {
        format!(
            "Redis has maxmemory with the policy {policy}, which deletes streams and the events \
             in them: set maxmemory-policy to noeviction, or accept that with ?allow_eviction=true"
        )
    } else if text("redis_mode") == "sentinel" || text("server_mode") == "sentinel" {
        "this server is a Sentinel: use redis+sentinel://host:port/NAME".into()
    } else if text("cluster_enabled") == "1" && !servers.is_cluster() {
        "this server is a node of a cluster: use redis+cluster://".into()
    } else {
        return None;
    })
}
