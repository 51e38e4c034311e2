use std::time::{Duration, SystemTime};

use postroad::{
    Bytes, ErrorKind, Headers,
    outbox::{EmitWithin, cancel},
};

use crate::support::Shop;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn an_event_arrives_as_a_direct_one_would_but_only_after_a_commit() {
    let shop = Shop::new().await;
    let ((_audit, seen), orders) = (shop.audit().await, shop.orders().await);
    let client = orders.client().scoped("order").to("audit");
    let mut undone = shop.outbox.pool().begin().await.unwrap();
    client.emit("undone", ()).within(&mut undone).await.unwrap();
    undone.rollback().await.unwrap();

    let values: [&[u8]; 4] = [br#"{"a":"\u0000\\'"}"#, b"nul\0", b"\xff\xfe", b""];
    for (count, bytes) in (1..).zip(values.map(Bytes::from_static)) {
        let mut headers = Headers::new();
        for (name, value) in [("z", Some(bytes.clone())), ("a", None), ("z", Some("2".into()))] {
            headers.append(name, value.as_deref());
        }
        let mut transaction = shop.outbox.pool().begin().await.unwrap();
        let event = client.emit("created", bytes.clone()).key_bytes(bytes.clone());
        let id = event.headers(&headers).within(&mut transaction).await.unwrap();
        transaction.commit().await.unwrap();

        let (context, payload) = seen.events(count).await.pop().unwrap();
        assert_eq!((context.id(), context.source()), (&id, "orders"));
        assert_eq!(context.subject().as_str(), "order.created");
        assert_eq!((&payload, context.key_bytes()), (&bytes, Some(&bytes)));
        assert_eq!(context.headers(), &headers);
        assert!(!context.is_tombstone() && context.timestamp().elapsed().unwrap() < HOUR);
    }
}

#[tokio::test]
async fn a_refused_event_leaves_the_transaction_usable() {
    let shop = Shop::new().await;
    let client = shop.app("orders").start().await.unwrap().client();
    let mut transaction = shop.outbox.pool().begin().await.unwrap();
    for (event, kind) in [
        (client.emit("order.*", ()), ErrorKind::InvalidSubject),
        (client.emit("order.big", Bytes::from(vec![0; 1_000_001])), ErrorKind::TooLarge),
        (client.emit("order.odd", ()).id("\0".into()), ErrorKind::InvalidPayload),
        (client.transport("other").emit("order.lost", ()), ErrorKind::TransportNotFound),
    ] {
        assert_eq!(event.within(&mut transaction).await.unwrap_err().kind(), kind);
    }
    let never = client.emit("order.late", ()).within(&mut transaction).after(Duration::MAX);
    assert_eq!(never.await.unwrap_err().kind(), ErrorKind::InvalidConfig);
    client.emit("order.created", ()).within(&mut transaction).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(shop.status().await.pending, 1);
}

#[tokio::test]
async fn a_scheduled_event_holds_nothing_back_and_is_either_cancelled_or_sent() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    let client = shop.app("orders").start().await.unwrap().client();
    let event = |number: u32| client.emit("order.due", &number).key("k");
    let mut tx = shop.outbox.pool().begin().await.unwrap();
    let later = event(9).within(&mut tx).after(HOUR).await.unwrap();
    let sent = event(3).within(&mut tx).after(Duration::from_millis(300)).await.unwrap();
    let contested = event(4).within(&mut tx).at(SystemTime::UNIX_EPOCH).await.unwrap();
    event(2).within(&mut tx).at(SystemTime::now() - HOUR).await.unwrap();
    event(1).within(&mut tx).await.unwrap();
    tx.commit().await.unwrap();

    let mut cancelling = shop.outbox.pool().begin().await.unwrap();
    assert!(cancel(&mut *cancelling, &contested).await.unwrap());
    let _orders = shop.orders().await;
    assert_eq!(seen.numbers(3).await, [1, 2, 3]);
    cancelling.rollback().await.unwrap();
    assert_eq!(seen.numbers(4).await, [1, 2, 3, 4]);

    assert!(!cancel(shop.outbox.pool(), &sent).await.unwrap());
    assert_eq!(shop.status().await.scheduled, 1);
    assert!(cancel(shop.outbox.pool(), &later).await.unwrap());
    assert_eq!(shop.status().await.scheduled, 0);
}
