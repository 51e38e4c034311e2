//! The cases, in the groups that [`suite!`](crate::suite) selects.
//!
//! Every transport passes [`events`], [`retries`], [`stops`] and [`calls`]. Each other group is a
//! capability that a transport claims by naming it.

mod call_guarantees;
mod crashes;
mod deploys;
mod faults;
mod fidelity;
mod housekeeping;
mod ordering;
mod routing;

pub mod adapter;
pub mod calls;
pub mod events;
pub mod operations;
pub mod retries;
pub mod stalls;
pub mod stops;

pub use call_guarantees::{call_errors, clock_skew, durable_calls, not_found};
pub use crashes::{fencing, poison, progress, takeover};
pub use deploys::{rollback, rolling_deploy};
pub use faults::{data_loss, garbage, outage, reconnect, refused_dead_letters};
pub use fidelity::{headers, ids, odd_subjects, raw_bytes, raw_headers, size_limit, source};
pub use housekeeping::{idle_expiry, leftovers, secrets, trimming};
pub use ordering::{keys, keys_across_replicas};
pub use routing::{addressing, fan_out, history, start_from_now};

/// What every case needs.
mod prelude {
    pub use std::time::Duration;

    pub use futures::future::{join, join_all};
    pub use postroad_core::{Backoff, Bytes, Counter, ErrorKind, HandlerError, Json};
    pub use postroad_interceptors::{Endpoint, Handler, Router};
    pub use tokio::time::sleep;

    pub(crate) use crate::rig::{
        Journal, NEVER, Numbered, Outcome, Replica, Rig, Run, WORKER, numbered,
    };

    /// The subject of most events.
    pub const EVENT: &str = "job.added";
    /// The subject of most calls.
    pub const CALL: &str = "job.ask";

    pub fn on_event(handler: Endpoint<()>) -> Router {
        Router::new().event(EVENT, handler)
    }

    pub fn on_call(handler: Endpoint<()>) -> Router {
        Router::new().request(CALL, handler)
    }

    pub const fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// The number in a dead letter's or a watched event's payload.
    pub fn number_in(envelope: &postroad_core::Envelope) -> u32 {
        serde_json::from_slice::<Numbered>(envelope.body()).expect("the payload is unchanged").n
    }

    /// Emits a few events at a time until `holds`, and returns how many.
    pub(crate) async fn emit_until(
        rig: &Rig,
        sender: &Replica,
        what: &str,
        holds: impl Fn() -> bool,
    ) -> u32 {
        let mut sent = 0;
        rig.eventually(what, async || {
            sender.emit(EVENT, sent..sent + 4).await;
            sent += 4;
            holds().then_some(sent).ok_or(format!("not after {sent} events"))
        })
        .await
    }
}
