//! Finding out where to read a partition from.

use std::{ops::Range, panic::AssertUnwindSafe, time::Duration};

use postroad_core::Result;
use rdkafka::{Offset, consumer::Consumer as _};

use super::{Source, bookmark::Bookmark, ledger::Ledger};
use crate::{
    broker::{Broker, offsets_at},
    client::{Consumer, PartitionId, look_up, member_name, partition_list, unavailable},
    wire::Content,
};

const MEMBERS_TIMEOUT: Duration = Duration::from_millis(500);

/// What the client's group has committed for each partition.
pub(crate) fn bookmarks(client: &Consumer, ids: &[PartitionId]) -> Result<Vec<Option<Bookmark>>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |why| unavailable("read the group's offsets", why);
    let found = look_up(|patience| {
        let asked = partition_list(ids.iter().map(|id| (id, Offset::Invalid)));
        let found = client.committed_offsets(asked, patience).map_err(failed)?;
        found.elements().iter().try_for_each(|commit| commit.error()).map_err(failed)?;
        Ok(found)
    })?;
    let mut marks = foldhash::HashMap::<PartitionId, _>::default();
    for commit in found.elements() {
        if let Offset::Offset(offset) = commit.offset() {
            // rdkafka panics on metadata that is not UTF-8.
            let metadata = std::panic::catch_unwind(AssertUnwindSafe(|| commit.metadata()));
            let mark = Bookmark::read(offset, metadata.unwrap_or_default());
            marks.insert((commit.topic().into(), commit.partition()), mark);
        }
    }
    Ok(ids.iter().map(|id| marks.remove(id)).collect())
}

/// Clears the holders that are still members of the group. They lost their lease in an outage.
pub(super) fn excuse_living_holders(broker: &Broker, group: &str, marks: &mut [Option<Bookmark>]) {
    let own = &broker.identity.replica;
    let mut held: Vec<_> = marks.iter_mut().flatten().collect();
    held.retain(|mark| mark.holder.as_ref().is_some_and(|holder| holder != own));
    if held.is_empty() {
        return;
    }
    // Without an answer they count as dead, which only makes the reading more careful.
    let Ok(found) = broker.lookup.fetch_group_list(Some(group), MEMBERS_TIMEOUT) else { return };
    let members: Vec<_> = found.groups().iter().flat_map(|group| group.members()).collect();
    for mark in held {
        let name = mark.holder.as_deref().map(member_name);
        if members.iter().any(|member| Some(member.client_id()) == name.as_deref()) {
            mark.excuse_holder();
        }
    }
}

/// Opens a ledger for each of some partitions of one topic, from its bookmark if it has one.
pub(super) fn ledgers(
    broker: &Broker,
    source: &Source,
    ids: &[PartitionId],
    marks: Vec<Option<Bookmark>>,
) -> Result<Vec<Ledger>> {
    let logs = broker.bounds(ids)?;
    let starts = match source.since.filter(|_| marks.iter().any(Option::is_none)) {
        Some(since) => offsets_at(&broker.lookup, ids, Offset::Offset(since))?,
        None => logs.iter().map(|log| Some(log.start)).collect(),
    };
    let holds_events = !matches!(source.content, Content::Requests(_));
    let ledgers = marks.into_iter().enumerate().map(|(nth, mark)| {
        let log = &logs[nth];
        let mut mark = mark.unwrap_or_else(|| Bookmark::at(starts[nth].unwrap_or(log.end)));
        // Requests that retention removed had long expired.
        if let Some(gap) = fit_to_log(&mut mark, log).filter(|_| holds_events) {
            let (topic, partition) = &ids[nth];
            broker.count_loss(&format!("partition {partition} of {topic} {gap}"));
        }
        Ledger::open(mark, &broker.identity.replica, log.end, holds_events)
    });
    Ok(ledgers.collect())
}

/// Moves a bookmark that lies outside the log into it, and describes the gap.
fn fit_to_log(mark: &mut Bookmark, log: &Range<i64>) -> Option<String> {
    let (offset, next) = (mark.offset(), mark.next);
    if next > log.end {
        *mark = Bookmark::at(log.start);
        return Some(format!("ends at {}, though it was read up to {next}", log.end));
    }
    (offset < log.start).then(|| {
        mark.unsettled.retain(|&offset| offset >= log.start);
        mark.progress.retain(|&offset, _| offset >= log.start);
        mark.next = next.max(log.start);
        format!("begins at {}, though it was handled only up to {offset}", log.start)
    })
}
