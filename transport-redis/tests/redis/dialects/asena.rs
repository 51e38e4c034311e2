//! Asena's format on Redis.

use std::time::Duration;

use futures::{StreamExt, future::join};
use postroad::{Admin, Bytes, Envelope, ErrorKind, Headers, Pattern};
use postroad_testbed::{Proxy, eventually};
use serde_json::{Value, json};

use super::{Fleet, ODD_PAYLOAD, Seen, letters, replay_all};

const EVENTS: &str = "asena:ms:evt";
const DEAD: &str = "asena:ms:dlq";
const CALLER: &str = "asena:ms:reply:b7e41c02-55aa-4d10-8c3f-91d2e3f4a5b6";
const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// Adds a request as an Asena caller does, and gives the reply.
async fn call(fleet: &Fleet, subject: &str, payload: &str) -> String {
    let (stream, now) = (format!("asena:ms:req:{subject}"), Envelope::now().to_string());
    let fields = [("p", subject), ("d", payload), ("h", "{}"), ("ts", &now), ("c", "c-1")];
    let mut add = redis::cmd("XADD");
    add.arg((stream, "*", &fields, "r", CALLER, "to", 60_000));
    let (mut listening, mut sending) = (fleet.connection(), fleet.connection());
    let wait = move || {
        let mut replies = listening.as_pubsub();
        replies.subscribe(CALLER).unwrap();
        replies.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        add.exec(&mut sending).unwrap();
        replies.get_message().unwrap().get_payload().unwrap()
    };
    tokio::task::spawn_blocking(wait).await.unwrap()
}

