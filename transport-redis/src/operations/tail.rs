//! Watching events with plain reads, which need no group and so leave nothing behind.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{
    StreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use postroad_core::{Envelope, Pattern, PatternSet, Result, transport::persist};
use tokio::time::Instant;

use super::{PAGE, last_id, peers};
use crate::{
    connection::{Purpose, command},
    dialect::{Message, System},
    hub::Hub,
    names::Family,
    registry::Records,
    wire::{self, Entry, EntryId},
};

const IDLE_PAUSE: Duration = Duration::from_millis(50);
/// How often the keys are searched for new BunSane apps.
const SEARCH_PAUSE: Duration = Duration::from_secs(2);

struct Tail {
    hub: Arc<Hub>,
    pattern: Pattern,
    /// The last entry seen. A stream that is not here is newer than the tail, and read from its start.
    cursors: HashMap<String, EntryId>,
    /// The peers' streams, which the registry may not know.
    foreign: BTreeSet<Family>,
    searched_at: Instant,
}

pub(super) async fn follow(
    hub: Arc<Hub>,
    pattern: Pattern,
) -> Result<BoxStream<'static, Result<Envelope>>> {
    let mut matcher = PatternSet::new([&pattern]);
    let mut tail = Tail {
        hub,
        pattern,
        cursors: HashMap::new(),
        foreign: BTreeSet::new(),
        searched_at: Instant::now(),
    };
    tail.search().await?;
    let streams = tail.families(&Records::read(&tail.hub).await?).concat();
    let ends = try_join_all(streams.iter().map(|key| last_id(&tail.hub, key))).await?;
    tail.cursors = streams.into_iter().zip(ends).collect();
    let rounds = stream::unfold(tail, |mut tail| async {
        Some((stream::iter(tail.next_events().await), tail))
    });
    let events = rounds.flatten();
    Ok(events
        .filter(move |event| std::future::ready(!matcher.matching(&event.subject).is_empty()))
        .map(Ok)
        .boxed())
}

impl Tail {
    async fn search(&mut self) -> Result<()> {
        self.searched_at = Instant::now();
        self.foreign.extend((self.hub.system() == Some(System::Asena)).then_some(Family::Fleet));
        self.foreign
            .extend(peers::services(&self.hub).await?.into_iter().map(|(_, family)| family));
        Ok(())
    }

    /// The streams of each family that may hold a matching event.
    fn families(&self, records: &Records) -> Vec<Vec<String>> {
        if self.hub.peer().is_some() {
            let streams = |family| self.hub.names.family(family).all_streams(0);
            return self.foreign.iter().map(streams).collect();
        }
        let watched = records.families.iter().filter(|(family, _)| match family {
            Family::Segment(segment) => self.pattern.reaches(segment),
            Family::Inbox(_) => true,
            Family::HandOver(..) | Family::Fleet => false,
        });
        watched.map(|(family, &shards)| self.hub.names.family(family).all_streams(shards)).collect()
    }

    fn decode(&self, entry: &Entry, stream: &str) -> Vec<Envelope> {
        match self.hub.peer().map(|peer| peer.read(entry, false)) {
            None => wire::decode_events(entry, stream).unwrap_or_default(),
            Some(Ok(Message::Event(event))) => vec![event],
            Some(_) => Vec::new(),
        }
    }

    async fn next_events(&mut self) -> Vec<Envelope> {
        if self.searched_at.elapsed() > SEARCH_PAUSE {
            // The next search makes up for one that fails.
            let _ = self.search().await;
        }
        let mut events = Vec::new();
        let mut is_idle = true;
        for streams in self.families(&self.hub.registry.current()) {
            let cursors: Vec<_> = streams
                .iter()
                .map(|key| self.cursors.get(key).copied().unwrap_or_default())
                .collect();
            let read = command!("XREAD", "COUNT", PAGE, "STREAMS", &streams, cursors);
            let servers = &self.hub.servers;
            let reply = persist("read from Redis", || async {
                Ok(servers.query_for(Purpose::Transfers, &streams[0], read.clone()).await?)
            })
            .await;
            for (key, entries) in wire::streams(reply) {
                let key = String::from_utf8_lossy(&key).into_owned();
                for entry in &entries {
                    events.extend(self.decode(entry, &key));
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
