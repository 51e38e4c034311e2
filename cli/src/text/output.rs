//! Standard output, written in batches and off the runtime's thread.

use std::io;

use futures::{FutureExt, Stream, StreamExt};
use tokio::io::{AsyncWriteExt, Stdout, stdout};

use crate::failure::{Failure, Outcome};

const BATCH_BYTES: usize = 64 * 1024;

pub struct Output {
    stdout: Stdout,
    unwritten: Vec<u8>,
}

impl Output {
    pub fn new() -> Self {
        Self { stdout: stdout(), unwritten: Vec::new() }
    }

    pub async fn print(bytes: &[u8]) -> Outcome {
        let mut output = Self::new();
        output.push(bytes);
        output.flush().await
    }

    /// Prints what `show` makes of each item, and gives their number.
    pub async fn print_each<T>(
        mut items: impl Stream<Item = postroad::Result<T>> + Unpin,
        mut show: impl FnMut(T) -> Vec<u8>,
    ) -> Outcome<u64> {
        let (mut output, mut count) = (Self::new(), 0);
        let ended = loop {
            match output.next_of(&mut items).await? {
                Some(Ok(item)) => output.push(&show(item)),
                Some(Err(error)) => break Err(error.into()),
                None => break Ok(count),
            }
            count += 1;
        };
        output.flush().await.and(ended)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.unwritten.extend_from_slice(bytes);
    }

    /// Gives the next item. If it has to wait for one, it first writes all that was pushed.
    pub async fn next_of<S: Stream + Unpin>(&mut self, items: &mut S) -> Outcome<Option<S::Item>> {
        if self.unwritten.len() < BATCH_BYTES
            && let Some(item) = items.next().now_or_never()
        {
            return Ok(item);
        }
        self.flush().await?;
        Ok(items.next().await)
    }

    /// Writes all that was pushed. If the write fails, those bytes are dropped.
    pub async fn flush(&mut self) -> Outcome {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let written = self.stdout.write_all(&self.unwritten).await;
        self.unwritten.clear();
        written.and(self.stdout.flush().await).map_err(|cause| match cause.kind() {
            io::ErrorKind::BrokenPipe => Failure::PipeClosed,
            _ => Failure::io("cannot write to standard output", &cause),
        })
    }
}
