//! Reading this process's reply stream.

use std::{sync::Arc, time::Duration};

use postroad_core::{Bytes, Result};

use crate::{
    connection::{Connection, PATIENCE, command, parse, pipeline},
    expiry,
    hub::Hub,
    wire::{self, EntryId},
};

const BLOCK: Duration = Duration::from_millis(500);
/// How many bytes of replies are read before they are trimmed.
const TRIM_AFTER: usize = 256 * 1024;

pub(crate) async fn read(hub: Arc<Hub>) {
    let mut vital = hub.vitals.register("the Redis reply reader");
    let stream = hub.reply_address.clone();
    loop {
        // A server that takes the connection may still refuse the read, so only that shows health.
        let connection = match hub.servers.dial(hub.servers.slot(&stream)).await {
            Ok(connection) => connection,
            Err(fault) => {
                tokio::time::sleep(vital.down(fault)).await;
                continue;
            }
        };
        // From the start each time: a new primary's ids may be lower, and old replies are ignored.
        let mut reader =
            Reader { connection, cursor: EntryId::default(), untrimmed: 0, is_idle: false };
        // The first read does not block, so that health is prompt.
        let mut block = None;
        while vital.report(reader.read(&hub, &stream, block).await).await.is_some() {
            block = Some(BLOCK);
        }
    }
}

struct Reader {
    connection: Connection,
    cursor: EntryId,
    untrimmed: usize,
    is_idle: bool,
}

impl Reader {
    async fn read(&mut self, hub: &Hub, stream: &str, block: Option<Duration>) -> Result<()> {
        let is_trim_due = self.untrimmed > if self.is_idle { 0 } else { TRIM_AFTER };
        let trim = is_trim_due.then(|| {
            self.untrimmed = 0;
            // A BunSane responder sets no expiry.
            hub.expiries.extend(stream, expiry::REPLIES);
            command!("XTRIM", stream, "MINID", self.cursor.next())
        });
        let block = block.map(|block| ("BLOCK", block.as_millis() as u64));
        let count = if hub.peer().is_some() { 256 } else { 32 };
        let read = command!("XREAD", "COUNT", count, block, "STREAMS", stream, self.cursor);
        let commands = pipeline(trim.into_iter().chain([read]));
        let mut replies =
            hub.servers.run_on(&mut self.connection, &commands, BLOCK + PATIENCE).await?;
        self.is_idle = true;
        for entry in wire::streams(parse(replies.pop().unwrap_or_default())?)
            .flat_map(|(_, entries)| entries)
        {
            (self.cursor, self.is_idle) = (entry.id, false);
            self.untrimmed += entry.size();
            if hub.peer().is_some() {
                hub.complete_call(entry.field("data").unwrap_or(&Bytes::new()));
                continue;
            }
            match entry
                .field(wire::BATCH)
                .ok_or("it has no postroad field")
                .and_then(wire::decode_replies)
            {
                Ok(replies) => {
                    replies.into_iter().for_each(|(id, reply)| hub.calls.complete(&id, reply))
                }
                Err(flaw) => tracing::warn!("reply entry {} does not decode: {flaw}", entry.id),
            }
        }
        Ok(())
    }
}
