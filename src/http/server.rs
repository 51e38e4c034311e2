//! The server of an app that has no HTTP server of its own.

use std::{io, net::SocketAddr, time::Duration};

use postroad_core::{Error, ErrorKind, Result};
use tokio::{net::TcpListener, sync::oneshot, task::JoinSet};

use crate::Monitor;

/// How long a client that is halfway through a request may hold up the app's stop.
const LINGER: Duration = Duration::from_millis(250);

/// Serves [`Monitor::router`] until it is stopped or dropped.
pub(crate) struct Server {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    task: JoinSet<io::Result<()>>,
}

impl Server {
    pub async fn start(address: &str, monitor: &Monitor) -> Result<Self> {
        let unusable = |cause: io::Error| {
            let why = format_args!(
                "the health server cannot listen on {address:?}: {cause}; give a free HOST:PORT, \
                 such as 0.0.0.0:9090"
            );
            Error::new(ErrorKind::InvalidConfig, why)
        };
        let listener = TcpListener::bind(address).await.map_err(unusable)?;
        let address = listener.local_addr().map_err(unusable)?;
        let (stop, stopped) = oneshot::channel();
        let serve = axum::serve(listener, monitor.router()).with_graceful_shutdown(async {
            let _ = stopped.await;
        });
        let mut task = JoinSet::new();
        task.spawn(serve.into_future());
        tracing::info!(service = monitor.service(), "health and metrics at http://{address}");
        Ok(Self { address, stop, task })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn stop(mut self) {
        drop(self.stop);
        let _ = tokio::time::timeout(LINGER, self.task.join_next()).await;
        self.task.shutdown().await;
    }
}
