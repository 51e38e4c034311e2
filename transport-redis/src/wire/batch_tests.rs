use proptest::{
    collection::vec,
    option,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

fn bytes(longest: usize) -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..longest).prop_map(Bytes::from)
}

prop_compose! {
    fn message()(
        id in prop_oneof![any::<u128>().prop_map(|n| uuid::Uuid::from_u128(n).to_string()), ".{0,9}"],
        subject in "[a-cé:{}]{1,3}(\\.[a-c]{1,2}){0,2}",
        names in ("[a-b]{0,2}", option::of("[a-z]{1,9}"), option::of(".{0,9}")),
        timestamp: u64,
        key in option::of(bytes(9)),
        headers in vec((".{1,5}", option::of(bytes(9))), 0..3),
        payload in option::of(bytes(40)),
    ) -> Envelope {
        let subject = subject.parse().unwrap();
        let mut message =
            Envelope::received(id.as_str().into(), subject, names.0.into(), timestamp, payload);
        (message.target, message.handler) = (names.1.map(Into::into), names.2.map(Into::into));
        message.key = key;
        headers.into_iter().for_each(|(name, value)| message.headers.append(name, value.as_deref()));
        message
    }
}

fn encode(messages: &[Envelope]) -> Vec<u8> {
    let mut batch = Batch::default();
    messages.iter().for_each(|message| batch.push_message(message));
    batch.bytes().to_vec()
}

/// Whatever decodes must be no larger than the bytes that it came from.
fn decode_both_ways(bytes: Vec<u8>) {
    let bytes = Bytes::from(bytes);
    let received = Some((Instant::now(), Duration::ZERO));
    let messages = decode_messages(bytes.clone(), received).unwrap_or_default();
    assert!(messages.iter().map(Envelope::size).sum::<usize>() <= bytes.len());
    assert!(decode_replies(&bytes).unwrap_or_default().len() <= MAX_BATCH);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn messages_come_back_as_they_were(messages in vec(message(), 1..6)) {
        prop_assert_eq!(decode_messages(encode(&messages).into(), None), Ok(messages));
    }

    #[test]
    fn any_bytes_decode_or_fail(count in 0..4_u8, rest in vec(any::<u8>(), 0..200)) {
        decode_both_ways([vec![VERSION, count], rest].concat());
    }

    #[test]
    fn damaged_batches_decode_or_fail(
        messages in vec(message(), 1..3),
        damage in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = encode(&messages);
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        decode_both_ways(bytes);
    }

    #[test]
    fn a_batch_that_is_cut_short_fails(messages in vec(message(), 1..3), at: prop::sample::Index) {
        let bytes = Bytes::from(encode(&messages));
        prop_assert!(decode_messages(bytes.slice(..at.index(bytes.len())), None).is_err());
    }
}

/// Stored entries must open in every later release, so these bytes never change.
#[test]
fn version_1_is_laid_out_as_documented() {
    let stored = b"\x01\x01\x13\0\x02m1\0\0\0\0\0\0\0\x07\0\x03a.b\0\x01s\0\x01k\
        \0\x02\0\x01h\0\0\0\x01v\0\x01n\xff\xff\xff\xff\0\0\0\x02{}";
    let payload = Some(Bytes::from("{}"));
    let mut message =
        Envelope::received("m1".into(), "a.b".parse().unwrap(), "s".into(), 7, payload);
    message.key = Some("k".into());
    message.headers.insert("h", "v");
    message.headers.append("n", None);
    assert_eq!(encode(std::slice::from_ref(&message)), stored);
    assert_eq!(decode_messages(Bytes::from_static(stored), None), Ok(vec![message]));
    assert_eq!(crate::slot::shard_of(b"123456789", 16), 0x31C3 % 16);
}
