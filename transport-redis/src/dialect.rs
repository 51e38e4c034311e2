//! The settings for joining another system's fleet.

use std::{fmt, time::Duration};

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
    pub(crate) secret: Option<Vec<u8>>,
    /// It is `None` unless the user has chosen.
    pub(crate) in_order: Option<bool>,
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
        Self {
            system,
            prefix: prefix.into(),
            claim_idle: Duration::from_secs(60),
            secret: None,
            in_order: None,
        }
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

    /// Whether a replica in a BunSane fleet starts an event only once the one before it has succeeded
    /// or become a dead letter. With `false` events run at once. Default: `true`.
    pub fn in_order(self, in_order: bool) -> Self {
        Self { in_order: Some(in_order), ..self }
    }

    pub(crate) fn fault(&self) -> Option<&'static str> {
        if self.claim_idle < Duration::from_millis(100) {
            Some("the claim idle time must be at least 100 ms")
        } else if self.system == System::Asena && self.secret.is_some() {
            Some("Asena signs nothing, so its dialect takes no secret")
        } else if self.system == System::Asena && self.in_order == Some(true) {
            Some("Asena on Redis handles events at once, so only BunSane's dialect has in_order")
        } else {
            None
        }
    }
}

// This is written by hand so that the secret stays out of it.
impl fmt::Debug for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dialect").field(&self.system).field(&self.prefix).finish()
    }
}
