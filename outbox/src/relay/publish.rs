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
    batch::Row,
    deferred::{Deferred, RowHashes},
    leases::LeaseExpiry,
};

/// What became of a batch's rows.
#[derive(Default)]
pub(super) struct Outcome {
    pub sent: Vec<(i64, MessageId)>,
    pub parked: Vec<(i64, Error)>,
    /// Rows that must wait with the deferred ones.
    pub held_back: Vec<(i64, RowHashes)>,
    /// The other rows that are neither sent nor parked, in order.
    pub left: Vec<(i64, RowHashes)>,
    /// For each row that was offered, the hash of its subject and whether the broker took it.
    pub answers: Vec<(usize, bool)>,
    /// The errors that another try may not meet.
    pub failures: Vec<Error>,
}

/// Sends `rows`, apart from those in `confirmed`, until `expiry` passes or `abandon` is cancelled.
pub(super) async fn publish(
    outlet: &Outlet,
    rows: Vec<Row>,
    confirmed: &BTreeMap<i64, MessageId>,
    deferred: &Deferred,
    expiry: &LeaseExpiry,
    abandon: &CancellationToken,
) -> Outcome {
    let mut outcome = Outcome::default();
    let mut batch = Vec::with_capacity(rows.len());
    let mut held_keys = HashSet::default();
    for Row { seq, event } in rows {
        match event {
            Ok(event) if confirmed.get(&seq) == Some(&event.id) => {
                outcome.sent.push((seq, event.id));
            }
            Ok(event) => {
                let hashes = deferred.hashes(&event);
                if deferred.holds_back(hashes)
                    || hashes.key.is_some_and(|key| held_keys.contains(&key))
                {
                    held_keys.extend(hashes.key);
                    outcome.held_back.push((seq, hashes));
                } else {
                    batch.push(BatchRow::new(seq, hashes, event));
                }
            }
            Err(error) => outcome.parked.push((seq, error)),
        }
    }
    abandon.run_until_cancelled(send(outlet, &mut batch, expiry, &mut outcome)).await;
    outcome.left =
        batch.iter().filter(|row| !row.is_settled).map(|row| (row.seq, row.hashes)).collect();
    outcome
}

struct BatchRow {
    seq: i64,
    hashes: RowHashes,
    id: MessageId,
    /// This is `None` once the event has been given to the transport.
    event: Option<Envelope>,
    /// The place in the batch of the next row with the same key.
    next_of_key: Option<usize>,
    is_settled: bool,
}

impl BatchRow {
    fn new(seq: i64, hashes: RowHashes, event: Envelope) -> Self {
        Self {
            seq,
            hashes,
            id: event.id.clone(),
            event: Some(event),
            next_of_key: None,
            is_settled: false,
        }
    }
}

async fn send(
    outlet: &Outlet,
    batch: &mut [BatchRow],
    expiry: &LeaseExpiry,
    outcome: &mut Outcome,
) {
    let start = |place: usize, batch: &mut [BatchRow]| {
        if expiry.has_passed() {
            return None;
        }
        let event = batch[place].event.take()?;
        Some(async move { (place, outlet.emit(event).await) })
    };
    let first_of_keys = link_keys(batch);
    let mut in_flight: FuturesUnordered<_> =
        first_of_keys.into_iter().filter_map(|place| start(place, batch)).collect();
    while let Some((place, result)) = in_flight.next().await {
        let row = &mut batch[place];
        outcome.answers.push((row.hashes.subject, result.is_ok()));
        match result {
            Ok(()) => outcome.sent.push((row.seq, row.id.clone())),
            Err(error) if is_the_rows_fault(&error) => outcome.parked.push((row.seq, error)),
            Err(error) => {
                outcome.failures.push(error);
                continue;
            }
        }
        row.is_settled = true;
        let next_of_key = row.next_of_key;
        in_flight.extend(next_of_key.and_then(|place| start(place, batch)));
    }
}

/// Links each row to the next of its key, and returns the places of the rows that can go first.
fn link_keys(batch: &mut [BatchRow]) -> Vec<usize> {
    let mut first_of_keys = Vec::new();
    let mut latest = HashMap::default();
    for (place, BatchRow { event, next_of_key, .. }) in batch.iter_mut().enumerate() {
        let key = event.as_ref().and_then(|event| event.key.as_deref());
        match key.and_then(|key| latest.insert(key, next_of_key)) {
            Some(previous) => *previous = Some(place),
            None => first_of_keys.push(place),
        }
    }
    first_of_keys
}

fn is_the_rows_fault(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), InvalidPayload | InvalidSubject | InvalidTarget | TooLarge | Unsupported)
}
