//! Measures the outbox's relay on default settings, with 200-byte rows, on servers of its own.
//!
//! `cargo run --release -p postroad-benches --bin outbox`

use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use nix::sys::resource::{UsageWho, getrusage};
use postroad::{
    App, AppBuilder, BoxError, HandlerError, Router,
    outbox::{Inbox, Outbox},
};
use postroad_testbed::{Postgres, Redis};
use sqlx::{AssertSqlSafe, PgPool, Row};
use tokio::{sync::mpsc, time::sleep};

type Result<T = ()> = std::result::Result<T, BoxError>;

const SERVICE: &str = "bench";
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Measures the outbox's relay, with a PostgreSQL and a Redis that it starts.
#[derive(Parser)]
struct Arguments {
    /// What to measure [default: all]
    parts: Vec<Part>,
    /// Relay to this broker, and leave the events in its namespaces `outbox-bench-*`
    #[arg(long)]
    url: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// 100,000 rows over 1,000 keys, beside a bare SQL loop
    Backlog,
    /// The same with a million rows
    Million,
    /// 100,000 rows of one key, beside the bare loop
    OneKey,
    /// From commit to handler, at ten rows a second and after idle spells
    Latency,
    /// 20,000 events through the inbox, beside the same transactions without it
    Inbox,
    /// An idle relay's queries
    Idle,
}

#[tokio::main]
async fn main() -> Result {
    let Arguments { parts, url } = Arguments::parse();
    let (postgres, redis) = (Postgres::with_args(["-c", "fsync=on"]), Redis::start());
    let bench = Bench { postgres, url: url.unwrap_or_else(|| redis.url()) };
    for &part in if parts.is_empty() { Part::value_variants() } else { &parts } {
        tokio::time::timeout(TIME_LIMIT, bench.measure(part)).await??;
    }
    Ok(())
}

struct Bench {
    postgres: Postgres,
    url: String,
}

impl Bench {
    async fn measure(&self, part: Part) -> Result {
        match part {
            Part::Backlog => self.backlog(100_000, 1000).await,
            Part::Million => self.backlog(1_000_000, 1000).await,
            Part::OneKey => self.backlog(100_000, 1).await,
            Part::Latency => {
                for (rows, pause_ms) in [(100, 100), (7, 3000)] {
                    let (app, outbox) = self.site().await?;
                    latency(app, outbox.pool(), rows, Duration::from_millis(pause_ms)).await?;
                }
                Ok(())
            }
            Part::Inbox => {
                let (plain, once) =
                    (self.handle(20_000, false).await?, self.handle(20_000, true).await?);
                println!("inbox: {once:.0} a second, beside {plain:.0} without it");
                Ok(())
            }
            Part::Idle => {
                let (app, outbox) = self.site().await?;
                idle(app, outbox.pool(), Duration::from_secs(20)).await
            }
        }
    }

    /// An app with a relay, on a new database and in a new namespace.
    async fn site(&self) -> Result<(AppBuilder, Outbox)> {
        let outbox = Outbox::connect(&self.postgres.database().url()).await?;
        outbox.migrate().await?;
        let namespace = format!("outbox-bench-{}", std::time::UNIX_EPOCH.elapsed()?.as_millis());
        let app = App::builder(SERVICE).transport(postroad::transport(&self.url)?);
        Ok((app.namespace(namespace).component(outbox.relay()), outbox))
    }

    /// How many events a second each insert a row in a transaction of their own.
    async fn handle(&self, events: usize, through_inbox: bool) -> Result<f64> {
        const EFFECT: &str = "INSERT INTO effects VALUES (1)";
        let (app, outbox) = self.site().await?;
        sqlx::raw_sql("CREATE TABLE effects (n integer)").execute(outbox.pool()).await?;
        let (sender, mut handled) = mpsc::unbounded_channel();
        let (subject, pool) = (format!("{SERVICE}.row"), outbox.pool().clone());
        let routes = if through_inbox {
            let handler = move |mut inbox: Inbox| async move {
                sqlx::query(EFFECT).execute(&mut *inbox).await?;
                Ok::<_, HandlerError>(sender.send(())?)
            };
            Router::new().event(&subject, outbox.once("effect", handler))
        } else {
            let handler = move || async move {
                let mut transaction = pool.begin().await?;
                sqlx::query(EFFECT).execute(&mut *transaction).await?;
                sender.send(())?;
                Ok::<_, HandlerError>(transaction.commit().await?)
            };
            Router::new().event(&subject, handler)
        };
        let app = app.routes(routes).start().await?;
        let (client, started) = (app.client(), Instant::now());
        client.emit_all((0..events).map(|_| client.emit(&subject, ()))).await?;
        for _ in 0..events {
            handled.recv().await.ok_or("the app has stopped")?;
        }
        let rate = events as f64 / started.elapsed().as_secs_f64();
        app.shutdown().await?;
        Ok(rate)
    }

