//! Version 1 of the outbox's schema.

use postroad::{
    App, AppBuilder, Handler, Router,
    outbox::{Outbox, cancel},
};
use postroad_testbed::{Postgres, eventually_async};

use crate::{
    sample::{Sent, json_lines},
    upgrade::{Runs, assert_owed_runs, note, pair_with},
};

async fn load() -> (Outbox, Vec<Sent>) {
    let database = Postgres::shared();
    database.psql(include_str!("samples/outbox.sql"));
    let outbox = Outbox::connect(&database.url()).await.unwrap();
    (outbox, json_lines(include_str!("samples/outbox-events.jsonl")))
}

fn app(service: &str, url: &str) -> AppBuilder {
    App::builder(service).transport(postroad::transport(url).unwrap())
}

fn with_subject<'a>(sent: &'a [Sent], subject: &'a str) -> impl Iterator<Item = &'a Sent> {
    sent.iter().filter(move |one| one.event.subject == subject)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_rows_that_the_release_left_in_the_outbox_are_sent_whole() {
    const URL: &str = "memory://released-outbox";
    let ((outbox, sent), runs) = (load().await, Runs::default());
    let mut replicas = Vec::new();
    for service in ["billing", "shipping"] {
        let routes = Router::new().event("*", note.named("charge"));
        let app = app(service, URL).routes(routes.with_state((service, runs.clone())));
        replicas.push(app.start().await.unwrap());
    }
    let shop = app("shop", URL).component(outbox.relay()).start().await.unwrap();
    runs.wait_for(pair_with(&sent, |one| &one.owed).len()).await;
    let status = async || outbox.status(Some("shop")).await.unwrap().remove(0);
    eventually_async("the sent rows are deleted", || async { status().await.pending == 0 }).await;
    shop.shutdown().await.unwrap();
    for replica in replicas {
        replica.shutdown().await.unwrap();
    }
    assert_owed_runs(&runs.take(), &sent);

    let left = status().await;
    assert_eq!((left.scheduled, left.parked), (1, 1), "{left:?}");
    assert_eq!(left.parked_rows[0].subject, "not a subject");
    let not_yet_due = with_subject(&sent, "order.overdue").next().unwrap();
    assert!(cancel(outbox.pool(), &not_yet_due.event.id.as_str().into()).await.unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn what_the_release_recorded_in_the_inbox_takes_no_second_effect() {
    let ((outbox, sent), runs) = (load().await, Runs::default());
    let routes = Router::new().event("transfer.made", outbox.once("book", note));
    let billing = app("billing", "memory://").routes(routes.with_state(("billing", runs.clone())));
    let billing = billing.start().await.unwrap();

    // They share a key, so the last one runs only once the others were skipped or have run.
    let repeats: Vec<_> = with_subject(&sent, "transfer.made").map(|one| &*one.event.id).collect();
    assert_eq!(repeats.len(), 3);
    for id in repeats.into_iter().chain(["new"]) {
        billing.client().emit("transfer.made", &1).key("account").id(id.into()).await.unwrap();
    }
    runs.wait_for(1).await;
    billing.shutdown().await.unwrap();
    let ids: Vec<_> = runs.take().into_iter().map(|(_, event)| event.id).collect();
    assert_eq!(ids, ["new"]);
}
