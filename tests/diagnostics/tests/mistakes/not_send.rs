use postroad::Router;

async fn index() {
    let shared = std::rc::Rc::new(1);
    async {}.await;
    drop(shared);
}

fn main() {
    let _: Router = Router::new().event("order.created", index);
}
