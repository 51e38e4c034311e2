//! What a transport keeps, removes and shows.

use super::prelude::*;

/// Nothing piles up on the broker. It needs [`Leftovers`](crate::Leftovers).
pub mod leftovers {
    use postroad_core::transport::Subscriptions;

    use super::*;

    /// Twenty replicas start, emit, call and stop.
    pub async fn do_not_come_from_restarts(rig: &Rig, broker: &dyn crate::Leftovers) {
        let journal = Journal::default();
        let router = on_event(journal.succeed("event")).request(CALL, journal.succeed("call"));
        let mut groups_at_first = None;
        for round in 0..5 {
            let replicas = join_all((0..4).map(|_| rig.worker(router.clone()))).await;
            for (n, replica) in (round * 4..).zip(&replicas) {
                replica.emit(EVENT, n..n + 1).await;
                replica.assert_answered(CALL, 100 + n).await;
            }
            rig.until_handled(&journal, 0..round * 4 + 4).await;
            join_all(replicas.iter().map(Replica::stop)).await;
            let groups = broker.groups(&rig.namespace).await;
            let at_first = *groups_at_first.get_or_insert(groups.len());
            assert!(groups.len() <= at_first, "restarts add groups: {groups:?}");
        }
        rig.eventually("nothing is left", async || {
            let left = broker.leftovers(&rig.namespace).await;
            if left.is_empty() { Ok(()) } else { Err(left) }
        })
        .await;
    }

    /// A replica with no handlers listens and emits, and no group appears.
    pub async fn do_not_come_from_listening_to_nothing(rig: &Rig, broker: &dyn crate::Leftovers) {
        let sender = rig.sender().await;
        let listening = sender.outlet.transport().listen(Subscriptions::default()).await;
        let _deliveries = listening.expect("listening to nothing works");
        sender.emit(EVENT, 0..1).await;
        rig.quiet().await;
        assert_eq!(broker.groups(&rig.namespace).await, [""; 0]);
    }
}

/// The transport trims its history. It needs [`SmallHistory`](crate::SmallHistory) and `fan_out`.
pub mod trimming {
    use super::*;
    use crate::SmallHistory;

    /// A service is down while ten times the history is emitted. It gets all, and then that goes.
    pub async fn spares_what_a_stopped_service_has_not_read(rig: &Rig, broker: &dyn SmallHistory) {
        fall_behind(rig, broker, EVENT).await;
    }

    /// The same for a pattern that begins with `*`, and a first segment that is new to it.
    pub async fn spares_a_first_segment_that_it_has_never_seen(
        rig: &Rig,
        broker: &dyn SmallHistory,
    ) {
        fall_behind(rig, broker, "*.added").await;
    }

    async fn fall_behind(rig: &Rig, broker: &dyn SmallHistory, pattern: &str) {
        let history = broker.history();
        let (late, prompt) = <(Journal, Journal)>::default();
        let router = Router::new().event(pattern, late.succeed("late"));
        rig.worker(router.clone()).await.stop().await;
        let other = rig.start("other", on_event(prompt.succeed("prompt")), |_| {}).await;
        for round in 0..10 {
            let numbers = round * history..(round + 1) * history;
            other.emit(EVENT, numbers.clone()).await;
            rig.until_handled(&prompt, numbers).await;
        }
        rig.quiet().await;
        rig.worker(router).await;
        rig.until_handled(&late, 0..10 * history).await;
        rig.eventually("the history shrinks", async || {
            // Trimming may ride on writes.
            other.emit(EVENT, 0..1).await;
            let stored = broker.stored(&rig.namespace, "job").await;
            if stored <= 3 * history { Ok(()) } else { Err(stored) }
        })
        .await;
    }
}

/// The broker forgets idle readers. It needs [`IdleExpiry`](crate::IdleExpiry).
pub mod idle_expiry {
    use super::*;

    /// A service that was stopped for that long goes on where it was: it misses and repeats nothing.
    pub async fn keeps_a_services_position(rig: &Rig, broker: &dyn crate::IdleExpiry) {
        let journal = Journal::default();
        let router = on_event(journal.succeed("worker"));
        let (first, sender) = join(rig.worker(router.clone()), rig.sender()).await;
        sender.emit(EVENT, 0..30).await;
        rig.until_handled(&journal, 0..30).await;
        first.stop().await;
        sender.emit(EVENT, 30..60).await;
        broker.expire_idle_state(&rig.namespace, WORKER).await;
        rig.worker(router).await;
        rig.until_handled(&journal, 0..60).await;
        rig.quiet().await;
        journal.assert_no_repeats();
    }
}

/// The transport logs in with a password. It needs [`Secrets`](crate::Secrets).
pub mod secrets {
    use postroad_core::transport::Identity;

    use super::*;

    /// A start that fails does not show the password.
    pub async fn stay_out_of_errors_and_health(rig: &Rig, broker: &dyn crate::Secrets) {
        const PASSWORD: &str = "open-sesame-7291";
        let transport = broker.with_wrong_password(PASSWORD);
        let mut settings = rig.settings();
        settings.publish_timeout = 2 * rig.timings.lease;
        let identity = Identity::new(WORKER, settings).expect("the settings are valid");
        let started = rig.in_time("the start fails", transport.init(&identity)).await;
        let error = started.expect_err("a wrong password fails the start");
        let health = transport.health();
        assert!(!health.is_ready(), "a transport that never connected is ready");
        let shown = format!("{error:?} {health:?}");
        assert!(!shown.contains(PASSWORD), "the password shows: {shown}");
    }
}
