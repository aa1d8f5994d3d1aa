//! The right to do leader-only work.
//!
//! A term is a deadline, not a flag: if the election task stalls or dies, the work still stops on time.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use tokio::{
    sync::{RwLock, watch},
    time::{Instant, sleep_until},
};

#[derive(Clone, Default)]
pub struct Leadership {
    term_ends: watch::Sender<Option<Instant>>,
    /// Read-locked by running work, so that resigning can wait for all of it.
    working: Arc<RwLock<()>>,
}

impl Leadership {
    pub fn is_leader(&self) -> bool {
        self.term_ends.borrow().is_some_and(|end| Instant::now() < end)
    }

    pub(super) fn lead_until(&self, end: Instant) {
        self.term_ends.send_replace(Some(end));
    }

    /// Ends the term and waits until no leader-only work runs.
    pub(super) async fn resign(&self) {
        self.term_ends.send_replace(None);
        drop(self.working.write().await);
    }

    /// Waits for a term and runs `work` during it. `None` means that the term ended first.
    pub(super) async fn for_one_term<F: Future>(&self, work: F) -> Option<F::Output> {
        let mut term_ends = self.term_ends.subscribe();
        while !self.is_leader() {
            term_ends.changed().await.ok()?;
        }
        let _working = self.working.read().await;
        let mut work = pin!(work);
        // A process that was frozen can see its sockets wake before its timers do, so ask the clock at every step.
        let mut step =
            poll_fn(|cx| if self.is_leader() { work.as_mut().poll(cx).map(Some) } else { Poll::Ready(None) });
        loop {
            let end = (*term_ends.borrow_and_update())?;
            tokio::select! {
                biased;
                outcome = &mut step => return outcome,
                _ = term_ends.changed() => {}
                () = sleep_until(end) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, time::Duration};

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_stops_at_the_last_deadline_without_being_told() {
        let leadership = Leadership::default();
        let start = Instant::now();
        let elect = async {
            sleep(Duration::from_secs(1)).await;
            leadership.lead_until(start + Duration::from_secs(10));
            sleep(Duration::from_secs(5)).await;
            leadership.lead_until(start + Duration::from_secs(15));
        };
        let work = leadership.for_one_term(async {
            assert_eq!(start.elapsed().as_secs(), 1);
            pending::<()>().await;
        });
        assert_eq!(tokio::join!(work, elect).0, None);
        assert_eq!(start.elapsed().as_secs(), 15);
    }

    #[tokio::test(start_paused = true)]
    async fn resigning_returns_only_after_the_work_is_dropped() {
        let leadership = Leadership::default();
        let held = Arc::new(());
        leadership.lead_until(Instant::now() + Duration::from_secs(10));
        let worker = leadership.clone();
        let copy = held.clone();
        tokio::spawn(async move {
            let work = async move {
                let _copy = copy;
                pending::<()>().await;
            };
            worker.for_one_term(work).await
        });
        sleep(Duration::from_secs(1)).await;
        assert_eq!(Arc::strong_count(&held), 2);
        leadership.resign().await;
        assert_eq!(Arc::strong_count(&held), 1);
    }
}
