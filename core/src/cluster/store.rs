//! Small values that all replicas share.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::Result;

/// Short enough that a new stream or a stopping replica is noticed before anyone waits for it.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Tells one write of a key from every other write of that key.
pub type Version = u64;

/// A value and its version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What was written.
    pub value: Bytes,
    /// Its version.
    pub version: Version,
}

/// Keys and values of up to 512 KiB, with compare-and-set. They must be as durable as the messages,
/// and never expire.
///
/// Keys are spelled like an [`Address`](super::Address). A read sees every write that has returned.
#[async_trait]
pub trait Store: Send + Sync {
    /// The value under `key`, if there is one.
    async fn get(&self, key: &str) -> Result<Option<Entry>>;

    /// Writes `value` if the key's version is still `expected`, where `None` stands for no value.
    ///
    /// Gives the new version, or `None` if another write came first.
    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Option<Version>>;

    /// Removes the key, if it is there.
    async fn remove(&self, key: &str) -> Result<()>;

    /// The keys that begin with `prefix`, which ends in a dot, in any order.
    async fn keys(&self, prefix: &str) -> Result<Vec<String>>;

    /// Returns once the key's version may differ from `seen`. By default it sleeps for 200 ms.
    async fn changed(&self, _key: &str, _seen: Option<Version>) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }

    /// Whether the replica with this id has surely ended, so that nobody need wait out its lease.
    /// Only a broker within the replica's process can be sure.
    fn has_ended(&self, _replica: &str) -> bool {
        false
    }
}
