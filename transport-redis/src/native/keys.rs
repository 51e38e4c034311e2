//! The native format's keys, which are all in the app's namespace.

use postroad_core::Subject;

use crate::names::{Keyspace, Namespace, Topic, TopicKeys, escaped};

/// The one group on a request stream, whichever services answer.
pub(super) const RESPONDERS: &str = "responders";

pub(super) struct NativeKeys(pub Namespace);

impl Keyspace for NativeKeys {
    fn namespace(&self) -> &Namespace {
        &self.0
    }

    fn topic(&self, topic: &Topic) -> TopicKeys {
        self.0.topic(topic)
    }

    fn requests(&self, subject: &Subject, target: Option<&str>) -> String {
        let stream = format!("{}:{}", self.0.calls(subject).stream(), escaped(subject));
        match target {
            Some(service) => format!("{stream}:to:{}", escaped(service)),
            None => stream,
        }
    }

    fn replies(&self, replica: &str) -> String {
        format!("{}:replies:{replica}", self.0)
    }

    fn dead_letters(&self, service: &str) -> String {
        format!("{}:dead:{{{}}}", self.0, escaped(service))
    }

    fn request_group(&self) -> Option<&'static str> {
        Some(RESPONDERS)
    }
}
