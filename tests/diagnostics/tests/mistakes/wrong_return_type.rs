use postroad::{HandlerError, Router};

#[derive(serde::Serialize)]
struct Order;

async fn find() -> Result<Order, HandlerError> {
    Ok(Order)
}

fn main() {
    let _: Router = Router::new().request("order.find", find);
}
