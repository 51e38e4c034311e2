//! What a test's apps have logged. It needs a one-thread runtime, so that they log on the test's thread.

use std::{cell::RefCell, io};

thread_local!(static LOG: RefCell<Vec<u8>> = RefCell::default());

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Log;

impl Log {
    pub fn capture() -> Self {
        // Another test may have installed it.
        let _ = tracing_subscriber::fmt().with_writer(|| ThreadLog).try_init();
        LOG.take();
        Self
    }

    /// The lines that contain `text`.
    pub fn lines(&self, text: &str) -> Vec<String> {
        let log = LOG.with_borrow(|log| String::from_utf8_lossy(log).into_owned());
        log.lines().filter(|line| line.contains(text)).map(String::from).collect()
    }
}
