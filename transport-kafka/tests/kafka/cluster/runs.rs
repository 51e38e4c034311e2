//! A handler that shows in how many replicas it runs.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use postroad::{AppBuilder, Bytes, HandlerError, Router};
use postroad_testbed::{LIMIT, eventually};
use tokio_util::sync::CancellationToken;

use super::at;
use crate::support::app;

/// Counts the runs of a handler that never ends by itself.
#[derive(Clone, Default)]
pub struct Runs {
    pub started: Arc<AtomicUsize>,
    pub running: Arc<AtomicUsize>,
    pub overlaps: Arc<AtomicUsize>,
    /// Ends the runs for the payload `brief`, which are not counted.
    pub end_brief: CancellationToken,
    pub end_all: CancellationToken,
}

struct Run(Runs);

impl Drop for Run {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

impl Runs {
    async fn run(self, body: Bytes) -> Result<(), HandlerError> {
        if body == "brief" {
            self.end_brief.cancelled().await;
            return Ok(());
        }
        self.overlaps.fetch_add(self.running.fetch_add(1, SeqCst), SeqCst);
        self.started.fetch_add(1, SeqCst);
        let run = Run(self);
        run.0.end_all.cancelled().await;
        Ok(())
    }

    /// A replica that runs the events `job.added`.
    pub fn worker(&self, namespace: &str, url: &str) -> AppBuilder {
        let runs = self.clone();
        let routes = Router::new().event("job.added", move |body: Bytes| runs.clone().run(body));
        app("worker", namespace, at(url, 1)).routes(routes).handler_timeout(10 * LIMIT)
    }

    /// A replica that runs the calls `job.ask` too.
    pub fn responder(&self, namespace: &str, url: &str) -> AppBuilder {
        let runs = self.clone();
        let routes = Router::new().request("job.ask", move |body: Bytes| runs.clone().run(body));
        self.worker(namespace, url).routes(routes)
    }

    pub async fn until_started(&self, runs: usize) {
        eventually("the handler starts", || self.started.load(SeqCst) >= runs).await;
    }
}
