//! Properties of the offset tracker, its commits and the anchor partitions.

use std::collections::{BTreeMap, BTreeSet};

use postroad_core::transport::{Progress, SoloRun};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    anchor_of,
    commit_state::{CommitState, MAX_METADATA},
    tracker::{Admission, OffsetTracker},
};

const END: i64 = 1 << 40;

fn open(state: CommitState, replica: &str) -> OffsetTracker {
    OffsetTracker::open(state, &replica.into(), END, true)
}

/// Commits, and returns what the next holder would read.
fn commit(tracker: &mut OffsetTracker) -> CommitState {
    let state = tracker.take_changes(true).unwrap();
    let metadata = state.metadata();
    assert!(metadata.len() <= MAX_METADATA, "{} bytes of metadata", metadata.len());
    tracker.committed(&state, true);
    CommitState::read(state.offset(), &metadata)
}

/// Offers a record, with the commit that it may have to wait for.
fn offer(tracker: &mut OffsetTracker, offset: i64, stored: &mut CommitState) -> Admission {
    match tracker.admit(offset) {
        Admission::AwaitCommit => {
            *stored = commit(tracker);
            tracker.admit(offset)
        }
        decided => decided,
    }
}

fn attempts(attempts: u32) -> Progress {
    let mut progress = Progress::default();
    progress.attempts = attempts;
    progress
}

fn run_alone(solo: Option<SoloRun>) -> Progress {
    let mut progress = Progress::default();
    progress.solo = solo;
    progress
}

#[derive(Clone, Debug)]
enum Step {
    Read,
    Finish(prop::sample::Index),
    Fail(prop::sample::Index),
    Commit,
    Stop,
    Crash,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        12 => Just(Step::Read),
        8 => any::<prop::sample::Index>().prop_map(Step::Finish),
        2 => any::<prop::sample::Index>().prop_map(Step::Fail),
        2 => Just(Step::Commit),
        1 => Just(Step::Stop),
        1 => Just(Step::Crash),
    ];
    prop::collection::vec(step, 0..300)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// The log has gaps, as compaction and transactions leave them.
    #[test]
    fn nothing_is_lost_and_nothing_committed_repeats(
        log in prop::collection::btree_set(0..400_i64, 1..150),
        steps in steps(),
    ) {
        let mut stored = CommitState::at(0);
        let mut tracker = open(stored.clone(), "first");
        // What has happened, and how much of that the broker has.
        let mut truth = (BTreeSet::new(), BTreeMap::<i64, u32>::new());
        let mut known = truth.clone();
        let mut in_flight = Vec::new();
        let reads_the_rest = std::iter::repeat_n(Step::Read, log.len());
        for (nth, step) in steps.into_iter().chain(reads_the_rest).enumerate() {
            match step {
                Step::Read => {
                    let Some(&offset) = log.range(tracker.cursor()..).next() else { continue };
                    let before = stored.clone();
                    match offer(&mut tracker, offset, &mut stored) {
                        Admission::Deliver { progress, .. } => {
                            prop_assert!(!truth.0.contains(&offset), "{offset} repeats");
                            prop_assert_eq!(progress.map(|p| p.attempts), truth.1.get(&offset).copied());
                            in_flight.push(offset);
                        }
                        other => prop_assert!(other == Admission::Skip && truth.0.contains(&offset)),
                    }
                    if stored != before {
                        known = truth.clone();
                    }
                }
                Step::Finish(_) | Step::Fail(_) if in_flight.is_empty() => {}
                Step::Finish(which) => {
                    let offset = in_flight.swap_remove(which.index(in_flight.len()));
                    tracker.done(offset);
                    truth.0.insert(offset);
                }
                Step::Fail(which) => {
                    let offset = *which.get(&in_flight);
                    let failures = truth.1.entry(offset).or_default();
                    *failures += 1;
                    tracker.note(offset, attempts(*failures));
                }
                Step::Commit => (stored, known) = (commit(&mut tracker), truth.clone()),
                Step::Stop | Step::Crash => {
                    if matches!(step, Step::Stop) {
                        in_flight.iter().for_each(|&offset| tracker.release(offset));
                        tracker.close();
                        (stored, known) = (commit(&mut tracker), truth.clone());
                    }
                    in_flight.clear();
                    truth = known.clone();
                    tracker = open(stored.clone(), &nth.to_string());
                    stored = commit(&mut tracker);
                }
            }
            prop_assert_eq!(tracker.in_flight(), in_flight.len());
        }
        prop_assert_eq!(truth.0.iter().chain(&in_flight).copied().collect::<BTreeSet<_>>(), log.clone());
        in_flight.into_iter().for_each(|offset| tracker.done(offset));
        prop_assert_eq!(commit(&mut tracker).offset(), log.last().unwrap() + 1);
    }

    #[test]
    fn false_metadata_is_read_without_a_panic_or_a_large_allocation(
        offset in prop_oneof![0..100_i64, Just(i64::MAX - 5)],
        runs in "[A-Za-z0-9+/]{0,40}|A{1,12}[A-Za-z0-9+/]{0,40}",
        numbers in any::<[i64; 4]>(),
    ) {
        let text = format!(
            r#"{{"postroad":1,"runs":"{runs}","caution":{numbers:?},"progress":[[{{}},{numbers:?}]]}}"#
        );
        let state = CommitState::read(offset, &text);
        prop_assert!(state.unsettled.len() <= 1 << 15);
        prop_assert_eq!(state.offset(), offset);
    }
}

