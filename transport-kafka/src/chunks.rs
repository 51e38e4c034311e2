//! Copying records out of librdkafka's buffers.

use std::cell::RefCell;

use bytes::{Bytes, BytesMut};

/// Small, because one record that is kept keeps its whole chunk.
const CHUNK: usize = 8 << 10;

thread_local! {
    static UNUSED: RefCell<BytesMut> = RefCell::default();
}

/// Small copies share an allocation. They are freed on another thread, which allocators do slowly.
pub(crate) fn copy(bytes: &[u8]) -> Bytes {
    if bytes.len() > CHUNK / 8 {
        return Bytes::copy_from_slice(bytes);
    }
    UNUSED.with_borrow_mut(|unused| {
        if unused.capacity() < bytes.len() {
            *unused = BytesMut::with_capacity(CHUNK);
        }
        unused.extend_from_slice(bytes);
        unused.split().freeze()
    })
}
