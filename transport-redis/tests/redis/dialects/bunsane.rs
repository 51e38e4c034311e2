//! BunSane's format, beyond what was captured.

use futures::{StreamExt, future::join};
use postroad::{Admin, Bytes, Counter, Envelope, ErrorKind, Pattern};
use postroad_core::Outlet;
use postroad_testbed::eventually;
use serde_json::{Value, json};

use super::{Fleet, ODD_PAYLOAD, Seen, in_a_minute, letters, replay_all};

const INBOX: &str = "remote:shop";

fn request(subject: &str, reply_to: &str, deadline: u64) -> String {
    let id = format!("call-{deadline}");
    let request = json!({"kind": "rpc_request", "sourceApp": "web", "event": subject, "data": 7,
        "emittedAt": deadline - 5000, "correlationId": id, "replyTo": reply_to, "deadline": deadline});
    request.to_string()
}

#[tokio::test]
async fn payloads_cross_unchanged_and_unknown_parts_are_ignored() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let odd = format!(r#"{{"kind":7,"new":[],"event":"cart.\u00e9","data":{ODD_PAYLOAD}}}"#);
    for (data, payload) in [
        (r#"{"event":"cart.closed","emittedAt":"soon"}"#, "null"),
        (r#"{"event":"cart.closed","data":null,"emittedAt":1.8e12}"#, "null"),
        (&odd, ODD_PAYLOAD),
    ] {
        let id = fleet.add(INBOX, &[("unknown", "field"), ("data", data)]);
        assert_eq!(seen.of(&id).await.1, payload);
    }
    assert_eq!(seen.now()[2].0.subject().as_str(), "cart.é");
    app.client().to("web").emit("cart.é", Bytes::from(ODD_PAYLOAD)).await.unwrap();
    assert!(fleet.stored("remote:web")[0].fields["data"].contains(ODD_PAYLOAD));
}

#[tokio::test]
async fn a_chosen_id_travels_as_an_outbox_events_does() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let id = app.client().to("shop").emit("cart.closed", ()).id("row-1".into()).await.unwrap();
    assert_eq!(*seen.of("row-1").await.0.id(), id);
    assert_eq!(fleet.stored(INBOX)[0].json("data")["correlationId"], "row-1");
}

#[tokio::test]
async fn what_the_format_cannot_carry_is_refused() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let (nowhere, web) = (app.client(), app.client().to("web"));
    for (outcome, cause) in [
        (nowhere.emit("a", ()).await.map(drop), "`to(app)`"),
        (nowhere.to("*").emit("a", ()).await.map(drop), "`to(app)`"),
        (nowhere.send::<()>("a", ()).await, "`to(app)`"),
        (web.emit("a", ()).key("k").await.map(drop), "a key"),
        (web.emit("a", ()).tombstone().await.map(drop), "a tombstone"),
        (web.emit("a", ()).header("tenant", "7").await.map(drop), "\"tenant\""),
        (web.emit("a", Bytes::from("1}")).await.map(drop), "not JSON"),
        (web.send::<()>("a", Bytes::from_static(b"\"\xff\"")).await, "not JSON"),
        (nowhere.to("shop").send::<()>("price.raw", ()).await, "not JSON"),
        (web.send::<()>("a", ()).await, "NOT_FOUND"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(fleet.stored("remote:web").is_empty());
    web.emit("a", ()).header("traceparent", "00-…").await.unwrap();
}

#[tokio::test]
async fn errors_keep_a_numeric_code_and_never_pose_as_the_callers_own() {
    let fleet = Fleet::bunsane();
    fleet.create_group(INBOX, "shop");
    let web = fleet.sender("web").await;
    let errors = [
        (json!({"code": 23505, "message": "düplicate"}), ErrorKind::Custom, "23505: düplicate"),
        (json!({"code": "TIMEOUT", "message": "db"}), ErrorKind::Custom, "TIMEOUT: db"),
        (json!({"code": "NOT_FOUND", "message": "gone"}), ErrorKind::Custom, "NOT_FOUND: gone"),
        (Value::Null, ErrorKind::HandlerError, "HANDLER_ERROR: the handler failed"),
    ];
    for (nth, (error, kind, text)) in errors.into_iter().enumerate() {
        let respond = async {
            let request = fleet.entries(INBOX, nth + 1).await[nth].json("data");
            let (id, to) = (&request["correlationId"], request["replyTo"].as_str().unwrap());
            let unclear = json!({"correlationId": id, "success": "true", "result": 1});
            let failed = json!({"correlationId": id, "success": false, "error": error, "new": 1});
            for reply in ["{", &unclear.to_string(), &failed.to_string()] {
                fleet.add(to, &[("data", reply)]);
            }
        };
        let call = web.client().to("shop").send::<u8>("price.get", ());
        let error = join(call.into_future(), respond).await.0.unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (kind, text));
    }
}

#[tokio::test]
async fn old_requests_do_not_run_and_replies_go_only_to_reply_streams() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let (long_ago, caller) = (Envelope::now() - 3_600_000, "rpc:responses:web-1");
    for (subject, reply_to, deadline) in [
        ("price.echo", caller, long_ago),
        ("price.unserved", caller, long_ago),
        ("price.echo", "remote:billing", in_a_minute()),
        ("price.echo", "rpc:responses:a:b", in_a_minute()),
        ("price.echo", caller, in_a_minute()),
    ] {
        fleet.add(INBOX, &[("data", &request(subject, reply_to, deadline))]);
    }
    let app = fleet.service("shop", &seen).await;
    assert_eq!(fleet.entries(caller, 1).await[0].json("data")["result"], 7);
    assert!(letters(&app, "shop", 2).await[0].error.contains("reply address"));
    eventually("all to be settled", || fleet.pending(INBOX, "shop").is_empty()).await;
    assert_eq!((seen.now().len(), fleet.stored(caller).len()), (1, 1));
    assert_eq!(fleet.run::<u8>("EXISTS", ("remote:billing", "rpc:responses:a:b")), 0);
    let expiries = || fleet.run::<Vec<String>>("KEYS", "*:expiries").pop().unwrap_or_default();
    eventually("the replies to have an expiry", || fleet.run("HEXISTS", (expiries(), caller)))
        .await;
    let counters = Outlet::of(&app.client()).unwrap().identity().counters.clone();
    assert_eq!(counters.get(Counter::RequestsExpired), 1);
}

