//! Proof that the suite can fail: each planted fault is caught by a named case, for the right reason.
//!
//! The clock is paused, so a wait for what never comes takes no time.

mod adapter;
mod faulty;
mod fixtures;

use faulty::Fault;
use fixtures::{OnRedis, Planted};
use postroad_conformance::{
    Adapter, DataLoss, Disconnect, Fixture, Garbage, Guarantee, IdleExpiry, Leftovers, Outage,
    RefuseDeadLetters, Rig, Secrets, SmallHistory, cases, check,
};

/// The case passes without the fault, and with it fails and says `evidence`.
async fn assert_caught<F: Fixture>(
    fixture: fn(Option<Fault>) -> F,
    fault: Fault,
    evidence: &str,
    case: impl AsyncFn(&Rig, &F),
) {
    let run = |fault| check(Guarantee::Delivery, fixture(fault), &case);
    run(None).await.expect("the case passes without the fault");
    let breach = run(Some(fault)).await.expect_err("the case misses the fault");
    assert!(breach.evidence.contains(evidence), "it fails for another reason: {}", breach.evidence);
}

macro_rules! caught {
    ($($test:ident: $fault:ident by $group:ident::$case:ident $(with $hook:ident)?, $evidence:literal;)+) => {$(
        #[tokio::test(start_paused = true)]
        async fn $test() {
            let case = async |rig: &Rig, _broker: &Planted| {
                cases::$group::$case(rig $(, _broker as &dyn $hook)?).await;
            };
            assert_caught(Planted::new, Fault::$fault, $evidence, case).await;
        }
    )+};
}

