//! Topics, and the keys that belong to them.

use std::{
    borrow::Cow,
    fmt::{self, Display},
};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use postroad_core::{Pattern, SmolStr, Subject};

use crate::slot::{Slot, slot_of};

/// What would end a part of a key, or change its hash tag.
const ESCAPED_IN_KEYS: &AsciiSet = &CONTROLS.add(b':').add(b'{').add(b'}').add(b'%');

pub(crate) fn escaped(text: &str) -> impl Display {
    utf8_percent_encode(text, ESCAPED_IN_KEYS)
}

/// What would end a part of a registry's field.
const ESCAPED_IN_FIELDS: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// A service's name as a part of a registry's field.
pub(crate) fn service_to_field(service: &str) -> impl Display {
    utf8_percent_encode(service, ESCAPED_IN_FIELDS)
}

pub(crate) fn service_from_field(part: &str) -> SmolStr {
    percent_decode_str(part).decode_utf8_lossy().into()
}

/// A stream of events with its shards and records, which share a hash tag.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// The events of one first segment.
    Segment(SmolStr),
    /// The events for one service alone.
    Inbox(SmolStr),
    /// The events that only a service's replicas with this pattern can handle.
    HandOver(SmolStr, Pattern),
    /// The events of all subjects, in a format that has one stream for them.
    AllEvents,
}

impl Topic {
    /// Reads what `Display` writes, which is the topic's field in the registry.
    pub fn parse(field: &str) -> Option<Self> {
        Some(match field.split(' ').collect::<Vec<_>>()[..] {
            ["events", segment] => Self::Segment(segment.into()),
            ["inbox", service] => Self::Inbox(service_from_field(service)),
            ["handover", service, pattern] => {
                Self::HandOver(service_from_field(service), pattern.parse().ok()?)
            }
            ["fleet"] => Self::AllEvents,
            _ => return None,
        })
    }

    /// The one service that reads the topic, if it is a service's own.
    pub fn owner(&self) -> Option<&SmolStr> {
        match self {
            Self::Inbox(service) | Self::HandOver(service, _) => Some(service),
            Self::Segment(_) | Self::AllEvents => None,
        }
    }

    /// Its name for people.
    pub fn label(&self) -> String {
        match self {
            Self::Segment(segment) => segment.to_string(),
            Self::Inbox(_) => "(inbox)".into(),
            Self::HandOver(_, pattern) => format!("(hand-over {pattern})"),
            Self::AllEvents => "(fleet)".into(),
        }
    }

    /// The Cluster slot of its keys.
    pub fn slot(&self) -> Slot {
        match self {
            Self::Segment(tag) | Self::Inbox(tag) | Self::HandOver(tag, _) => slot_of_tag(tag),
            // Its keys have no hash tag, so it is never used on a cluster.
            Self::AllEvents => 0,
        }
    }

    /// Whether a replica of `service` with these patterns reads the topic.
    pub fn is_read_by(&self, service: &str, patterns: &[Pattern]) -> bool {
        match self {
            Self::Segment(segment) => patterns.iter().any(|pattern| pattern.reaches(segment)),
            Self::Inbox(owner) => owner == service,
            Self::HandOver(owner, pattern) => owner == service && patterns.contains(pattern),
            Self::AllEvents => !patterns.is_empty(),
        }
    }
}

impl Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(segment) => write!(f, "events {segment}"),
            Self::Inbox(service) => write!(f, "inbox {}", service_to_field(service)),
            Self::HandOver(service, pattern) => {
                write!(f, "handover {} {pattern}", service_to_field(service))
            }
            Self::AllEvents => f.write_str("fleet"),
        }
    }
}

/// The keys of one topic. The request streams of a first segment have such keys too, for their leases.
#[derive(Clone, Debug)]
pub(crate) struct TopicKeys {
    /// Every key but the stream's begins with this.
    base: String,
    stream: Option<String>,
}

impl TopicKeys {
    /// For a format that names the stream itself.
    pub fn with_stream(self, stream: String) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// The stream of the events that have no key.
    pub fn stream(&self) -> &str {
        self.stream.as_ref().unwrap_or(&self.base)
    }

    /// The count is in the name, so that a writer with an outdated count finds no stream.
    pub fn shard(&self, shard: u16, of: u16) -> String {
        format!("{}:{shard}of{of}", self.base)
    }

