//! Speaking another system's format.
//!
//! A dialect replaces the names of streams ([`Names`](crate::names::Names)), what their entries hold
//! ([`Peer`]) and the reply route. Connections, leases and writing are the native format's, and so
//! are the records that only Postroad reads.

mod asena;
mod bunsane;
pub(crate) mod letters;
mod signature;

use std::{fmt, time::Duration};

use bytes::Bytes;
use postroad_core::{
    Envelope, Error, MessageId, Result, SmolStr,
    transport::{Identity, Reply},
};
use redis::Cmd;

use crate::{History, wire::Entry};
pub(crate) use bunsane::{REPLY_PREFIX as BUNSANE_REPLIES, no_handler};

/// The format of a BunSane or an Asena fleet, for a service that joins it.
///
/// ```
/// use postroad_redis::{Dialect, RedisTransport};
///
/// let fleet = RedisTransport::new("redis://localhost")?.dialect(Dialect::asena().prefix("shop"));
/// # Ok::<(), postroad_core::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Dialect {
    pub(crate) system: System,
    pub(crate) prefix: String,
    pub(crate) claim_idle: Duration,
    secret: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum System {
    BunSane,
    Asena,
}

impl Dialect {
    /// BunSane's remote subsystem. Entries are signed and checked if `BUNSANE_RPC_SECRET` is set.
    pub fn bunsane() -> Self {
        let secret = std::env::var_os("BUNSANE_RPC_SECRET").unwrap_or_default();
        Self::of(System::BunSane, "remote:").secret(secret.as_encoded_bytes())
    }

    /// Asena's Redis transport.
    pub fn asena() -> Self {
        Self::of(System::Asena, "asena:ms")
    }

    fn of(system: System, prefix: &str) -> Self {
        Self { system, prefix: prefix.into(), claim_idle: Duration::from_secs(60), secret: None }
    }

    /// The fleet's `streamPrefix`. Default: `remote:` for BunSane, and `asena:ms` for Asena.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The fleet's `claimIdleMs` or `autoClaimIdleMs`: how long an entry stays with a TypeScript
    /// replica of this service before it is taken over. Default: 60 s.
    pub fn claim_idle(self, claim_idle: Duration) -> Self {
        Self { claim_idle, ..self }
    }

    /// BunSane's secret, in place of `BUNSANE_RPC_SECRET`. An empty one turns signing off.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(secret.as_ref().to_vec()).filter(|key| !key.is_empty()), ..self }
    }

    pub(crate) fn fault(&self) -> Option<&'static str> {
        if self.claim_idle < Duration::from_millis(100) {
            Some("the claim idle time must be at least 100 ms")
        } else if self.system == System::Asena && self.secret.is_some() {
            Some("Asena signs nothing, so its dialect takes no secret")
        } else {
            None
        }
    }

    /// Lifts the limits of size and age that were left at their defaults. The peers limit nothing
    /// but the count, and replays need the entries.
    pub(crate) fn history(mut chosen: History) -> History {
        if chosen.bytes == History::default().bytes {
            chosen.bytes = 1 << 50;
        }
        if chosen.age == History::default().age {
            chosen.age = Duration::from_secs(1 << 30);
        }
        chosen
    }

    pub(crate) fn peer(&self, identity: &Identity) -> Box<dyn Peer> {
        match self.system {
            System::BunSane => Box::new(bunsane::BunSane::new(identity, self.secret.as_deref())),
            System::Asena => Box::new(asena::Asena::new(identity, &self.prefix)),
        }
    }
}

// The secret stays out.
impl fmt::Debug for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dialect").field(&self.system).field(&self.prefix).finish()
    }
}

/// The fields of an entry to write.
pub(crate) type Fields = Vec<(Vec<u8>, Bytes)>;

/// The message in a peer's entry.
pub(crate) enum Message {
    Event(Envelope),
    /// With where its reply goes, if anywhere.
    Request(Envelope, Option<SmolStr>),
}

/// One system's entries, each of which holds one message.
pub(crate) trait Peer: Send + Sync {
    /// Without `keeps_id` the event's id is that of its entry, as the peers have it.
    fn write_event(&self, event: &Envelope, keeps_id: bool) -> Result<Fields>;

    fn write_request(&self, request: &Envelope) -> Result<Fields>;

    /// The command that answers a call.
    fn write_reply(&self, address: &str, id: &MessageId, reply: &Reply) -> Cmd;

    /// `is_request` tells what the entry's stream is for, where requests have streams of their own.
    fn read(&self, entry: &Entry, is_request: bool) -> Result<Message, String>;

    fn read_reply(&self, body: &Bytes) -> Result<(MessageId, Reply), String>;

    /// Where this process's replies come.
    fn reply_address(&self) -> &str;

    /// Why the dead letter of `entry` must not be written again as an event.
    fn replay_fault(&self, entry: &Entry) -> Option<Error>;
}

/// The command that adds an entry, unless the stream is missing.
pub(crate) fn add_entry(stream: &str, fields: &Fields) -> Cmd {
    let size = fields.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
    let mut command = Cmd::with_capacity(4 + 2 * fields.len(), stream.len() + size + 16);
    command.arg("XADD").arg(stream).arg("NOMKSTREAM").arg("*");
    for (name, value) in fields {
        command.arg(&name[..]).arg(&value[..]);
    }
    command
}

/// `address`, if it is `prefix` and a process's name. A reply goes to no other key or channel.
fn checked_address(address: &str, prefix: &str) -> Result<SmolStr, String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match address.strip_prefix(prefix) {
        Some(name) if (1..=128).contains(&name.len()) && name.bytes().all(is_plain) => {
            Ok(address.into())
        }
        _ => Err(format!("its reply address is not of the form {prefix}NAME")),
    }
}

#[test]
fn one_history_limit_does_not_bring_in_the_others() {
    let history = Dialect::history(History { events: 500_000, ..History::default() });
    assert_eq!(history.events, 500_000);
    assert!(history.bytes > History::default().bytes && history.age > History::default().age);
}
