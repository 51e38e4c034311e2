//! The error codes that senders see.

use postroad::{App, Bytes, ErrorKind, Handler, HandlerError, Json, Router};
use tokio::time::Instant;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_subject_that_was_never_served_fails_at_once_and_one_that_was_waits() {
    let test = shop(Router::new()).await;
    let (client, start) = (test.client(), Instant::now());
    assert_eq!(client.send::<()>("ask", ()).await.unwrap_err().kind(), ErrorKind::NotFound);

    test.start("shop", Router::new().request("ask", nothing)).await.stop().await.unwrap();
    assert_eq!(client.to("x").send::<()>("ask", ()).await.unwrap_err().code(), "NOT_FOUND");
    assert!(start.elapsed().is_zero());

    assert_eq!(client.send::<()>("ask", ()).await.unwrap_err().code(), "TIMEOUT");
    assert_eq!(start.elapsed(), seconds(30));
}

#[tokio::test(start_paused = true)]
async fn a_handlers_own_error_arrives_whole() {
    let refuse = || async {
        Err::<(), _>(HandlerError::new("NOT_FOUND", "no such order").extension("id", 7))
    };
    let test = shop(Router::new().request("ask", refuse)).await;

    let error = test.client().send::<()>("ask", ()).await.unwrap_err();

    assert_eq!((error.kind(), error.code()), (ErrorKind::Custom, "NOT_FOUND"));
    assert_eq!((error.message(), error.responder()), ("no such order", Some("shop")));
    assert_eq!(error.extensions()["id"], 7);
}

#[tokio::test(start_paused = true)]
async fn the_cause_of_a_failure_panic_or_timeout_stays_with_the_responder() {
    async fn panics() {
        panic!("hunter2");
    }
    let routes = Router::new().request("fails", fail).request("panics", panics);
    let test = shop(routes.request("hangs", hang.timeout(seconds(1)))).await;

    // Enough calls for a route to go from tasks to running in its dispatcher.
    for subject in ["fails", "panics", "hangs"].repeat(20) {
        let error = test.client().send::<()>(subject, ()).await.unwrap_err();
        let id = test.calls().pop().unwrap().id.to_string();
        assert_eq!(error.code(), "HANDLER_ERROR");
        assert!(error.message().contains(&id) && !format!("{error:?}").contains("hunter2"));
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_misnamed_too_large_or_does_not_decode_is_refused() {
    let grow = |Json(size): Json<usize>| async move { Bytes::from(vec![b'x'; size]) };
    let test = shop(Router::new().request("grow", grow)).await;
    let client = test.client();
    let not_json = std::collections::BTreeMap::from([((1, 2), 3)]);

    let codes = [
        (client.send::<()>("grow", "text").await.err(), "INVALID_PAYLOAD"),
        (client.send::<()>("grow", &1).await.err(), "INVALID_PAYLOAD"),
        (client.emit("a", &not_json).await.err(), "INVALID_PAYLOAD"),
        (client.emit("a b", ()).await.err(), "INVALID_SUBJECT"),
        (client.scoped("a.*").emit("b", ()).await.err(), "INVALID_SUBJECT"),
        (client.emit("a", Bytes::from(vec![0; 1_000_001])).await.err(), "TOO_LARGE"),
        (client.send::<()>("grow", &1_000_001).await.err(), "TOO_LARGE"),
        (client.send::<()>("*", ()).await.err(), "INVALID_TARGET"),
        (client.to("*").send::<()>("grow", ()).await.err(), "INVALID_TARGET"),
        (client.to("a b").emit("a", ()).await.err(), "INVALID_TARGET"),
        (client.transport("other").emit("a", ()).await.err(), "TRANSPORT_NOT_FOUND"),
    ];

    for (position, (error, code)) in codes.into_iter().enumerate() {
        assert_eq!(error.as_ref().map(|error| error.code()), Some(code), "case {position}");
    }
    assert!(test.events().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_app_without_a_transport_starts_and_says_why_it_cannot_send() {
    let app = App::builder("shop").start().await.unwrap();
    assert_eq!(app.client().emit("a", ()).await.unwrap_err().code(), "NO_TRANSPORT");
}
