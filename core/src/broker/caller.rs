//! Making calls, and reading their replies from an address of this replica's own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{
    sync::{Notify, OnceCell},
    time::{Instant, sleep, timeout_at},
};

use super::{
    Frame, Inspect,
    connection::{Connection, LARGEST_READ, RETRY},
    publisher::publish_failed,
    replica::Replica,
};
use crate::{
    Envelope, Error, ErrorKind, Result,
    cluster::{Destination, Document, LAST_POSITION, Store},
    transport::{PendingCalls, Reply},
};

/// Under this prefix each caller says until when its replies are wanted, by the broker's clock.
const CALLERS: &str = "caller.";
/// A caller that has not renewed its entry for this many leases, and at least ten minutes, is gone.
const LEASES_TO_EXPIRY: u32 = 60;
const SHORTEST_EXPIRY: Duration = Duration::from_secs(600);
/// Replies that were read are removed once there are this many, or this many bytes, or a lull.
const MOST_READ_REPLIES: (usize, usize) = (4096, 16 << 20);
/// For how long a subject is taken to be served without asking again.
const SERVED_FOR: Duration = Duration::from_secs(10);

pub(super) struct Caller {
    replica: Replica,
    id: Arc<SmolStr>,
    calls: PendingCalls,
    /// When each was last found to be served.
    served: Mutex<HashMap<Destination, Instant>>,
    /// Set by the first call, so that a replica that makes none leaves nothing behind.
    started: OnceCell<()>,
    /// A call ended without its reply, which may still be written.
    may_get_late_replies: AtomicBool,
    /// Rung when this caller finds that others took it for gone, and removed its address.
    was_removed: Notify,
}

impl Caller {
    pub fn new(replica: &Replica) -> Arc<Self> {
        Arc::new(Self {
            id: Arc::new(replica.identity().replica.clone()),
            replica: replica.clone(),
            calls: PendingCalls::default(),
            served: Mutex::default(),
            started: OnceCell::new(),
            may_get_late_replies: AtomicBool::new(false),
            was_removed: Notify::new(),
        })
    }

