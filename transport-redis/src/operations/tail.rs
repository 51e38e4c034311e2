//! Watching events with plain reads, which need no group and so leave nothing behind.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{
    StreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use postroad_core::{Envelope, Pattern, PatternSet, Result, transport::persist};

use super::reads::{PAGE, last_id};
use crate::{
    connection::{Purpose, command},
    shared::Shared,
    wire::{self, Entry, EntryId},
};

const IDLE_PAUSE: Duration = Duration::from_millis(50);

/// Where a format keeps the events that a tail watches.
#[async_trait]
pub(crate) trait Watched: Send + Sync + 'static {
    /// The streams that may hold a matching event by now. Those in one list share a slot.
    async fn streams(&mut self) -> Vec<Vec<String>>;

    fn decode(&self, entry: &Entry, stream: &str) -> Vec<Envelope>;
}

struct Tail<W> {
    shared: Arc<Shared>,
    watched: W,
    /// The last entry seen. A stream that is not here is newer than the tail, and read from its start.
    cursors: HashMap<String, EntryId>,
}

/// Follows the events that match `pattern`. What the `existing` streams hold now is skipped.
pub(crate) async fn follow(
    shared: &Arc<Shared>,
    pattern: &Pattern,
    existing: Vec<String>,
    watched: impl Watched,
) -> Result<BoxStream<'static, Result<Envelope>>> {
    let ends = try_join_all(existing.iter().map(|key| last_id(&shared.servers, key))).await?;
    let cursors = existing.into_iter().zip(ends).collect();
    let tail = Tail { shared: Arc::clone(shared), watched, cursors };
    let rounds = stream::unfold(tail, |mut tail| async {
        Some((stream::iter(tail.next_events().await), tail))
    });
    let mut matcher = PatternSet::new([pattern]);
    Ok(rounds
        .flatten()
        .filter(move |event| std::future::ready(!matcher.matching(&event.subject).is_empty()))
        .map(Ok)
        .boxed())
}

impl<W: Watched> Tail<W> {
    async fn next_events(&mut self) -> Vec<Envelope> {
        let mut events = Vec::new();
        let mut is_idle = true;
        for streams in self.watched.streams().await {
            let cursors: Vec<_> = streams
                .iter()
                .map(|key| self.cursors.get(key).copied().unwrap_or_default())
                .collect();
            let read = command!("XREAD", "COUNT", PAGE, "STREAMS", &streams, cursors);
            let servers = &self.shared.servers;
            let reply = persist("read from Redis", || async {
                Ok(servers.query_for(Purpose::Transfers, &streams[0], read.clone()).await?)
            })
            .await;
            for (key, entries) in wire::streams(reply) {
                let key = String::from_utf8_lossy(&key).into_owned();
                for entry in &entries {
                    events.extend(self.watched.decode(entry, &key));
                }
                self.cursors.extend(entries.last().map(|last| (key, last.id)));
                is_idle = false;
            }
        }
        if is_idle {
            tokio::time::sleep(IDLE_PAUSE).await;
        }
        events
    }
}
