mod cluster;
mod sentinel;

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

pub use cluster::{RedisCluster, SlotMove};
pub use sentinel::RedisSentinel;

use crate::scratch::Scratch;
use crate::server::Server;
use crate::tls::Certificates;
use crate::{Port, program};

const READY: &str = "Ready to accept connections";
const NO_ARGS: [&str; 0] = [];

/// A Redis server: `redis-server`, or the program that `POSTROAD_TEST_REDIS_SERVER` names.
///
/// It saves nothing, so a restart empties it, unless it is given `["--appendonly", "yes"]`.
#[derive(Debug)]
pub struct Redis {
    server: Server,
    port: Port,
    ca: Option<PathBuf>,
    _scratch: Scratch,
}

impl Redis {
    /// Starts a server.
    pub fn start() -> Self {
        Self::with_args(NO_ARGS)
    }

    /// Starts a server with more arguments, such as `["--maxmemory", "2mb"]`.
    pub fn with_args(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        Self::launch(Scratch::new("redis"), Port::reserve(), "", args, READY)
    }

    /// Starts a server that speaks only TLS, with a certificate from [`ca_path`](Self::ca_path).
    pub fn tls() -> Self {
        Self::tls_with_args(NO_ARGS)
    }

    /// [`tls`](Self::tls) with more arguments.
    pub fn tls_with_args(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let (scratch, port) = (Scratch::new("redis"), Port::reserve());
        let Certificates { ca, certificate, key } = Certificates::create(&scratch);
        let settings = format!(
            "port 0\ntls-port {port}\ntls-auth-clients no\n\
             tls-ca-cert-file {ca:?}\ntls-cert-file {certificate:?}\ntls-key-file {key:?}\n"
        );
        Self { ca: Some(ca), ..Self::launch(scratch, port, &settings, args, READY) }
    }

    /// `settings` go in a file, where Sentinel can rewrite them, so that roles outlast a restart.
    fn launch(
        scratch: Scratch,
        port: Port,
        settings: &str,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
        ready_line: &'static str,
    ) -> Self {
        let binary =
            std::env::var("POSTROAD_TEST_REDIS_SERVER").unwrap_or_else(|_| "redis-server".into());
        let mut command = scratch.command(program::find(&binary, "redis-server"));
        let common =
            format!("bind 127.0.0.1\nport {port}\nsave \"\"\nrepl-diskless-sync-delay 0\n");
        command.arg(scratch.write("redis.conf", common + settings)).args(args);
        Self { server: Server::start(command, ready_line), port, ca: None, _scratch: scratch }
    }

    /// `redis://127.0.0.1:PORT`, or `rediss://...` for a TLS server.
    pub fn url(&self) -> String {
        let scheme = if self.ca.is_some() { "rediss" } else { "redis" };
        format!("{scheme}://{}", self.address())
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The PEM file of the authority that signed a TLS server's certificate.
    pub fn ca_path(&self) -> &Path {
        self.ca.as_deref().expect("only a TLS Redis has a certificate authority")
    }

    /// Runs `redis-cli` and returns the reply, one value a line. An error reply is returned as text too.
    pub fn cli(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> String {
        let mut command = Command::new(program::find("redis-cli", "redis-tools"));
        command.args(["-h", "127.0.0.1", "-p", &self.port.to_string()]).env_remove("REDISCLI_AUTH");
        if let Some(ca) = &self.ca {
            command.args(["--tls", "--cacert"]).arg(ca);
        }
        program::run(command.args(args))
    }

    fault_controls!();

    fn server(&self) -> &Server {
        &self.server
    }

    fn expect_ok(&self, args: &[&str]) {
        assert_eq!(self.cli(args), "OK", "reply to {args:?}");
    }

    /// Whether it is neither down nor frozen. `redis-cli` would wait for a frozen server for ever.
    fn answers(&self) -> bool {
        let ping = || {
            let mut socket = TcpStream::connect(self.address())?;
            socket.set_read_timeout(Some(Duration::from_secs(1)))?;
            socket.write_all(b"PING\r\n")?;
            socket.read_exact(&mut [0])
        };
        ping().is_ok()
    }

    fn is_running(&self) -> bool {
        self.server.process().status().is_none()
    }
}
