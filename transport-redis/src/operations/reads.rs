//! Reads that several operations make.

use postroad_core::Result;

use crate::{
    connection::{Purpose, Servers, command},
    slot::Slot,
    wire::{self, EntryId},
};

/// How many entries are read at a time. One may hold a megabyte.
pub(super) const PAGE: usize = 16;

/// One page of the keys that match, and the cursor of the next page if there is one.
pub(crate) async fn scan(
    servers: &Servers,
    slot: Slot,
    cursor: u64,
    matching: impl redis::ToRedisArgs,
) -> Result<(Option<u64>, Vec<Vec<u8>>)> {
    let scan = command!("SCAN", cursor, "COUNT", 1000, "MATCH", matching);
    let ((next, keys),): ((u64, _),) = servers.query_all(slot, [scan]).await?;
    Ok(((next != 0).then_some(next), keys))
}

/// The id of the stream's newest entry, or the lowest id if it has none.
pub(super) async fn last_id(servers: &Servers, key: &str) -> Result<EntryId> {
    let read = command!("XREVRANGE", key, "+", "-", "COUNT", 1);
    let newest = servers.query_for(Purpose::Transfers, key, read).await?;
    Ok(wire::entries(newest).first().map(|entry| entry.id).unwrap_or_default())
}