    pub async fn call(self: &Arc<Self>, request: Envelope) -> Reply {
        let unanswered = scopeguard::guard((), |()| self.may_get_late_replies.store(true, Relaxed));
        let deadline = Instant::now() + self.replica.identity().settings.publish_timeout;
        let reply = self.calls.register(request.id.clone()).reply();
        let send = async {
            let failure = match self.send(request, deadline).await {
                Ok(()) => return std::future::pending().await,
                Err(failure) => failure,
            };
            // A request whose confirmation was lost may be answered all the same.
            if failure.kind() == ErrorKind::PublishFailed {
                tokio::time::sleep_until(deadline).await;
            }
            failure
        };
        tokio::select! {
            biased;
            reply = reply => {
                if !reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::Shutdown) {
                    scopeguard::ScopeGuard::into_inner(unanswered);
                }
                reply
            }
            failure = send => Err(failure),
        }
    }

    /// Fails waiting and later calls with `SHUTDOWN`.
    pub fn fail_calls(&self) {
        self.calls.close();
    }

    /// Removes what the broker keeps for this caller. If replies may still come, others do that later.
    pub async fn leave(&self) -> Result<()> {
        if self.started.initialized() && !self.may_get_late_replies.load(Relaxed) {
            remove_caller(&self.replica.connection, &self.id).await?;
        }
        Ok(())
    }

    async fn send(self: &Arc<Self>, request: Envelope, deadline: Instant) -> Result<()> {
        let to = Destination::Requests(request.subject.clone(), request.target.clone());
        let is_served = self.served.lock().get(&to).is_some_and(|at| at.elapsed() < SERVED_FOR);
        if !is_served {
            self.prepare_by(deadline, &to).await?;
        }
        let frame = Frame::request(request, &self.id, self.replica.connection.clock.latest());
        let limit = deadline.saturating_duration_since(Instant::now());
        self.replica.publisher.publish_within(limit, &to, frame).await
    }

    async fn prepare_by(self: &Arc<Self>, deadline: Instant, to: &Destination) -> Result<()> {
        let mut failure = Error::new(ErrorKind::Unavailable, "the broker did not answer in time");
        while let Ok(prepared) = timeout_at(deadline, self.prepare(to)).await {
            match prepared {
                Err(error) if error.kind() != ErrorKind::NotFound => failure = error,
                known => return known,
            }
            if timeout_at(deadline, sleep(RETRY.max)).await.is_err() {
                break;
            }
        }
        Err(publish_failed(failure))
    }

    /// Checks that something has served `to`, and starts to read replies.
    async fn prepare(self: &Arc<Self>, to: &Destination) -> Result<()> {
        let connection = &self.replica.connection;
        if connection.get(&to.served_key()).await?.is_none() {
            let monitor = &self.replica.monitor;
            monitor.refresh().await?;
            if monitor.is_recovering() {
                return Err(Error::new(ErrorKind::Unavailable, "the broker has lost its data"));
            }
            return Err(not_found(to));
        }
        let start = || async {
            self.renew().await?;
            connection.tasks.spawn("the reader of replies", Arc::clone(self).read_replies());
            connection.tasks.spawn("the caller's renewal", Arc::clone(self).keep_renewing());
            Ok::<_, Error>(())
        };
        self.started.get_or_try_init(start).await?;
        self.served.lock().insert(to.clone(), Instant::now());
        Ok(())
    }

    async fn read_replies(self: Arc<Self>) {
        let monitor = &self.replica.monitor;
        loop {
            // Positions begin again after a loss of data, and may do so after a removal.
            let epoch = monitor.directory().epoch.clone();
            tokio::select! {
                biased;
                () = monitor.data_lost(&epoch) => {}
                () = self.was_removed.notified() => {}
                () = self.read_from_the_start() => {}
            }
        }
    }

    /// It never returns.
    async fn read_from_the_start(&self) {
        let connection = &self.replica.connection;
        let mut vital = connection.vitals.register("reading replies");
        let address = Destination::Replies(SmolStr::clone(&self.id)).address();
        let (mut cursor, mut messages, mut bytes) = (0, 0, 0);
        loop {
            let read = connection.read(&address, cursor, LARGEST_READ, connection.tasks.closed());
            let Some(replies) = vital.report(read.await).await else { continue };
            for stored in &replies {
                (cursor, messages, bytes) =
                    (stored.position, messages + 1, bytes + stored.frame.size());
                if let Some((request, reply)) = stored.frame.to_reply() {
                    self.calls.complete(&request, reply);
                }
            }
            let is_lull = replies.is_empty() && messages > 0;
            if is_lull || messages >= MOST_READ_REPLIES.0 || bytes >= MOST_READ_REPLIES.1 {
                (messages, bytes) = (0, 0);
                let (shared, address) = (Arc::clone(connection), address.clone());
                // A failure leaves them for the next time.
                let trim = async move { drop(shared.trim(&address, cursor).await) };
                connection.tasks.spawn("trimming replies", trim);
            }
        }
    }

    fn expiry(&self) -> Duration {
        (self.replica.identity().settings.lease * LEASES_TO_EXPIRY).max(SHORTEST_EXPIRY)
    }

    async fn keep_renewing(self: Arc<Self>) {
        loop {
            if let Err(error) = remove_expired_callers(&self.replica.connection).await {
                tracing::debug!("could not remove the replies of callers that are gone: {error}");
            }
            sleep(self.expiry() / 4).await;
            if let Err(error) = self.renew().await {
                tracing::debug!("could not renew this caller's entry: {error}");
            }
        }
    }

    async fn renew(&self) -> Result<()> {
        let connection = &*self.replica.connection;
        connection.read_clock().await?;
        let until = connection.clock.latest().saturating_add(self.expiry().as_millis() as u64);
        let renew = |stored: &mut u64| {
            *stored = until;
            Ok(())
        };
        let mut entry = Document::load(connection, format!("{CALLERS}{}", self.id)).await?;
        if entry.version().is_none() && self.started.initialized() {
            self.was_removed.notify_one();
        }
        entry.update(connection, renew).await
    }
}

async fn remove_expired_callers(connection: &Connection) -> Result<()> {
    for key in connection.keys(CALLERS).await? {
        let until = Document::<u64>::load(connection, key.clone()).await?.into_value();
        if until < connection.clock.earliest() {
            remove_caller(connection, key.trim_start_matches(CALLERS)).await?;
        }
    }
    Ok(())
}

async fn remove_caller(connection: &Connection, replica: &str) -> Result<()> {
    connection.trim(&Destination::Replies(replica.into()).address(), LAST_POSITION).await?;
    connection.remove(&format!("{CALLERS}{replica}")).await
}

fn not_found(requests: &Destination) -> Error {
    let why = match requests {
        Destination::Requests(subject, Some(service)) => {
            format!("{service} does not serve {subject}")
        }
        Destination::Requests(subject, None) => format!("nothing serves {subject}"),
        other => format!("nothing serves {}", other.address()),
    };
    Error::new(ErrorKind::NotFound, why)
}
