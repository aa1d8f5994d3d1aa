//! How far a server may send ahead of a reply's reader.
//!
//! A window follows the reader's pace: it grows while the reader keeps up, out of the memory budget, and shrinks when
//! the reader is slow or the stream is quiet. Bytes count against it until they are dropped, so a reply that is passed
//! on unchanged takes no more memory than its window on its whole way.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::flow_control::{Credits, INITIAL_WINDOW};
use crate::net::{
    body::guarded,
    memory::{Account, Allowance},
};

/// The window of flagship's own requests, whose replies are read at once.
const FIXED_WINDOW: usize = 256 << 10;
/// The rate in bytes a second that the largest window carries over a connection's round trip.
const MAX_RATE: f64 = 64e6;
/// The shortest round trip that windows are sized for. Below it, the time goes to scheduling and not to the line.
const MIN_ROUND_TRIP: Duration = Duration::from_millis(4);
/// Credit is granted each time that this share of the window has been read, and a window grows by at most this factor.
const GRANTS_PER_WINDOW: usize = 4;
/// Each grant costs a write, so however short the round trip, a window holds what is read in this time, up to this size.
const BATCH_DURATION: Duration = Duration::from_millis(500);
const MAX_BATCH_BYTES: usize = 32 << 10;

/// The extension of a request whose reply is read at a caller's pace.
#[derive(Clone)]
pub struct ReadAhead {
    /// Pays for whatever exceeds `min`.
    pub account: Account,
    /// The smallest window, which the sender has reserved.
    pub min: usize,
    pub max: usize,
    pub start: InitialWindow,
}

/// The size that a window starts with, as far as the budget has room for it.
#[derive(Clone, Copy)]
pub enum InitialWindow {
    Smallest,
    /// What the line carries in a round trip, up to this size, as the reply is probably large.
    UpTo(usize),
    /// This size whatever the line, so that a reply which is expected to fit arrives whole while nobody reads it.
    Exactly(usize),
}

impl InitialWindow {
    /// As wide as the window that Go's clients give every stream.
    pub const WIDE: Self = Self::UpTo(4 << 20);
}

/// The window that keeps a line of this round trip busy.
pub fn window_for(round_trip: Duration) -> usize {
    (round_trip.as_secs_f64() * MAX_RATE) as usize
}

/// The window of one stream.
pub struct Window {
    credits: Credits,
    stream: u32,
    state: Mutex<WindowState>,
    /// Whether bytes count until they are dropped, and not only until they are read.
    counts_until_dropped: bool,
}

struct WindowState {
    size: usize,
    /// The bytes that were read since the last grant.
    consumed: usize,
    /// `None` if the size is fixed.
    sizing: Option<Sizing>,
}

struct Sizing {
    allowance: Allowance,
    min: usize,
    max: usize,
    round_trip: Duration,
    granted_at: Instant,
}

impl Sizing {
    /// Moves from `size` to `wanted`, or as near to that as the limits and the budget allow.
    fn resize(&mut self, size: usize, wanted: usize) -> usize {
        let mut wanted = wanted.clamp(self.min, self.max);
        while wanted > size && self.allowance.try_cover(wanted).is_err() {
            wanted = (wanted / GRANTS_PER_WINDOW).max(size);
        }
        self.allowance.shrink_to(wanted);
        wanted
    }
}

/// The window for a reader that took `consumed` bytes in `elapsed`. Credit cannot be taken back, so a window shrinks
/// only by not granting again some of what was read.
fn next_size(size: usize, consumed: usize, elapsed: Duration, round_trip: Duration) -> usize {
    let rate = consumed as f64 / elapsed.max(Duration::from_micros(1)).as_secs_f64();
    let read_in = |duration: Duration| (rate * duration.as_secs_f64()) as usize;
    let wanted = read_in(round_trip * GRANTS_PER_WINDOW as u32).max(read_in(BATCH_DURATION).min(MAX_BATCH_BYTES));
    wanted.clamp(size - consumed / 2, size * GRANTS_PER_WINDOW)
}

