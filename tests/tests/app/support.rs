use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad::{Context, Endpoint, Handler, Router, testing::TestBroker};

/// What handlers, layers and hooks have written down, in order.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<Vec<String>>>);

impl Notes {
    pub fn add(&self, note: impl Into<String>) {
        self.0.lock().push(note.into());
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub fn take_sorted(&self) -> Vec<String> {
        let mut notes = self.take();
        notes.sort();
        notes
    }

    /// A handler that notes `label` and the subject.
    pub fn handler(&self, label: &'static str) -> Endpoint<()> {
        let notes = self.clone();
        let note = move |context: Context| async move {
            notes.add(format!("{label} {}", context.subject()));
        };
        note.into_endpoint()
    }
}

/// A broker on which the service `shop` runs `routes`.
pub async fn shop(routes: Router) -> TestBroker {
    let test = TestBroker::new().await;
    test.start("shop", routes).await;
    test
}

pub async fn emit_and_settle(test: &TestBroker, subjects: &[&str]) {
    for subject in subjects {
        test.client().emit(subject, ()).await.unwrap();
    }
    test.settled().await;
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub async fn nothing() {}

pub async fn fail() -> Result<(), &'static str> {
    Err("the password is hunter2")
}

pub async fn take_a_second() {
    tokio::time::sleep(seconds(1)).await;
}

pub async fn hang() {
    std::future::pending().await
}

/// The broker is trimmed at most a minute after its last traffic.
pub const UNTIL_TRIMMED: Duration = Duration::from_secs(61);
