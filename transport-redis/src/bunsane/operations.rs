//! The operations for people, in a BunSane fleet.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use postroad_core::{
    Envelope, Pattern, Result, SmolStr, check_name,
    transport::{Operations, ServiceStatus, StoredDeadLetter},
};
use tokio::time::Instant;

use super::codec::{Codec, LETTERS};
use crate::{
    dialect::Dialect,
    endpoint::Endpoint,
    fleet::{ClaimIdle, Members, entries::Message, group_names},
    names::Topic,
    operations::{
        dead_letters, remove, scan,
        tail::{self, Watched},
    },
    shared::Shared,
    wire::Entry,
};

/// How often a tail searches the keys for new apps.
const SEARCH_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct BunSaneOperations {
    endpoint: Arc<Endpoint>,
    codec: Arc<Codec>,
    prefix: String,
    members: Members,
}

impl BunSaneOperations {
    pub fn new(endpoint: Arc<Endpoint>, codec: Arc<Codec>, dialect: &Dialect) -> Self {
        let members = Members::new(Arc::clone(&endpoint), ClaimIdle(dialect.claim_idle));
        Self { endpoint, codec, prefix: dialect.prefix.clone(), members }
    }
}

#[async_trait]
impl Operations for BunSaneOperations {
    async fn status(&self, only: Option<&str>) -> Result<Vec<ServiceStatus>> {
        let apps = find_apps(&self.endpoint.connected()?.shared, &self.prefix).await?;
        self.members.status(only, apps).await
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        let shared = &self.endpoint.connected()?.shared;
        let mut watched = WatchedInboxes {
            shared: Arc::clone(shared),
            codec: Arc::clone(&self.codec),
            prefix: self.prefix.clone(),
            inboxes: BTreeSet::new(),
            searched_at: Instant::now(),
        };
        watched.search().await?;
        tail::follow(shared, pattern, watched.inboxes.iter().cloned().collect(), watched).await
    }

    async fn dead_letters(
        &self,
        app: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let codec = Arc::clone(&self.codec);
        let message = move |entry: &Entry| codec.read(entry).ok()?.into_envelope();
        let decode = move |letter: &Entry| Some(LETTERS.read(letter, &message));
        dead_letters::list(&self.endpoint.connected()?.shared, app, decode).await
    }

    /// A letter that may be replayed is emitted to its app like any event.
    async fn replay(&self, event: &Envelope, position: &str) -> Result<bool> {
        let Some(app) = &event.target else { return Ok(false) };
        let shared = &self.endpoint.connected()?.shared;
        let Some(letter) = dead_letters::read(shared, app, position).await? else {
            return Ok(true);
        };
        self.codec.check_replay(&LETTERS.original(&letter))?;
        Ok(false)
    }

    async fn delete_dead_letters(&self, app: &str, positions: &[String]) -> Result<()> {
        dead_letters::delete(&self.endpoint.connected()?.shared, app, positions).await
    }

    async fn remove_service(&self, app: &str, pattern: Option<&Pattern>) -> Result<()> {
        self.members.remove(app, pattern, &Topic::Inbox(app.into())).await
    }

    async fn remove_namespace(&self) -> Result<()> {
        remove::remove_namespace(&self.endpoint.connected()?.upkeep).await
    }
}

/// The apps that the streams under `prefix` show, each with its inbox.
async fn find_apps(shared: &Shared, prefix: &str) -> Result<BTreeMap<SmolStr, Topic>> {
    let glob: String = prefix.chars().flat_map(|c| ['\\', c]).chain(['*']).collect();
    let (mut found, mut cursor) = (BTreeMap::new(), Some(0));
    while let Some(at) = cursor {
        let streams;
        (cursor, streams) = scan(&shared.servers, 0, at, (&glob, "TYPE", "stream")).await?;
        let names = streams.iter().filter_map(|key| str::from_utf8(key.get(prefix.len()..)?).ok());
        for app in names {
            let inbox = Topic::Inbox(app.into());
            // Only its group tells an app such as `prod:orders` from a stream of dead letters.
            if check_name("service name", app).is_ok()
                || group_names(shared, &inbox).await?.iter().any(|group| group == app)
            {
                found.insert(app.into(), inbox);
            }
        }
    }
    Ok(found)
}

struct WatchedInboxes {
    shared: Arc<Shared>,
    codec: Arc<Codec>,
    prefix: String,
    inboxes: BTreeSet<String>,
    searched_at: Instant,
}

impl WatchedInboxes {
    async fn search(&mut self) -> Result<()> {
        self.searched_at = Instant::now();
        for inbox in find_apps(&self.shared, &self.prefix).await?.values() {
            self.inboxes.insert(self.shared.keys.topic(inbox).stream().into());
        }
        Ok(())
    }
}

#[async_trait]
impl Watched for WatchedInboxes {
    async fn streams(&mut self) -> Vec<Vec<String>> {
        if self.searched_at.elapsed() > SEARCH_PAUSE {
            // The next search makes up for one that fails.
            let _ = self.search().await;
        }
        self.inboxes.iter().map(|inbox| vec![inbox.clone()]).collect()
    }

    fn decode(&self, entry: &Entry, _: &str) -> Vec<Envelope> {
        match self.codec.read(entry) {
            Ok(Message::Event(event)) => vec![event],
            _ => Vec::new(),
        }
    }
}
