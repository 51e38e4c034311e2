//! Two services that share their contracts: a call, an event, a batch handler and an AsyncAPI document.
//!
//! ```sh
//! cargo run --example contracts --features asyncapi              # on the in-memory broker
//! cargo run --example contracts --features asyncapi -- asyncapi  # prints the document
//! ```

use std::time::Duration;

use postroad::{App, BoxError, Client, HandlerError, Json, Router, State, batch};
use tokio::sync::mpsc;

use contracts::{OrderPlaced, PlaceOrder, Receipt};

/// In a real system, a crate that both services depend on.
mod contracts {
    use postroad::{Event, Request, Schema, Subject, subject};
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};

    #[derive(Serialize, Deserialize, JsonSchema)]
    pub struct PlaceOrder {
        pub customer: String,
        pub items: u64,
    }

    #[derive(Serialize, Deserialize, JsonSchema)]
    pub struct Receipt {
        pub cents: u64,
    }

    impl Request for PlaceOrder {
        const SUBJECT: Subject = subject!("order.place");
        const SCHEMA: Schema = Schema::of::<Self>();
        const REPLY_SCHEMA: Schema = Schema::of::<Receipt>();
        type Reply = Receipt;
    }

    #[derive(Serialize, Deserialize, JsonSchema)]
    pub struct OrderPlaced {
        pub customer: String,
        pub cents: u64,
    }

    impl Event for OrderPlaced {
        const SUBJECT: Subject = subject!("order.placed");
        const SCHEMA: Schema = Schema::of::<Self>();

        fn key(&self) -> Option<String> {
            Some(self.customer.clone())
        }
    }
}

async fn place(
    client: Client,
    Json(order): Json<PlaceOrder>,
) -> Result<Json<Receipt>, HandlerError> {
    let cents = order.items.saturating_mul(250);
    client.publish(&OrderPlaced { customer: order.customer, cents }).await?;
    Ok(Json(Receipt { cents }))
}

async fn book(
    State(booked): State<mpsc::Sender<usize>>,
    orders: Vec<Json<OrderPlaced>>,
) -> Result<(), HandlerError> {
    let cents: u64 = orders.iter().map(|order| order.cents).sum();
    println!("booked {} orders, {cents} cents", orders.len());
    Ok(booked.send(orders.len()).await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let orders = App::builder("orders").routes(Router::new().answer(place));
    if std::env::args().nth(1).as_deref() == Some("asyncapi") {
        println!("{:#}", orders.asyncapi("1.0.0").publishes::<OrderPlaced>().document()?);
        return Ok(());
    }

    let (booked, mut bookings) = mpsc::channel(3);
    let routes = Router::new().on(batch(book, 100, Duration::from_millis(200))).with_state(booked);
    let broker = || postroad::transport("memory://shop");
    let ledger = App::builder("ledger").transport(broker()?).routes(routes).start().await?;
    let orders = orders.transport(broker()?).start().await?;

    let mut unbooked = 0;
    for (customer, items) in [("north", 1), ("south", 2), ("east", 3)] {
        let order = PlaceOrder { customer: customer.into(), items };
        println!("{customer} pays {} cents", ledger.client().call(&order).await?.cents);
        unbooked += 1;
    }
    while unbooked > 0 {
        unbooked -= bookings.recv().await.ok_or("the ledger stopped")?;
    }
    orders.shutdown().await?;
    Ok(ledger.shutdown().await?)
}
