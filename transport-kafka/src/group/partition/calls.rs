//! What a partition does for calls: it keeps their callers, starts or hands them over, and replies.

use std::{sync::Arc, time::Duration};

use postroad_core::{
    Counter, ErrorKind, MessageId, Result,
    transport::{Reply, Settle},
};
use tokio::time::Instant;

use super::{Admitted, Partition, waiting::weight};
use crate::{
    broker::Broker,
    names::Place,
    record::{Call, Content, Incoming, Record, ReplyAddress},
};

/// The deadline of a caller that would wait for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) struct Caller {
    request: MessageId,
    address: ReplyAddress,
    deadline: Option<Instant>,
}

impl Partition {
    /// Takes the caller out of a request, and sets the request's deadline by the broker's clock.
    pub(super) fn take_caller(
        &self,
        Incoming { envelope, call, .. }: &mut Incoming,
    ) -> Option<Caller> {
        let call = call.take()?;
        let by_broker = call.expires_at.map(|expiry| {
            let left = expiry.saturating_sub(self.broker.clock.best_guess()).max(0);
            Instant::now() + Duration::from_millis(left.unsigned_abs()).min(LONGEST_WAIT)
        });
        envelope.deadline = by_broker.or(envelope.deadline);
        Some(Caller {
            request: envelope.id.clone(),
            address: call.reply_to,
            deadline: envelope.deadline,
        })
    }

    /// Starts the [waiting](super::waiting) calls that their routes have room for, and hands over
    /// those that cannot stay. Returns whether there were any.
    pub fn dispatch_calls(self: &Arc<Self>) -> bool {
        if self.content != Content::ServiceRequests {
            return false;
        }
        let mut state = self.lock_state();
        if state.waiting.is_empty() || !self.lease.is_held(Instant::now()) {
            return false;
        }
        let batches = state.waiting.take_startable(&self.feed);
        let is_blocked =
            state.waiting.is_full() || !state.tracker.has_room_for(state.tracker.cursor());
        let leaving = state.waiting.begin_hand_overs(&self.feed, is_blocked);
        drop(state);

        let has_any = !batches.is_empty() || !leaving.is_empty();
        for (lane, size, batch) in batches {
            self.push(lane, size, batch);
        }
        for call in leaving {
            let partition = Arc::clone(self);
            self.broker.spawn_task("handing a call over", partition.hand_over(call));
        }
        has_any
    }

    /// Moves a call to the topic of its subject, which only the replicas with that route read. The
    /// write is not repeated, because the call could then run twice.
    async fn hand_over(self: Arc<Self>, call: Admitted) {
        let (tag, weight) = (call.offset as u64, weight(&call));
        match self.write_for_siblings(call).await {
            Ok(()) => self.done(tag),
            Err(error) => {
                self.reply(tag, Err(error.with_responder(&*self.broker.identity.service)))
            }
        }
        self.lock_state().waiting.end_hand_over(weight);
    }

    async fn write_for_siblings(&self, call: Admitted) -> Result<()> {
        let (broker, request) = (&self.broker, call.incoming.envelope);
        if request.time_left() == Some(Duration::ZERO) {
            broker.identity.counters.add(Counter::RequestsExpired, 1);
            return Ok(());
        }
        let address = self.lock_state().callers.get(&call.offset).map(|it| it.address.clone());
        let Some(address) = address else { return Ok(()) };
        let place = Place::Requests(request.subject.clone(), Some(broker.identity.service.clone()));
        let mut record = broker.format.request(request, &address, broker.clock.now())?;
        if call.takeovers > 0 {
            record.put(Call::MAY_HAVE_RUN, Some(b"1"));
        }
        broker.write(place, record).await.map(drop)
    }

    /// Writes a reply, again if need be while its caller waits, and then runs `afterwards`.
    pub(super) fn answer(
        &self,
        caller: Caller,
        reply: Reply,
        afterwards: impl FnOnce() + Send + 'static,
    ) {
        let broker = Arc::clone(&self.broker);
        let Caller { request, address, deadline } = caller;
        let write = move |broker: &Arc<Broker>| {
            let record = broker.format.reply(&request, reply.clone());
            let record = Record { partition: Some(address.partition), ..record };
            broker.write(Place::Named(address.topic.clone()), record)
        };
        let mut written = write(&broker);
        self.broker.spawn_task("sending a reply", async move {
            while let Err(error) = written.await {
                let is_awaited = deadline.is_some_and(|deadline| Instant::now() < deadline);
                if !is_awaited
                    || broker.closed.is_cancelled()
                    || error.kind() == ErrorKind::TooLarge
                {
                    tracing::warn!("a reply is lost: {error}");
                    break;
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
                written = write(&broker);
            }
            afterwards();
        });
    }
}
