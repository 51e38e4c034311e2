//! A round's commands, and sending them.

use std::ops::Range;

use postroad_core::{Error, ErrorKind, Result};
use redis::{Pipeline, Value};

use crate::{
    connection::{Fault, Purpose, SILENCE_LIMIT, parse},
    shared::Shared,
    slot::Slot,
};

/// An entry of this round.
pub(super) struct PackedEntry {
    /// The position of its stream's key in [`RoundPipeline::streams`].
    pub stream: usize,
    /// The positions of its messages in the round.
    pub writes: Vec<usize>,
    pub bytes: usize,
    /// The position of its `XADD` among the commands.
    pub command: usize,
}

#[derive(Default)]
pub(super) struct RoundPipeline {
    pub commands: Pipeline,
    pub streams: Vec<String>,
    pub entries: Vec<PackedEntry>,
    /// The commands between each `MULTI` and its `EXEC`.
    pub transactions: Vec<Range<usize>>,
}

impl RoundPipeline {
    /// Gives a reply for each command. The outer error is for entries that were written, but not
    /// to enough replicas: with any `replicas`, the last command is a `WAIT`.
    pub async fn send(
        &self,
        shared: &Shared,
        slot: Slot,
        replicas: u16,
    ) -> Result<Result<Vec<Value>, Fault>> {
        if self.entries.is_empty() {
            return Ok(Ok(Vec::new()));
        }
        let (purpose, limit) = match replicas {
            0 => (
                Purpose::for_size(self.entries.iter().map(|entry| entry.bytes).sum()),
                SILENCE_LIMIT,
            ),
            _ => (Purpose::Waiting, shared.identity.settings.publish_timeout / 2 + SILENCE_LIMIT),
        };
        let mut replies = match shared.servers.run_for(purpose, slot, &self.commands, limit).await {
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
                    return Err(if shared.servers.is_cluster() { error.confined() } else { error });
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
