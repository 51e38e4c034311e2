//! One reader in a group.

use std::time::Duration;

use postroad_core::{
    Error, ErrorKind, Result, async_trait,
    broker::{Address, Capacity, Outcome, Received, SubscribeOptions, Subscription, Tag, Wait},
};
use tokio::time::Instant;

use crate::{
    link::{Link, Take},
    log::{Group, Log},
    state::State,
};

pub(crate) struct Reader {
    id: u64,
    link: Link,
    address: Address,
    group: String,
    hold: Duration,
}

impl Reader {
    pub fn join(link: &Link, address: &Address, how: &SubscribeOptions) -> Result<Self> {
        let mut state = link.reach()?;
        let id = state.next_number();
        let group = state.log(&link.namespace, address).groups.entry(how.group.clone());
        group.or_insert_with(|| Group::starting_after(how.after)).readers.insert(id, link.id);
        state.note_write();
        let (link, address) = (link.clone(), address.clone());
        Ok(Self { id, link, address, group: how.group.clone(), hold: how.hold })
    }

    /// Changes the group, unless it is gone.
    fn change(&self, state: &mut State, may_free_messages: bool, change: impl FnOnce(&mut Group)) {
        let namespace = state.namespaces.get_mut(&self.link.namespace);
        if let Some(Log { groups, has_news, .. }) =
            namespace.and_then(|it| it.logs.get_mut(&self.address))
        {
            groups.get_mut(&self.group).filter(|group| group.has_reader(self.id)).map(change);
            if may_free_messages {
                has_news.notify_waiters();
            }
        }
        state.note_write();
    }
}

#[async_trait]
impl Subscription for Reader {
    async fn fetch(&self, capacity: Capacity, wait: Wait) -> Result<Vec<Received>> {
        let mut has_given_way = false;
        let fetch = |log: &mut Log| {
            // Readers wake in a fixed order, so the first would get every event that comes alone.
            let group = log.groups.get(&self.group);
            let was_last = group.is_some_and(|group| group.last_served == Some(self.id));
            has_given_way = was_last && !has_given_way;
            if has_given_way {
                return Ok(Take::AfterOthers);
            }
            let fetched = log.fetch(&self.group, self.id, capacity, Instant::now() + self.hold);
            log.was_fetched.notify_waiters();
            let gone = || Error::new(ErrorKind::Unavailable, "the group is gone");
            fetched.map(Take::Now).ok_or_else(gone)
        };
        self.link.take_or_wait(&self.address, wait, fetch).await
    }

    async fn extend(&self, tags: &[Tag]) -> Result<()> {
        let until = Instant::now() + self.hold;
        self.change(&mut *self.link.reach()?, false, |group| {
            tags.iter().for_each(|tag| group.extend(tag.position, self.link.id, until));
        });
        Ok(())
    }

    async fn settle(&self, outcomes: &[(Tag, Outcome)]) -> Result<()> {
        let releases = outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Released);
        self.change(&mut *self.link.reach()?, releases, |group| {
            outcomes
                .iter()
                .for_each(|(tag, outcome)| group.settle(tag.position, self.link.id, *outcome));
        });
        Ok(())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.change(&mut self.link.state.lock(), true, |group| group.leave(self.id));
    }
}
