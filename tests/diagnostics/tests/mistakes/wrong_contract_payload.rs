use postroad::{Client, Context, Json, Request, Router, Subject, subject};

#[derive(serde::Serialize, serde::Deserialize)]
struct CountOrders;

impl Request for CountOrders {
    const SUBJECT: Subject = subject!("order.count");
    type Reply = u64;
}

async fn not_an_event(_: Json<CountOrders>) {}

async fn payload_not_last(_: Json<CountOrders>, _: Context) -> Json<u64> {
    Json(0)
}

fn not_a_request(client: Client) {
    let _ = client.call(&String::new());
}

fn main() {
    let _: Router = Router::new().on(not_an_event);
    let _: Router = Router::new().answer(payload_not_last);
}
