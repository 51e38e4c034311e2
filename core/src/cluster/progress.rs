//! What has happened to unsettled messages, for the replica that gets them next.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Address, Document, Position, Store};
use crate::{Result, transport::Progress};

/// Neighbouring messages share a key, so that a stop writes a few values and not thousands.
const POSITIONS_IN_A_PAGE: Position = 128;
const PAGES_AT_ONCE: usize = 16;

type Page = BTreeMap<Position, ProgressRecord>;

/// What one holder of a message tells the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ProgressRecord {
    /// The broker's count of deliveries when this holder got the message. It is 0 in a shard, whose
    /// checkpoint counts the deaths.
    pub delivery: u32,
    /// How many earlier holders had died.
    pub deaths: u32,
    /// This holder gave the message back, and so did not die with it.
    pub released: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
}

impl ProgressRecord {
    /// How many holders have died, when the broker makes delivery number `delivery`.
    ///
    /// A broker counts every delivery alike. Each one that no record calls a release ended in a death.
    pub fn deaths_before(record: Option<&Self>, delivery: u32) -> u32 {
        let Some(record) = record else { return delivery.saturating_sub(1) };
        let ended = delivery.saturating_sub(record.delivery);
        record.deaths.saturating_add(ended.saturating_sub(record.released.into()))
    }
}

/// The records of one group's messages in one address.
///
/// A record outlives its message's settlement. It goes when the address is trimmed.
pub(crate) struct ProgressStore {
    prefix: String,
}

impl ProgressStore {
    pub fn new(address: &Address, group: &str) -> Self {
        Self { prefix: format!("progress.{address}.{}.", Address::word(group)) }
    }

    /// The records of these positions, and maybe of others.
    pub async fn load(
        &self,
        store: &dyn Store,
        positions: &[Position],
    ) -> Result<BTreeMap<Position, ProgressRecord>> {
        let pages = BTreeSet::from_iter(positions.iter().map(|at| at / POSITIONS_IN_A_PAGE));
        let load = |page| Document::<Page>::load(store, self.key(page));
        let mut pages = stream::iter(pages).map(load).buffer_unordered(PAGES_AT_ONCE);
        let mut records = BTreeMap::new();
        while let Some(page) = pages.try_next().await? {
            records.extend(page.into_value());
        }
        Ok(records)
    }

    pub async fn save(
        &self,
        store: &dyn Store,
        records: &BTreeMap<Position, ProgressRecord>,
    ) -> Result<()> {
        let pages = BTreeSet::from_iter(records.keys().map(|at| at / POSITIONS_IN_A_PAGE));
        let save = |page| self.save_page(store, page, records);
        stream::iter(pages).map(save).buffer_unordered(PAGES_AT_ONCE).try_collect().await
    }

    async fn save_page(
        &self,
        store: &dyn Store,
        page: u64,
        records: &BTreeMap<Position, ProgressRecord>,
    ) -> Result<()> {
        let first = page * POSITIONS_IN_A_PAGE;
        let merge = |stored: &mut Page| {
            for (position, record) in records.range(first..=first + (POSITIONS_IN_A_PAGE - 1)) {
                // A replica that was frozen must not undo what a later holder has recorded.
                if stored.get(position).is_none_or(|later| later.delivery <= record.delivery) {
                    stored.insert(*position, record.clone());
                }
            }
            Ok(())
        };
        Document::load(store, self.key(page)).await?.update(store, merge).await
    }

    /// Removes the pages that hold only positions up to `settled_to`.
    pub async fn remove_up_to(&self, store: &dyn Store, settled_to: Position) -> Result<()> {
        let first_open_page = settled_to.saturating_add(1) / POSITIONS_IN_A_PAGE;
        for key in store.keys(&self.prefix).await? {
            let page = key.strip_prefix(&self.prefix).and_then(|page| page.parse::<u64>().ok());
            if page.is_some_and(|page| page < first_open_page) {
                store.remove(&key).await?;
            }
        }
        Ok(())
    }

    fn key(&self, page: u64) -> String {
        format!("{}{page}", self.prefix)
    }
}

#[test]
fn only_deliveries_that_no_release_explains_count_as_deaths() {
    let record = |delivery, deaths, released| {
        Some(ProgressRecord { delivery, deaths, released, progress: None })
    };
    for (record, delivery, deaths) in [
        (None, 1, 0),
        (None, 3, 2),
        (record(1, 0, true), 2, 0),
        (record(1, 0, false), 2, 1),
        (record(4, 1, true), 7, 3),
    ] {
        assert_eq!(ProgressRecord::deaths_before(record.as_ref(), delivery), deaths);
    }
}
