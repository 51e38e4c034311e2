//! Topics that others own. Their records have no envelope, and are alike in every format.

use bytes::Bytes;
use postroad_core::{Envelope, Headers, SmolStr, Subject};
use rdkafka::{Message, message::BorrowedMessage};

use crate::record::{Record, headers, key_and_payload, position};

/// A topic that others own. Its name is the subject, and its records have no envelope.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalTopic {
    pub(crate) name: String,
    pub(crate) key_header: Option<String>,
}

impl ExternalTopic {
    /// The topic of this exact name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), key_header: None }
    }

    /// An event that is emitted with no key takes this header's value as its key.
    #[must_use]
    pub fn key_header(mut self, header: impl Into<String>) -> Self {
        self.key_header = Some(header.into());
        self
    }

    /// The record of an event that is emitted to this topic.
    pub(crate) fn record(&self, event: Envelope) -> Record {
        let key_in_header =
            || event.headers.get_bytes(self.key_header.as_ref()?).map(Bytes::copy_from_slice);
        let key = event.key.clone().or_else(key_in_header);
        let mut record = Record { key, payload: event.payload, ..Record::default() };
        event.headers.iter().for_each(|(name, value)| record.put(name, value));
        record
    }
}

impl From<&str> for ExternalTopic {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

/// The external topics that the user has named.
pub(crate) struct Externals(pub Vec<ExternalTopic>);

impl Externals {
    pub fn subjects(&self) -> impl Iterator<Item = Subject> {
        self.0.iter().filter_map(|topic| Subject::new(&topic.name).ok())
    }

    pub fn find(&self, subject: &str) -> Option<&ExternalTopic> {
        self.0.iter().find(|topic| topic.name == subject)
    }

    pub fn contains(&self, subject: &str) -> bool {
        self.find(subject).is_some()
    }
}

/// The event in a record of the external topic `subject`.
pub(crate) fn read(subject: &Subject, message: &BorrowedMessage<'_>) -> Envelope {
    let time = message.timestamp().to_millis().and_then(|millis| millis.try_into().ok());
    let time = time.unwrap_or_else(Envelope::now);
    let (key, payload) = key_and_payload(message);
    let mut event =
        Envelope::received(position(message), subject.clone(), SmolStr::default(), time, payload);
    event.key = key;
    for (name, value) in headers(message) {
        if name.starts_with(Headers::RESERVED_PREFIX) {
            // Under its own name it could not be passed on or replayed.
            event.headers.append(format!("original-{name}"), value);
        } else {
            event.headers.append(name, value);
        }
    }
    event
}
