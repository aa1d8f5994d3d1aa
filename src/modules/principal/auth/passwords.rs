//! Checking passwords, which is slow on purpose, without letting guesses crowd out or lock out good agents.
//!
//! A password that was right once is known from then on, and costs nothing. A source that keeps failing for a name is
//! not refused for that: it waits in a lane of its own, which makes a few checks a second.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use quick_cache::sync::Cache;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use tonic::Status;

use crate::{api::is_dns_label, util::config::Reloaded};

const FREE_FAILURES: u32 = 3;
const FAILURES_ARE_FORGOTTEN: Duration = Duration::from_mins(5);
const SLOW_LANE_PAUSE: Duration = Duration::from_millis(250);
const SLOW_LANE_TIMEOUT: Duration = Duration::from_secs(2);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
const CAPACITY: usize = 16_384;

/// bcrypt hashes by agent name.
pub type Hashes = HashMap<String, String>;

pub fn parse(text: &str) -> Result<Hashes, String> {
    let lines = text.lines().map(str::trim).zip(1..);
    let entries = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#') && !line.starts_with("//"));
    let entry = |(line, number): (&str, usize)| match line.split_once(':') {
        Some((name, hash)) if is_dns_label(name) && hash.parse::<bcrypt::HashParts>().is_ok() => {
            Ok((name.to_owned(), hash.to_owned()))
        }
        _ => Err(format!("line {number} is not NAME:BCRYPT_HASH; `htpasswd -nBC 10 NAME` makes one")),
    };
    entries.map(entry).collect()
}

pub struct Passwords {
    hashes: Reloaded<Hashes>,
    /// Digests of a hash with the password that matched it, so a changed hash is checked afresh.
    known: Cache<Vec<u8>, ()>,
    failures: Cache<(IpAddr, String), (u32, Instant)>,
    slow_lane: Semaphore,
    hashing: std::sync::Arc<Semaphore>,
}

impl Passwords {
    pub fn new(hashes: Reloaded<Hashes>) -> Self {
        let (known, failures) = (Cache::new(CAPACITY), Cache::new(CAPACITY));
        Self { hashes, known, failures, slow_lane: Semaphore::new(1), hashing: Semaphore::new(2).into() }
    }

    pub async fn check(&self, source: IpAddr, name: &str, password: &str) -> Result<(), Status> {
        let hashes = self.hashes.get();
        let is_listed = hashes.contains_key(name);
        // An unknown name takes as long as a known one.
        let hash = hashes.get(name).or(hashes.values().next()).cloned().unwrap_or_default();
        let pair = digest(&SHA256, format!("{hash}{password}").as_bytes()).as_ref().to_vec();
        if is_listed && self.known.get(&pair).is_some() {
            return Ok(());
        }

        // Counted before the check, so that a burst of guesses cannot all be the first.
        let who = (source, if is_listed { name.to_owned() } else { String::new() });
        let failures = self
            .failures
            .get(&who)
            .filter(|(_, at)| at.elapsed() < FAILURES_ARE_FORGOTTEN)
            .map_or(0, |(count, _)| count);
        self.failures.insert(who.clone(), (failures.saturating_add(1), Instant::now()));
        let busy = |_| Status::resource_exhausted("too many logins are being checked; try again shortly");
        let mut turn = None;
        if failures >= FREE_FAILURES {
            turn = Some(timeout(SLOW_LANE_TIMEOUT, self.slow_lane.acquire()).await.map_err(busy)?);
            sleep(SLOW_LANE_PAUSE).await;
        }
        let (permit, password) =
            (timeout(QUEUE_TIMEOUT, self.hashing.clone().acquire_owned()).await.map_err(busy)?, password.to_owned());
        let verified = tokio::task::spawn_blocking(move || (bcrypt::verify(password, &hash), permit).0).await;
        drop(turn);

        if !is_listed || !matches!(verified, Ok(Ok(true))) {
            return Err(Status::unauthenticated("the name or password is wrong"));
        }
        self.failures.remove(&who);
        self.known.insert(pair, ());
        Ok(())
    }
}

#[test]
fn comments_are_skipped_and_a_bad_line_is_named_but_not_quoted() {
    let hash = bcrypt::hash("a", 4).unwrap();
    assert_eq!(parse(&format!("# a\r\n// b\r\n\r\neast:{hash}\r\n")), Ok([("east".to_owned(), hash)].into()));
    let problem = parse("\neast:hunter2").unwrap_err();
    assert!(problem.starts_with("line 2 ") && !problem.contains("hunter2"));
}
