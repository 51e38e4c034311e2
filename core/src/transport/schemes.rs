//! URL schemes that outside adapters register.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::DynTransport;
use crate::Result;

type Factory = fn(&str) -> Result<DynTransport>;

static SCHEMES: Mutex<BTreeMap<&'static str, Factory>> = Mutex::new(BTreeMap::new());

/// Makes `postroad::transport` pass URLs of this scheme, such as `amqp`, to `factory`.
pub fn register_scheme(scheme: &'static str, factory: fn(&str) -> Result<DynTransport>) {
    SCHEMES.lock().insert(scheme, factory);
}

/// The transport for `url`, if its `scheme` was registered.
pub fn from_registered_scheme(scheme: &str, url: &str) -> Option<Result<DynTransport>> {
    let factory = *SCHEMES.lock().get(scheme)?;
    Some(factory(url))
}

/// Every registered scheme.
pub fn registered_schemes() -> Vec<&'static str> {
    SCHEMES.lock().keys().copied().collect()
}
