//! User code that panics where the engine, and not a handler, calls it.

use std::fmt;

use postroad::{
    Endpoint, Handler, Inbound, Json, Next, Router, batch, from_fn, testing::TestBroker,
};
use tower::buffer::BufferLayer;

use crate::support::*;

/// Unlike `panic!`, this prints nothing.
fn blow_up() -> ! {
    std::panic::resume_unwind(Box::new("planned"))
}

#[derive(Debug)]
enum Trap {
    InDisplay,
    RefusesDisplay,
    InSource,
    IsItsOwnSource,
    InDrop,
}

impl fmt::Display for Trap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InDisplay => blow_up(),
            Self::RefusesDisplay => Err(fmt::Error),
            _ => f.write_str("a trap"),
        }
    }
}

impl std::error::Error for Trap {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::InSource => blow_up(),
            Self::IsItsOwnSource => Some(self),
            _ => None,
        }
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        if matches!(self, Self::InDrop) {
            blow_up();
        }
    }
}

const TRAPS: u32 = 7;

/// Fails in another way for each number below [`TRAPS`].
async fn trapped(Json(n): Json<u32>) -> Result<(), Trap> {
    match n {
        0 => Err(Trap::InDisplay),
        1 => Err(Trap::RefusesDisplay),
        2 => Err(Trap::InSource),
        3 => Err(Trap::InDrop),
        4 => std::panic::resume_unwind(Box::new(Trap::InDrop)),
        5 => {
            let _dropped_at_the_timeout = Trap::InDrop;
            std::future::pending().await
        }
        6 => Err(Trap::IsItsOwnSource),
        _ => Ok(()),
    }
}

async fn assert_each_trap_is_one_dead_letter(handler: Endpoint<()>) {
    let test = TestBroker::new().await;
    let shop = test.start("shop", Router::new().event("a", handler.attempts(3))).await;
    // The good events come first too, so that the dispatcher polls the handler itself.
    for n in (100..200).chain(0..100) {
        test.client().emit("a", &n).key("one").await.unwrap();
    }
    test.settled().await;

    let dead = test.dead_lettered::<u32>("shop");
    let dead: Vec<_> = dead.iter().map(|(n, letter)| (*n, letter.attempts)).collect();
    assert_eq!(dead, Vec::from_iter((0..TRAPS).map(|n| (n, 3))));
    assert!(shop.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn an_event_is_retried_and_becomes_a_dead_letter() {
    assert_each_trap_is_one_dead_letter(trapped.into_endpoint()).await;
}

#[tokio::test(start_paused = true)]
async fn so_does_an_event_of_a_batch() {
    let one_by_one = async |events: Vec<Json<u32>>| {
        for event in events {
            trapped(event).await?;
        }
        Ok::<_, Trap>(())
    };
    assert_each_trap_is_one_dead_letter(batch(one_by_one, 8, millis(1)).into_endpoint()).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_is_answered_with_an_error_and_the_next_one_works() {
    let test = shop(Router::new().request("ask", trapped.timeout(seconds(1)))).await;
    for n in 0..TRAPS {
        let error = test.client().send::<()>("ask", &n).await.unwrap_err();
        assert_eq!(error.code(), "HANDLER_ERROR", "trap {n}");
        test.client().send::<()>("ask", &TRAPS).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_goes_on_past_a_hook_whose_error_panics() {
    let test = TestBroker::new().await;
    let shop = test.start_with("shop", |app| {
        app.on_stop(async |_| Err(Trap::InDisplay.into()))
            .on_stop(async |_| trapped(Json(5)).await.map_err(Into::into))
            .on_stop(async |client| Ok(client.emit("last", ()).await.map(drop)?))
    });

    assert_eq!(shop.await.stop().await.unwrap_err().code(), "HANDLER_ERROR");
    assert_eq!(test.emitted::<()>("last").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_panics_under_a_buffer_fails_only_its_own_event() {
    let check = from_fn(|message: Inbound, next: Next<Inbound>| {
        if message.envelope().subject.as_str() == "a.bad" {
            blow_up();
        }
        next.run(message)
    });
    let buffered = nothing.layer(BufferLayer::<Inbound>::new(64)).layer(check);
    let test = shop(Router::new().event("a.*", buffered)).await;
    emit_and_settle(&test, &["a.bad", "a.good", "a.good"]).await;
    assert_eq!(test.dead_letters("shop").len(), 1);
}
