//! The table of calls that wait for a reply.

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Reply;
use crate::{Error, ErrorKind, MessageId};

/// Calls that wait for a reply, by request id.
#[derive(Debug, Default)]
pub struct PendingCalls(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    waiting: HashMap<MessageId, oneshot::Sender<Reply>>,
    closed: bool,
}

impl PendingCalls {
    /// Enters a call. Do this before the request is written.
    pub fn register(&self, id: MessageId) -> PendingCall<'_> {
        let (sender, reply) = oneshot::channel();
        let mut table = self.0.lock();
        if !table.closed {
            table.waiting.insert(id.clone(), sender);
        }
        PendingCall { calls: self, id: Some(id), reply }
    }

    /// Answers a call. A reply that nobody waits for is dropped.
    pub fn complete(&self, id: &MessageId, reply: Reply) {
        let waiting = self.0.lock().waiting.remove(id);
        if let Some(caller) = waiting {
            let _ = caller.send(reply);
        }
    }

    /// Whether the call has had no answer and its caller still waits.
    pub fn is_waiting(&self, id: &MessageId) -> bool {
        self.0.lock().waiting.contains_key(id)
    }

    /// Fails every waiting and later call with `SHUTDOWN`.
    pub fn close(&self) {
        *self.0.lock() = Table { closed: true, ..Table::default() };
    }
}

/// One waiting call. It leaves the table when dropped.
#[derive(Debug)]
pub struct PendingCall<'a> {
    calls: &'a PendingCalls,
    /// `None` once the call has left the table.
    id: Option<MessageId>,
    reply: oneshot::Receiver<Reply>,
}

impl PendingCall<'_> {
    /// Waits for the reply.
    pub async fn reply(mut self) -> Reply {
        let reply = (&mut self.reply).await;
        self.id = None;
        reply.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Shutdown, "the app stopped before the reply came"))
        })
    }
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            self.calls.0.lock().waiting.remove(id);
        }
    }
}
