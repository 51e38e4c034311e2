//! The checker names each fault that is planted in the history of a real run.

use std::sync::LazyLock;

use postroad_tests::faults::{
    BrokerKind, Checker, Fault, Plan, Violation,
    actor::Role,
    history::{ActorId, End, Entry, Fact, Kind, Millis, Tag},
    run,
};

/// A run with no faults, which passes.
static CLEAN: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let broker = BrokerKind::Redis;
    let plan = Plan {
        broker,
        seed: 1,
        faults: 0,
        events: 3000,
        rate: 1500,
        lease: Some(10_000),
        pause: 100,
        only: Vec::new(),
    };
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let (report, stage) = runtime.block_on(run(crate::PROGRAM.as_ref(), &plan));
    assert!(report.violations.is_empty(), "{report}");
    stage.history().collect()
});

fn replicas_of(service: Role) -> Vec<ActorId> {
    let replicas = CLEAN.iter().filter_map(|entry| match entry.fact {
        Fact::Spawned(id, role) if role == service => Some(id),
        _ => None,
    });
    replicas.collect()
}

fn position(fact: Fact) -> usize {
    CLEAN.iter().position(|entry| entry.fact == fact).expect("the fact is in the history")
}

/// The lines of a replica of shipping that start and end its runs of `tag`.
fn runs(tag: Tag) -> Vec<usize> {
    let shipping = replicas_of(Role::Shipping);
    let is_run = |entry: &Entry| {
        shipping.contains(&entry.actor)
            && matches!(entry.fact, Fact::Started(of, _) | Fact::Ended(of, _) if of == tag)
    };
    (0..CLEAN.len()).filter(|&line| is_run(&CLEAN[line])).collect()
}

/// Two confirmed neighbours in a lane, each of which shipping handled in one run.
fn neighbours(kind: Kind) -> [Tag; 2] {
    let is_plain = |tag: Tag| {
        CLEAN.iter().any(|entry| entry.fact == Fact::Confirmed(tag))
            && matches!(runs(tag)[..], [_, end] if CLEAN[end].fact == Fact::Ended(tag, End::Handled))
    };
    let mut pairs = CLEAN.iter().filter_map(|entry| match entry.fact {
        Fact::Confirmed(tag) if tag.kind() == kind => Some([tag, tag.after(1)]),
        _ => None,
    });
    pairs.find(|pair| pair.iter().copied().all(is_plain)).expect("two plain events")
}

fn violations_after(plant: impl FnOnce(&mut Vec<Entry>)) -> Vec<Violation> {
    let mut history = CLEAN.clone();
    plant(&mut history);
    Checker::check(history).violations
}

#[test]
fn a_loss_in_one_service() {
    for kind in [Kind::Keyed, Kind::Unkeyed, Kind::Row, Kind::Reversal] {
        let [tag, _] = neighbours(kind);
        let found = violations_after(|history| {
            runs(tag).into_iter().rev().for_each(|line| _ = history.remove(line));
        });
        assert_eq!(found, [Violation::Lost(Role::Shipping, tag)]);
    }
}

#[test]
fn a_final_failure_with_no_dead_letter() {
    let [tag, _] = neighbours(Kind::Keyed);
    let found =
        violations_after(|history| history[runs(tag)[1]].fact = Fact::Ended(tag, End::GaveUp));
    assert_eq!(found, [Violation::Lost(Role::Shipping, tag)]);
}

#[test]
fn a_reordering() {
    for kind in [Kind::Keyed, Kind::Row] {
        let [earlier, later] = neighbours(kind);
        let found = violations_after(|history| {
            runs(earlier).into_iter().zip(runs(later)).for_each(|(a, b)| history.swap(a, b));
        });
        assert_eq!(found, [Violation::Reordered { service: Role::Shipping, earlier, later }]);
    }
}

