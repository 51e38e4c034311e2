//! The running replicas of a service, and what each of them handles.

use std::collections::BTreeMap;

use postroad_core::{
    Pattern, Result, Subject,
    transport::{Stall, Subscriptions},
};
use serde::{Deserialize, Serialize};

use crate::{script::Call, shared::Shared};

/// The two hashes that list a service's running replicas.
pub(crate) struct ReplicaKeys {
    /// The end of each replica's lease.
    pub replicas: String,
    /// Each replica's [`Routes`].
    pub routes: String,
}

impl ReplicaKeys {
    pub fn of(shared: &Shared, service: &str) -> Self {
        let namespace = shared.keys.namespace();
        Self {
            replicas: namespace.registry(format_args!("replicas:{service}")),
            routes: namespace.registry(format_args!("routes:{service}")),
        }
    }

    /// Begins a call of an operation that takes both keys.
    pub fn call(&self, operation: &'static str) -> Call {
        Call::new(operation).key("replicas", &self.replicas).key("routes", &self.routes)
    }
}

/// What a replica says of itself in its heartbeat.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Routes {
    events: Vec<String>,
    requests: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stalls: Vec<Stall>,
    /// Whether it reads a hand-over's shards only beside those that their events came from.
    affinity: bool,
}

impl Routes {
    pub fn to_json(wanted: &Subscriptions, stalls: Vec<Stall>) -> String {
        let events = wanted.events.iter().map(Pattern::to_string).collect();
        let requests = wanted.requests.iter().map(Subject::to_string).collect();
        serde_json::to_string(&Self { events, requests, stalls, affinity: true })
            .unwrap_or_default()
    }

    pub fn from_json(json: &str) -> (Subscriptions, Vec<Stall>) {
        let Self { events, requests, stalls, .. } = serde_json::from_str(json).unwrap_or_default();
        let wanted = Subscriptions::new(
            events.iter().filter_map(|text| text.parse().ok()).collect(),
            requests.iter().filter_map(|text| text.parse().ok()).collect(),
        );
        (wanted, stalls)
    }

    /// The patterns whose set-aside events the replica keeps with the other events of their keys.
    pub fn with_affinity(json: &str) -> Vec<Pattern> {
        let Self { events, affinity, .. } = serde_json::from_str(json).unwrap_or_default();
        events.iter().filter(|_| affinity).filter_map(|text| text.parse().ok()).collect()
    }
}

/// Each running replica with its routes as JSON. The JSON is left empty for those in `known`.
pub(crate) async fn running_replicas(
    shared: &Shared,
    service: &str,
    known: &[String],
) -> Result<BTreeMap<String, String>> {
    let keys = ReplicaKeys::of(shared, service);
    let call = keys.call("running_replicas").list("known", known);
    Ok(shared.servers.query(&keys.replicas, call.build()).await?)
}