caught! {
    one_event_for_two_replicas: GivesEachReplicaItsOwnGroup
        by events::are_shared_among_replicas, "handled more than once";
    one_group_for_two_services: SharesOneGroupAmongServices
        by fan_out::reaches_each_service_once, "are missing";
    ignored_namespace: IgnoresTheNamespace by events::stay_in_their_namespace, "[0, 1, 2]";
    skipped_history: SkipsTheHistory by history::is_read_at_the_first_start, "50 are missing";
    ignored_start: IgnoresStartFromNow by start_from_now::skips_the_history_only_once, "[0, 1, 2";
    dropped_event: ConfirmsAnEventThatItDropped by retries::need_no_restart, "first [42]";
    ignored_address: IgnoresTheAddress
        by addressing::reaches_the_named_service_alone, "10, 12, 14";
    lower_size_limit: RefusesTheLargestMessage
        by size_limit::is_exactly_a_million_bytes, "the largest event";
    confused_subjects: ConfusesDotAndUnderscore
        by odd_subjects::are_carried_and_kept_apart, "1, 1, 1";
    resent_call: ResendsAFailedCall by calls::fail_once_and_for_all, "[1, 1]";
    unserved_call_that_waits: WaitsOutAnUnservedCall by not_found::comes_at_once, "Timeout";
    early_settlement: SettlesEarly
        by stops::finish_or_release_what_is_in_hand, "were not released";
    changed_id: ChangesTheId by ids::stay_the_same, "the id changed";
    dropped_headers: DropsHeaders by headers::reach_handlers_and_dead_letters, "header tenant";
    dropped_key: DropsTheKey by keys::hold_up_only_their_own_events, "overtook an event of their key";
    empty_tombstone: TakesATombstoneAsEmpty by raw_bytes::arrive_unchanged, "[None";
    reordered_key: LetsLaterEventsOvertake by keys::keep_the_order_of_a_bulk_emit, "out of order";
    forgotten_progress: ForgetsProgress by progress::survives_a_clean_stop, "were not kept";
    forgotten_deadline: ForgetsTheDeadline
        by calls::never_start_after_their_timeout, "ran after its timeout";
    trusted_clock: TrustsTheCallersClock by clock_skew::has_no_effect_on_calls, "the call ends";
    replay_for_all: ReplaysToEveryHandler
        by operations::list_replay_and_delete_dead_letters, "reached another handler";
    lost_acknowledgement: LosesAnAcknowledgement
        by stops::repeat_nothing_and_keep_the_backlog, "handled more than once";
    lost_release: LosesARelease by stops::finish_or_release_what_is_in_hand, "were not released";
    hidden_refusal: HidesAFailedDeadLetter
        by refused_dead_letters::keep_the_event with RefuseDeadLetters, "reported as done";
    empty_dead_letter: DropsADeadLettersBytes
        by retries::skip_a_payload_that_does_not_decode, "([], 1)";
    misrouted_reply: MisroutesAReply
        by calls::run_once_and_get_their_own_answers, "another's answer";
    flattened_error: FlattensErrors by call_errors::keep_code_message_and_extensions, "NOT_FOUND";
    hidden_siblings: HidesItsSiblings
        by rolling_deploy::loses_no_event_of_a_new_handler, "are missing";
    false_readiness: IsAlwaysReady
        by outage::gives_errors_and_then_ends with Outage, "is not ready";
    no_takeover: KeepsADeadReplicasWork by takeover::moves_a_dead_replicas_work, "are missing";
    uncounted_deaths: CountsNoTakeovers by poison::alone_becomes_a_dead_letter, "killed 8 replicas";
    unmarked_redelivery: CountsNoTakeovers by poison::tells_of_a_run_before_a_crash, "not marked";
    key_in_two_replicas: SpreadsAKeyOverReplicas
        by keys_across_replicas::keep_order_while_scaling, "key ";
    call_lost_in_a_crash: DropsACallThatWasTakenOver
        by durable_calls::run_again_after_a_crash, "TIMEOUT";
    silent_loss: CountsNoDataLoss
        by data_loss::is_counted_and_recovered_from with DataLoss, "the loss is counted";
    trimmed_backlog: TrimsWhatAStoppedServiceNeeds
        by trimming::spares_what_a_stopped_service_has_not_read with SmallHistory, "are missing";
    expired_position: LetsAPositionExpire
        by idle_expiry::keeps_a_services_position with IdleExpiry, "handled more than once";
    dropped_source: DropsTheSource by source::and_time_are_the_senders, "the source of the event";
    merged_headers: KeepsOneValueOfAHeader by raw_headers::keep_nulls_repeats_and_bytes, "twice";
    skipped_garbage: SkipsGarbage by garbage::becomes_a_dead_letter with Garbage, "1 dead letters";
    replicas_left_behind: NeverSignsOff
        by leftovers::do_not_come_from_restarts with Leftovers, "nothing is left";
    idle_group: ListensThoughNothingIsWanted
        by leftovers::do_not_come_from_listening_to_nothing with Leftovers, "sender";
    shown_password: ShowsThePassword
        by secrets::stay_out_of_errors_and_health with Secrets, "the password shows";
    skipped_in_a_rollback: ForgetsStoppedPatterns
        by rollback::keeps_events_until_their_pattern_runs, "20 stranded events";
    late_position: ShowsALaterPositionFirst
        by adapter::shows_positions_in_order_under_many_writers with Adapter, "behind the reader";
    early_trim: SettlesPastAHeldMessage
        by adapter::is_settled_only_below_what_is_held with Adapter, "passed a held message";
    unbounded_read: IgnoresTheCapacityInBytes
        by adapter::keeps_to_the_capacity with Adapter, "12 large messages";
    hidden_stall: KeepsItsStallsToItself
        by stalls::show_in_the_status_and_leave_the_replica_ready, "[WaitingLimit]";
}

// These two cases freeze a thread, so they need the real clock. Their faults fail an assertion.

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn lost_replies() {
    let case = async |rig: &Rig, broker: &Planted| {
        cases::reconnect::loses_no_reply(rig, broker as &dyn Disconnect).await;
    };
    assert_caught(Planted::new, Fault::FailsCallsAtAReconnect, "during a reconnect", case).await;
}

/// The memory broker has no leases to lose.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn work_started_on_a_lost_lease() {
    let case = async |rig: &Rig, _: &OnRedis| {
        cases::fencing::cancels_the_work_of_a_replica_that_was_frozen(rig).await;
    };
    let fault = Fault::HidesALostLeaseFromQueuedWork;
    assert_caught(OnRedis::new, fault, "it started work that it had lost", case).await;
}

#[test]
#[should_panic(expected = "the transport broke guarantee 2: The sender makes the message id")]
fn a_failure_names_its_guarantee() {
    postroad_conformance::run(
        Guarantee::StableId,
        async || Planted::new(Some(Fault::ChangesTheId)),
        async |rig, _| cases::ids::stay_the_same(rig).await,
    );
}
