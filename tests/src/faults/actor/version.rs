//! The versions of the services' code that a deploy moves between.

use serde::{Deserialize, Serialize};

/// Which handlers a replica has.
///
/// Several share the pattern of orders. One of them does the work that the history records, and the
/// others succeed at once. So the work is lost if another handler's success is taken for its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// How many handlers the pattern has.
    pub handlers: usize,
    /// The place among them of the one that works.
    pub worker: usize,
    /// Whether the worker has a name. The others are closures without one.
    pub is_named: bool,
    /// Whether billing has the pattern `transfer.reversed`.
    pub handles_reversals: bool,
}

impl Version {
    /// The worker alone.
    pub const PLAIN: Self =
        Self { handlers: 1, worker: 0, is_named: true, handles_reversals: true };
    /// The worker between two other handlers.
    pub const CROWDED: Self = Self { handlers: 3, worker: 1, is_named: false, ..Self::PLAIN };

    /// With another handler before the others.
    pub fn with_handler_added(self) -> Self {
        Self { handlers: self.handlers + 1, worker: self.worker + 1, ..self }
    }

    /// Without the first handler that is not the worker, if there is one.
    pub fn with_handler_removed(self) -> Self {
        Self { handlers: (self.handlers - 1).max(1), worker: self.worker.saturating_sub(1), ..self }
    }

    /// With a name given to the worker, or taken from it.
    pub fn with_handler_renamed(self) -> Self {
        Self { is_named: !self.is_named, ..self }
    }

    /// With the last handler moved to the front.
    pub fn with_handlers_reordered(self) -> Self {
        Self { worker: (self.worker + 1) % self.handlers, ..self }
    }
}