#[test]
fn a_key_in_two_replicas_unless_one_was_frozen() {
    let [tag, _] = neighbours(Kind::Keyed);
    let start = runs(tag)[0];
    let owner = CLEAN[start].actor;
    let other = replicas_of(Role::Shipping).into_iter().find(|&id| id != owner).expect("two");
    let second_run = [Fact::Started(tag, 1), Fact::Ended(tag, End::Handled)];
    let plant = |history: &mut Vec<Entry>| {
        let second_run = second_run.map(|fact| Entry { actor: other, fact, ..CLEAN[start] });
        history.splice(start + 1..start + 1, second_run);
        history.retain(|entry| !matches!(entry.fact, Fact::Stalled(_)));
    };
    assert_eq!(violations_after(plant), [Violation::Overlap(tag, [owner, other])]);
    let found = violations_after(|history| {
        plant(history);
        history.push(Entry { actor: 0, fact: Fact::Frozen(owner), ..CLEAN[start] });
    });
    assert_eq!(found, []);
}

#[test]
fn a_wrong_reply() {
    let answer = |line: usize| match CLEAN[line].fact {
        Fact::Answered(call, _) => Some((line, call)),
        _ => None,
    };
    let answers: Vec<_> = (0..CLEAN.len()).filter_map(answer).collect();
    let ((line, call), (_, reply)) = (answers[0], answers[1]);
    let found = violations_after(|history| history[line].fact = Fact::Answered(call, reply));
    assert_eq!(found, [Violation::WrongReply { call, reply }]);
}

#[test]
fn an_effect_that_is_missing_repeated_or_early() {
    let [earlier, later] = neighbours(Kind::Row);
    let [first, second] = [earlier, later].map(|tag| position(Fact::Effect(tag)));
    let found = violations_after(|history| _ = history.remove(first));
    assert_eq!(found, [Violation::Effects(earlier, 0)]);
    let found = violations_after(|history| history.push(CLEAN[first]));
    assert_eq!(found, [Violation::Effects(earlier, 2)]);
    let found = violations_after(|history| history.swap(first, second));
    assert_eq!(found, [Violation::Reordered { service: Role::Billing, earlier, later }]);
}

#[test]
fn an_event_that_was_rolled_back() {
    let [tag, _] = neighbours(Kind::Row);
    let found = violations_after(|history| {
        history.retain(|entry| ![Fact::Confirmed(tag), Fact::Committed(tag)].contains(&entry.fact));
    });
    assert_eq!(found, [Violation::Uncommitted(tag)]);
}

#[test]
fn an_event_left_pending() {
    let line = position(Fact::Pending(Role::Billing, 0));
    let found = violations_after(|history| history[line].fact = Fact::Pending(Role::Billing, 1));
    assert_eq!(found, [Violation::Pending(Role::Billing, 1)]);
}

/// What is recorded during a standstill: how many seconds into it, by whom, and what.
type Meanwhile = (u64, ActorId, Fact);

/// Adds an event that billing handles at once, and shipping only after `seconds`. Returns how long
/// the checker says that it waited in silence, if it objects.
fn silence_found(kind: Kind, seconds: u64, meanwhile: &[Meanwhile]) -> Option<Millis> {
    let tag = Tag::first(0, kind, 0);
    let [billing, shipping] = Role::SERVICES.map(|service| replicas_of(service)[0]);
    let run = |at, replica| {
        [Fact::Started(tag, 1), Fact::Ended(tag, End::Handled)].map(|fact| (at, replica, fact))
    };
    let mut planted = vec![(0, 0, Fact::Confirmed(tag))];
    if kind == Kind::Row {
        planted.extend([(0, 0, Fact::Committed(tag)), (0, 0, Fact::Effect(tag))]);
    }
    planted.extend(run(0, billing).iter().chain(meanwhile).chain(&run(seconds, shipping)));
    let began = CLEAN.last().expect("a history").at;
    let entry = |(after, actor, fact): Meanwhile| Entry { at: began + after * 1000, actor, fact };
    match violations_after(|history| history.extend(planted.into_iter().map(entry)))[..] {
        [] => None,
        [Violation::SilentStall { service: Role::Shipping, tag: found, silence, .. }] => {
            assert_eq!(found, tag);
            Some(silence)
        }
        ref others => panic!("{others:?}"),
    }
}

