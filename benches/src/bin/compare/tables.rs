//! The results as Markdown.

use crate::{
    plan::Kind,
    results::{Metric, Results, Series, figure},
    targets::{Verdict, verdicts},
};

const COLUMNS: [Metric; 8] = [
    Metric::Rate,
    Metric::P50,
    Metric::P99,
    Metric::ClientCpu,
    Metric::BrokerCpu,
    Metric::Memory,
    Metric::Start,
    Metric::Stop,
];

fn heading(metric: Metric) -> &'static str {
    match metric {
        Metric::Rate => "per second",
        Metric::P50 => "p50 µs",
        Metric::P99 => "p99 µs",
        Metric::ClientCpu => "client CPU µs",
        Metric::BrokerCpu => "broker CPU µs",
        Metric::Memory => "peak MB",
        Metric::Start => "start ms",
        Metric::Stop => "stop ms",
    }
}

pub fn markdown(results: &Results) -> String {
    let mut page = format!(
        "Medians, with the least and the most in brackets, on {}. CPU is for each message. \
         p50 and p99 are the wait for a reply, or for an emit's confirmation.\n",
        results.machine
    );
    for group in results.in_order().chunk_by(|a, b| a.entry.broker == b.entry.broker) {
        let headings = ["Workload", "Contender", "runs"].into_iter().chain(COLUMNS.map(heading));
        page += &format!("\n## {:?}\n\n", group[0].entry.broker);
        page += &table(headings.collect(), group.iter().map(|series| series_row(series)));
    }
    let verdicts = verdicts(results);
    if !verdicts.is_empty() {
        let headings = vec!["Postroad", "Figure", "Against", "Target", "Measured", "Met"];
        page += "\n## Targets\n\n";
        page += &table(headings, verdicts.iter().map(verdict_row));
    }
    page
}

fn table(headings: Vec<&str>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let head = format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    rows.fold(head, |table, row| table + &format!("| {} |\n", row.join(" | ")))
}

fn series_row(series: &Series) -> Vec<String> {
    let runs = match series.failures.len() {
        0 => series.runs.len().to_string(),
        failed => format!("{}, **{failed} failed**", series.runs.len()),
    };
    let cell = |metric| match (metric, series.spread(metric)) {
        (_, None) => String::new(),
        // The others start in the background, and are not stopped.
        (Metric::Start | Metric::Stop, _) if series.entry.kind != Kind::Postroad => String::new(),
        (Metric::Rate | Metric::P50 | Metric::P99, Some(spread)) if series.runs.len() > 1 => {
            let [least, median, most] = [spread.least, spread.median, spread.most].map(figure);
            format!("{median} ({least}–{most})")
        }
        (_, Some(spread)) => figure(spread.median),
    };
    let labels = [series.entry.case.clone(), series.entry.contender.clone(), runs];
    labels.into_iter().chain(COLUMNS.map(cell)).collect()
}

fn verdict_row(verdict: &Verdict) -> Vec<String> {
    let unit = if verdict.against.is_some() { "×" } else { "" };
    let limit = if verdict.metric == Metric::Rate { "≥" } else { "≤" };
    vec![
        verdict.ours.to_string(),
        heading(verdict.metric).into(),
        verdict.against.map(|it| format!("{} {}", it.case, it.contender)).unwrap_or_default(),
        format!("{limit} {}{unit}", verdict.bound),
        format!("{}{unit}", figure(verdict.measured)),
        if verdict.is_met() { "yes" } else { "**no**" }.into(),
    ]
}