#[tokio::test]
async fn their_events_are_read() {
    let (fleet, seen) = (Fleet::asena(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let headers = json!({"traceparent": TRACE, "tenant": "Zoë", "n": 7}).to_string();
    let full = [("p", "cart.é"), ("d", ODD_PAYLOAD), ("h", &headers), ("ts", "5"), ("new", "1")];
    let (context, payload) = seen.of(&fleet.add(EVENTS, &full)).await;
    assert_eq!((context.subject().as_str(), &*payload), ("cart.é", ODD_PAYLOAD));
    let header = |name| context.headers().get(name).unwrap();
    assert_eq!(["traceparent", "tenant", "n"].map(header), [TRACE, "Zoë", "7"]);
    assert_eq!(context.timestamp(), std::time::UNIX_EPOCH + Duration::from_millis(5));

    for (field, payload) in [(("h", "["), "null"), (("d", "null"), "null"), (("d", "a b"), "a b")] {
        assert_eq!(seen.of(&fleet.add(EVENTS, &[("p", "cart.x"), field])).await.1, payload);
    }
    // Only the one that a handler was meant to get is a dead letter.
    for subject in ["other thing", "cart.not valid"] {
        fleet.add(EVENTS, &[("p", subject)]);
    }
    eventually("a dead letter", || !fleet.stored(DEAD).is_empty()).await;
    eventually("all to be settled", || fleet.pending(EVENTS, "shop").is_empty()).await;
    let [letter] = &letters(&app, "shop", 1).await[..] else { panic!("there is one letter") };
    assert!(letter.error.contains("cart.not valid"), "{}", letter.error);
}

#[tokio::test]
async fn our_events_have_their_fields_and_nothing_else_is_dropped() {
    let fleet = Fleet::of(postroad_redis::Dialect::asena().prefix("shop"));
    let app = fleet.sender("shop").await;
    let client = app.client();
    let id = client.emit("cart.é", Bytes::from(ODD_PAYLOAD)).header("traceparent", TRACE).await;
    client.emit("cart.empty", Bytes::new()).await.unwrap();
    let mut twice = Headers::new();
    (0..2).for_each(|_| twice.append("a", Some(b"1")));
    for (event, cause) in [
        (client.to("mailer").emit("a", ()), "an address"),
        (client.emit("a", ()).key("k"), "a key"),
        (client.emit("a", ()).header("a", b"\xff"), "is not text"),
        (client.emit("a", ()).headers(&twice), "several values"),
        (client.emit("a", Bytes::from("a b")), "not JSON"),
    ] {
        let error = event.await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains(cause),
            "{error}"
        );
    }
    let [full, empty] = &fleet.stored("shop:evt")[..] else { panic!("two were written") };
    assert_eq!(full.id, id.unwrap().to_string());
    assert_eq!(Vec::from_iter(full.fields.keys()), ["d", "h", "p", "ts"]);
    assert_eq!([&full.fields["p"], &full.fields["d"]], ["cart.é", ODD_PAYLOAD]);
    assert_eq!(full.json("h"), json!({"traceparent": TRACE}));
    assert!(full.json("ts").as_u64().unwrap().abs_diff(Envelope::now()) < 600_000);
    assert_eq!([&empty.fields["d"], &empty.fields["h"]], ["null", "{}"]);
}

#[tokio::test]
async fn they_call_us() {
    let (fleet, seen) = (Fleet::asena(), Seen::default());
    let (stream, now) = ("asena:ms:req:price.echo", Envelope::now().to_string());
    // Another service has had this one.
    fleet.add(stream, &[("p", "price.echo"), ("d", "1"), ("ts", &now), ("to", "600000")]);
    let app = fleet.service("shop", &seen).await;
    fleet.add(stream, &[("p", "price.echo"), ("d", "2"), ("ts", "5"), ("r", CALLER)]);
    fleet.add(stream, &[("p", "price.echo"), ("d", "3"), ("c", "c"), ("r", "other:channel")]);

    let echo = call(&fleet, "price.echo", ODD_PAYLOAD).await;
    assert_eq!(echo, format!(r#"{{"c":"c-1","ok":true,"d":{ODD_PAYLOAD}}}"#));
    let refusal: Value = serde_json::from_str(&call(&fleet, "price.refuse", "null").await).unwrap();
    let error =
        json!({"name": "NO_SKU", "message": "NO_SKU: unknown sku", "extensions": {"sku": "K9"}});
    assert_eq!(refusal, json!({"c": "c-1", "ok": false, "e": error}));
    assert!(call(&fleet, "price.raw", "null").await.contains("not JSON"));
    assert!(letters(&app, "shop", 1).await[0].error.contains("reply address"));
    assert_eq!(seen.now().len(), 1);
    assert_eq!(fleet.run::<i64>("TTL", stream), -1);
}

#[tokio::test]
async fn we_call_them_also_after_the_subscription_is_cut_or_silent() {
    let (fleet, stream) = (Fleet::asena(), "asena:ms:req:price.quote");
    fleet.create_group(stream, "pricing");
    let proxy = Proxy::start(fleet.redis.port());
    let url = format!("redis://{}?dialect=asena", proxy.address());
    let app = crate::shop::sender(&url).start().await.unwrap();
    let mut channel = String::new();
    let mut outcomes = Vec::new();
    for (nth, mut reply) in [
        json!({"ok": true, "d": {"cents": 1250}, "new": 1}),
        json!({"ok": true}),
        json!({"ok": false, "e": {"name": "RangeError", "message": "unknown sku"}}),
        json!({"ok": false, "e": {"name": "Error"}}),
    ]
    .into_iter()
    .enumerate()
    {
        let subscribers =
            |channel: &str| fleet.run::<(String, u8)>("PUBSUB", ("NUMSUB", channel)).1;
        match nth {
            1 => fleet.run::<()>("CLIENT", ("KILL", "TYPE", "pubsub")),
            2 => assert_eq!(proxy.silence_matching("SUBSCRIBE"), 1),
            _ => {}
        }
        let wanted = [0, 1, 2, 0][nth];
        eventually("a new subscription", || subscribers(&channel) >= wanted).await;
        let respond = async {
            let request = fleet.entries(stream, nth + 1).await.remove(nth).fields;
            assert_eq!(Vec::from_iter(request.keys()), ["c", "d", "h", "p", "r", "to", "ts"]);
            assert!((30_000..40_000).contains(&request["to"].parse::<u32>().unwrap()));
            (channel, reply["c"]) = (request["r"].clone(), request["c"].clone().into());
            assert!(fleet.run::<u8>("PUBLISH", (&channel, reply.to_string())) > 0);
        };
        let call = app.client().send::<Value>("price.quote", ());
        let outcome = join(call.into_future(), respond).await.0;
        outcomes.push(outcome.map_or_else(|error| error.to_string(), |value| value.to_string()));
    }
    let failures = ["RangeError: unknown sku", "HANDLER_ERROR: the handler failed"];
    assert_eq!(outcomes, [[r#"{"cents":1250}"#, "null"], failures].concat());
}

#[tokio::test]
async fn our_dead_letters_have_their_form_and_are_replayed_to_us_alone() {
    let (fleet, seen) = (Fleet::asena(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let id =
        fleet.add(EVENTS, &[("p", "mail.send"), ("d", "7"), ("h", r#"{"a":"b"}"#), ("x", "y")]);
    let letter = fleet.entries(DEAD, 1).await.remove(0).fields;
    let names = ["x", "origin_stream", "origin_group", "origin_id", "delivery_count", "error"];
    assert_eq!(names.map(|name| &letter[name]), ["y", EVENTS, "shop", &id, "2", "no mailbox"]);
    assert!(letter.contains_key("dlq_ts"));

    assert_eq!(replay_all(&app, "shop").await.done, 1);
    let (context, payload) = seen.at_least(4).await.remove(3);
    assert_eq!((context.id().to_string(), context.headers().get("a")), (id.clone(), Some("b")));
    let again = letters(&app, "shop", 1).await.remove(0).envelope;
    assert_eq!((again.id.to_string(), again.body()), (id, &payload.into()));
    assert_eq!(fleet.stored(EVENTS).len(), 1);
}

#[tokio::test]
async fn their_dead_letter_goes_back_to_its_own_group_while_the_entry_exists() {
    let fleet = Fleet::asena();
    let id = fleet.add(EVENTS, &[("p", "cart.closed"), ("d", "7")]);
    ["mailer", "audit"].iter().for_each(|group| fleet.create_group(EVENTS, group));
    for (group, id) in [("mailer", &*id), ("mailer", "1-0"), ("audit", &id)] {
        let origin = [("origin_stream", EVENTS), ("origin_group", group), ("origin_id", id)];
        fleet.add(DEAD, &[&[("p", "cart.closed"), ("delivery_count", "4")], &origin[..]].concat());
    }
    let operator = fleet.sender("operator").await;
    let admin = Admin::new(&operator.client());
    let status = admin.status().await.unwrap();
    let counts = status.iter().map(|status| (&*status.service, status.dead_letters));
    assert_eq!(Vec::from_iter(counts), [("audit", 1), ("mailer", 2)]);

    let tally = replay_all(&operator, "mailer").await;
    assert_eq!((tally.done, tally.kept), (1, 1));
    assert!(tally.first_kept.unwrap().1.message().contains("no longer has the event"));
    let [(reopened, _, idle, 0)] = &fleet.pending(EVENTS, "mailer")[..] else {
        panic!("not pending")
    };
    assert!(*reopened == id && *idle > 60_000);
    assert_eq!((fleet.pending(EVENTS, "audit").len(), fleet.stored(DEAD).len()), (0, 2));

    let mut tail = admin.tail(&Pattern::new("*.paid").unwrap()).await.unwrap();
    let id = fleet.add(EVENTS, &[("p", "cart.paid")]);
    assert_eq!(tail.next().await.unwrap().unwrap().id.to_string(), id);
    fleet.remove_idle_service(&admin, EVENTS, "audit").await;
    assert_eq!(admin.status().await.unwrap().len(), 1);
}
