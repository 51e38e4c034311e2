//! BunSane's entries: one field, `data`, which holds a JSON object.

use bytes::Bytes;
use postroad_compat::Loose;
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result, SmolStr, Subject,
    transport::{Identity, Reply},
};
use redis::Cmd;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use super::{Fields, Message, Peer, checked_address, letters, signature::Signer};
use crate::{
    connection::command,
    wire::{Entry, EntryId},
};

const NAME: &str = "BunSane";
const DATA: &str = "data";
const REQUEST: &str = "rpc_request";
pub(crate) const REPLY_PREFIX: &str = "rpc:responses:";
/// Begins the UUID of a Postroad caller, which trims its own reply stream.
const OWN_CALLER: &str = "7057e0ad";
/// A BunSane caller never trims, so responders do. It reads slowly, and we may answer in bursts.
const MOST_REPLIES: u32 = 10_000;
/// The tracing layer adds these to every message, and the format has no place for them.
const TRACE_CONTEXT: [&str; 3] = ["traceparent", "tracestate", "baggage"];
/// How BunSane begins the message of the `NOT_FOUND` that no handler gave.
const NO_HANDLER: &str = "No RPC handler for ";

pub(super) struct BunSane {
    app: SmolStr,
    reply_address: String,
    signer: Option<Signer>,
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
    /// Ours: the one handler that a replayed dead letter is for.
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

impl BunSane {
    pub fn new(identity: &Identity, secret: Option<&[u8]>) -> Self {
        let random = uuid::Uuid::new_v4().to_string();
        Self {
            app: identity.service.clone(),
            reply_address: [REPLY_PREFIX, OWN_CALLER, &random[OWN_CALLER.len()..]].concat(),
            signer: secret.map(Signer::new),
        }
    }

    fn seal(&self, object: &impl Serialize) -> Result<String> {
        let json = serde_json::to_string(object).unwrap_or_default();
        let Some(signer) = &self.signer else { return Ok(json) };
        signer
            .sign(json)
            .map_err(|why| postroad_compat::cannot_carry(NAME, format_args!("a payload {why}")))
    }

    fn check(&self, json: &str, signature: Loose<'_>) -> Result<(), String> {
        let Some(signer) = &self.signer else { return Ok(()) };
        match signature.text() {
            Some(signature) if signer.verifies(json, &signature) => Ok(()),
            Some(_) => Err("its signature is wrong".into()),
            None => Err("it is not signed, and BUNSANE_RPC_SECRET is set".into()),
        }
    }

    fn write(&self, kind: &str, message: &Envelope, keeps_id: bool) -> Result<Fields> {
        if message.target.is_none() {
            let why = format_args!(
                "BunSane addresses every message to one app: send {} with `to(app)`, or --to APP",
                message.subject
            );
            return Err(Error::new(ErrorKind::InvalidTarget, why));
        }
        let mut names = message.headers.iter().map(|(name, _)| name);
        if let Some(name) = names.find(|name| !TRACE_CONTEXT.contains(name)) {
            return Err(postroad_compat::cannot_carry(
                NAME,
                format_args!("headers, such as {name:?}"),
            ));
        }
        let is_request = kind == REQUEST;
        let json = self.seal(&Outgoing {
            kind,
            source_app: &message.source,
            event: &message.subject,
            data: postroad_compat::payload(NAME, message)?,
            emitted_at: message.timestamp,
            correlation_id: keeps_id.then_some(&message.id),
            reply_to: is_request.then_some(&self.reply_address),
            deadline: postroad_compat::expiry(message).filter(|_| is_request),
            handler: message.handler.as_deref(),
        })?;
        Ok(vec![(DATA.into(), json.into())])
    }

