//! What a handler can take and return, and where it runs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::SystemTime,
};

use postroad::{
    BoxError, Bytes, Client, Context, Extension, FromPayload, FromRef, HandlerError, Headers,
    Inbound, IntoPayload, Json, Next, Router, State, from_fn,
};
use tokio::{sync::mpsc, time::Instant};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn extractors_give_state_payload_headers_extensions_and_a_client() {
    #[derive(Clone)]
    struct Shop(u32);
    impl FromRef<Shop> for u32 {
        fn from_ref(shop: &Shop) -> Self {
            shop.0
        }
    }
    async fn all(
        State(whole): State<Shop>,
        State(part): State<u32>,
        Json(number): Json<u32>,
        raw: Bytes,
        headers: Headers,
        Extension(user): Extension<&'static str>,
        client: Client,
    ) -> Result<Json<String>, HandlerError> {
        let own: u32 = client.send("own", ()).await?;
        Ok(Json(format!("{} {part} {number} {raw:?} {:?} {user} {own}", whole.0, headers.get("h"))))
    }
    let log_in = from_fn(|mut message: Inbound, next: Next<Inbound>| {
        message.insert_extension("admin");
        next.run(message)
    });
    let routes = Router::new().request("all", all).request("own", || async { Json(3) });
    let test = shop(routes.layer(log_in).with_state(Shop(1))).await;

    let reply: String = test.client().send("all", &2).header("h", "v").await.unwrap();

    assert_eq!(reply, r#"1 1 2 b"2" Some("v") admin 3"#);
}

#[tokio::test(start_paused = true)]
async fn the_context_describes_the_message() {
    async fn keep(
        State(seen): State<mpsc::UnboundedSender<Context>>,
        context: Context,
    ) -> Result<(), HandlerError> {
        seen.send(context.clone()).unwrap();
        let is_first_try = context.correlation_id().is_none() && context.attempt() == 1;
        if is_first_try { Err("once".into()) } else { Ok(()) }
    }
    let (sender, mut seen) = mpsc::unbounded_channel();
    let test = shop(Router::new().event("a.*", keep).request("ask", keep).with_state(sender)).await;

    let id = test.client().emit("a.b", ()).key(7).header("h", "v").tombstone().await.unwrap();
    for attempt in [1, 2] {
        let event = seen.recv().await.unwrap();
        assert_eq!((event.id(), event.attempt(), event.handler()), (&id, attempt, "keep@a.*"));
        assert_eq!((event.subject().as_str(), event.source()), ("a.b", "test"));
        assert_eq!((event.key(), event.headers().get("h")), (Some("7"), Some("v")));
        assert_eq!((event.correlation_id(), event.deadline()), (None, None));
        let sent = std::time::Duration::from_millis(test.events()[0].timestamp);
        assert!(event.is_tombstone() && event.timestamp() == SystemTime::UNIX_EPOCH + sent);
    }

    let deadline = Instant::now() + seconds(3);
    test.client().send::<()>("ask", ()).timeout(seconds(3)).await.unwrap();
    let call = seen.recv().await.unwrap();
    assert_eq!((call.correlation_id(), call.deadline()), (Some(call.id()), Some(deadline)));
}

#[derive(Debug, PartialEq)]
struct BigEndian(u16);

impl IntoPayload for BigEndian {
    fn into_payload(self) -> Result<Bytes, BoxError> {
        Ok(self.0.to_be_bytes().to_vec().into())
    }
}

impl FromPayload for BigEndian {
    fn from_payload(payload: &Bytes) -> Result<Self, BoxError> {
        Ok(Self(u16::from_be_bytes(payload[..].try_into()?)))
    }
}

#[tokio::test(start_paused = true)]
async fn a_user_adds_a_codec() {
    let double = |BigEndian(number)| async move { BigEndian(number * 2) };
    let test = shop(Router::new().request("double", double).event("double", double)).await;
    let client = test.client();

    assert_eq!(client.send_as::<BigEndian>("double", BigEndian(300)).await.unwrap().0, 600);
    assert_eq!(client.send_as::<Bytes>("double", BigEndian(1)).await.unwrap(), [0, 2][..]);

    client.emit("double", Bytes::from("odd")).await.unwrap();
    test.settled().await;
    let letter = &test.dead_letters("shop")[0];
    assert_eq!((&letter.envelope.body()[..], letter.attempts), (&b"odd"[..], 1));
}

#[derive(Default)]
struct Overlap {
    running: AtomicUsize,
    seen: AtomicBool,
}

/// Computes without yielding for a while, or until another run does so too.
async fn compute(State(overlap): State<Arc<Overlap>>, Json(is_heavy): Json<bool>) {
    let start = std::time::Instant::now();
    overlap.running.fetch_add(usize::from(is_heavy), SeqCst);
    while is_heavy && !overlap.seen.load(SeqCst) && start.elapsed().as_millis() < 20 {
        overlap.seen.fetch_or(overlap.running.load(SeqCst) > 1, SeqCst);
    }
    overlap.running.fetch_sub(usize::from(is_heavy), SeqCst);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_handler_that_computes_runs_on_two_threads_even_after_quick_runs() {
    for (quick_runs, is_call) in [(0, false), (2000, false), (0, true), (2000, true)] {
        let overlap = Arc::<Overlap>::default();
        let routes = Router::new().event("work", compute).request("work", compute);
        let test = shop(routes.with_state(overlap.clone())).await;
        let client = test.client();

        for (count, is_heavy) in [(quick_runs, false), (500, true)] {
            if is_call {
                let call = |_| client.send::<()>("work", &is_heavy).timeout(seconds(600));
                let calls = (0..count).map(call).map(IntoFuture::into_future);
                futures::future::try_join_all(calls).await.unwrap();
            } else {
                client.emit_all((0..count).map(|_| client.emit("work", &is_heavy))).await.unwrap();
            }
            test.settled().await;
        }

        assert!(overlap.seen.load(SeqCst), "after {quick_runs} quick runs; calls: {is_call}");
    }
}
