//! Watching events without taking them from anyone.

use std::{collections::BTreeSet, sync::Arc};

use futures::{
    StreamExt,
    stream::{self, BoxStream, SelectAll},
};

use super::{
    Inspect,
    connection::{Connection, LARGEST_READ},
    replica::Replica,
    settler::id_at,
};
use crate::{
    Envelope, Error, Pattern, PatternSet, Result,
    cluster::{Directory, Position, Stream, Topic},
    transport::persist,
};

type Events = BoxStream<'static, Result<Envelope>>;

struct Tail {
    connection: Arc<Connection>,
    pattern: Pattern,
    streams: BTreeSet<Stream>,
    events: SelectAll<Events>,
}

/// The events that match `pattern` and are emitted after this returns.
pub(super) async fn tail(replica: &Replica, pattern: &Pattern) -> Result<Events> {
    let mut tail = Tail {
        connection: Arc::clone(&replica.connection),
        pattern: pattern.clone(),
        streams: BTreeSet::new(),
        events: SelectAll::new(),
    };
    let directories = replica.monitor.watch();
    let directory = replica.monitor.refresh().await?;
    for stream in tail.new_streams(&directory) {
        let end = tail.connection.last(&stream.address()).await?;
        tail.follow(stream, end);
    }
    let events = stream::unfold((tail, directories), async |(mut tail, mut directories)| {
        loop {
            tokio::select! {
                Some(event) = tail.events.next() => return Some((event, (tail, directories))),
                changed = directories.changed() => changed.ok()?,
            }
            let directory = Arc::clone(&directories.borrow_and_update());
            for stream in tail.new_streams(&directory) {
                tail.follow(stream, 0);
            }
        }
    });
    Ok(events.boxed())
}

impl Tail {
    fn new_streams(&self, directory: &Directory) -> Vec<Stream> {
        let is_wanted =
            |topic: &Topic| matches!(topic, Topic::Segment(name) if self.pattern.reaches(name));
        let mut streams = directory.streams_where(is_wanted);
        streams.retain(|stream| !self.streams.contains(stream));
        streams
    }

    fn follow(&mut self, stream: Stream, after: Position) {
        let (connection, address) = (Arc::clone(&self.connection), stream.address());
        let matcher = PatternSet::new([&self.pattern]);
        let state = (connection, address, matcher, after);
        let batches =
            stream::try_unfold(state, async |(connection, address, mut matcher, mut cursor)| {
                let closed = connection.tasks.closed();
                if closed.is_cancelled() {
                    return Ok(None);
                }
                let mut events = Vec::new();
                let read = || connection.read(&address, cursor, LARGEST_READ, closed);
                let read = closed.run_until_cancelled(persist("watch events", read)).await;
                for stored in read.unwrap_or_default() {
                    cursor = stored.position;
                    let event = stored.frame.to_envelope(|| id_at(&address, cursor));
                    if !matcher.matching(&event.subject).is_empty() {
                        events.push(Ok(Arc::unwrap_or_clone(event)));
                    }
                }
                Ok::<_, Error>(Some((stream::iter(events), (connection, address, matcher, cursor))))
            });
        self.events.push(futures::TryStreamExt::try_flatten(batches).boxed());
        self.streams.insert(stream);
    }
}
