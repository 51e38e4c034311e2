//! Waiting for the replicas that had a source before this one, where its order is to be kept.
//!
//! A replica that has died holds its entries until its lease ends, and newer ones must not pass them.
//! One that lives renews its lease as soon as it hears of a new replica, which tells the two apart.

use foldhash::HashMap;

/// For each other replica that has pending entries, the end of its lease. It is negative while it stops.
pub(super) type Holders = HashMap<String, i64>;

/// The holders that the first renewal found, and that have shown no sign of going on since.
#[derive(Default)]
pub(super) struct Predecessors(Option<Holders>);

impl Predecessors {
    pub fn observe(&mut self, holders: &Holders) {
        self.0.get_or_insert_with(|| holders.clone()).retain(|replica, first_end| {
            holders.get(replica).is_some_and(|end| end == first_end || *end < 0)
        });
    }

    pub fn are_awaited(&self) -> bool {
        self.0.as_ref().is_some_and(|awaited| !awaited.is_empty())
    }
}
