//! Starts today's services on what the release left, and compares their runs with those owed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{TryStreamExt, future::join_all};
use parking_lot::Mutex;
use postroad::{
    Admin, App, AppBuilder, Bytes, Context, Counter, DeadLetterFilter, Handler, Json, Router, State,
};
use postroad_core::Outlet;
use postroad_testbed::{LIMIT, eventually, eventually_async};

use crate::sample::{Attempt, Event, Sent};

/// The release's last replica of the first stopped cleanly, and that of the second was killed.
const OLD_SERVICES: [&str; 2] = ["billing", "shipping"];
/// It starts for the first time today.
const NEW_SERVICE: &str = "stock";

type Run = (Attempt, Event);

/// The runs of all handlers, in the order of their ends.
#[derive(Clone, Default)]
pub struct Runs(Arc<Mutex<Vec<Run>>>);

/// The state of [`note`]: its service's name, and where it writes.
pub type Notebook = (&'static str, Runs);

/// Takes a moment, so that events which do not wait for each other end in another order.
pub async fn note(State((service, runs)): State<Notebook>, context: Context, payload: Bytes) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..20))).await;
    let (service, handler) = (service.into(), context.handler().into());
    let attempt = Attempt { service, handler, attempt: context.attempt() };
    runs.0.lock().push((attempt, Event::as_handled(&context, payload)));
}

impl Runs {
    pub async fn wait_for(&self, count: usize) {
        eventually(&format!("{count} handlers have run"), || self.0.lock().len() >= count).await;
    }

    pub fn take(&self) -> Vec<Run> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Pairs each event with the attempts that `attempts` names for it.
pub fn pair_with(sent: &[Sent], attempts: impl Fn(&Sent) -> &[Attempt]) -> Vec<Run> {
    let mut runs = Vec::new();
    for one in sent {
        runs.extend(attempts(one).iter().map(|attempt| (attempt.clone(), one.event.clone())));
    }
    assert!(!runs.is_empty(), "the sample has nothing to check");
    runs
}

fn assert_same_runs(found: &[Run], expected: &[Run]) {
    let missing: Vec<_> = expected.iter().filter(|run| !found.contains(run)).collect();
    let unexpected: Vec<_> = found.iter().filter(|run| !expected.contains(run)).collect();
    assert!(
        missing.is_empty() && unexpected.is_empty(),
        "missing: {missing:#?}\nunexpected: {unexpected:#?}"
    );
    assert_eq!(found.len(), expected.len(), "something was repeated: {found:#?}");
}

/// Each run that is owed happened once, with the event unchanged, and each key kept its order.
pub fn assert_owed_runs(found: &[Run], sent: &[Sent]) {
    assert_same_runs(found, &pair_with(sent, |one| &one.owed));
    let mut latest = BTreeMap::new();
    for (Attempt { service, handler, .. }, event) in found {
        let Some(key) = &event.key else { continue };
        let place = sent.iter().position(|one| one.event == *event).expect("it was sent");
        if let Some(before) = latest.insert((service, handler, key, &sent[place].target), place) {
            assert!(before < place, "in {service}, {:?} overtook {event:?}", sent[before].event);
        }
    }
}

fn routes(service: &'static str, runs: &Runs) -> Router {
    let routes = if service == NEW_SERVICE {
        Router::new().event("stock.counted", note.named("count"))
    } else {
        Router::new()
            .event("order.placed", note.named("charge"))
            .event("order.placed", note.named("notify"))
            .event("order.refunded", note.named("refund"))
            .request("order.price", async || Json(12))
    };
    routes.with_state((service, runs.clone()))
}

async fn dead_letters(admin: &Admin) -> Vec<Run> {
    let mut found = Vec::new();
    for service in OLD_SERVICES {
        let mut letters = admin.dead_letters(service, &DeadLetterFilter::all()).await.unwrap();
        while let Some(letter) = letters.try_next().await.unwrap() {
            assert!(letter.error.contains("the card was declined"), "{letter:?}");
            assert!(letter.failed_at >= letter.envelope.timestamp, "{letter:?}");
            let handler = letter.handler.expect("a handler failed").into();
            let attempt = Attempt { service: service.into(), handler, attempt: letter.attempts };
            found.push((attempt, Event::as_stored(&letter.envelope)));
        }
    }
    found
}

async fn wait_until_settled(admin: &Admin) {
    eventually_async("the broker holds no backlog", || async {
        let Ok(services) = admin.status().await else { return false };
        let mut backlogs = services.iter().flat_map(|service| &service.backlogs);
        backlogs.all(|backlog| backlog.unread + backlog.in_hand == 0)
    })
    .await;
}

/// Checks a broker into which the sample of `sent` was loaded.
pub async fn check(url: &str, namespace: &str, sent: &[Sent]) {
    let app = |service: &str| -> AppBuilder {
        let transport = postroad::transport(url).unwrap();
        App::builder(service).transport(transport).namespace(namespace).publish_timeout(LIMIT)
    };
    let operator = app("operator").start().await.unwrap();
    let admin = Admin::new(&operator.client());
    for service in OLD_SERVICES {
        let status = admin.service(service).await.unwrap();
        let mut patterns: Vec<_> = status.patterns.iter().map(|pattern| pattern.as_str()).collect();
        patterns.sort_unstable();
        assert_eq!(patterns, ["order.placed", "order.refunded"]);
        assert!(status.backlogs.iter().any(|backlog| backlog.unread > 0), "{status:?}");
    }
    let mut letters = pair_with(sent, |one| &one.dead);
    assert_same_runs(&dead_letters(&admin).await, &letters);

    let runs = Runs::default();
    let services = OLD_SERVICES.into_iter().chain([NEW_SERVICE]);
    let replicas =
        join_all(services.map(async |service| {
            app(service).routes(routes(service, &runs)).start().await.unwrap()
        }))
        .await;
    runs.wait_for(pair_with(sent, |one| &one.owed).len()).await;
    wait_until_settled(&admin).await;
    assert_owed_runs(&runs.take(), sent);
    let price = operator.client().send::<u32>("order.price", "tea").timeout(LIMIT).await;
    assert_eq!(price.unwrap(), 12);

    for service in OLD_SERVICES {
        admin.replay(service, &DeadLetterFilter::all(), |_| {}).await.unwrap();
    }
    runs.wait_for(letters.len()).await;
    wait_until_settled(&admin).await;
    letters.iter_mut().for_each(|(replay, _)| replay.attempt = 1);
    assert_same_runs(&runs.take(), &letters);
    assert_eq!(dead_letters(&admin).await, []);

    for replica in replicas {
        let losses =
            Outlet::of(&replica.client()).unwrap().identity().counters.get(Counter::DataLosses);
        assert_eq!(losses, 0, "the upgrade was reported as a loss of data");
        replica.shutdown().await.unwrap();
    }
}
