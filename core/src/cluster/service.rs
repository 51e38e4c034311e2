//! What the broker remembers of a service while none of its replicas runs.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Address, Document, Position, Store, Stream};
use crate::{Pattern, Result, Subject, transport::Subscriptions};

const PREFIX: &str = "service.";

/// Event patterns and request subjects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Routes {
    pub events: BTreeSet<Pattern>,
    pub requests: BTreeSet<Subject>,
}

impl Routes {
    pub fn extend(&mut self, more: &Self) {
        self.events.extend(more.events.iter().cloned());
        self.requests.extend(more.requests.iter().cloned());
    }
}

impl From<Subscriptions> for Routes {
    fn from(wanted: Subscriptions) -> Self {
        Self {
            events: wanted.events.into_iter().collect(),
            requests: wanted.requests.into_iter().collect(),
        }
    }
}

/// A service that has listened, until someone removes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ServiceRecord {
    /// All that any of its replicas has listened to.
    pub routes: Routes,
    /// For each address whose history it chose to skip, where that history ended.
    pub skipped: BTreeMap<SmolStr, Position>,
}

impl ServiceRecord {
    pub async fn load(store: &dyn Store, service: &str) -> Result<Document<Self>> {
        Document::load(store, format!("{PREFIX}{}", Address::word(service))).await
    }

    /// The record of a service that has listened, or else `None`.
    pub async fn find(store: &dyn Store, service: &str) -> Result<Option<Self>> {
        let document = Self::load(store, service).await?;
        Ok(if document.version().is_some() { Some(document.into_value()) } else { None })
    }

    /// The names of all services that have listened.
    pub async fn names(store: &dyn Store) -> Result<Vec<SmolStr>> {
        let keys = store.keys(PREFIX).await?;
        Ok(keys.iter().filter_map(|key| key.strip_prefix(PREFIX)).map(Address::text_of).collect())
    }

    /// Every service that has listened, by name.
    pub async fn all(store: &dyn Store) -> Result<BTreeMap<SmolStr, Self>> {
        let names = Self::names(store).await?;
        let records = try_join_all(names.iter().map(|name| Self::find(store, name))).await?;
        Ok(names
            .into_iter()
            .zip(records)
            .filter_map(|(name, found)| Some((name, found?)))
            .collect())
    }

    /// The position after which the service begins to read `stream`.
    pub fn start_of(&self, stream: &Stream) -> Position {
        self.skipped.get(stream.address().as_str()).copied().unwrap_or(0)
    }
}
