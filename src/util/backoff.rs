//! Delays between retries.

use std::time::Duration;

/// An exponential backoff. Each delay is shortened by up to a quarter, so that a fleet does not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    /// The first delay.
    min: Duration,
    /// The delay at which doubling stops.
    max: Duration,
    /// How many delays have been taken since the last reset.
    failures: u32,
}

impl Backoff {
    pub const fn new(min: Duration, max: Duration) -> Self {
        Self { min, max, failures: 0 }
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// The delay that follows `failures` earlier ones, without jitter.
    pub fn delay_after(&self, failures: u32) -> Duration {
        self.min.saturating_mul(2_u32.saturating_pow(failures)).min(self.max)
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay_after(self.failures);
        self.failures = self.failures.saturating_add(1);
        jitter(delay)
    }

    /// Sleeps for the next delay.
    pub fn sleep(&mut self) -> tokio::time::Sleep {
        tokio::time::sleep(self.next_delay())
    }
}

/// Between three quarters of `duration` and all of it.
pub fn jitter(duration: Duration) -> Duration {
    duration.mul_f64(1.0 - fastrand::f64() / 4.0)
}

#[test]
fn delays_double_up_to_the_maximum_and_stay_there() {
    let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
    assert_eq!([0, 1, 2, 3, u32::MAX].map(|failures| backoff.delay_after(failures).as_secs()), [1, 2, 4, 5, 5]);
}
