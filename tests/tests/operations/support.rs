use std::{net::SocketAddr, time::Duration};

use postroad::{App, AppBuilder, memory::MemoryBroker};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub const ANY_PORT: &str = "127.0.0.1:0";

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn shop(broker: &MemoryBroker) -> AppBuilder {
    App::builder("shop").transport(broker.transport())
}

pub fn unique_name() -> String {
    format!("t{:016x}", fastrand::u64(..))
}

pub async fn nothing() {}

pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub async fn get(address: SocketAddr, path: &str, accept: &str) -> Response {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let request = format!("GET {path} HTTP/1.0\r\nAccept: {accept}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    let status = head.split(' ').nth(1).unwrap().parse().unwrap();
    Response { status, head: head.into(), body: body.into() }
}

pub async fn get_json(address: SocketAddr, path: &str) -> (u16, Value) {
    let response = get(address, path, "application/json").await;
    (response.status, serde_json::from_str(&response.body).unwrap())
}