#[test]
fn work_that_stands_still_while_all_seems_well() {
    for kind in [Kind::Keyed, Kind::Unkeyed, Kind::Row, Kind::Reversal] {
        assert_eq!(silence_found(kind, 30, &[]), Some(30_000));
        assert_eq!(silence_found(kind, 29, &[]), None);
    }
}

#[test]
fn only_older_or_overdue_events_show_that_a_backlog_moves() {
    let other = Tag::first(0, Kind::Unkeyed, 1);
    let [billing, shipping] = Role::SERVICES.map(|service| replicas_of(service)[0]);
    let confirmed_after = |seconds| {
        let handled = Fact::Ended(other, End::Handled);
        [(seconds, 0, Fact::Confirmed(other)), (seconds, billing, handled), (25, shipping, handled)]
    };
    assert_eq!(silence_found(Kind::Keyed, 50, &confirmed_after(0)), None);
    assert_eq!(silence_found(Kind::Keyed, 50, &confirmed_after(1)), Some(50_000));

    // The newer event waits out a problem until the 31st second, and the oldest 29 s more.
    let handled = Fact::Ended(other, End::Handled);
    let overdue = [
        (1, 0, Fact::Confirmed(other)),
        (1, billing, handled),
        (5, shipping, Fact::Healthy(false)),
        (20, shipping, Fact::Healthy(true)),
        (31, shipping, handled),
    ];
    assert_eq!(silence_found(Kind::Keyed, 60, &overdue), None);
    assert_eq!(silence_found(Kind::Keyed, 61, &overdue), Some(30_000));
}

#[test]
fn a_standstill_is_excused_only_while_its_own_service_reports_a_problem() {
    let problem = |role, from, until| {
        let process = replicas_of(role)[1];
        [(from, process, Fact::Healthy(false)), (until, process, Fact::Healthy(true))]
    };
    assert_eq!(silence_found(Kind::Keyed, 60, &problem(Role::Shipping, 5, 55)), None);
    assert_eq!(silence_found(Kind::Keyed, 60, &problem(Role::Shipping, 25, 35)), Some(50_000));
    assert_eq!(silence_found(Kind::Keyed, 60, &problem(Role::Billing, 5, 55)), Some(60_000));
    assert_eq!(silence_found(Kind::Keyed, 60, &problem(Role::Teller, 5, 55)), Some(60_000));
    assert_eq!(silence_found(Kind::Row, 60, &problem(Role::Teller, 5, 55)), None);

    let replica = replicas_of(Role::Shipping)[1];
    let died_unhealthy = [(0, replica, Fact::Healthy(false)), (5, 0, Fact::Gone(replica))];
    assert_eq!(silence_found(Kind::Keyed, 60, &died_unhealthy), Some(55_000));
}

#[test]
fn an_eviction_excuses_only_earlier_losses_and_must_be_reported() {
    let [tag, _] = neighbours(Kind::Keyed);
    let confirmed_at = CLEAN[position(Fact::Confirmed(tag))].at;
    let found = |fault, at, is_reported: bool| {
        violations_after(|history| {
            runs(tag).into_iter().rev().for_each(|line| _ = history.remove(line));
            history.push(Entry { at, actor: 0, fact: Fact::Lifted(fault) });
            history.extend(is_reported.then_some(Entry { at, actor: 1, fact: Fact::LossReported }));
        })
    };
    let lost = [Violation::Lost(Role::Shipping, tag)];
    assert_eq!(found(Fault::FullAllkeysLru, confirmed_at, true), []);
    assert_eq!(found(Fault::FullAllkeysLru, confirmed_at, false), [Violation::SilentEviction]);
    assert_eq!(found(Fault::FullAllkeysLru, confirmed_at - 1, true), lost);
    assert_eq!(found(Fault::FullVolatileLru, confirmed_at, true), lost);
}
