//! Emitting and calling by type.

use smol_str::SmolStr;

use super::{Call, Client, Emit};
use crate::{Event, Request};

impl Client {
    /// Like [`emit`](Self::emit), with the subject and key that the type declares.
    pub fn publish<E: Event>(&self, event: &E) -> Emit {
        let emit = self.unscoped().emit(E::SUBJECT, event);
        match event.key() {
            Some(key) => emit.key_bytes(key),
            None => emit,
        }
    }

    /// Like [`send`](Self::send), with the subject and reply that the type declares.
    pub fn call<R: Request>(&self, request: &R) -> Call<R::Reply> {
        self.unscoped().send(R::SUBJECT, request)
    }

    fn unscoped(&self) -> Self {
        Self { prefix: SmolStr::default(), ..self.clone() }
    }
}
