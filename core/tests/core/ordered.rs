//! Emitting many events in order.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Outbound, Settings, Stack};
use tokio::time::{Instant, sleep};

use crate::script::{Script, number};

/// A layer that waits a random time before and after each event, and refuses one.
fn delays(seed: u64, refused: usize) -> impl FnOnce(Stack<Outbound>) -> Stack<Outbound> {
    let rng = Mutex::new(Rng::with_seed(seed));
    move |next| {
        Stack::from_fn(move |event: Outbound| {
            let [before, after] = [(); 2].map(|()| rng.lock().u64(..8).checked_sub(3));
            let next = next.clone();
            let wait = async |millis: Option<u64>| {
                if let Some(millis) = millis {
                    sleep(Duration::from_millis(millis)).await;
                }
            };
            Box::pin(async move {
                wait(before).await;
                if number(event.envelope()) == refused {
                    return Err(Error::new(ErrorKind::PublishFailed, "refused"));
                }
                let confirmed = next.run(event).await;
                wait(after).await;
                confirmed
            })
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_delays_keeps_the_order_and_a_failure_ends_the_run() {
    for seed in 0..100 {
        let refused = Rng::with_seed(seed).usize(..200);
        let script = Arc::<Script>::default();
        let client = script.client(Settings::default(), delays(seed, refused));

        let ids = match client.emit_all((0..100).map(|n| client.emit("a", &n))).await {
            Ok(ids) => ids,
            Err(partial) => partial.confirmed,
        };

        let stored = &script.ledger.borrow().emitted;
        assert!(stored.iter().map(number).eq(0..refused.min(100)), "seed {seed}");
        assert!(stored.iter().map(|event| &event.id).eq(&ids), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn events_do_not_wait_for_a_round_trip_each() {
    let client = Arc::<Script>::default().client(Settings::default(), |bottom| bottom);
    let start = Instant::now();

    let ids = client.emit_all((10..100).map(|n| client.emit("a", &n))).await.unwrap();

    assert_eq!(ids.len(), 90);
    assert!(start.elapsed() < Duration::from_millis(10), "each confirmation takes 2 ms");
}
