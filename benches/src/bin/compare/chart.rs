//! The results as an SVG of bars: a panel for each broker and workload.

use crate::{
    plan::Kind,
    results::{Metric, Results, Series, Spread, figure},
};

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 440;
const LABEL_WIDTH: usize = 180;
const BAR_WIDTH: f64 = 200.0;
const ROW: usize = 18;
const MARGIN: usize = 16;

/// It brings its own background, since an image cannot know the colour of the page around it.
const STYLE: &str = "text{font:12px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}\
    .page{fill:#fff}.ours{fill:#0969da}.other{fill:#afb8c1}line{stroke:#1f2328}\
    @media(prefers-color-scheme:dark){text{fill:#e6edf3}.page{fill:#0d1117}.ours{fill:#4493f8}\
    .other{fill:#59636e}line{stroke:#e6edf3}}";

pub fn svg(results: &Results) -> String {
    let mut compared = results.in_order();
    compared.retain(|series| !series.entry.wide && !series.runs.is_empty());
    let cases = compared.chunk_by(|a, b| a.entry.place() == b.entry.place());
    let (mut body, mut heights) = (String::new(), [MARGIN; COLUMNS]);
    for case in cases.filter(|case| case.iter().any(|it| it.entry.kind != Kind::Postroad)) {
        let column = (0..COLUMNS).min_by_key(|&column| heights[column]).unwrap_or(0);
        let (x, y) = (MARGIN + column * PANEL_WIDTH, heights[column]);
        body += &format!("<g transform=\"translate({x} {y})\">\n{}</g>\n", panel(case));
        heights[column] += (case.len() + 2) * ROW;
    }
    let (width, height) = (COLUMNS * PANEL_WIDTH + MARGIN, heights.into_iter().fold(0, usize::max));
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" role=\"img\">\n\
         <title>Postroad beside its peers: medians, with a line from the least to the most</title>\n\
         <style>{STYLE}</style>\n\
         <rect class=\"page\" width=\"{width}\" height=\"{height}\" rx=\"8\"/>\n{body}</svg>\n"
    )
}

fn panel(case: &[&Series]) -> String {
    let first = &case[0].entry;
    let (metric, unit) = match first.case.as_str() {
        "latency" => (Metric::P50, "median µs, less is better"),
        _ => (Metric::Rate, "per second"),
    };
    let mut bars: Vec<_> =
        case.iter().filter_map(|series| Some((&series.entry, series.spread(metric)?))).collect();
    bars.sort_by(|a, b| a.1.median.total_cmp(&b.1.median));
    if metric == Metric::Rate {
        bars.reverse();
    }
    let scale = BAR_WIDTH / bars.iter().map(|(_, spread)| spread.most).fold(0.0, f64::max);
    let title = escape(&format!("{:?}, {}: {unit}", first.broker, first.case));
    let rows = bars.iter().zip(1..).map(|((entry, spread), row)| {
        let class = if entry.kind == Kind::Postroad { "ours" } else { "other" };
        bar(&escape(&entry.contender), class, *spread, scale, row * ROW)
    });
    format!("<text class=\"title\" y=\"12\">{title}</text>\n{}", rows.collect::<String>())
}

fn bar(label: &str, class: &str, spread: Spread, scale: f64, y: usize) -> String {
    let [least, median, most] = [spread.least, spread.median, spread.most].map(|at| at * scale);
    format!(
        "<g transform=\"translate({LABEL_WIDTH} {y})\">\
         <text x=\"-6\" y=\"12\" text-anchor=\"end\">{label}</text>\
         <rect class=\"{class}\" y=\"1\" width=\"{:.1}\" height=\"14\"/>\
         <line x1=\"{least:.1}\" x2=\"{most:.1}\" y1=\"8\" y2=\"8\"/>\
         <text x=\"{:.1}\" y=\"12\">{}</text></g>\n",
        median.max(1.0),
        most + 6.0,
        figure(spread.median),
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
