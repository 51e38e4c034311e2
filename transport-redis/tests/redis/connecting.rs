//! Logging in, TLS, and servers that a start must refuse.

use std::error::Error;

use postroad::ErrorKind;
use postroad_core::Outlet;
use postroad_testbed::{Port, Redis, RedisCluster, RedisSentinel};

use crate::{
    log::Log,
    shop::{Handled, sender, shop, use_everything},
};

async fn start_error(url: &str) -> String {
    sender(url).start().await.unwrap_err().to_string()
}

async fn works(url: &str) {
    let handled = Handled::default();
    let app = shop(url, &handled).await;
    use_everything(&app, &handled, 0..200).await;
    app.shutdown().await.unwrap();
}

const MANUAL: &str = include_str!("../../../docs/redis.md");

/// Creates the user that the manual describes, `postroad` with the password `PASSWORD`.
fn add_documented_user(redis: &Redis) {
    let rule = MANUAL.split("ACL SETUSER ").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(redis.cli(["ACL", "SETUSER"].into_iter().chain(rule.split_whitespace())), "OK");
}

#[tokio::test]
async fn no_broker_fails_the_start_and_names_the_address() {
    let port = Port::reserve();
    let address = format!("127.0.0.1:{port}");
    let error = start_error(&format!("redis://:hunter2@{address}")).await;
    assert!(error.contains(&address) && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn a_password_and_a_database_are_used() {
    let redis = Redis::start();
    redis.cli(["CONFIG", "SET", "requirepass", "p@ss/word"]);
    assert!(start_error(&redis.url()).await.contains("needs a password"));
    let error = start_error(&format!("redis://:hunter2@{}", redis.address())).await;
    assert!(error.contains("password is wrong") && !error.contains("hunter2"), "{error}");
    works(&format!("redis://:p%40ss%2Fword@{}/3", redis.address())).await;
    let keyspace = redis.cli(["--no-auth-warning", "-a", "p@ss/word", "INFO", "keyspace"]);
    assert!(keyspace.contains("db3:") && !keyspace.contains("db0:"), "{keyspace}");
}

#[tokio::test]
async fn the_documented_permissions_are_enough() {
    let redis = Redis::start();
    add_documented_user(&redis);
    let url = format!("redis://postroad:PASSWORD@{}", redis.address());
    works(&url).await;
    let app = sender(&url).start().await.unwrap();
    let transport = Outlet::of(&app.client()).unwrap().transport().clone();
    transport.probe().await.unwrap();
    transport.operations().unwrap().remove_service("shop", None).await.unwrap();
    transport.operations().unwrap().remove_namespace().await.unwrap();
    assert_eq!(redis.cli(["ACL", "LOG"]), "");
}

#[tokio::test]
async fn the_documented_permissions_are_enough_on_a_cluster() {
    let cluster = RedisCluster::start();
    cluster.nodes().iter().for_each(add_documented_user);
    works(&format!("redis+cluster://postroad:PASSWORD@{}", cluster.addresses())).await;
    cluster.nodes().iter().for_each(|node| assert_eq!(node.cli(["ACL", "LOG"]), ""));
}

#[tokio::test]
async fn sentinels_have_a_login_of_their_own() {
    let set = RedisSentinel::start();
    let (sentinel, primary) = (&set.sentinels()[0], set.primary());
    add_documented_user(primary);
    let rule = MANUAL.split("On the sentinels it needs `").nth(1).unwrap().split('`').next();
    let user = ["ACL", "SETUSER", "asker", "on", ">secret"];
    assert_eq!(sentinel.cli(user.into_iter().chain(rule.unwrap().split_whitespace())), "OK");
    let (hosts, name) = (set.addresses(), RedisSentinel::NAME);
    let url = |password: &str| {
        let options = format!("replicas=1&sentinel_user=asker&sentinel_password={password}");
        format!("redis+sentinel://postroad:PASSWORD@{hosts}/{name}?{options}")
    };
    works(&url("secret")).await;
    [sentinel, primary].iter().for_each(|server| assert_eq!(server.cli(["ACL", "LOG"]), ""));
    let error = start_error(&url("hunter2")).await;
    assert!(error.contains("password is wrong") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn tls_checks_the_certificate() {
    let redis = Redis::tls();
    let url = format!("rediss://{}", redis.address());
    let error = start_error(&url).await;
    assert!(error.contains("certificate"), "{error}");
    assert!(start_error(&format!("{url}?ca=/no/such.pem")).await.contains("option `ca`"));
    works(&format!("{url}?ca={}", redis.ca_path().display())).await;
}

#[tokio::test]
async fn a_policy_that_deletes_streams_is_refused_unless_accepted() {
    let redis = Redis::with_args(["--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"]);
    let error = sender(&redis.url()).start().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfig);
    assert!(error.message().contains("allkeys-lru"), "{error}");
    works(&format!("{}?allow_eviction=true", redis.url())).await;
}

#[tokio::test]
async fn a_cluster_node_asks_for_the_cluster_scheme() {
    let cluster = RedisCluster::start();
    assert!(start_error(&cluster.nodes()[0].url()).await.contains("redis+cluster://"));
}

#[tokio::test]
async fn a_user_with_no_transactions_and_no_persist_still_works() {
    let (redis, log) = (Redis::start(), Log::capture());
    add_documented_user(&redis);
    redis.cli(["ACL", "SETUSER", "postroad", "-multi", "-exec", "-persist"]);
    let requests = "postroad:calls:{order}:order.double";
    redis.cli(["XGROUP", "CREATE", requests, "responders", "0", "MKSTREAM"]);
    redis.cli(["EXPIRE", requests, "86400"]);
    let handled = Handled::default();
    let app = shop(&format!("redis://postroad:PASSWORD@{}", redis.address()), &handled).await;
    use_everything(&app, &handled, 0..200).await;
    assert_eq!((handled.all().len(), log.lines("+multi +exec +persist").len()), (200, 1));
    assert!(redis.cli(["TTL", requests]).parse::<u64>().unwrap() > 86400);
}

#[tokio::test]
async fn an_error_has_the_clients_as_its_source() {
    let port = Port::reserve();
    let error = sender(&format!("redis://127.0.0.1:{port}")).start().await.unwrap_err();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    assert!(
        causes
            .filter_map(|cause| cause.downcast_ref())
            .any(redis::RedisError::is_connection_refusal)
    );
}
