use postroad::Router;

#[derive(serde::Deserialize)]
struct Order;

async fn index(_order: Order) {}

fn main() {
    let _: Router = Router::new().event("order.created", index);
}
