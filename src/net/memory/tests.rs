use futures::future::join_all;
use proptest::prelude::*;
use tokio::time::sleep;

use super::{Class::*, *};

const MIB: usize = 1 << 20;
const LIMIT: usize = 256 * MIB;

fn account(budget: &MemoryBudget, owner: &str) -> Account {
    budget.account(owner, &CancellationToken::new())
}

/// Takes all that `owner` may, in every class and in accounts of 1 MiB.
fn hoard(budget: &MemoryBudget, owner: &str, evicted: &CancellationToken) -> Vec<Reservation> {
    let take_all = |class| std::iter::from_fn(move || budget.account(owner, evicted).try_reserve(class, MIB).ok());
    Class::ALL.into_iter().flat_map(take_all).collect()
}

#[tokio::test]
async fn one_owner_leaves_room_for_its_later_classes_and_for_others() {
    let budget = MemoryBudget::new(LIMIT);
    let greedy = account(&budget, "greedy");
    let admitted: Vec<_> = std::iter::from_fn(|| greedy.try_reserve(Admission, MIB).ok()).collect();
    assert_eq!(admitted.len(), 128);
    let large: Vec<_> = std::iter::from_fn(|| greedy.try_reserve(LargeObject, MIB).ok()).collect();
    assert_eq!(large.len(), 64);
    let _huge = greedy.try_reserve(HugeObject, 32 * MIB).unwrap();
    assert!(
        [ReadAhead, Admission, LargeObject, HugeObject].iter().all(|&class| greedy.try_reserve(class, MIB).is_err())
    );
    let _rest = hoard(&budget, "greedy", &CancellationToken::new());
    assert!(account(&budget, "other").try_reserve(Admission, 8 * MIB).is_ok());
}

