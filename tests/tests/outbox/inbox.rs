use std::time::Duration;

use postroad::{
    Client, Context, Handler, HandlerError, Router,
    outbox::{EmitWithin, Inbox},
};
use postroad_testbed::eventually_async;

use crate::support::Shop;

#[tokio::test]
async fn writes_record_and_emits_commit_together_once() {
    async fn apply(mut inbox: Inbox, client: Client, context: Context) -> Result<(), HandlerError> {
        sqlx::query("INSERT INTO effects DEFAULT VALUES").execute(&mut *inbox).await?;
        client.emit("order.paid", ()).within(&mut inbox).await?;
        match context.attempt() {
            1 => return Err("not yet".into()),
            // An ignored error has ended the transaction, which must not pass for a success.
            2 => drop(sqlx::query("SELECT 1 / 0").execute(&mut *inbox).await),
            _ => {}
        }
        Ok(())
    }
    let shop = Shop::new().await;
    shop.sql("CREATE TABLE effects ()").await;
    let (finished, mut runs) = tokio::sync::mpsc::unbounded_channel();
    let mut replicas = Vec::new();
    for finished in [finished.clone(), finished] {
        let report = postroad::from_fn(move |message, next: postroad::Next<postroad::Inbound>| {
            let finished = finished.clone();
            async move { next.run(message).await.inspect(|_| finished.send(()).unwrap()) }
        });
        let routes = Router::new().event("payment.made", shop.outbox.once("apply", apply));
        let app = shop.app("orders").routes(routes).inbound_layer(report);
        replicas.push(app.backoff(Duration::from_millis(1)).start().await.unwrap());
    }
    let client = replicas[0].client();
    let long = "\0'".repeat(100);
    let copies = ["same", &long].repeat(5).into_iter();
    let copies = copies.map(|id| client.emit("payment.made", ()).id(id.into()));
    for _ in client.emit_all(copies).await.unwrap() {
        tokio::time::timeout(postroad_testbed::LIMIT, runs.recv()).await.unwrap();
    }
    assert_eq!(shop.number("SELECT count(*) FROM effects").await, 2);
    assert_eq!(shop.number("SELECT count(*) FROM postroad_inbox").await, 2);
    assert_eq!(shop.status().await.pending, 2);
}

#[tokio::test]
async fn a_name_on_two_routes_fails_the_start() {
    let shop = Shop::new().await;
    let once = || shop.outbox.once("same", || async {});
    let routes = Router::new().event("a", once());
    let more = Router::new().event("b", once().named("other"));
    let error = shop.app("orders").routes(routes).routes(more).start().await.unwrap_err();
    assert!(error.message().contains(r#"a and b both record their messages as "same""#), "{error}");
}

#[tokio::test]
async fn only_expired_records_are_deleted() {
    let shop = Shop::new().await;
    shop.sql(
        "INSERT INTO postroad_inbox SELECT 'a', 'b', n, now() FROM generate_series(1, 6000) n",
    )
    .await;
    let routes = Router::new().request("a", shop.outbox.once("a", || async {}));
    let app = shop.app("orders").routes(routes).start().await.unwrap();
    app.client().send::<()>("a", ()).await.unwrap();
    let count = "SELECT count(*) FROM postroad_inbox";
    eventually_async("the sweep", || async { shop.number(count).await == 1 }).await;
    let days = "SELECT extract(day FROM expires_at - now())::bigint FROM postroad_inbox";
    assert_eq!(shop.number(days).await, 6);
}
