//! What the cases hold a transport to.

use std::fmt;

macro_rules! guarantees {
    ($($name:ident = $number:literal: $text:literal,)*) => {
        /// One of Postroad's delivery guarantees.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Guarantee {
            $(#[doc = $text] $name,)*
            /// Messages arrive as they were sent, and are valid on every transport alike.
            Fidelity,
            /// The operations for people report and change what they say.
            Operations,
        }

        impl fmt::Display for Guarantee {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => concat!("guarantee ", $number, ": ", $text),)*
                    Self::Fidelity => "the rule that messages arrive as they were sent.",
                    Self::Operations => "the contract of `Operations`.",
                })
            }
        }
    };
}

guarantees! {
    Delivery = 1: "Each subscribed service gets a confirmed event, and its replicas share the work.",
    StableId = 2: "The sender makes the message id, and it stays the same.",
    Retry = 3: "A failed event is retried, and is settled only once handled or a dead letter.",
    Takeover = 4: "Work held by a dead replica is taken over, and work held by a live one never is.",
    Poison = 5: "A message that kills its process ends as a dead letter; its neighbours do not.",
    KeyOrder = 6: "Events with one key are handled one at a time, in order, while others go on.",
    History = 7: "A first start reads the history, and nothing unhandled is trimmed.",
    RollingDeploy = 8: "Neither a rolling deploy nor a rollback loses anything.",
    Calls = 9: "A call runs on one replica, only while its caller waits, and gets its own answer.",
    Isolation = 10: "Slow events never delay calls, and a full request route never starves another.",
    BoundedMemory = 11: "The backlog stays in the broker.",
    Recovery = 12: "Every loop recovers by itself, and ready means that all works now.",
    CleanStop = 13: "A clean stop loses nothing and repeats nothing that had finished.",
    NoIdleConsumer = 14: "With no handlers, `listen` starts no consumer and creates no group.",
    NoLeftovers = 15: "Nothing is left behind.",
    Secrets = 16: "Secrets stay out of errors and health output.",
    HonestHealth = 17: "No user code ends a task, and work that cannot go on is named.",
    Waiting = 20: "Waiting is not failing.",
}

/// A failed case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Breach {
    /// What the case checks.
    pub guarantee: Guarantee,
    /// What it saw.
    pub evidence: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the transport broke {}\n{}", self.guarantee, self.evidence)
    }
}

impl std::error::Error for Breach {}
