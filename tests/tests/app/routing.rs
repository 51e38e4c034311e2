//! Which handler gets which message, and under which name and settings.

use postroad::{
    App, Backoff, Handler, Router, absolute, memory::MemoryBroker, testing::TestBroker,
};
use tokio::time::Instant;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn prefixes_nest_and_absolute_names_escape_them() {
    let notes = Notes::default();
    let orders = Router::new()
        .request("create", notes.handler("call"))
        .event("created", notes.handler("exact"))
        .event("*", notes.handler("wild"))
        .event(absolute("payment.*"), notes.handler("absolute"));
    let test = shop(Router::new().nest("eu", Router::new().nest("order", orders))).await;

    test.client().scoped("eu").scoped("order").send::<()>("create", ()).await.unwrap();
    let unheard = ["eu.order", "order.created", "eu.order.create.not"];
    emit_and_settle(&test, &["eu.order.created", "payment.card.ok", "eu.payment.ok"]).await;
    emit_and_settle(&test, &unheard[..2]).await;
    emit_and_settle(&test, &unheard[2..]).await;

    assert_eq!(
        notes.take_sorted(),
        [
            "absolute payment.card.ok",
            "call eu.order.create",
            "exact eu.order.created",
            "wild eu.order.create.not",
            "wild eu.order.created",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn merged_routes_add_up_and_inherited_ones_give_way() {
    let notes = Notes::default();
    let base = Router::new()
        .event("merged", notes.handler("base"))
        .event("kept", notes.handler("base"))
        .request("ask", notes.handler("base"));
    let routes = Router::new()
        .inherit(base)
        .event("merged", notes.handler("own"))
        .request("ask", notes.handler("own"))
        .merge(Router::new().event("merged", notes.handler("other")));
    let test = shop(Router::new().nest("x", routes)).await;

    test.client().send::<()>("x.ask", ()).await.unwrap();
    emit_and_settle(&test, &["x.merged", "x.kept"]).await;

    assert_eq!(notes.take_sorted(), ["base x.kept", "other x.merged", "own x.ask", "own x.merged"]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_named_after_its_function_its_pattern_or_by_hand() {
    let routes = Router::new()
        .event("a.b", fail)
        .event("a.*", fail)
        .event("a.*", fail)
        .event("*.b", || async { fail().await })
        .event("*", fail.named("audit"));
    let test = shop(routes).await;

    emit_and_settle(&test, &["a.b"]).await;

    let mut names: Vec<_> = test.dead_letters("shop").into_iter().flat_map(|d| d.handler).collect();
    names.sort();
    assert_eq!(names, ["*.b", "audit", "fail@a.*", "fail@a.*#2", "fail@a.b"]);
}

#[tokio::test(start_paused = true)]
async fn a_route_has_its_own_attempts_backoff_and_timeout() {
    let own = hang.attempts(3).backoff(Backoff::fixed(seconds(100))).timeout(seconds(2));
    let test = TestBroker::new().await;
    let routes = Router::new().event("a", own).event("a", fail);
    test.start_with("shop", |app| app.attempts(2).routes(routes)).await;
    let start = Instant::now();

    emit_and_settle(&test, &["a"]).await;

    let letters = test.dead_letters("shop");
    assert_eq!(letters.iter().map(|letter| letter.attempts).collect::<Vec<_>>(), [2, 3]);
    assert_eq!(letters[1].error, "the handler timed out after 2s");
    assert!((166..=206).contains(&start.elapsed().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn a_route_has_its_own_slots() {
    let test = TestBroker::new().await;
    let routes =
        Router::new().event("own", take_a_second.concurrency(4)).event("shared", take_a_second);
    test.start_with("shop", |app| app.concurrency(2).routes(routes)).await;

    for (subject, rounds) in [("own", 2), ("shared", 4)] {
        let start = Instant::now();
        emit_and_settle(&test, &[subject; 8]).await;
        assert_eq!(start.elapsed().as_secs(), rounds, "{subject}");
    }
}

#[tokio::test(start_paused = true)]
async fn routers_and_clients_choose_a_transport_by_name() {
    let (notes, test, audit) = (Notes::default(), TestBroker::new().await, MemoryBroker::new());
    let routes = Router::new()
        .request("ask", notes.handler("default"))
        .merge(Router::new().request("ask", notes.handler("audit")).transport("audit"));
    let describe = |app: postroad::AppBuilder| app.named_transport("audit", audit.transport());
    let client = test.start_with("shop", |app| describe(app).routes(routes)).await.client();

    client.transport("audit").send::<()>("ask", ()).await.unwrap();
    client.send::<()>("ask", ()).await.unwrap();

    assert_eq!(notes.take(), ["audit ask", "default ask"]);
    assert_eq!(test.calls().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_message_with_a_target_goes_to_that_service_alone() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    for name in ["billing", "mail"] {
        let routes = Router::new().event("due", notes.handler(name));
        test.start(name, routes.request("ask", notes.handler(name))).await;
    }

    test.client().to("mail").send::<()>("ask", ()).await.unwrap();
    test.client().to("billing").emit("due", ()).await.unwrap();
    test.client().to("billing").emit("unknown", ()).await.unwrap();
    test.settled().await;

    assert_eq!(notes.take(), ["mail ask", "billing due"]);
    let letter = &test.dead_letters("billing")[0];
    assert_eq!(letter.envelope.subject.as_str(), "unknown");
    assert_eq!(letter.error, "no pattern that billing has recorded matches unknown");
}

#[tokio::test(start_paused = true)]
async fn only_a_named_memory_url_is_shared_and_only_within_a_namespace() {
    let start = async |url, namespace, routes: Router| {
        let app = App::builder("shop").transport(postroad::transport(url).unwrap());
        app.namespace(namespace).routes(routes).start().await.unwrap()
    };
    let serve = || Router::new().request("ask", nothing);
    let _servers =
        [start("memory://", "a", serve()).await, start("memory://routing", "a", serve()).await];

    for (url, namespace, is_served) in [
        ("memory://routing", "a", true),
        ("memory://routing", "b", false),
        ("memory://routing-other", "a", false),
        ("memory://", "a", false),
    ] {
        let caller = start(url, namespace, Router::new()).await;
        assert_eq!(caller.client().send::<()>("ask", ()).await.is_ok(), is_served, "{url}");
    }
}
