//! Floating-point numbers in JSON payloads.

use std::collections::BTreeMap;

use postroad::{ErrorKind, IntoPayload, Json, Router};
use serde::Serialize;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn every_finite_number_arrives_with_the_same_bits() {
    let echo = async |numbers: Json<(Vec<f64>, Vec<f32>)>| numbers;
    let test = shop(Router::new().request("echo", echo)).await;
    let mut random = fastrand::Rng::with_seed(1);
    let prices = (0..5000).map(|cents| f64::from(cents) * 0.01 * 1.19);
    let any = (0..5000).map(|_| f64::from_bits(random.u64(..)));
    let edges = [-0.0, f64::MAX, f64::MIN_POSITIVE, 5e-324];
    let doubles: Vec<_> = prices.chain(any).chain(edges).filter(|n| n.is_finite()).collect();
    let singles = (0..5000).map(|_| f32::from_bits(random.u32(..)));
    let singles: Vec<_> = singles.filter(|n| n.is_finite()).collect();

    let sent = (doubles, singles);
    let got: (Vec<f64>, Vec<f32>) = test.client().send("echo", &sent).await.unwrap();

    let bits = |(doubles, singles): (Vec<f64>, Vec<f32>)| {
        let singles = singles.into_iter().map(|n| u64::from(n.to_bits()));
        doubles.into_iter().map(f64::to_bits).chain(singles)
    };
    assert_eq!(bits(sent).zip(bits(got)).filter(|(sent, got)| sent != got).count(), 0);
}

#[derive(Serialize)]
struct Wrapped(f32);

#[derive(Serialize)]
enum Shape {
    Newtype(f64),
    Tuple(u8, f64),
    Fields { price: Option<f64> },
}

#[derive(Serialize)]
struct Order {
    #[serde(flatten)]
    lines: BTreeMap<&'static str, Vec<f64>>,
}

#[tokio::test(start_paused = true)]
async fn a_number_that_json_cannot_hold_is_refused_at_the_sender() {
    let test = shop(Router::new().request("ask", async || Json(Some(f64::NAN)))).await;
    let client = test.client();
    let order = Order { lines: [("tea", vec![1.0, f64::NEG_INFINITY])].into() };
    let events = [
        client.emit("a", &Some(f64::NAN)),
        client.emit("a", &(1, Wrapped(f32::INFINITY))),
        client.emit("a", &Shape::Newtype(f64::NAN)),
        client.emit("a", &Shape::Tuple(0, f64::NAN)),
        client.emit("a", &Shape::Fields { price: Some(f64::NAN) }),
        client.emit("a", &order),
    ];
    for event in events {
        let error = event.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidPayload);
        assert!(error.message().contains("JSON has no"), "{error}");
    }
    let refused = client.send::<()>("ask", &f64::NAN).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidPayload);
    assert!(client.send::<Option<f64>>("ask", ()).await.is_err());
    assert_eq!(test.events().len(), 0);
}

#[test]
fn all_else_is_written_as_serde_json_writes_it() {
    let raw = serde_json::value::RawValue::from_string("[1,  null]".into()).unwrap();
    let address = std::net::Ipv4Addr::LOCALHOST;
    let keyed = BTreeMap::from([(7, Shape::Fields { price: None })]);
    let value = (raw, address, u128::MAX, i128::MIN, keyed, (), 'é', Shape::Tuple(1, 0.5));
    assert_eq!(Json(&value).into_payload().unwrap(), serde_json::to_vec(&value).unwrap());
}
