//! The names of topics and groups.

use postroad_core::{Pattern, SmolStr, Subject};

/// What a topic is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// The events of one first segment.
    Events(SmolStr),
    Inbox(SmolStr),
    HandOver(SmolStr, Pattern),
    /// The calls to one subject, for any service or for the named one.
    Requests(Subject, Option<SmolStr>),
    Replies(SmolStr),
    DeadLetters(SmolStr),
    /// The dead letters of all of an Asena fleet's services.
    FleetLetters,
    Routes(SmolStr),
    /// Which group reads each request subject.
    Homes,
    /// A topic of the namespace that is known only by its name, and never created.
    Named(SmolStr),
    External(SmolStr),
}

/// The names within one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// Ends in a dot.
    prefix: String,
    /// The prefix of an Asena fleet, whose topics stand in for some of ours.
    fleet: Option<String>,
}

impl Names {
    pub fn new(namespace: &str) -> Self {
        Self { prefix: format!("{}.", part(namespace)), fleet: None }
    }

    /// Our own topics are then apart from the native format's, and from another fleet's.
    pub fn in_fleet(namespace: &str, prefix: &str) -> Self {
        let own = format!("{}.asena.{}.", part(namespace), part(prefix));
        Self { prefix: own, fleet: Some(prefix.into()) }
    }

    /// Where the events of a first segment are, or in a fleet those of every segment.
    pub fn events(&self, first_segment: Option<&str>) -> Option<Place> {
        self.fleet
            .as_ref()
            .map(|_| "(fleet)")
            .or(first_segment)
            .map(|name| Place::Events(name.into()))
    }

    /// Where the dead letters of `service` are written.
    pub fn dead_letters(&self, service: &str) -> Place {
        if self.fleet.is_some() { Place::FleetLetters } else { Place::DeadLetters(service.into()) }
    }

    /// Where `service` takes the calls to `subject`.
    pub fn served_requests(&self, subject: &Subject, service: &SmolStr) -> Vec<Place> {
        let addressed = self.fleet.is_none().then(|| Some(service.clone()));
        [None].into_iter().chain(addressed).map(|to| Place::Requests(subject.clone(), to)).collect()
    }

    pub fn topic(&self, place: &Place) -> SmolStr {
        match (&self.fleet, place) {
            (Some(fleet), Place::Events(_)) => format!("{fleet}.evt").into(),
            (Some(fleet), Place::Requests(subject, _)) => format!("{fleet}.req.{subject}").into(),
            (Some(fleet), Place::Replies(_)) => format!("{fleet}.reply").into(),
            (Some(fleet), Place::FleetLetters) => format!("{fleet}.dlq").into(),
            _ => self.own_topic(place),
        }
    }

    fn own_topic(&self, place: &Place) -> SmolStr {
        let (kind, rest) = match place {
            Place::FleetLetters => ("dead", "fleet".into()),
            Place::Events(segment) => ("event", part(segment)),
            Place::Inbox(service) => ("inbox", part(service)),
            Place::HandOver(service, pattern) => {
                ("handover", format!("{}.{}", part(service), last_part(pattern.as_str())))
            }
            Place::Requests(subject, None) => ("call", last_part(subject)),
            Place::Requests(subject, Some(service)) => {
                ("call-to", format!("{}.{}", part(service), last_part(subject)))
            }
            Place::Replies(service) => ("reply", part(service)),
            Place::DeadLetters(service) => ("dead", part(service)),
            Place::Routes(service) => ("routes", part(service)),
            Place::Homes => ("homes", "calls".into()),
            Place::Named(name) | Place::External(name) => return name.clone(),
        };
        self.join(kind, &rest).into()
    }

    /// A topic that never exists, to ask the broker about as a sign of life.
    pub fn ping(&self) -> String {
        self.join("ping", "none")
    }

    pub fn service_group(&self, service: &str) -> String {
        match &self.fleet {
            Some(fleet) => format!("{fleet}.{service}"),
            None => self.join("service", &part(service)),
        }
    }

    pub fn hand_over_group(&self, service: &str) -> String {
        self.join("handover", &part(service))
    }

    /// The group of the subjects whose [home](crate::homes) is `service`.
    pub fn request_group(&self, service: &str) -> String {
        self.join("calls", &part(service))
    }

    /// librdkafka wants a group's name even of a reader that joins none.
    pub fn no_group(&self) -> String {
        self.join("reader", "none")
    }

