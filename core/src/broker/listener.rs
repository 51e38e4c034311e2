//! Listening: recording what the service wants, and keeping a reader on each address that it needs.

use std::{collections::BTreeSet, sync::Arc};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use smol_str::SmolStr;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Capacity, Inspect, group_reader::GroupReader, membership::Membership, replica::Replica,
    shard_reader::ShardReader,
};
use crate::{
    Result, StartFrom,
    cluster::{Destination, Directory, Document, Routes, ServiceRecord, Stream, Topic},
    transport::{Deliveries, Feed, Subscriptions, persist},
};

/// How many addresses are set up at once.
const AT_ONCE: usize = 16;

/// Returns once all that is sent from now on will be delivered.
pub(super) async fn listen(replica: &Replica, wanted: Subscriptions) -> Result<Deliveries> {
    let (feed, deliveries) = Deliveries::channel(&wanted);
    if wanted.is_empty() {
        return Ok(deliveries);
    }
    let (replica, routes) = (replica.clone(), Routes::from(wanted));
    let start_from = replica.identity().settings.start_from;
    let mut listener = Listener::start(&replica, &feed, &routes, start_from).await?;
    replica.connection.tasks.clone().spawn_finishing("the listener", async move {
        while listener.run().await == Ended::DataLost {
            let mut vital = replica.connection.vitals.register("listening after a loss of data");
            listener = loop {
                if feed.is_stopped() {
                    return;
                }
                let started = Listener::start(&replica, &feed, &routes, StartFrom::Beginning).await;
                if let Some(listener) = vital.report(started).await {
                    break listener;
                }
            };
        }
    });
    Ok(deliveries)
}

#[derive(PartialEq, Eq)]
enum Ended {
    Stopped,
    DataLost,
}

/// A replica's readers, for as long as the broker keeps its data.
struct Listener {
    replica: Replica,
    feed: Feed,
    routes: Routes,
    epoch: SmolStr,
    record: ServiceRecord,
    membership: Arc<Membership>,
    streams: BTreeSet<Stream>,
    readers: TaskTracker,
    /// Makes the readers finish what they hold, and read no more.
    stop: CancellationToken,
    /// Drops the readers, and so cancels their work.
    abort: CancellationToken,
}

impl Listener {
    async fn start(
        replica: &Replica,
        feed: &Feed,
        routes: &Routes,
        start_from: StartFrom,
    ) -> Result<Self> {
        let directory = register_streams(replica, routes).await?;
        let mut listener = Self {
            replica: replica.clone(),
            feed: feed.clone(),
            routes: routes.clone(),
            epoch: directory.epoch.clone(),
            record: record_routes(replica, routes, &directory, start_from).await?,
            membership: Arc::new(Membership::join(&replica.connection, routes.clone()).await?),
            streams: BTreeSet::new(),
            readers: TaskTracker::new(),
            stop: CancellationToken::new(),
            abort: CancellationToken::new(),
        };
        let mut groups = listener.take_on(&directory);
        groups.extend(listener.serve_requests().await?);
        let joins = Vec::from_iter(groups.iter().map(GroupReader::join));
        stream::iter(joins).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        listener.spawn_all(groups);
        Ok(listener)
    }

    async fn run(mut self) -> Ended {
        let (monitor, epoch) = (Arc::clone(&self.replica.monitor), self.epoch.clone());
        let (membership, stop) = (Arc::clone(&self.membership), self.stop.clone());
        tokio::select! {
            biased;
            () = monitor.data_lost(&epoch) => return Ended::DataLost,
            () = self.follow_directory() => {}
            () = membership.run(&stop) => {}
        }
        // A stop gives up on this in the end, and the lease then has to run out.
        persist("leave the service", || membership.leave()).await;
        Ended::Stopped
    }

    /// Reads each new stream that the routes want. Returns once the app stops and all readers have ended.
    async fn follow_directory(&mut self) {
        let mut directories = self.replica.monitor.watch();
        loop {
            let directory = Arc::clone(&directories.borrow_and_update());
            let groups = self.take_on(&directory);
            self.spawn_all(groups);
            tokio::select! {
                _ = directories.changed() => {}
                () = self.feed.stopped() => break,
                () = self.replica.crashed.cancelled() => break,
            }
        }
        self.stop.cancel();
        self.readers.close();
        self.readers.wait().await;
    }

    /// Starts a reader for each new shard, and gives the readers of the other new streams.
    fn take_on(&mut self, directory: &Directory) -> Vec<GroupReader> {
        let service = &self.replica.identity().service;
        let mut groups = Vec::new();
        for stream in directory.streams_where(|topic| topic.is_read_by(service, &self.routes)) {
            if !self.streams.insert(stream.clone()) {
                continue;
            }
            let start = self.record.start_of(&stream);
            if stream.shard.is_some() {
                let reader =
                    ShardReader::new(&self.replica, &self.feed, &self.membership, stream, start);
                self.spawn(reader.run(self.stop.clone()));
            } else {
                groups.push(self.group_reader(Destination::Events(stream), start));
            }
        }
        groups
    }

