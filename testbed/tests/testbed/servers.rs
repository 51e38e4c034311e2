use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use postroad_testbed::{Nats, PgBouncer, Postgres, Redis, RedisCluster, RedisSentinel, eventually};

#[test]
fn redis_restarts_on_its_files() {
    let redis = Redis::with_args(["--appendonly", "yes", "--appendfsync", "always"]);
    assert_eq!(redis.cli(["SET", "key", "value"]), "OK");
    redis.kill();
    redis.restart();
    assert_eq!(redis.cli(["GET", "key"]), "value");
}

#[test]
fn tls_redis_is_trusted_through_its_authority() {
    let redis = Redis::tls();
    assert!(redis.url().starts_with("rediss://"));
    assert_eq!(redis.cli(["PING"]), "PONG");
}

#[tokio::test]
async fn sentinel_promotes_the_replica() {
    let set = RedisSentinel::start();
    let (primary, replica) = (set.primary(), set.replica());
    primary.kill();
    eventually("a failover", || set.primary().port() == replica.port()).await;
    assert_eq!(replica.cli(["SET", "key", "value"]), "OK");
}

#[test]
fn a_cluster_slot_moves_with_its_keys() {
    let cluster = RedisCluster::start();
    let slot = cluster.slot_of("key");
    let from = cluster.owner_of(slot);
    let to = (from + 1) % 3;
    assert_eq!(cluster.nodes()[from].cli(["SET", "key", "value"]), "OK");

    cluster.move_slot(slot, to);
    assert_eq!(cluster.owner_of(slot), to);
    assert_eq!(cluster.nodes()[to].cli(["GET", "key"]), "value");
    assert!(cluster.nodes()[from].cli(["GET", "key"]).starts_with("MOVED"));
}

#[test]
fn postgres_recovers_from_a_crash() {
    let postgres = Postgres::start();
    let database = postgres.database();
    database.psql("CREATE TABLE kept AS SELECT 7");
    postgres.crash();
    postgres.restart();
    assert_eq!(database.psql("TABLE kept"), "7");
}

#[test]
fn shared_databases_are_separate_and_can_be_pooled() {
    let (first, second) = (Postgres::shared(), Postgres::shared());
    first.psql("CREATE TABLE mine AS SELECT 1");
    second.psql("CREATE TABLE mine AS SELECT 2");
    assert_eq!(PgBouncer::start(&first).database().psql("TABLE mine"), "1");
}

#[test]
fn nats_offers_jetstream_after_a_restart() {
    let nats = Nats::start();
    nats.restart();
    let mut greeting = String::new();
    BufReader::new(TcpStream::connect(("127.0.0.1", nats.port())).unwrap())
        .read_line(&mut greeting)
        .unwrap();
    assert!(greeting.contains(r#""jetstream":true"#), "{greeting}");
}
