//! The arguments that events and calls share.

use clap::Args;
use postroad::{Bytes, Client, ErrorKind, Headers, Subject};
use serde::de::IgnoredAny;

use crate::failure::{Failure, Outcome};

#[derive(Args)]
pub struct MessageArgs {
    /// Segments joined by dots, such as order.created
    subject: String,
    /// The payload [default: null]
    #[arg(allow_negative_numbers = true)]
    json: Option<String>,
    /// Add a header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE")]
    headers: Vec<String>,
    /// Send to this service alone
    #[arg(long, value_name = "SERVICE")]
    to: Option<String>,
}

impl MessageArgs {
    pub fn subject(&self) -> Outcome<Subject> {
        Ok(Subject::new(&self.subject)?)
    }

    /// The subject as it was typed, for a call, which has its own error for `*`.
    pub fn unchecked_subject(&self) -> &str {
        &self.subject
    }

    pub fn payload(&self) -> Outcome<Bytes> {
        let json = self.json.as_deref().unwrap_or("null");
        match serde_json::from_str(json) {
            Ok(IgnoredAny) => Ok(Bytes::copy_from_slice(json.as_bytes())),
            Err(cause) => Err(Failure::new(
                ErrorKind::InvalidPayload,
                format_args!("the payload is not JSON: {cause}"),
            )),
        }
    }

    /// Headers are parsed here and not by clap, whose error would quote what may be a token.
    pub fn headers(&self) -> Outcome<Headers> {
        let mut headers = Headers::new();
        for header in &self.headers {
            let Some((name, value)) = header.split_once('=') else {
                return Err(Failure::Misuse("write each --header as NAME=VALUE".into()));
            };
            headers.append(name, Some(value.as_bytes()));
        }
        Ok(headers)
    }

    pub fn addressed(&self, client: Client) -> Client {
        match &self.to {
            Some(service) => client.to(service),
            None => client,
        }
    }
}