    /// Lets callers know that the subjects are served, and gives their readers.
    async fn serve_requests(&self) -> Result<Vec<GroupReader>> {
        let (connection, service) = (&*self.replica.connection, &self.replica.identity().service);
        let mut sources = Vec::new();
        for subject in &self.routes.requests {
            sources.push(Destination::Requests(subject.clone(), None));
            sources.push(Destination::Requests(subject.clone(), Some(service.clone())));
        }
        let keys = Vec::from_iter(sources.iter().map(Destination::served_key));
        let mark = |key| async move {
            Document::<()>::load(connection, key).await?.update(connection, |()| Ok(())).await
        };
        stream::iter(keys).map(mark).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        Ok(sources.into_iter().map(|source| self.group_reader(source, 0)).collect())
    }

    fn group_reader(&self, source: Destination, after: u64) -> GroupReader {
        let longest_lease = self.membership.roster().borrow().longest_lease();
        let lease = longest_lease.max(self.replica.identity().settings.lease);
        GroupReader::new(&self.replica, &self.feed, source, after, lease)
    }

    fn spawn_all(&self, groups: Vec<GroupReader>) {
        for group in groups {
            self.spawn(group.run(self.stop.clone()));
        }
    }

    fn spawn(&self, reader: impl Future<Output = ()> + Send + 'static) {
        let reader =
            self.readers.track_future(self.abort.clone().run_until_cancelled_owned(reader));
        self.replica.connection.tasks.spawn("a reader", reader.map(drop));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.abort.cancel();
    }
}

/// Lists the inbox and the first segments that the routes name, so that they are read from the start.
async fn register_streams(replica: &Replica, routes: &Routes) -> Result<Arc<Directory>> {
    let segments = routes.events.iter().filter_map(|pattern| pattern.first_segment());
    let mut topics = BTreeSet::from_iter(segments.map(|segment| Topic::Segment(segment.into())));
    topics.insert(Topic::Inbox(replica.identity().service.clone()));
    let add = |directory: &mut Directory| {
        topics
            .iter()
            .try_for_each(|topic| directory.add(&Stream { topic: topic.clone(), shard: None }))
    };
    replica.monitor.update(add).await
}

/// Adds the routes to the service's record, and settles where it begins in first segments that are new to it.
async fn record_routes(
    replica: &Replica,
    routes: &Routes,
    directory: &Directory,
    start_from: StartFrom,
) -> Result<ServiceRecord> {
    let (connection, service) = (&*replica.connection, &replica.identity().service);
    let is_new = |topic: &Topic, record: &ServiceRecord| {
        topic.service().is_none()
            && topic.is_read_by(service, routes)
            && !topic.is_read_by(service, &record.routes)
    };
    let mut document = ServiceRecord::load(connection, service).await?;
    let new_topics = Vec::from_iter(directory.topics().filter(|it| is_new(it, document.value())));
    let mut ends = Vec::new();
    for topic in new_topics {
        if start_from == StartFrom::Now {
            for stream in directory.streams_of(&topic) {
                ends.push((connection.last(&stream.address()).await?, stream));
            }
        } else if directory.is_trimmed(&topic) {
            warn_of_short_history(replica, directory, &topic).await?;
        }
    }
    let record = |record: &mut ServiceRecord| {
        // Of replicas that start together, the one that records the pattern decides for all.
        for (end, stream) in &ends {
            if is_new(&stream.topic, record) {
                record.skipped.insert(stream.address().as_str().into(), *end);
            }
        }
        record.routes.extend(routes);
        Ok(())
    };
    document.update(connection, record).await?;
    Ok(document.into_value())
}

async fn warn_of_short_history(
    replica: &Replica,
    directory: &Directory,
    topic: &Topic,
) -> Result<()> {
    let connection = &replica.connection;
    let mut oldest = u64::MAX;
    for stream in directory.streams_of(topic) {
        let first =
            connection.read_now(&stream.address(), 0, Capacity { messages: 1, bytes: 1 }).await?;
        oldest = first.iter().map(|event| event.stored_at).fold(oldest, u64::min);
    }
    connection.read_clock().await?;
    let reach =
        std::time::Duration::from_millis(connection.clock.earliest().saturating_sub(oldest));
    let (service, segment) = (&connection.identity.service, topic.label());
    tracing::warn!(
        "{service} gets only the last {reach:?} of {segment}.*: older events were trimmed"
    );
    Ok(())
}
