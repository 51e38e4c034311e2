//! Types that say what they are sent under, so that senders and handlers cannot disagree.

use serde::{Serialize, de::DeserializeOwned};

use crate::Subject;

/// A type that is sent as an event, in JSON.
///
/// [`Client::publish`](crate::Client::publish) emits it, and `Router::on` routes it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an event contract",
    label = "`{Self}` does not implement `Event`",
    note = "declare its subject: `impl Event for {Self} {{ const SUBJECT: Subject = subject!(\"…\"); }}`",
    note = "if it is a `Request`, use `call` and `answer` in place of `publish` and `on`"
)]
pub trait Event: Serialize + DeserializeOwned {
    /// The full subject, made with [`subject!`](crate::subject). It never takes a prefix.
    const SUBJECT: Subject;

    /// What an AsyncAPI document says of the payload.
    const SCHEMA: Schema = Schema::UNKNOWN;

    /// Events with one key and one first segment are handled one at a time, in order.
    fn key(&self) -> Option<String> {
        None
    }
}

/// A type that is sent as a call, in JSON.
///
/// [`Client::call`](crate::Client::call) sends it, and `Router::answer` routes it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request contract",
    label = "`{Self}` does not implement `Request`",
    note = "declare its subject and reply: `impl Request for {Self} {{ const SUBJECT: Subject = subject!(\"…\"); type Reply = …; }}`",
    note = "if it is an `Event`, use `publish` and `on` in place of `call` and `answer`"
)]
pub trait Request: Serialize + DeserializeOwned {
    /// The full subject, made with [`subject!`](crate::subject). It never takes a prefix.
    const SUBJECT: Subject;

    /// What an AsyncAPI document says of the payload.
    const SCHEMA: Schema = Schema::UNKNOWN;

    /// What an AsyncAPI document says of the reply.
    const REPLY_SCHEMA: Schema = Schema::UNKNOWN;

    /// What the caller gets back.
    type Reply: Serialize + DeserializeOwned;
}

/// A [`Subject`] that is checked when the crate that names it is compiled.
#[macro_export]
macro_rules! subject {
    ($text:expr) => {{
        // A constant of its own is evaluated even if nothing uses it; a trait's is not.
        const CHECKED: $crate::Subject = match $crate::Subject::fault($text) {
            ::core::option::Option::Some(fault) => ::core::panic!("{}", fault),
            ::core::option::Option::None => $crate::Subject::unchecked($text),
        };
        CHECKED
    }};
}

/// The JSON Schema of a contract's payload or reply, if it has one.
///
/// With the `asyncapi` feature, `Schema::of::<T>()` takes it from `schemars`.
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    #[cfg(feature = "schemars")]
    generate: Option<fn(&mut schemars::SchemaGenerator) -> schemars::Schema>,
}

impl Schema {
    /// Says nothing of the payload.
    pub const UNKNOWN: Self = Self {
        #[cfg(feature = "schemars")]
        generate: None,
    };

    /// The schema of `T`.
    #[cfg(feature = "schemars")]
    pub const fn of<T: schemars::JsonSchema>() -> Self {
        Self { generate: Some(schemars::SchemaGenerator::subschema_for::<T>) }
    }

    /// The schema, whose named types are added to `generator`.
    #[cfg(feature = "schemars")]
    pub fn generate(self, generator: &mut schemars::SchemaGenerator) -> Option<schemars::Schema> {
        self.generate.map(|generate| generate(generator))
    }
}
