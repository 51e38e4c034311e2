//! The names of an Asena fleet's streams.

use postroad_core::Subject;

use crate::names::{Keyspace, Namespace, Topic, TopicKeys, WithoutSubscriber};

pub(super) struct AsenaKeys {
    pub namespace: Namespace,
    pub prefix: String,
}

impl Keyspace for AsenaKeys {
    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    fn topic(&self, topic: &Topic) -> TopicKeys {
        let keys = self.namespace.topic(topic);
        match topic {
            Topic::AllEvents => keys.with_stream(format!("{}:evt", self.prefix)),
            _ => keys,
        }
    }

    fn requests(&self, subject: &Subject, _: Option<&str>) -> String {
        format!("{}:req:{subject}", self.prefix)
    }

    fn replies(&self, address: &str) -> String {
        address.into()
    }

    fn dead_letters(&self, _: &str) -> String {
        format!("{}:dlq", self.prefix)
    }

    fn is_trimmed_by_others(&self, topic: &Topic) -> bool {
        *topic == Topic::AllEvents
    }

    fn without_subscriber(&self, topic: &Topic) -> WithoutSubscriber {
        match topic {
            Topic::AllEvents => WithoutSubscriber::UsualHistory,
            _ => WithoutSubscriber::LargeBacklog,
        }
    }
}
