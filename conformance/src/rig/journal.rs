//! Handlers that write down each of their runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use postroad_core::{Client, Context, HandlerError, Json};
use postroad_interceptors::{Endpoint, Handler};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// The payload of most messages. Cases tell them apart by it, as not every format carries ids.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Numbered {
    pub n: u32,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub padding: String,
}

pub(crate) fn numbered(n: u32) -> Json<Numbered> {
    Json(Numbered { n, padding: String::new() })
}

/// The runs of some handlers, in the order of their starts. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Journal {
    runs: Arc<Mutex<Vec<Run>>>,
    is_released: watch::Sender<bool>,
}

/// One run of a handler.
#[derive(Clone)]
pub(crate) struct Run {
    pub n: u32,
    /// The label of the handler, which tells replicas apart.
    pub by: &'static str,
    pub context: Context,
    pub client: Client,
    pub outcome: Outcome,
    /// How many runs had started when this one ended.
    ended_at: usize,
    is_released: watch::Receiver<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Running,
    Handled,
    Failed,
    Cancelled,
}

impl Run {
    /// Waits for [`Journal::release`].
    pub async fn hold(&self) {
        let _ = self.is_released.clone().wait_for(|&is_released| is_released).await;
    }

    pub fn fail_if(&self, condition: bool) -> Result<(), HandlerError> {
        if condition { Err(format!("planned failure of {}", self.n).into()) } else { Ok(()) }
    }

    pub fn is_first_attempt(&self) -> bool {
        self.context.attempt() == 1
    }
}

/// Writes down the end of a run, however it comes.
struct Ending {
    journal: Journal,
    index: usize,
    outcome: Outcome,
}

impl Drop for Ending {
    fn drop(&mut self) {
        let mut runs = self.journal.runs.lock();
        let ended_at = runs.len();
        let run = &mut runs[self.index];
        (run.outcome, run.ended_at) = (self.outcome, ended_at);
    }
}

impl Journal {
    /// A handler that does `work`, and answers with the payload that it got.
    pub fn handler<F>(
        &self,
        by: &'static str,
        work: impl FnOnce(Run) -> F + Clone + Send + Sync + 'static,
    ) -> Endpoint<()>
    where
        F: Future<Output = Result<(), HandlerError>> + Send,
    {
        let journal = self.clone();
        let handler = move |context: Context, client: Client, payload: Json<Numbered>| async move {
            let is_released = journal.is_released.subscribe();
            let (n, outcome, ended_at) = (payload.n, Outcome::Running, usize::MAX);
            let run = Run { n, by, context, client, outcome, ended_at, is_released };
            let mut ending = journal.begin(run.clone());
            let result = work(run).await;
            ending.outcome = if result.is_ok() { Outcome::Handled } else { Outcome::Failed };
            drop(ending);
            result.map(|()| payload)
        };
        handler.into_endpoint()
    }

    fn begin(self, run: Run) -> Ending {
        let mut runs = self.runs.lock();
        let index = runs.len();
        runs.push(run);
        drop(runs);
        Ending { journal: self, index, outcome: Outcome::Cancelled }
    }

    /// A handler that succeeds at once.
    pub fn succeed(&self, by: &'static str) -> Endpoint<()> {
        self.handler(by, async |_| Ok(()))
    }

    /// A handler that always fails.
    pub fn fail(&self, by: &'static str) -> Endpoint<()> {
        self.handler(by, async |run: Run| run.fail_if(true))
    }

    /// A handler that succeeds after [`release`](Self::release).
    pub fn hold(&self, by: &'static str) -> Endpoint<()> {
        self.handler(by, async |run: Run| {
            run.hold().await;
            Ok(())
        })
    }

    /// Lets every run that holds, or will, go on.
    pub fn release(&self) {
        self.is_released.send_replace(true);
    }

    pub fn runs(&self) -> Vec<Run> {
        self.runs.lock().clone()
    }

    /// The numbers of the runs that `keep` chooses, sorted.
    pub fn numbers(&self, keep: impl Fn(&Run) -> bool) -> Vec<u32> {
        let mut numbers: Vec<_> =
            self.runs.lock().iter().filter(|run| keep(run)).map(|run| run.n).collect();
        numbers.sort_unstable();
        numbers
    }

    pub fn started_by(&self, by: &str) -> Vec<u32> {
        self.numbers(|run| run.by == by)
    }

    pub fn handled(&self) -> Vec<u32> {
        self.numbers(|run| run.outcome == Outcome::Handled)
    }

    /// The attempt of each run for `n`.
    pub fn attempts(&self, n: u32) -> Vec<u32> {
        self.runs.lock().iter().filter(|run| run.n == n).map(|run| run.context.attempt()).collect()
    }

    pub fn has_handled(&self, numbers: impl IntoIterator<Item = u32>) -> Result<(), String> {
        let handled = BTreeSet::from_iter(self.handled());
        let missing: Vec<_> = numbers.into_iter().filter(|n| !handled.contains(n)).collect();
        match missing.len() {
            0 => Ok(()),
            count => Err(format!("{count} are missing, first {:?}", &missing[..count.min(10)])),
        }
    }

    #[track_caller]
    pub fn assert_no_repeats(&self) {
        if let Some(pair) = self.handled().windows(2).find(|pair| pair[0] == pair[1]) {
            panic!("message {} was handled more than once", pair[0]);
        }
    }

    #[track_caller]
    pub fn assert_first_attempts_only(&self) {
        let charged = self.numbers(|run| !run.is_first_attempt());
        assert!(charged.is_empty(), "moving cost these events an attempt: {charged:?}");
    }

    #[track_caller]
    pub fn assert_second_run_is_a_redelivery(&self) {
        let runs = self.runs();
        let seen = runs.iter().map(|run| (run.context.attempt(), run.context.is_redelivery()));
        let seen: Vec<_> = seen.take(2).collect();
        assert_eq!(seen, [(1, false), (1, true)], "the redelivery is not marked as one");
    }

    /// Each key's events ran one at a time, and none before those with lower numbers had succeeded.
    #[track_caller]
    pub fn assert_key_order(&self) {
        let runs = self.runs();
        let mut latest = BTreeMap::new();
        for (index, run) in runs.iter().enumerate() {
            let key = run.context.key().expect("an event keeps its key");
            let Some(before) = latest.insert(key, run) else { continue };
            let (first, second) = ((before.n, before.by), (run.n, run.by));
            assert!(before.ended_at <= index, "key {key}: {first:?} and {second:?} ran at once");
            let is_in_order = if before.outcome == Outcome::Handled {
                run.n > before.n
            } else {
                run.n == before.n
            };
            assert!(
                is_in_order,
                "key {key} is out of order: {second:?} ran after {first:?} was {:?}",
                before.outcome
            );
        }
    }
}
