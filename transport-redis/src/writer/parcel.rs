//! A round's commands, and sending them.

use std::ops::Range;

use postroad_core::{Error, ErrorKind, Result};
use redis::{Pipeline, Value};

use crate::{
    connection::{Fault, PATIENCE, Purpose, Slot, parse},
    hub::Hub,
};

/// An entry of this round.
pub(super) struct Packed {
    /// The position of its stream's key in the parcel.
    pub stream: usize,
    /// Positions in the round.
    pub writes: Vec<usize>,
    pub bytes: usize,
    /// The position of its `XADD` in the pipeline.
    pub command: usize,
}

#[derive(Default)]
pub(super) struct Parcel {
    pub pipeline: Pipeline,
    pub streams: Vec<String>,
    pub entries: Vec<Packed>,
    /// The commands between each `MULTI` and its `EXEC`.
    pub transactions: Vec<Range<usize>>,
}

impl Parcel {
    /// Gives a reply for each command. The outer error is for entries that were written, but not
    /// to enough replicas: with any `replicas`, the last command is a `WAIT`.
    pub async fn send(
        &self,
        hub: &Hub,
        slot: Slot,
        replicas: u16,
    ) -> Result<Result<Vec<Value>, Fault>> {
        if self.entries.is_empty() {
            return Ok(Ok(Vec::new()));
        }
        let (purpose, limit) = match replicas {
            0 => (Purpose::for_size(self.entries.iter().map(|entry| entry.bytes).sum()), PATIENCE),
            _ => (Purpose::Waiting, hub.identity.settings.publish_timeout / 2 + PATIENCE),
        };
        let mut replies = match hub.servers.run_for(purpose, slot, &self.pipeline, limit).await {
            Ok(replies) => replies,
            Err(fault) => return Ok(Err(fault)),
        };
        if replicas > 0 {
            match parse::<u16>(replies.last().cloned().unwrap_or_default()) {
                Ok(reached) if reached >= replicas => {}
                Ok(reached) => {
                    let why =
                        format!("only {reached} of {replicas} Redis replicas confirmed the write");
                    let error = Error::new(ErrorKind::PublishFailed, why);
                    return Err(if hub.servers.is_cluster() { error.confined() } else { error });
                }
                Err(fault) => return Ok(Err(fault)),
            }
        }
        for commands in &self.transactions {
            if let Some([multi, queued @ .., exec]) =
                replies.get_mut(commands.start - 1..=commands.end)
            {
                unwrap_transaction(multi, queued, std::mem::take(exec));
            }
        }
        Ok(Ok(replies))
    }
}

/// Puts each command's outcome in place of its `QUEUED`.
fn unwrap_transaction(multi: &Value, queued: &mut [Value], exec: Value) {
    // For a user that may not run MULTI, the commands have run one by one and have their replies.
    if matches!(multi, Value::ServerError(_)) {
        return;
    }
    if let Value::Array(outcomes) = exec {
        queued.iter_mut().zip(outcomes).for_each(|(reply, outcome)| *reply = outcome);
    } else {
        // None has run, and the first refusal says why.
        let refusal = queued.iter().find(|reply| matches!(reply, Value::ServerError(_)));
        let refusal = refusal.cloned().unwrap_or(exec);
        queued.fill(refusal);
    }
}