    /// Each side drains a new table that has no statistics, after a checkpoint.
    async fn backlog(&self, rows: i32, keys: i32) -> Result {
        let seeded = async || -> Result<_> {
            let (app, outbox) = self.site().await?;
            insert(outbox.pool(), rows, keys).await?;
            sqlx::raw_sql("CHECKPOINT").execute(outbox.pool()).await?;
            Ok((app, outbox))
        };
        let (_, outbox) = seeded().await?;
        let bare = f64::from(rows) / bare(outbox.pool()).await?.as_secs_f64();
        sqlx::raw_sql("DROP TABLE postroad_outbox").execute(outbox.pool()).await?;
        let (app, outbox) = seeded().await?;
        let relay = f64::from(rows) / relay(app, &outbox).await?.as_secs_f64();
        sqlx::raw_sql("DROP TABLE postroad_outbox").execute(outbox.pool()).await?;
        let resident = getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as f64 * 1024.0 / 1e6;
        println!(
            "{rows} rows, {keys} keys: bare {bare:.0} a second, relay {relay:.0} ({:.0}%), \
             at most {resident:.0} MB resident",
            100.0 * relay / bare
        );
        Ok(())
    }
}

async fn insert(pool: &PgPool, rows: i32, keys: i32) -> Result {
    let insert = "INSERT INTO postroad_outbox (service, subject, key, payload)
        SELECT $1, $1 || '.row', n % $3, repeat('x', 200) FROM generate_series(1, $2) n";
    sqlx::query(insert).bind(SERVICE).bind(rows).bind(keys).execute(pool).await?;
    Ok(())
}

/// Selects and deletes in batches, and sends nothing. Like the relay it goes by ranges of the index,
/// plans each query anew and does not wait for the disk.
async fn bare(pool: &PgPool) -> Result<Duration> {
    const SETTINGS: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
        SET synchronous_commit = off";
    let mut connection = pool.acquire().await?;
    sqlx::raw_sql(SETTINGS).execute(&mut *connection).await?;
    let (started, mut cursor) = (Instant::now(), 0_i64);
    loop {
        let rest = format!(
            "FROM postroad_outbox WHERE service = '{SERVICE}' AND transport = 'default'
             AND due_at IS NULL AND parked_reason IS NULL AND seq > {cursor}"
        );
        let select =
            format!("SELECT seq, id, subject, key, payload {rest} ORDER BY seq LIMIT 2000");
        let rows = sqlx::raw_sql(AssertSqlSafe(select)).fetch_all(&mut *connection).await?;
        let Some(last) = rows.last() else { return Ok(started.elapsed()) };
        cursor = last.get(0);
        let delete = format!("DELETE {rest} AND seq <= {cursor}");
        sqlx::raw_sql(AssertSqlSafe(delete)).execute(&mut *connection).await?;
    }
}

/// The time includes the app's start.
async fn relay(app: AppBuilder, outbox: &Outbox) -> Result<Duration> {
    const LAST: &str = "SELECT seq FROM postroad_outbox WHERE service = $1
        AND transport = 'default' AND due_at IS NULL AND parked_reason IS NULL AND seq >= $2
        ORDER BY seq DESC LIMIT 1";
    let last_from = |seq: i64| {
        sqlx::query_scalar::<_, i64>(LAST).bind(SERVICE).bind(seq).fetch_optional(outbox.pool())
    };
    let last = last_from(0).await?.ok_or("there is no backlog")?;
    let started = Instant::now();
    let app = app.start().await?;
    while last_from(last).await?.is_some() {
        sleep(Duration::from_millis(20)).await;
    }
    let took = started.elapsed();
    app.shutdown().await?;
    let left = &outbox.status(Some(SERVICE)).await?[0];
    if left.pending + left.parked > 0 { Err(format!("{left:?}").into()) } else { Ok(took) }
}

/// The rows come from plain SQL, so nothing tells the relay of them. The clock starts before the insert.
async fn latency(app: AppBuilder, pool: &PgPool, rows: usize, pause: Duration) -> Result {
    let (sender, mut handled) = mpsc::unbounded_channel();
    let handler = move || async move { sender.send(Instant::now()) };
    let routes = Router::new().event(format!("{SERVICE}.row"), handler);
    let app = app.routes(routes).start_from(postroad::StartFrom::Now).start().await?;
    // The first row makes the stream or topic, and is not timed.
    insert(pool, 1, 1).await?;
    handled.recv().await;
    let mut latencies = Vec::new();
    for row in 0..rows {
        // Uneven pauses keep the commits out of step with the polls.
        sleep(pause.mul_f64(0.9 + 0.2 * (row as f64 * 0.618).fract())).await;
        let started = Instant::now();
        insert(pool, 1, 1).await?;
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
