//! Sending a batch, with each key in order.
//!
//! A row is sent only after the broker has confirmed the one before it with the same key. So
//! whichever writes fail or arrive late, and however many relays believe that they hold the lease,
//! the first copies of a key's events are stored in order.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use futures::{StreamExt, stream::FuturesUnordered};
use postroad_core::{Envelope, Error, ErrorKind, MessageId, Outlet};
use tokio_util::sync::CancellationToken;

use super::{
    aside::{Aside, Marks},
    batch::Row,
    leases::Term,
};

/// What became of a batch's rows.
#[derive(Default)]
pub(super) struct Outcome {
    pub sent: Vec<(i64, MessageId)>,
    pub parked: Vec<(i64, Error)>,
    /// Rows that must wait with those set aside.
    pub held_back: Vec<(i64, Marks)>,
    /// The other rows that are neither sent nor parked, in order.
    pub left: Vec<(i64, Marks)>,
    /// For each row that was offered, the mark of its subject and whether the broker took it.
    pub answers: Vec<(usize, bool)>,
    /// The errors that another try may not meet.
    pub failures: Vec<Error>,
}

/// Sends `rows`, apart from those in `confirmed`, until `term` ends or `abandon` is cancelled.
pub(super) async fn publish(
    outlet: &Outlet,
    rows: Vec<Row>,
    confirmed: &BTreeMap<i64, MessageId>,
    aside: &Aside,
    term: &Term,
    abandon: &CancellationToken,
) -> Outcome {
    let mut outcome = Outcome::default();
    let mut queue = Vec::with_capacity(rows.len());
    let mut held_keys = HashSet::default();
    for Row { seq, event } in rows {
        match event {
            Ok(event) if confirmed.get(&seq) == Some(&event.id) => {
                outcome.sent.push((seq, event.id));
            }
            Ok(event) => {
                let marks = aside.marks(&event);
                if aside.holds_back(marks) || marks.key.is_some_and(|key| held_keys.contains(&key))
                {
                    held_keys.extend(marks.key);
                    outcome.held_back.push((seq, marks));
                } else {
                    queue.push(Queued::new(seq, marks, event));
                }
            }
            Err(error) => outcome.parked.push((seq, error)),
        }
    }
    abandon.run_until_cancelled(send(outlet, &mut queue, term, &mut outcome)).await;
    outcome.left =
        queue.iter().filter(|row| !row.is_settled).map(|row| (row.seq, row.marks)).collect();
    outcome
}

struct Queued {
    seq: i64,
    marks: Marks,
    id: MessageId,
    /// `None` once it is under way.
    event: Option<Envelope>,
    /// The place in the queue of the next row with the same key.
    follower: Option<usize>,
    is_settled: bool,
}

impl Queued {
    fn new(seq: i64, marks: Marks, event: Envelope) -> Self {
        Self {
            seq,
            marks,
            id: event.id.clone(),
            event: Some(event),
            follower: None,
            is_settled: false,
        }
    }
}

async fn send(outlet: &Outlet, queue: &mut [Queued], term: &Term, outcome: &mut Outcome) {
    let start = |place: usize, queue: &mut [Queued]| {
        let event = queue[place].event.take().filter(|_| term.is_running())?;
        Some(async move { (place, outlet.emit(event).await) })
    };
    let leaders = link_keys(queue);
    let mut under_way: FuturesUnordered<_> =
        leaders.into_iter().filter_map(|place| start(place, queue)).collect();
    while let Some((place, result)) = under_way.next().await {
        let row = &mut queue[place];
        outcome.answers.push((row.marks.subject, result.is_ok()));
        match result {
            Ok(()) => outcome.sent.push((row.seq, row.id.clone())),
            Err(error) if is_the_rows_fault(&error) => outcome.parked.push((row.seq, error)),
            Err(error) => {
                outcome.failures.push(error);
                continue;
            }
        }
        row.is_settled = true;
        let follower = row.follower;
        under_way.extend(follower.and_then(|place| start(place, queue)));
    }
}

/// Links each row to its follower, and returns the places of the rows that follow none.
fn link_keys(queue: &mut [Queued]) -> Vec<usize> {
    let mut leaders = Vec::new();
    let mut latest = HashMap::default();
    for (place, Queued { event, follower, .. }) in queue.iter_mut().enumerate() {
        let key = event.as_ref().and_then(|event| event.key.as_deref());
        match key.and_then(|key| latest.insert(key, follower)) {
            Some(previous) => *previous = Some(place),
            None => leaders.push(place),
        }
    }
    leaders
}

fn is_the_rows_fault(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), InvalidPayload | InvalidSubject | InvalidTarget | TooLarge | Unsupported)
}
