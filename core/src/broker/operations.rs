//! What people ask of a broker: status, watching, dead letters and removing.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{
    Inspect,
    connection::{Connection, LARGEST_READ},
    replica::Replica,
    settler::id_at,
    status, tail,
};
use crate::{
    Envelope, Error, Pattern, Result,
    cluster::{
        Address, Checkpoint, Destination, Directory, LAST_POSITION, Members, Position,
        ProgressStore, ServiceRecord, Store, Stream, Topic,
    },
    transport::{Operations, ServiceStatus, StoredDeadLetter},
};

#[async_trait]
impl Operations for Replica {
    async fn status(&self, service: Option<&str>) -> Result<Vec<ServiceStatus>> {
        status::status(self, service).await
    }

    async fn is_unknown_target(&self, service: &str) -> Result<bool> {
        if ServiceRecord::find(&*self.connection, service).await?.is_some() {
            return Ok(false);
        }
        let inbox = Stream { topic: Topic::Inbox(service.into()), shard: None };
        Ok(self.monitor.refresh().await?.contains(&inbox))
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        tail::tail(self, pattern).await
    }

    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let address = Destination::DeadLetters(service.into()).address();
        // A replay that fails again adds letters, and a listing must not chase them.
        let count = self.connection.count(&address, 0).await?;
        let state = (Arc::clone(&self.connection), address, 0);
        let pages = stream::try_unfold(state, async |(connection, address, cursor)| {
            let page = connection.read_now(&address, cursor, LARGEST_READ).await?;
            let Some(cursor) = page.last().map(|stored| stored.position) else { return Ok(None) };
            let mut letters = Vec::new();
            for stored in &page {
                let letter = stored.frame.to_dead_letter(|| id_at(&address, stored.position));
                letters.push(Ok(StoredDeadLetter::new(letter, stored.position.to_string())));
            }
            Ok::<_, Error>(Some((stream::iter(letters), (connection, address, cursor))))
        });
        Ok(pages.try_flatten().take(count as usize).boxed())
    }

    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()> {
        let address = &Destination::DeadLetters(service.into()).address();
        let positions = positions.iter().filter_map(|position| position.parse::<Position>().ok());
        let positions = Vec::from_iter(positions.filter(|&position| position <= LAST_POSITION));
        let delete = |position| self.connection.delete(address, position);
        stream::iter(positions).map(delete).buffer_unordered(64).try_collect().await
    }

    async fn remove_service(&self, service: &str, pattern: Option<&Pattern>) -> Result<()> {
        let connection = &*self.connection;
        let mut document = ServiceRecord::load(connection, service).await?;
        let before = document.value().clone();
        let directory = self.monitor.refresh().await?;
        let mut left = before.routes.clone();
        left.events.retain(|own| pattern.is_some_and(|removed| own != removed));
        let is_dropped = |topic: &Topic| {
            let was_read =
                topic.service() == Some(service) || topic.is_read_by(service, &before.routes);
            was_read && (pattern.is_none() || !topic.is_read_by(service, &left))
        };
        // The record goes last, so that a removal that fails midway can be repeated.
        for topic in directory.topics().filter(is_dropped) {
            self.drop_topic(service, &directory, &topic).await?;
        }
        let Some(pattern) = pattern else {
            stop_serving(connection, service, &before).await?;
            connection.remove(&Members::key(service)).await?;
            return connection.remove(document.key()).await;
        };
        if document.version().is_none() {
            return Ok(());
        }
        let dropped = directory.streams_where(is_dropped);
        let forget = |record: &mut ServiceRecord| {
            record.routes.events.remove(pattern);
            for stream in &dropped {
                record.skipped.remove(stream.address().as_str());
            }
            Ok(())
        };
        document.update(connection, forget).await
    }

    async fn remove_namespace(&self) -> Result<()> {
        // This replica's own tasks would take the removal for a loss, and make everything again.
        self.connection.tasks.abort();
        self.connection.delete_namespace().await
    }
}

impl Replica {
    /// Removes the service's position in `topic`, and the topic too if it is that service's alone.
    async fn drop_topic(&self, service: &str, directory: &Directory, topic: &Topic) -> Result<()> {
        let connection = &*self.connection;
        for stream in directory.streams_of(topic) {
            let address = stream.address();
            match stream.shard {
                Some(_) => connection.remove(&Checkpoint::key(service, &address)).await?,
                None => {
                    connection.delete_group(&address, &Address::word(service).to_string()).await?
                }
            }
            ProgressStore::new(&address, service).remove_up_to(connection, LAST_POSITION).await?;
            if topic.service().is_some() {
                connection.trim(&address, LAST_POSITION).await?;
            }
        }
        if topic.service().is_some() {
            let remove = |directory: &mut Directory| {
                directory.remove(topic);
                Ok(())
            };
            self.monitor.update(remove).await?;
        }
        Ok(())
    }
}

/// Makes calls to the service fail at once, and those to subjects that no other service has served.
async fn stop_serving(
    connection: &Connection,
    service: &str,
    record: &ServiceRecord,
) -> Result<()> {
    let mut others = ServiceRecord::all(connection).await?;
    others.remove(service);
    for subject in &record.routes.requests {
        let mut unserved = vec![Destination::Requests(subject.clone(), Some(service.into()))];
        if !others.values().any(|other| other.routes.requests.contains(subject)) {
            unserved.push(Destination::Requests(subject.clone(), None));
        }
        for requests in unserved {
            let address = requests.address();
            connection.remove(&requests.served_key()).await?;
            connection.delete_group(&address, Destination::RESPONDERS).await?;
            connection.trim(&address, LAST_POSITION).await?;
            let progress = ProgressStore::new(&address, Destination::RESPONDERS);
            progress.remove_up_to(connection, LAST_POSITION).await?;
        }
    }
    Ok(())
}