#[tokio::test]
async fn their_dead_letters_are_replayed_unless_they_are_calls() {
    let fleet = Fleet::bunsane();
    let event =
        json!({"kind": "event", "sourceApp": "web", "event": "a", "data": 1, "emittedAt": 5});
    for data in [event.to_string(), request("a", "rpc:responses:x", 5000)] {
        let notes = [("original_id", "9-0"), ("delivery_count", "3"), ("moved_at", "10")];
        fleet.add("remote:shop:dlq", &[&notes[..], &[("data", &data)]].concat());
    }
    let tally = replay_all(&fleet.sender("operator").await, "shop").await;
    assert_eq!((tally.done, tally.kept), (1, 1));
    let mut replayed = fleet.stored(INBOX).pop().unwrap().json("data");
    assert_eq!(replayed.as_object_mut().unwrap().remove("correlationId").unwrap(), "9-0");
    assert_eq!((replayed, fleet.stored("remote:shop:dlq").len()), (event, 1));
}

#[tokio::test]
async fn our_dead_letters_are_replayed_with_their_ids() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let id = app.client().to("shop").emit("mail.send", &1).await.unwrap();
    letters(&app, "shop", 1).await;
    assert_eq!(replay_all(&app, "shop").await.done, 1);
    assert!(seen.at_least(4).await.iter().all(|(context, _)| *context.id() == id));
    assert_eq!(letters(&app, "shop", 1).await[0].envelope.id, id);
}

#[tokio::test]
async fn status_and_tail_see_their_apps() {
    let fleet = Fleet::of(postroad_redis::Dialect::bunsane().secret("").prefix("a[1]:"));
    let event = |subject: &str| json!({"sourceApp": "web", "event": subject}).to_string();
    fleet.create_group("a[1]:mailer", "mailer");
    fleet.add("a[1]:mailer", &[("data", &event("cart.old"))]);
    fleet.add("a[1]:mailer:dlq", &[("data", &event("cart.dead"))]);
    let operator = fleet.sender("operator").await;
    let admin = Admin::new(&operator.client());
    let [mailer] = &admin.status().await.unwrap()[..] else { panic!("there is one app") };
    assert_eq!(
        (&*mailer.service, mailer.backlogs[0].unread, mailer.dead_letters),
        ("mailer", 1, 1)
    );

    let tail = admin.tail(&Pattern::new("cart.*").unwrap()).await.unwrap();
    fleet.add("a[1]:mailer", &[("data", &request("cart.get", "rpc:responses:x", 5000))]);
    fleet.add("a[1]:mailer", &[("data", &event("cart.one"))]);
    fleet.add("a[1]:newcomer", &[("data", &event("cart.two"))]);
    let subjects = tail.take(2).map(|event| event.unwrap().subject.to_string());
    assert_eq!(subjects.collect::<Vec<_>>().await, ["cart.one", "cart.two"]);
}
