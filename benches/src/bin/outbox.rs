//! Measures the outbox's relay on default settings, with 200-byte rows.
//!
//! Give it a database and a broker of its own: `seed`, then `bare` or `relay`, drains a backlog.

use std::time::{Duration, Instant};

use clap::{Parser, Subcommand};
use nix::sys::resource::{UsageWho, getrusage};
use postroad::{App, AppBuilder, BoxError, Router, outbox::Outbox};
use sqlx::{PgPool, Row};
use tokio::{sync::mpsc, time::sleep};

type Result<T = ()> = std::result::Result<T, BoxError>;

const TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Parser)]
struct Arguments {
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,
    /// The broker.
    #[arg(long, env = "POSTROAD_URL", hide_env_values = true)]
    url: String,
    #[arg(long, default_value = "bench")]
    service: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Inserts a backlog, spread over this many keys; 0 for none.
    Seed { rows: i32, keys: i32 },
    /// Selects and deletes the backlog in batches, and sends nothing.
    Bare,
    /// Relays the backlog.
    Relay,
    /// Times single rows from commit to handler, with about this pause before each.
    Latency { rows: usize, pause_ms: u64 },
    /// Counts an idle relay's queries, as transactions in the database's statistics.
    Idle { seconds: u64 },
}

#[tokio::main]
async fn main() -> Result {
    let Arguments { database_url, url, service, command } = Arguments::parse();
    let outbox = Outbox::connect(&database_url).await?;
    outbox.migrate().await?;
    let app = App::builder(&service).transport(postroad::transport(&url)?);
    let (app, pool) = (app.namespace("outbox-bench").component(outbox.relay()), outbox.pool());
    let run = async {
        match command {
            Command::Seed { rows, keys } => insert(pool, &service, rows, keys).await,
            Command::Bare => bare(pool, &service).await,
            Command::Relay => relay(app, &outbox, &service).await,
            Command::Latency { rows, pause_ms } => {
                latency(app, pool, &service, rows, Duration::from_millis(pause_ms)).await
            }
            Command::Idle { seconds } => idle(app, pool, Duration::from_secs(seconds)).await,
        }
    };
    tokio::time::timeout(TIME_LIMIT, run).await?
}

async fn insert(pool: &PgPool, service: &str, rows: i32, keys: i32) -> Result {
    let insert = "INSERT INTO postroad_outbox (service, subject, key, payload)
        SELECT $1, $1 || '.row', n % nullif($3, 0), repeat('x', 200) FROM generate_series(1, $2) n";
    sqlx::query(insert).bind(service).bind(rows).bind(keys).execute(pool).await?;
    Ok(())
}

async fn bare(pool: &PgPool, service: &str) -> Result {
    const SELECT: &str = "SELECT seq, id, subject, key, payload FROM postroad_outbox
        WHERE service = $1 AND transport = 'default' AND due_at IS NULL AND parked_reason IS NULL
        AND seq > $2 ORDER BY seq LIMIT 2000";
    const DELETE: &str = "DELETE FROM postroad_outbox
        WHERE service = $1 AND transport = 'default' AND due_at IS NULL AND parked_reason IS NULL
        AND seq = ANY ($2)";
    let mut connection = pool.acquire().await?;
    let by_index = "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off";
    sqlx::raw_sql(by_index).execute(&mut *connection).await?;
    let (started, mut done, mut cursor) = (Instant::now(), 0, 0_i64);
    loop {
        let rows = sqlx::query(SELECT).bind(service).bind(cursor).fetch_all(&mut *connection);
        let seqs: Vec<i64> = rows.await?.iter().map(|row| row.get(0)).collect();
        let Some(&last) = seqs.last() else { break };
        sqlx::query(DELETE).bind(service).bind(&seqs).execute(&mut *connection).await?;
        (done, cursor) = (done + seqs.len() as u64, last);
    }
    report_rate("bare", done, started)
}

async fn relay(app: AppBuilder, outbox: &Outbox, service: &str) -> Result {
    const LAST: &str = "SELECT seq FROM postroad_outbox WHERE service = $1
        AND transport = 'default' AND due_at IS NULL AND parked_reason IS NULL AND seq >= $2
        ORDER BY seq DESC LIMIT 1";
    let last_from = |seq: i64| {
        sqlx::query_scalar::<_, i64>(LAST).bind(service).bind(seq).fetch_optional(outbox.pool())
    };
    let rows = outbox.status(Some(service)).await?[0].pending;
    let last = last_from(0).await?.ok_or("seed a backlog first")?;
    let started = Instant::now();
    let app = app.start().await?;
    while last_from(last).await?.is_some() {
        sleep(Duration::from_millis(20)).await;
    }
    report_rate("relay", rows, started)?;
    app.shutdown().await?;
    let left = &outbox.status(Some(service)).await?[0];
    if left.pending + left.parked > 0 { Err(format!("{left:?}").into()) } else { Ok(()) }
}

fn report_rate(what: &str, rows: u64, started: Instant) -> Result {
    let rate = rows as f64 / started.elapsed().as_secs_f64();
    let resident = getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as f64 * 1024.0 / 1e6;
    println!("{what}: {rows} rows, {rate:.0} a second, at most {resident:.0} MB resident");
    Ok(())
}

/// The rows come from plain SQL, so nothing tells the relay of them. The clock starts before the insert.
async fn latency(
    app: AppBuilder,
    pool: &PgPool,
    service: &str,
    rows: usize,
    pause: Duration,
) -> Result {
    let (sender, mut handled) = mpsc::unbounded_channel();
    let handler = move || async move { sender.send(Instant::now()) };
    let routes = Router::new().event(format!("{service}.row"), handler);
    let app = app.routes(routes).start_from(postroad::StartFrom::Now).start().await?;
    // The first row makes the stream or topic, and is not timed.
    insert(pool, service, 1, 1).await?;
    handled.recv().await;
    let mut latencies = Vec::new();
    for row in 0..rows {
        // Uneven pauses keep the commits out of step with the polls.
        sleep(pause.mul_f64(0.9 + 0.2 * (row as f64 * 0.618).fract())).await;
        let started = Instant::now();
        insert(pool, service, 1, 1).await?;
        latencies.push(handled.recv().await.ok_or("the app has stopped")? - started);
    }
    latencies.sort();
    let (median, most) = latencies.get(rows / 2).zip(latencies.last()).ok_or("no rows")?;
    println!("latency: {rows} rows, {pause:?} apart, median {median:.1?}, at most {most:.1?}");
    Ok(app.shutdown().await?)
}

async fn idle(app: AppBuilder, pool: &PgPool, period: Duration) -> Result {
    const COUNT: &str = "SELECT xact_commit + xact_rollback FROM pg_stat_database
        WHERE datname = current_database()";
    let count = || sqlx::query_scalar::<_, i64>(COUNT).fetch_one(pool);
    let app = app.start().await?;
    // Connections report their statistics late, and those of the start must not count.
    count().await?;
    sleep(Duration::from_secs(11)).await;
    let before = count().await?;
    sleep(period).await;
    let rate = (count().await? - before) as f64 / period.as_secs_f64();
    println!("idle: {rate:.1} queries a second");
    Ok(app.shutdown().await?)
}
