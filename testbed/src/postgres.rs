use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::scratch::Scratch;
use crate::server::Server;
use crate::{Port, Signal, program};

/// A PostgreSQL server that lets the user `postgres` in without a password.
///
/// It runs with `fsync=off`, which loses nothing when only the server crashes.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    port: Port,
    databases: AtomicUsize,
    _scratch: Scratch,
}

impl Postgres {
    /// A new, empty database on a server that this whole process shares.
    pub fn shared() -> Database {
        static SHARED: LazyLock<Postgres> = LazyLock::new(Postgres::start);
        SHARED.database()
    }

    /// Starts a private server.
    pub fn start() -> Self {
        Self::with_args([""; 0])
    }

    /// Starts a private server with more arguments, such as `["-c", "fsync=on"]`.
    pub fn with_args(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let (scratch, port) = (Scratch::unprivileged("postgres"), Port::reserve());
        let mut initdb = scratch.command(find("initdb"));
        program::run(
            initdb.args("-D data -U postgres -A trust -E UTF8 --locale=C --no-sync".split(' ')),
        );

        let mut command = scratch.command(find("postgres"));
        command.args(["-D", "data", "-h", "127.0.0.1", "-p", &port.to_string(), "-k", ""]);
        command.args(["-c", "fsync=off", "-c", "max_connections=300"]).args(args);
        // SIGQUIT ends every backend at once; SIGKILL would leave them, and shared memory, behind.
        let server =
            Server::start_killed_by(command, "ready to accept connections", Signal::SIGQUIT);
        Self { server, port, databases: AtomicUsize::new(0), _scratch: scratch }
    }

    /// Creates a new, empty database.
    pub fn database(&self) -> Database {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.default_database().psql(&format!("CREATE DATABASE {name}"));
        Database { port: self.port(), name }
    }

    /// The URL of the database `postgres`.
    pub fn url(&self) -> String {
        self.default_database().url()
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Ends the server at once, so that its next start is a crash recovery.
    pub fn crash(&self) {
        self.server.process().kill();
    }

    /// Disconnects all clients and shuts the server down in good order.
    pub fn stop(&self) {
        self.server.process().end_with(Signal::SIGINT);
    }

    /// Crashes the server if it is running, and starts it again on the same port and files.
    pub fn restart(&self) {
        self.server.restart();
    }

    fn default_database(&self) -> Database {
        Database { port: self.port(), name: "postgres".into() }
    }
}

/// One database of a [`Postgres`]. It lasts as long as the server.
#[derive(Debug, Clone)]
pub struct Database {
    port: u16,
    name: String,
}

impl Database {
    /// `postgres://postgres@127.0.0.1:PORT/NAME`.
    pub fn url(&self) -> String {
        self.url_through(self.port)
    }

    /// The URL of this database behind another loopback port, such as a [`Proxy`](crate::Proxy)'s.
    pub fn url_through(&self, port: u16) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/{}", self.name)
    }

    /// The server's port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Runs `sql`, which must succeed, and returns its rows, one a line, with `|` between columns.
    pub fn psql(&self, sql: &str) -> String {
        let options = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"];
        program::run(Command::new(find("psql")).args(options).args([
            "--dbname",
            &self.url(),
            "--command",
            sql,
        ]))
    }
}

/// PgBouncer in transaction mode, in front of one database.
#[derive(Debug)]
pub struct PgBouncer {
    server: Server,
    port: Port,
    database: Database,
    _scratch: Scratch,
}

impl PgBouncer {
    /// Starts a pooler that hands its server connections out in turn, so that reliance on a session shows.
    pub fn start(database: &Database) -> Self {
        let (scratch, port) = (Scratch::unprivileged("pgbouncer"), Port::reserve());
        let settings = format!(
            "[databases]\n{} = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nserver_round_robin = 1\nignore_startup_parameters = extra_float_digits\n",
            database.name, database.port
        );
        let mut command = scratch.command(program::find("pgbouncer", "pgbouncer"));
        command.arg(scratch.write("pgbouncer.ini", settings));
        let database = Database { port: port.number(), name: database.name.clone() };
        Self { server: Server::start(command, "process up"), port, database, _scratch: scratch }
    }

    /// The database, as reached through the pooler.
    pub fn database(&self) -> &Database {
        &self.database
    }

    /// The database's URL through the pooler.
    pub fn url(&self) -> String {
        self.database.url()
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    fault_controls!();

    fn server(&self) -> &Server {
        &self.server
    }
}

/// Debian keeps each version's programs in a directory of its own, off the PATH.
fn find(name: &str) -> PathBuf {
    let mut versions: Vec<_> = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    versions.sort();
    let newest_first = versions.iter().rev().map(|version| version.join("bin"));
    program::find_in(newest_first, name).unwrap_or_else(|| program::find(name, "postgresql"))
}
