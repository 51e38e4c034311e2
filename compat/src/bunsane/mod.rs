//! BunSane's messages and replies. Each is one JSON object, which is signed if the fleet has a secret.

mod signature;

use bytes::Bytes;
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result, SmolStr, Subject, transport::Reply,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use crate::common::{self, Loose};
use signature::Signer;

const NAME: &str = "BunSane";
const REQUEST: &str = "rpc_request";
/// The tracing layer adds these to every message, and the format has no place for them.
const TRACE_CONTEXT: [&str; 3] = ["traceparent", "tracestate", "baggage"];
/// How BunSane begins the message of the `NOT_FOUND` that no handler gave.
const NO_HANDLER: &str = "No RPC handler for ";

/// Writes and reads the messages of one fleet.
pub struct Format {
    signer: Option<Signer>,
}

/// A message that was read.
#[derive(Debug)]
pub enum Decoded {
    /// An event.
    Event(Envelope),
    /// A request.
    Request {
        /// The request, with its deadline.
        request: Envelope,
        /// Where its sender wants the reply. The transport must check this before it writes there.
        reply_to: SmolStr,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outgoing<'a> {
    kind: &'a str,
    source_app: &'a str,
    event: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<&'a RawValue>,
    emitted_at: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_id: Option<&'a MessageId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deadline: Option<u64>,
    /// Only Postroad has this field. It names the one handler that a replayed dead letter is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    handler: Option<&'a str>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Incoming<'a> {
    kind: Loose<'a>,
    source_app: Loose<'a>,
    event: Loose<'a>,
    data: Loose<'a>,
    emitted_at: Loose<'a>,
    correlation_id: Loose<'a>,
    reply_to: Loose<'a>,
    deadline: Loose<'a>,
    handler: Loose<'a>,
    sig: Loose<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct OutgoingReply<'a> {
    correlation_id: &'a MessageId,
    source_app: &'a str,
    success: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<OutgoingError<'a>>,
    responded_at: u64,
}

#[derive(Serialize)]
struct OutgoingError<'a> {
    code: &'a str,
    message: &'a str,
    #[serde(skip_serializing_if = "Map::is_empty")]
    extensions: &'a Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct IncomingReply<'a> {
    correlation_id: Loose<'a>,
    source_app: Loose<'a>,
    success: Loose<'a>,
    result: Loose<'a>,
    error: Loose<'a>,
    sig: Loose<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct IncomingError<'a> {
    code: Loose<'a>,
    message: Loose<'a>,
    extensions: Loose<'a>,
}

impl Format {
    /// With a secret, all that is written is signed and all that is read must be.
    pub fn new(secret: Option<&[u8]>) -> Self {
        Self { signer: secret.map(Signer::new) }
    }

    /// Whether it has a secret.
    pub fn signs(&self) -> bool {
        self.signer.is_some()
    }

    /// Encodes an event. Without `keeps_id`, receivers know it by the id that the broker gives it.
    pub fn write_event(&self, event: &Envelope, keeps_id: bool) -> Result<String> {
        let correlation_id = keeps_id.then_some(&event.id);
        self.seal(&Outgoing { correlation_id, ..outgoing("event", event)? })
    }

    /// Encodes a request whose reply is to go to `reply_to`.
    pub fn write_request(&self, request: &Envelope, reply_to: &str) -> Result<String> {
        self.seal(&Outgoing {
            correlation_id: Some(&request.id),
            reply_to: Some(reply_to),
            deadline: common::expiry(request),
            ..outgoing(REQUEST, request)?
        })
    }

    /// Encodes the reply of `app` to the call `id`. A result that cannot be carried becomes an error.
    pub fn write_reply(&self, app: &str, id: &MessageId, reply: &Reply) -> String {
        let json =
            self.reply_json(app, id, reply).or_else(|why| self.reply_json(app, id, &Err(why)));
        json.unwrap_or_default()
    }

    /// Decodes a message. `stored_id` and `stored_at` are the broker's id for it and its time in Unix
    /// milliseconds, which count where the message has none of its own.
    pub fn read(
        &self,
        data: &Bytes,
        stored_id: impl FnOnce() -> MessageId,
        stored_at: u64,
    ) -> Result<Decoded, String> {
        let (json, object) = parse::<Incoming>(data)?;
        self.check(json, object.sig)?;
        let subject = object.event.text().ok_or("it has no subject in `event`")?;
        let own_id = object.correlation_id.text().filter(|id| !id.is_empty());
        let mut message = Envelope::received(
            own_id.as_deref().map_or_else(stored_id, MessageId::from),
            Subject::new(&subject).map_err(|error| error.message().to_owned())?,
            object.source_app.text().map(SmolStr::new).unwrap_or_default(),
            object.emitted_at.millis().unwrap_or(stored_at),
            Some(object.data.payload(data)),
        );
        if object.kind.text().as_deref() != Some(REQUEST) {
            message.handler = object.handler.text().map(SmolStr::new);
            return Ok(Decoded::Event(message));
        }
        let (Some(_), Some(reply_to)) = (own_id, object.reply_to.text()) else {
            return Err("it is a request without `correlationId` or `replyTo`".into());
        };
        message.deadline = object.deadline.millis().map(common::deadline_at);
        Ok(Decoded::Request { request: message, reply_to: reply_to.into() })
    }

