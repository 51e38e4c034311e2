//! A short run under a light load.

use postroad_tests::faults::{BrokerKind, Fault, Plan, Report, run};

/// Deals each of `faults` once.
pub fn one_round(broker: BrokerKind, faults: &[Fault]) -> Plan {
    let (only, faults) = (faults.to_vec(), faults.len() as u64);
    Plan { broker, seed: 1, faults, events: 0, rate: 400, lease: None, pause: 600, only }
}

pub async fn keeps_every_guarantee(plan: Plan) -> Report {
    let (report, _) = run(crate::PROGRAM.as_ref(), &plan).await;
    assert!(report.violations.is_empty(), "{report}");
    let work = [report.confirmed, report.rows, report.calls_answered];
    assert!(!work.contains(&0), "some of the load never ran:\n{report}");
    report
}
