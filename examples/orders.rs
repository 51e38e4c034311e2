//! Four services on one broker: a call, a custom error, fan-out, a retry and a clean stop.
//!
//! `cargo run --example orders` runs in memory. Set `POSTROAD_URL`, as in `redis://localhost`, to
//! run the same code on that broker.

use std::time::Duration;

use postroad::{
    App, AppBuilder, BoxError, Client, Context, HandlerError, Json, Router, State, absolute,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

#[derive(Serialize, Deserialize)]
struct NewOrder {
    item: String,
    quantity: u32,
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: String,
    item: String,
    cents: u32,
}

/// Tells the gateway which orders' receipts have gone out.
type Receipts = mpsc::UnboundedSender<String>;

const IN_STOCK: u32 = 5;

async fn create(
    context: Context,
    client: Client,
    Json(new): Json<NewOrder>,
) -> Result<Json<Order>, HandlerError> {
    if new.quantity > IN_STOCK {
        let error = HandlerError::new("OUT_OF_STOCK", format!("not enough of {}", new.item));
        return Err(error.extension("available", IN_STOCK));
    }
    // The request's id is the same if the call runs again, and differs from every other order's.
    let order = Order { id: context.id().to_string(), item: new.item, cents: new.quantity * 1250 };
    say("orders", format!("order {} is stored; emitting order.created", short(&order.id)));
    client.emit("order.created", &order).key(&order.id).await?;
    Ok(Json(order))
}

async fn charge(
    context: Context,
    client: Client,
    Json(order): Json<Order>,
) -> Result<(), HandlerError> {
    let (id, attempt) = (short(&order.id), context.attempt());
    if attempt == 1 {
        say("payments", format!("order {id}, attempt {attempt}: the bank is busy"));
        return Err("the bank is busy".into());
    }
    say("payments", format!("order {id}, attempt {attempt}: charged {} cents", order.cents));
    client.emit("payment.captured", &order).key(&order.id).await?;
    Ok(())
}

async fn confirm(Json(order): Json<Order>) {
    say("notifications", format!("order {}: mailed a confirmation", short(&order.id)));
}

async fn send_receipt(State(receipts): State<Receipts>, Json(order): Json<Order>) {
    say("notifications", format!("order {}: mailed the receipt", short(&order.id)));
    let _ = receipts.send(order.id);
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("POSTROAD_URL").unwrap_or_default();
    // The four apps must meet on one broker, and a bare `memory://` gives each its own.
    let url = if matches!(url.trim(), "" | "memory://") { "memory://shop" } else { &url };
    let (receipts, mut mailed) = mpsc::unbounded_channel();

    let orders = Router::new().nest("order", Router::new().request("create", create));
    let payments = Router::new().event("order.created", charge);
    let notifications = Router::new()
        .nest("order", Router::new().event("created", confirm))
        .event(absolute("payment.*"), send_receipt)
        .with_state(receipts);

    let orders = service("orders", url)?.routes(orders).start().await?;
    let payments = service("payments", url)?.routes(payments).start().await?;
    let notifications = service("notifications", url)?.routes(notifications).start().await?;
    let gateway = service("gateway", url)?.start().await?;
    let client = gateway.client().scoped("order");

    say("gateway", "calling order.create for 99 teapots");
    let too_many = NewOrder { item: "teapot".into(), quantity: 99 };
    match client.send::<Order>("create", &too_many).await {
        Err(error) if error.code() == "OUT_OF_STOCK" => {
            say(
                "gateway",
                format!("refused: {error}; {} available", error.extensions()["available"]),
            );
        }
        Err(error) => return Err(error.into()),
        Ok(_) => return Err("an order for more than the stock went through".into()),
    }

    say("gateway", "calling order.create for 2 teapots");
    let order: Order = client.send("create", &NewOrder { quantity: 2, ..too_many }).await?;
    say("gateway", format!("order {} costs {} cents", short(&order.id), order.cents));

    // A broker may still hold the orders of a run that was interrupted, so wait for this one.
    let receipt = async { while mailed.recv().await.is_some_and(|id| id != order.id) {} };
    tokio::time::timeout(Duration::from_secs(60), receipt).await?;

    for app in [gateway, orders, payments, notifications] {
        app.shutdown().await?;
    }
    Ok(())
}

fn service(name: &'static str, url: &str) -> postroad::Result<AppBuilder> {
    let app = App::builder(name).namespace("orders-example").transport(postroad::transport(url)?);
    Ok(app.on_stop(move |_| async move {
        say(name, "stopped cleanly");
        Ok(())
    }))
}

fn say(service: &str, text: impl std::fmt::Display) {
    println!("{service:>13} | {text}");
}

/// The end of an id, which is enough for a person to follow it.
fn short(id: &str) -> &str {
    id.get(id.len().saturating_sub(6)..).unwrap_or(id)
}
