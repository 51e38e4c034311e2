//! The signals that ask a process to stop.

use std::{io, sync::Once, time::Duration};

use postroad_core::{Error, ErrorKind, Result};

/// Signals within this time count as one, since tools such as `timeout` signal both a process and
/// its group.
const SAME_REQUEST: Duration = Duration::from_millis(100);

/// Starts to listen for SIGTERM and SIGINT now, and gives a future that ends at the first.
///
/// A second signal ends the process at once, so that a stop that hangs can be cut short.
/// Call this before announcing readiness, so that a signal that comes at once is not missed.
pub fn stop_signal() -> Result<impl Future<Output = ()> + Send + 'static> {
    static WATCH_FOR_SECOND: Once = Once::new();
    let mut watching = Ok(());
    WATCH_FOR_SECOND.call_once(|| watching = exit_at_second_signal());
    let signal = watching.and_then(|()| next_signal()).map_err(|cause| {
        Error::new(ErrorKind::Unavailable, format!("cannot listen for signals: {cause}"))
            .with_source(cause)
    })?;
    Ok(async move { _ = signal.await })
}

/// It has a thread of its own, since what holds the stop up may be a handler that blocks the app's.
fn exit_at_second_signal() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let first = {
        let _context = runtime.enter();
        next_signal()
    };
    let watch = async {
        first?.await;
        tokio::time::sleep(SAME_REQUEST).await;
        let number = next_signal()?.await;
        // Shells give a process that a signal has ended this status.
        std::process::exit(128 + number)
    };
    let thread = std::thread::Builder::new().name("postroad-signals".into());
    thread.spawn(move || -> io::Result<()> { runtime.block_on(watch) }).map(drop)
}

/// Gives the number of the next signal that asks for a stop.
#[cfg(unix)]
fn next_signal() -> io::Result<impl Future<Output = i32> + Send> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => SignalKind::terminate().as_raw_value(),
            _ = interrupt.recv() => SignalKind::interrupt().as_raw_value(),
        }
    })
}

/// Gives the number that Ctrl-C has on Unix.
#[cfg(windows)]
fn next_signal() -> io::Result<impl Future<Output = i32> + Send> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
        2
    })
}