    /// The stream of the events that have no key, and then the shards.
    pub fn all_streams(&self, shards: u16) -> Vec<String> {
        let shards = (0..shards).map(|shard| self.shard(shard, shards));
        std::iter::once(self.stream().to_owned()).chain(shards).collect()
    }

    pub fn meta(&self) -> String {
        format!("{}:meta", self.base)
    }

    pub fn marks(&self) -> String {
        format!("{}:marks", self.base)
    }

    pub fn replicas(&self, group: &str) -> String {
        format!("{}:replicas:{group}", self.base)
    }

    pub fn owners(&self, group: &str) -> String {
        format!("{}:owners:{group}", self.base)
    }

    pub fn progress(&self, group: &str) -> String {
        format!("{}:progress:{group}", self.base)
    }
}

/// The prefix of all the keys that only Postroad uses.
#[derive(Clone, Debug)]
pub(crate) struct Namespace(String);

impl Namespace {
    pub fn new(prefix: impl Into<String>) -> Self {
        Self(prefix.into())
    }

    /// Matches every key of the namespace and no other, as a namespace has no glob character.
    pub fn glob(&self) -> String {
        format!("{self}:*")
    }

    pub fn topic(&self, topic: &Topic) -> TopicKeys {
        let base = match topic {
            Topic::AllEvents => format!("{self}:fleet"),
            Topic::Segment(segment) => format!("{self}:events:{{{}}}", escaped(segment)),
            Topic::Inbox(service) => format!("{self}:inbox:{{{}}}", escaped(service)),
            Topic::HandOver(service, pattern) => {
                format!("{self}:handover:{{{}}}:{}", escaped(service), escaped(pattern.as_str()))
            }
        };
        TopicKeys { base, stream: None }
    }

    /// The keys that the request streams of the subject's first segment share.
    pub fn calls(&self, subject: &Subject) -> TopicKeys {
        self.calls_of(subject.first_segment())
    }

    /// The keys that the request streams of a first segment, or of a BunSane app, share.
    pub fn calls_of(&self, name: &str) -> TopicKeys {
        TopicKeys { base: format!("{self}:calls:{{{}}}", escaped(name)), stream: None }
    }

    /// Whether `key` is a request stream, a reply stream or a record beside them, in this namespace.
    pub fn is_for_calls(&self, key: &str) -> bool {
        let rest = key.strip_prefix(&self.0).unwrap_or_default();
        rest.starts_with(":calls:") || rest.starts_with(":replies:")
    }

    /// One of the registry's keys, which share a slot.
    pub fn registry(&self, part: impl Display) -> String {
        format!("{self}:registry:{{{self}}}:{part}")
    }
}

impl Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Where a format keeps its messages, and who else may touch them there.
pub(crate) trait Keyspace: Send + Sync {
    fn namespace(&self) -> &Namespace;

    fn topic(&self, topic: &Topic) -> TopicKeys;

    fn requests(&self, subject: &Subject, target: Option<&str>) -> String;

    /// The stream for the reply address that a request gives.
    fn replies(&self, address: &str) -> String;

    fn dead_letters(&self, service: &str) -> String;

    /// The one group that every request stream has, if the responders share one.
    fn request_group(&self) -> Option<&'static str> {
        None
    }

    /// Whether `key` may be deleted once the time that the registry has for it is up.
    fn may_expire(&self, key: &str) -> bool {
        self.namespace().is_for_calls(key)
    }

    /// Whether other programs trim the topic too, and leave no record of it.
    fn is_trimmed_by_others(&self, _topic: &Topic) -> bool {
        false
    }

    fn without_subscriber(&self, _topic: &Topic) -> WithoutSubscriber {
        WithoutSubscriber::LargeBacklog
    }
}

/// How a topic is trimmed while the registry has no subscriber for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WithoutSubscriber {
    /// Nobody reads it, so it keeps a large backlog for a service that may yet start.
    LargeBacklog,
    /// Its readers are not on record, so it is trimmed behind their groups as usual.
    UsualHistory,
    /// It belongs to another program, so it is not trimmed.
    Untrimmed,
}

/// The Cluster slot of the keys whose hash tag is this first segment or service.
pub(crate) fn slot_of_tag(name: &str) -> Slot {
    slot_of(&Cow::from(utf8_percent_encode(name, ESCAPED_IN_KEYS)))
}
