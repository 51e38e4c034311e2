//! Running a case, and the list of cases in each group.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures::FutureExt;

use crate::{Breach, Fixture, Guarantee, Rig};

/// Runs one case on the current runtime, and stops the replicas that it started.
pub async fn check<F: Fixture>(
    guarantee: Guarantee,
    fixture: F,
    case: impl AsyncFnOnce(&Rig, &F),
) -> Result<(), Breach> {
    let fixture = Arc::new(fixture);
    let rig = Rig::new(fixture.clone());
    let limit = 5 * fixture.timings().patience;
    let case = AssertUnwindSafe(case(&rig, &fixture)).catch_unwind();
    let outcome = tokio::time::timeout(limit, case).await;
    rig.clear_away().await;
    let evidence = match outcome {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(panic)) => match panic.downcast::<String>() {
            Ok(text) => *text,
            Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or_default().into(),
        },
        Err(_) => format!("the case did not end within {limit:?}"),
    };
    Err(Breach { guarantee, evidence })
}

/// [`check`] on a runtime of its own, as the body of a test.
///
/// # Panics
///
/// If the case fails.
pub fn run<F: Fixture>(
    guarantee: Guarantee,
    fixture: impl AsyncFnOnce() -> F,
    case: impl AsyncFnOnce(&Rig, &F),
) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.expect("a runtime starts");
    let outcome = runtime.block_on(async { check(guarantee, fixture().await, case).await });
    if let Err(breach) = outcome {
        panic!("{breach}");
    }
}

