use postroad::{Client, Handler, HandlerError, Json, Request, Router, Subject, subject};

#[derive(serde::Serialize, serde::Deserialize)]
struct CountOrders;

impl Request for CountOrders {
    const SUBJECT: Subject = subject!("order.count");
    type Reply = u64;
}

async fn count(_: Json<CountOrders>) -> Result<Json<String>, HandlerError> {
    Ok(Json("many".into()))
}

async fn ask(client: Client) {
    let _: String = client.call(&CountOrders).await.unwrap();
}

fn main() {
    let _: Router = Router::new().answer(count.concurrency(1));
}
