//! Prints the lines of many handlers in one write, and tells each when its own is out.

use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

use crate::{failure::Outcome, text::Output};

const BATCH_LINES: usize = 1024;

/// Each running handler has at most one line here, which bounds the queue.
pub struct Printer(mpsc::UnboundedSender<(Vec<u8>, oneshot::Sender<()>)>);

impl Printer {
    /// The task ends after `limit` lines, or when standard output fails.
    pub fn start(limit: Option<usize>) -> (Self, JoinHandle<Outcome>) {
        let (lines, mut queue) = mpsc::unbounded_channel();
        let printer = Self(lines);
        let task = tokio::spawn(async move {
            let (mut output, mut batch, mut printed) = (Output::new(), Vec::new(), 0);
            while Some(printed) != limit && queue.recv_many(&mut batch, BATCH_LINES).await > 0 {
                batch.iter().for_each(|(line, _)| output.push(line));
                output.flush().await?;
                printed += batch.len();
                for (_, is_out) in batch.drain(..) {
                    let _ = is_out.send(());
                }
            }
            Ok(())
        });
        (printer, task)
    }

    /// Returns whether the line was written.
    pub async fn print(&self, line: Vec<u8>) -> bool {
        let (is_out, written) = oneshot::channel();
        self.0.send((line, is_out)).is_ok() && written.await.is_ok()
    }
}
