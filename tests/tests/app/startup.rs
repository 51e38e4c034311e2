//! The checks and the log of a start.

use std::{io::Read, time::Duration};

use postroad::{App, AppBuilder, Handler, Router, memory::MemoryBroker, transport::IntoTransport};

use crate::support::*;

fn app(broker: &MemoryBroker, service: &str) -> AppBuilder {
    App::builder(service).transport(broker.transport())
}

#[tokio::test(start_paused = true)]
async fn a_start_names_the_fault_and_the_fix_before_any_hook_runs() {
    let (broker, notes) = (MemoryBroker::new(), Notes::default());
    let with = |routes: Router| app(&broker, "shop").routes(routes);
    let ask = || Router::new().request("ask", nothing);
    let one = broker.transport().into_transport();
    let faults = [
        (with(Router::new().request("a.*", nothing)), "INVALID_CONFIG", "use `event`"),
        (with(Router::new().nest("a.*", Router::new())), "INVALID_CONFIG", "prefix \"a.*\""),
        (with(Router::new().nest("a.", ask())), "INVALID_SUBJECT", "empty segment"),
        (with(Router::new().event("a*", nothing)), "INVALID_SUBJECT", "whole segment"),
        (with(ask().request("ask", fail)), "INVALID_CONFIG", "two handlers, nothing and fail"),
        (with(ask().transport("kafka")), "TRANSPORT_NOT_FOUND", "one of [\"default\"]"),
        (App::builder("shop").routes(ask()), "NO_TRANSPORT", ".transport("),
        (app(&broker, ""), "INVALID_CONFIG", "no service name"),
        (app(&broker, "my shop"), "INVALID_CONFIG", "service name \"my shop\""),
        (with(ask()).namespace("a:b"), "INVALID_CONFIG", "namespace \"a:b\""),
        (with(ask()).transport(broker.transport()), "INVALID_CONFIG", "added twice"),
        (
            App::builder("shop").transport(one.clone()).named_transport("again", one),
            "INVALID_CONFIG",
            "added twice",
        ),
        (with(ask()).lease(Duration::ZERO), "INVALID_CONFIG", "lease must be"),
        (with(Router::new().event("a", fail.attempts(0))), "INVALID_CONFIG", "route a: attempts"),
        (with(Router::new().request("a", fail.concurrency(0))), "INVALID_CONFIG", "concurrency"),
    ];

    for (app, code, words) in faults {
        let notes = notes.clone();
        let app = app.on_start(move |_| async move {
            notes.add(words);
            Ok(())
        });
        let error = app.start().await.unwrap_err();
        assert!(error.code() == code && error.message().contains(words), "{words}: {error}");
    }
    assert_eq!(notes.take(), [""; 0]);
}

#[test]
fn a_bad_url_is_refused_without_its_password() {
    for url in ["localhost", "amqp://u:hunter2@host", "memory://u:hunter2@host"] {
        let error = postroad::transport(url).err().unwrap();
        assert!(
            error.code() == "INVALID_CONFIG" && !error.message().contains("hunter2"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_resolved_route_is_logged() {
    // Global, since a subscriber of one thread can miss a line that another test reached first.
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_env_filter("postroad::app=info");
    subscriber.with_writer(std::sync::Mutex::new(log.reopen().unwrap())).init();
    // A line that another test reached during `init` was judged with no subscriber.
    tracing::callsite::rebuild_interest_cache();
    let routes = Router::new().request("create", nothing).event("*", fail.named("audit"));

    let logged = app(&MemoryBroker::new(), "logged").routes(Router::new().nest("order", routes));
    logged.start().await.unwrap().shutdown().await.unwrap();

    let mut text = String::new();
    log.as_file().read_to_string(&mut text).unwrap();
    for route in ["request order.create -> nothing", "event order.* -> audit"] {
        assert!(
            text.contains(&format!("{route} service=\"logged\" transport=\"default\"")),
            "{text}"
        );
    }
}
