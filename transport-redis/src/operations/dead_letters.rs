//! Reading and deleting a service's dead letters.

use std::sync::Arc;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use postroad_core::{
    Result,
    transport::{DeadLetter, StoredDeadLetter},
};

use super::reads::{PAGE, last_id};
use crate::{
    connection::{Purpose, command},
    shared::Shared,
    wire::{self, Entry, EntryId},
};

/// The letters that there are now. `decode` gives `None` for an entry of another service.
pub(crate) async fn list(
    shared: &Arc<Shared>,
    service: &str,
    decode: impl Fn(&Entry) -> Option<DeadLetter> + Send + 'static,
) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
    let (shared, key) = (Arc::clone(shared), shared.keys.dead_letters(service));
    let last = last_id(&shared.servers, &key).await?;
    let pages = stream::try_unfold(EntryId::default(), move |first| {
        let (shared, key) = (Arc::clone(&shared), key.clone());
        async move {
            let page = command!("XRANGE", &key, first, last, "COUNT", PAGE);
            let entries =
                wire::entries(shared.servers.query_for(Purpose::Transfers, &key, page).await?);
            let next = entries.last().map(|entry| entry.id.next());
            Result::<_>::Ok(next.map(|next| (entries, next)))
        }
    });
    let letters = pages.map_ok(move |entries| {
        let stored = |entry: &Entry| {
            decode(entry).map(|letter| Ok(StoredDeadLetter::new(letter, entry.id.to_string())))
        };
        stream::iter(Vec::from_iter(entries.iter().filter_map(stored)))
    });
    Ok(letters.try_flatten().boxed())
}

/// The letter at `position`, unless someone has replayed or purged it meanwhile.
pub(crate) async fn read(shared: &Shared, service: &str, position: &str) -> Result<Option<Entry>> {
    let key = shared.keys.dead_letters(service);
    let stored = shared.servers.query(&key, command!("XRANGE", &key, position, position)).await?;
    Ok(wire::entries(stored).pop())
}

pub(crate) async fn delete(shared: &Shared, service: &str, positions: &[String]) -> Result<()> {
    let key = shared.keys.dead_letters(service);
    let deletions: Vec<_> = positions.chunks(1000).map(|ids| command!("XDEL", &key, ids)).collect();
    Ok(shared.servers.query_all(shared.servers.slot(&key), deletions).await?)
}
