//! BunSane's signatures.

use futures::future::join;
use hmac::{Hmac, KeyInit, Mac};
use postroad::Router;
use postroad_redis::Dialect;
use serde_json::{Value, json};

use super::{Fleet, Seen, letters, replay_all};

const INBOX: &str = "remote:shop";
const VECTOR: &str = r#"{"kind":"event","sourceApp":"shop","event":"cart.closed","data":{"total":12.50,"b":1.0,"10":"x","9":"é"},"emittedAt":1800000000000,"sig":"ce4f5376b9e1c7a1914aa8eee8b73b0bdbc28fa927eae2c5ffebc94de0bbcd5e"}"#;

fn fleet() -> Fleet {
    Fleet::of(Dialect::bunsane().secret("demo-key"))
}

/// Right for flat objects of plain keys and whole numbers.
fn signed(mut object: Value) -> Value {
    object.as_object_mut().unwrap().remove("sig");
    object.sort_all_objects();
    let mac = Hmac::<sha2::Sha256>::new_from_slice(b"demo-key").unwrap();
    object["sig"] =
        hex::encode(mac.chain_update(object.to_string()).finalize().into_bytes()).into();
    object
}

#[tokio::test]
async fn only_a_well_signed_entry_reaches_a_handler_even_through_a_replay() {
    let (fleet, seen) = (fleet(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    for forged in [
        VECTOR.replace("12.50", "1250"),
        VECTOR.replace("\"sig\"", "\"gis\""),
        VECTOR.replace("\"kind\"", "\"handler\":\"x\",\"kind\""),
        VECTOR.replace("\"kind\"", "\"data\":0,\"kind\""),
    ] {
        fleet.add(INBOX, &[("data", &forged)]);
    }
    seen.of(&fleet.add(INBOX, &[("data", VECTOR)])).await;
    letters(&app, "shop", 4).await;
    let tally = replay_all(&app, "shop").await;
    assert_eq!((tally.done, tally.kept, seen.now().len()), (0, 4, 1));
}

#[tokio::test]
async fn our_own_streams_take_only_signed_entries() {
    const OURS: &str = "postroad:bunsane:remote%3A";
    let (fleet, seen) = (fleet(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let older = fleet.app("shop").routes(Router::new().event("mail.send", async || {}));
    let _older = older.start().await.unwrap();
    // Either replica may read an entry, and the older one hands it over.
    let hand_over = format!("{OURS}:handover:{{shop}}:cart.*");
    while !fleet.run::<bool>("EXISTS", &hand_over) {
        seen.of(&fleet.add(INBOX, &[("data", VECTOR)])).await;
    }

    for stream in [hand_over, format!("{OURS}:events:{{cart}}")] {
        fleet.add(&stream, &[("subject", "cart.unsigned"), ("data", "1")]);
    }
    let registry = format!("{OURS}:registry:{{{OURS}}}");
    fleet.run::<()>("HSET", (format!("{registry}:families"), "events cart", 0));
    fleet.run::<()>("HSET", (format!("{registry}:bell"), "*", "rung"));
    letters(&app, "shop", 2).await;
    assert!(seen.now().iter().all(|(context, _)| context.source() == "shop"));
}

#[tokio::test]
async fn calls_are_signed_both_ways_and_a_forged_reply_is_ignored() {
    let (fleet, seen) = (fleet(), Seen::default());
    let app = fleet.service("shop", &seen).await;
    let request = json!({"kind": "rpc_request", "event": "price.echo", "data": "é",
        "correlationId": "1", "replyTo": "rpc:responses:web"});
    fleet.add(INBOX, &[("data", &signed(request).to_string())]);
    let reply = fleet.entries("rpc:responses:web", 1).await[0].json("data");
    assert_eq!((&reply["result"], &reply), (&json!("é"), &signed(reply.clone())));

    fleet.create_group("remote:web", "web");
    let respond = async {
        let request = fleet.entries("remote:web", 1).await[0].json("data");
        assert_eq!(request, signed(request.clone()));
        let reply =
            |n| json!({"correlationId": request["correlationId"], "success": true, "result": n});
        for reply in [reply(1), signed(reply(2))] {
            fleet.add(request["replyTo"].as_str().unwrap(), &[("data", &reply.to_string())]);
        }
    };
    let call = app.client().to("web").send::<u8>("page.count", &7);
    assert_eq!(join(call.into_future(), respond).await.0.unwrap(), 2);
}

#[tokio::test]
async fn a_signed_letter_is_replayed_only_with_the_secret() {
    let mut fleet = Fleet::bunsane();
    fleet.add("remote:shop:dlq", &[("original_id", "9-0"), ("data", VECTOR)]);
    let tally = replay_all(&fleet.sender("operator").await, "shop").await;
    assert!(tally.first_kept.unwrap().1.message().contains("BUNSANE_RPC_SECRET"));

    fleet.dialect = fleet.dialect.secret("demo-key");
    let seen = Seen::default();
    replay_all(&fleet.service("shop", &seen).await, "shop").await;
    seen.of("9-0").await;
}
