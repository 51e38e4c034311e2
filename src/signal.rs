//! The signals that ask a process to stop.

use postroad_core::{Error, ErrorKind, Result};

/// Starts to listen for SIGTERM and SIGINT now, and gives a future that ends at the first.
///
/// Call it before announcing readiness, so that a signal that comes at once is not missed.
pub fn stop_signal() -> Result<impl Future<Output = ()> + Send + 'static> {
    listen().map_err(|cause| {
        Error::new(ErrorKind::Unavailable, format_args!("cannot listen for signals: {cause}"))
    })
}

#[cfg(unix)]
fn listen() -> std::io::Result<impl Future<Output = ()> + Send> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn listen() -> std::io::Result<impl Future<Output = ()> + Send> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
    })
}
