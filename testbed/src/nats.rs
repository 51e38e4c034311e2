use crate::scratch::Scratch;
use crate::server::Server;
use crate::{Port, program};

/// A NATS server with JetStream.
#[derive(Debug)]
pub struct Nats {
    server: Server,
    port: Port,
    scratch: Scratch,
}

impl Nats {
    /// Starts a server.
    pub fn start() -> Self {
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
        command.arg(scratch.path());
        Self { server: Server::start(command, "Server is ready"), port, scratch }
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
