//! The payload: an order of about 200 bytes.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Order {
    id: u64,
    customer: String,
    currency: String,
    items: Vec<Item>,
}

#[derive(Serialize, Deserialize)]
struct Item {
    sku: String,
    quantity: u32,
    cents: u64,
}

impl Order {
    pub fn new(id: u64) -> Self {
        let item = |sku: &str, quantity, cents| Item { sku: sku.into(), quantity, cents };
        Self {
            id,
            customer: "customer-4711".into(),
            currency: "EUR".into(),
            items: vec![
                item("BOOK-0042", 1, 1999),
                item("LAMP-0007", 2, 4550),
                item("DESK-0113", 1, 24900),
            ],
        }
    }

    /// The bits are mixed, so that a lost order and a repeated one do not cancel out in a sum.
    pub fn checksum(&self) -> u64 {
        let cents: u64 = self.items.iter().map(|item| u64::from(item.quantity) * item.cents).sum();
        let mixed = self.id.wrapping_add(cents).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ (mixed >> 29)
    }
}