    /// The call that a reply is for, and its outcome.
    pub fn read_reply(&self, body: &Bytes) -> Result<(MessageId, Reply), String> {
        let (json, reply) = parse::<IncomingReply>(body)?;
        self.check(json, reply.sig)?;
        let id = MessageId::from(&*reply.correlation_id.text().ok_or("it has no correlation id")?);
        if reply.success.get::<bool>().ok_or("it does not say whether the call succeeded")? {
            return Ok((id, Ok(reply.result.payload(body))));
        }
        let IncomingError { code, message, extensions } = reply.error.get().unwrap_or_default();
        let code = code.to_text().unwrap_or(ErrorKind::HandlerError.code().into());
        let message = message.to_text().unwrap_or("the handler failed".into());
        let mut error = if code == ErrorKind::NotFound.code() && message.starts_with(NO_HANDLER) {
            Error::new(ErrorKind::NotFound, message)
        } else {
            common::remote_error(&code, &message, extensions)
        };
        if let Some(app) = reply.source_app.text() {
            error = error.with_responder(app);
        }
        Ok((id, Err(error)))
    }

    /// Whether `data` says that it is a request. Its signature is not checked.
    pub fn is_request(data: &[u8]) -> bool {
        parse::<Incoming>(data)
            .is_ok_and(|(_, object)| object.kind.text().as_deref() == Some(REQUEST))
    }

    /// Whether `data` has a signature, be it right or wrong.
    pub fn is_signed(data: &[u8]) -> bool {
        parse::<Incoming>(data).is_ok_and(|(_, object)| object.sig.text().is_some())
    }

    fn seal(&self, object: &impl Serialize) -> Result<String> {
        let json = serde_json::to_string(object).unwrap_or_default();
        let Some(signer) = &self.signer else { return Ok(json) };
        signer.sign(json).map_err(|why| common::cannot_carry(NAME, format_args!("a payload {why}")))
    }

    fn check(&self, json: &str, signature: Loose<'_>) -> Result<(), String> {
        let Some(signer) = &self.signer else { return Ok(()) };
        match signature.text() {
            Some(signature) if signer.verifies(json, &signature) => Ok(()),
            Some(_) => Err("its signature is wrong".into()),
            None => Err("it is not signed, and BUNSANE_RPC_SECRET is set".into()),
        }
    }

    fn reply_json(&self, app: &str, id: &MessageId, reply: &Reply) -> Result<String> {
        let result = common::result(NAME, reply);
        self.seal(&OutgoingReply {
            correlation_id: id,
            source_app: app,
            success: result.is_ok(),
            result: result.as_ref().ok().copied().flatten(),
            error: result.as_ref().err().map(|error| OutgoingError {
                code: error.code(),
                message: error.message(),
                extensions: error.extensions(),
            }),
            responded_at: Envelope::now(),
        })
    }
}

/// The parts that events and requests share. It refuses what the format has no place for.
fn outgoing<'a>(kind: &'a str, message: &'a Envelope) -> Result<Outgoing<'a>> {
    if message.target.is_none() {
        let why = format_args!(
            "BunSane addresses every message to one app: send {} with `to(app)`, or --to APP",
            message.subject
        );
        return Err(Error::new(ErrorKind::InvalidTarget, why));
    }
    let mut names = message.headers.iter().map(|(name, _)| name);
    if let Some(name) = names.find(|name| !TRACE_CONTEXT.contains(name)) {
        return Err(common::cannot_carry(NAME, format_args!("headers, such as {name:?}")));
    }
    Ok(Outgoing {
        kind,
        source_app: &message.source,
        event: &message.subject,
        data: common::payload(NAME, message)?,
        emitted_at: message.timestamp,
        correlation_id: None,
        reply_to: None,
        deadline: None,
        handler: message.handler.as_deref(),
    })
}

/// The error for a call that no route of `service` serves, in BunSane's words.
pub fn no_handler(subject: &Subject, service: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("{NO_HANDLER}\"{subject}\" on {service}"))
}

fn parse<'a, T: Deserialize<'a>>(data: &'a [u8]) -> Result<(&'a str, T), String> {
    let json = str::from_utf8(data).map_err(|_| "it is not UTF-8")?;
    // Serde would take a list for a struct, and quote what it does not expect.
    if !json.trim_start().starts_with('{') {
        return Err("it is no JSON object".into());
    }
    Ok((json, serde_json::from_str(json).map_err(|why| format!("its JSON is wrong: {why}"))?))
}
