use postroad::outbox::{MIGRATIONS, Outbox};
use postroad_testbed::{Port, Postgres};

#[tokio::test]
async fn replicas_may_migrate_together() {
    let database = Postgres::shared();
    let outbox = Outbox::connect(&database.url()).await.unwrap();
    assert!(outbox.status(None).await.unwrap_err().message().contains("outbox migrate"));
    futures::future::try_join_all((0..8).map(|_| outbox.migrate())).await.unwrap();
    assert_eq!(database.psql("SELECT version FROM postroad_schema").trim(), "1");
}

#[tokio::test]
async fn a_schema_from_the_users_migrations_is_accepted_and_a_newer_one_is_not() {
    let database = Postgres::shared();
    database.psql(&MIGRATIONS.concat());
    let outbox = Outbox::connect(&database.url()).await.unwrap();
    outbox.migrate().await.unwrap();
    database.psql("INSERT INTO postroad_schema VALUES (99)");
    assert!(outbox.migrate().await.unwrap_err().message().contains("version 99"));
}

#[tokio::test]
async fn the_password_stays_out_of_errors_and_debug_output() {
    let with_password = |url: String| url.replace("postgres@", "postgres:hunter2@");
    let (database, closed) = (Postgres::shared(), Port::reserve());
    let url = with_password(database.url());
    let outbox = Outbox::connect(&url).await.unwrap();
    let mut texts = vec![format!("{outbox:?} {:?}", outbox.relay())];
    let refused = with_password(database.url_through(closed.number()));
    for url in [refused, url.replace("postgres://", ""), format!("{url}?sslmode=odd")] {
        texts.push(format!("{:?}", Outbox::connect(&url).await.unwrap_err()));
    }
    assert!(!texts.concat().contains("hunter2"), "{texts:?}");
}

#[test]
fn the_manual_shows_every_version() {
    let manual = include_str!("../../../docs/outbox.md");
    assert!(MIGRATIONS.iter().all(|sql| manual.contains(sql)));
}
