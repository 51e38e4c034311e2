//! The operations for people: dead letters, watching, and removing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use foldhash::HashMap;
use futures::{
    StreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use postroad_core::{
    Envelope, Pattern, PatternSet, Result, SmolStr,
    transport::{Operations, ServiceStatus, StoredDeadLetter},
};
use rdkafka::{Message, Offset, consumer::Consumer as _};
use tokio::sync::mpsc;

use crate::{
    KafkaTransport,
    broker::{Broker, GROUPS_TIMEOUT, Listing},
    client::{Consumer, Reader, ends_reader, failed_to, partition_list},
    listener::places_of,
    names::Place,
    record::Content,
    registry::{Routes, forget_pattern, forget_position},
    scan::{LONG_FETCH_TIMEOUT, Scan},
    status,
    threads::Detached,
};

/// How many messages a stream's thread reads ahead.
const READ_AHEAD: usize = 16;
const TAIL_WAIT: Duration = Duration::from_millis(100);
const TAIL_LISTING: Duration = Duration::from_secs(1);

#[async_trait]
impl Operations for KafkaTransport {
    async fn status(&self, service: Option<&str>) -> Result<Vec<ServiceStatus>> {
        status::of_services(self.broker()?, self.format_operations()?, service).await
    }

    async fn is_unknown_target(&self, service: &str) -> Result<bool> {
        let (operations, service) = (Arc::clone(self.format_operations()?), SmolStr::new(service));
        self.broker()?.unblock(move |broker| operations.is_unknown_target(broker, &service)).await
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        let pattern = pattern.clone();
        let tail = self.broker()?.unblock(move |broker| Tail::start(broker, pattern)).await?;
        stream_from_thread(self.broker()?, move |events| tail.run(events))
    }

    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let broker = Arc::clone(self.broker()?);
        let topic = broker.format.topic(&broker.format.dead_letter_place(service));
        let service = SmolStr::new(service);
        let operations = Arc::clone(self.format_operations()?);
        let live = broker.unblock({
            let operations = Arc::clone(&operations);
            move |broker| operations.live_letters(broker, &service)
        });
        let live = live.await?;
        let Some(&last) = live.last() else { return Ok(stream::empty().boxed()) };
        stream_from_thread(self.broker()?, move |letters| {
            let mut scan = Scan::of_letters(&broker, &topic)?;
            while let Some(message) = scan.next_before(last + 1)? {
                if live.binary_search(&message.offset()).is_ok() {
                    let position = operations.letter_position(&message);
                    let letter = broker.format.read_dead_letter(&message);
                    if letters.blocking_send(Ok(StoredDeadLetter::new(letter, position))).is_err() {
                        break;
                    }
                }
            }
            Ok(())
        })
    }

    async fn replay(&self, event: &Envelope, _: &str) -> Result<bool> {
        self.format_operations()?.replay(self.broker()?, event).await
    }

    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()> {
        let (broker, operations) = (self.broker()?, self.format_operations()?);
        for positions in positions.chunks(4096) {
            let delete = |position: &String| {
                broker
                    .write(Place::DeadLetters(service.into()), operations.letter_removal(position))
            };
            try_join_all(positions.iter().map(delete)).await?;
        }
        Ok(())
    }

    async fn remove_service(&self, service: &str, pattern: Option<&Pattern>) -> Result<()> {
        let (broker, service) = (self.broker()?, SmolStr::new(service));
        let (format, names) = (&broker.format, broker.format.names());
        let topics = broker.unblock(|broker| broker.list_topics()).await?;
        if pattern.is_none() && topics.contains_key(&format.topic(&Place::Store)) {
            self.directory()?.remove(&service).await?;
        }
        let (topics, groups) = match pattern {
            Some(pattern) => {
                if topics.contains_key(&format.topic(&Place::Routes(service.clone()))) {
                    remove_from_routes(broker, &service, pattern, &topics).await?;
                }
                (vec![format.topic(&Place::HandOver(service, pattern.clone()))], Vec::new())
            }
            None => (
                topics.into_keys().filter(|topic| names.is_only_for(&service, topic)).collect(),
                vec![
                    format.service_group(&service),
                    names.hand_over_group(&service),
                    names.request_group(&service),
                ],
            ),
        };
        broker.unblock(move |broker| broker.delete(&as_strs(&topics), &as_strs(&groups))).await
    }

    async fn remove_namespace(&self) -> Result<()> {
        let remove = |broker: &Arc<Broker>| {
            let names = broker.format.names();
            let topics: Vec<_> =
                broker.list_topics()?.into_keys().filter(|t| names.owns(t)).collect();
            let groups = broker.list_groups(None, GROUPS_TIMEOUT)?;
            let groups = groups.groups().iter().map(|group| group.name());
            broker.delete(&as_strs(&topics), &groups.filter(|g| names.owns(g)).collect::<Vec<_>>())
        };
        self.broker()?.unblock(remove).await
    }
}

