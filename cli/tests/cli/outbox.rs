use postroad_testbed::{Port, Postgres, eventually};

use crate::sandbox::{Sandbox, fails, json_lines, stop};

#[tokio::test]
async fn rows_are_relayed_parked_and_retried_on_redis() {
    rows_are_relayed_parked_and_retried(Sandbox::on_redis(), "relay").await;
}

#[tokio::test]
async fn rows_are_relayed_parked_and_retried_on_kafka() {
    rows_are_relayed_parked_and_retried(Sandbox::on_kafka(), "relay --service orders").await;
}

async fn rows_are_relayed_parked_and_retried(sandbox: Sandbox, relay: &str) {
    let database = Postgres::shared();
    let outbox = |words: &str| format!("outbox {words} --database-url {}", database.url());
    let status = || json_lines(&sandbox.run(&outbox("status --json")))[0]["services"][0].clone();
    sandbox.run(&outbox("migrate"));
    database.psql(
        "INSERT INTO postroad_outbox (service, subject, key, payload) VALUES
         ('orders', 'order.created', 'o-1', '1'), ('orders', E'order\\x1b.paid', 'o-1', '2')",
    );
    assert_eq!(status()["pending"], 2);

    let relay = sandbox.start(&outbox(relay));
    let next = || json_lines(&sandbox.run("listen order.* --service audit --count 1")).remove(0);
    let event = next();
    assert_eq!(
        [&event["subject"], &event["source"], &event["key"]],
        ["order.created", "orders", "o-1"]
    );
    eventually("the bad row to be parked", || status()["parked"] == 1).await;
    let table = sandbox.run(&outbox("status"));
    assert!(table.contains(r"order\u{1b}.paid: INVALID_SUBJECT"), "{table}");

    database.psql("UPDATE postroad_outbox SET subject = 'order.paid' WHERE payload = '2'");
    fails(&sandbox.spawn(&outbox("retry typo"), &[]), 1, "NOT_FOUND");
    assert_eq!(sandbox.run(&outbox("retry")), "gave 1 parked row back to the relay\n");
    assert_eq!(next()["data"], 2);
    stop(&relay);
}

#[test]
fn a_database_that_is_absent_is_reported_without_its_password() {
    let (sandbox, port) = (Sandbox::at(""), Port::reserve());
    fails(&sandbox.spawn("outbox status", &[]), 2, "DATABASE_URL");
    let url = format!("postgres://shop:hunter2@127.0.0.1:{}/shop", port.number());
    let status = sandbox.spawn("outbox status --database-url", &[&url]);
    fails(&status, 1, "UNAVAILABLE");
    assert!(!status.output().contains("hunter2"), "{}", status.output());
}
