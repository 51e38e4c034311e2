//! Runs the comparison that `benches/plan.toml` describes. Start it with `scripts/bench`.

mod chart;
mod launch;
mod plan;
mod results;
mod servers;
mod tables;
mod targets;

use std::{fs, path::PathBuf, process::ExitCode, time::Instant};

use clap::Parser;
use postroad_workload::Result;

use plan::{Broker, Entry};
use results::{Results, Series};
use servers::Servers;

/// Measures Postroad beside its peers and bare clients, each run on an empty broker.
///
/// Filters take lists, as in `--workload events,drain`. A name that ends in `*` is a prefix.
/// As the first argument, `--no-build` builds nothing and `--no-peers` builds Postroad alone.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
struct Options {
    /// Only these brokers
    #[arg(long, value_delimiter = ',')]
    broker: Vec<Broker>,
    /// Only these workloads or wide cases
    #[arg(long, value_delimiter = ',')]
    workload: Vec<String>,
    /// Only these contenders, such as `postroad`, `postroad+mimalloc` or `shove*`
    #[arg(long, value_delimiter = ',')]
    contender: Vec<String>,
    /// Runs the wide cases in place of the comparison
    #[arg(long)]
    wide: bool,
    /// How often each is run
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Multiplies every count
    #[arg(long, default_value_t = 1.0)]
    size: f64,
    /// Overrides a setting of the plan, in TOML: `batch=512`, `url_suffix="?dialect=asena"`
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// Where results.json, results.md and chart.svg go
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Keeps what is already there, apart from what is measured again
    #[arg(long)]
    keep: bool,
    /// Lists what would run, with its settings, and runs nothing
    #[arg(long)]
    list: bool,
}

impl Options {
    fn selects(&self, entry: &Entry) -> bool {
        let passes = |filter: &[String], name: &str| {
            let matches = |wanted: &String| match wanted.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == wanted,
            };
            filter.is_empty() || filter.iter().any(matches)
        };
        (self.broker.is_empty() || self.broker.contains(&entry.broker))
            && (!self.workload.is_empty() || self.wide == entry.wide)
            && passes(&self.workload, &entry.case)
            && passes(&self.contender, &entry.contender)
    }
}

fn main() -> ExitCode {
    match compare(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn compare(options: &Options) -> Result {
    if !(options.size > 0.0 && options.size.is_finite()) {
        return Err("--size must be above zero".into());
    }
    let mut entries = plan::load(&options.set, options.size)?;
    entries.retain(|entry| options.selects(entry));
    if entries.is_empty() {
        return Err("nothing in the plan passes these filters: see --list and --list --wide".into());
    }
    if options.list {
        entries.iter().for_each(|entry| println!("{entry}: {}", entry.plan_settings));
        return Ok(());
    }
    entries.iter().try_for_each(launch::check_built)?;

    let file = options.out.join("results.json");
    let mut results = Results::default();
    if options.keep && file.exists() {
        results = serde_json::from_slice(&fs::read(&file)?)?;
        results.series.retain(|old| !entries.iter().any(|entry| entry.is(&old.entry)));
    }
    let kept = results.series.len();
    results.series.extend(entries.iter().cloned().map(Series::new));

    let mut servers = Servers::default();
    let mut failures = 0;
    let mut first = kept;
    // A broker's contenders take turns, so that a drift of the machine reaches them all alike.
    for group in entries.chunk_by(|a, b| a.broker == b.broker) {
        for repeat in 1..=options.repeats {
            for index in first..first + group.len() {
                let series = &mut results.series[index];
                failures += usize::from(!run_once(series, &mut servers, repeat));
                save(&results, options)?;
            }
        }
        first += group.len();
        servers = Servers::default();
    }
    println!("{}", tables::markdown(&results));
    eprintln!("The results are in {}", options.out.display());
    if failures > 0 { Err(format!("{failures} runs failed").into()) } else { Ok(()) }
}

fn run_once(series: &mut Series, servers: &mut Servers, repeat: u32) -> bool {
    let began = Instant::now();
    let outcome = launch::measure(&series.entry, servers);
    let label = format!("{repeat}: {} ({:.1} s)", series.entry, began.elapsed().as_secs_f64());
    match outcome {
        Ok(outcome) => {
            eprintln!("{label}: {:.0} a second", outcome.per_second);
            series.runs.push(outcome);
            true
        }
        Err(error) => {
            eprintln!("{label} failed: {error}");
            series.failures.push(error.to_string());
            false
        }
    }
}

/// Called after every run, so that an interrupted comparison leaves what it measured.
fn save(results: &Results, options: &Options) -> Result {
    fs::create_dir_all(&options.out)?;
    fs::write(options.out.join("results.json"), serde_json::to_string_pretty(results)?)?;
    fs::write(options.out.join("results.md"), tables::markdown(results))?;
    Ok(fs::write(options.out.join("chart.svg"), chart::svg(results))?)
}
