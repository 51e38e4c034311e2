//! The values that replicas share.

use std::{ops::Bound, sync::Arc};

use postroad_core::{
    Bytes, Result, async_trait,
    broker::{Entry, Store, Version},
};

use crate::{link::Link, state::State};

impl Link {
    fn announce(&self, state: &mut State, key: &str) {
        if let Some(change) = state.namespace(&self.namespace).key_changes.get(key) {
            change.notify_waiters();
        }
        state.note_write();
    }
}

#[async_trait]
impl Store for Link {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        Ok(self.reach()?.namespace(&self.namespace).store.get(key).cloned())
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Option<Version>> {
        let mut state = self.reach()?;
        let version = state.next_number();
        let store = &mut state.namespace(&self.namespace).store;
        if store.get(key).map(|entry| entry.version) != expected {
            return Ok(None);
        }
        store.insert(key.into(), Entry { value, version });
        self.announce(&mut state, key);
        Ok(Some(version))
    }

    async fn remove(&self, key: &str) -> Result<()> {
        let mut state = self.reach()?;
        state.namespace(&self.namespace).store.remove(key);
        self.announce(&mut state, key);
        Ok(())
    }

    async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        let mut state = self.reach()?;
        let store = &state.namespace(&self.namespace).store;
        let keys =
            store.range::<str, _>((Bound::Included(prefix), Bound::Unbounded)).map(|(key, _)| key);
        Ok(keys.take_while(|key| key.starts_with(prefix)).cloned().collect())
    }

    async fn changed(&self, key: &str, seen: Option<Version>) {
        let change = {
            let mut state = self.state.lock();
            let namespace = state.namespace(&self.namespace);
            if namespace.store.get(key).map(|entry| entry.version) != seen {
                return;
            }
            Arc::clone(namespace.key_changes.entry(key.into()).or_default()).notified_owned()
        };
        change.await;
    }

    fn has_ended(&self, replica: &str) -> bool {
        self.state.lock().ended.contains(replica)
    }
}
