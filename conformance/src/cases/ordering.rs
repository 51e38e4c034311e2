//! The order of events that share a key.

use std::ops::Range;

use postroad_core::Client;

use super::prelude::*;

const KEYS: u32 = 24;

/// Two subjects take turns, since order holds across a first segment.
async fn emit_keyed(client: &Client, numbers: Range<u32>) {
    let subject = |n: u32| if (n / KEYS).is_multiple_of(2) { EVENT } else { "job.changed" };
    let events = numbers.map(|n| client.emit(subject(n), numbered(n)).key(n % KEYS));
    client.emit_all(events).await.expect("emits are confirmed");
}

/// Takes a moment, and fails now and then.
fn unsteady(journal: &Journal, by: &'static str) -> Router {
    let handler = journal.handler(by, async |run: Run| {
        sleep(millis(u64::from(run.n % 3))).await;
        run.fail_if(run.n.is_multiple_of(23) && run.is_first_attempt())
    });
    Router::new().event("job.*", handler)
}

/// Keys are carried, and keep their order within one replica.
pub mod keys {
    use super::*;

    /// Events that are emitted without waiting for each run in order, across retries.
    pub async fn keep_the_order_of_a_bulk_emit(rig: &Rig) {
        let journal = Journal::default();
        let worker = rig.worker(unsteady(&journal, "worker")).await;
        emit_keyed(&worker.client, 0..2400).await;
        rig.until_handled(&journal, 0..2400).await;
        journal.assert_key_order();
    }

    /// While one key is stuck on retries the others go on, and its dead letter frees it.
    pub async fn hold_up_only_their_own_events(rig: &Rig) {
        let (journal, release) = <(Journal, Journal)>::default();
        let signal = release.clone();
        let stuck_on_the_first = journal.handler("worker", move |run: Run| async move {
            let gives_up = !signal.runs().is_empty();
            run.fail_if(run.n == 0)
                .map_err(|error| if gives_up { error.permanent() } else { error })
        });
        let stuck = stuck_on_the_first.attempts(u32::MAX).backoff(Backoff::fixed(millis(50)));
        let router = on_event(stuck).event("job.signal", release.succeed("signal"));
        let worker = rig.start(WORKER, router, |s| s.concurrency = 2).await;
        let key = Bytes::from_static(b"\xff\0 {key}");
        let client = &worker.client;
        let events = (0..300).map(|n| match client.emit(EVENT, numbered(n)) {
            event if n < 100 => event.key_bytes(key.clone()),
            event if n < 250 => event.key(n),
            event => event,
        });
        client.emit_all(events).await.expect("emits are confirmed");
        rig.until_handled(&journal, 100..300).await;
        let early = journal.numbers(|run| (1..100).contains(&run.n));
        assert!(early.is_empty(), "these overtook an event of their key: {early:?}");

        worker.emit("job.signal", 0..1).await;
        rig.until_handled(&journal, 1..100).await;
        let [letter] = rig.dead_letters(&worker).await;
        assert_eq!((number_in(&letter.envelope), letter.envelope.key), (0, Some(key)));
    }
}

/// Keys keep their order across a service's replicas. It needs `addressing` and `takeover`.
pub mod keys_across_replicas {
    use std::{cell::Cell, collections::BTreeMap};

    use super::*;

    /// Emits keyed events while `changes` runs, and returns how many.
    async fn under_load(client: &Client, changes: impl Future<Output = ()>) -> u32 {
        let is_over = Cell::new(false);
        let load = async {
            let mut sent = 0;
            while !is_over.get() {
                emit_keyed(client, sent..sent + 2 * KEYS).await;
                sent += 2 * KEYS;
                sleep(millis(40)).await;
            }
            sent
        };
        let changes = async {
            changes.await;
            is_over.set(true);
        };
        join(load, changes).await.0
    }

    async fn join_in(rig: &Rig, journal: &Journal, by: &'static str) -> Replica {
        let replica = rig.worker(unsteady(journal, by)).await;
        let has_work = || journal.started_by(by).len() >= KEYS as usize;
        rig.until(&format!("replica {by} has its share of the keys"), has_work).await;
        replica
    }

    /// One replica, then two, one, three and one, under load and with retries.
    pub async fn keep_order_while_scaling(rig: &Rig) {
        let journal = Journal::default();
        let sender = rig.sender().await;
        let sent = under_load(&sender.client, async {
            let a = join_in(rig, &journal, "a").await;
            let b = join_in(rig, &journal, "b").await;
            a.stop().await;
            let (c, _d) = join(join_in(rig, &journal, "c"), join_in(rig, &journal, "d")).await;
            join(b.stop(), c.stop()).await;
        })
        .await;
        rig.until_handled(&journal, 0..sent).await;
        journal.assert_key_order();
    }

    /// A replica gets back the keys that it gave to a sibling, once that one stops.
    pub async fn return_to_a_replica_that_had_them(rig: &Rig) {
        let journal = Journal::default();
        let sender = rig.sender().await;
        let sent = under_load(&sender.client, async {
            join_in(rig, &journal, "staying").await;
            join_in(rig, &journal, "passing").await.stop().await;
        })
        .await;
        emit_keyed(&sender.client, sent..sent + KEYS).await;
        rig.until_handled(&journal, 0..sent + KEYS).await;
        journal.assert_key_order();
    }

    /// Events sent with `to` keep order among themselves while a replica replaces another.
    pub async fn keep_order_when_addressed(rig: &Rig) {
        let journal = Journal::default();
        let (old, sender) = join(rig.worker(unsteady(&journal, "old")), rig.sender()).await;
        let sent = under_load(&sender.client.to(WORKER), async {
            rig.until_started(&journal, 100).await;
            rig.worker(unsteady(&journal, "new")).await;
            rig.until_started(&journal, journal.runs().len() + 400).await;
            old.stop().await;
        })
        .await;
        rig.until_handled(&journal, 0..sent).await;
        journal.assert_key_order();
    }

    /// The replica that takes a key over begins with what the dead one had in hand.
    pub async fn keep_order_through_a_crash(rig: &Rig) {
        let (doomed, survivor) = <(Journal, Journal)>::default();
        let router = |_| Router::new().event("job.*", doomed.hold("doomed"));
        let ((_doomed, freezer), sender) =
            join(rig.start_freezable(WORKER, router, rig.short_lease()), rig.sender()).await;
        emit_keyed(&sender.client, 0..4 * KEYS).await;
        rig.until_started(&doomed, KEYS as usize).await;
        freezer.freeze().await;
        emit_keyed(&sender.client, 4 * KEYS..8 * KEYS).await;
        rig.start(WORKER, unsteady(&survivor, "survivor"), rig.short_lease()).await;
        rig.until_handled(&survivor, 0..8 * KEYS).await;
        let mut firsts = BTreeMap::new();
        for run in survivor.runs() {
            firsts.entry(run.n % KEYS).or_insert(run.n);
        }
        assert!(firsts.iter().all(|(key, n)| key == n), "keys did not resume in order: {firsts:?}");
        survivor.assert_key_order();
    }
}
