//! The order in which one request reads many members' lists.
//!
//! An API server cuts off a reply after a minute. Were all lists read side by side for a slow caller, each would stay
//! open for as long as all take together. So another list is begun only while every one that has begun is waiting for
//! its member. A reply that has to wait for long is dropped and asked for again, which loses nothing as none of it has
//! been sent.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, timeout},
};

use super::MAX_OPEN_LISTS;
use crate::net::kube_http::ApiError;

/// How long a reply may wait for its turn.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(3);
/// How many replies are open at once even for the slowest caller.
const MIN_OPEN_LISTS: usize = 4;

/// The turns of one request's lists.
pub struct Turns {
    /// One for each reply that may be open.
    slots: Arc<Semaphore>,
    /// How many slots are out of use, since replies in them had to be dropped.
    withheld: AtomicUsize,
    /// Keeps the lists that wait in order.
    queue: Mutex<()>,
    /// How many lists that have begun are not waiting for their members.
    delivering: watch::Sender<usize>,
}

/// The right to send one list's items.
pub struct Turn {
    turns: Arc<Turns>,
    is_delivering: bool,
    _slot: OwnedSemaphorePermit,
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            slots: Arc::new(Semaphore::new(MAX_OPEN_LISTS)),
            withheld: AtomicUsize::new(0),
            queue: Mutex::default(),
            delivering: watch::Sender::new(0),
        }
    }
}

impl Turns {
    /// Waits for a list's turn, and returns it with a reply that is fresh. That is `opened` if its turn comes soon.
    pub async fn take<T, F>(
        self: &Arc<Self>,
        mut opened: Option<T>,
        open: impl Fn() -> F,
    ) -> Result<(T, Turn), ApiError>
    where
        F: Future<Output = Result<T, ApiError>>,
    {
        loop {
            let slot =
                self.slots.clone().acquire_owned().await.map_err(|error| ApiError::unavailable(error.to_string()))?;
            let reply = match opened.take() {
                Some(reply) => reply,
                None => open().await?,
            };
            let opened_at = Instant::now();
            let is_awaited = *self.delivering.borrow() == 0;
            // The clock is read too, since a caller who stalls keeps this from being polled in time.
            if timeout(UNREAD_TIMEOUT, self.until_idle()).await.is_ok() && opened_at.elapsed() < UNREAD_TIMEOUT {
                if is_awaited && self.withheld.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
                    self.slots.add_permits(1);
                }
                let mut turn = Turn { turns: self.clone(), is_delivering: false, _slot: slot };
                turn.set_delivering(true);
                return Ok((reply, turn));
            }
            drop(reply);
            let withhold = |count| (count < MAX_OPEN_LISTS - MIN_OPEN_LISTS).then_some(count + 1);
            if self.withheld.fetch_update(Relaxed, Relaxed, withhold).is_ok() {
                slot.forget();
            } else {
                drop(slot);
            }
            self.until_idle().await;
        }
    }

    async fn until_idle(&self) {
        let _first = self.queue.lock().await;
        drop(self.delivering.subscribe().wait_for(|&count| count == 0).await);
    }
}

impl Turn {
    /// Runs `reading`, and lets another list begin while that waits.
    pub async fn read<T>(&mut self, reading: impl Future<Output = T>) -> T {
        let mut reading = pin!(reading);
        std::future::poll_fn(|cx| {
            let polled = reading.as_mut().poll(cx);
            self.set_delivering(polled.is_ready());
            polled
        })
        .await
    }

    fn set_delivering(&mut self, is_delivering: bool) {
        if std::mem::replace(&mut self.is_delivering, is_delivering) != is_delivering {
            self.turns.delivering.send_if_modified(|count| {
                *count = if is_delivering { *count + 1 } else { *count - 1 };
                *count == 0
            });
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.set_delivering(false);
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    const ROUND_TRIP: Duration = Duration::from_millis(100);

    /// Reads lists of ten chunks. Returns the time for all, the longest that one was open, and how many were opened.
    async fn read(lists: usize, from_member: Duration, to_caller: Duration) -> (Duration, Duration, usize) {
        let (turns, caller, opened, started) =
            (Arc::new(Turns::default()), Mutex::new(()), AtomicUsize::new(0), Instant::now());
        let open = || async {
            opened.fetch_add(1, Relaxed);
            sleep(ROUND_TRIP).await;
            Ok(Instant::now())
        };
        let one = async |_| {
            let (opened_at, mut turn) = turns.take(None, open).await.unwrap();
            for chunk in 1..=10 {
                if let Some(wait) =
                    (from_member * chunk).checked_sub(opened_at.elapsed()).filter(|wait| !wait.is_zero())
                {
                    turn.read(sleep(wait)).await;
                }
                let _one_at_a_time = caller.lock().await;
                sleep(to_caller).await;
            }
            opened_at.elapsed()
        };
        let longest = join_all((0..lists).map(one)).await.into_iter().max().unwrap();
        (started.elapsed(), longest, opened.load(Relaxed))
    }

    #[tokio::test(start_paused = true)]
    async fn slow_members_are_read_side_by_side() {
        let (total, _, opened) = read(MAX_OPEN_LISTS, Duration::from_secs(1), Duration::from_millis(1)).await;
        assert!(total < Duration::from_secs(11) && opened == MAX_OPEN_LISTS, "{total:?} {opened}");
    }

    #[tokio::test(start_paused = true)]
    async fn for_a_slow_caller_no_reply_stays_open_for_long_and_few_are_asked_for_again() {
        let (total, longest, opened) = read(200, Duration::ZERO, Duration::from_millis(100)).await;
        assert!(total < Duration::from_secs(220), "{total:?}");
        assert!(longest <= UNREAD_TIMEOUT + Duration::from_secs(1) && opened < 400, "{longest:?} {opened}");
    }
}
