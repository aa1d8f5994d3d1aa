//! Which members' streams get a wide window.
//!
//! Whatever a member may send unasked can end up in memory when callers fall behind, and merged watches hold thousands
//! of streams. So only a fixed number are wide: the first ones, and then those that turn out to be busy.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

const MAX_WIDE_STREAMS: usize = 256;
const RESERVED_FOR_BUSY_STREAMS: usize = 128;
/// How much a stream must deliver within [`BUSY_PERIOD`] to count as busy. That still fits through a narrow window at
/// a round trip of 200 ms.
const MIN_BUSY_BYTES: usize = 128 << 10;
const BUSY_PERIOD: Duration = Duration::from_secs(4);

/// The permits for wide HTTP/2 flow-control windows, which all watches share.
pub struct WideWindows(Arc<Semaphore>);

impl Default for WideWindows {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_WIDE_STREAMS)))
    }
}

/// The permit for one wide window, which is returned when dropped.
pub type WideWindowPermit = OwnedSemaphorePermit;

impl WideWindows {
    pub fn for_a_new_stream(&self) -> Option<WideWindowPermit> {
        self.for_a_busy_stream().filter(|_| self.0.available_permits() >= RESERVED_FOR_BUSY_STREAMS)
    }

    pub fn for_a_busy_stream(&self) -> Option<WideWindowPermit> {
        self.0.clone().try_acquire_owned().ok()
    }
}

/// How much a stream has delivered in the present period.
pub struct Traffic {
    bytes: usize,
    since: Instant,
}

impl Traffic {
    pub fn start() -> Self {
        Self { bytes: 0, since: Instant::now() }
    }

    /// Counts `length` more bytes, and returns whether the stream is now busy.
    pub fn is_busy_with(&mut self, length: usize) -> bool {
        if self.since.elapsed() > BUSY_PERIOD {
            *self = Self::start();
        }
        self.bytes += length;
        self.bytes >= MIN_BUSY_BYTES
    }
}

#[tokio::test(start_paused = true)]
async fn idle_streams_leave_room_for_busy_ones() {
    let windows = WideWindows::default();
    let idle: Vec<_> = std::iter::from_fn(|| windows.for_a_new_stream()).collect();
    let busy: Vec<_> = std::iter::from_fn(|| windows.for_a_busy_stream()).collect();
    assert_eq!((idle.len(), busy.len()), (128, 128));

    for (gap, turns_busy) in [(1000, false), (50, true)] {
        let mut traffic = Traffic::start();
        let mut is_busy = false;
        for _ in 0..100 {
            tokio::time::advance(Duration::from_millis(gap)).await;
            is_busy |= traffic.is_busy_with(4096);
        }
        assert_eq!(is_busy, turns_busy);
    }
}
