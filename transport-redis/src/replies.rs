//! Reading this process's reply stream.

use std::{sync::Arc, time::Duration};

use postroad_core::Result;

use crate::{
    connection::{Connection, SILENCE_LIMIT, command, parse, pipeline},
    upkeep::{Upkeep, expiry},
    wire::{self, Entry, EntryId},
};

const BLOCK: Duration = Duration::from_millis(500);
/// How many bytes of replies are read before they are trimmed.
const TRIM_AFTER: usize = 256 * 1024;

pub(crate) struct ReplyReader<F> {
    pub upkeep: Arc<Upkeep>,
    pub stream: String,
    pub entries_per_read: usize,
    /// Completes the calls that an entry answers.
    pub complete_calls: F,
}

/// How far the stream has been read on one connection.
#[derive(Default)]
struct Cursor {
    last_read: EntryId,
    untrimmed_bytes: usize,
    is_idle: bool,
}

impl<F: Fn(&Entry) + Send + Sync + 'static> ReplyReader<F> {
    pub fn start(self) {
        let shared = Arc::clone(&self.upkeep.shared);
        shared.spawn("the Redis reply reader", self.keep_reading());
    }

    async fn keep_reading(self) {
        let shared = &self.upkeep.shared;
        let mut vital = shared.vitals.register("the Redis reply reader");
        loop {
            // A server that takes the connection may still refuse the read, so only a read shows health.
            let mut connection = match shared.servers.dial(shared.servers.slot(&self.stream)).await
            {
                Ok(connection) => connection,
                Err(fault) => {
                    tokio::time::sleep(vital.down(fault)).await;
                    continue;
                }
            };
            // Each connection reads from the start, since a new primary's ids may be lower.
            // A reply that is read twice is ignored.
            let mut cursor = Cursor::default();
            // The first read does not block, so that health is known at once.
            let mut block = None;
            while vital.report(self.read(&mut connection, &mut cursor, block).await).await.is_some()
            {
                block = Some(BLOCK);
            }
        }
    }

    async fn read(
        &self,
        connection: &mut Connection,
        cursor: &mut Cursor,
        block: Option<Duration>,
    ) -> Result<()> {
        let Self { upkeep, stream, entries_per_read, complete_calls } = self;
        let mut commands = pipeline([]);
        if cursor.untrimmed_bytes > TRIM_AFTER || cursor.is_idle && cursor.untrimmed_bytes > 0 {
            cursor.untrimmed_bytes = 0;
            // A responder that is another program sets no expiry.
            upkeep.expiries.extend(stream, expiry::REPLIES);
            commands.add_command(command!("XTRIM", stream, "MINID", cursor.last_read.next()));
        }
        let block = block.map(|block| ("BLOCK", block.as_millis() as u64));
        let from = cursor.last_read;
        commands.add_command(command!(
            "XREAD",
            "COUNT",
            entries_per_read,
            block,
            "STREAMS",
            stream,
            from
        ));
        let servers = &upkeep.shared.servers;
        let mut replies = servers.run_on(connection, &commands, BLOCK + SILENCE_LIMIT).await?;
        let streams = wire::streams(parse(replies.pop().unwrap_or_default())?);
        cursor.is_idle = true;
        for entry in streams.flat_map(|(_, entries)| entries) {
            cursor.is_idle = false;
            cursor.last_read = entry.id;
            cursor.untrimmed_bytes += entry.size();
            complete_calls(&entry);
        }
        Ok(())
    }
}
