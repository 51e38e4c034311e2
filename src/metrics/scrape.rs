//! Collecting the series of one scrape, and handing them to an encoder metric by metric.

use std::{collections::BTreeMap, fmt};

use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{counter::ConstCounter, gauge::ConstGauge, histogram::Histogram},
};

/// The names and values of a series' labels.
#[derive(Clone, Default)]
pub(super) struct Labels(Vec<(&'static str, String)>);

impl Labels {
    /// Gives these labels and one more.
    pub fn with(&self, name: &'static str, value: impl fmt::Display) -> Self {
        let mut labels = self.clone();
        labels.0.push((name, value.to_string()));
        labels
    }
}

/// The metrics of one scrape by name, since an encoder must get all series of a metric together.
#[derive(Default)]
pub(super) struct Scrape(BTreeMap<&'static str, Metric>);

struct Metric {
    help: &'static str,
    series: Vec<(Labels, Box<dyn EncodeMetric>)>,
}

impl Scrape {
    /// Adds a series of a counter. The encoder appends `_total` to its name.
    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: &Labels, value: f64) {
        match as_whole_number(value) {
            Some(whole) => self.add(name, help, labels, ConstCounter::new(whole)),
            None => self.add(name, help, labels, ConstCounter::new(value)),
        }
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str, labels: &Labels, value: f64) {
        match as_whole_number(value) {
            Some(whole) => self.add(name, help, labels, ConstGauge::new(whole)),
            None => self.add(name, help, labels, ConstGauge::new(value)),
        }
    }

    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &Labels,
        histogram: &Histogram,
    ) {
        self.add(name, help, labels, histogram.clone());
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &Labels,
        value: impl EncodeMetric + 'static,
    ) {
        let metric = self.0.entry(name).or_insert(Metric { help, series: Vec::new() });
        metric.series.push((labels.clone(), Box::new(value)));
    }

    pub fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Metric { help, series }) in &self.0 {
            let Some((_, first)) = series.first() else { continue };
            let name = format!("postroad_{name}");
            let mut metric = encoder.encode_descriptor(&name, help, None, first.metric_type())?;
            for (Labels(labels), value) in series {
                value.encode(metric.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

/// A count is written as `3`, where a float would be written as `3.0`.
fn as_whole_number(value: f64) -> Option<u64> {
    let whole = value as u64;
    (whole as f64 == value).then_some(whole)
}
