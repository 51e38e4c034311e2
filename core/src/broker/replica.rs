//! The parts that everything else in one started transport uses.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{
    Connector, connection::Connection, monitor::Monitor, publisher::Publisher, trimmer::Trimmer,
};
use crate::{Result, transport::Identity};

#[derive(Clone)]
pub(super) struct Replica {
    pub connection: Arc<Connection>,
    pub monitor: Arc<Monitor>,
    pub trimmer: Arc<Trimmer>,
    pub publisher: Arc<Publisher>,
    /// Cancelled when a test makes the replica act as if its process had been killed.
    pub crashed: CancellationToken,
}

impl Replica {
    pub async fn start(connector: Arc<dyn Connector>, identity: &Identity) -> Result<Self> {
        let connection = Connection::open(connector, identity).await?;
        let monitor = Monitor::start(&connection).await?;
        let trimmer = Arc::new(Trimmer::new(&connection, &monitor));
        let publisher = Arc::new(Publisher::new(&connection, &monitor, &trimmer));
        Ok(Self { connection, monitor, trimmer, publisher, crashed: CancellationToken::new() })
    }

    pub fn identity(&self) -> &Identity {
        &self.connection.identity
    }
}
