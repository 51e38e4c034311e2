//! Testing a service on the in-memory broker: a stub, injected faults and a paused clock.
//!
//! Run it with `cargo run --example testing`. In your own crate each scenario would be a
//! `#[tokio::test(start_paused = true)]`.

use std::time::Duration;

use postroad::{Client, HandlerError, Json, Result, Router, testing::TestBroker};

/// The service under test: it charges each order at the bank, and says so.
fn payments() -> Router {
    async fn charge(client: Client, Json(order): Json<u32>) -> Result<(), HandlerError> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let receipt: String = client.send("bank.charge", &order).await?;
        client.emit("payment.captured", &receipt).await?;
        Ok(())
    }
    Router::new().event("order.created", charge)
}

async fn with_a_working_bank() -> TestBroker {
    let test = TestBroker::new().await;
    test.stub("bank", "bank.charge", "receipt-1").await;
    test
}

async fn a_declined_card_ends_as_a_dead_letter() -> Result<()> {
    let test = TestBroker::new().await;
    test.stub_error("bank", "bank.charge", "DECLINED", "no funds").await;
    test.start("payments", payments()).await;

    test.client().emit("order.created", &7).await?;
    test.settled().await;

    let (order, letter) = &test.dead_lettered::<u32>("payments")[0];
    assert_eq!((*order, letter.attempts), (7, 10));
    println!("order {order} was given up after {} attempts: {}", letter.attempts, letter.error);
    Ok(())
}

async fn a_duplicate_is_charged_twice() -> Result<()> {
    let test = with_a_working_bank().await;
    test.start("payments", payments()).await;

    test.duplicate_next_events(1);
    test.client().emit("order.created", &7).await?;
    test.settled().await;

    assert_eq!(test.called::<u32>("bank.charge"), [7, 7]);
    println!("a duplicate delivery was charged twice: this handler should deduplicate by id");
    Ok(())
}

async fn a_crash_an_outage_and_a_failed_publish_lose_nothing() -> Result<()> {
    let test = with_a_working_bank().await;
    let first = test.start("payments", payments()).await;
    test.client().emit("order.created", &7).await?;
    tokio::time::sleep(Duration::from_millis(500)).await;

    first.crash();
    test.start("payments", payments()).await;
    test.begin_outage();
    tokio::time::sleep(Duration::from_secs(20)).await;
    test.end_outage();
    test.fail_next_publishes(1);
    test.settled().await;

    assert_eq!(test.emitted::<String>("payment.*"), ["receipt-1"]);
    println!("the payment went through despite a crash, an outage and a failed publish");
    Ok(())
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    a_declined_card_ends_as_a_dead_letter().await?;
    a_duplicate_is_charged_twice().await?;
    a_crash_an_outage_and_a_failed_publish_lose_nothing().await
}
