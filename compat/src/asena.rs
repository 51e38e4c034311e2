//! Asena's envelope and reply. The fields are a stream entry's on Redis, and headers on Kafka.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result, SmolStr, Subject, transport::Reply,
};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, value::RawValue};

use crate::common::{self, Loose, cannot_carry, deadline_at, expiry, millis, remote_error};

const NAME: &str = "Asena";

/// A message in Asena's form.
#[derive(Debug)]
pub struct Encoded<'a> {
    /// JSON.
    pub payload: &'a str,
    /// `p`, `h` and `ts`; and for a request `c`, `r` and `to`.
    pub fields: Vec<(&'static str, String)>,
}

/// Encodes an event, or with `reply_to` a request. It refuses what the format has no place for.
pub fn write<'a>(message: &'a Envelope, reply_to: Option<&str>) -> Result<Encoded<'a>> {
    if let Some(service) = &message.target {
        let what = format_args!("an address: every subscriber would get what is for {service}");
        return Err(cannot_carry(NAME, what));
    }
    let payload = common::payload(NAME, message)?.map_or("null", RawValue::get);
    let mut fields = vec![
        ("p", message.subject.to_string()),
        ("h", write_headers(message)?),
        ("ts", message.timestamp.to_string()),
    ];
    if let Some(address) = reply_to {
        fields.extend([("c", message.id.to_string()), ("r", address.into())]);
        // 0 would stand for the responder's own timeout.
        let timeout = expiry(message).map(|at| at.saturating_sub(message.timestamp).max(1));
        fields.extend(timeout.map(|timeout| ("to", timeout.to_string())));
    }
    Ok(Encoded { payload, fields })
}

fn write_headers(message: &Envelope) -> Result<String> {
    let mut object = BTreeMap::new();
    for (name, value) in message.headers.iter() {
        let fault = match value.map(|value| str::from_utf8(value)) {
            Some(Ok(text)) if object.insert(name, text).is_none() => continue,
            Some(Ok(_)) => "has several values",
            _ => "is not text",
        };
        return Err(cannot_carry(NAME, format_args!("the header {name:?}, which {fault}")));
    }
    Ok(serde_json::to_string(&object).unwrap_or_default())
}

/// Decodes a message. `stored_at` is the broker's time for it, in Unix milliseconds.
pub fn read<'a>(
    field: impl Fn(&str) -> Option<&'a str>,
    id: MessageId,
    stored_at: u64,
    payload: Option<Bytes>,
) -> Result<Envelope, String> {
    let subject = field("p").ok_or("it has no subject in `p`")?;
    let subject = Subject::new(subject).map_err(|error| error.message().to_owned())?;
    let sent_at = field("ts").and_then(millis).filter(|&at| at > 0).unwrap_or(stored_at);
    let payload = Some(payload.unwrap_or(common::NULL));
    let mut message = Envelope::received(id, subject, SmolStr::default(), sent_at, payload);
    if let Some(json) = field("h").filter(|&json| json != "{}") {
        let object: BTreeMap<String, Loose> = serde_json::from_str(json).unwrap_or_default();
        for (name, value) in object {
            message.headers.append(name, value.to_text().as_deref().map(str::as_bytes));
        }
    }
    Ok(message)
}

/// Gives a request its correlation id and its deadline, which without `to` is `usual` after its time.
pub fn read_call<'a>(
    field: impl Fn(&str) -> Option<&'a str>,
    usual: Duration,
    request: &mut Envelope,
) {
    let timeout = field("to").and_then(millis).filter(|&timeout| timeout > 0);
    let timeout = timeout.unwrap_or(usual.as_millis().try_into().unwrap_or(u64::MAX));
    request.deadline = Some(deadline_at(request.timestamp.saturating_add(timeout)));
    if let Some(id) = field("c") {
        request.id = id.into();
    }
}

/// The body of a reply.
pub fn write_reply(id: &MessageId, reply: &Reply) -> Vec<u8> {
    #[derive(Serialize)]
    struct Body<'a> {
        c: &'a MessageId,
        ok: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        d: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        e: Option<Failure<'a>>,
    }
    #[derive(Serialize)]
    struct Failure<'a> {
        name: &'a str,
        #[serde(serialize_with = "with_code")]
        message: &'a Error,
        #[serde(skip_serializing_if = "Map::is_empty")]
        extensions: &'a Map<String, Value>,
    }
    // An Asena caller keeps nothing but the message.
    fn with_code<S: Serializer>(error: &&Error, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("{}: {}", error.code(), error.message()))
    }

    let result = common::result(NAME, reply);
    let d = result.as_ref().ok().map(|json| json.unwrap_or(RawValue::NULL));
    let e = result.as_ref().err().map(|error| Failure {
        name: error.code(),
        message: error,
        extensions: error.extensions(),
    });
    serde_json::to_vec(&Body { c: id, ok: result.is_ok(), d, e }).unwrap_or_default()
}

/// The call that a reply is for, and its outcome. The class of an Asena error becomes its code.
pub fn read_reply(body: &Bytes) -> Result<(MessageId, Reply), String> {
    #[derive(Default, Deserialize)]
    #[serde(default, bound(deserialize = "'de: 'a"))]
    struct Body<'a> {
        c: Loose<'a>,
        ok: Loose<'a>,
        d: Loose<'a>,
        e: Loose<'a>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, bound(deserialize = "'de: 'a"))]
    struct Failure<'a> {
        name: Loose<'a>,
        message: Loose<'a>,
        extensions: Loose<'a>,
    }

    let Body { c, ok, d, e } = serde_json::from_slice(body).map_err(|_| "it is no JSON object")?;
    let id = MessageId::from(&*c.text().ok_or("it has no correlation id")?);
    if ok.get() == Some(true) {
        return Ok((id, Ok(d.payload(body))));
    }
    let Failure { name, message, extensions } = e.get().unwrap_or_default();
    let name = name.to_text().filter(|name| !matches!(&**name, "Error" | "UlakError"));
    let code = name.as_deref().unwrap_or(ErrorKind::HandlerError.code());
    let message = message.to_text().unwrap_or("the handler failed".into());
    let bare = message.strip_prefix(code).and_then(|rest| rest.strip_prefix(": "));
    Ok((id, Err(remote_error(code, bare.unwrap_or(&message), extensions))))
}
