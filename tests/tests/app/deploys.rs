//! Deploys that change a service's handlers while events are half done.

use postroad::{
    Admin, Attempts, Backoff, Context, Counter, DeadLetterFilter, Endpoint, Handler, Json, Router,
    testing::TestBroker,
};
use postroad_core::Outlet;
use tokio::time::sleep;

use crate::support::*;

/// A closure that notes its label and attempt, and then fails if told to.
fn noting(notes: &Notes, label: &'static str, fails: bool) -> Endpoint<()> {
    let notes = notes.clone();
    let handler = move |context: Context| async move {
        notes.add(format!("{label}{}", context.attempt()));
        if fails { Err("not yet") } else { Ok(()) }
    };
    handler.backoff(Backoff::fixed(seconds(60))).into_endpoint()
}

/// Runs `routes` for a second, in which one `order.created` is emitted, and then stops.
async fn half_handle(routes: Router) -> TestBroker {
    let test = TestBroker::new().await;
    let old = test.start("shop", routes).await;
    test.client().emit("order.created", ()).await.unwrap();
    sleep(seconds(1)).await;
    old.stop().await.unwrap();
    test
}

#[tokio::test(start_paused = true)]
async fn a_closure_does_not_inherit_the_success_of_another() {
    let (wide, narrow) = ("order.*", "order.created");
    let deploys: [(_, &[_]); 5] = [
        (wide, &[("B", wide)]),
        (wide, &[("B", wide), ("A", wide)]),
        (wide, &[("B", wide), ("A", wide), ("C", wide)]),
        (narrow, &[("B", wide)]),
        (narrow, &[("B", wide), ("A", wide)]),
    ];
    for (pattern_of_b, new) in deploys {
        let notes = Notes::default();
        let old = Router::new().event(wide, noting(&notes, "A", false));
        let test = half_handle(old.event(pattern_of_b, noting(&notes, "B", true))).await;
        notes.take();

        let add = |routes: Router, &(label, pattern): &(_, &str)| {
            routes.event(pattern, noting(&notes, label, false))
        };
        test.start("shop", new.iter().fold(Router::new(), add)).await;
        test.settled().await;

        let ran = notes.take();
        assert!(ran.iter().any(|run| run.starts_with('B')), "{new:?} ran only {ran:?}");
    }
}

mod billing {
    pub async fn handle() {}
}

mod audit {
    pub async fn handle(
        client: postroad::Client,
        context: postroad::Context,
    ) -> postroad::Result<()> {
        client.send::<()>("log.write", &context.attempt()).await
    }
}

#[tokio::test(start_paused = true)]
async fn functions_of_one_name_are_told_apart_after_a_swap() {
    let audit = || audit::handle.backoff(seconds(60));
    let old = Router::new().event("order.*", billing::handle).event("order.*", audit());
    let test = half_handle(old).await;
    test.stub("log", "log.write", ()).await;

    let new = Router::new().event("order.*", audit()).event("order.*", billing::handle);
    test.start("shop", new).await;
    test.settled().await;

    assert_eq!(test.called::<u32>("log.write"), [2]);
}

#[tokio::test(start_paused = true)]
async fn a_restart_with_the_same_closures_repeats_none_that_it_can_tell_apart() {
    let notes = Notes::default();
    let routes = |fails| {
        let routes = Router::new().event("order.*", noting(&notes, "A", false));
        routes.event("order.created", noting(&notes, "B", fails))
    };
    let test = half_handle(routes(true)).await;

    test.start("shop", routes(false)).await;
    test.settled().await;

    assert_eq!(notes.take_sorted(), ["A1", "B1", "B2"]);
}

#[tokio::test(start_paused = true)]
async fn a_replay_reaches_its_closure_after_a_swap() {
    let notes = Notes::default();
    let old = Router::new().event("order.*", noting(&notes, "A", false));
    let test = half_handle(old.event("order.*", noting(&notes, "B", true).attempts(1))).await;
    notes.take();
    let new = Router::new().event("order.*", noting(&notes, "B", false));
    test.start("shop", new.event("order.*", noting(&notes, "A", false))).await;

    Admin::new(&test.client()).replay("shop", &DeadLetterFilter::all(), |_| {}).await.unwrap();
    test.settled().await;

    assert!(notes.take().contains(&"B1".into()));
}

