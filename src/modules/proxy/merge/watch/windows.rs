//! Which members' streams get a wide window.
//!
//! Whatever a member may send unasked can end up in memory when callers fall behind, and merged watches hold thousands
//! of streams. So only a fixed number are wide: the first ones, and then those that turn out to be busy.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

const MAX_WIDE: usize = 256;
const KEPT_FOR_BUSY_ONES: usize = 128;
/// So much in so long still fits through a narrow window at a round trip of 200 ms.
const BUSY: (usize, Duration) = (128 << 10, Duration::from_secs(4));

pub struct WideWindows(Arc<Semaphore>);

impl Default for WideWindows {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_WIDE)))
    }
}

/// Holds a place among the wide ones until it is dropped.
pub type Wide = OwnedSemaphorePermit;

impl WideWindows {
    pub fn for_a_new_stream(&self) -> Option<Wide> {
        self.for_a_busy_stream().filter(|_| self.0.available_permits() >= KEPT_FOR_BUSY_ONES)
    }

    pub fn for_a_busy_stream(&self) -> Option<Wide> {
        self.0.clone().try_acquire_owned().ok()
    }
}

/// How much a stream has delivered, since when.
pub struct Traffic(usize, Instant);

impl Traffic {
    pub fn none() -> Self {
        Self(0, Instant::now())
    }

    pub fn is_busy_with(&mut self, length: usize) -> bool {
        if self.1.elapsed() > BUSY.1 {
            *self = Self::none();
        }
        self.0 += length;
        self.0 >= BUSY.0
    }
}

#[tokio::test(start_paused = true)]
async fn idle_streams_leave_room_for_busy_ones() {
    let windows = WideWindows::default();
    let idle: Vec<_> = std::iter::from_fn(|| windows.for_a_new_stream()).collect();
    let busy: Vec<_> = std::iter::from_fn(|| windows.for_a_busy_stream()).collect();
    assert_eq!((idle.len(), busy.len()), (128, 128));

    for (gap, turns_busy) in [(1000, false), (50, true)] {
        let (mut traffic, mut is_busy) = (Traffic::none(), false);
        for _ in 0..100 {
            tokio::time::advance(Duration::from_millis(gap)).await;
            is_busy |= traffic.is_busy_with(4096);
        }
        assert_eq!(is_busy, turns_busy);
    }
}
