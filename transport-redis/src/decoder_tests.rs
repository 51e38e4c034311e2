//! Entries as anyone may write them, through every decoder of whole entries.

use std::time::Duration;

use bytes::Bytes;
use postroad_core::transport::DeadLetter;
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::{asena, bunsane, fleet::entries::Message, wire::*};

/// An object with members of the fleets' envelopes, whose values have any type.
fn json() -> impl Strategy<Value = String> {
    let name =
        "kind|event|sourceApp|emittedAt|data|correlationId|replyTo|deadline|success|error|ok|c";
    let value = r#""(event|rpc_request|a\.b|rpc:responses:a|\\ud800|)"|-?[1-9][0-9]{0,21}|1e30[0-9]|null|true|\[\]|\{"code":7\}"#;
    vec((name, value), 0..9).prop_map(|members| {
        let members = members.iter().map(|(name, value)| format!("\"{name}\":{value}"));
        format!("{{{}}}", members.collect::<Vec<_>>().join(","))
    })
}

fn fields() -> impl Strategy<Value = Vec<(Vec<u8>, Bytes)>> {
    let name = "postroad|subject|data|id|key|source|reply|sent|attempts|p|d|h|c|r|to|ts|mid|.{0,2}";
    let text = "a\\.b|-?[0-9]{0,22}|[0-9a-f]{16}|asena:ms:reply:a|.{0,4}";
    let value = prop_oneof![
        text.prop_map(String::into_bytes),
        json().prop_map(String::into_bytes),
        vec(any::<u8>(), 0..40),
    ];
    vec((name.prop_map(String::into_bytes), value.prop_map(Bytes::from)), 0..10)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_entry_decodes_to_events_that_survive_as_dead_letters(
        fields in fields(), millis: u64, now: Option<u64>,
    ) {
        let entry = Entry { id: EntryId { millis, sequence: 0 }, fields };
        let mut events = decode_events(&entry, "stream").unwrap_or_default();
        events.extend([undecodable(&entry, "id".into()), decode_dead_letter(&entry, "s").envelope]);
        let _ = decode_requests(&entry, now);
        let _ = asena::codec::read_request(&entry, "asena:ms:reply:", Duration::from_secs(30));
        events.extend(asena::codec::read_event(&entry));
        let bunsane = bunsane::codec::Codec::new(None);
        if let Ok(Message::Event(event)) = bunsane.read(&entry) {
            events.push(event);
        }
        for (_, value) in &entry.fields {
            let _ = postroad_compat::asena::read_reply(value);
            let _ = bunsane.read_reply(&Entry { id: entry.id, fields: vec![("data".into(), value.clone())] });
        }
        for envelope in events {
            let mut letter = DeadLetter::new(envelope, "e");
            (letter.attempts, letter.failed_at) = (1, 2);
            let fields = encode_dead_letter(&letter);
            prop_assert_eq!(decode_dead_letter(&Entry { id: entry.id, fields }, "s"), letter);
        }
    }
}
