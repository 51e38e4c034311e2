//! Writing a batch, so that no failure can store a key's events out of order.

use std::{collections::HashSet, time::Duration};

use async_nats::{
    HeaderMap, StatusCode, Subject,
    jetstream::{publish::PublishAck, response::Response},
};
use futures::StreamExt;
use postroad_core::broker::{Address, Frame, PublishError};

use crate::{failed, streams::Streams};

/// A cluster that changes its leader drops some messages with no answer.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// Large frames get more time, at this many bytes a second.
const SLOW_LINK: usize = 100_000;
/// JetStream's status for trouble that may pass, such as an election.
const UNAVAILABLE: usize = 503;

/// What the server said of a run of frames, if it did not store them all.
enum Failure {
    /// No stream took any of them.
    Unheard,
    /// Some may be missing between those that are stored.
    Gap(postroad_core::Error),
    Other(PublishError),
}

impl From<postroad_core::Error> for Failure {
    fn from(error: postroad_core::Error) -> Self {
        Self::Other(error.into())
    }
}

pub(crate) async fn publish(
    streams: &Streams,
    to: &Address,
    frames: &[Frame],
) -> Result<(), PublishError> {
    if streams.is_cluster {
        return publish_in_runs(streams, to, frames).await;
    }
    send(streams, to, frames).await.map_err(|failure| match failure {
        Failure::Unheard => PublishError::NotSent(no_stream(streams, to)),
        // Sending all again would put the missing ones behind later events of their keys.
        Failure::Gap(error) => PublishError::Refused(error),
        Failure::Other(error) => error,
    })
}

/// A change of leader can drop any frames of those on their way. So no two of them have one key.
async fn publish_in_runs(
    streams: &Streams,
    to: &Address,
    frames: &[Frame],
) -> Result<(), PublishError> {
    let mut rest = frames;
    while !rest.is_empty() {
        let mut keys = HashSet::new();
        let has_new_key = |frame: &&Frame| frame.key().is_none_or(|key| keys.insert(key.to_vec()));
        let (run, later) = rest.split_at(rest.iter().take_while(has_new_key).count());
        let bytes: usize = run.iter().map(Frame::size).sum();
        let limit = LONGEST_SILENCE + Duration::from_secs((bytes / SLOW_LINK) as u64);
        match tokio::time::timeout(limit, send(streams, to, run)).await {
            Ok(Ok(())) => rest = later,
            Ok(Err(Failure::Unheard)) if rest.len() == frames.len() => {
                return Err(PublishError::NotSent(no_stream(streams, to)));
            }
            Ok(Err(Failure::Unheard)) | Err(_) => return Err(no_stream(streams, to).into()),
            Ok(Err(Failure::Gap(error))) => return Err(error.into()),
            Ok(Err(Failure::Other(error))) => return Err(error),
        }
    }
    Ok(())
}

/// Sends all frames at once, and then reads the server's answer to each.
async fn send(streams: &Streams, to: &Address, frames: &[Frame]) -> Result<(), Failure> {
    let client = &streams.client;
    let (subject, inbox) =
        (Subject::from(streams.subject_of(to)), Subject::from(client.new_inbox()));
    let answers = client.subscribe(inbox.clone()).await;
    let mut answers = answers.map_err(|_| Failure::Unheard)?;
    for frame in frames {
        let mut headers = HeaderMap::new();
        let body = frame.encode(|name, value| headers.insert(name, value));
        let sent =
            client.publish_with_reply_and_headers(subject.clone(), inbox.clone(), headers, body);
        sent.await.map_err(failed)?;
    }
    let mut unheard = 0;
    for _ in frames {
        let answer = answers.next().await.ok_or_else(|| failed("the connection was lost"))?;
        if answer.status == Some(StatusCode::NO_RESPONDERS) {
            unheard += 1;
            continue;
        }
        match serde_json::from_slice::<Response<PublishAck>>(&answer.payload).map_err(failed)? {
            Response::Ok(_) => {}
            Response::Err { error } if error.code() == UNAVAILABLE => {
                return Err(Failure::Gap(failed(error)));
            }
            Response::Err { error } => {
                return Err(Failure::Other(PublishError::Refused(failed(error))));
            }
        }
    }
    match unheard {
        0 => Ok(()),
        all if all == frames.len() => Err(Failure::Unheard),
        _ => Err(Failure::Gap(no_stream(streams, to))),
    }
}

fn no_stream(streams: &Streams, to: &Address) -> postroad_core::Error {
    failed(format!("the stream {} does not answer", streams.name_for(to)))
}
