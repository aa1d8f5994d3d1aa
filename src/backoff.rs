//! Pauses between retries.

use std::time::Duration;

/// Doubles from `first` to `longest`. Each pause is shortened by up to a quarter, so that a fleet does not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub fn pause(&mut self) -> tokio::time::Sleep {
        let pause = self.next;
        self.next = (pause * 2).min(self.longest);
        tokio::time::sleep(jitter(pause))
    }
}

/// Between three quarters of `duration` and all of it.
pub fn jitter(duration: Duration) -> Duration {
    duration.mul_f64(1.0 - fastrand::f64() / 4.0)
}
