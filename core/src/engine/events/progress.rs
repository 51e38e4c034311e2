//! Recognising a handler in the progress that another replica, or another build, has stored.
//!
//! A handler that is taken for another that had finished is skipped in silence. So wherever it is
//! not certain who wrote a record, the record does not count, and the handler runs.

use std::{fmt::Write, sync::Arc};

use foldhash::HashMap;
use smol_str::{SmolStr, format_smolstr};

use super::{Dispatcher, EventId, Handler};
use crate::{
    Envelope, Headers,
    engine::route::BoundRoute,
    transport::{HandlerProgress, Progress},
};

/// What one handler's records are stored under.
#[derive(Clone)]
pub(super) struct ProgressKey {
    text: SmolStr,
    /// No other handler has the same pattern and origin, so a swap cannot confuse two.
    is_certain: bool,
}

impl ProgressKey {
    /// Gives a key for each of a transport's event routes.
    ///
    /// A handler with a name of its own is known by that and its pattern. Any other is known only
    /// by its place among the routes, so its key changes whenever they do.
    pub fn for_routes(routes: &[Arc<BoundRoute>]) -> Vec<Self> {
        let label = |BoundRoute { route, .. }: &BoundRoute| {
            format!("{} {}", route.pattern, route.origin.as_deref().unwrap_or_default())
        };
        let labels: Vec<_> = routes.iter().map(|route| label(route)).collect();
        let mut all_routes = String::new();
        for (label, route) in labels.iter().zip(routes) {
            let _ = writeln!(all_routes, "{label} {}", route.attempts.limit());
        }
        let all_routes = short_hash(&all_routes);
        let mut routes_with_label = HashMap::<_, usize>::default();
        for label in &labels {
            *routes_with_label.entry(label).or_default() += 1;
        }
        let key = |(place, label): (usize, &String)| {
            let is_certain = routes_with_label[label] == 1;
            let text = if is_certain && routes[place].route.origin.is_some() {
                short_hash(label)
            } else {
                short_hash(&format!("{all_routes} {place}"))
            };
            Self { text, is_certain }
        };
        labels.iter().enumerate().map(key).collect()
    }

    pub fn write(&self, progress: &mut Progress, record: HandlerProgress) {
        if let HandlerProgress::Failed(failures) = record {
            progress.attempts = progress.attempts.max(failures);
        }
        progress.handlers.insert(self.text.clone(), record);
    }
}

impl Handler {
    /// How far it has got with an event that has this progress.
    pub(super) fn record_in(&self, progress: Option<&Progress>) -> HandlerProgress {
        let Some(progress) = progress else { return HandlerProgress::Failed(0) };
        if progress.other_copies.iter().any(|other| other == self.route.route.pattern.as_str()) {
            return HandlerProgress::Finished;
        }
        match progress.handlers.get(&self.key.text) {
            Some(HandlerProgress::Finished) if self.key.is_certain => HandlerProgress::Finished,
            Some(&HandlerProgress::Failed(failures)) => HandlerProgress::Failed(failures),
            _ => HandlerProgress::Failed(0),
        }
    }
}

/// Whether a handler may have run for an event that has this progress.
pub(super) fn shows_a_run(progress: &Progress) -> bool {
    let Progress { attempts, handlers, finished, interrupted, solo, other_copies: _ } = progress;
    *attempts > 0 || *interrupted || solo.is_some() || !(handlers.is_empty() && finished.is_empty())
}

/// 48 bits of FNV-1a in hexadecimal. It is stored, so it must be the same in every release, and it
/// is short because Kafka keeps progress in 4 KiB for a whole partition.
fn short_hash(text: &str) -> SmolStr {
    let hash = crate::transport::stable_hash(text.as_bytes());
    format_smolstr!("{:012x}", (hash ^ (hash >> 48)) & 0xffff_ffff_ffff)
}

/// Puts an event's progress where it survives a hand-over, which makes a new message of the event.
pub(super) fn attach(event: &mut Envelope, progress: &Progress) {
    event.headers.insert(Headers::PROGRESS, serde_json::to_vec(progress).unwrap_or_default());
}

/// Takes out of the event what [`attach`] has put in.
pub(super) fn detach(event: &mut Arc<Envelope>) -> Option<Box<Progress>> {
    let progress = serde_json::from_slice(event.headers.get_bytes(Headers::PROGRESS)?).ok();
    Arc::make_mut(event).headers.remove(Headers::PROGRESS);
    progress
}

impl Dispatcher {
    /// Rewrites a record of release 0.1.0, which has names of handlers and one count for them all.
    pub(super) fn upgrade_progress(&mut self, id: EventId) {
        let event = &mut self.events[id];
        let Some(progress) = &mut event.progress else { return };
        if !progress.handlers.is_empty() {
            return;
        }
        let names = std::mem::take(&mut progress.finished);
        for &handler in self.patterns.matching(&event.envelope.subject) {
            let Handler { route: bound, key, .. } = &self.handlers[handler];
            let (route, failures) = (&bound.route, progress.attempts);
            if route.origin.is_some() && !route.shares_name && names.contains(&route.name) {
                key.write(progress, HandlerProgress::Finished);
            } else if failures > 0 && bound.attempts.allow_more_than(failures) {
                // A count that had reached this handler's limit would have been another's.
                key.write(progress, HandlerProgress::Failed(failures));
            }
        }
    }
}
