//! The checker names each fault that is planted in the history of a real run.

use std::sync::LazyLock;

use postroad_tests::faults::{
    BrokerKind, Checker, Plan, Violation,
    actor::Role,
    history::{ActorId, End, Entry, Fact, Kind, Tag},
    run,
};

/// A run with no faults, which passes.
static CLEAN: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let broker = BrokerKind::Redis;
    let plan =
        Plan { broker, seed: 1, faults: 0, events: 3000, rate: 1500, lease: 10_000, pause: 100 };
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
    for kind in [Kind::Keyed, Kind::Unkeyed, Kind::Row] {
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
