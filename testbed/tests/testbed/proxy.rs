use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use postroad_testbed::{LIMIT, Proxy, Redis};

fn proxied_redis() -> (Proxy, Redis) {
    let redis = Redis::start();
    (Proxy::start(redis.port()), redis)
}

struct Client(TcpStream);

impl Client {
    fn connect(proxy: &Proxy) -> Self {
        Self(TcpStream::connect(proxy.address()).unwrap())
    }

    fn send(&mut self, word: &str) {
        self.0.write_all(format!("ECHO {word}\r\n").as_bytes()).unwrap();
    }

    fn expect(&mut self, word: &str) {
        let expected = format!("${}\r\n{word}\r\n", word.len());
        let mut reply = vec![0; expected.len()];
        self.0.set_read_timeout(Some(LIMIT)).unwrap();
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(reply, expected.as_bytes());
    }

    fn echo(&mut self, word: &str) {
        self.send(word);
        self.expect(word);
    }

    fn expect_silence(&mut self) {
        self.0.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert_eq!(self.0.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn cutting_closes_open_connections_only() {
    let (proxy, _redis) = proxied_redis();
    let mut client = Client::connect(&proxy);
    client.echo("before");
    proxy.cut();
    assert_eq!(client.0.read(&mut [0]).unwrap(), 0);
    Client::connect(&proxy).echo("after");
}

#[tokio::test]
async fn refusal_lasts_until_healed() {
    let (proxy, _redis) = proxied_redis();
    proxy.refuse();
    postroad_testbed::eventually("a refusal", || TcpStream::connect(proxy.address()).is_err())
        .await;
    proxy.heal();
    Client::connect(&proxy).echo("healed");
}

#[test]
fn silence_holds_new_connections_too() {
    let (proxy, _redis) = proxied_redis();
    proxy.silence();
    let mut client = Client::connect(&proxy);
    client.send("held");
    client.expect_silence();
    proxy.heal();
    client.expect("held");
}

#[test]
fn a_marker_picks_the_connections_to_silence() {
    let (proxy, _redis) = proxied_redis();
    let (mut marked, mut other) = (Client::connect(&proxy), Client::connect(&proxy));
    marked.echo("marker");
    other.echo("plain");
    assert_eq!(proxy.silence_matching("marker"), 1);
    marked.send("held");
    other.echo("passes");
    marked.expect_silence();
    proxy.heal();
    marked.expect("held");
}

#[test]
fn a_delay_applies_in_each_direction() {
    let (proxy, _redis) = proxied_redis();
    proxy.delay(Duration::from_millis(50));
    let started = Instant::now();
    Client::connect(&proxy).echo("slow");
    assert!(started.elapsed() >= Duration::from_millis(100));
}