#[test]
fn the_metadata_fits_however_the_unsettled_records_are_spread() {
    for (stays, period) in [(1, 2), (2, 4), (1, 3), (4, 8), (1, 9), (1, 100), (2, 257)] {
        let mut tracker = open(CommitState::at(0), "0123456789abcdef");
        let mut unsettled = BTreeSet::new();
        for offset in 0.. {
            if offer(&mut tracker, offset, &mut CommitState::default()) == Admission::Full {
                break;
            } else if offset % period < stays {
                unsettled.insert(offset);
                tracker.note(offset, attempts(1 + offset as u32 % 9));
            } else {
                tracker.done(offset);
            }
        }
        assert!(unsettled.len() > 900, "only {} of every {period} wait", unsettled.len());
        let last = *unsettled.last().unwrap();
        let solo = Some(SoloRun { handler: "kills".into(), starts: 1 });
        tracker.note(last, run_alone(solo.clone()));
        let stored = commit(&mut tracker);
        assert_eq!(stored.unsettled, unsettled);
        assert_eq!(stored.progress[&last].solo, solo);
    }
}

#[test]
fn one_stuck_record_does_not_stop_the_reading() {
    let mut tracker = open(CommitState::at(0), "a");
    tracker.admit(0);
    assert_eq!(takeovers(&mut tracker, END - 1, &mut CommitState::default()), 0);
    tracker.done(END - 1);
    let stored = commit(&mut tracker);
    assert_eq!((stored.offset(), stored.next, stored.unsettled.len()), (0, END, 1));
}

#[test]
fn a_record_that_was_compacted_away_while_unsettled_does_not_hold_the_commit() {
    let state = CommitState { unsettled: [3, 5].into(), ..CommitState::at(8) };
    let mut tracker = open(state, "a");
    assert_eq!(tracker.admit(6), Admission::Skip);
    assert_eq!(commit(&mut tracker).offset(), 8);
}

