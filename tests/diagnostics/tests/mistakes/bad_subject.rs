use postroad::{Event, Subject, subject};

#[derive(serde::Serialize, serde::Deserialize)]
struct OrderCreated;

impl Event for OrderCreated {
    const SUBJECT: Subject = subject!("order.*");
}

fn main() {}