/// Forgets a pattern, and the service's positions in the topics that it read for that pattern alone.
async fn remove_from_routes(
    broker: &Arc<Broker>,
    service: &SmolStr,
    pattern: &Pattern,
    topics: &Listing,
) -> Result<()> {
    let (place, format) = (Place::Routes(service.clone()), &broker.format);
    let topic = format.topic(&place);
    let routes = broker.unblock(move |broker| Routes::read(broker, &topic)).await?;
    let topics_of = |pattern: &Pattern| -> Vec<SmolStr> {
        let places =
            places_of(&*broker.format, pattern, topics).into_iter().map(|(place, _)| place);
        let hand_over = Place::HandOver(service.clone(), pattern.clone());
        places.chain([hand_over]).map(|place| format.topic(&place)).collect()
    };
    let others = routes.patterns.keys().filter(|other| *other != pattern);
    let (still_read, read): (Vec<_>, _) =
        (others.flat_map(topics_of).collect(), topics_of(pattern));
    let unused = routes
        .positions
        .keys()
        .filter(|(topic, _)| read.contains(topic) && !still_read.contains(topic));
    let records: Vec<_> = unused.map(forget_position).chain([forget_pattern(pattern)]).collect();
    try_join_all(records.into_iter().map(|record| broker.write(place.clone(), record)))
        .await
        .map(drop)
}

fn as_strs(names: &[impl AsRef<str>]) -> Vec<&str> {
    names.iter().map(AsRef::as_ref).collect()
}

/// Runs `produce` on a thread. The stream gives what it sends, and then its error if it fails.
fn stream_from_thread<T: Send + 'static>(
    broker: &Broker,
    produce: impl FnOnce(&mpsc::Sender<Result<T>>) -> Result<()> + Send + 'static,
) -> Result<BoxStream<'static, Result<T>>> {
    let (sender, mut receiver) = mpsc::channel(READ_AHEAD);
    broker.spawn_thread("kafka-stream", move || {
        if let Err(error) = produce(&sender) {
            let _ = sender.blocking_send(Err(error));
        }
    })?;
    Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed())
}

/// Reads the topics of a pattern by assignment, those that appear later too.
struct Tail {
    broker: Arc<Broker>,
    pattern: Pattern,
    reader: Detached<Consumer>,
    /// What each topic holds, and how many of its partitions are read.
    topics: HashMap<SmolStr, (Content, i32)>,
}

impl Tail {
    fn start(broker: &Arc<Broker>, pattern: Pattern) -> Result<Self> {
        let settings = broker.reader_settings("tail", TAIL_WAIT);
        let reader = broker.reader(Reader { timeout: LONG_FETCH_TIMEOUT, ..settings })?;
        let mut tail =
            Self { broker: Arc::clone(broker), pattern, reader, topics: HashMap::default() };
        tail.add_new_partitions(true)?;
        Ok(tail)
    }

    fn add_new_partitions(&mut self, from_end: bool) -> Result<()> {
        let (listing, format) = (self.broker.list_topics()?, &*self.broker.format);
        for (place, content) in places_of(format, &self.pattern, &listing) {
            let topic = format.topic(&place);
            let Some(&count) = listing.get(&topic) else { continue };
            let (_, known) = self.topics.entry(topic.clone()).or_insert((content, 0));
            let ids: Vec<_> = (*known..count).map(|partition| (topic.clone(), partition)).collect();
            let logs = self.broker.bounds(&ids)?;
            let starts =
                logs.iter().map(|log| Offset::Offset(if from_end { log.end } else { log.start }));
            let assigned = self.reader.incremental_assign(&partition_list(ids.iter().zip(starts)));
            assigned.map_err(|why| failed_to(format_args!("read {topic}"), why))?;
            *known = count.max(*known);
        }
        Ok(())
    }

    fn run(mut self, events: &mpsc::Sender<Result<Envelope>>) -> Result<()> {
        let mut patterns = PatternSet::new([&self.pattern]);
        let mut listed_at = Instant::now();
        while !events.is_closed() && !self.broker.closed.is_cancelled() {
            if listed_at.elapsed() > TAIL_LISTING {
                // A failure passes with the outage, and the next listing makes up for it.
                let _ = self.add_new_partitions(false);
                listed_at = Instant::now();
            }
            let message = match self.reader.poll(TAIL_WAIT) {
                Some(Ok(message)) => message,
                Some(Err(error)) if ends_reader(&error) => {
                    return Err(failed_to("read on", error));
                }
                _ => continue,
            };
            let Some((content, _)) = self.topics.get(message.topic()) else { continue };
            let read = self.broker.format.read(content, &message);
            if read.defect.is_none() && !patterns.matching(&read.envelope.subject).is_empty() {
                let _ = events.blocking_send(Ok(read.envelope));
            }
        }
        Ok(())
    }
}