fn takeovers(tracker: &mut OffsetTracker, offset: i64, stored: &mut CommitState) -> u32 {
    match offer(tracker, offset, stored) {
        Admission::Deliver { takeovers, .. } => takeovers,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_second_death_among_many_records_is_narrowed_down_before_any_runs_alone() {
    const KILLER: i64 = 1500;
    let mut stored = commit(&mut open(CommitState::at(0), "first"));
    let mut candidates_in_each_life = Vec::new();
    for life in ["second", "third", "fourth"] {
        let (mut tracker, mut candidates) = (open(stored.clone(), life), 0);
        for offset in tracker.cursor()..=KILLER {
            candidates += u32::from(takeovers(&mut tracker, offset, &mut stored) == 2);
            if offset < KILLER {
                tracker.done(offset);
            }
        }
        candidates_in_each_life.push(candidates);
    }
    assert!(matches!(candidates_in_each_life[..], [0, 0, 1..=16]), "{candidates_in_each_life:?}");
}

#[test]
fn a_holder_that_lives_has_not_died_of_the_record_that_it_ran_alone() {
    let alone = |starts| Some(SoloRun { handler: "slow".into(), starts });
    for (starts, left) in [(1, None), (2, alone(1))] {
        let mut tracker = open(CommitState::at(0), "cut off");
        tracker.admit(0);
        tracker.note(0, run_alone(alone(starts)));
        let held = commit(&mut tracker);
        let mut excused = held.clone();
        excused.forget_living_holder();
        for mut next in [open(held, "cut off"), open(excused, "another")] {
            let progress = Some(Box::new(run_alone(left.clone())));
            assert_eq!(next.admit(0), Admission::Deliver { takeovers: 1, progress });
        }
    }
}

#[test]
fn a_second_death_blames_only_what_could_have_started() {
    let mut stored = commit(&mut open(CommitState::at(0), "dies"));
    let mut second = open(stored.clone(), "dies too");
    assert_eq!(takeovers(&mut second, 0, &mut stored), 1);
    let mut third = open(stored.clone(), "lives");
    let counts: Vec<_> =
        (0..1000).map(|offset| takeovers(&mut third, offset, &mut stored)).collect();
    assert_eq!(counts.iter().rposition(|&count| count == 2), Some(15));
    assert_eq!((counts[0], counts[999]), (2, 1));
}

#[test]
fn a_clean_stop_is_no_takeover_unless_the_lease_had_run_out() {
    for has_lapsed in [false, true] {
        let mut first = open(CommitState::at(0), "a");
        first.admit(0);
        if has_lapsed {
            first.note_lapse();
        }
        first.close();
        let (mut next, mut stored) = (open(commit(&mut first), "b"), CommitState::default());
        let counts = [0, 1].map(|offset| takeovers(&mut next, offset, &mut stored));
        assert_eq!(counts, [has_lapsed.into(), 0]);
    }
}

#[test]
fn all_that_a_dead_holder_could_start_counts_as_taken_over_even_after_a_clean_stop() {
    let mut dead = open(CommitState::at(0), "dies");
    let mut stored = commit(&mut dead);
    let mut started = 0;
    while dead.admit(started) != Admission::AwaitCommit {
        dead.done(started);
        started += 1;
    }
    let mut second = open(stored.clone(), "stops");
    second.close();
    let mut third = open(commit(&mut second), "reads");
    let counts = [started - 1, started].map(|offset| takeovers(&mut third, offset, &mut stored));
    assert_eq!(counts, [1, 0]);
}

#[test]
fn detaching_keeps_what_was_released() {
    let mut tracker = open(CommitState::at(0), "a");
    (0..3).for_each(|offset| _ = tracker.admit(offset));
    tracker.release(1);
    tracker.detach();
    assert_eq!(commit(&mut tracker).unsettled, [1].into());
}

#[test]
fn every_anchor_gets_an_equal_share_of_a_topic() {
    for anchors in 1..=64 {
        let mut taken: Vec<_> =
            (0..anchors * 2).map(|n| anchor_of(&("orders".into(), n), anchors)).collect();
        taken.sort_unstable();
        assert_eq!(taken, (0..anchors * 2).map(|n| n / 2).collect::<Vec<_>>());
    }
}
