//! Every key that the transport uses.

use std::fmt::{self, Display};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use postroad_core::{Envelope, Pattern, SmolStr, Subject};

/// The one group on a request stream, whichever services answer.
pub(crate) const RESPONDERS: &str = "responders";

/// What would end a part of a key, or change its hash tag.
const ESCAPED: &AsciiSet = &CONTROLS.add(b':').add(b'{').add(b'}').add(b'%');

fn escaped(text: &str) -> impl Display {
    utf8_percent_encode(text, ESCAPED)
}

/// A stream of events with its shards and records, which share a hash tag.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Family {
    /// The events of one first segment.
    Segment(SmolStr),
    /// The events for one service alone.
    Inbox(SmolStr),
    /// The events that only a service's replicas with this pattern can handle.
    HandOver(SmolStr, Pattern),
}

impl Family {
    pub fn of(event: &Envelope) -> Self {
        match &event.target {
            Some(service) => Self::Inbox(service.clone()),
            None => Self::Segment(event.subject.first_segment().into()),
        }
    }

    /// Reads what `Display` writes, which is the family's field in the registry.
    pub fn parse(field: &str) -> Option<Self> {
        Some(match field.split(' ').collect::<Vec<_>>()[..] {
            ["events", segment] => Self::Segment(segment.into()),
            ["inbox", service] => Self::Inbox(service.into()),
            ["handover", service, pattern] => Self::HandOver(service.into(), pattern.parse().ok()?),
            _ => return None,
        })
    }

    /// Whether a replica of `service` with these patterns reads the family.
    pub fn is_read_by(&self, service: &str, patterns: &[Pattern]) -> bool {
        match self {
            Self::Segment(segment) => patterns.iter().any(|pattern| pattern.reaches(segment)),
            Self::Inbox(owner) => owner == service,
            Self::HandOver(owner, pattern) => owner == service && patterns.contains(pattern),
        }
    }
}

impl Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(segment) => write!(f, "events {segment}"),
            Self::Inbox(service) => write!(f, "inbox {service}"),
            Self::HandOver(service, pattern) => write!(f, "handover {service} {pattern}"),
        }
    }
}

/// The keys around one stream of events, or around the request streams of one first segment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FamilyKeys(String);

impl FamilyKeys {
    /// The stream of events that have no key.
    pub fn stream(&self) -> &str {
        &self.0
    }

    /// The count is in the name, so that a writer with a stale one finds no stream.
    pub fn shard(&self, shard: u16, of: u16) -> String {
        format!("{}:{shard}of{of}", self.0)
    }

    pub fn all_streams(&self, shards: u16) -> Vec<String> {
        let shards = (0..shards).map(|shard| self.shard(shard, shards));
        std::iter::once(self.0.clone()).chain(shards).collect()
    }

    pub fn meta(&self) -> String {
        format!("{}:meta", self.0)
    }

    pub fn marks(&self) -> String {
        format!("{}:marks", self.0)
    }

    pub fn replicas(&self, group: &str) -> String {
        format!("{}:replicas:{group}", self.0)
    }

    pub fn owners(&self, group: &str) -> String {
        format!("{}:owners:{group}", self.0)
    }

    pub fn progress(&self, group: &str) -> String {
        format!("{}:progress:{group}", self.0)
    }
}

/// The keys of one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    namespace: String,
}

impl Names {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into() }
    }

    /// Matches every key of the namespace and no other: a namespace holds no `:` or glob character.
    pub fn glob(&self) -> String {
        format!("{}:*", self.namespace)
    }

    pub fn family(&self, family: &Family) -> FamilyKeys {
        let namespace = &self.namespace;
        FamilyKeys(match family {
            Family::Segment(segment) => format!("{namespace}:events:{{{}}}", escaped(segment)),
            Family::Inbox(service) => format!("{namespace}:inbox:{{{}}}", escaped(service)),
            Family::HandOver(service, pattern) => {
                format!("{namespace}:handover:{{{service}}}:{}", escaped(pattern.as_str()))
            }
        })
    }

    pub fn calls(&self, subject: &Subject) -> FamilyKeys {
        FamilyKeys(format!("{}:calls:{{{}}}", self.namespace, escaped(subject.first_segment())))
    }

    pub fn requests(&self, subject: &Subject, target: Option<&str>) -> String {
        let stream = format!("{}:{}", self.calls(subject).0, escaped(subject));
        match target {
            Some(service) => format!("{stream}:to:{}", escaped(service)),
            None => stream,
        }
    }

    pub fn replies(&self, replica: &str) -> String {
        format!("{}:replies:{replica}", self.namespace)
    }

    pub fn dead_letters(&self, service: &str) -> String {
        format!("{}:dead:{{{}}}", self.namespace, escaped(service))
    }

    /// One of the registry's keys, which share a slot.
    pub fn registry(&self, part: impl Display) -> String {
        format!("{0}:registry:{{{0}}}:{part}", self.namespace)
    }
}

/// The shard of a key. It is part of the format: every sender must agree on it.
pub(crate) fn shard_of(key: &[u8], shards: u16) -> u16 {
    crc16(key) % shards.max(1)
}

/// The Cluster slot of a key.
pub(crate) fn slot_of(key: &str) -> u16 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    crc16(tag.filter(|tag| !tag.is_empty()).unwrap_or(key).as_bytes()) % 16384
}

fn crc16(bytes: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(bytes)
}
