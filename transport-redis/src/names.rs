//! Every key that the transport uses.

use std::{
    borrow::Cow,
    fmt::{self, Display},
};

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use postroad_core::{Envelope, Pattern, SmolStr, Subject};

use crate::dialect::{BUNSANE_REPLIES, Dialect, System};

/// The one group on a request stream, whichever services answer.
const RESPONDERS: &str = "responders";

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
    /// All the events of an Asena fleet.
    Fleet,
}

impl Family {
    /// Reads what `Display` writes, which is the family's field in the registry.
    pub fn parse(field: &str) -> Option<Self> {
        Some(match field.split(' ').collect::<Vec<_>>()[..] {
            ["events", segment] => Self::Segment(segment.into()),
            ["inbox", service] => Self::Inbox(service.into()),
            ["handover", service, pattern] => Self::HandOver(service.into(), pattern.parse().ok()?),
            ["fleet"] => Self::Fleet,
            _ => return None,
        })
    }

    /// The one service that reads the family, if it is a service's own.
    pub fn owner(&self) -> Option<&SmolStr> {
        match self {
            Self::Inbox(service) | Self::HandOver(service, _) => Some(service),
            Self::Segment(_) | Self::Fleet => None,
        }
    }

    /// Its name for people.
    pub fn label(&self) -> String {
        match self {
            Self::Segment(segment) => segment.to_string(),
            Self::Inbox(_) => "(inbox)".into(),
            Self::HandOver(_, pattern) => format!("(hand-over {pattern})"),
            Self::Fleet => "(fleet)".into(),
        }
    }

    /// The Cluster slot of its keys.
    pub fn slot(&self) -> u16 {
        match self {
            Self::Segment(tag) | Self::Inbox(tag) | Self::HandOver(tag, _) => slot_of_tag(tag),
            // A dialect does not run on a cluster.
            Self::Fleet => 0,
        }
    }

    /// Whether a replica of `service` with these patterns reads the family.
    pub fn is_read_by(&self, service: &str, patterns: &[Pattern]) -> bool {
        match self {
            Self::Segment(segment) => patterns.iter().any(|pattern| pattern.reaches(segment)),
            Self::Inbox(owner) => owner == service,
            Self::HandOver(owner, pattern) => owner == service && patterns.contains(pattern),
            Self::Fleet => !patterns.is_empty(),
        }
    }
}

impl Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(segment) => write!(f, "events {segment}"),
            Self::Inbox(service) => write!(f, "inbox {service}"),
            Self::HandOver(service, pattern) => write!(f, "handover {service} {pattern}"),
            Self::Fleet => f.write_str("fleet"),
        }
    }
}

/// The keys around one stream of events, or around the request streams of one first segment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FamilyKeys {
    /// Begins the key of each record, and is that of a native stream.
    base: String,
    /// A dialect's stream, which TypeScript services use too.
    foreign: Option<String>,
}

impl FamilyKeys {
    /// The stream of events that have no key.
    pub fn stream(&self) -> &str {
        self.foreign.as_ref().unwrap_or(&self.base)
    }

    pub fn is_foreign(&self) -> bool {
        self.foreign.is_some()
    }

    /// The count is in the name, so that a writer with a stale one finds no stream.
    pub fn shard(&self, shard: u16, of: u16) -> String {
        format!("{}:{shard}of{of}", self.base)
    }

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

/// The keys of one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    namespace: String,
    /// With the fleet's prefix.
    dialect: Option<(System, String)>,
}

impl Names {
    /// In a dialect our records are apart from the native format's, and from another fleet's.
    pub fn new(namespace: &str, dialect: Option<&Dialect>) -> Self {
        let Some(Dialect { system, prefix, .. }) = dialect else {
            return Self { namespace: namespace.into(), dialect: None };
        };
        let name = format!("{system:?}").to_ascii_lowercase();
        Self {
            namespace: format!(
                "{namespace}:{name}:{}",
                utf8_percent_encode(prefix, NON_ALPHANUMERIC)
            ),
            dialect: Some((*system, prefix.clone())),
        }
    }

    pub fn family_of(&self, event: &Envelope) -> Family {
        match (&event.target, &self.dialect) {
            (Some(service), _) => Family::Inbox(service.clone()),
            (None, None) => Family::Segment(event.subject.first_segment().into()),
            (None, Some(_)) => Family::Fleet,
        }
    }

