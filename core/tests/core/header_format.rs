//! Messages as headers and a body.

use std::time::Duration;

use postroad_core::{
    Bytes, Envelope, Error, ErrorKind, MessageId,
    transport::{DeadLetter, HeaderFormat, RawHeader},
};
use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

#[derive(Default)]
struct Written(Vec<(String, Option<Vec<u8>>)>);

impl Written {
    fn put(&mut self) -> impl FnMut(&str, Option<&[u8]>) {
        |name, value| self.0.push((name.into(), value.map(Vec::from)))
    }

    fn iter(&self) -> impl Iterator<Item = RawHeader<'_>> + Clone {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_deref()))
    }

    fn is_printable(&self) -> bool {
        self.iter().all(|(_, value)| value.is_some_and(|v| v.iter().all(u8::is_ascii_graphic)))
    }
}

fn position() -> MessageId {
    "position".into()
}

fn formats() -> impl Strategy<Value = HeaderFormat> {
    prop_oneof![Just(HeaderFormat::Binary), Just(HeaderFormat::Text)]
}

fn bytes() -> impl Strategy<Value = Option<Bytes>> {
    option::of(vec(any::<u8>(), 0..12).prop_map(Bytes::from))
}

prop_compose! {
    fn envelopes()(
        (id, subject, source) in (option::of(".{1,12}"), "[a-c%=&é]{1,4}(\\.[a-c]{1,3})?", "[a-c ]{0,4}"),
        (target, handler) in (option::of("[a-z]{1,4}"), option::of(".{1,12}")),
        (key, payload, timestamp) in (bytes(), bytes(), any::<u64>()),
        headers in vec(("[a-b&=% é]{1,3}", bytes()), 0..5),
    ) -> Envelope {
        let mut event = Envelope::new(subject.parse().unwrap(), source.into(), Bytes::new());
        event.id = id.map_or(event.id, |id| id.as_str().into());
        (event.target, event.handler) = (target.map(Into::into), handler.map(Into::into));
        (event.key, event.payload, event.timestamp) = (key, payload, timestamp);
        headers.into_iter().for_each(|(name, value)| event.headers.append(name, value.as_deref()));
        event
    }
}

/// The key and body that a broker of this format carries itself.
fn carried(format: HeaderFormat, event: &Envelope) -> (Option<Bytes>, Option<Bytes>) {
    match format {
        HeaderFormat::Binary => (event.key.clone(), event.payload.clone()),
        HeaderFormat::Text => (None, Some(event.body().clone())),
    }
}

fn any_headers() -> impl Strategy<Value = Vec<(String, Option<Vec<u8>>)>> {
    let name = "postroad-(message|v|id|subject|subject|time|timeout|key|null|headers|error|attempts|x)|.{0,4}";
    let text =
        "[12]( [a1]{0,2}){0,6}|a\\.b|[0-9]{0,22}|[%&=a0-9]{0,8}".prop_map(String::into_bytes);
    vec((name, option::of(prop_oneof![text, vec(any::<u8>(), 0..8)])), 0..10)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_dead_letter_and_its_event_come_back_unchanged(
        format in formats(), event in envelopes(), error in ".*", handler in option::of(".{1,9}"),
    ) {
        let (key, body) = carried(format, &event);
        let mut written = Written::default();
        format.write_event(&event, written.put());
        let read = format.read(written.iter(), key.clone(), body.clone(), position);
        prop_assert_eq!((&read.envelope, read.defect), (&event, None));

        let handler = handler.map(Into::into);
        let mut letter = DeadLetter::new(event, error);
        (letter.handler, letter.attempts, letter.failed_at) = (handler, 3, 4);
        let mut written = Written::default();
        format.write_dead_letter(&letter, written.put());
        prop_assert!(format == HeaderFormat::Binary || written.is_printable());
        prop_assert_eq!(format.read_dead_letter(written.iter(), key, body, position), letter);
    }

    #[test]
    fn any_headers_give_a_message_that_survives_as_a_dead_letter(
        format in formats(), headers in any_headers(),
    ) {
        let (headers, body) = (Written(headers), Bytes::from("body"));
        let read = format.read(headers.iter(), None, Some(body.clone()), position);
        let is_null = headers.iter().any(|(name, value)| name == "postroad-null" && value.is_some());
        prop_assert!(read.envelope.payload == Some(body.clone()) || is_null && read.defect.is_none());
        format.read_reply(headers.iter(), body);

        let envelope = read.envelope;
        let (key, body) = carried(format, &envelope);
        let letter = DeadLetter::new(envelope, "e");
        let mut written = Written::default();
        format.write_dead_letter(&letter, written.put());
        let stored = format.read_dead_letter(written.iter(), key, body, position).envelope;
        let Envelope { id, subject, payload, .. } = letter.envelope;
        prop_assert_eq!((stored.id, stored.subject, stored.payload), (id, subject, payload));
    }
}

#[test]
fn a_later_version_is_a_defect_that_keeps_its_headers() {
    let headers: [RawHeader; 3] =
        [("postroad-v", Some(b"2")), ("postroad-subject", Some(b"a.b")), ("own", None)];
    let read = HeaderFormat::Binary.read(headers.into_iter(), None, Some("body".into()), position);
    assert!(read.defect.unwrap().contains("postroad-v"));
    let names: Vec<_> = read.envelope.headers.iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["original-postroad-v", "original-postroad-subject", "own"]);
    assert_eq!(read.envelope.id, position());
}

#[tokio::test(start_paused = true)]
async fn a_request_carries_its_time_left_and_a_reply_its_error() {
    for format in [HeaderFormat::Binary, HeaderFormat::Text] {
        let mut request = Envelope::new("a.b".parse().unwrap(), "caller".into(), Bytes::new());
        request.deadline = Some(tokio::time::Instant::now() + Duration::from_secs(3));
        let mut written = Written::default();
        format.write_request(&request, "back here", written.put());
        let read = format.read(written.iter(), None, None, position);
        assert_eq!(read.reply_to.as_deref(), Some("back here"));
        assert_eq!(read.timeout, Some(Duration::from_secs(3)));

        let mut written = Written::default();
        let body = format.write_reply(&request.id, Err(Error::custom("NO", "no")), written.put());
        let (id, reply) = format.read_reply(written.iter(), body).unwrap();
        let error = reply.unwrap_err();
        assert_eq!((id, error.kind(), error.code()), (request.id, ErrorKind::Custom, "NO"));
    }
}