/// Makes a module of tests for each named group of [`cases`](crate::cases).
///
/// Each line is `fixture => group, group;`. The fixture's expression is evaluated once for each
/// case, and may use `.await`. Groups that disturb the broker go on a line whose fixture has a
/// broker or a proxy of its own.
#[macro_export]
macro_rules! suite {
    ($($fixture:expr => $($group:ident),+;)+) => {
        $($(mod $group {
            #[allow(unused_imports)]
            use super::*;

            $crate::__group!($group, $fixture);
        })+)+
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __tests {
    ($group:ident, $fixture:expr, $hook:tt, $($case:ident: $guarantee:ident,)+) => {$(
        #[test]
        fn $case() {
            $crate::run(
                $crate::Guarantee::$guarantee,
                async || $fixture,
                $crate::__case!($hook, $crate::cases::$group::$case),
            );
        }
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __case {
    (plain, $case:path) => {
        async |rig, _| $case(rig).await
    };
    (hooked, $case:path) => {
        async |rig, fixture| $case(rig, fixture).await
    };
}

/// Defines `__group!`, which has an arm for each group. `$d` is a dollar sign.
macro_rules! groups {
    ($d:tt $($group:ident $hook:tt { $($cases:tt)+ })+) => {
        #[doc(hidden)]
        #[macro_export]
        macro_rules! __group {
            $(($group, $d fixture:expr) => {
                $crate::__tests!($group, $d fixture, $hook, $($cases)+);
            };)+
            ($d unknown:ident, $d fixture:expr) => {
                compile_error!(concat!(
                    "no group is named `", stringify!($d unknown), "`; the groups are:",
                    $(" ", stringify!($group)),+
                ));
            };
        }
    };
}

groups! { $
    events plain {
        reach_the_handlers_that_match: Delivery,
        are_shared_among_replicas: Delivery,
        are_shared_with_a_replica_that_joins: Delivery,
        stay_in_their_namespace: Delivery,
        stay_in_the_broker_while_handlers_are_busy: BoundedMemory,
        stay_with_a_live_replica: Takeover,
    }
    retries plain {
        need_no_restart: Retry,
        end_in_one_dead_letter: Retry,
        skip_a_payload_that_does_not_decode: Retry,
        run_only_the_handler_that_failed: Retry,
        outlast_an_error_that_panics: HonestHealth,
        are_not_spent_on_waiting: Waiting,
    }
    stops plain {
        repeat_nothing_and_keep_the_backlog: CleanStop,
        finish_or_release_what_is_in_hand: CleanStop,
    }
    progress plain {
        survives_a_clean_stop: CleanStop,
        counts_attempts_for_each_handler: Retry,
        never_passes_to_another_handler: Retry,
        tells_of_a_run_that_was_cut_off: Takeover,
    }
    history plain { is_read_at_the_first_start: History, }
    start_from_now plain { skips_the_history_only_once: History, }
    fan_out plain {
        reaches_each_service_once: Delivery,
        follows_first_segments_that_appear_later: Delivery,
    }
    addressing plain {
        reaches_the_named_service_alone: Delivery,
        to_no_handler_makes_a_dead_letter: RollingDeploy,
    }
    ids plain { stay_the_same: StableId, }
    source plain { and_time_are_the_senders: Fidelity, }
    headers plain { reach_handlers_and_dead_letters: Fidelity, }
    raw_headers plain { keep_nulls_repeats_and_bytes: Fidelity, }
    raw_bytes plain { arrive_unchanged: Fidelity, }
    size_limit plain { is_exactly_a_million_bytes: Fidelity, }
    odd_subjects plain { are_carried_and_kept_apart: Fidelity, }
    keys plain {
        keep_the_order_of_a_bulk_emit: KeyOrder,
        hold_up_only_their_own_events: KeyOrder,
    }
    keys_across_replicas plain {
        keep_order_while_scaling: KeyOrder,
        return_to_a_replica_that_had_them: KeyOrder,
        keep_order_when_addressed: KeyOrder,
        keep_order_through_a_crash: KeyOrder,
    }
    calls plain {
        run_once_and_get_their_own_answers: Calls,
        fail_once_and_for_all: Calls,
        never_start_after_their_timeout: Calls,
        are_answered_while_other_callers_come_and_go: Calls,
        are_answered_after_the_caller_stalls: Calls,
        pass_slow_events_and_full_routes: Isolation,
        may_call_back: Isolation,
        fail_when_their_caller_stops: CleanStop,
    }
    call_errors plain {
        keep_code_message_and_extensions: Calls,
        say_that_a_drain_cut_the_call_off: Calls,
    }
    not_found plain { comes_at_once: Calls, }
    clock_skew plain { has_no_effect_on_calls: Calls, }
    durable_calls plain {
        wait_for_a_responder_until_they_expire: Calls,
        run_again_after_a_crash: Calls,
    }
    takeover plain { moves_a_dead_replicas_work: Takeover, }
    fencing plain { cancels_the_work_of_a_replica_that_was_frozen: Takeover, }
    poison plain {
        alone_becomes_a_dead_letter: Poison,
        tells_of_a_run_before_a_crash: Takeover,
        does_not_reset_attempts: Retry,
    }
    rolling_deploy plain {
        loses_no_event_of_a_new_handler: RollingDeploy,
        loses_no_addressed_event: RollingDeploy,
    }
    rollback plain {
        keeps_events_until_their_pattern_runs: RollingDeploy,
        keeps_nothing_for_a_removed_pattern: RollingDeploy,
        keeps_the_progress_of_what_it_sets_aside: Retry,
    }
    stalls plain {
        show_in_the_status_and_leave_the_replica_ready: HonestHealth,
        come_from_a_misspelt_target: HonestHealth,
    }
    operations plain {
        report_status: Operations,
        tail_without_taking: Operations,
        list_replay_and_delete_dead_letters: Operations,
        remove_a_pattern_and_a_service: Operations,
        remove_a_namespace: Operations,
    }
    adapter hooked {
        shows_positions_in_order_under_many_writers: Delivery,
        never_uses_a_position_again: Delivery,
        never_uses_a_version_again: Takeover,
        is_settled_only_below_what_is_held: History,
        gives_released_messages_first_and_counts_deliveries: Poison,
        keeps_to_the_capacity: BoundedMemory,
    }
    refused_dead_letters hooked { keep_the_event: Retry, }
    garbage hooked { becomes_a_dead_letter: Retry, }
    data_loss hooked { is_counted_and_recovered_from: Recovery, }
    outage hooked {
        gives_errors_and_then_ends: Recovery,
        does_not_hold_up_a_stop: CleanStop,
    }
    reconnect hooked { loses_no_reply: Calls, }
    leftovers hooked {
        do_not_come_from_restarts: NoLeftovers,
        do_not_come_from_listening_to_nothing: NoIdleConsumer,
    }
    trimming hooked {
        spares_what_a_stopped_service_has_not_read: History,
        spares_a_first_segment_that_it_has_never_seen: History,
    }
    idle_expiry hooked { keeps_a_services_position: History, }
    secrets hooked { stay_out_of_errors_and_health: Secrets, }
}
