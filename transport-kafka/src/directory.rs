//! Which services answer which subjects, and so to which topic a call goes.

use std::{
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result, SmolStr, Subject, broker::Address};

use crate::{
    broker::{Broker, RESPONDER_RETURNS},
    names::Place,
    record::Record,
    store::Store,
    table::Table,
};

/// The keys are `responders.SUBJECT.SERVICE`. No two services write the same key, so none can
/// overwrite another's.
const PREFIX: &str = "responders.";
const VALUE: Bytes = Bytes::from_static(br#"{"v":2}"#);
const RETRY: Duration = Duration::from_millis(50);
/// How often a caller checks that its reader of the store still works.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// A subject, and the service that a call to it names.
type Callee = (Subject, Option<SmolStr>);

pub(crate) struct Directory {
    broker: Arc<Broker>,
    store: Arc<Table<Store>>,
    /// Calls that wait together share one read.
    last_read: tokio::sync::Mutex<Option<Read>>,
    /// Those that this process has found in the store, each with the time since which it is missing.
    /// The store may have been lost then, and a responder needs a moment to write it again.
    found_before: Mutex<HashMap<Callee, Option<Instant>>>,
    checking: Once,
}

struct Read {
    began: Instant,
    outcome: Result<()>,
}

impl Directory {
    /// Nothing is created or read until it is used.
    pub fn new(broker: &Arc<Broker>) -> Arc<Self> {
        Arc::new(Self {
            broker: Arc::clone(broker),
            store: Table::new(broker, Place::Store),
            last_read: tokio::sync::Mutex::default(),
            found_before: Mutex::default(),
            checking: Once::new(),
        })
    }

    /// Where a call to `subject` is written.
    pub async fn place_of_call(&self, subject: Subject, target: Option<SmolStr>) -> Result<Place> {
        if self.broker.format.has_topic_per_subject() {
            return Ok(Place::ExistingRequests(subject, target));
        }
        self.checking.call_once(|| self.keep_checking());
        self.store.read_arrived();
        let (callee, began) = ((subject, target), Instant::now());
        let mut place = self.find(&callee);
        while place.is_none() {
            let outcome = self.read_up_to(Instant::now()).await;
            place = self.find(&callee);
            match outcome {
                Ok(()) if place.is_some() || !self.note_miss(&callee) => break,
                Err(error) if !self.may_pass(&error, began) => {
                    let failure = Error::new(ErrorKind::PublishFailed, error.message());
                    let is_refusal = error.kind() == ErrorKind::InvalidConfig;
                    let failure = failure.with_source(error);
                    return Err(if is_refusal { failure.confined() } else { failure });
                }
                _ => tokio::time::sleep(RETRY).await,
            }
        }
        let mut found_before = self.found_before.lock();
        if let Some(place) = place {
            found_before.insert(callee, None);
            return Ok(place);
        }
        found_before.remove(&callee);
        // Responders on version 1 of the format are not in the store. The subject's own topic shows
        // that there is one.
        Ok(Place::ExistingRequests(callee.0, callee.1))
    }

    /// Notes that the store lacks `callee`. Returns whether it is worth waiting for.
    fn note_miss(&self, callee: &Callee) -> bool {
        let mut found_before = self.found_before.lock();
        let Some(missing_since) = found_before.get_mut(callee) else { return false };
        missing_since.get_or_insert_with(Instant::now).elapsed() < RESPONDER_RETURNS
    }

    fn may_pass(&self, error: &Error, began: Instant) -> bool {
        error.kind() == ErrorKind::Unavailable
            && began.elapsed() < self.broker.failover_timeout()
            && !self.broker.closed.is_cancelled()
    }

    fn find(&self, (subject, target): &Callee) -> Option<Place> {
        let mut services = self.services_of(subject);
        if let Some(target) = target {
            services.retain(|service| service == target);
        }
        if services.len() > 1 {
            return Some(Place::Requests(subject.clone(), None));
        }
        services.pop().map(Place::ServiceRequests)
    }

    fn services_of(&self, subject: &Subject) -> Vec<SmolStr> {
        let prefix = format!("{PREFIX}{}.", Address::word(subject));
        self.store.view().keys_after(&prefix).map(Address::text_of).collect()
    }

    /// Reads all that was written before `time`.
    async fn read_up_to(&self, time: Instant) -> Result<()> {
        let mut last = self.last_read.lock().await;
        if let Some(last) = &*last
            && last.began > time
        {
            return last.outcome.clone();
        }
        let began = Instant::now();
        let outcome = self.store.catch_up().await;
        last.insert(Read { began, outcome }).outcome.clone()
    }

    fn keep_checking(&self) {
        let store = Arc::clone(&self.store);
        let check = async move {
            loop {
                tokio::time::sleep(CHECK_INTERVAL).await;
                store.read_arrived();
                // Calls go on by what was last read.
                if let Err(error) = store.catch_up().await {
                    tracing::debug!("{error}");
                }
            }
        };
        let check = self.broker.closed.clone().run_until_cancelled_owned(check);
        self.broker.spawn_task("following the Kafka store", check);
    }

    /// Records that this service answers `subjects`. Returns those that another service answers too.
    pub async fn announce(&self, subjects: &[Subject]) -> Result<Vec<Subject>> {
        let service = &self.broker.identity.service;
        self.store.read_arrived();
        self.store.catch_up().await?;
        let missing: Vec<_> =
            subjects.iter().filter(|own| !self.services_of(own).contains(service)).collect();
        if !missing.is_empty() {
            // A service that cannot have these topics must fail before callers turn to them.
            let shared = missing.iter().filter(|own| !self.services_of(own).is_empty());
            let mut places: Vec<_> =
                shared.map(|&own| Place::Requests(own.clone(), None)).collect();
            if !places.is_empty() {
                places.push(Place::RequestOwners);
                self.broker.unblock(move |broker| broker.ensure(&places)).await?;
            }
            let key = |subject: &Subject| {
                format!("{PREFIX}{}.{}", Address::word(subject), Address::word(service))
            };
            let entries = missing.iter().map(|own| Record::entry(key(own), Some(VALUE))).collect();
            self.store.write(entries).await?;
            self.store.catch_up().await?;
        }
        Ok(subjects.iter().filter(|own| self.services_of(own).len() > 1).cloned().collect())
    }

    /// Forgets all that `service` has answered.
    pub async fn remove(&self, service: &str) -> Result<()> {
        self.store.catch_up().await?;
        let suffix = format!(".{}", Address::word(service));
        let removals = {
            let store = self.store.view();
            let own = store.keys_after(PREFIX).filter(|rest| rest.ends_with(&suffix));
            own.map(|rest| Record::entry(format!("{PREFIX}{rest}"), None)).collect()
        };
        self.store.write(removals).await
    }
}
