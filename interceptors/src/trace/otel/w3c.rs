//! W3C trace context and baggage in a message's headers.
//!
//! Every message has a `traceparent`, so it is read and written here with no allocation to spare.
//! The SDK's propagator also writes an empty `tracestate`, and keeps one that is out of date.

use opentelemetry::{
    Context,
    baggage::BaggageExt,
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::{SpanContext, SpanId, TraceFlags, TraceId},
};
use opentelemetry_sdk::propagation::BaggagePropagator;
use postroad_core::Headers;

const TRACEPARENT: &str = "traceparent";
const TRACESTATE: &str = "tracestate";
const BAGGAGE: &str = "baggage";

const TEMPLATE: [u8; 55] = *b"00-00000000000000000000000000000000-0000000000000000-00";
const VERSION: std::ops::Range<usize> = 0..2;
const TRACE_ID: std::ops::Range<usize> = 3..35;
const SPAN_ID: std::ops::Range<usize> = 36..52;
const FLAGS: std::ops::Range<usize> = 53..55;

/// Replaces the trace context in `headers`, unless `ids` is invalid.
pub(super) fn inject(ids: &SpanContext, headers: &mut Headers) {
    if !ids.is_valid() {
        return;
    }
    let mut text = TEMPLATE;
    write_hex(&ids.trace_id().to_bytes(), &mut text[TRACE_ID]);
    write_hex(&ids.span_id().to_bytes(), &mut text[SPAN_ID]);
    write_hex(&[ids.is_sampled().into()], &mut text[FLAGS]);
    headers.insert(TRACEPARENT, text);
    match ids.trace_state().header() {
        state if state.is_empty() => headers.remove(TRACESTATE),
        state => headers.insert(TRACESTATE, state),
    }
}

/// The producer's trace context, if `headers` has a valid one.
pub(super) fn extract(headers: &Headers) -> Option<SpanContext> {
    let (text, rest) = headers.get_bytes(TRACEPARENT)?.trim_ascii().split_first_chunk::<55>()?;
    let fits_version = match read_hex(&text[VERSION])? {
        [0] => rest.is_empty(),
        [0xff] => false,
        // A later version may add fields.
        _ => rest.first().is_none_or(|&byte| byte == b'-'),
    };
    if !fits_version || [VERSION.end, TRACE_ID.end, SPAN_ID.end].iter().any(|&at| text[at] != b'-')
    {
        return None;
    }
    let [flags] = read_hex(&text[FLAGS])?;
    let ids = SpanContext::new(
        TraceId::from_bytes(read_hex(&text[TRACE_ID])?),
        SpanId::from_bytes(read_hex(&text[SPAN_ID])?),
        TraceFlags::new(flags) & TraceFlags::SAMPLED,
        true,
        headers.get(TRACESTATE).and_then(|state| state.parse().ok()).unwrap_or_default(),
    );
    ids.is_valid().then_some(ids)
}

const DIGITS: &[u8; 16] = b"0123456789abcdef";

fn write_hex(bytes: &[u8], text: &mut [u8]) {
    for (byte, pair) in bytes.iter().zip(text.as_chunks_mut().0) {
        *pair = [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]];
    }
}

/// Lower case only, as the standard has it. A table, since random digits defeat branch prediction.
fn read_hex<const N: usize>(text: &[u8]) -> Option<[u8; N]> {
    const VALUES: [u8; 256] = {
        let (mut values, mut digit) = ([u8::MAX; 256], 0);
        while digit < DIGITS.len() {
            values[DIGITS[digit] as usize] = digit as u8;
            digit += 1;
        }
        values
    };
    let (mut bytes, mut all_bits) = ([0; N], 0);
    for (byte, &[high, low]) in bytes.iter_mut().zip(text.as_chunks().0) {
        let (high, low) = (VALUES[usize::from(high)], VALUES[usize::from(low)]);
        all_bits |= high | low;
        *byte = high << 4 | low;
    }
    (all_bits < 16).then_some(bytes)
}

/// Writes the baggage of `context`, if it has any.
pub(super) fn inject_baggage(context: &Context, headers: &mut Headers) {
    if !context.baggage().is_empty() {
        BaggagePropagator::new().inject_context(context, &mut Writing(headers));
    }
}

/// A context with the baggage of `headers` and nothing else.
pub(super) fn extract_baggage(headers: &Headers) -> Context {
    BaggagePropagator::new().extract_with_context(&Context::new(), &Reading(headers))
}

struct Writing<'a>(&'a mut Headers);

impl Injector for Writing<'_> {
    fn set(&mut self, name: &str, value: String) {
        self.0.insert(name, value);
    }
}

struct Reading<'a>(&'a Headers);

impl Extractor for Reading<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)
    }

    fn keys(&self) -> Vec<&str> {
        vec![BAGGAGE]
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::TraceContextExt;
    use opentelemetry_sdk::propagation::TraceContextPropagator;

    use super::*;

    const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    const SPAN: &str = "b7ad6b7169203331";

    fn with_traceparent(text: &str) -> Headers {
        let mut headers = Headers::new();
        headers.insert(TRACEPARENT, text);
        headers
    }

    #[test]
    fn reads_what_the_sdk_reads_and_writes_it_back() {
        for flags in ["00", "01"] {
            let mut headers = with_traceparent(&format!("00-{TRACE}-{SPAN}-{flags}"));
            headers.insert(TRACESTATE, "vendor=a,other=b");
            let ids = extract(&headers).unwrap();
            let by_sdk = TraceContextPropagator::new().extract(&Reading(&headers));
            assert_eq!(&ids, by_sdk.span().span_context());

            let mut written = Headers::new();
            inject(&ids, &mut written);
            assert_eq!(written, headers);
        }
    }

    #[test]
    fn takes_later_versions_and_unknown_flags() {
        let ids = extract(&with_traceparent(&format!(" 01-{TRACE}-{SPAN}-03-more "))).unwrap();
        assert_eq!(ids.trace_flags(), TraceFlags::SAMPLED);
    }

    #[test]
    fn ignores_a_malformed_traceparent() {
        for text in [
            String::new(),
            "é".repeat(40),
            format!("ff-{TRACE}-{SPAN}-01"),
            format!("00-{TRACE}-{SPAN}-01-more"),
            format!("01-{TRACE}-{SPAN}-01more"),
            format!("00-{TRACE}_{SPAN}-01"),
            format!("00-{}-{SPAN}-01", TRACE.to_uppercase()),
            format!("00-{}-{SPAN}-01", "0".repeat(32)),
            format!("00-{TRACE}-{}-01", "0".repeat(16)),
            format!("00-{TRACE}-{SPAN}-0g"),
        ] {
            assert_eq!(extract(&with_traceparent(&text)), None, "{text}");
        }
    }

    #[test]
    fn drops_the_state_of_the_context_that_it_replaces() {
        let mut headers = with_traceparent(&format!("00-{TRACE}-{SPAN}-01"));
        let ids = extract(&headers).unwrap();
        headers.insert(TRACESTATE, "vendor=old");
        inject(&ids, &mut headers);
        assert_eq!(headers.len(), 1);
    }
}
