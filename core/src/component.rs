//! Background work that lives as long as an app.

use async_trait::async_trait;

use crate::{Client, Result};

/// Something that starts and stops with an app, such as an outbox's relay.
#[async_trait]
pub trait Component: Send + Sync + 'static {
    /// Called once the transports can send, before the start hooks.
    async fn start(&self, client: &Client) -> Result<()>;

    /// Called after the stop hooks, while the transports can still send. It ends within a time limit.
    async fn stop(&self);

    /// Figures for the app's metrics. It answers from memory.
    fn measurements(&self) -> Vec<Measurement> {
        Vec::new()
    }
}

/// One figure of a [`Component`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The metric's name without `postroad_` and `_total`, such as `outbox_pending`.
    pub name: &'static str,
    /// One sentence on what it measures.
    pub help: &'static str,
    /// How it moves.
    pub kind: MeasurementKind,
    /// Its value now.
    pub value: f64,
}

impl Measurement {
    /// The figure `name`, which is `value` now.
    pub fn new(name: &'static str, help: &'static str, kind: MeasurementKind, value: f64) -> Self {
        Self { name, help, kind, value }
    }
}

/// How a [`Measurement`] moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MeasurementKind {
    /// It only rises.
    Counter,
    /// It rises and falls.
    Gauge,
}