    /// Whether a topic or group is one that this namespace would make.
    pub fn owns(&self, name: &str) -> bool {
        const KINDS: [&str; 11] = [
            "event", "inbox", "handover", "call", "call-to", "reply", "dead", "routes", "service",
            "calls", "homes",
        ];
        KINDS.iter().any(|kind| self.rest(kind, name).is_some())
    }

    /// The first segment that an event topic is for, as its name spells it.
    pub fn segment_of<'a>(&self, topic: &'a str) -> Option<&'a str> {
        self.rest("event", topic)
    }

    /// If `topic` is a service's inbox, the name of that service's routes.
    pub fn routes_beside(&self, topic: &str) -> Option<SmolStr> {
        Some(self.join("routes", self.rest("inbox", topic)?).into())
    }

    pub fn is_routes(&self, topic: &str) -> bool {
        self.rest("routes", topic).is_some()
    }

    pub fn is_replies(&self, topic: &str) -> bool {
        self.rest("reply", topic).is_some() && is_topic_name(topic)
    }

    /// Whether a topic is of no use without `service`. Its dead letters are.
    pub fn is_only_for(&self, service: &str, topic: &str) -> bool {
        let service = part(service);
        ["inbox", "handover", "call-to", "reply", "routes"]
            .iter()
            .filter_map(|kind| self.rest(kind, topic)?.split('.').next())
            .any(|owner| owner == service)
    }

    fn join(&self, kind: &str, rest: &str) -> String {
        format!("{}{kind}.{rest}", self.prefix)
    }

    fn rest<'a>(&self, kind: &str, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.prefix)?.strip_prefix(kind)?.strip_prefix('.')
    }
}

pub(crate) fn is_topic_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=249).contains(&name.len()) && name.bytes().all(allowed)
}

fn part(text: &str) -> String {
    spell(text, 64, "-")
}

fn last_part(text: &str) -> String {
    spell(text, 100, "-.")
}

/// `text` itself if it is plain, and otherwise a readable stem and a hash.
///
/// `_` is not plain, because Kafka takes `a_b` and `a.b` for one name.
fn spell(text: &str, longest: usize, punctuation: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if text.len() <= longest && text.chars().all(is_plain) && !text.contains("--") {
        return text.into();
    }
    let stem: String =
        text.chars().take(48).map(|c| if is_plain(c) || c == '_' { c } else { '-' }).collect();
    format!("{stem}--{:016x}", stable_hash(text))
}

/// 64-bit FNV-1a, which every version and language computes alike.
pub(crate) fn stable_hash(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(namespace: &str, subject: &str, service: Option<&str>) -> SmolStr {
        let place = Place::Requests(subject.parse().unwrap(), service.map(SmolStr::new));
        Names::new(namespace).topic(&place)
    }

    #[test]
    fn plain_names_stay_readable() {
        assert_eq!(call("shop", "order.create", None), "shop.call.order.create");
        assert_eq!(call("shop", "ping", Some("mail-2")), "shop.call-to.mail-2.ping");
        assert_eq!(stable_hash("a"), 0xaf63_dc4c_8601_ec8c);
    }

    #[test]
    fn names_that_kafka_would_refuse_or_confuse_are_valid_and_distinct() {
        let long = |tail: &str| format!("{}{tail}", "x".repeat(199));
        let wide = "n_".repeat(32);
        let names = [
            call("a", "b.c", None),
            call("a", "b_c", None),
            call("a", "b/c", None),
            call("a", "bäc", None),
            call("a", "call.c", None),
            call("a.call", "c", None),
            call("a", "c", Some("s.b")),
            call("a", "b.c", Some("s")),
            call(&wide, &long("1"), Some(&wide)),
            call(&wide, &long("2"), Some(&wide)),
            call(&wide, &"x".repeat(100), Some(&wide)),
        ];
        assert!(names.iter().all(|name| is_topic_name(name)), "{names:?}");
        let as_kafka_compares: std::collections::BTreeSet<_> =
            names.iter().map(|name| name.replace('_', ".")).collect();
        assert_eq!(as_kafka_compares.len(), names.len());
    }

    #[test]
    fn a_namespace_does_not_own_a_longer_one() {
        assert!(Names::new("a").owns(&call("a", "x", None)));
        assert!(!Names::new("a").owns(&call("a.call", "x", None)));
        assert!(!Names::new("a").owns("a.ledger"));
    }
}