#[tokio::test(start_paused = true)]
async fn each_closure_on_one_pattern_keeps_its_own_attempts() {
    let (eager, patient) = <(Notes, Notes)>::default();
    let routes = || {
        let a = noting(&eager, "", true).attempts(Attempts::Unlimited);
        let a = a.backoff(Backoff::fixed(millis(20)));
        Router::new().event("order.*", a).event("order.*", noting(&patient, "", true))
    };
    let test = half_handle(routes()).await;

    test.start("shop", routes()).await;
    sleep(seconds(600)).await;

    assert_eq!(patient.take().join(" "), "1 2 3 4 5 6 7 8 9 10");
    assert_eq!(test.dead_letters("shop")[0].attempts, 10);
}

#[tokio::test(start_paused = true)]
async fn events_of_a_pattern_that_no_replica_runs_are_bounded_and_their_trimming_is_counted() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    test.set_history_limit(5);
    let old = || Router::new().event("order.created", nothing);
    let new = || old().event("order.paid", notes.handler(""));
    test.start("shop", new()).await.stop().await.unwrap();
    let rolled_back = test.start("shop", old()).await.client();

    for n in 0..57 {
        test.client().emit("order.paid", ()).key(n % 3).await.unwrap();
    }
    test.settled().await;
    sleep(UNTIL_TRIMMED).await;
    test.start("shop", new()).await;
    test.settled().await;

    let counters = &Outlet::of(&rolled_back).unwrap().identity().counters;
    assert_eq!((notes.take().len(), counters.get(Counter::UnsubscribedTrimmed)), (50, 7));
}

#[tokio::test(start_paused = true)]
async fn an_event_is_kept_for_each_pattern_that_matches_it() {
    let (wide, narrow) = ("order.*", "order.paid");
    for returning in [&[wide][..], &[narrow], &[wide, narrow]] {
        let (notes, test) = (Notes::default(), TestBroker::new().await);
        let build = |patterns: &[&'static str]| {
            let add =
                |routes: Router, &pattern| routes.event(pattern, noting(&notes, pattern, false));
            patterns.iter().fold(Router::new().event("order.created", nothing), add)
        };
        test.start("shop", build(&[wide, narrow])).await.stop().await.unwrap();
        test.start("shop", build(&[])).await;
        emit_and_settle(&test, &["order.paid"]).await;

        test.start("shop", build(returning)).await;
        test.settled().await;

        let once_each: Vec<_> = returning.iter().map(|pattern| format!("{pattern}1")).collect();
        assert_eq!(notes.take_sorted(), once_each);
    }
}

#[tokio::test(start_paused = true)]
async fn a_misspelt_target_is_a_stall_again_after_its_events_were_dropped() {
    let test = TestBroker::new().await;
    let shop = test.start("shop", Router::new()).await;
    for _ in 0..2 {
        shop.client().to("typo").emit("a", ()).await.unwrap();
        sleep(seconds(1)).await;
        assert_eq!(shop.health().stalls.len(), 1);
        Admin::new(&test.client()).remove_service("typo").await.unwrap();
        sleep(seconds(30)).await;
        assert_eq!(shop.health().stalls, []);
    }
}

#[tokio::test(start_paused = true)]
async fn events_that_were_set_aside_never_run_beside_others_of_their_key() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    let old = || Router::new().event("order.created", nothing);
    let new = || {
        let notes = notes.clone();
        let pay = move |Json(key): Json<u32>| async move {
            notes.add(format!("{key} starts"));
            take_a_second().await;
            notes.add(format!("{key} ends"));
        };
        old().event("order.paid", pay)
    };
    let pay_all = async || {
        for n in 0..12 * 20 {
            test.client().emit("order.paid", &(n % 12)).key(n % 12).await.unwrap();
        }
        test.settled().await;
    };
    test.start("shop", new()).await.stop().await.unwrap();
    let rolled_back = test.start("shop", old()).await;
    pay_all().await;
    rolled_back.stop().await.unwrap();
    for _ in 0..3 {
        test.start("shop", new()).await;
    }
    sleep(seconds(3)).await;
    pay_all().await;

    let story = notes.take();
    assert_eq!(story.len(), 2 * 2 * 12 * 20);
    for key in 0..12 {
        let own = Vec::from_iter(story.iter().filter(|note| note.starts_with(&format!("{key} "))));
        assert!(own.windows(2).all(|pair| pair[0] != pair[1]), "{own:?}");
    }
}
