use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use postroad::{
    Component,
    outbox::{EmitWithin, Outbox},
};
use postroad_testbed::{PgBouncer, Postgres, eventually, eventually_async};

use crate::support::{Fault, Shop, numbered};

#[tokio::test]
async fn rows_that_cannot_be_sent_are_parked_until_mended() {
    let shop = Shop::new().await;
    let ((_audit, seen), _orders) = (shop.audit().await, shop.orders().await);
    let faults = [
        ("payload", "repeat('x', 1000001)", "TOO_LARGE"),
        ("payload", "repeat('x', 5000000)", "TOO_LARGE"),
        ("key", "repeat('x', 2000)", "TOO_LARGE"),
        ("target", r"E'it''s \\ odd'", "INVALID_TARGET"),
        ("headers", "'[1]'", "INVALID_PAYLOAD"),
        ("key, key_bytes", "'a', 'b'", "INVALID_PAYLOAD"),
        ("id", "''", "INVALID_PAYLOAD"),
    ];
    for (columns, values, _) in faults {
        shop.sql(&format!(
            "INSERT INTO postroad_outbox (service, subject, {columns})
             VALUES ('orders', 'order.odd', {values})"
        ))
        .await;
    }
    shop.drained().await;
    let parked = shop.status().await.parked_rows;
    let codes: Vec<_> = parked.iter().map(|row| row.reason.split(':').next().unwrap()).collect();
    assert_eq!(codes, faults.map(|(_, _, code)| code));

    shop.sql(r#"UPDATE postroad_outbox SET payload = '"a\\b"', headers = '{"n":"v"}'"#).await;
    assert!(shop.outbox.retry_one(&parked[0].id.as_str().into()).await.unwrap());
    let (context, payload) = seen.events(1).await.remove(0);
    assert_eq!((&payload[..], context.headers().get("n")), (&br#""a\\b""#[..], Some("v")));
    assert_eq!(shop.outbox.retry(Some("other")).await.unwrap(), 0);
    assert_eq!(shop.outbox.retry(None).await.unwrap(), 6);
    shop.drained().await;
    assert_eq!(shop.status().await.parked, 4);
}

#[tokio::test]
async fn large_rows_among_small_ones_arrive_whole_and_in_order() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    let sizes = [1, 900, 1100, 700_000, 2, 900_000, 900_000, 3, 5000, 900_000, 4];
    shop.sql(&format!(
        "INSERT INTO postroad_outbox (service, subject, key, payload)
         SELECT 'orders', 'order.created', 'k', repeat('1', size) FROM unnest(ARRAY{sizes:?}) size"
    ))
    .await;
    let _orders = shop.orders().await;
    let events = seen.events(sizes.len()).await;
    assert_eq!(Vec::from_iter(events.iter().map(|(_, payload)| payload.len())), sizes);
}

#[tokio::test]
async fn a_relay_sends_its_own_rows_or_those_of_all_services() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    shop.sql(
        "INSERT INTO postroad_outbox (service, subject, due_at) VALUES
         ('a', 'order.a', NULL), ('orders', 'order.b', NULL), ('z', 'order.c', now())",
    )
    .await;
    shop.orders().await.shutdown().await.unwrap();
    assert_eq!(shop.number("SELECT count(*) FROM postroad_outbox").await, 2);
    let relay = shop.app("relay").component(shop.outbox.relay().all_services());
    let _relay = relay.start().await.unwrap();
    seen.events(3).await;
    shop.sql("INSERT INTO postroad_outbox (service, subject) VALUES ('new', 'order.d')").await;
    let events = seen.events(4).await;
    let mut sources: Vec<_> = events.iter().map(|(context, _)| context.source()).collect();
    sources.sort();
    assert_eq!(sources, ["a", "new", "orders", "z"]);
}

#[tokio::test]
async fn a_broker_that_is_down_holds_up_only_its_own_rows() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    let other = "INSERT INTO postroad_outbox (service, subject, transport, payload)
                 VALUES ('orders', 'order.created', 'up', '0')";
    shop.sql(&format!("{} {other}", numbered(1, 2500))).await;
    let app = shop.faulty_orders(|_| Fault::Refuse).named_transport("up", shop.transport());
    let orders = app.start().await.unwrap();
    assert_eq!(seen.numbers(1).await, [0]);
    orders.shutdown().await.unwrap();
    let status = shop.status().await;
    assert_eq!((status.pending, status.parked, status.relay), (2500, 0, None));
}

#[tokio::test]
async fn rows_wait_for_a_relay_that_has_their_transport() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    shop.sql(&format!(
        "INSERT INTO postroad_outbox (service, subject, transport, payload, due_at) VALUES
         ('orders', 'order.created', 'far', '2', NULL), ('orders', 'order.created', 'far', '3', now());
         {}",
        numbered(1, 1)
    ))
    .await;
    let standalone = shop.app("relay").component(shop.outbox.relay().all_services());
    let _standalone = standalone.start().await.unwrap();
    assert_eq!(seen.numbers(1).await, [1]);
    assert_eq!(shop.status().await.unrelayed_transports, ["far"]);

    let orders = shop.app("orders").named_transport("far", shop.transport());
    let _orders = orders.component(shop.outbox.relay()).start().await.unwrap();
    assert_eq!(seen.numbers(3).await, [1, 2, 3]);
    assert_eq!(shop.status().await.parked, 0);
}