    fn reply_json(&self, id: &MessageId, reply: &Reply) -> Result<String> {
        let result = postroad_compat::result(NAME, reply);
        self.seal(&OutgoingReply {
            correlation_id: id,
            source_app: &self.app,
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

/// The error for a call that no route of `service` serves, in BunSane's words.
pub(crate) fn no_handler(subject: &Subject, service: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("{NO_HANDLER}\"{subject}\" on {service}"))
}

/// The id that the entry had before a replica handed it back as a copy.
fn first_id(entry: &Entry) -> EntryId {
    entry.field("postroad_id").and_then(|id| EntryId::parse(id)).unwrap_or(entry.id)
}

fn parse<'a, T: Deserialize<'a>>(data: &'a [u8]) -> Result<(&'a str, T), String> {
    let json = str::from_utf8(data).map_err(|_| "it is not UTF-8")?;
    // Serde would take a list for a struct, and quote what it does not expect.
    if !json.trim_start().starts_with('{') {
        return Err("it is no JSON object".into());
    }
    Ok((json, serde_json::from_str(json).map_err(|why| format!("its JSON is wrong: {why}"))?))
}

impl Peer for BunSane {
    fn write_event(&self, event: &Envelope, keeps_id: bool) -> Result<Fields> {
        self.write("event", event, keeps_id)
    }

    fn write_request(&self, request: &Envelope) -> Result<Fields> {
        self.write(REQUEST, request, true)
    }

    fn write_reply(&self, address: &str, id: &MessageId, reply: &Reply) -> Cmd {
        let json = self.reply_json(id, reply).or_else(|why| self.reply_json(id, &Err(why)));
        let trims_itself = address[REPLY_PREFIX.len()..].starts_with(OWN_CALLER);
        let limit = (!trims_itself).then_some(("MAXLEN", "~", MOST_REPLIES));
        command!("XADD", address, limit, "*", DATA, json.unwrap_or_default())
    }

    fn read(&self, entry: &Entry, _: bool) -> Result<Message, String> {
        let data = entry.field(DATA).ok_or("it has no data field")?;
        let (json, object) = parse::<Incoming>(data)?;
        self.check(json, object.sig)?;
        let subject = object.event.text().ok_or("it has no subject in `event`")?;
        let own_id = object.correlation_id.text().filter(|id| !id.is_empty());
        let own_id = own_id.map(|id| MessageId::from(&*id));
        let has_own_id = own_id.is_some();
        let mut message = Envelope::received(
            own_id.unwrap_or_else(|| first_id(entry).into()),
            Subject::new(&subject).map_err(|error| error.message().to_owned())?,
            object.source_app.text().map(SmolStr::new).unwrap_or_default(),
            object.emitted_at.millis().unwrap_or(entry.id.millis),
            Some(object.data.payload(data)),
        );
        if object.kind.text().as_deref() != Some(REQUEST) {
            message.handler = object.handler.text().map(SmolStr::new);
            return Ok(Message::Event(message));
        }
        let address = object.reply_to.text().filter(|_| has_own_id);
        let address = address.ok_or("it is a request without `correlationId` or `replyTo`")?;
        message.deadline = object.deadline.millis().map(postroad_compat::deadline_at);
        Ok(Message::Request(message, Some(checked_address(&address, REPLY_PREFIX)?)))
    }

    fn read_reply(&self, body: &Bytes) -> Result<(MessageId, Reply), String> {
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
            postroad_compat::remote_error(&code, &message, extensions)
        };
        if let Some(app) = reply.source_app.text() {
            error = error.with_responder(app);
        }
        Ok((id, Err(error)))
    }

    fn reply_address(&self) -> &str {
        &self.reply_address
    }

    fn replay_fault(&self, entry: &Entry) -> Option<Error> {
        let (_, object) = parse::<Incoming>(entry.field(DATA)?).ok()?;
        if object.kind.text().as_deref() == Some(REQUEST) {
            return Some(letters::is_a_call());
        }
        // The app would drop an unsigned replay, and its letter would be gone.
        let why = "it is signed, so its replay must be too: set BUNSANE_RPC_SECRET";
        object.sig.text().filter(|_| self.signer.is_none())?;
        Some(Error::new(ErrorKind::Unsupported, why))
    }
}
