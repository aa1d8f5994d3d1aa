//! Checking passwords, which is slow on purpose, without letting guesses crowd out or lock out good agents.
//!
//! A password that was right once is known from then on for that source, and costs nothing. A source that keeps failing
//! for a name is not refused for that: it waits in a lane of its own, which makes a few checks a second. It waits there
//! with a right password too, or a quick answer would tell the right guess from the others.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use quick_cache::sync::Cache;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use super::AuthError;
use crate::{
    api::is_dns_label,
    modules::principal::config::{AuthConfig, AuthMethod},
    util::{
        config::{FileError, Reloaded},
        digest,
    },
};

/// How often a source may fail for one name before it has to use the slow lane.
const MAX_FREE_FAILURES: u32 = 3;
/// How long failures count after the last of them.
const FAILURE_WINDOW: Duration = Duration::from_mins(5);
const SLOW_LANE_DELAY: Duration = Duration::from_millis(250);
const SLOW_LANE_TIMEOUT: Duration = Duration::from_secs(2);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_HASHES: usize = 2;
const MAX_CACHE_ENTRIES: usize = 16_384;

/// bcrypt hashes by agent name.
pub type Hashes = HashMap<String, String>;

/// Reads `userpass_file`, if the method is `userpass`.
pub fn open_password_file(auth: &AuthConfig) -> Result<Option<Reloaded<Hashes>>, FileError> {
    let path = auth.userpass_file.as_deref().filter(|_| auth.method == AuthMethod::Userpass);
    path.map(|path| Reloaded::open(path, parse)).transpose()
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {0} is not NAME:BCRYPT_HASH; `htpasswd -nBC 10 NAME` makes one")]
struct MalformedLine(usize);

fn parse(text: &str) -> Result<Hashes, MalformedLine> {
    let lines = text.lines().map(str::trim).zip(1..);
    let entries = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#') && !line.starts_with("//"));
    let entry = |(line, number): (&str, usize)| match line.split_once(':') {
        Some((name, hash)) if is_dns_label(name) && hash.parse::<bcrypt::HashParts>().is_ok() => {
            Ok((name.to_owned(), hash.to_owned()))
        }
        _ => Err(MalformedLine(number)),
    };
    entries.map(entry).collect()
}

/// Whose failures are counted together.
#[derive(Clone, Eq, Hash, PartialEq)]
struct Claimant {
    source: IpAddr,
    /// `None` for all names that the file lacks.
    name: Option<String>,
}

#[derive(Clone, Copy)]
struct RecentFailures {
    count: u32,
    last: Instant,
}

/// Checks passwords against the hashes in `principal.auth.userpass_file`.
pub struct Passwords {
    hashes: Reloaded<Hashes>,
    /// Digests of a source, a hash and the password that matched it, so a changed hash is checked afresh.
    known: Cache<String, ()>,
    failures: Cache<Claimant, RecentFailures>,
    slow_lane: Semaphore,
    hashing: Arc<Semaphore>,
}

impl Passwords {
    pub fn new(hashes: Reloaded<Hashes>) -> Self {
        Self {
            hashes,
            known: Cache::new(MAX_CACHE_ENTRIES),
            failures: Cache::new(MAX_CACHE_ENTRIES),
            slow_lane: Semaphore::new(1),
            hashing: Arc::new(Semaphore::new(MAX_CONCURRENT_HASHES)),
        }
    }

    pub async fn check(&self, source: IpAddr, name: &str, password: &str) -> Result<(), AuthError> {
        let hashes = self.hashes.get();
        let is_listed = hashes.contains_key(name);
        // An unknown name takes as long as a known one.
        let hash = hashes.get(name).or(hashes.values().next()).cloned().unwrap_or_default();
        let source = network_of(source);
        let pair = digest::sha256(format!("{source} {hash}{password}").as_bytes());

        // Counted before the check, so that a burst of guesses cannot all be the first.
        let claimant = Claimant { source, name: is_listed.then(|| name.to_owned()) };
        let mut turn = None;
        if self.count_failure(&claimant) >= MAX_FREE_FAILURES {
            let waited = timeout(SLOW_LANE_TIMEOUT, self.slow_lane.acquire()).await;
            turn = Some(waited.map_err(|_| AuthError::TooManyLogins)?);
            sleep(SLOW_LANE_DELAY).await;
        }
        let is_right = (is_listed && self.known.get(&pair).is_some()) || self.verify(password.to_owned(), hash).await?;
        drop(turn);

        if !is_listed || !is_right {
            return Err(AuthError::WrongPassword);
        }
        self.failures.remove(&claimant);
        self.known.insert(pair, ());
        Ok(())
    }

    /// Counts one more failure, and returns how many there were before it.
    fn count_failure(&self, claimant: &Claimant) -> u32 {
        let recent = self.failures.get(claimant).filter(|failures| failures.last.elapsed() < FAILURE_WINDOW);
        let earlier = recent.map_or(0, |failures| failures.count);
        let failures = RecentFailures { count: earlier.saturating_add(1), last: Instant::now() };
        self.failures.insert(claimant.clone(), failures);
        earlier
    }

    async fn verify(&self, password: String, hash: String) -> Result<bool, AuthError> {
        let waited = timeout(QUEUE_TIMEOUT, self.hashing.clone().acquire_owned()).await;
        let permit = waited.map_err(|_| AuthError::TooManyLogins)?;
        let verified = tokio::task::spawn_blocking(move || {
            // The permit is held here, since hashing goes on when the caller hangs up.
            let _permit = permit;
            bcrypt::verify(password, &hash)
        });
        Ok(matches!(verified.await, Ok(Ok(true))))
    }
}

/// The addresses that count as one source. Whoever has an IPv6 address usually has its whole /64.
fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address @ IpAddr::V4(_) => address,
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_guesses_learns_nothing_faster_than_the_slow_lane_and_delays_no_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("east:{}", bcrypt::hash("right", 4).unwrap())).unwrap();
    let passwords = Passwords::new(Reloaded::open(file.path(), parse).unwrap());
    let attempt = async |source: [u8; 4], password: &str| {
        let started = Instant::now();
        (passwords.check(source.into(), "east", password).await.is_ok(), started.elapsed() >= SLOW_LANE_DELAY)
    };
    let (guesser, agent) = ([10, 0, 0, 1], [10, 0, 0, 2]);
    assert_eq!([attempt(guesser, "right").await, attempt(agent, "right").await], [(true, false); 2]);
    for _ in 0..MAX_FREE_FAILURES {
        assert_eq!(attempt(guesser, "wrong").await, (false, false));
    }
    assert_eq!(attempt(guesser, "wrong").await, (false, true));
    assert_eq!(attempt(agent, "right").await, (true, false));
    assert_eq!(attempt(guesser, "right").await, (true, true));
}

#[test]
fn an_ipv6_network_is_one_source() {
    let network = |address: &str| network_of(address.parse().unwrap()).to_string();
    assert_eq!(["2001:db8:0:1:a:b:c:d", "::ffff:10.0.0.1"].map(network), ["2001:db8:0:1::", "10.0.0.1"]);
}

#[test]
fn comments_are_skipped_and_a_bad_line_is_named_but_not_quoted() {
    let hash = bcrypt::hash("a", 4).unwrap();
    assert_eq!(parse(&format!("# a\r\n// b\r\n\r\neast:{hash}\r\n")), Ok([("east".to_owned(), hash)].into()));
    let problem = parse("\neast:hunter2").unwrap_err().to_string();
    assert!(problem.starts_with("line 2 ") && !problem.contains("hunter2"));
}
