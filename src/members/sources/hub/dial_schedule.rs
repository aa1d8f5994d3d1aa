//! When new members are first dialled. TLS handshakes by the thousand would hold up their own probes.

use std::time::Duration;

use tokio::time::Instant;

/// How many are dialled at once, and the pause before each further one.
const BURST: u32 = 100;
const INTERVAL: Duration = Duration::from_micros(2500);

/// A token bucket that hands out times.
pub struct DialSchedule {
    last: Instant,
}

impl DialSchedule {
    pub fn new() -> Self {
        Self { last: burst_start() }
    }

    /// Schedules one more dial, and returns its time.
    pub fn add(&mut self) -> Instant {
        self.last = self.last.max(burst_start()) + INTERVAL;
        self.last
    }

    /// The time of the latest dial.
    pub fn last(&self) -> Instant {
        self.last
    }
}

/// The time from which a whole burst is due at once.
fn burst_start() -> Instant {
    let now = Instant::now();
    now.checked_sub(INTERVAL * BURST).unwrap_or(now)
}

#[tokio::test(start_paused = true)]
async fn a_hundred_are_dialled_at_once_and_then_four_hundred_a_second_however_long_the_pause() {
    let mut schedule = DialSchedule::new();
    for _ in 0..2 {
        let times: Vec<Instant> = (0..1000).map(|_| schedule.add()).collect();
        let due_within =
            |seconds| times.iter().filter(|&&time| time <= Instant::now() + Duration::from_secs(seconds)).count();
        assert_eq!([0, 1, 2, 3].map(due_within), [100, 500, 900, 1000]);
        tokio::time::advance(Duration::from_hours(1)).await;
    }
}
