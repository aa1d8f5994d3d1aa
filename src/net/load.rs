//! How busy the process is with its servers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static AWAITED_REPLIES: AtomicUsize = AtomicUsize::new(0);

/// Counts a request from when it is sent until its reply begins.
pub struct AwaitedReply(());

impl AwaitedReply {
    pub fn enter() -> Self {
        AWAITED_REPLIES.fetch_add(1, Relaxed);
        Self(())
    }

    pub fn count() -> usize {
        AWAITED_REPLIES.load(Relaxed)
    }
}

impl Drop for AwaitedReply {
    fn drop(&mut self) {
        AWAITED_REPLIES.fetch_sub(1, Relaxed);
    }
}
