//! Reading what a group has committed.

use std::{panic::AssertUnwindSafe, time::Duration};

use postroad_core::Result;
use rdkafka::{Offset, consumer::Consumer as _};

use super::bookmark::Bookmark;
use crate::{
    broker::Broker,
    client::{Consumer, PartitionId, failed_to, look_up, member_name, partition_list},
};

const MEMBERS_TIMEOUT: Duration = Duration::from_millis(500);

/// What the client's group has committed for each partition.
pub(crate) fn bookmarks(client: &Consumer, ids: &[PartitionId]) -> Result<Vec<Option<Bookmark>>> {
    look_up(|patience| ask_bookmarks(client, ids, patience))
}

/// [`bookmarks`] with a single try.
pub(super) fn ask_bookmarks(
    client: &Consumer,
    ids: &[PartitionId],
    patience: Duration,
) -> Result<Vec<Option<Bookmark>>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |why| failed_to("read the group's offsets", why);
    let asked = partition_list(ids.iter().map(|id| (id, Offset::Invalid)));
    let found = client.committed_offsets(asked, patience).map_err(failed)?;
    found.elements().iter().try_for_each(|commit| commit.error()).map_err(failed)?;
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
    let Ok(found) = broker.lookup().fetch_group_list(Some(group), MEMBERS_TIMEOUT) else { return };
    let members: Vec<_> = found.groups().iter().flat_map(|group| group.members()).collect();
    for mark in held {
        let name = mark.holder.as_deref().map(member_name);
        if members.iter().any(|member| Some(member.client_id()) == name.as_deref()) {
            mark.excuse_holder();
        }
    }
}