#[tokio::test(start_paused = true)]
async fn work_waits_while_its_owner_is_active_and_is_refused_quickly_otherwise() {
    let budget = MemoryBudget::new(LIMIT);
    let first = account(&budget, "user");
    let second = account(&budget, "user");
    let held = first.try_reserve(Admission, 128 * MIB).unwrap();
    let started = Instant::now();
    assert_eq!(second.reserve(Admission, MIB).await.err(), Some(Exhausted));
    assert_eq!(second.reserve(Admission, 129 * MIB).await.err(), Some(Exhausted));
    assert_eq!(started.elapsed(), IDLE_WAIT_TIMEOUT);

    let finish_slowly = async {
        for _ in 0..40 {
            first.mark_active();
            sleep(Duration::from_millis(500)).await;
        }
        drop(held);
    };
    assert!(tokio::join!(second.reserve(Admission, MIB), finish_slowly).0.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_small_claim_passes_its_owners_large_ones() {
    let budget = MemoryBudget::new(LIMIT);
    let user = account(&budget, "user");
    let mut held = user.try_reserve(Admission, 128 * MIB).unwrap();
    let (large, small, ()) = tokio::join!(biased; user.reserve(Admission, 32 * MIB), user.reserve(Admission, MIB), async {
        drop(held.split(MIB));
    });
    assert!(large.is_err() && small.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_evicts_the_largest_owner_and_no_other() {
    let budget = MemoryBudget::new(LIMIT);
    let evictions: Vec<_> = (0..30).map(|_| CancellationToken::new()).collect();
    let mut hoards: Vec<_> =
        evictions.iter().enumerate().map(|(number, evicted)| hoard(&budget, &number.to_string(), evicted)).collect();
    let newcomer = account(&budget, "newcomer");
    assert!(newcomer.try_reserve(Admission, MIB).is_err());

    let end_when_evicted = async {
        evictions[0].cancelled().await;
        hoards[0].clear();
    };
    assert!(tokio::join!(newcomer.reserve(Admission, MIB), end_when_evicted).0.is_ok());
    assert!(evictions[1..].iter().all(|evicted| !evicted.is_cancelled()));
}

#[tokio::test]
async fn what_is_paid_for_already_needs_no_room() {
    let budget = MemoryBudget::new(LIMIT);
    let _hoard = hoard(&budget, "strangers", &CancellationToken::new());
    let newcomer = account(&budget, "strangers");
    assert!(newcomer.try_reserve(Arrival, 1).is_err() && newcomer.try_reserve(Arrival, 0).is_ok());
}

#[tokio::test]
async fn kept_bytes_last_as_long_as_any_handle_to_their_account() {
    let budget = MemoryBudget::new(LIMIT);
    let user = account(&budget, "user");
    user.try_reserve(Admission, 5).unwrap().keep();
    let allowance = Allowance::new(&user, 5);
    drop(user);
    assert_eq!(budget.reserved(), 5);
    drop(allowance);
    assert_eq!(budget.reserved(), 0);
}

/// Reads objects of these sizes at once, each in small pieces, as the members of one merge do. Returns the peak.
fn read_at_once(sizes: &[usize]) -> usize {
    let budget = MemoryBudget::new(LIMIT);
    let user = account(&budget, "user");
    let peak = std::cell::Cell::new(0);
    let read = async |&size: &usize| {
        let mut allowance = Allowance::new(&user, 0);
        for piece in 1..=16 {
            allowance.cover(size * piece / 16).await.unwrap();
            peak.set(peak.get().max(budget.reserved()));
            sleep(Duration::from_millis(1)).await;
        }
        let sent = allowance.split(size / 2);
        allowance.shrink_to(0);
        user.mark_active();
        sleep(Duration::from_millis(5)).await;
        drop(sent);
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(join_all(sizes.iter().map(read)));
    assert_eq!(budget.reserved(), 0);
    peak.get()
}

/// Work that reserves each class in turn, as a merge does, holding the earlier ones.
#[derive(Clone, Debug)]
struct Job {
    owner: u8,
    starts_after: Duration,
    sizes: [usize; 4],
    step: Duration,
    is_dropped_after: Duration,
}

fn job(owners: u8, lifetime: std::ops::Range<u64>) -> impl Strategy<Value = Job> {
    let millis = |range: std::ops::Range<u64>| range.prop_map(Duration::from_millis);
    let sizes = [1..25 * MIB, 0..MIB / 4, 0..4 * MIB, 0..16 * MIB];
    (0..owners, millis(0..500), sizes, millis(0..200), millis(lifetime)).prop_map(
        |(owner, starts_after, sizes, step, is_dropped_after)| Job {
            owner,
            starts_after,
            sizes,
            step,
            is_dropped_after,
        },
    )
}

/// Runs the jobs at once while checking the books, and returns how many finished.
fn simulate(jobs: &[Job]) -> usize {
    let budget = MemoryBudget::new(LIMIT);
    let in_use = std::cell::Cell::new(0);
    let run = async |job: &Job| {
        sleep(job.starts_after).await;
        let account = account(&budget, &job.owner.to_string());
        let mut held = Vec::new();
        let mut held_bytes = 0;
        let work = async {
            for (class, bytes) in [Admission, Backlog, LargeObject, HugeObject].into_iter().zip(job.sizes) {
                let mut reservation = account.reserve(class, bytes).await.ok()?;
                held.extend([reservation.split(bytes / 3), reservation]);
                held_bytes += bytes;
                in_use.set(in_use.get() + bytes);
                assert!(in_use.get() <= budget.reserved() && budget.reserved() <= LIMIT);
                account.mark_active();
                sleep(job.step).await;
            }
            Some(())
        };
        let is_finished = tokio::select! {
            biased;
            () = account.evicted() => false,
            () = sleep(job.is_dropped_after) => false,
            outcome = work => outcome.is_some(),
        };
        in_use.set(in_use.get() - held_bytes);
        is_finished
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let finished = runtime.block_on(join_all(jobs.iter().map(run)));
    assert_eq!((budget.reserved(), budget.0.lock().owner_count()), (0, 0));
    finished.into_iter().filter(|&is_finished| is_finished).count()
}

proptest! {
    #![proptest_config(crate::util::seeded())]

    #[test]
    fn the_budget_is_never_exceeded_and_returns_to_zero(jobs in prop::collection::vec(job(8, 0..4000), 1..60)) {
        simulate(&jobs);
    }

    #[test]
    fn growing_buffers_all_finish_within_the_budget(sizes in prop::collection::vec(0..4 * MIB, 1..200)) {
        prop_assert!(read_at_once(&sizes) <= LIMIT);
    }

    #[test]
    fn an_owners_jobs_never_deadlock(jobs in prop::collection::vec(job(1, 100_000..100_001), 1..40)) {
        prop_assert_eq!(simulate(&jobs), jobs.len());
    }
}
