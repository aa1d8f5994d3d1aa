//! One requested operation on its way. A stock agent acknowledges one that it then loses or ignores, for example when it
//! meets an automatic sync.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

/// How long an idle member may take to show that it has started an operation.
const START_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_SENDS: u8 = 3;

pub struct Delivery {
    /// The operation, with its id.
    pub operation: Value,
    sends: u8,
    /// Since when the agent has had the operation, and the member has been free to start it.
    waiting_since: Instant,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    Wait(Duration),
    SendAgain,
    GiveUp,
}

impl Delivery {
    pub fn new(operation: &Value) -> Self {
        Self { operation: operation.clone(), sends: 0, waiting_since: Instant::now() }
    }

    pub fn mark_sent(&mut self) {
        self.sends += 1;
        self.waiting_since = Instant::now();
    }

    /// What to do about an operation that a stock agent has taken, and that no report shows.
    pub fn next(&mut self, is_member_busy: bool) -> Next {
        if is_member_busy {
            self.waiting_since = Instant::now();
        }
        match START_TIMEOUT.saturating_sub(self.waiting_since.elapsed()) {
            Duration::ZERO if self.sends < MAX_SENDS => Next::SendAgain,
            Duration::ZERO => Next::GiveUp,
            left => Next::Wait(left),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_operation_is_sent_three_times_to_an_idle_member_and_then_given_up() {
    let mut delivery = Delivery::new(&Value::Null);
    for expected in [Next::SendAgain, Next::SendAgain, Next::GiveUp] {
        delivery.mark_sent();
        tokio::time::advance(Duration::from_hours(1)).await;
        assert_eq!(delivery.next(true), Next::Wait(START_TIMEOUT));
        tokio::time::advance(START_TIMEOUT).await;
        assert_eq!(delivery.next(false), expected);
    }
}