impl Window {
    pub fn open(credits: &Credits, stream: u32, read_ahead: Option<ReadAhead>, round_trip: Duration) -> Arc<Self> {
        let round_trip = round_trip.max(MIN_ROUND_TRIP);
        let mut state = WindowState { size: FIXED_WINDOW, consumed: 0, sizing: None };
        if let Some(ReadAhead { account, min, max, start }) = read_ahead {
            let min = min.max(INITIAL_WINDOW);
            let on_this_line = max.min(window_for(round_trip)).max(min);
            let (initial, max) = match start {
                InitialWindow::Smallest => (min, on_this_line),
                InitialWindow::UpTo(size) => (size, on_this_line),
                InitialWindow::Exactly(size) => (size, on_this_line.max(size.min(max))),
            };
            let allowance = Allowance::new(&account, min);
            let sizing = state.sizing.insert(Sizing { allowance, min, max, round_trip, granted_at: Instant::now() });
            state.size = sizing.resize(min, initial);
        }
        credits.grant(stream, state.size - INITIAL_WINDOW);
        let counts_until_dropped = state.sizing.is_some();
        Arc::new(Self { credits: credits.clone(), stream, state: Mutex::new(state), counts_until_dropped })
    }

    /// Hands a chunk that has arrived to its reader.
    pub fn deliver(self: &Arc<Self>, chunk: Bytes) -> Bytes {
        let read = ConsumeOnDrop { window: self.clone(), length: chunk.len() };
        if self.counts_until_dropped { guarded(chunk, read) } else { chunk }
    }

    fn consume(&self, length: usize) {
        let WindowState { size, consumed, sizing } = &mut *self.state.lock();
        *consumed += length;
        if *consumed < *size / GRANTS_PER_WINDOW {
            return;
        }
        let outstanding = size.saturating_sub(*consumed);
        if let Some(sizing) = sizing {
            let now = Instant::now();
            let elapsed = now - std::mem::replace(&mut sizing.granted_at, now);
            *size = sizing.resize(*size, next_size(*size, *size - outstanding, elapsed, sizing.round_trip));
        }
        *consumed = 0;
        self.credits.grant(self.stream, *size - outstanding);
    }
}

struct ConsumeOnDrop {
    window: Arc<Window>,
    length: usize,
}

impl Drop for ConsumeOnDrop {
    fn drop(&mut self) {
        self.window.consume(self.length);
    }
}

#[cfg(test)]
mod tests {
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::net::memory::MemoryBudget;

    const ROUND_TRIP: Duration = Duration::from_millis(100);

    fn window(budget: &MemoryBudget) -> Arc<Window> {
        let account = budget.account("user", &CancellationToken::new());
        let read_ahead = ReadAhead { account, min: INITIAL_WINDOW, max: 4 << 20, start: InitialWindow::Smallest };
        Window::open(&Credits::default(), 1, Some(read_ahead), ROUND_TRIP)
    }

    /// Reads a whole window after each pause, and returns the last size.
    async fn read(window: &Arc<Window>, rounds: usize, pause: Duration) -> usize {
        for _ in 0..rounds {
            tokio::time::sleep(pause).await;
            let size = window.state.lock().size;
            drop(window.deliver(vec![0; size].into()));
        }
        window.state.lock().size
    }

    #[tokio::test(start_paused = true)]
    async fn a_window_grows_while_its_reader_keeps_up_and_shrinks_when_that_is_slow() {
        let budget = MemoryBudget::new(256 << 20);
        let window = window(&budget);
        assert_eq!(read(&window, 5, ROUND_TRIP).await, 4 << 20);
        assert_eq!(budget.reserved(), (4 << 20) - INITIAL_WINDOW);
        assert_eq!(read(&window, 10, ROUND_TRIP * 20).await, INITIAL_WINDOW);
        assert_eq!(budget.reserved(), 0);
    }

    #[test]
    fn a_busy_stream_on_a_short_line_is_not_granted_event_by_event() {
        let size_after =
            |size, milliseconds| next_size(size, size, Duration::from_millis(milliseconds), MIN_ROUND_TRIP);
        assert_eq!([size_after(16 << 10, 200), size_after(16 << 10, 2000)], [MAX_BATCH_BYTES, 8 << 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_window_stays_within_what_the_budget_can_spare() {
        assert_eq!(read(&window(&MemoryBudget::new(1 << 20)), 10, ROUND_TRIP).await, 256 << 10);
    }
}
