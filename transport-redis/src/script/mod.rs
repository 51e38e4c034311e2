//! The operations that must be atomic. They are functions of one Lua script.
//!
//! Keys, arguments and results all go by name. A [`Call`] names what it passes, `dispatch.lua` hands
//! that to the operation as the tables `keys` and `args`, and [`results!`] reads what comes back.

use std::{fmt::Write, sync::LazyLock};

use redis::{Cmd, FromRedisValue, ParsingError, Script, ToRedisArgs, Value};

const SOURCE: &str = concat!(
    include_str!("common.lua"),
    include_str!("leases.lua"),
    include_str!("shards.lua"),
    include_str!("topics.lua"),
    include_str!("trim.lua"),
    include_str!("expiries.lua"),
    include_str!("registry.lua"),
    include_str!("backlog.lua"),
    include_str!("fleet.lua"),
    include_str!("bunsane.lua"),
    include_str!("dispatch.lua"),
);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The command that gives Redis the script.
pub(crate) fn load() -> Cmd {
    let mut command = redis::cmd("SCRIPT");
    command.arg("LOAD").arg(SOURCE);
    command
}

/// A call of one operation.
#[must_use]
pub(crate) struct Call {
    operation: &'static str,
    /// `name:kind:count` for each key and argument, in the order of `keys` and `values`.
    signature: String,
    keys: Vec<Vec<u8>>,
    values: Vec<Vec<u8>>,
}

impl Call {
    pub fn new(operation: &'static str) -> Self {
        Self { operation, signature: String::new(), keys: Vec::new(), values: Vec::new() }
    }

    pub fn key(self, name: &str, key: &str) -> Self {
        self.add_keys(name, "key", key)
    }

    pub fn keys(self, name: &str, keys: impl ToRedisArgs) -> Self {
        self.add_keys(name, "keys", keys)
    }

    /// A string. Pass a number in this way too if the script only hands it on to Redis.
    pub fn text(self, name: &str, value: impl ToRedisArgs) -> Self {
        self.add_values(name, "text", value)
    }

    pub fn number(self, name: &str, value: impl ToRedisArgs) -> Self {
        self.add_values(name, "number", value)
    }

    pub fn flag(self, name: &str, value: bool) -> Self {
        self.add_values(name, "flag", value)
    }

    /// A list of strings. Nested lists and tuples are flattened.
    pub fn list(self, name: &str, values: impl ToRedisArgs) -> Self {
        self.add_values(name, "list", values)
    }

    pub fn build(self) -> Cmd {
        let mut command = redis::cmd("EVALSHA");
        command.arg(SCRIPT.get_hash()).arg(self.keys.len()).arg(self.keys);
        command.arg(self.operation).arg(self.signature).arg(self.values);
        command
    }

    fn add_keys(mut self, name: &str, kind: &str, keys: impl ToRedisArgs) -> Self {
        let before = self.keys.len();
        keys.write_redis_args(&mut self.keys);
        let _ = write!(self.signature, "{name}:{kind}:{} ", self.keys.len() - before);
        self
    }

    fn add_values(mut self, name: &str, kind: &str, values: impl ToRedisArgs) -> Self {
        let before = self.values.len();
        values.write_redis_args(&mut self.values);
        let _ = write!(self.signature, "{name}:{kind}:{} ", self.values.len() - before);
        self
    }
}

/// What the Lua function `named` returns: names and values in turn.
pub(crate) struct Named(Vec<Value>);

impl Named {
    pub fn new(reply: Value) -> Result<Self, ParsingError> {
        match reply {
            Value::Array(items) => Ok(Self(items)),
            _ => Err("it is no list of names and values".into()),
        }
    }

    /// A result that the script left out is nil, which reads as `None`, `false` or an empty list.
    pub fn take<T: FromRedisValue>(&mut self, name: &str) -> Result<T, ParsingError> {
        for pair in self.0.chunks_exact_mut(2) {
            if matches!(&pair[0], Value::BulkString(own) if own == name.as_bytes()) {
                return T::from_redis_value(std::mem::take(&mut pair[1]));
            }
        }
        T::from_redis_value(Value::Nil)
    }
}

/// Declares a struct for an operation's results. Each field is read from the result of its name.
macro_rules! results {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)*
        }

        impl redis::FromRedisValue for $name {
            fn from_redis_value(reply: redis::Value) -> std::result::Result<Self, redis::ParsingError> {
                let mut named = $crate::script::Named::new(reply)?;
                Ok(Self { $($field: named.take(stringify!($field))?,)* })
            }
        }
    };
}
pub(crate) use results;
