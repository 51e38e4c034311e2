//! Finding out where to read a partition from.

use std::{ops::Range, sync::Arc};

use postroad_core::Result;
use rdkafka::{Message, Offset};

use super::{Begin, Source, commit_state::CommitState, tracker::OffsetTracker};
use crate::{
    broker::{Broker, offsets_at},
    client::PartitionId,
    registry::Registry,
    scan::peek,
};

/// Where some partitions of one topic start.
pub(super) struct Start {
    pub trackers: Vec<OffsetTracker>,
    pub findings: Findings,
}

/// What is to be reported once the start is committed, and so will not be found again.
#[derive(Default)]
pub(super) struct Findings {
    gaps: Vec<String>,
    warnings: Vec<String>,
}

impl Findings {
    pub fn report(&self, broker: &Broker) {
        self.gaps.iter().for_each(|gap| broker.count_loss(gap));
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

/// Opens a tracker for each partition: from its commit, or else from the copy of that in `registry`,
/// or else where `source` begins.
pub(super) fn find(
    broker: &Broker,
    registry: Option<&Arc<Registry>>,
    source: &Source,
    ids: &[PartitionId],
    mut states: Vec<Option<CommitState>>,
) -> Result<Start> {
    let logs = broker.bounds(ids)?;
    let mut findings = Findings::default();
    if let Some(registry) = registry
        && states.contains(&None)
    {
        restore(broker, registry, ids, &logs, &mut states, &mut findings)?;
    }
    let mut firsts = vec![0; ids.len()];
    if states.contains(&None) {
        firsts = first_offsets(broker, source.begin, ids, &logs)?;
    }
    let holds_events = !source.content.is_requests();
    if holds_events && source.begin == Begin::Oldest {
        let new = (0..ids.len()).filter(|&nth| states[nth].is_none() && logs[nth].start > 0);
        let shortened: Vec<_> = new.map(|nth| (&ids[nth], logs[nth].start)).collect();
        findings.warnings.extend(describe_history(broker, &shortened));
    }

    let mut trackers = Vec::new();
    for (nth, state) in states.into_iter().enumerate() {
        let mut state = state.unwrap_or_else(|| CommitState::at(firsts[nth]));
        let gap = fit_to_log(&mut state, &logs[nth]);
        // Requests that retention removed had long expired.
        if holds_events && let Some(gap) = gap {
            let (topic, partition) = &ids[nth];
            findings.gaps.push(format!("partition {partition} of {topic} {gap}"));
        }
        trackers.push(OffsetTracker::open(
            state,
            &broker.identity.replica,
            logs[nth].end,
            holds_events,
        ));
    }
    Ok(Start { trackers, findings })
}

fn first_offsets(
    broker: &Broker,
    begin: Begin,
    ids: &[PartitionId],
    logs: &[Range<i64>],
) -> Result<Vec<i64>> {
    Ok(match begin {
        Begin::Zero => vec![0; ids.len()],
        Begin::Oldest => logs.iter().map(|log| log.start).collect(),
        Begin::At(time) => {
            let found = offsets_at(&broker.lookup(), ids, Offset::Offset(time))?;
            found.into_iter().zip(logs).map(|(offset, log)| offset.unwrap_or(log.end)).collect()
        }
    })
}

/// Fills in missing commits from their copies.
///
/// Kafka drops commits when they expire, and also with their topic. A copy must not be used on a
/// topic that was made anew, so it is checked against the last record that was read.
fn restore(
    broker: &Broker,
    registry: &Registry,
    ids: &[PartitionId],
    logs: &[Range<i64>],
    states: &mut [Option<CommitState>],
    findings: &mut Findings,
) -> Result<()> {
    registry.table.catch_up_blocking()?;
    let mut doubtful = Vec::new();
    for nth in 0..ids.len() {
        let position = registry.routes().positions.get(&ids[nth]).cloned();
        let (None, Some(position)) = (&states[nth], position) else { continue };
        let (copy, log) = (CommitState::read(position.offset, &position.metadata), &logs[nth]);
        match copy.last_read {
            Some((offset, time)) if log.contains(&offset) => {
                doubtful.push((nth, copy, offset, time))
            }
            Some(_) => states[nth] = Some(copy),
            // There is nothing to check it against, so it counts only if it skips nothing.
            None if copy.next <= log.start => states[nth] = Some(copy),
            None => {}
        }
    }
    let asked: Vec<_> = doubtful.iter().map(|&(nth, _, offset, _)| (&ids[nth], offset)).collect();
    let found = peek(broker, &asked, |record| (record.offset(), record.timestamp().to_millis()))?;
    for ((nth, copy, offset, time), found) in doubtful.into_iter().zip(found) {
        // Compaction may have removed the record.
        if found.is_some_and(|found| found.0 == offset && found.1.unwrap_or_default() != time) {
            let (topic, partition) = &ids[nth];
            findings
                .gaps
                .push(format!("partition {partition} of {topic} was deleted and made anew"));
            states[nth] = Some(CommitState::at(logs[nth].start));
        } else {
            states[nth] = Some(copy);
        }
    }
    Ok(())
}

/// Says how much history is left, given the partitions that have lost some and their first offsets.
fn describe_history(broker: &Broker, shortened: &[(&PartitionId, i64)]) -> Option<String> {
    let ((topic, _), _) = shortened.first()?;
    let times = peek(broker, shortened, |record| record.timestamp().to_millis());
    let extent = match times.unwrap_or_default().into_iter().flatten().flatten().min() {
        Some(oldest) => {
            let minutes = broker.clock.best_guess().saturating_sub(oldest).max(0) / 60_000;
            format!("{} h {} min", minutes / 60, minutes % 60)
        }
        None => "to the events that Kafka still holds".into(),
    };
    Some(format!(
        "the history of {topic} reaches back only {extent}: older events have been removed"
    ))
}

/// Moves a position that lies outside the log into it, and describes the gap.
fn fit_to_log(state: &mut CommitState, log: &Range<i64>) -> Option<String> {
    let (offset, next) = (state.offset(), state.next);
    if next > log.end {
        *state = CommitState::at(log.start);
        return Some(format!("ends at {}, though it was read up to {next}", log.end));
    }
    (offset < log.start).then(|| {
        state.unsettled.retain(|&offset| offset >= log.start);
        state.progress.retain(|&offset, _| offset >= log.start);
        state.next = next.max(log.start);
        format!("begins at {}, though it was handled only up to {offset}", log.start)
    })
}
