//! Splitting a file into JSON values, as it arrives.

use std::io::{self, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use postroad::{Bytes, Error, ErrorKind, Result};
use serde_json::{Deserializer, value::RawValue};

use crate::text::json;

const READ_BYTES: usize = 64 * 1024;

#[derive(Debug, PartialEq)]
pub struct Value {
    /// The line on which the value starts, counted from 1.
    pub line: u64,
    pub json: Bytes,
}

/// Reads JSON Lines or concatenated JSON, holding at most one value and one read.
pub struct Values {
    source: Box<dyn Read + Send>,
    max_size: usize,
    unparsed: Vec<u8>,
    /// The line on which `unparsed` starts.
    line: u64,
}

impl Values {
    pub fn new(source: impl Read + Send + 'static, max_size: usize) -> Self {
        let text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        Self { source: Box::new(text), max_size, unparsed: Vec::new(), line: 1 }
    }

    /// Reads once and adds the values that are now whole, also if a bad one follows them.
    /// Returns whether the input goes on.
    pub fn read_into(&mut self, values: &mut Vec<Value>) -> Result<bool> {
        let goes_on = self.read().map_err(|cause| {
            let why = format_args!("cannot read the input: {cause}");
            at_line(self.line, &Error::new(ErrorKind::Unavailable, why))
        })?;
        // A number at the end may have more digits to come.
        let is_numeric = |byte: &&u8| goes_on && b"0123456789+-.eE".contains(byte);
        let end = self.unparsed.len() - self.unparsed.iter().rev().take_while(is_numeric).count();
        let mut rest = &self.unparsed[..end];
        loop {
            let blank = rest.iter().take_while(|byte| b" \t\r\n".contains(byte)).count();
            self.line += line_ends(&rest[..blank]);
            rest = &rest[blank..];
            let text = match Deserializer::from_slice(rest).into_iter::<&RawValue>().next() {
                None => break,
                Some(Err(cause)) if cause.is_eof() && goes_on => break,
                Some(Err(cause)) => return Err(self.not_json(&cause)),
                Some(Ok(value)) => value.get().as_bytes(),
            };
            self.check_size(text.len())?;
            let (line, more_lines) = (self.line, line_ends(text));
            let mut json = Vec::with_capacity(text.len());
            // The payload must be the same whichever kind of line end the file has.
            if more_lines > 0 {
                json::compact(text, &mut json)
            } else {
                json.extend(text)
            }
            values.push(Value { line, json: json.into() });
            self.line += more_lines;
            rest = &rest[text.len()..];
        }
        self.unparsed.drain(..end - rest.len());
        self.check_size(self.unparsed.len())?;
        Ok(goes_on)
    }

    fn read(&mut self) -> io::Result<bool> {
        let held = self.unparsed.len();
        // An unfinished value is parsed again after each read, so reads grow with it.
        self.unparsed.resize(held + held.max(READ_BYTES), 0);
        let read = loop {
            match self.source.read(&mut self.unparsed[held..]) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                other => break other?,
            }
        };
        self.unparsed.truncate(held + read);
        Ok(read > 0)
    }

    fn check_size(&self, size: usize) -> Result<()> {
        if size <= self.max_size {
            return Ok(());
        }
        let why = format_args!("the value is over the limit of {} bytes", self.max_size);
        Err(at_line(self.line, &Error::new(ErrorKind::TooLarge, why)))
    }

    fn not_json(&self, cause: &serde_json::Error) -> Error {
        // serde_json counts from the start of the value, and names the line after a line end.
        let text = cause.to_string();
        let fault = text.rsplit_once(" at line ").map_or(&*text, |(fault, _)| fault);
        let lines_on = cause.line().saturating_sub(if cause.column() == 0 { 2 } else { 1 });
        let why = match lines_on as u64 {
            0 => format!("the value is not JSON: {fault}"),
            more => format!("the value is not JSON: {fault} on line {}", self.line + more),
        };
        at_line(self.line, &Error::new(ErrorKind::InvalidPayload, why))
    }
}

pub fn at_line(line: u64, error: &Error) -> Error {
    Error::new(error.kind(), format_args!("line {line}: {}", error.message()))
}

fn line_ends(text: &[u8]) -> u64 {
    text.iter().filter(|&&byte| byte == b'\n').count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives its bytes in reads of `step`.
    struct Trickle {
        bytes: io::Cursor<Vec<u8>>,
        step: usize,
    }

    impl Read for Trickle {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let step = self.step.min(buffer.len());
            self.bytes.read(&mut buffer[..step])
        }
    }

    fn split(input: &[u8], step: usize) -> (Vec<(u64, String)>, Option<String>) {
        let mut reader = Values::new(Trickle { bytes: io::Cursor::new(input.into()), step }, 64);
        let mut values = Vec::new();
        let error = loop {
            match reader.read_into(&mut values) {
                Ok(true) => {}
                ended => break ended.err().map(|error| error.to_string()),
            }
        };
        let text = |value: Value| (value.line, String::from_utf8(value.json.into()).unwrap());
        (values.into_iter().map(text).collect(), error)
    }

    #[test]
    fn values_are_the_same_however_the_file_was_saved_and_wherever_a_read_ends() {
        let clean =
            "{\"a\": \"é \\\" 😀\"}\n\n-12.5e+30 true[1.5]\n{\n  \"b\": [1, \"x y\"]\n}\n42";
        let expected = [
            (1, "{\"a\": \"é \\\" 😀\"}"),
            (3, "-12.5e+30"),
            (3, "true"),
            (3, "[1.5]"),
            (4, "{\"b\":[1,\"x y\"]}"),
            (7, "42"),
        ];
        let expected = expected.map(|(line, json)| (line, json.to_string())).to_vec();
        let windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
        let little = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for input in [clean.into(), windows.into_bytes(), little, big] {
            for step in 1..=input.len() {
                assert_eq!(split(&input, step), (expected.clone(), None), "reads of {step}");
            }
        }
    }

    #[test]
    fn a_bad_value_is_named_by_its_line_after_the_good_ones() {
        let endless = format!("1\n\"{}", "x".repeat(100));
        let cases: [(&[u8], &str); 6] = [
            (
                b"1\n{oops}\n3\n",
                "INVALID_PAYLOAD: line 2: the value is not JSON: key must be a string",
            ),
            (b"1\n{\"a\":1\n{}\n", "line 2: the value is not JSON: expected `,` or `}` on line 3"),
            (b"1\n\n[1,\n", "line 3: the value is not JSON: EOF while parsing a value"),
            (b"1\n\"caf\xe9\"\n", "line 2: the value is not JSON: invalid unicode code point"),
            (b"1\n2x\n", "line 2: the value is not JSON: trailing characters"),
            (endless.as_bytes(), "TOO_LARGE: line 2: the value is over the limit of 64 bytes"),
        ];
        for (input, expected) in cases {
            for step in 1..=input.len() {
                let (values, error) = split(input, step);
                assert_eq!(values, [(1, "1".into())]);
                assert!(error.as_ref().is_some_and(|error| error.ends_with(expected)), "{error:?}");
            }
        }
    }
}
