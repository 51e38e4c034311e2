//! The payload.

use serde::{Deserialize, Serialize};

/// Ids count up from here, so that all have nine digits and every payload has one size.
pub(crate) const FIRST_ID: u64 = 100_000_001;

/// An order: with three items, about 200 bytes of JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Order {
    /// Unique within a run.
    pub id: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    customer: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    items: Vec<Item>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    note: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Item {
    sku: String,
    quantity: u64,
    cents: u64,
}

impl Order {
    /// The usual order, or one padded to `bytes` of JSON. Below the usual size it is an id alone: 16 bytes.
    pub(crate) fn of_size(bytes: Option<usize>) -> Self {
        let item = |quantity| Item { sku: format!("SKU-4711-{quantity}"), quantity, cents: 0 };
        let customer = "customer-20931@example.com".into();
        let mut order = Self { customer, items: (1..=3).map(item).collect(), ..Self::default() };
        order.renumber(FIRST_ID);
        let Some(bytes) = bytes else { return order };
        let Some(room) = bytes.checked_sub(order.json_len() + r#","note":"""#.len()) else {
            return Self { id: FIRST_ID, ..Self::default() };
        };
        order.note = (0..room as u64).map(|at| char::from(b'a' + (mix(at) % 26) as u8)).collect();
        order
    }

    /// Makes this another order without allocating, so that a sender's time is the framework's.
    pub(crate) fn renumber(&mut self, id: u64) {
        self.id = id;
        for item in &mut self.items {
            item.cents = 1000 + mix(id + item.quantity) % 9000;
        }
    }

    /// Depends on every field, and not linearly on the id: a repeat does not make up for a loss.
    pub(crate) fn checksum(&self) -> u64 {
        let items =
            self.items.iter().map(|item| item.quantity * item.cents + item.sku.len() as u64);
        mix(self.id) + items.sum::<u64>() + (self.customer.len() + self.note.len()) as u64
    }

    pub(crate) fn json_len(&self) -> usize {
        serde_json::to_vec(self).map_or(0, |json| json.len())
    }
}

/// Scrambles a number within what JavaScript computes exactly, since NestJS does the same.
fn mix(number: u64) -> u64 {
    const PRIME: u64 = 1_000_003;
    (number % PRIME).pow(2) % PRIME
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orders_have_the_size_asked_for_and_survive_json() {
        for (asked, expected) in [(None, 207), (Some(16), 16), (Some(10_000), 10_000)] {
            let mut order = Order::of_size(asked);
            order.renumber(FIRST_ID + 7_654_321);
            let json = serde_json::to_string(&order).unwrap();
            assert_eq!(json.len(), expected);
            assert_eq!(serde_json::from_str::<Order>(&json).unwrap(), order);
        }
    }
}
