//! Moves money between two banks while the relay and both banks are killed again and again.
//! The balances come out exact.
//!
//! `scripts/with-brokers cargo run --example transfer --features outbox`

use std::{env, process::Stdio, time::Duration};

use postroad::{
    App, AppBuilder, BoxError, Client, HandlerError, Json, Router,
    outbox::{EmitWithin, Inbox, Outbox, sqlx},
};
use serde::{Deserialize, Serialize};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

const TRANSFERS: i64 = 300;
const OPENING_BALANCE: i64 = 100_000;

#[derive(Serialize, Deserialize)]
struct Transfer {
    cents: i64,
}

/// The debit, the record of the event and the next event commit together or not at all.
async fn debit(
    mut inbox: Inbox,
    client: Client,
    Json(transfer): Json<Transfer>,
) -> Result<(), HandlerError> {
    book(&mut inbox, "north", -transfer.cents).await?;
    client.emit("transfer.debited", &transfer).within(&mut inbox).await?;
    Ok(())
}

async fn credit(mut inbox: Inbox, Json(transfer): Json<Transfer>) -> Result<(), HandlerError> {
    Ok(book(&mut inbox, "south", transfer.cents).await?)
}

async fn book(inbox: &mut Inbox, bank: &str, cents: i64) -> sqlx::Result<()> {
    let update = "UPDATE transfer_example SET cents = cents + $2 WHERE bank = $1";
    sqlx::query(update).bind(bank).bind(cents).execute(&mut **inbox).await.map(drop)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let outbox = Outbox::connect(&variable("DATABASE_URL")?).await?;
    let app = match env::args().nth(1).as_deref() {
        Some("north") => app("north")?
            .routes(Router::new().event("transfer.ordered", outbox.once("debit", debit))),
        Some("south") => app("south")?
            .routes(Router::new().event("transfer.debited", outbox.once("credit", credit))),
        Some("relay") => app("relay")?.component(outbox.relay().all_services()),
        _ => return timeout(Duration::from_secs(120), order_and_kill(outbox)).await?,
    };
    Ok(app.start().await?.run_until_signal().await?)
}

/// The short lease only makes the example quick.
fn app(service: &str) -> Result<AppBuilder, BoxError> {
    let transport =
        postroad::transport(&variable("POSTROAD_URL").or_else(|_| variable("REDIS_URL"))?)?;
    let app = App::builder(service).namespace("transfer-example").transport(transport);
    Ok(app.lease(Duration::from_secs(1)))
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|_| format!("set {name}, or run this under scripts/with-brokers"))
}

async fn order_and_kill(outbox: Outbox) -> Result<(), BoxError> {
    let pool = outbox.pool();
    outbox.migrate().await?;
    let create = "DROP TABLE IF EXISTS transfer_example;
                  CREATE TABLE transfer_example (bank text PRIMARY KEY, cents bigint)";
    sqlx::raw_sql(create).execute(pool).await?;
    let open = "INSERT INTO transfer_example VALUES ('north', $1), ('south', 0)";
    sqlx::query(open).bind(OPENING_BALANCE).execute(pool).await?;

    let roles = ["relay", "north", "south"];
    let mut processes = roles.iter().map(|role| spawn(role)).collect::<Result<Vec<_>, _>>()?;
    let teller = app("teller")?.start().await?.client();
    for cents in 1..=TRANSFERS {
        let mut transaction = pool.begin().await?;
        teller.emit("transfer.ordered", &Transfer { cents }).within(&mut transaction).await?;
        transaction.commit().await?;
        if cents % 20 == 0 {
            let victim = (cents / 20) as usize % roles.len();
            println!("killing {} after {cents} orders", roles[victim]);
            processes[victim].kill().await?;
            processes[victim] = spawn(roles[victim])?;
        }
        sleep(Duration::from_millis(30)).await;
    }

    let moved: i64 = (1..=TRANSFERS).sum();
    let read = "SELECT cents FROM transfer_example ORDER BY bank";
    let balances = loop {
        let balances: Vec<i64> = sqlx::query_scalar(read).fetch_all(pool).await?;
        if balances[1] >= moved {
            break balances;
        }
        sleep(Duration::from_millis(100)).await;
    };
    assert_eq!(balances, [OPENING_BALANCE - moved, moved]);
    println!("exact: north has {} cents and south has {}", balances[0], balances[1]);
    Ok(())
}

fn spawn(role: &str) -> std::io::Result<Child> {
    Command::new(env::current_exe()?).arg(role).stdin(Stdio::null()).kill_on_drop(true).spawn()
}
