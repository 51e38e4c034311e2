//! The handler's work, and the count and checksum of what it saw.

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures::future::join_all;
use tokio::{
    sync::Notify,
    time::{sleep, sleep_until, timeout},
};

use crate::{Order, Result, Settings, Workload, fail, job, usage::Usage};

const SLOW_HANDLER: Duration = Duration::from_millis(10);
const STALLED: Duration = Duration::from_secs(20);

static TALLY: Tally = Tally::new();
static FIRST_HANDLER: OnceLock<Usage> = OnceLock::new();

/// What every contender's event handler does with an order.
pub async fn handle(order: &Order) {
    let settings = &job().settings;
    if let Some(hold) = settings.hold_ms {
        static RELEASE: OnceLock<Instant> = OnceLock::new();
        let release = *RELEASE.get_or_init(|| Instant::now() + Duration::from_millis(hold));
        if FIRST_HANDLER.get().is_none() {
            sleep_until(release.into()).await;
        }
    }
    FIRST_HANDLER.get_or_init(|| Usage::now().unwrap_or_else(|error| fail(error)));
    if settings.workload == Workload::Slow {
        sleep(SLOW_HANDLER).await;
    }
    if let Some(micros) = settings.compute_us {
        let end = Instant::now() + Duration::from_micros(micros);
        while Instant::now() < end {}
    }
    TALLY.record(order);
}

/// [`handle`] for a batch. Slow handlers run together.
pub async fn handle_all<'a>(orders: impl IntoIterator<Item = &'a Order>) {
    if job().settings.workload == Workload::Slow {
        join_all(orders.into_iter().map(handle)).await;
    } else {
        for order in orders {
            handle(order).await;
        }
    }
}

/// What every caller does with its reply.
pub fn handle_reply(request: &Order, reply: &Order) -> Result {
    if reply.id != request.id {
        return Err(format!("the call for order {} got order {}", request.id, reply.id).into());
    }
    TALLY.record(reply);
    Ok(())
}

/// When the first handler began its work.
pub(crate) fn first_handler() -> Option<Usage> {
    FIRST_HANDLER.get().copied()
}

pub(crate) fn tally() -> &'static Tally {
    &TALLY
}

/// A number of handled orders, and the sum of their checksums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    count: u64,
    checksum: u64,
}

impl Totals {
    /// What the handlers see of the orders with these ids.
    pub(crate) fn expected(settings: &Settings, ids: Range<u64>) -> Self {
        let mut order = Order::of_size(settings.payload);
        let services = settings.services.unwrap_or(1);
        let mut totals = Self::default();
        for id in ids.filter(|&id| settings.wants(id)) {
            order.renumber(id);
            totals.count += services;
            totals.checksum += services * order.checksum();
        }
        totals
    }
}

pub(crate) struct Tally {
    count: AtomicU64,
    checksum: AtomicU64,
    awaited: AtomicU64,
    reached: Notify,
}

impl Tally {
    const fn new() -> Self {
        Self {
            count: AtomicU64::new(0),
            checksum: AtomicU64::new(0),
            awaited: AtomicU64::new(0),
            reached: Notify::const_new(),
        }
    }

    fn record(&self, order: &Order) {
        self.checksum.fetch_add(order.checksum(), SeqCst);
        if self.count.fetch_add(1, SeqCst) + 1 == self.awaited.load(SeqCst) {
            self.reached.notify_one();
        }
    }

    /// Waits until as many orders as `expected` are handled, and checks that they are the right ones.
    pub(crate) async fn reach(&self, expected: Totals) -> Result {
        self.awaited.store(expected.count, SeqCst);
        while let seen = self.count.load(SeqCst)
            && seen < expected.count
        {
            let timed_out = timeout(STALLED, self.reached.notified()).await.is_err();
            if timed_out && self.count.load(SeqCst) == seen {
                break;
            }
        }
        let seen = Totals { count: self.count.load(SeqCst), checksum: self.checksum.load(SeqCst) };
        if seen == expected { Ok(()) } else { Err(format!("{seen:?} is not {expected:?}").into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::FIRST_ID;

    async fn accepts_for_three_orders(offsets: &[u64]) -> bool {
        let (tally, mut order) = (Tally::new(), Order::of_size(None));
        for offset in offsets {
            order.renumber(FIRST_ID + offset);
            tally.record(&order);
        }
        tally.reach(Totals::expected(&Settings::default(), FIRST_ID..FIRST_ID + 3)).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn only_each_order_once_passes() {
        assert!(accepts_for_three_orders(&[2, 0, 1]).await);
        assert!(!accepts_for_three_orders(&[0, 1]).await, "a loss");
        assert!(!accepts_for_three_orders(&[0, 1, 2, 2]).await, "a repeat");
        assert!(!accepts_for_three_orders(&[1, 1, 1]).await, "repeats in place of losses");
    }
}
