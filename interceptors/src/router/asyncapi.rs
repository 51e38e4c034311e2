//! A service's routes and contracts as an AsyncAPI 3 document.

use std::collections::{BTreeMap, BTreeSet};

use postroad_core::{
    DEFAULT_TRANSPORT, Event, Pattern, Request, Result, Schema, SmolStr, engine::RouteKind,
};
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::{Router, contract::Contract};

/// Describes a service in AsyncAPI 3. It needs no broker, and its routers need no state.
#[derive(Clone)]
#[must_use]
pub struct AsyncApi {
    service: String,
    version: String,
    /// They are sorted, so that the document does not depend on the order of routes.
    channels: BTreeMap<Address, Channel>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Address {
    pattern: String,
    is_request: bool,
    transport: SmolStr,
}

#[derive(Clone, Default)]
struct Channel {
    contract: Option<Contract>,
    actions: BTreeSet<&'static str>,
}

impl AsyncApi {
    /// The description of a service that does nothing yet. `version` is the service's own.
    pub fn new(service: impl Into<String>, version: impl Into<String>) -> Self {
        Self { service: service.into(), version: version.into(), channels: BTreeMap::new() }
    }

    /// Adds what `router` receives and replies.
    pub fn routes<S: Clone + Send + Sync + 'static>(mut self, router: &Router<S>) -> Self {
        for entry in router.clone().into_entries() {
            let address = Address::new(entry.kind, entry.name.text, entry.transport);
            self.add("receive", address, entry.endpoint.contract);
        }
        self
    }

    /// Declares that the service publishes `E`.
    pub fn publishes<E: Event>(self) -> Self {
        self.sends(Contract::event::<E>())
    }

    /// Declares that the service calls `R`.
    pub fn calls<R: Request>(self) -> Self {
        self.sends(Contract::request::<R>())
    }

    fn sends(mut self, contract: Contract) -> Self {
        let address = Address::new(contract.kind, contract.subject.to_string(), None);
        self.add("send", address, Some(contract));
        self
    }

    fn add(&mut self, action: &'static str, address: Address, contract: Option<Contract>) {
        let channel = self.channels.entry(address).or_default();
        channel.actions.insert(action);
        channel.contract = channel.contract.take().or(contract);
    }

    /// The document. It fails if a route's pattern is not valid.
    pub fn document(&self) -> Result<Value> {
        let settings = SchemaSettings::draft07()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        let mut schemas = settings.into_generator();
        let (mut channels, mut operations) = (Map::new(), Map::new());
        for (address, Channel { contract, actions }) in &self.channels {
            let mut channel = describe_address(&Pattern::new(&address.pattern)?);
            if address.transport != DEFAULT_TRANSPORT {
                channel["x-postroad-transport"] = address.transport.as_str().into();
            }
            let payload = contract.as_ref().map(|contract| contract.payload);
            channel["messages"] = describe_message(payload, &mut schemas);
            let id = insert_under_new_id(&mut channels, &address.pattern, channel);

            let mut operation = refer_to(&id);
            if address.is_request {
                let reply = contract.as_ref().map(|contract| contract.reply);
                // Each calling process has an address of its own.
                let messages = describe_message(reply, &mut schemas);
                let channel = json!({ "address": null, "messages": messages });
                let id = insert_under_new_id(&mut channels, &format!("{id}.reply"), channel);
                operation["reply"] = refer_to(&id);
            }
            for &action in actions {
                operation["action"] = action.into();
                operations.insert(format!("{action}.{id}"), operation.clone());
            }
        }
        Ok(json!({
            "asyncapi": "3.0.0",
            "info": { "title": self.service, "version": self.version },
            "channels": channels,
            "operations": operations,
            "components": { "schemas": schemas.take_definitions(true) },
        }))
    }
}

impl Address {
    fn new(kind: RouteKind, pattern: String, transport: Option<SmolStr>) -> Self {
        let transport = transport.unwrap_or(DEFAULT_TRANSPORT.into());
        Self { pattern, is_request: kind == RouteKind::Request, transport }
    }
}

/// A channel whose address has a parameter for each wildcard.
fn describe_address(pattern: &Pattern) -> Value {
    let title = pattern.as_str();
    // AsyncAPI gives these a meaning in an address, and has no way to escape them.
    if title.contains(['{', '}', '?', '#']) {
        return json!({ "title": title, "address": null });
    }
    let mut parameters = Map::new();
    let segments = title.split('.').map(|segment| {
        if segment != "*" {
            return segment.into();
        }
        let name = format!("any{}", parameters.len() + 1);
        parameters.insert(name.clone(), json!({ "description": "One or more segments." }));
        format!("{{{name}}}")
    });
    let mut channel = json!({ "title": title, "address": segments.collect::<Vec<_>>().join(".") });
    if !parameters.is_empty() {
        channel["parameters"] = parameters.into();
    }
    channel
}

/// A channel's one message. With no contract, not even its codec is known.
fn describe_message(schema: Option<Schema>, schemas: &mut SchemaGenerator) -> Value {
    let mut message = json!({});
    if let Some(schema) = schema {
        message["contentType"] = "application/json".into();
        if let Some(mut payload) = schema.generate(schemas) {
            schemas.transforms_mut().for_each(|to_draft_7| to_draft_7.transform(&mut payload));
            payload.ensure_object();
            message["payload"] = payload.into();
        }
    }
    json!({ "message": message })
}

fn refer_to(channel: &str) -> Value {
    json!({
        "channel": { "$ref": format!("#/channels/{channel}") },
        "messages": [{ "$ref": format!("#/channels/{channel}/messages/message") }],
    })
}

/// Picks an id that is like `name`, is not in use, and needs no escaping in a reference.
fn insert_under_new_id(channels: &mut Map<String, Value>, name: &str, channel: Value) -> String {
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let (mut id, mut number) = (plain.clone(), 1);
    while channels.contains_key(&id) {
        number += 1;
        id = format!("{plain}-{number}");
    }
    channels.insert(id.clone(), channel);
    id
}
