//! Reading what a group has committed.

use std::{panic::AssertUnwindSafe, time::Duration};

use postroad_core::Result;
use rdkafka::{Offset, consumer::Consumer as _};

use super::commit_state::CommitState;
use crate::{
    broker::Broker,
    client::{Consumer, PartitionId, failed_to, look_up, member_name, partition_list},
};

const MEMBERS_TIMEOUT: Duration = Duration::from_millis(500);

/// What the client's group has committed for each partition.
pub(crate) fn read_commits(
    client: &Consumer,
    ids: &[PartitionId],
) -> Result<Vec<Option<CommitState>>> {
    look_up(|timeout| read_commits_once(client, ids, timeout))
}

/// [`read_commits`] with a single try.
pub(super) fn read_commits_once(
    client: &Consumer,
    ids: &[PartitionId],
    timeout: Duration,
) -> Result<Vec<Option<CommitState>>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |why| failed_to("read the group's offsets", why);
    let asked = partition_list(ids.iter().map(|id| (id, Offset::Invalid)));
    let found = client.committed_offsets(asked, timeout).map_err(failed)?;
    found.elements().iter().try_for_each(|commit| commit.error()).map_err(failed)?;
    let mut states = foldhash::HashMap::<PartitionId, _>::default();
    for commit in found.elements() {
        if let Offset::Offset(offset) = commit.offset() {
            // rdkafka panics on metadata that is not UTF-8.
            let metadata = std::panic::catch_unwind(AssertUnwindSafe(|| commit.metadata()));
            let state = CommitState::read(offset, metadata.unwrap_or_default());
            states.insert((commit.topic().into(), commit.partition()), state);
        }
    }
    Ok(ids.iter().map(|id| states.remove(id)).collect())
}

/// Clears the holders that are still members of the group. They lost their lease in an outage.
pub(super) fn forget_living_holders(
    broker: &Broker,
    group: &str,
    states: &mut [Option<CommitState>],
) {
    let own = &broker.identity.replica;
    let mut held: Vec<_> = states.iter_mut().flatten().collect();
    held.retain(|state| state.holder.as_ref().is_some_and(|holder| holder != own));
    if held.is_empty() {
        return;
    }
    // Without an answer they count as dead, which only starts a needless search for poison.
    let Ok(found) = broker.list_groups(Some(group), MEMBERS_TIMEOUT) else { return };
    let members: Vec<_> = found.groups().iter().flat_map(|group| group.members()).collect();
    for state in held {
        let name = state.holder.as_deref().map(member_name);
        if members.iter().any(|member| Some(member.client_id()) == name.as_deref()) {
            state.forget_living_holder();
        }
    }
}
