//! Calls, over core NATS: a request goes straight to one running responder, and is never stored.

use std::{sync::Arc, time::Duration};

use async_nats::{HeaderMap, Message, StatusCode, Subscriber, connection::State};
use futures::StreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result, Subject, async_trait,
    transport::{DeadLetter, Feed, Lane, Lease, Progress, Receipt, Reply, Settle},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::link::{FORMAT, Link, decode, headers_of, put, token, unavailable};

/// With no broker to hold a backlog, a route takes this many bytes of requests and refuses more.
const MAX_BYTES_IN_HAND: usize = 32 << 20;

fn address(link: &Link, service: Option<&str>, subject: &Subject) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    let subject = utf8_percent_encode(subject, ESCAPED);
    match service {
        Some(service) => link.subject(format_args!("calls.to.{}.{subject}", token(service))),
        None => link.subject(format_args!("calls.any.{subject}")),
    }
}

pub(crate) async fn send(link: &Link, request: Envelope) -> Reply {
    let call = link.calls.register(request.id.clone());
    let subject = address(link, request.target.as_deref(), &request.subject);
    let reply_to = link.subject(format_args!("replies.{}.{}", link.identity.replica, request.id));
    let client = link.client.clone();
    let write = async move {
        // The client would keep the request, and send it when its caller may be long gone.
        if client.connection_state() != State::Connected {
            return Err("NATS is not connected".into());
        }
        let mut headers = HeaderMap::new();
        FORMAT.write_request(&request, &reply_to, put(&mut headers));
        let body = request.body().clone();
        let sent = client.publish_with_reply_and_headers(subject, reply_to, headers, body).await;
        sent.map_err(|error| error.to_string())
    };
    link.publish(link.in_turn(write)).await?;
    call.reply().await
}

pub(crate) async fn read_replies(link: &Arc<Link>) -> Result<()> {
    let prefix = link.subject(format_args!("replies.{}.", link.identity.replica));
    let mut replies = link.client.subscribe(format!("{prefix}>")).await.map_err(unavailable)?;
    let shared = Arc::clone(link);
    link.spawn(async move {
        while let Some(message) = replies.next().await {
            if message.status == Some(StatusCode::NO_RESPONDERS) {
                let id = message.subject.trim_start_matches(&prefix).into();
                let error =
                    Error::new(ErrorKind::NotFound, "no running replica serves the subject");
                shared.calls.complete(&id, Err(error));
            } else if let Some((id, reply)) =
                FORMAT.read_reply(headers_of(&message), message.payload.clone())
            {
                shared.calls.complete(&id, reply);
            }
        }
    });
    Ok(())
}

pub(crate) async fn serve(link: &Arc<Link>, feed: &Feed, subjects: &[Subject]) -> Result<()> {
    for (subject, lane) in subjects.iter().filter_map(|s| Some((s, feed.requests(s)?))) {
        let room = Arc::new(Semaphore::new(MAX_BYTES_IN_HAND));
        for service in [None, Some(link.identity.service.as_str())] {
            let requests =
                link.client.queue_subscribe(address(link, service, subject), "postroad".into());
            let requests = requests.await.map_err(unavailable)?;
            let route =
                Route { link: Arc::clone(link), lane: lane.clone(), room: Arc::clone(&room) };
            link.spawn(link.readers.track_future(route.read(requests, feed.clone())));
        }
    }
    Ok(())
}

struct Route {
    link: Arc<Link>,
    lane: Lane,
    room: Arc<Semaphore>,
}

impl Route {
    /// Takes each request as it comes, since its time left is counted from then.
    async fn read(self, mut requests: Subscriber, feed: Feed) {
        let lease = feed.lease();
        let mut until_the_stop = requests.by_ref().take_until(Box::pin(feed.stopped()));
        while let Some(message) = until_the_stop.next().await {
            self.deliver(&message, &lease);
        }
        let _ = requests.drain().await;
        while let Some(message) = requests.next().await {
            self.deliver(&message, &lease);
        }
    }

    fn deliver(&self, message: &Message, lease: &Lease) {
        let request = decode(message, || "unknown".into());
        let replies = self.link.subject("replies.");
        let Some(reply_to) = message.reply.clone().filter(|to| to.starts_with(&replies)) else {
            return;
        };
        let size = u32::try_from(message.length).unwrap_or(u32::MAX);
        let caller = Caller {
            link: Arc::clone(&self.link),
            lease: lease.clone(),
            id: request.envelope.id.clone(),
            reply_to,
            room: Arc::clone(&self.room).try_acquire_many_owned(size).ok(),
        };
        if let Some(defect) = &request.defect {
            caller.reply(0, Err(Error::new(ErrorKind::InvalidPayload, defect)));
        } else if caller.room.is_none() {
            caller.reply(0, Err(unavailable("the responder has too many calls waiting")));
        } else {
            let receipt = Receipt::new(Arc::new(caller), 0);
            self.lane.push(vec![request.into_delivery(receipt, Duration::ZERO)]);
        }
    }
}

/// Settles one request.
struct Caller {
    link: Arc<Link>,
    lease: Lease,
    id: MessageId,
    reply_to: async_nats::Subject,
    room: Option<OwnedSemaphorePermit>,
}

#[async_trait]
impl Settle for Caller {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn reply(&self, _: u64, reply: Reply) {
        let mut headers = HeaderMap::new();
        let body = FORMAT.write_reply(&self.id, reply, put(&mut headers));
        self.link.post(self.reply_to.clone(), headers, body);
    }

    fn release(&self, tag: u64, _: Option<Progress>) {
        let why = "the responder stopped before the call started";
        self.reply(tag, Err(Error::new(ErrorKind::Shutdown, why)));
    }

    fn done(&self, _: u64) {}

    async fn dead_letter(&self, _: u64, _: &DeadLetter) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "a call makes no dead letter"))
    }
}
