//! The operations that must be atomic. They are one Lua script, whose first argument chooses.

use std::sync::LazyLock;

use redis::{Cmd, Script, ToRedisArgs};

use crate::connection::command;

const SOURCE: &str = concat!(
    include_str!("common.lua"),
    include_str!("leases.lua"),
    include_str!("shards.lua"),
    include_str!("families.lua"),
    include_str!("history.lua"),
    include_str!("expiries.lua"),
    include_str!("registry.lua"),
    include_str!("backlog.lua"),
    include_str!("peers.lua"),
    "return ops[ARGV[1]]()",
);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

pub(crate) fn load() -> Cmd {
    command!("SCRIPT", "LOAD", SOURCE)
}

/// A call of `operation`. `keys` and `arguments` may be tuples, with lists among their items.
pub(crate) fn call(operation: &str, keys: impl ToRedisArgs, arguments: impl ToRedisArgs) -> Cmd {
    let keys = keys.to_redis_args();
    command!("EVALSHA", SCRIPT.get_hash(), keys.len(), keys, operation, arguments)
}
