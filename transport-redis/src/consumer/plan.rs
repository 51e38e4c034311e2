//! What a transport has its consumer read.

use std::{sync::Arc, time::Duration};

use postroad_core::SmolStr;
use tokio::sync::Notify;

use super::stream::Source;
use crate::names::Topic;

pub(crate) struct ReadPlan {
    /// The topics that the patterns name. The service's inbox is read too, and so is each topic on
    /// record that a pattern reaches.
    pub topics: Vec<Topic>,
    pub source_of: Box<dyn Fn(Topic) -> Source + Send + Sync>,
    pub requests: Vec<Source>,
    /// The group through which `requests` are read.
    pub request_group: SmolStr,
    /// The time after which others may take this replica's entries, unless it has renewed its hold.
    pub renew_within: Duration,
    /// A format that queues events itself notifies this when it has room for more.
    pub room_freed: Arc<Notify>,
}

impl ReadPlan {
    /// A dead replica's work moves to another within a lease and this time.
    pub(super) fn renewal_interval(&self) -> Duration {
        self.renew_within / 4
    }
}
