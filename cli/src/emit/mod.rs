//! `postroad emit`.

mod file;
mod values;

use std::{collections::BTreeMap, path::PathBuf};

use clap::Args;
use postroad::{Bytes, Client, Error, ErrorKind, Headers, Result, Subject};
use serde_json::value::RawValue;

use crate::{broker::Broker, failure::Outcome, message::MessageArgs, text::Output};

/// Emit one event, or each JSON value of a file, and print the confirmed ids
#[derive(Args)]
#[command(after_help = r#"Examples:
  postroad emit order.created '{"id":1}' --key o-1 --header tenant=acme
  postroad emit order.created --file orders.jsonl --key-field id
  jq -c '.[]' orders.json | postroad emit order.created --file -"#)]
pub struct Emit {
    #[command(flatten)]
    message: MessageArgs,
    /// JSON Lines or concatenated JSON to emit in order; - is standard input
    #[arg(long, value_name = "PATH", conflicts_with = "json")]
    file: Option<PathBuf>,
    /// Skip the values that begin before this line, to resume a run that failed
    #[arg(long, value_name = "LINE", requires = "file")]
    from_line: Option<u64>,
    /// Events with one key are handled one at a time, in order
    #[arg(long)]
    key: Option<String>,
    /// Take each event's key from this top-level field
    #[arg(long, value_name = "NAME", conflicts_with = "key")]
    key_field: Option<String>,
}

impl Emit {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let Self { message, file, from_line, key, key_field } = self;
        let (subject, headers, payload) =
            (message.subject()?, message.headers()?, message.payload()?);
        let input = file.map(|path| file::open(&path, broker.max_message_size)).transpose()?;
        let emit = async |client| {
            let (client, key) = (message.addressed(client), key.map(Bytes::from));
            let template = Template { client, subject, headers, key, key_field };
            match input {
                Some(values) => file::emit_each(values, from_line.unwrap_or(1), &template).await,
                None => {
                    Output::print(format!("{}\n", template.event(payload)?.await?).as_bytes()).await
                }
            }
        };
        broker.with_client(emit).await
    }
}

/// All of an event but its payload.
struct Template {
    client: Client,
    subject: Subject,
    headers: Headers,
    key: Option<Bytes>,
    key_field: Option<String>,
}

impl Template {
    fn event(&self, payload: Bytes) -> Result<postroad::Emit> {
        let key = match &self.key_field {
            Some(field) => Some(key_in(&payload, field)?),
            None => self.key.clone(),
        };
        let event = self.client.emit(&self.subject, payload).headers(&self.headers);
        Ok(match key {
            Some(key) => event.key_bytes(key),
            None => event,
        })
    }
}

/// A value without the field is refused, since it would silently lose its order.
fn key_in(json: &[u8], field: &str) -> Result<Bytes> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(json).unwrap_or_default();
    let key = fields.get(field).map(|value| value.get()).and_then(|value| match value.as_bytes() {
        [b'"', ..] => serde_json::from_str::<String>(value).ok(),
        [b'-' | b'0'..=b'9', ..] => Some(value.into()),
        _ => None,
    });
    key.map(Bytes::from).ok_or_else(|| {
        let why = format_args!("the value has no string or number in its key field {field:?}");
        Error::new(ErrorKind::InvalidPayload, why)
    })
}
