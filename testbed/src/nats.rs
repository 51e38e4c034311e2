use crate::scratch::Scratch;
use crate::server::Server;
use crate::{Port, program};

/// A NATS server with JetStream.
#[derive(Debug)]
pub struct Nats {
    server: Server,
    port: Port,
    _cluster_port: Option<Port>,
    scratch: Scratch,
}

impl Nats {
    /// Starts a server.
    pub fn start() -> Self {
        Self::with_args(&[])
    }

    /// Starts three servers that form a cluster. They elect a leader a few seconds later.
    pub fn cluster() -> [Self; 3] {
        let ports = [(); 3].map(|()| Port::reserve());
        let addresses = ports.each_ref().map(|port| format!("nats://127.0.0.1:{port}"));
        let routes = addresses.join(",");
        ports.map(|port| {
            let (name, own) = (format!("node-{port}"), format!("nats://127.0.0.1:{port}"));
            let args =
                ["--name", &name, "--cluster_name", "test", "--cluster", &own, "--routes", &routes];
            Self { _cluster_port: Some(port), ..Self::with_args(&args) }
        })
    }

    fn with_args(args: &[&str]) -> Self {
        let (scratch, port) = (Scratch::new("nats"), Port::reserve());
        let mut command = scratch.command(program::find("nats-server", "nats-server"));
        command.args([
            "--addr",
            "127.0.0.1",
            "--port",
            &port.to_string(),
            "--jetstream",
            "--store_dir",
        ]);
        command.arg(scratch.path()).args(args);
        Self {
            server: Server::start(command, "Server is ready"),
            port,
            _cluster_port: None,
            scratch,
        }
    }

    /// `nats://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Kills the server, and starts it again on the same port with none of its data.
    pub fn restart_empty(&self) {
        self.kill();
        std::fs::remove_dir_all(self.scratch.path().join("jetstream")).expect("erase the data");
        self.restart();
    }

    fault_controls!();

    fn server(&self) -> &Server {
        &self.server
    }
}
