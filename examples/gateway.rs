//! An axum gateway that turns HTTP requests into calls, and a headless worker that answers them.
//!
//! ```sh
//! cargo run --example gateway --features http
//! curl localhost:3000/orders --json '{"item": "lamp", "quantity": 2}'
//! curl localhost:3000/healthz/ready   # the gateway's, mounted in its own router
//! curl localhost:9090/metrics         # the worker's, from its health server
//! ```
//!
//! That runs both in memory. For a process each, set `POSTROAD_URL`, as in `redis://localhost`, and
//! pass `gateway` or `worker`. `GATEWAY_ADDR` and `HEALTH_ADDR` change the addresses.

use std::env;

use axum::{http::StatusCode, routing::post};
use postroad::{App, BoxError, Client, Context, ErrorKind, HandlerError, Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::TcpListener;

#[derive(Serialize, Deserialize)]
struct NewOrder {
    item: String,
    quantity: u32,
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: String,
    item: String,
}

async fn create(
    context: Context,
    client: Client,
    Json(new): Json<NewOrder>,
) -> Result<Json<Order>, HandlerError> {
    if new.quantity > 5 {
        return Err(HandlerError::new("OUT_OF_STOCK", format!("not enough of {}", new.item)));
    }
    let order = Order { id: context.id().to_string(), item: new.item };
    client.emit("order.created", &order).key(&order.id).await?;
    Ok(Json(order))
}

async fn pack(Json(order): Json<Order>) {
    tracing::info!(order.id, order.item, "packing");
}

async fn start_worker(url: &str) -> postroad::Result<App> {
    App::builder("orders")
        .transport(postroad::transport(url)?)
        .routes(Router::new().request("order.create", create).event("order.created", pack))
        .health_server(setting("HEALTH_ADDR", "127.0.0.1:9090"))
        .start()
        .await
}

async fn post_order(
    axum::extract::State(client): axum::extract::State<Client>,
    axum::Json(new): axum::Json<NewOrder>,
) -> Result<axum::Json<Order>, (StatusCode, axum::Json<Value>)> {
    client.send("order.create", &new).await.map(axum::Json).map_err(|error| {
        let (status, message) = match error.kind() {
            ErrorKind::Custom => (StatusCode::CONFLICT, error.message()),
            ErrorKind::Timeout => (StatusCode::GATEWAY_TIMEOUT, "no answer came in time"),
            _ => {
                // Its text may name the broker, which is not for the public.
                tracing::error!(%error, "could not create an order");
                (StatusCode::SERVICE_UNAVAILABLE, "try again later")
            }
        };
        (status, axum::Json(json!({ "code": error.code(), "message": message })))
    })
}

async fn run_gateway(url: &str) -> Result<(), BoxError> {
    let stop = postroad::stop_signal()?;
    let app = App::builder("gateway").transport(postroad::transport(url)?).start().await?;
    let router = axum::Router::new()
        .route("/orders", post(post_order))
        .merge(app.monitor().router())
        .with_state(app.client());
    let listener = TcpListener::bind(setting("GATEWAY_ADDR", "127.0.0.1:3000")).await?;
    tracing::info!("the gateway is at http://{}", listener.local_addr()?);
    // HTTP requests under way still need their replies, so the app stops after the server.
    axum::serve(listener, router).with_graceful_shutdown(stop).await?;
    Ok(app.shutdown().await?)
}

fn setting(name: &str, default: &str) -> String {
    env::var(name).unwrap_or_else(|_| default.into())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().init();
    let url = setting("POSTROAD_URL", "memory://shop");
    match env::args().nth(1).as_deref() {
        Some("gateway") => run_gateway(&url).await,
        Some("worker") => Ok(start_worker(&url).await?.run_until_signal().await?),
        Some(_) => Err("pass `gateway`, `worker`, or nothing for both".into()),
        None => {
            let worker = start_worker(&url).await?;
            run_gateway(&url).await?;
            Ok(worker.shutdown().await?)
        }
    }
}
