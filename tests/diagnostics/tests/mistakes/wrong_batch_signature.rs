use std::time::Duration;

use postroad::{Context, Json, Router, batch};

async fn one_event(_: Json<u32>) {}

async fn one_context(_: Context, _: Vec<Json<u32>>) {}

async fn counts(events: Vec<Json<u32>>) -> usize {
    events.len()
}

fn main() {
    let _: Router = Router::new().event("row", batch(one_event, 10, Duration::ZERO));
    let _: Router = Router::new().event("row", batch(one_context, 10, Duration::ZERO));
    let _: Router = Router::new().event("row", batch(counts, 10, Duration::ZERO));
}
