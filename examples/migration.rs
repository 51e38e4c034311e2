//! Moving an Asena fleet to the native format, one step at a time and with no event lost.
//!
//! `scripts/with-brokers cargo run --example migration` runs it on a throwaway Redis. The services
//! that have yet to move are played by apps that speak only the dialect.

use std::{env, time::Duration};

use postroad::{App, AppBuilder, BoxError, Context, Json, Router, State};
use tokio::{sync::mpsc, time::timeout};

const OLD: &str = "asena";
const NEW: &str = "default";

type Arrivals = mpsc::UnboundedSender<u32>;

/// The same handler serves both formats.
async fn mail(State(arrivals): State<Arrivals>, context: Context, Json(cart): Json<u32>) {
    // Asena's format does not name the sender.
    let format = if context.source().is_empty() { "Asena's" } else { "the native" };
    println!("   mailer has cart {cart}, in {format} format");
    let _ = arrivals.send(cart);
}

/// A service that holds these transports.
fn service(name: &str, url: &str, transports: &[&str]) -> postroad::Result<AppBuilder> {
    let app = App::builder(name).namespace("migration-example");
    transports.iter().try_fold(app, |app, &transport| {
        let options = if transport == OLD { "?dialect=asena&prefix=migration-example" } else { "" };
        Ok(app.named_transport(transport, postroad::transport(&format!("{url}{options}"))?))
    })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = env::var("REDIS_URL").map_err(|_| "set REDIS_URL, or use scripts/with-brokers")?;
    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let steps: [(&str, &[&str], &str); 4] = [
        ("The mailer is rewritten in Rust, and takes over its group", &[OLD], OLD),
        ("It listens in both formats, and the shop is untouched", &[OLD, NEW], OLD),
        ("Every subscriber does by now, so the shop changes its format", &[OLD, NEW], NEW),
        ("The old stream has run dry, and the mailer drops the dialect", &[NEW], NEW),
    ];
    for (cart, (step, listens_on, emits_on)) in (1..).zip(steps) {
        println!("{cart}. {step}");
        // This one is emitted while the mailer is being deployed.
        let shop = service("shop", &url, &[emits_on])?.start().await?;
        shop.client().transport(emits_on).emit("cart.closed", &cart).await?;

        let routes = listens_on.iter().fold(Router::new(), |all, transport| {
            all.merge(Router::new().event("cart.closed", mail).transport(transport))
        });
        let mailer = service("mailer", &url, listens_on)?;
        let mailer = mailer.routes(routes.with_state(arrivals.clone())).start().await?;
        assert_eq!(timeout(Duration::from_secs(10), arrived.recv()).await?, Some(cart));
        tokio::try_join!(shop.shutdown(), mailer.shutdown())?;
    }
    Ok(())
}
