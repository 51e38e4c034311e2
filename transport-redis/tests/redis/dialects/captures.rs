//! Entries that a real BunSane wrote: each is read, and written alike.

use futures::future::join;
use postroad::{Bytes, Context, ErrorKind, HandlerError, Router};
use serde_json::{Value, json};

use super::{Fleet, Seen, in_a_minute, letters};

/// The stream and the fields of a sample.
fn capture(name: &str) -> (String, Vec<(String, String)>) {
    let file: Value = serde_json::from_str(include_str!("bunsane-captures.json")).unwrap();
    let sample = file["samples"].as_array().unwrap().iter().find(|s| s["name"] == name).unwrap();
    let fields: Vec<String> = serde_json::from_value(sample["fields"].clone()).unwrap();
    let fields = fields.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect();
    (sample["stream"].as_str().unwrap().into(), fields)
}

fn object(name: &str) -> Value {
    serde_json::from_str(&capture(name).1.pop().unwrap().1).unwrap()
}

/// Ids and times are blanked, and not removed, so that each must be there and of its type.
fn blanked(mut object: Value) -> Value {
    for key in ["emittedAt", "deadline", "respondedAt", "correlationId", "replyTo"] {
        if let Some(value) = object.get_mut(key) {
            *value = value.is_string().into();
        }
    }
    object
}

fn payload(object: &Value, key: &str) -> Bytes {
    object.get(key).map(Value::to_string).unwrap_or_default().into()
}

#[tokio::test]
async fn events_are_read_and_written_alike() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let record = seen.clone();
    let routes =
        Router::new().event("order.created", async move |context: Context, data: Bytes| {
            record.0.lock().unwrap().push((context, String::from_utf8(data.to_vec()).unwrap()));
        });
    let _app = fleet.app("notifications").routes(routes).start().await.unwrap();
    for name in ["event", "outbox_event"] {
        let ((stream, fields), expected) = (capture(name), object(name));
        let (context, data) = seen.of(&fleet.run::<String>("XADD", (&stream, "*", fields))).await;
        assert_eq!(serde_json::from_str::<Value>(&data).unwrap(), expected["data"]);
        assert_eq!(context.source(), expected["sourceApp"]);
        let sent_at = context.timestamp().duration_since(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(sent_at.as_millis() as u64, expected["emittedAt"]);

        let client = fleet.sender(context.source()).await.client().to("notifications");
        let id = client.emit("order.created", &expected["data"]).await.unwrap();
        let written = fleet.stored(&stream).pop().unwrap();
        assert_eq!((&written.id, written.fields.len()), (&id.to_string(), 1));
        assert_eq!(blanked(written.json("data")), blanked(expected));
    }
}

const EXCHANGES: [(&str, &str); 4] = [
    ("rpc_request", "rpc_reply_ok"),
    ("rpc_request", "rpc_reply_error_with_extensions"),
    ("rpc_request", "rpc_reply_not_found"),
    ("extra_rpc_request_undefined_data", "extra_rpc_reply_void"),
];

#[tokio::test]
async fn our_requests_are_like_theirs_and_their_replies_are_read() {
    let fleet = Fleet::bunsane();
    fleet.create_group("remote:orders", "orders");
    let gateway = fleet.sender("gateway").await;
    let mut answers = Vec::new();
    for (nth, (request, reply)) in EXCHANGES.into_iter().enumerate() {
        let (request, mut reply) = (object(request), object(reply));
        let subject = request["event"].as_str().unwrap();
        let call = gateway.client().to("orders").send::<Value>(subject, payload(&request, "data"));
        let respond = async {
            let written = fleet.entries("remote:orders", nth + 1).await[nth].json("data");
            reply["correlationId"] = written["correlationId"].clone();
            fleet.add(written["replyTo"].as_str().unwrap(), &[("data", &reply.to_string())]);
            assert_eq!(blanked(written), blanked(request.clone()));
        };
        answers.push(join(call.into_future(), respond).await.0);
    }
    let [Ok(order), Err(forbidden), Err(missing), Ok(Value::Null)] = &answers[..] else {
        panic!("{answers:?}");
    };
    assert_eq!(*order, object("rpc_reply_ok")["result"]);
    assert_eq!(forbidden.to_string(), "FORBIDDEN: forbidden (from orders)");
    assert_eq!(forbidden.extensions()["requiredRole"], "admin");
    assert_eq!(missing.kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn their_requests_are_read_and_our_replies_are_like_theirs() {
    let fleet = Fleet::bunsane();
    let forbidden = || {
        let error = HandlerError::new("FORBIDDEN", "forbidden").extension("orderId", "ord_private");
        Err::<(), _>(error.extension("requiredRole", "admin"))
    };
    let routes = Router::new()
        .request("order.get", async |asked: Bytes| {
            assert_eq!(asked, r#"{"id":"ord_1001"}"#);
            json!({"id": "ord_1001", "status": "pending", "totalCents": 4200})
        })
        .request("order.private", async move || forbidden())
        .request("void", async || Bytes::new());
    let _orders = fleet.app("orders").routes(routes).start().await.unwrap();
    let subjects = ["order.get", "order.private", "order.missing", "void"];
    for (nth, ((request, reply), subject)) in EXCHANGES.into_iter().zip(subjects).enumerate() {
        let mut request = object(request);
        (request["event"], request["deadline"]) = (subject.into(), in_a_minute().into());
        fleet.add("remote:orders", &[("data", &request.to_string())]);
        let written = fleet.entries(&capture(reply).0, nth + 1).await[nth].json("data");
        assert_eq!(written["correlationId"], request["correlationId"]);
        assert_eq!(blanked(written), blanked(object(reply)));
    }
}

#[tokio::test]
async fn a_dead_letter_is_read_and_written_alike() {
    let fleet = Fleet::bunsane();
    let (stream, fields) = capture("dlq_entry");
    fleet.run::<()>("XADD", (&stream, "*", &fields));
    let routes = Router::new().event("order.created", async || Err::<(), _>("no luck"));
    let app = fleet.app("notifications").attempts(2).backoff(std::time::Duration::from_millis(1));
    let app = app.routes(routes).start().await.unwrap();
    let theirs = letters(&app, "notifications", 1).await.remove(0);
    assert_eq!(theirs.envelope.id.to_string(), "1798869908115-0");
    assert_eq!((theirs.attempts, theirs.failed_at), (2, 1798869912854));
    assert_eq!(theirs.envelope.body(), r#"{"orderId":"ord_1002","failAlways":true}"#);

    let data = &fields[3].1;
    let id = fleet.add("remote:notifications", &[("data", data)]);
    let ours = fleet.entries(&stream, 2).await.remove(1).fields;
    let names = ["data", "delivery_count", "error", "handler", "moved_at", "original_id"];
    assert_eq!(Vec::from_iter(ours.keys()), names);
    assert_eq!([&ours["original_id"], &ours["delivery_count"], &ours["data"]], [&id, "2", data]);
    assert_eq!(ours["error"], "no luck");
}
