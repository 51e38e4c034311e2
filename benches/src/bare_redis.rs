//! The `redis` crate, used directly.

use std::sync::Arc;

use postroad_workload::{Contender, Job, Order, Result, Role, handle, handle_reply, spawn_vital};
use redis::{
    AsyncConnectionConfig, Client, Connection, IntoConnectionInfo, Value,
    aio::MultiplexedConnection, cmd, io::tcp::TcpSettings,
};
use tokio::sync::{Mutex, Semaphore};

const GROUP: &str = "orders";
const AT_ONCE: usize = 256;

fn client(job: &Job) -> Result<Client> {
    let server = job.url.as_str().into_connection_info()?;
    Ok(Client::open(server.set_tcp_settings(TcpSettings::default().set_nodelay(true)))?)
}

async fn connect(job: &Job) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    Ok(client(job)?.get_multiplexed_async_connection_with_config(&config).await?)
}

/// The plain way: an `XADD` for each event, and a task and an `XACK` for each message.
pub(crate) struct Events {
    stream: &'static str,
    connection: MultiplexedConnection,
}

impl Contender for Events {
    async fn start(job: &'static Job, role: Role) -> Result<Self> {
        let mut connection = connect(job).await?;
        if role.handles() {
            let create = ["CREATE", &job.name, GROUP, "0", "MKSTREAM"];
            cmd("XGROUP").arg(&create).exec_async(&mut connection).await?;
            spawn_vital(consume(&job.name, connect(job).await?, connection.clone()));
        }
        Ok(Self { stream: &job.name, connection })
    }

    async fn send(&self, order: &Order) -> Result {
        let mut add = cmd("XADD");
        add.arg(&[self.stream, "*", "data"]).arg(serde_json::to_vec(order)?);
        Ok(add.exec_async(&mut self.connection.clone()).await?)
    }
}

async fn consume(
    stream: &'static str,
    mut reader: MultiplexedConnection,
    writer: MultiplexedConnection,
) -> Result {
    let slots = Arc::new(Semaphore::new(AT_ONCE));
    let mut read = cmd("XREADGROUP");
    read.arg(&["GROUP", GROUP, "only", "BLOCK", "0", "COUNT"]).arg(AT_ONCE);
    read.arg(&["STREAMS", stream, ">"]);
    loop {
        let ((_, entries),): ((Value, Value),) = read.query_async(&mut reader).await?;
        for entry in entries.into_sequence().map_err(|_| "XREADGROUP gave no entries")? {
            let (id, (_, json)): (String, (Value, Vec<u8>)) = redis::from_redis_value(entry)?;
            let (slot, mut writer) = (Arc::clone(&slots).acquire_owned().await?, writer.clone());
            spawn_vital(async move {
                handle(&serde_json::from_slice(&json)?).await;
                cmd("XACK").arg(&[stream, GROUP, &id]).exec_async(&mut writer).await?;
                drop(slot);
                Result::<()>::Ok(())
            });
        }
    }
}

/// One round trip, on a blocking connection: the least that Redis can take.
pub(crate) struct Ping(Mutex<Connection>);

impl Contender for Ping {
    async fn start(job: &'static Job, _: Role) -> Result<Self> {
        Ok(Self(Mutex::new(client(job)?.get_connection()?)))
    }

    async fn send(&self, order: &Order) -> Result {
        cmd("PING").exec(&mut *self.0.lock().await)?;
        handle_reply(order, order)
    }
}

/// One round trip as an async program makes it: on the crate's multiplexed connection.
pub(crate) struct AsyncPing(MultiplexedConnection);

impl Contender for AsyncPing {
    async fn start(job: &'static Job, _: Role) -> Result<Self> {
        Ok(Self(connect(job).await?))
    }

    async fn send(&self, order: &Order) -> Result {
        cmd("PING").exec_async(&mut self.0.clone()).await?;
        handle_reply(order, order)
    }
}
