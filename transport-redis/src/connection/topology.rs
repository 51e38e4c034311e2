//! Which server holds which slots.

use std::{
    collections::HashSet,
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;
use redis::Value;

use super::{
    commands::command,
    dial::{Connection, Dialer},
    fault::{Fault, parse},
};
use crate::{
    config::{Address, Config, Layout},
    slot::Slot,
};

type SlotMap = Vec<(RangeInclusive<Slot>, Address)>;

pub(super) struct Topology {
    layout: Layout,
    map: Mutex<SlotMap>,
    /// The servers that have failed since the map was read. Only their slots wait for a new map.
    stale: Mutex<HashSet<Address>>,
    /// Whether anyone answered the last time that the map was asked for.
    is_reachable: AtomicBool,
    seeds: tokio::sync::Mutex<Seeds>,
}

/// The sentinels or nodes that can be asked for the map. The one that last answered comes first.
struct Seeds {
    addresses: Vec<Address>,
    connection: Option<Connection>,
}

impl Topology {
    pub fn new(config: &Config) -> Self {
        let map = match config.layout {
            Layout::Single => config.hosts.iter().map(|host| (0..=0, host.clone())).collect(),
            Layout::Sentinel { .. } | Layout::Cluster => SlotMap::new(),
        };
        Self {
            layout: config.layout.clone(),
            map: Mutex::new(map),
            stale: Mutex::default(),
            is_reachable: true.into(),
            seeds: Seeds { addresses: config.hosts.clone(), connection: None }.into(),
        }
    }

    /// Has the next command for this server ask again where its slot is.
    pub fn mark_stale(&self, address: &Address) {
        if !matches!(self.layout, Layout::Single) {
            self.stale.lock().insert(address.clone());
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.is_reachable.load(SeqCst)
    }

    pub async fn address(&self, slot: Slot, dialer: &Dialer) -> Result<Address, Fault> {
        if let Some(address) = self.known_address(slot)
            && !self.stale.lock().contains(&address)
        {
            return Ok(address);
        }
        let refreshed = Box::pin(self.refresh_unless_under_way(dialer)).await;
        // With nobody to ask, the last known server may still be the right one.
        self.known_address(slot).ok_or_else(|| {
            let unserved = || Fault::NotSent(format!("no Redis node serves slot {slot}").into());
            refreshed.err().unwrap_or_else(unserved)
        })
    }

    fn known_address(&self, slot: Slot) -> Option<Address> {
        let map = self.map.lock();
        map.iter().find(|(slots, _)| slots.contains(&slot)).map(|(_, address)| address.clone())
    }

    pub async fn one_slot_each(&self, dialer: &Dialer) -> Result<Vec<Slot>, Fault> {
        self.address(0, dialer).await?;
        let map = self.map.lock();
        let nodes: std::collections::HashMap<_, _> =
            map.iter().map(|(slots, address)| (address, *slots.start())).collect();
        Ok(nodes.into_values().collect())
    }

    pub async fn follow_sentinel(&self, dialer: &Dialer) {
        let _ = self.refresh(&mut *self.seeds.lock().await, dialer).await;
    }

    async fn refresh_unless_under_way(&self, dialer: &Dialer) -> Result<(), Fault> {
        // While another task asks, the map as it is serves better than waiting.
        let mut seeds = match self.seeds.try_lock() {
            Ok(seeds) => seeds,
            Err(_) if self.map.lock().is_empty() => self.seeds.lock().await,
            Err(_) => return Ok(()),
        };
        self.refresh(&mut seeds, dialer).await
    }

    async fn refresh(&self, seeds: &mut Seeds, dialer: &Dialer) -> Result<(), Fault> {
        let stale = std::mem::take(&mut *self.stale.lock());
        // A node that has just failed would most likely keep us waiting.
        if stale.contains(&seeds.addresses[0]) {
            seeds.connection = None;
            seeds.addresses.sort_by_key(|address| stale.contains(address));
        }
        let mut outcome = Ok(());
        for _ in 0..seeds.addresses.len() {
            match self.ask(seeds, dialer).await {
                Ok(map) => {
                    self.replace_map(map, seeds, dialer);
                    outcome = Ok(());
                    break;
                }
                Err(fault) => outcome = Err(fault.into_not_sent()),
            }
            seeds.connection = None;
            seeds.addresses.rotate_left(1);
        }
        self.is_reachable.store(outcome.is_ok(), SeqCst);
        outcome
    }

    fn replace_map(&self, map: SlotMap, seeds: &mut Seeds, dialer: &Dialer) {
        let before = std::mem::replace(&mut *self.map.lock(), map.clone());
        if matches!(self.layout, Layout::Cluster) {
            for (_, node) in map {
                if !seeds.addresses.contains(&node) {
                    seeds.addresses.push(node);
                }
            }
        } else if !before.is_empty() && before != map {
            tracing::warn!("Sentinel has a new primary at {}", map[0].1);
            dialer.close_connections();
        }
    }

    async fn ask(&self, seeds: &mut Seeds, dialer: &Dialer) -> Result<SlotMap, Fault> {
        let seed = &seeds.addresses[0];
        let connection = match seeds.connection.take().filter(|open| !open.is_broken()) {
            Some(open) => open,
            None => match &self.layout {
                Layout::Sentinel { login, .. } => dialer.dial(seed, login, 0).await?,
                _ => dialer.primary(seed).await?,
            },
        };
        let connection = seeds.connection.insert(connection);
        if let Layout::Sentinel { primary, .. } = &self.layout {
            let question = command!("SENTINEL", "get-master-addr-by-name", primary);
            let (host, port) = connection.query::<Option<_>>(question).await?.ok_or_else(|| {
                Fault::NotSent(
                    format!("Sentinel at {seed} knows no primary named {primary:?}").into(),
                )
            })?;
            return Ok(vec![(0..=0, Address { host, port })]);
        }
        let ranges: Vec<Vec<Value>> = connection.query(command!("CLUSTER", "SLOTS")).await?;
        ranges.into_iter().map(|range| slot_range(range, seed)).collect()
    }
}

/// Reads `[first, last, [host, port, …], replicas…]`.
fn slot_range(
    mut range: Vec<Value>,
    seed: &Address,
) -> Result<(RangeInclusive<Slot>, Address), Fault> {
    range.truncate(3);
    let (first, last, mut primary): (Slot, Slot, Vec<Value>) = parse(Value::Array(range))?;
    primary.truncate(2);
    let (host, port): (Option<String>, u16) = parse(Value::Array(primary))?;
    // A node that does not know its own address leaves it empty.
    let host = host.filter(|host| !host.is_empty()).unwrap_or_else(|| seed.host.clone());
    Ok((first..=last, Address { host, port }))
}
