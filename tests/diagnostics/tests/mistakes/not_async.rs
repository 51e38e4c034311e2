use postroad::{Json, Router};

fn count(Json(_): Json<u32>) {}

fn main() {
    let _: Router = Router::new().event("counted", count);
}
