//! Each part of a message arrives as it was sent.

use postroad_core::{Context, Emit, Envelope, Headers, MessageId, Staged};

use super::prelude::*;

/// Takes an event through a failure, a clean stop, and a last failure. Returns the id that its
/// sender was given, what each of the runs saw, and its dead letter.
async fn journey(
    rig: &Rig,
    dress: impl FnOnce(Emit) -> Emit,
) -> (MessageId, Vec<Context>, Envelope) {
    let journal = Journal::default();
    let waits = journal.fail("first").backoff(Backoff::fixed(NEVER));
    let (first, sender) = join(rig.worker(on_event(waits)), rig.sender()).await;
    let id = dress(sender.client.emit(EVENT, numbered(0))).await.expect("the emit is confirmed");
    rig.until_started(&journal, 1).await;
    first.stop().await;
    let second = rig.worker(on_event(journal.fail("second").attempts(3))).await;
    rig.until("the event is given up", || second.count(Counter::DeadLetters) > 0).await;
    let [letter] = rig.dead_letters(&second).await;
    (id, journal.runs().into_iter().map(|run| run.context).collect(), letter.envelope)
}

/// The format carries the sender's ids.
pub mod ids {
    use super::*;

    /// Through retries, a redelivery and the dead letter; and an id need not be a UUID.
    pub async fn stay_the_same(rig: &Rig) {
        let (id, runs, letter) = journey(rig, |event| event).await;
        for seen in runs.iter().map(Context::id).chain([&letter.id]) {
            assert_eq!(*seen, id, "the id changed");
        }
        let journal = Journal::default();
        let router = Router::new().event("own.id", journal.succeed("other"));
        let other = rig.start("other", router, |_| {}).await;
        let event = rig.address("other")(&other.client).emit("own.id", numbered(0));
        let id = event.id("invoice/7".into()).await.expect("the emit is confirmed");
        rig.until_started(&journal, 1).await;
        assert_eq!(*journal.runs()[0].context.id(), id, "the id changed");
    }
}

/// The format carries the sender's name and time.
pub mod source {
    use std::time::SystemTime;

    use super::*;

    /// An event that was made an hour ago says so, and events and calls name their service.
    pub async fn and_time_are_the_senders(rig: &Rig) {
        let journal = Journal::default();
        let router = on_event(journal.succeed("event")).request(CALL, journal.succeed("call"));
        let (_worker, sender) = join(rig.worker(router), rig.sender()).await;
        let staged = Staged::new(sender.client.emit(EVENT, numbered(0))).await;
        let mut event = staged.expect("the event is valid").envelope;
        event.timestamp -= 3_600_000;
        let sent_at = SystemTime::UNIX_EPOCH + millis(event.timestamp);
        sender.outlet.emit(event).await.expect("the emit is confirmed");
        rig.until_started(&journal, 1).await;
        sender.assert_answered(CALL, 1).await;
        assert_eq!(journal.runs()[0].context.timestamp(), sent_at);
        for run in journal.runs() {
            assert_eq!(run.context.source(), "sender", "the source of the {}", run.by);
        }
    }
}

/// The format carries headers whose values are text.
pub mod headers {
    use super::*;

    /// On each run of an event, on its dead letter, and on a call.
    pub async fn reach_handlers_and_dead_letters(rig: &Rig) {
        let sent = [("tenant", "Zoë & co: 7"), ("X-Request-Id", "42")];
        let mut headers = Headers::new();
        sent.iter().for_each(|(name, value)| headers.insert(name, value));
        let (_, runs, letter) = journey(rig, |event| event.headers(&headers)).await;

        let journal = Journal::default();
        let other = rig.start("other", on_call(journal.succeed("other")), |_| {}).await;
        let call = rig.address("other")(&other.client).send::<Numbered>(CALL, numbered(0));
        call.headers(&headers).await.expect("the call is answered");
        let call = journal.runs().remove(0).context;

        for seen in runs.iter().chain([&call]).map(Context::headers).chain([&letter.headers]) {
            for (name, value) in sent {
                assert_eq!(seen.get(name), Some(value), "header {name}");
            }
            assert_eq!(seen.len(), sent.len(), "headers were added: {seen:?}");
        }
    }
}

/// The format carries any header that [`Headers`] can hold.
pub mod raw_headers {
    use super::*;

