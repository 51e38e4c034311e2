//! The names of topics and groups.

use postroad_core::{Pattern, SmolStr, Subject, transport::stable_hash};

/// What a topic is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// The events of one first segment.
    Events(SmolStr),
    /// The events that are sent to one service.
    Inbox(SmolStr),
    /// The events that a service has set aside for those of its replicas that have this pattern.
    HandOver(SmolStr, Pattern),
    /// The calls to one service, whatever their subject.
    ServiceRequests(SmolStr),
    /// The calls to one subject: those that any of several services may answer, or those that the
    /// named service has handed over.
    Requests(Subject, Option<SmolStr>),
    /// The same topic, for a caller that knows of no responder. It is not created, since its absence
    /// shows that there is none.
    ExistingRequests(Subject, Option<SmolStr>),
    Replies(SmolStr),
    DeadLetters(SmolStr),
    /// The dead letters of all services, in a format that keeps them together.
    SharedDeadLetters,
    /// A service's [registry](crate::registry).
    Routes(SmolStr),
    /// The namespace's [store](crate::store).
    Store,
    /// Which service's group reads each subject that several services answer.
    RequestOwners,
    /// A topic of the namespace that is known only by its name, and never created.
    Named(SmolStr),
    External(SmolStr),
}

impl Place {
    pub fn is_for_requests(&self) -> bool {
        matches!(self, Self::ServiceRequests(_) | Self::Requests(..) | Self::ExistingRequests(..))
    }
}

/// The names within one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// Ends in a dot.
    prefix: String,
}

impl Names {
    pub fn new(namespace: &str) -> Self {
        Self::nested(&[namespace])
    }

    /// The names within a namespace that has several levels.
    pub fn nested(levels: &[&str]) -> Self {
        Self { prefix: levels.iter().map(|level| part(level) + ".").collect() }
    }

    /// Use [`Format::topic`](crate::format::Format::topic), which may choose another name.
    pub fn native_topic(&self, place: &Place) -> SmolStr {
        let (kind, rest) = match place {
            Place::SharedDeadLetters => ("dead", "fleet".into()),
            Place::Events(segment) => ("event", part(segment)),
            Place::Inbox(service) => ("inbox", part(service)),
            Place::HandOver(service, pattern) => {
                ("handover", format!("{}.{}", part(service), last_part(pattern.as_str())))
            }
            Place::ServiceRequests(service) => ("requests", part(service)),
            Place::Requests(subject, None) | Place::ExistingRequests(subject, None) => {
                ("call", last_part(subject))
            }
            Place::Requests(subject, Some(service))
            | Place::ExistingRequests(subject, Some(service)) => {
                ("call-to", format!("{}.{}", part(service), last_part(subject)))
            }
            Place::Replies(service) => ("reply", part(service)),
            Place::DeadLetters(service) => ("dead", part(service)),
            Place::Routes(service) => ("routes", part(service)),
            Place::Store => return format!("{}store", self.prefix).into(),
            Place::RequestOwners => ("homes", "calls".into()),
            Place::Named(name) | Place::External(name) => return name.clone(),
        };
        self.join(kind, &rest).into()
    }

    /// A topic that never exists, to ask the broker about as a sign of life.
    pub fn ping(&self) -> String {
        self.join("ping", "none")
    }

    /// Use [`Format::service_group`](crate::format::Format::service_group), which may choose another name.
    pub fn native_service_group(&self, service: &str) -> String {
        self.join("service", &part(service))
    }

    pub fn hand_over_group(&self, service: &str) -> String {
        self.join("handover", &part(service))
    }

    /// The group that reads the service's one topic of calls.
    pub fn request_group(&self, service: &str) -> String {
        self.join("requests", &part(service))
    }

    /// The group that reads the topics of single subjects that `service` [owns](crate::request_owners)
    /// or has handed calls over to.
    pub fn subjects_group(&self, service: &str) -> String {
        self.join("calls", &part(service))
    }

    /// librdkafka wants a group's name even of a reader that joins none.
    pub fn no_group(&self) -> String {
        self.join("reader", "none")
    }

    /// Whether a topic or group is one that this namespace would make.
    pub fn owns(&self, name: &str) -> bool {
        const KINDS: [&str; 12] = [
            "event", "inbox", "handover", "call", "call-to", "reply", "dead", "routes", "service",
            "calls", "homes", "requests",
        ];
        KINDS.iter().any(|kind| self.rest(kind, name).is_some())
            || name == self.native_topic(&Place::Store)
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

    /// Whether a topic is of no use without `service`. Its dead letters still have a use.
    pub fn is_only_for(&self, service: &str, topic: &str) -> bool {
        let service = part(service);
        ["inbox", "handover", "requests", "call-to", "reply", "routes"]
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
    format!("{stem}--{:016x}", stable_hash(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(namespace: &str, subject: &str, service: Option<&str>) -> SmolStr {
        let place = Place::Requests(subject.parse().unwrap(), service.map(SmolStr::new));
        Names::new(namespace).native_topic(&place)
    }

    #[test]
    fn plain_names_stay_readable() {
        assert_eq!(call("shop", "order.create", None), "shop.call.order.create");
        assert_eq!(call("shop", "ping", Some("mail-2")), "shop.call-to.mail-2.ping");
        assert_eq!(stable_hash(b"a"), 0xaf63_dc4c_8601_ec8c);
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
