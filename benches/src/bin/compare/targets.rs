//! What Postroad aims for, and whether the results meet it.

use crate::{
    plan::{
        Broker::{self, Kafka, Memory, Redis},
        Entry, Kind,
    },
    results::{
        Metric::{self, P50, P99, Rate},
        Results,
    },
};
use Reference::{Absolute, Best, BestAt};

const PEAK: Metric = Metric::Memory;
const TUNED: Reference = Best(Kind::TunedPeer);
const BARE: Reference = Best(Kind::Bare);
const NESTJS: Reference = Best(Kind::Nestjs);

#[derive(Clone, Copy)]
enum Reference {
    /// The best contender of this kind, on the same case and with the same allocator.
    Best(Kind),
    /// The same, on another case.
    BestAt(Kind, &'static str),
    /// The bound is on the figure itself.
    Absolute,
}

/// A rate must be at least the bound times the reference, and anything else at most that.
const TARGETS: &[(Broker, &str, Metric, f64, Reference)] = &[
    (Redis, "events", Rate, 2.0, TUNED),
    (Redis, "drain", Rate, 2.0, TUNED),
    (Redis, "events", Rate, 3.0, BARE),
    (Redis, "drain", Rate, 4.0, BARE),
    (Redis, "keyed", Rate, 1.0, BestAt(Kind::TunedPeer, "events")),
    (Redis, "calls", Rate, 3.0, NESTJS),
    (Redis, "latency", P50, 3.2, BARE),
    (Redis, "latency", P50, 4.0, BARE),
    (Redis, "latency", P99, 0.5, NESTJS),
    (Redis, "slow", Rate, 1.0, TUNED),
    (Redis, "events", PEAK, 16.0, Absolute),
    (Redis, "drain", PEAK, 16.0, Absolute),
    (Redis, "backlog", PEAK, 64.0, Absolute),
    (Redis, "asena-drain", Rate, 1.5, BestAt(Kind::Bare, "drain")),
    (Redis, "bunsane-drain", Rate, 1.5, BestAt(Kind::Bare, "drain")),
    (Kafka, "events", Rate, 2.0, Best(Kind::DefaultPeer)),
    (Kafka, "drain", Rate, 2.0, Best(Kind::DefaultPeer)),
    (Kafka, "events", Rate, 1.0, TUNED),
    (Kafka, "drain", Rate, 1.0, TUNED),
    (Kafka, "events", Rate, 0.9, BARE),
    (Kafka, "drain", Rate, 0.9, BARE),
    (Kafka, "events", Rate, 0.8, BARE),
    (Kafka, "drain", Rate, 0.8, BARE),
    (Kafka, "keyed", Rate, 0.8, BestAt(Kind::Postroad, "events")),
    (Kafka, "calls", Rate, 5.0, NESTJS),
    (Kafka, "latency", P50, 0.5, NESTJS),
    (Kafka, "latency", P50, 1.5, BARE),
    (Kafka, "slow", Rate, 1.0, TUNED),
    (Kafka, "slow-one-partition", Rate, 100.0, BARE),
    (Kafka, "events", PEAK, 1.0, TUNED),
    (Kafka, "drain", PEAK, 1.0, TUNED),
    (Kafka, "backlog", PEAK, 160.0, Absolute),
    (Memory, "events", Rate, 2.0, Best(Kind::DefaultPeer)),
    (Memory, "events", Rate, 2.0, TUNED),
];

/// One target, held against the medians.
pub struct Verdict<'a> {
    pub ours: &'a Entry,
    pub metric: Metric,
    /// What it was divided by, if it is a ratio.
    pub against: Option<&'a Entry>,
    pub measured: f64,
    pub bound: f64,
}

impl Verdict<'_> {
    pub fn is_met(&self) -> bool {
        if self.metric == Rate { self.measured >= self.bound } else { self.measured <= self.bound }
    }
}

/// Every target for which both sides were measured, with each allocator that both have.
pub fn verdicts(results: &Results) -> Vec<Verdict<'_>> {
    let mut verdicts = Vec::new();
    for &(broker, case, metric, bound, reference) in TARGETS {
        for mimalloc in [false, true] {
            let best = |kind, case: &str| {
                let candidates = results.series.iter().filter(|series| {
                    let entry = &series.entry;
                    (entry.broker, entry.case.as_str(), entry.kind, entry.mimalloc)
                        == (broker, case, kind, mimalloc)
                });
                let medians = candidates.filter_map(|it| Some((&it.entry, it.median(metric)?)));
                let merit = |median: f64| if metric == Rate { median } else { -median };
                medians.max_by(|a, b| merit(a.1).total_cmp(&merit(b.1)))
            };
            let Some((ours, median)) = best(Kind::Postroad, case) else { continue };
            let (against, measured) = match reference {
                Absolute if mimalloc => continue,
                Absolute => (None, median),
                Best(kind) | BestAt(kind, _) => {
                    let case = if let BestAt(_, other) = reference { other } else { case };
                    let Some((entry, theirs)) = best(kind, case) else { continue };
                    (Some(entry), median / theirs)
                }
            };
            verdicts.push(Verdict { ours, metric, against, measured, bound });
        }
    }
    verdicts
}

#[cfg(test)]
mod tests {
    use postroad_workload::Outcome;

    use super::*;
    use crate::{plan, results::Series};

    #[test]
    fn a_median_is_held_against_the_best_peer_with_the_same_allocator() {
        let rates = [
            ("Redis drain postroad", [900.0, 100.0, 500.0]),
            ("Redis drain postroad+mimalloc", [600.0; 3]),
            ("Redis drain shove-tuned", [200.0; 3]),
            ("Redis drain ruststream-tuned", [250.0; 3]),
            ("Redis drain shove-tuned+mimalloc", [400.0; 3]),
        ];
        let outcome = |per_second| Outcome { per_second, peak_mb: 17.0, ..Outcome::default() };
        let series = plan::load(&[], 1.0).unwrap().into_iter().filter_map(|entry| {
            let (_, rates) = rates.iter().find(|(name, _)| *name == entry.to_string())?;
            Some(Series { runs: rates.map(outcome).into(), ..Series::new(entry) })
        });
        let results = Results { series: series.collect(), ..Results::default() };

        let verdicts = verdicts(&results);
        let seen = verdicts.iter().map(|verdict| {
            let against = verdict.against.map(|entry| entry.contender.as_str());
            (against, verdict.measured, verdict.is_met())
        });
        let expected = [
            (Some("ruststream-tuned"), 2.0, true),
            (Some("shove-tuned+mimalloc"), 1.5, false),
            (None, 17.0, false),
        ];
        assert_eq!(seen.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn the_plan_measures_both_sides_of_every_target() {
        let run = Outcome { p50_us: Some(1.0), p99_us: Some(1.0), ..Outcome::default() };
        let entries = plan::load(&[], 1.0).unwrap().into_iter().filter(|entry| !entry.mimalloc);
        let series = entries.map(|entry| Series { runs: vec![run.clone()], ..Series::new(entry) });
        let results = Results { series: series.collect(), ..Results::default() };
        assert_eq!(verdicts(&results).len(), TARGETS.len());
    }
}
