//! BunSane's signature: HMAC-SHA256 over an object's JSON as JavaScript writes it with sorted keys.
//!
//! The canonical text is made here and not by `serde_json`, which has no lone surrogates, rounds some
//! numbers differently and sorts keys by their UTF-8.

use std::{collections::BTreeMap, fmt::Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Bounds the stack, and how often a byte is copied.
const DEEPEST: usize = 128;

pub(super) struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// Adds `sig` to a compact JSON object.
    pub fn sign(&self, mut object: String) -> Result<String, &'static str> {
        let digest = self.digest(&object).ok_or("that is nested too deeply to sign")?;
        object.pop();
        Ok(format!(r#"{object},"sig":"{}"}}"#, hex::encode(digest.finalize().into_bytes())))
    }

    /// `object` is valid JSON. The comparison takes constant time.
    pub fn verifies(&self, object: &str, signature: &str) -> bool {
        let pair = self.digest(object).zip(hex::decode(signature).ok());
        pair.is_some_and(|(digest, signature)| digest.verify_slice(&signature).is_ok())
    }

    fn digest(&self, object: &str) -> Option<Hmac<Sha256>> {
        Some(self.0.clone().chain_update(canonical(object)?))
    }
}

fn canonical(object: &str) -> Option<String> {
    let mut out = String::with_capacity(object.len());
    Json(object).copy_value(0, &mut out).map(|()| out)
}

/// Sorts as JavaScript lists an object's keys, once they are sorted.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Index(u32),
    Name(Vec<u16>),
}

impl Key {
    fn new(units: Vec<u16>) -> Self {
        let text = String::from_utf16_lossy(&units);
        match text.parse::<u32>() {
            Ok(index) if index != u32::MAX && index.to_string() == text => Self::Index(index),
            _ => Self::Name(units),
        }
    }
}

/// What is left to read of valid JSON.
struct Json<'a>(&'a str);

impl Json<'_> {
    fn take(&mut self, token: char) -> bool {
        self.0.trim_ascii_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn copy_value(&mut self, depth: usize, out: &mut String) -> Option<()> {
        if depth > DEEPEST {
            return None;
        }
        if self.take('{') {
            self.copy_object(depth, out)?;
        } else if self.take('[') {
            out.push('[');
            while !self.take(']') {
                out.extend(self.take(',').then_some(','));
                self.copy_value(depth + 1, out)?;
            }
            out.push(']');
        } else if self.take('"') {
            write_string(&self.string()?, out);
        } else {
            let (word, rest) = self.0.split_at(self.0.find([',', ']', '}'])?);
            self.0 = rest;
            match word.trim_ascii() {
                word @ ("true" | "false" | "null") => out.push_str(word),
                number => write_number(number.parse().ok()?, out),
            }
        }
        Some(())
    }

    fn copy_object(&mut self, depth: usize, out: &mut String) -> Option<()> {
        let mut members = BTreeMap::new();
        while !self.take('}') {
            self.take(',');
            let name = self.take('"').then(|| self.string())??;
            let mut member = String::new();
            write_string(&name, &mut member);
            let is_signature = depth == 0 && member == r#""sig""#;
            member.extend(self.take(':').then_some(':'));
            self.copy_value(depth + 1, &mut member)?;
            if !is_signature {
                members.insert(Key::new(name), member);
            }
        }
        let _ = write!(out, "{{{}}}", Vec::from_iter(members.into_values()).join(","));
        Some(())
    }

    /// The UTF-16 of the string whose opening quote was taken.
    fn string(&mut self) -> Option<Vec<u16>> {
        let mut units = Vec::new();
        loop {
            let (plain, rest) = self.0.split_at(self.0.find(['"', '\\'])?);
            units.extend(plain.encode_utf16());
            let (unit, length) = match rest.as_bytes() {
                [b'\\', b'u', ..] => (u16::from_str_radix(rest.get(2..6)?, 16).ok()?, 6),
                [b'\\', letter, ..] => {
                    let escape = ESCAPES.iter().find(|(own, _)| *own == char::from(*letter));
                    (escape.map_or(u16::from(*letter), |(_, meant)| *meant as u16), 2)
                }
                _ => {
                    self.0 = &rest[1..];
                    return Some(units);
                }
            };
            units.push(unit);
            self.0 = rest.get(length..)?;
        }
    }
}

