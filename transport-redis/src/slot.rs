//! The slots of Redis Cluster, and the shards of a topic. Both come from a key's CRC-16.

/// A Cluster slot. A server that is no cluster has only slot 0.
pub(crate) type Slot = u16;

pub(crate) const CLUSTER_SLOTS: Slot = 16384;

/// The Cluster slot of a Redis key.
pub(crate) fn slot_of(key: &str) -> Slot {
    let hashed = match key.split_once('{').and_then(|(_, rest)| rest.split_once('}')) {
        Some((tag, _)) if !tag.is_empty() => tag,
        _ => key,
    };
    crc16(hashed.as_bytes()) % CLUSTER_SLOTS
}

/// The shard of an event's key. It is part of the format: every sender must agree on it.
pub(crate) fn shard_of(key: &[u8], shards: u16) -> u16 {
    crc16(key) % shards.max(1)
}

fn crc16(bytes: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(bytes)
}
