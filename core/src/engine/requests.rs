//! The dispatcher of one request route.

use std::{collections::VecDeque, sync::Arc};

use slab::Slab;
use tokio::time::{Instant, MissedTickBehavior};

use super::{
    Inbound, Wiring,
    attempt::Outcome,
    read_ahead::ReadAhead,
    route::BoundRoute,
    runner::{InlineBudget, LEASE_CHECK, Report, RunResult, Runner, Started, TIME_SLICE, Task},
};
use crate::{
    Counter, Error, ErrorKind,
    message::check_size,
    transport::{Delivery, Identity, Lane},
};

struct Dispatcher {
    wiring: Wiring,
    lane: Lane,
    route: Arc<BoundRoute>,
    runner: Runner<RunResult>,
    inline_budget: InlineBudget,
    read_ahead: ReadAhead,
    queue: VecDeque<Delivery>,
    running: Slab<(Task, Delivery)>,
    reported_in_hand: usize,
}

pub(super) async fn dispatch(wiring: Wiring, lane: Lane, route: Arc<BoundRoute>) {
    let (runner, mut reports) =
        Runner::new(wiring.stack.clone(), wiring.identity().supervisor.clone());
    let Wiring { feed, cut_off, .. } = wiring.clone();
    let mut dispatcher = Dispatcher {
        read_ahead: ReadAhead::new(route.concurrency),
        wiring,
        lane: lane.clone(),
        route,
        runner,
        inline_budget: InlineBudget::new(),
        queue: VecDeque::new(),
        running: Slab::new(),
        reported_in_hand: 0,
    };
    let mut leases = feed.watch_leases();
    let mut lease_check = tokio::time::interval(LEASE_CHECK);
    lease_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut stopped, mut cut) = (std::pin::pin!(feed.stopped()), false);
    let mut stopping = false;
    loop {
        while let Ok(report) = reports.try_recv() {
            dispatcher.on_report(report);
        }
        if dispatcher.work() {
            tokio::task::yield_now().await;
            continue;
        }
        if stopping && dispatcher.running.is_empty() {
            return;
        }
        tokio::select! {
            biased;
            () = &mut stopped, if !stopping => {
                stopping = true;
                dispatcher.route.stopping.cancel();
                dispatcher.sweep();
            }
            () = cut_off.cancelled(), if stopping && !cut => {
                cut = true;
                dispatcher.sweep();
            }
            _ = lease_check.tick(), if !dispatcher.running.is_empty() => dispatcher.sweep(),
            () = lane.arrival() => {}
            Some(report) = reports.recv() => dispatcher.on_report(report),
            Ok(()) = leases.changed(), if !dispatcher.running.is_empty() => dispatcher.sweep(),
        }
    }
}

impl Dispatcher {
    fn identity(&self) -> &Identity {
        self.wiring.identity()
    }

    /// Starts what can start. Returns whether the time slice ended first.
    fn work(&mut self) -> bool {
        while let Some(batch) = self.lane.take() {
            for request in batch {
                self.read_ahead.active.add(request.envelope.size());
                if request.takeovers > 0 {
                    self.identity().counters.add(Counter::Takeovers, 1);
                }
                self.queue.push_back(request);
            }
        }
        let mut now = Instant::now();
        let slice_end = now + TIME_SLICE;
        let stopping = self.wiring.feed.is_stopped();
        while now < slice_end && self.running.len() < self.route.concurrency {
            let Some(request) = self.queue.pop_front() else { break };
            if stopping || !request.receipt.lease().is_held(now) {
                self.read_ahead.leave(request.envelope.size());
            } else {
                self.start(request, &mut now);
            }
        }
        self.read_ahead.update_rate(now);
        self.lane.offer(self.read_ahead.room());
        self.report_in_hand(self.read_ahead.active.messages);
        now >= slice_end
    }

    fn report_in_hand(&mut self, in_hand: usize) {
        self.identity().counters.change_in_hand(self.reported_in_hand, in_hand);
        self.reported_in_hand = in_hand;
    }

