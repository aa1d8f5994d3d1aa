//! A credential that has to be fetched, and is then kept until it ends or is rejected.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::OwnedMutexGuard, task::JoinHandle, time::Instant};

use super::{exec_plugin::ExecPlugin, oidc::Oidc};
use crate::net::{
    direct::Login,
    endpoint::Credential,
    error::{Reason, TransportError},
};

/// How long a source that failed, or whose credentials keep being rejected, is left alone, so that it does not open
/// a browser for every request.
const RETRY_DELAY: Duration = Duration::from_secs(30);
/// The shortest life of a credential. It has to outlive the request that it was fetched for, whatever the source's
/// clock says.
const MIN_LIFETIME: Duration = Duration::from_secs(1);
/// The part of its life after which a credential is replaced in the background, if no person is needed for that.
const RENEWAL_POINT: f64 = 0.8;

pub enum Source {
    Exec(ExecPlugin),
    Oidc(Oidc),
}

/// What a [`Source`] gives.
pub struct Fetched {
    pub credential: Credential,
    pub expires: Option<Timestamp>,
}

type Outcome = Result<Arc<Credential>, TransportError>;

pub struct Renewing {
    source: Source,
    state: Mutex<State>,
    /// Held while the source is asked.
    fetching: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct State {
    outcome: Option<Outcome>,
    /// When the outcome stops holding.
    ends: Option<Instant>,
    renewal: Option<Instant>,
    last_rejection: Option<Instant>,
}

impl Renewing {
    /// Equal sources give equal credentials, so everything in the process that uses one shares a login.
    pub fn shared(source: Source) -> Arc<Self> {
        static IN_USE: Mutex<BTreeMap<String, Weak<Renewing>>> = Mutex::new(BTreeMap::new());
        let key = match &source {
            Source::Exec(plugin) => plugin.key(),
            Source::Oidc(provider) => provider.key(),
        };
        let mut in_use = IN_USE.lock();
        in_use.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let new = Arc::new(Self { source, state: Mutex::default(), fetching: Arc::default() });
            in_use.retain(|_, other| other.strong_count() > 0);
            in_use.insert(key, Arc::downgrade(&new));
            new
        })
    }

    /// In a task of its own, so that a client which gives up does not abort a login that is half done.
    fn fetch(self: &Arc<Self>, turn: OwnedMutexGuard<()>) -> JoinHandle<Outcome> {
        let this = self.clone();
        tokio::spawn(async move {
            let _turn = turn;
            let (fetched, renews_early) = match &this.source {
                Source::Exec(plugin) => (plugin.fetch().await, plugin.is_unattended()),
                Source::Oidc(provider) => (provider.fetch().await, false),
            };
            this.state.lock().record(fetched, renews_early)
        })
    }
}

impl State {
    fn current(&self) -> Option<Outcome> {
        self.outcome.clone().filter(|_| self.ends.is_none_or(|end| Instant::now() < end))
    }

    fn record(&mut self, fetched: Result<Fetched, TransportError>, renews_early: bool) -> Outcome {
        let after = |delay: Duration| Instant::now().checked_add(delay);
        let outcome = match (fetched, self.current()) {
            (Ok(Fetched { credential, expires }), _) => {
                let left =
                    expires.map(|at| Duration::try_from(at.duration_since(Timestamp::now())).unwrap_or_default());
                self.ends = left.and_then(|left| after(left.max(MIN_LIFETIME)));
                self.renewal =
                    left.filter(|_| renews_early).and_then(|left| after(left.mul_f64(RENEWAL_POINT).max(MIN_LIFETIME)));
                Ok(Arc::new(credential))
            }
            (Err(error), Some(Ok(old))) => {
                tracing::warn!(%error, "cannot renew a credential, which has not ended yet");
                self.renewal = after(RETRY_DELAY);
                Ok(old)
            }
            (Err(error), _) => {
                (self.ends, self.renewal) = (after(RETRY_DELAY), None);
                Err(error)
            }
        };
        self.outcome.insert(outcome).clone()
    }
}

impl Login for Arc<Renewing> {
    async fn credential(&self) -> Outcome {
        let (current, renewal) = {
            let state = self.state.lock();
            (state.current(), state.renewal)
        };
        if let Some(outcome) = current {
            if renewal.is_some_and(|at| at <= Instant::now())
                && let Ok(turn) = self.fetching.clone().try_lock_owned()
            {
                self.fetch(turn);
            }
            return outcome;
        }
        let turn = self.fetching.clone().lock_owned().await;
        if let Some(outcome) = self.state.lock().current() {
            return outcome;
        }
        let interrupted = |_| Err(TransportError::new(Reason::LoginFailed, "its login was interrupted"));
        self.fetch(turn).await.unwrap_or_else(interrupted)
    }

    fn rejected(&self) {
        let mut state = self.state.lock();
        if state.last_rejection.is_none_or(|at| at.elapsed() >= RETRY_DELAY) {
            *state = State { last_rejection: Some(Instant::now()), ..State::default() };
        }
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_failed_renewal_keeps_the_credential_until_it_ends() {
    let failure = || Err(TransportError::new(Reason::LoginFailed, "no"));
    let expires = Some(Timestamp::now() + Duration::from_secs(100));
    let mut state = State::default();
    assert!(state.record(Ok(Fetched { credential: Credential::default(), expires }), true).is_ok());
    assert_eq!(state.renewal.map(|at| (at - Instant::now()).as_secs_f64().round()), Some(80.0));
    tokio::time::advance(Duration::from_secs(90)).await;
    assert!(state.record(failure(), true).is_ok());
    tokio::time::advance(Duration::from_secs(11)).await;
    assert!(state.current().is_none() && state.record(failure(), true).is_err());
    tokio::time::advance(RETRY_DELAY).await;
    assert!(state.current().is_none());
}
