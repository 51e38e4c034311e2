//! The contracts that the tests' services share.

use postroad::{Event, Request, Schema, Subject, subject};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OrderPlaced {
    pub id: u32,
    pub note: Option<String>,
}

impl Event for OrderPlaced {
    const SUBJECT: Subject = subject!("order.placed");
    const SCHEMA: Schema = Schema::of::<Self>();

    fn key(&self) -> Option<String> {
        Some(self.id.to_string())
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetQuote {
    pub items: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quote {
    pub cents: u32,
}

impl Request for GetQuote {
    const SUBJECT: Subject = subject!("price.quote");
    const SCHEMA: Schema = Schema::of::<Self>();
    const REPLY_SCHEMA: Schema = Schema::of::<Quote>();
    type Reply = Quote;
}

/// It has no `JsonSchema`, no fields and no reply.
#[derive(Serialize, Deserialize)]
pub struct Ping;

impl Request for Ping {
    const SUBJECT: Subject = subject!("ping");
    type Reply = ();
}