    fn start(&mut self, request: Delivery, now: &mut Instant) {
        let size = request.envelope.size();
        if has_expired(&request, *now) {
            return self.leave_unstarted(request, *now);
        }
        let message = Inbound::new(
            Arc::clone(&request.envelope),
            Arc::clone(&self.route),
            1,
            request.takeovers > 0,
        );
        let (token, lease) = (self.running.vacant_key(), request.receipt.lease());
        match self.runner.start(token, &self.route, message, lease, &mut self.inline_budget, now) {
            Started::Ended(ran) => self.answer(request, ran),
            Started::Running(task) => {
                self.read_ahead.running.add(size);
                self.running.insert((task, request));
            }
        }
    }

    /// Drops a request whose caller has given up, and releases any other.
    fn leave_unstarted(&mut self, request: Delivery, now: Instant) {
        self.read_ahead.leave(request.envelope.size());
        if has_expired(&request, now) {
            self.identity().counters.add(Counter::RequestsExpired, 1);
            request.receipt.done();
        }
    }

    fn on_report(&mut self, report: Report<RunResult>) {
        let (_, request) = self.running.remove(report.token);
        let size = request.envelope.size();
        self.read_ahead.running.remove(size);
        if let Some(ran) = report.result {
            if let Some(time) = ran.first_poll_time {
                self.inline_budget.record(time);
            }
            return self.answer(request, ran);
        }
        self.read_ahead.leave(size);
        // After a lease that was simply lost, another replica runs the call and answers it.
        if self.wiring.cut_off.is_cancelled() || request.receipt.lease().is_recalled() {
            let why = "the responder stopped while the call was running";
            let error = Error::new(ErrorKind::Shutdown, why);
            request.receipt.reply(Err(error.with_responder(&*self.identity().service)));
        }
    }

    fn answer(&mut self, request: Delivery, ran: RunResult) {
        self.route.record(&ran);
        let result = match ran.outcome {
            Outcome::Succeeded(payload) => Ok(payload),
            Outcome::Failed(failure) => Err(failure),
            Outcome::NotStarted => return self.leave_unstarted(request, Instant::now()),
        };
        let Delivery { envelope, receipt, .. } = request;
        self.read_ahead.leave(envelope.size());
        let Identity { service, settings, counters, .. } = self.identity();
        let limit = settings.max_message_size;
        let reply = match result {
            Ok(payload) => check_size("the reply", payload.len(), limit).map(|()| payload),
            Err(failure) => Err(match failure.public() {
                Some(own) => check_size("the handler's error", own.to_json().len(), limit)
                    .err()
                    .unwrap_or_else(|| own.clone()),
                None => {
                    let (id, subject) = (&envelope.id, &envelope.subject);
                    let handler = self.route.route.name.as_str();
                    let error = failure.to_string();
                    tracing::error!(?id, %subject, handler, error, "a request handler failed");
                    let why = format_args!("the handler failed; its log has message {id}");
                    Error::new(ErrorKind::HandlerError, why)
                }
            }),
        };
        counters.add(
            if reply.is_ok() { Counter::RequestsHandled } else { Counter::RequestFailures },
            1,
        );
        receipt.reply(reply.map_err(|error| error.with_responder(service.as_str())));
    }

    /// Releases what may no longer start, and cancels what may no longer run.
    fn sweep(&mut self) {
        let (now, stopping) = (Instant::now(), self.wiring.feed.is_stopped());
        self.queue.retain(|request| {
            let keep = !stopping && request.receipt.lease().is_held(now);
            if !keep {
                self.read_ahead.leave(request.envelope.size());
            }
            keep
        });
        self.route.swept.notify_waiters();
        let cut_off = self.wiring.cut_off.is_cancelled();
        for (_, (task, request)) in &self.running {
            if cut_off || request.receipt.lease().is_lost(now) {
                task.abort();
            }
        }
    }
}

fn has_expired(request: &Delivery, now: Instant) -> bool {
    request.envelope.deadline.is_some_and(|deadline| deadline <= now)
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.report_in_hand(0);
    }
}