    /// In their order, with null and empty apart.
    pub async fn keep_nulls_repeats_and_bytes(rig: &Rig) {
        let mut headers = Headers::new();
        headers.append("twice", Some(b"1"));
        headers.append("null", None);
        headers.append("empty", Some(b""));
        headers.append("twice", Some(b"2"));
        headers.append("odd name: ü", Some(b" \xff\0\r\n "));
        let (_, runs, letter) = journey(rig, |event| event.headers(&headers)).await;
        for seen in runs.iter().map(Context::headers).chain([&letter.headers]) {
            assert_eq!(Vec::from_iter(seen.iter()), Vec::from_iter(headers.iter()));
        }
    }
}

/// Payloads need not be JSON.
pub mod raw_bytes {
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;

    /// Every byte value, an empty payload and a tombstone; in events, requests and replies.
    pub async fn arrive_unchanged(rig: &Rig) {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let record = Arc::clone(&seen);
        let router = Router::new().request(CALL, async |payload: Bytes| payload).event(
            EVENT,
            move |context: Context, payload: Bytes| async move {
                record.lock().push((!context.is_tombstone()).then_some(payload));
            },
        );
        let client = rig.worker(router).await.client;
        let every_byte = Bytes::from_iter(0..=255);
        client.emit(EVENT, ()).tombstone().await.expect("the emit is confirmed");
        for payload in [Bytes::new(), every_byte.clone()] {
            client.emit(EVENT, payload.clone()).await.expect("the emit is confirmed");
            let reply = client.send_as::<Bytes>(CALL, payload.clone()).await;
            assert_eq!(reply.expect("the call is answered"), payload);
        }
        rig.until("three events arrive", || seen.lock().len() >= 3).await;
        seen.lock().sort();
        assert_eq!(*seen.lock(), [None, Some(Bytes::new()), Some(every_byte)]);
    }
}

/// The broker takes the largest message that the defaults allow.
pub mod size_limit {
    use super::*;

    /// As an event, a dead letter, a request and a reply. One byte more is refused.
    pub async fn is_exactly_a_million_bytes(rig: &Rig) {
        let of_size = |size: usize| {
            let padding = "x".repeat(size - r#"{"n":0,"padding":""}"#.len());
            Bytes::from(format!(r#"{{"n":0,"padding":"{padding}"}}"#))
        };
        let journal = Journal::default();
        let long_error = journal.handler("event", async |_| Err("e".repeat(5000).into()));
        let router = on_event(long_error.attempts(1)).request(CALL, journal.succeed("call"));
        let worker = rig.worker(router).await;
        let largest = of_size(1_000_000);
        worker.client.emit(EVENT, largest.clone()).await.expect("the largest event is confirmed");
        let reply = worker.client.send_as::<Bytes>(CALL, largest.clone()).await;
        assert!(reply.expect("the largest call is answered") == largest, "the reply changed");
        rig.until("the event is given up", || worker.count(Counter::DeadLetters) > 0).await;
        let [letter] = rig.dead_letters(&worker).await;
        assert!(*letter.envelope.body() == largest, "the dead letter's payload changed");
        let refused = worker.client.emit(EVENT, of_size(1_000_001)).await;
        assert_eq!(refused.map_err(|error| error.kind()), Err(ErrorKind::TooLarge));
    }
}

/// Every valid subject works, whatever the broker's own rules for names.
pub mod odd_subjects {
    use super::*;

    /// Events and calls, under names that a broker might refuse, expand or confuse.
    pub async fn are_carried_and_kept_apart(rig: &Rig) {
        let longest = "é".repeat(100);
        let subjects = ["a.b", "a_b", "A.b", "a.>", "заказ:{1}/%2E$#?[\\].создан", &longest];
        let journal = Journal::default();
        let mut router = Router::new();
        for (n, subject) in (0..).zip(subjects) {
            let own_only =
                journal.handler("worker", move |run: Run| async move { run.fail_if(run.n != n) });
            router = router.event(subject, own_only.clone()).request(subject, own_only);
        }
        let worker = rig.worker(router).await;
        join_all((0..).zip(subjects).map(async |(n, subject)| {
            worker.emit(subject, n..n + 1).await;
            worker.assert_answered(subject, n).await;
        }))
        .await;
        rig.until_started(&journal, 2 * subjects.len()).await;
        rig.quiet().await;
        assert_eq!(journal.numbers(|_| true), [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]);
        for run in journal.runs() {
            assert_eq!(run.context.subject().as_str(), subjects[run.n as usize]);
            assert_eq!(run.outcome, Outcome::Handled, "{} was misrouted", run.context.subject());
        }
    }
}
