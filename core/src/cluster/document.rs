//! A typed value in the store, which several replicas may change.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{Store, Version};
use crate::{Error, ErrorKind, Result};

/// The version of everything that this module stores.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    value: T,
}

/// One key's value as it was last read or written. A key with no value has the default one.
pub(crate) struct Document<T> {
    key: String,
    version: Option<Version>,
    value: T,
}

impl<T: Serialize + DeserializeOwned + Clone + Default + PartialEq> Document<T> {
    /// A document that is taken to be absent until it is refreshed or a write finds otherwise.
    pub fn new(key: String) -> Self {
        Self { key, version: None, value: T::default() }
    }

    pub async fn load(store: &dyn Store, key: String) -> Result<Self> {
        let mut document = Self::new(key);
        document.refresh(store).await?;
        Ok(document)
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// `None` if the store does not have it.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    pub fn value(&self) -> &T {
        &self.value
    }

    pub fn into_value(self) -> T {
        self.value
    }

    pub async fn refresh(&mut self, store: &dyn Store) -> Result<()> {
        (self.version, self.value) = match store.get(&self.key).await? {
            Some(entry) => (Some(entry.version), self.decode(&entry.value)?),
            None => (None, T::default()),
        };
        Ok(())
    }

    /// Writes `value`, unless someone else has written since this was read. Says whether it did.
    pub async fn replace(&mut self, store: &dyn Store, value: T) -> Result<bool> {
        let json = serde_json::to_vec(&Stored { format: FORMAT, value: &value })
            .map_err(|error| Error::new(ErrorKind::Internal, &error).with_source(error))?;
        let Some(version) = store.put(&self.key, json.into(), self.version).await? else {
            return Ok(false);
        };
        (self.version, self.value) = (Some(version), value);
        Ok(true)
    }

    /// Applies `change` and writes the result, again on the newer value if another write came first.
    ///
    /// A change that leaves a stored value as it was last read writes nothing.
    pub async fn update(
        &mut self,
        store: &dyn Store,
        mut change: impl FnMut(&mut T) -> Result<()>,
    ) -> Result<()> {
        loop {
            let mut value = self.value.clone();
            change(&mut value)?;
            let is_stored = self.version.is_some() && value == self.value;
            if is_stored || self.replace(store, value).await? {
                return Ok(());
            }
            self.refresh(store).await?;
        }
    }

    fn decode(&self, json: &[u8]) -> Result<T> {
        let key = &self.key;
        let damaged = |error: serde_json::Error| {
            let why = format!("the broker's record {key} is damaged: {error}");
            Error::new(ErrorKind::Unavailable, why).with_source(error)
        };
        let stored: Stored<&RawValue> = serde_json::from_slice(json).map_err(damaged)?;
        if stored.format != FORMAT {
            let why = format_args!(
                "the broker's record {key} is in format {}, and this release reads format {FORMAT}",
                stored.format
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        serde_json::from_str(stored.value.get()).map_err(damaged)
    }
}
