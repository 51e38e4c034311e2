//! Apps that note the numbers which they are sent.

use std::{collections::HashSet, sync::Arc};

use async_nats::jetstream;
use parking_lot::Mutex;
use postroad::{App, AppBuilder, Json, Router};
use postroad_testbed::Nats;

pub const EVENTS_STREAM: &str = "postroad_postroad_events";

pub fn app(service: &str, url: &str) -> AppBuilder {
    App::builder(service).transport(postroad::transport(url).unwrap())
}

pub async fn jetstream(nats: &Nats) -> jetstream::Context {
    jetstream::new(async_nats::connect(nats.url()).await.unwrap())
}

/// The numbers that a service has handled, in the order of each one's first run.
#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<(Vec<u32>, HashSet<u32>)>>);

impl Seen {
    pub fn routes(&self) -> Router {
        let seen = self.clone();
        let note = move |Json(n): Json<u32>| async move {
            let (order, known) = &mut *seen.0.lock();
            if known.insert(n) {
                order.push(n);
            }
        };
        Router::new().event("job.added", note).request("job.ask", async || {})
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.0.lock().0.clone()
    }
}
