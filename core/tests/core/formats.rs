//! What an earlier release has stored, and what a later one writes.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use postroad_core::{
    Error, ErrorKind, Settings,
    engine::RouteKind::Event,
    transport::{HeaderFormat, StallKind},
};
use tokio::time::sleep;

use crate::script::{Script, Settled};

#[test]
fn an_error_of_an_unknown_kind_keeps_its_code() {
    let json =
        br#"{"kind":"THROTTLED","code":"SLOW_DOWN","message":"later","responder":"pay","new":1}"#;
    let error = Error::from_json(json);
    assert_eq!((error.kind(), error.code()), (ErrorKind::Unknown, "SLOW_DOWN"));
    assert_eq!((error.message(), error.responder()), ("later", Some("pay")));
}

#[test]
fn an_error_keeps_its_source_and_does_not_send_it() {
    let cause = std::io::Error::other("the socket is closed");
    let error = Error::new(ErrorKind::Unavailable, "no answer").with_source(cause);
    let source = std::error::Error::source(&error).unwrap();
    assert!(source.downcast_ref::<std::io::Error>().is_some());
    assert!(!String::from_utf8(error.to_json()).unwrap().contains("socket"));
}

#[test]
fn only_a_higher_version_is_a_newer_format() {
    for (version, is_newer) in [("1", false), ("2", true), ("0", false), ("two", false)] {
        let headers = [("postroad-v", Some(version.as_bytes())), ("postroad-subject", Some(b"a"))];
        let read = HeaderFormat::Binary.read(headers.into_iter(), None, None, || "id".into());
        assert_eq!(read.newer_format, is_newer, "version {version}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_in_a_newer_format_waits_with_its_key_and_is_given_back() {
    for (unreadable_key, expected) in
        [(None, &[1, 2, 3][..]), (Some(&[1][..]), &[2, 3]), (Some(&[]), &[3])]
    {
        let (script, engine) =
            Script::start(Settings::default(), &[(Event, "a")], async |_| Ok(Bytes::new())).await;
        let stream = script.stream();
        let keys = [(0, None), (1, Some(1)), (2, Some(2)), (3, None)];
        let mut events = keys.map(|(tag, key)| stream.delivery(tag, "a", key));
        events[0].newer_format = true;
        Arc::make_mut(&mut events[0].envelope).key = unreadable_key.map(Bytes::from_static);
        script.feed().events().push(events.into());
        sleep(Duration::from_secs(600)).await;

        let done: Vec<_> = script.settled(0).await.iter().map(|(tag, _)| *tag).collect();
        assert_eq!(done, expected);
        assert_eq!(script.stalls().list()[0].kind, StallKind::NewerFormat);

        engine.drain(Duration::from_secs(1)).await;
        let rest = script.settled(4).await.split_off(done.len());
        assert!(rest.iter().all(|(_, how)| matches!(how, Settled::Released(_))), "{rest:?}");
        assert_eq!(
            (script.ledger.borrow().dead_letters.len(), script.stalls().list()),
            (0, vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_one_count_of_the_first_release_goes_on_unless_it_is_over_the_handlers_limit() {
    for (stored, expected) in [
        (r#"{"attempts":3,"finished":["0"]}"#, &["1:4"][..]),
        (r#"{"attempts":3}"#, &["0:4", "1:4"]),
        (r#"{"attempts":99,"finished":["0"]}"#, &["1:1"]),
    ] {
        let runs = Arc::new(Mutex::new(Vec::new()));
        let noted = Arc::clone(&runs);
        let routes = [(Event, "a"), (Event, "a")];
        let (script, _engine) = Script::start(Settings::default(), &routes, move |message| {
            noted.lock().push(format!("{}:{}", message.route().name, message.attempt()));
            async { Ok(Bytes::new()) }
        })
        .await;
        let mut event = script.stream().delivery(0, "a", None);
        event.progress = serde_json::from_str(stored).unwrap();
        script.feed().events().push(vec![event]);
        script.settled(1).await;
        assert_eq!(*runs.lock(), expected, "{stored}");
    }
}
