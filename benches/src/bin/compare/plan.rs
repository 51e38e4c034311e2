//! Reading `plan.toml`.

use std::{collections::BTreeMap, fmt, path::Path};

use postroad_workload::{Result, Settings};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

/// The comparison's workloads, in the order of its report. Any other case is a wide one.
pub const COMPARED: [&str; 7] =
    ["events", "drain", "keyed", "slow", "slow-one-partition", "calls", "latency"];

/// The `benches` directory.
pub fn directory() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Broker {
    Redis,
    Kafka,
    Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Postroad,
    Bare,
    DefaultPeer,
    TunedPeer,
    Nestjs,
}

/// One contender on one case.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Entry {
    pub broker: Broker,
    pub case: String,
    pub contender: String,
    pub framework: String,
    pub kind: Kind,
    pub mimalloc: bool,
    pub wide: bool,
    /// The settings that are not at their defaults.
    pub plan_settings: serde_json::Value,
}

impl Entry {
    pub fn settings(&self) -> Result<Settings> {
        Settings::deserialize(&self.plan_settings)
            .map_err(|error| format!("{self}: {error}").into())
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.broker, &self.case, &self.contender) == (other.broker, &other.case, &other.contender)
    }

    /// Sorts by broker, then by case.
    pub fn place(&self) -> (Broker, usize, &str) {
        let position = COMPARED.iter().position(|case| *case == self.case);
        (self.broker, position.unwrap_or(COMPARED.len()), &self.case)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {}", self.broker, self.case, self.contender)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Plan {
    preset: BTreeMap<String, Table>,
    contender: Vec<Contender>,
}

#[derive(Deserialize)]
struct Contender {
    name: String,
    framework: String,
    kind: Kind,
    #[serde(default)]
    also_with_mimalloc: bool,
    #[serde(flatten)]
    cases: BTreeMap<Broker, BTreeMap<String, Table>>,
}

/// Every entry of the plan, with `overrides` applied and counts multiplied by `size`.
pub fn load(overrides: &[String], size: f64) -> Result<Vec<Entry>> {
    let plan: Plan = toml::from_str(&std::fs::read_to_string(directory().join("plan.toml"))?)?;
    let overrides: Table =
        toml::from_str(&overrides.join("\n")).map_err(|error| format!("--set: {error}"))?;
    let mut entries = Vec::new();
    for contender in &plan.contender {
        for (&broker, cases) in &contender.cases {
            for (case, own) in cases {
                let mut settings = plan.resolve(case, own)?;
                merge(&mut settings, &overrides);
                if let Some(Value::Integer(count)) = settings.get_mut("count") {
                    *count = (*count as f64 * size).ceil() as i64;
                }
                let entry = Entry {
                    broker,
                    case: case.clone(),
                    contender: contender.name.clone(),
                    framework: contender.framework.clone(),
                    kind: contender.kind,
                    mimalloc: false,
                    wide: !COMPARED.contains(&case.as_str()),
                    plan_settings: serde_json::to_value(settings)?,
                };
                if entry.settings()?.count == 0 {
                    return Err(format!("{entry}: count must be at least 1").into());
                }
                entries.push(entry.clone());
                if contender.also_with_mimalloc && !entry.wide {
                    let contender = format!("{}+mimalloc", contender.name);
                    entries.push(Entry { contender, mimalloc: true, ..entry });
                }
            }
        }
    }
    entries.sort_by(|a, b| a.place().cmp(&b.place()));
    Ok(entries)
}

impl Plan {
    /// The preset of the case's name, then those that it names under `with`, then its own settings.
    fn resolve(&self, case: &str, own: &Table) -> Result<Table> {
        let mut own = own.clone();
        let mut settings = self.preset.get(case).cloned().unwrap_or_default();
        let named: Option<Vec<String>> = own.remove("with").map(Value::try_into).transpose()?;
        for name in named.unwrap_or_default() {
            let preset = self.preset.get(&name).ok_or(format!("there is no preset {name}"))?;
            merge(&mut settings, preset);
        }
        merge(&mut settings, &own);
        Ok(settings)
    }
}

fn merge(base: &mut Table, over: &Table) {
    for (name, value) in over {
        match (base.get_mut(name), value) {
            (Some(Value::Table(inner)), Value::Table(over)) => merge(inner, over),
            _ => drop(base.insert(name.clone(), value.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_replaces_one_option_and_keeps_the_presets_others() {
        let entries =
            load(&["count=10".into(), r#"producer."linger.ms"="7""#.into()], 0.5).unwrap();
        let entry = entries.iter().find(|entry| entry.to_string() == "Kafka events rdkafka");
        let settings = entry.unwrap().settings().unwrap();
        assert_eq!(settings.count, 5);
        assert_eq!(settings.producer["linger.ms"], "7");
        assert_eq!(settings.producer["enable.idempotence"], "true");
    }

    #[test]
    fn a_misspelt_setting_is_named() {
        let error = load(&["bacth=1".into()], 1.0).unwrap_err().to_string();
        assert!(error.contains("unknown field `bacth`"), "{error}");
    }
}