    /// The families that `patterns` name. Others may be known from the registry.
    pub fn families_for(&self, patterns: &[Pattern]) -> Vec<Family> {
        let segments = patterns.iter().filter_map(Pattern::first_segment);
        match &self.dialect {
            None => segments.map(|segment| Family::Segment(segment.into())).collect(),
            Some((System::Asena, _)) if !patterns.is_empty() => vec![Family::Fleet],
            Some(_) => Vec::new(),
        }
    }

    /// The group through which `service` reads requests.
    pub fn responders<'a>(&self, service: &'a str) -> &'a str {
        if self.dialect.is_some() { service } else { RESPONDERS }
    }

    /// Matches every key of the namespace and no other: a namespace holds no `:` or glob character.
    pub fn glob(&self) -> String {
        format!("{}:*", self.namespace)
    }

    pub fn family(&self, family: &Family) -> FamilyKeys {
        let namespace = &self.namespace;
        let foreign = match (&self.dialect, family) {
            (Some((System::BunSane, prefix)), Family::Inbox(app)) => Some(format!("{prefix}{app}")),
            (Some((System::Asena, prefix)), Family::Fleet) => Some(format!("{prefix}:evt")),
            _ => None,
        };
        let base = match family {
            Family::Fleet => format!("{namespace}:fleet"),
            Family::Segment(segment) => format!("{namespace}:events:{{{}}}", escaped(segment)),
            Family::Inbox(service) => format!("{namespace}:inbox:{{{}}}", escaped(service)),
            Family::HandOver(service, pattern) => {
                format!("{namespace}:handover:{{{service}}}:{}", escaped(pattern.as_str()))
            }
        };
        FamilyKeys { base, foreign }
    }

    pub fn calls(&self, subject: &Subject) -> FamilyKeys {
        let base = format!("{}:calls:{{{}}}", self.namespace, escaped(subject.first_segment()));
        FamilyKeys { base, foreign: self.dialect.as_ref().map(|_| self.requests(subject, None)) }
    }

    pub fn requests(&self, subject: &Subject, target: Option<&str>) -> String {
        let stream = match &self.dialect {
            None => format!("{}:{}", self.calls(subject).base, escaped(subject)),
            Some((System::Asena, prefix)) => return format!("{prefix}:req:{subject}"),
            Some((System::BunSane, prefix)) => {
                return [prefix, target.unwrap_or_default()].concat();
            }
        };
        match target {
            Some(service) => format!("{stream}:to:{}", escaped(service)),
            None => stream,
        }
    }

    /// The streams on which `service` takes the calls to `subject`, besides its inbox.
    pub fn served_requests(&self, subject: &Subject, service: &str) -> Vec<String> {
        let targets: &[_] = match &self.dialect {
            None => &[None, Some(service)],
            Some((System::Asena, _)) => &[None],
            Some((System::BunSane, _)) => &[],
        };
        targets.iter().map(|&target| self.requests(subject, target)).collect()
    }

    /// The key for a request's reply address, which in a dialect is the key itself.
    pub fn replies(&self, replica: &str) -> String {
        match self.dialect {
            None => format!("{}:replies:{replica}", self.namespace),
            Some(_) => replica.into(),
        }
    }

    /// Whether `key` is a request stream, a reply stream, or a record beside them.
    pub fn is_for_calls(&self, key: &str) -> bool {
        let own = key.strip_prefix(&self.namespace).unwrap_or_default();
        let is_bunsane = matches!(self.dialect, Some((System::BunSane, _)));
        own.starts_with(":calls:")
            || own.starts_with(":replies:")
            || is_bunsane && key.starts_with(BUNSANE_REPLIES)
    }

    pub fn dead_letters(&self, service: &str) -> String {
        match &self.dialect {
            None => format!("{}:dead:{{{}}}", self.namespace, escaped(service)),
            Some((System::BunSane, prefix)) => format!("{prefix}{service}:dlq"),
            Some((System::Asena, prefix)) => format!("{prefix}:dlq"),
        }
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

/// The Cluster slot of the keys whose hash tag is this first segment or service.
pub(crate) fn slot_of_tag(name: &str) -> u16 {
    slot_of(&Cow::from(utf8_percent_encode(name, ESCAPED)))
}

fn crc16(bytes: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(bytes)
}
