//! Streams that an operator has limited or deleted.

use async_nats::jetstream::stream::DiscardPolicy;
use postroad::ErrorKind;
use postroad_testbed::{Nats, eventually, eventually_async};

use crate::support::{EVENTS_STREAM, Seen, app, jetstream};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn new_events_are_not_skipped_after_their_stream_was_deleted() {
    let (nats, seen) = (Nats::start(), Seen::default());
    let worker = app("worker", &nats.url()).routes(seen.routes()).start().await.unwrap();
    for n in 0..20 {
        worker.client().emit("job.added", &n).key("one").await.unwrap();
    }
    eventually("the first are handled", || seen.numbers().len() == 20).await;

    jetstream(&nats).await.delete_stream(EVENTS_STREAM).await.unwrap();
    let sender = app("sender", &nats.url()).start().await.unwrap();
    for n in 20..30 {
        sender.client().emit("job.added", &n).key("one").await.unwrap();
    }

    eventually("the later ones are handled", || seen.numbers().len() == 30).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stream_at_its_limit_refuses_emits_until_it_is_drained() {
    let (nats, seen) = (Nats::start(), Seen::default());
    let url = format!("{}?history_events=10", nats.url());
    let start = async || app("worker", &url).routes(seen.routes()).start().await.unwrap();
    start().await.shutdown().await.unwrap();
    let jetstream = jetstream(&nats).await;
    let mut config =
        jetstream.get_stream(EVENTS_STREAM).await.unwrap().cached_info().config.clone();
    (config.max_bytes, config.discard) = (50_000, DiscardPolicy::New);
    jetstream.update_stream(config).await.unwrap();
    let sender = app("sender", &url).start().await.unwrap();
    let emit = async |n: usize| sender.client().emit("job.added", &n).key("one").await;
    let mut confirmed = 0;
    let refusal = loop {
        match emit(confirmed).await {
            Ok(_) => confirmed += 1,
            Err(refusal) => break refusal,
        }
    };
    assert_eq!(refusal.kind(), ErrorKind::PublishFailed);

    let _worker = start().await;

    eventually("the backlog is handled", || seen.numbers().len() == confirmed).await;
    eventually_async("emits work again", async || emit(confirmed).await.is_ok()).await;
}
