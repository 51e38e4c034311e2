//! Listing, replaying and purging dead letters, a batch at a time.

use std::{collections::BTreeSet, future::ready};

use futures::{StreamExt, TryStreamExt, future::join_all, stream::BoxStream};
use postroad_core::{
    Error, ErrorKind, MessageId, Result,
    transport::{DeadLetter, StoredDeadLetter},
};

use super::{Admin, DeadLetterFilter};

const BATCH_LETTERS: usize = 2048;
const BATCH_BYTES: usize = 2 << 20;

/// How far a replay or a purge has got.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeadLetterTally {
    /// Dead letters read, whether or not the filter chose them.
    pub read: u64,
    /// Those that were replayed or purged.
    pub done: u64,
    /// Those that can never be replayed, such as bytes that are no message. They stay.
    pub kept: u64,
    /// The first that was kept, and why.
    pub first_kept: Option<(MessageId, Error)>,
    /// The filter's ids that no chosen letter has had.
    pub missing: BTreeSet<MessageId>,
}

impl Admin {
    /// The dead letters that `service` has now, oldest first, read as the stream is.
    pub async fn dead_letters(
        &self,
        service: &str,
        filter: &DeadLetterFilter,
    ) -> Result<BoxStream<'static, Result<DeadLetter>>> {
        let stored = self.operations_on(service)?.dead_letters(service).await?;
        let mut filter = filter.clone();
        let letters = stored.map_ok(|stored| stored.letter);
        Ok(letters.try_filter(move |letter| ready(filter.admits(letter))).boxed())
    }

    /// Sends dead letters again, in order, to the handler of `service` that failed.
    ///
    /// Ids and headers stay, and the attempts start again. A letter is deleted only once the broker
    /// has its event, so a replay that is cut off loses nothing, and the next may repeat one batch.
    /// `progress` is called after each batch, also one that fails.
    pub async fn replay(
        &self,
        service: &str,
        filter: &DeadLetterFilter,
        mut progress: impl FnMut(&DeadLetterTally),
    ) -> Result<DeadLetterTally> {
        let mut batches = Batches::open(self, service, filter).await?;
        while let Some(batch) = batches.next().await? {
            let resends =
                batch.into_iter().map(|StoredDeadLetter { letter, position, .. }| async {
                    let id = letter.envelope.id.clone();
                    let resent = self.resend(service, letter, &position).await;
                    (id, position, resent)
                });
            let (mut confirmed, mut outcome) = (Vec::new(), Ok(()));
            for (id, position, resent) in join_all(resends).await {
                match resent {
                    Ok(()) => confirmed.push(position),
                    Err(error) if is_the_letters_fault(&error) => {
                        batches.tally.kept += 1;
                        batches.tally.first_kept.get_or_insert((id, error));
                    }
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            let deleted = batches.delete(&confirmed).await;
            progress(&batches.tally);
            outcome.and(deleted)?;
        }
        Ok(batches.tally)
    }

    /// Deletes dead letters for good. `progress` is called after each batch.
    pub async fn purge(
        &self,
        service: &str,
        filter: &DeadLetterFilter,
        mut progress: impl FnMut(&DeadLetterTally),
    ) -> Result<DeadLetterTally> {
        let mut batches = Batches::open(self, service, filter).await?;
        while let Some(batch) = batches.next().await? {
            let positions: Vec<_> = batch.into_iter().map(|stored| stored.position).collect();
            batches.delete(&positions).await?;
            progress(&batches.tally);
        }
        Ok(batches.tally)
    }

    async fn resend(&self, service: &str, letter: DeadLetter, position: &str) -> Result<()> {
        let DeadLetter { envelope, handler, .. } = letter;
        // Sent as an event, a handler of `*` would take these bytes for a payload.
        if envelope.is_undecodable() {
            return Err(Error::new(ErrorKind::InvalidPayload, "its bytes are not a message"));
        }
        // A replay that found no handler is still meant for the one that failed at first.
        let handler = handler.or_else(|| envelope.handler.clone());
        let mut event = envelope;
        event.target = Some(service.into());
        event.handler = handler;
        if self.operations()?.replay(&event, position).await? {
            return Ok(());
        }
        self.outlet()?.emit(event).await
    }
}

fn is_the_letters_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidPayload | ErrorKind::TooLarge | ErrorKind::Unsupported)
}

/// One pass over a service's dead letters.
struct Batches<'a> {
    admin: &'a Admin,
    service: &'a str,
    letters: BoxStream<'static, Result<StoredDeadLetter>>,
    filter: DeadLetterFilter,
    tally: DeadLetterTally,
}

impl<'a> Batches<'a> {
    async fn open(admin: &'a Admin, service: &'a str, filter: &DeadLetterFilter) -> Result<Self> {
        let letters = admin.operations_on(service)?.dead_letters(service).await?.fuse().boxed();
        let tally = DeadLetterTally { missing: filter.named_ids(), ..Default::default() };
        Ok(Self { admin, service, letters, filter: filter.clone(), tally })
    }

    /// The chosen ones among the next letters, which may be none of them.
    async fn next(&mut self) -> Result<Option<Vec<StoredDeadLetter>>> {
        let (mut batch, mut read, mut bytes) = (Vec::new(), 0, 0);
        while read < BATCH_LETTERS
            && bytes < BATCH_BYTES
            && let Some(stored) = self.letters.try_next().await?
        {
            read += 1;
            bytes += stored.letter.envelope.size() + stored.letter.error.len();
            if self.filter.admits(&stored.letter) {
                self.tally.missing.remove(&stored.letter.envelope.id);
                batch.push(stored);
            }
        }
        self.tally.read += read as u64;
        Ok((read > 0).then_some(batch))
    }

    async fn delete(&mut self, positions: &[String]) -> Result<()> {
        if !positions.is_empty() {
            self.admin.operations()?.delete_dead_letters(self.service, positions).await?;
            self.tally.done += positions.len() as u64;
        }
        Ok(())
    }
}
