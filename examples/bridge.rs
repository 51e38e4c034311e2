//! A bridge between brokers: Redis is the default transport, Kafka a named one, and events cross
//! with their ids, keys and headers.
//!
//! `scripts/with-brokers cargo run --example bridge --features kafka` runs it on throwaway brokers.
//! With `-- --stay` it goes on until Ctrl-C: stop Kafka meanwhile, and Redis keeps flowing while
//! health shows which of the two is down.

use std::{env, time::Duration};

use postroad::{App, BoxError, Bytes, Client, Context, HandlerError, Router, State};
use tokio::{sync::mpsc, time::timeout};

const PATIENCE: Duration = Duration::from_secs(5);

/// The one handler that knows of two brokers.
async fn cross(context: Context, client: Client, payload: Bytes) -> Result<(), HandlerError> {
    let mut event = client
        .transport("default")
        .emit(context.subject(), payload)
        // With the same id, an event that crosses twice is still known as one.
        .id(context.id().clone())
        .headers(context.headers());
    if let Some(key) = context.key_bytes() {
        event = event.key_bytes(key.clone());
    }
    event.await?;
    Ok(())
}

/// Knows of Redis alone.
async fn ship(
    State(arrivals): State<mpsc::UnboundedSender<()>>,
    context: Context,
) -> Result<(), HandlerError> {
    let (subject, source) = (context.subject(), context.source());
    let tenant = context.headers().get("tenant").unwrap_or("none");
    println!("shipping  {subject} came over Redis from {source}, tenant {tenant}");
    Ok(arrivals.send(())?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = |name| env::var(name).map_err(|_| format!("set {name}, or use scripts/with-brokers"));
    let (redis, kafka) = (url("REDIS_URL")?, url("KAFKA_URL")?);
    let service = |name| App::builder(name).namespace("bridge-example").publish_timeout(PATIENCE);

    let bridge = service("bridge")
        .transport(postroad::transport(&redis)?)
        .named_transport("kafka", postroad::transport(&kafka)?)
        .routes(Router::new().event("payment.*", cross).transport("kafka"))
        .start()
        .await?;
    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let shipping = service("shipping")
        .transport(postroad::transport(&redis)?)
        .routes(Router::new().event("payment.*", ship).event("order.*", ship).with_state(arrivals))
        .start()
        .await?;
    let payments = service("payments").transport(postroad::transport(&kafka)?).start().await?;

    let mut round = async || -> Result<(), BoxError> {
        bridge.client().emit("order.created", &7).header("tenant", "north").await?;
        timeout(PATIENCE, arrived.recv()).await?;
        payments.client().emit("payment.captured", &7).key(7).header("tenant", "south").await?;
        timeout(PATIENCE, arrived.recv()).await?;
        Ok(())
    };
    let show_health = || {
        for (name, health) in bridge.health().transports {
            println!("health    {name}: {}", health.problem.as_deref().unwrap_or("ready"));
        }
    };
    round().await?;
    show_health();
    if env::args().any(|argument| argument == "--stay") {
        let rounds = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                round().await.unwrap_or_else(|error| println!("failed    {error}"));
                show_health();
            }
        };
        tokio::select! {
            () = postroad::stop_signal()? => {}
            _ = rounds => {}
        }
    }
    tokio::try_join!(payments.shutdown(), bridge.shutdown(), shipping.shutdown())?;
    Ok(())
}