/// The letter after a backslash, and what it stands for.
const ESCAPES: [(char, char); 7] = [
    ('"', '"'),
    ('\\', '\\'),
    ('b', '\u{8}'),
    ('f', '\u{c}'),
    ('n', '\n'),
    ('r', '\r'),
    ('t', '\t'),
];

fn write_string(units: &[u16], out: &mut String) {
    out.push('"');
    for decoded in char::decode_utf16(units.iter().copied()) {
        let _ = match decoded {
            Ok(c) => match ESCAPES.iter().find(|(_, meant)| *meant == c) {
                Some((letter, _)) => write!(out, "\\{letter}"),
                None if c < ' ' => write!(out, "\\u{:04x}", u32::from(c)),
                None => out.write_char(c),
            },
            Err(lone) => write!(out, "\\u{:04x}", lone.unpaired_surrogate()),
        };
    }
    out.push('"');
}

fn write_number(number: f64, out: &mut String) {
    let _ = match number.abs() {
        0.0 => out.write_str("0"),
        f64::INFINITY => out.write_str("null"),
        1e21.. => out.write_str(&format!("{number:e}").replace('e', "e+")),
        1e-6.. => out.write_str(&plain_number(number)),
        _ => write!(out, "{number:e}"),
    };
}

/// Where two shortest forms are equally near, JavaScript takes the even one and Rust the greater.
fn plain_number(number: f64) -> String {
    let shortest = number.to_string();
    let Some((_, decimals)) = shortest.split_once('.') else { return shortest };
    let even = format!("{number:.0$}", decimals.len());
    if even.parse() == Ok(number) { even } else { shortest }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_test_vector_passes() {
        let object = r#"{"kind":"event","sourceApp":"shop","event":"cart.closed","data":{"total":12.50,"b":1.0,"10":"x","9":"é"},"emittedAt":1800000000000}"#;
        let signature = "ce4f5376b9e1c7a1914aa8eee8b73b0bdbc28fa927eae2c5ffebc94de0bbcd5e";
        let signer = Signer::new(b"demo-key");
        let signed = signer.sign(object.into()).unwrap();
        assert!(signed.ends_with(&format!(r#"000,"sig":"{signature}"}}"#)), "{signed}");
        assert!(signer.verifies(&signed, signature));
        assert!(!signer.verifies(&signed.replace("12.50", "12.51"), signature));
        assert!(!signer.verifies(&signed, &signature[..32]));
    }

    #[test]
    fn the_canonical_text_is_javascripts() {
        for (value, expected) in [
            (
                "[-0, 1e21, 1E20, 1e-7, 0.000001, 1e999]",
                "[0,1e+21,100000000000000000000,1e-7,0.000001,null]",
            ),
            (
                "[9007199254740993, -1.5e300, 1125899906842624.25]",
                "[9007199254740992,-1.5e+300,1125899906842624.2]",
            ),
            (
                r#""\/\u00e9\u001F\n\ud83d\ude00\uD800\u007f\"""#,
                "\"/é\\u001f\\n😀\\ud800\u{7f}\\\"\"",
            ),
            (
                r#"{"～":1, "😀":2, "01":3, "4294967295":4, "2":5, "sig":6}"#,
                r#"{"2":5,"01":3,"4294967295":4,"sig":6,"😀":2,"～":1}"#,
            ),
            (r#"{ "a" : [ ] , "a" : { } }"#, r#"{"a":{}}"#),
        ] {
            let object = format!(r#"{{"sig":"x","v":{value}}}"#);
            assert_eq!(canonical(&object).unwrap(), format!(r#"{{"v":{expected}}}"#));
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        let object = format!(r#"{{"v":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
        assert!(Signer::new(b"key").sign(object).is_err());
    }
}
