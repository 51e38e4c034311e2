//! The names of a BunSane fleet's streams.

use postroad_core::Subject;

use crate::names::{Keyspace, Namespace, Topic, TopicKeys, WithoutSubscriber};

pub(super) const REPLY_PREFIX: &str = "rpc:responses:";

pub(super) struct BunSaneKeys {
    pub namespace: Namespace,
    pub prefix: String,
}

impl Keyspace for BunSaneKeys {
    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    fn topic(&self, topic: &Topic) -> TopicKeys {
        let keys = self.namespace.topic(topic);
        match topic {
            Topic::Inbox(app) => keys.with_stream(format!("{}{app}", self.prefix)),
            _ => keys,
        }
    }

    fn requests(&self, _: &Subject, app: Option<&str>) -> String {
        [&self.prefix, app.unwrap_or_default()].concat()
    }

    fn replies(&self, address: &str) -> String {
        address.into()
    }

    fn dead_letters(&self, app: &str) -> String {
        format!("{}{app}:dlq", self.prefix)
    }

    fn may_expire(&self, key: &str) -> bool {
        key.starts_with(REPLY_PREFIX) || self.namespace.is_for_calls(key)
    }

    fn is_trimmed_by_others(&self, topic: &Topic) -> bool {
        matches!(topic, Topic::Inbox(_))
    }

    fn without_subscriber(&self, topic: &Topic) -> WithoutSubscriber {
        match topic {
            // BunSane trims no inbox, so those of its apps are left as they are.
            Topic::Inbox(_) => WithoutSubscriber::Untrimmed,
            _ => WithoutSubscriber::LargeBacklog,
        }
    }
}
