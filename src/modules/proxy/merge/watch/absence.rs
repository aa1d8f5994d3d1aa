//! Waiting for a member to gain a resource that it lacks. All watches of that resource share one slow check.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{net::kube_http::Resource, util::backoff::jitter};

const CHECK_INTERVAL: Duration = Duration::from_secs(20);

/// The checks that watches are waiting on, by member and path.
#[derive(Default)]
pub struct AbsenceChecks(Mutex<HashMap<(String, String), Weak<Check>>>);

struct Check {
    /// When the next check is due. The watch that holds the lock makes it.
    due: tokio::sync::Mutex<Instant>,
    changed: CancellationToken,
}

impl AbsenceChecks {
    /// Completes once `still_lacks`, or that of another watch, says no. That tells a caller only to ask for themselves,
    /// so it does not matter as whom the check is made.
    pub async fn until_changed<F>(&self, member: &str, resource: &Resource, still_lacks: impl Fn() -> F)
    where
        F: Future<Output = bool>,
    {
        let check = self.check(member, resource);
        let keep_checking = async {
            let mut due = check.due.lock().await;
            loop {
                sleep_until(*due).await;
                *due = Instant::now() + jitter(CHECK_INTERVAL);
                if !still_lacks().await {
                    return check.changed.cancel();
                }
            }
        };
        check.changed.run_until_cancelled(keep_checking).await;
    }

    fn check(&self, member: &str, resource: &Resource) -> Arc<Check> {
        // Which namespace it is makes no difference, only whether there is one.
        let path =
            Resource { namespace: resource.namespace.as_ref().map(|_| String::new()), ..resource.clone() }.path();
        let mut checks = self.0.lock();
        if checks.len() == checks.capacity() {
            checks.retain(|_, check| check.strong_count() > 0);
        }
        let known = checks.entry((member.to_owned(), path)).or_default();
        known.upgrade().filter(|check| !check.changed.is_cancelled()).unwrap_or_else(|| {
            let due = Instant::now() + jitter(CHECK_INTERVAL);
            let check = Arc::new(Check { due: due.into(), changed: CancellationToken::new() });
            *known = Arc::downgrade(&check);
            check
        })
    }
}

#[tokio::test(start_paused = true)]
async fn watches_share_a_check_which_outlasts_the_one_that_began_it() {
    use std::cell::Cell;

    let (checks, resource, count) = (AbsenceChecks::default(), Resource::default(), Cell::new(0));
    let wait = || checks.until_changed("east", &resource, || async { count.replace(count.get() + 1) < 9 });
    let started = Instant::now();
    let leaves_early = tokio::time::timeout(CHECK_INTERVAL * 3, wait());
    let (left, _) = tokio::join!(biased; leaves_early, futures::future::join_all((0..20).map(|_| wait())));
    assert!(left.is_err() && count.get() == 10);
    assert!((CHECK_INTERVAL * 7..=CHECK_INTERVAL * 10).contains(&started.elapsed()));
}
