use postroad::{App, Router, State};

#[derive(Clone)]
struct Db;

async fn index(State(_): State<Db>) {}

fn main() {
    let _ = App::builder("orders").routes(Router::new().event("order.created", index));
}