#[tokio::test]
async fn rows_that_the_broker_keeps_refusing_hold_up_only_their_keys() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    let is_forbidden = Arc::new(AtomicBool::new(true));
    let forbids = Arc::clone(&is_forbidden);
    let orders = shop.faulty_orders(move |event| match event.subject.as_str() {
        "order.secret" if forbids.load(SeqCst) => Fault::Refuse,
        _ => Fault::None,
    });
    let insert = |subject: &str, key: &str, first: u32, last: u32| {
        format!(
            "INSERT INTO postroad_outbox (service, subject, key, payload)
             SELECT 'orders', '{subject}', {key}, n FROM generate_series({first}, {last}) n;"
        )
    };
    let backlog = [
        insert("order.secret", "n", 1, 4500),
        insert("order.secret", "'k'", 4501, 4501),
        insert("order.created", "'k'", 4502, 4502),
        insert("order.created", "'free'", 4503, 4503),
    ];
    shop.sql(&backlog.concat()).await;
    let _orders = orders.start().await.unwrap();
    assert_eq!(seen.numbers(1).await, [4503]);
    shop.sql(&(numbered(4504, 4504) + &insert("order.created", "NULL", 4505, 4505))).await;
    assert_eq!(seen.numbers(2).await, [4503, 4505]);
    assert_eq!(shop.status().await.parked, 0);

    is_forbidden.store(false, SeqCst);
    let mut of_one_key = seen.numbers(4505).await;
    of_one_key.retain(|number| [4501, 4502, 4504].contains(number));
    assert_eq!(of_one_key, [4501, 4502, 4504]);
}

#[tokio::test]
async fn a_row_that_cannot_be_deleted_is_not_sent_again_and_again() {
    let shop = Shop::new().await;
    shop.sql(
        "CREATE SEQUENCE tries;
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
         AS $$ BEGIN IF nextval('tries') < 4 THEN RAISE 'no'; END IF; RETURN NULL; END $$;
         CREATE TRIGGER refuse BEFORE DELETE ON postroad_outbox EXECUTE FUNCTION refuse()",
    )
    .await;
    let ((_audit, seen), _orders) = (shop.audit().await, shop.orders().await);
    shop.sql(&numbered(1, 2)).await;
    shop.drained().await;
    shop.sql(&numbered(3, 3)).await;
    assert_eq!((seen.numbers(3).await, seen.deliveries()), (vec![1, 2, 3], 3));
}

#[tokio::test]
async fn the_relay_outlives_a_crash_of_the_database() {
    let postgres = Postgres::start();
    let shop = Shop::with(postgres.database(), None).await;
    let ((_audit, seen), _orders) = (shop.audit().await, shop.orders().await);
    shop.sql(&numbered(1, 5000)).await;
    seen.events(1).await;
    postgres.restart();
    shop.sql(&numbered(5001, 5002)).await;
    assert_eq!(seen.numbers(5002).await, Vec::from_iter(1..=5002));
}

#[tokio::test]
async fn everything_works_through_a_transaction_pooler() {
    let pooler = PgBouncer::start(&Postgres::shared());
    let shop = Shop::with(pooler.database().clone(), None).await;
    let ((_audit, seen), orders) = (shop.audit().await, shop.orders().await);
    let once = shop.outbox.once("once", || async {});
    let ledger = shop.app("ledger").routes(postroad::Router::new().event("order.*", once));
    let _ledger = ledger.start().await.unwrap();
    let other = Outbox::connect(&pooler.url()).await.unwrap();
    for (number, outbox) in (1..=20).zip([&shop.outbox, &other].iter().cycle()) {
        let mut transaction = outbox.pool().begin().await.unwrap();
        let event = orders.client().emit("order.created", &number).key("k");
        event.within(&mut transaction).await.unwrap();
        transaction.commit().await.unwrap();
    }
    assert_eq!(seen.numbers(20).await, Vec::from_iter(1..=20));
    shop.drained().await;
    let recorded = || shop.database.psql("SELECT count(*) FROM postroad_inbox").trim() == "20";
    eventually_async("the records", || async { recorded() }).await;
}

#[tokio::test]
async fn the_relay_reports_its_figures() {
    let shop = Shop::new().await;
    let client = shop.app("measured").start().await.unwrap().client();
    let mut transaction = shop.outbox.pool().begin().await.unwrap();
    for _ in 0..3 {
        client.emit("order.created", ()).within(&mut transaction).await.unwrap();
    }
    transaction.commit().await.unwrap();
    shop.sql("INSERT INTO postroad_outbox (service, subject) VALUES ('measured', '*')").await;
    let relay = shop.outbox.relay();
    relay.start(&client).await.unwrap();
    let figures = || Vec::from_iter(relay.measurements().iter().map(|m| (m.name, m.value)));
    let expected = [
        ("outbox_staged", 3.0),
        ("outbox_claimed", 4.0),
        ("outbox_published", 3.0),
        ("outbox_publish_failed", 1.0),
        ("outbox_pending", 0.0),
        ("outbox_parked", 1.0),
        ("outbox_lag_seconds", 0.0),
    ];
    eventually("the figures", || figures() == expected).await;
    shop.sql("ALTER TABLE postroad_outbox RENAME TO away").await;
    eventually("an unreadable outbox to lag", || figures()[6].1 > 0.0).await;
    shop.sql("ALTER TABLE away RENAME TO postroad_outbox").await;
    relay.stop().await;
}
