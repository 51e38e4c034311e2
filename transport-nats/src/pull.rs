//! Asking a consumer for messages.

use std::time::Duration;

use async_nats::{HeaderMap, StatusCode, jetstream};
use futures::StreamExt;
use postroad_core::{
    Bytes, Result,
    broker::{Capacity, Frame, Received, Stored},
};
use serde_json::json;

use crate::{failed, streams::Streams};

/// The server ends a pull with a status, except when its messages use up its bytes exactly.
const LONGEST_GAP: Duration = Duration::from_secs(2);

/// A message, and its number among its consumer's deliveries.
pub(crate) struct Pulled {
    pub received: Received,
    pub number: u64,
}

/// Gives what the consumer has now, or else waits this long for the first message.
///
/// No request stays open afterwards, so no message arrives that `Managed` does not know of.
pub(crate) async fn pull(
    streams: &Streams,
    stream: &str,
    consumer: &str,
    capacity: Capacity,
    wait: Duration,
) -> Result<Vec<Pulled>> {
    let client = &streams.client;
    let request = json!({
        "batch": capacity.messages,
        // The server holds back a message that does not fit, so there must be room for the largest.
        "max_bytes": capacity.bytes.max(client.max_payload() + 4096),
        "no_wait": true,
        "expires": wait.as_nanos() as u64,
    });
    let inbox = client.new_inbox();
    let mut answers = client.subscribe(inbox.clone()).await.map_err(failed)?;
    let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}");
    client.publish_with_reply(subject, inbox, request.to_string().into()).await.map_err(failed)?;

    let mut pulled = Vec::new();
    while pulled.len() < capacity.messages {
        let answer = if pulled.is_empty() {
            answers.next().await
        } else {
            tokio::time::timeout(LONGEST_GAP, answers.next()).await.unwrap_or(None)
        };
        match answer {
            Some(message) if message.status.is_none() => {
                pulled.push(decode(jetstream::Message {
                    message,
                    context: streams.jetstream.clone(),
                })?);
            }
            _ if !pulled.is_empty() => break,
            Some(end)
                if matches!(end.status, Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT)) =>
            {
                break;
            }
            Some(end) => {
                let why = end.description.unwrap_or_else(|| "it does not answer".into());
                return Err(failed(format!("could not read from the consumer {consumer}: {why}")));
            }
            None => return Err(failed("the connection was lost")),
        }
    }
    Ok(pulled)
}

fn decode(message: jetstream::Message) -> Result<Pulled> {
    let info = message.info().map_err(failed)?;
    let headers = message.headers.iter().flat_map(HeaderMap::iter);
    let headers = headers.flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
    let frame = Frame::new(headers, message.payload.clone());
    let stored_at = (info.published.unix_timestamp_nanos() / 1_000_000) as u64;
    let stored = Stored::new(info.stream_sequence, stored_at, frame);
    let ack_subject =
        Bytes::copy_from_slice(message.reply.as_deref().unwrap_or_default().as_bytes());
    let received = Received::new(stored, info.delivered as u32).with_receipt(ack_subject);
    Ok(Pulled { received, number: info.consumer_sequence })
}
