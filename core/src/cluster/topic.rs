//! Routing: which address a message goes to, and which replicas read it.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

use super::{Address, AddressKind, Routes, assignment::shard_of};
use crate::{Envelope, Pattern, Subject};

/// Events that are routed alike. Those with one key keep their order within a topic.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// Events with this first segment, for every service that subscribes.
    Segment(SmolStr),
    /// Events that were sent to this service alone.
    Inbox(SmolStr),
    /// Events that only the service's replicas with this pattern can handle.
    HandOver(SmolStr, Pattern),
    /// The name of a kind of topic that only a later release knows. This one keeps it, and never reads it.
    Unknown(SmolStr),
}

impl Topic {
    /// Where an emitted event goes.
    pub fn of(event: &Envelope) -> Self {
        match &event.target {
            Some(service) => Self::Inbox(service.clone()),
            None => Self::Segment(event.subject.first_segment().into()),
        }
    }

    /// Reads what `Display` wrote, if this release knows its kind.
    fn parse(name: &str) -> Option<Self> {
        match name.split('.').collect::<Vec<_>>()[..] {
            ["events", segment] => Some(Self::Segment(Address::text_of(segment))),
            ["inbox", service] => Some(Self::Inbox(Address::text_of(service))),
            ["handover", service, pattern] => Some(Self::HandOver(
                Address::text_of(service),
                Address::text_of(pattern).parse().ok()?,
            )),
            _ => None,
        }
    }

    /// The one service that its events are for, if they are not for all.
    pub fn service(&self) -> Option<&str> {
        match self {
            Self::Segment(_) | Self::Unknown(_) => None,
            Self::Inbox(service) | Self::HandOver(service, _) => Some(service),
        }
    }

    /// Whether a replica of `service` with these routes reads it.
    pub fn is_read_by(&self, service: &str, routes: &Routes) -> bool {
        match self {
            Self::Segment(segment) => routes.events.iter().any(|own| own.reaches(segment)),
            Self::Inbox(owner) => owner == service,
            Self::HandOver(owner, pattern) => owner == service && routes.events.contains(pattern),
            Self::Unknown(_) => false,
        }
    }

    /// Its name in a [`Backlog`](crate::transport::Backlog).
    pub fn label(&self) -> String {
        match self {
            Self::Segment(name) | Self::Unknown(name) => name.to_string(),
            Self::Inbox(_) => "(inbox)".into(),
            Self::HandOver(_, pattern) => format!("(hand-over {pattern})"),
        }
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(segment) => write!(f, "events.{}", Address::word(segment)),
            Self::Unknown(name) => f.write_str(name),
            Self::Inbox(service) => write!(f, "inbox.{}", Address::word(service)),
            Self::HandOver(service, pattern) => {
                write!(f, "handover.{}.{}", Address::word(service), Address::word(pattern.as_str()))
            }
        }
    }
}

impl Serialize for Topic {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Topic {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = SmolStr::deserialize(deserializer)?;
        Ok(Self::parse(&name).unwrap_or(Self::Unknown(name)))
    }
}

/// The part of a topic that has one address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Stream {
    pub topic: Topic,
    /// One replica at a time reads a shard, which holds keyed events. `None` is the stream of
    /// events with no key, which all replicas share.
    pub shard: Option<u8>,
}

impl Stream {
    /// The stream of `topic` that `event` belongs in.
    pub fn of(topic: Topic, event: &Envelope) -> Self {
        Self { topic, shard: event.key.as_deref().map(shard_of) }
    }

    pub fn address(&self) -> Address {
        let topic = &self.topic;
        let kind = match topic {
            Topic::HandOver(..) => AddressKind::HandOvers,
            _ => AddressKind::Events,
        };
        match self.shard {
            Some(shard) => Address::new(kind, format_args!("{topic}.{shard}")),
            None => Address::new(kind, format_args!("{topic}.all")),
        }
    }
}

/// Any place that messages are written to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Destination {
    Events(Stream),
    /// The requests of one subject, for anyone who serves it or for one service.
    Requests(Subject, Option<SmolStr>),
    /// The replies to one replica's calls.
    Replies(SmolStr),
    /// One service's dead letters.
    DeadLetters(SmolStr),
}

impl Destination {
    /// The group that reads requests. All services that serve a subject are in it, so that a call
    /// runs once.
    pub const RESPONDERS: &str = "responders";

    pub fn address(&self) -> Address {
        use AddressKind::{Replies, Requests};
        match self {
            Self::Events(stream) => stream.address(),
            Self::Requests(subject, None) => {
                Address::new(Requests, format_args!("requests.{}.any", Address::word(subject)))
            }
            Self::Requests(subject, Some(service)) => {
                let (subject, service) = (Address::word(subject), Address::word(service));
                Address::new(Requests, format_args!("requests.{subject}.to.{service}"))
            }
            Self::Replies(replica) => {
                Address::new(Replies, format_args!("replies.{}", Address::word(replica)))
            }
            Self::DeadLetters(service) => Address::of_dead_letters(service),
        }
    }

    /// The key that is in the store once a replica has served these requests.
    pub fn served_key(&self) -> String {
        format!("served.{}", self.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topics_name_gives_the_topic_back_whatever_its_characters() {
        let pattern = Pattern::new("заказ%2E.*.>").unwrap();
        for topic in [
            Topic::Segment("a%41:{1}".into()),
            Topic::Inbox("billing.eu".into()),
            Topic::HandOver("billing.eu".into(), pattern),
        ] {
            let name = topic.to_string();
            assert!(name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_%.".contains(&b)));
            assert_eq!(Topic::parse(&name), Some(topic));
        }
    }
}
