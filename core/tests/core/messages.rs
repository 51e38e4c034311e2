//! Subjects, headers, limits and errors.

use bytes::Bytes;
use fastrand::Rng;
use postroad_core::{Envelope, Error, ErrorKind, Headers, MessageId, Subject, join};
use serde_json::json;

fn text(rng: &mut Rng) -> String {
    let any = |rng: &mut Rng| if rng.bool() { rng.char('\0'..='~') } else { rng.char(..) };
    (0..rng.usize(..12)).map(|_| any(rng)).collect()
}

#[test]
fn an_error_survives_its_json() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..500 {
        let mut error = match rng.choice([ErrorKind::Custom, ErrorKind::NotFound]).unwrap() {
            ErrorKind::Custom if rng.bool() => Error::custom("NOT_FOUND", text(rng)),
            ErrorKind::Custom => Error::custom(text(rng), text(rng)),
            kind => Error::new(kind, text(rng)),
        };
        if rng.bool() {
            let value = json!([text(rng), rng.i64(..), { text(rng): null }]);
            error = error.with_extensions([(text(rng), value)]).with_responder(text(rng));
        }
        let json = error.to_json();
        let back = Error::from_json(&json);
        assert_eq!((back.kind(), back.code()), (error.kind(), error.code()));
        assert_eq!((back.message(), back.responder()), (error.message(), error.responder()));
        assert_eq!(back.extensions(), error.extensions());

        let torn = Error::from_json(&json[..rng.usize(..json.len())]);
        assert_eq!(torn.kind(), ErrorKind::InvalidPayload);
    }
}

#[test]
fn a_subject_is_valid_when_each_segment_is() {
    let rng = &mut Rng::with_seed(2);
    let allowed = |c: char| c != '*' && !c.is_whitespace() && !c.is_control();
    for _ in 0..3000 {
        let pick = |_| rng.choice("aaab..é*\u{a0} \n\u{7f}".chars().collect::<Vec<_>>()).unwrap();
        let name: String = (0..4).map(pick).collect();
        let valid = name.split('.').all(|part| !part.is_empty() && part.chars().all(allowed));
        match Subject::new(&name) {
            Ok(subject) => assert!(valid && subject.as_str() == name, "{name:?}"),
            Err(error) => assert!(!valid && !error.message().contains('\n'), "{name:?}"),
        }
    }
}

#[test]
fn a_subject_has_at_most_200_bytes_and_its_error_stays_short() {
    assert!(Subject::new(&"é".repeat(100)).is_ok());
    for name in [String::new(), "é".repeat(100) + "a", "€".repeat(100_000)] {
        let error = Subject::new(&name).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidSubject && error.message().len() < 200);
    }
}

#[test]
fn a_prefix_joins_with_one_dot() {
    assert_eq!([join("a", "b.c"), join("", "b"), join("a", "")], ["a.b.c", "b", "a"]);
}

#[test]
fn an_id_keeps_its_spelling() {
    let uuid = "0190a6a1-7c3e-7b7e-8f00-0123456789ab";
    for text in [uuid, &uuid.to_uppercase(), &uuid.replace('-', ""), "1-0", ""] {
        assert_eq!(MessageId::from(text).to_string(), text);
    }
}

#[test]
fn an_id_is_logged_on_one_line() {
    assert_eq!(format!("{:?}", MessageId::from("1\nERROR \x1b[2J")), r"1\nERROR \u{1b}[2J");
}

#[test]
fn an_id_that_is_empty_or_too_long_is_refused() {
    let check = |length| {
        let id = "a".repeat(length).as_str().into();
        let envelope = Envelope::received(id, "a".parse().unwrap(), "".into(), 0, None);
        envelope.check(100_000).err().map(|error| error.kind())
    };
    let expected = [Some(ErrorKind::InvalidPayload), None, None, Some(ErrorKind::TooLarge)];
    assert_eq!([0, 1, 1024, 1025].map(check), expected);
}

#[test]
fn headers_keep_order_repeats_and_nulls_and_hide_their_values() {
    let mut headers = Headers::new();
    headers.append("a", Some(b"secret"));
    headers.append("null", None);
    headers.append("a", Some(b""));
    headers.insert("raw", [0xff]);
    assert_eq!(
        ["a", "A", "null", "raw"].map(|n| headers.get(n)),
        [Some("secret"), None, None, None]
    );
    assert_eq!(format!("{headers:?}"), r#"["a", "null", "a", "raw"]"#);

    headers.insert("a", "1");
    assert_eq!((headers.len(), headers.get("a"), headers.size()), (3, Some("1"), 10));
}

#[test]
fn each_limit_admits_its_last_byte_and_refuses_the_next() {
    type Grow = fn(&mut Envelope, usize);
    let limits: [(usize, ErrorKind, Grow); 6] = [
        (100_000, ErrorKind::TooLarge, |e, n| e.payload = Some(vec![0; n].into())),
        (99_998, ErrorKind::TooLarge, |e, n| {
            e.payload = Some(vec![0; n].into());
            e.headers.insert("a", "b");
        }),
        (Envelope::MAX_KEY_LEN, ErrorKind::TooLarge, |e, n| e.key = Some(vec![0; n].into())),
        (Headers::MAX_SIZE - 1, ErrorKind::TooLarge, |e, n| e.headers.insert("a", vec![0; n])),
        (Headers::MAX_COUNT, ErrorKind::TooLarge, |e, n| {
            (0..n).for_each(|_| e.headers.append("a", None));
        }),
        (Headers::MAX_NAME_LEN, ErrorKind::InvalidPayload, |e, n| {
            e.headers.insert("a".repeat(n), "");
        }),
    ];
    for (limit, kind, grow) in limits {
        let check = |size| {
            let mut envelope = Envelope::new("a".parse().unwrap(), "".into(), Bytes::new());
            grow(&mut envelope, size);
            envelope.check(100_000).map_err(|error| error.kind())
        };
        assert_eq!((check(limit), check(limit + 1)), (Ok(()), Err(kind)), "{limit}");
    }
}

#[test]
fn a_misnamed_header_is_refused() {
    for name in ["", "a\nb", "postroad-id"] {
        let mut envelope = Envelope::new("a".parse().unwrap(), "".into(), Bytes::new());
        envelope.headers.insert(name, "value");
        assert_eq!(envelope.check(1000).unwrap_err().kind(), ErrorKind::InvalidPayload);
    }
}
