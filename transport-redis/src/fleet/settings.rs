//! The settings that differ in a fleet.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use postroad_core::{Error, ErrorKind, Result, transport::Identity};

use crate::{config::Config, history::History, names::Namespace, script::Call};

/// Where our own records are kept: apart from the native format's, and from another fleet's.
pub(crate) fn namespace(identity: &Identity, system: &str, prefix: &str) -> Namespace {
    let prefix = utf8_percent_encode(prefix, NON_ALPHANUMERIC);
    Namespace::new(format!("{}:{system}:{prefix}", identity.settings.namespace))
}

/// A fleet uses a service's name as it is, in keys and as a group, so nearly any name will do.
/// `*` stands for every service.
pub(crate) fn check_service_name(name: &str) -> Result<()> {
    if (1..=255).contains(&name.len()) && name != "*" && !name.contains(char::is_control) {
        return Ok(());
    }
    let why = format_args!(
        "service name {:?} is not valid: use 1 to 255 bytes with no control character, and not `*`",
        String::from_iter(name.chars().take(64))
    );
    Err(Error::new(ErrorKind::InvalidConfig, why))
}

/// Lifts the limits of size and age that were left at their defaults. The fleet itself limits only
/// the count, and replays need the entries.
pub(crate) fn with_fleet_history(mut config: Config) -> Config {
    if config.history.bytes == History::default().bytes {
        config.history.bytes = 1 << 50;
    }
    if config.history.age == History::default().age {
        config.history.age = Duration::from_secs(1 << 30);
    }
    config
}

/// How long an entry stays idle with one replica before another may claim it, by the fleet's rules.
#[derive(Clone, Copy)]
pub(crate) struct ClaimIdle(pub Duration);

impl ClaimIdle {
    /// Our replicas must renew their hold on an entry before either this time or their lease is up.
    pub fn renew_within(self, identity: &Identity) -> Duration {
        identity.settings.lease.min(self.0)
    }

    /// Has `renew` and `claim` follow the rules of a group that has TypeScript replicas in it.
    pub fn add_group_rules(self, call: Call) -> Call {
        call.text("rules", "fleet").number("claim_idle", self.millis())
    }

    /// It is capped, so that a Lua number holds it.
    pub fn millis(self) -> u64 {
        self.0.as_millis().min(1 << 40) as u64
    }
}

#[test]
fn one_history_limit_does_not_bring_in_the_others() {
    let config = Config::from_url("redis://host?history_events=500000").unwrap();
    let history = with_fleet_history(config).history;
    assert_eq!(history.events, 500_000);
    assert!(history.bytes > History::default().bytes && history.age > History::default().age);
}
