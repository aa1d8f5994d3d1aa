//! Asking Proxmox, from whichever host answers. Replies are kept briefly, so a flood of requests does not reach it.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use serde_json::Value;
use tokio::sync::Semaphore;

use super::Config;
use crate::{
    net::{rest_client, tls::Trust},
    util::{
        config::{FileError, Reloaded},
        single_flight::{CachedError, SingleFlightCache},
    },
};

/// How long a reply, or a failure, is reused.
const CACHE_TTL: Duration = Duration::from_secs(5);
/// How long a ticket is used. It lasts two hours.
const MAX_TICKET_AGE: Duration = Duration::from_hours(1);
const MAX_CONCURRENT_REQUESTS: usize = 8;

pub struct ProxmoxClient {
    urls: Vec<String>,
    /// The index of the URL that answered last.
    preferred: AtomicUsize,
    trust: Trust,
    login: ProxmoxLogin,
    tickets: SingleFlightCache<(), Arc<str>>,
    /// The recent replies, by path.
    replies: SingleFlightCache<String, Arc<Value>>,
    requests: Semaphore,
}

enum ProxmoxLogin {
    Token(Reloaded<String>),
    Password { username: String, password: Reloaded<String> },
}

/// Why the settings for Proxmox cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ProxmoxSetupError {
    #[error("it has no login")]
    NoLogin,
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Debug, thiserror::Error)]
#[error("it must hold USER@REALM!ID=SECRET")]
struct MalformedApiToken;

fn parse_token(text: &str) -> Result<String, MalformedApiToken> {
    let token = text.trim().trim_start_matches("PVEAPIToken=");
    match token.split_once('!') {
        Some((user, rest)) if user.contains('@') && rest.contains('=') => Ok(token.to_owned()),
        _ => Err(MalformedApiToken),
    }
}

fn parse_password(text: &str) -> Result<String, Infallible> {
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

impl ProxmoxClient {
    pub fn new(config: &Config) -> Result<Self, ProxmoxSetupError> {
        let login = match (&config.token_file, &config.password_file) {
            (Some(path), _) => ProxmoxLogin::Token(Reloaded::open(path, parse_token)?),
            (None, Some(path)) => ProxmoxLogin::Password {
                username: config.username.clone(),
                password: Reloaded::open(path, parse_password)?,
            },
            (None, None) => return Err(ProxmoxSetupError::NoLogin),
        };
        let urls = [&config.url].into_iter().chain(&config.fallback_urls);
        Ok(Self {
            urls: urls.map(|url| url.trim_end_matches('/').to_owned()).collect(),
            preferred: AtomicUsize::new(0),
            trust: Trust::from_file(config.ca_file.as_deref())?,
            login,
            tickets: SingleFlightCache::default(),
            replies: SingleFlightCache::default(),
            requests: Semaphore::new(MAX_CONCURRENT_REQUESTS),
        })
    }

    /// The `data` of the reply to a GET.
    pub async fn get(self: &Arc<Self>, path: &str) -> Result<Arc<Value>, CachedError> {
        let ask = |_| self.clone().fetch(path.to_owned());
        self.replies.join(path.to_owned(), |_, age| age < CACHE_TTL, ask).outcome.await
    }

    async fn fetch(self: Arc<Self>, path: String) -> Result<Arc<Value>, CachedError> {
        let (header, value) = match &self.login {
            ProxmoxLogin::Token(token) => ("authorization", format!("PVEAPIToken={}", token.get())),
            ProxmoxLogin::Password { username, password } => {
                let form = rest_client::form(&[("username", username), ("password", &password.get())]);
                let ask = |_| self.clone().log_in(form);
                let ticket = self.tickets.join((), |_, age| age < MAX_TICKET_AGE, ask).outcome.await?;
                ("cookie", format!("PVEAuthCookie={ticket}"))
            }
        };
        self.send(&path, &[(header, &value)], None).await.map(Arc::new)
    }

    async fn log_in(self: Arc<Self>, form: String) -> Result<Arc<str>, CachedError> {
        let granted = self.send("/access/ticket", &[], Some(form)).await?;
        granted["ticket"].as_str().map(Arc::from).ok_or_else(|| CachedError::new("Proxmox gave no ticket", CACHE_TTL))
    }

    /// Tries each host in turn until one answers, and returns the `data` of its reply.
    async fn send(&self, path: &str, headers: &[(&str, &str)], form: Option<String>) -> Result<Value, CachedError> {
        let _permit = self.requests.acquire().await;
        let first = self.preferred.load(Relaxed);
        let mut last_failure = String::new();
        for index in (first..self.urls.len()).chain(0..first) {
            metrics::counter!("flagship_csr_proxmox_requests_total").increment(1);
            let url = format!("{}/api2/json{path}", self.urls[index]);
            let mut reply = match rest_client::send(&self.trust, &url, headers, form.clone()).await {
                Ok(reply) => reply,
                Err(error) => {
                    last_failure = error.message;
                    continue;
                }
            };
            let code = reply.code.as_u16();
            // These come from a load balancer in front of a host that is down.
            if matches!(code, 502..=504) {
                last_failure = format!("it answered {code}");
                continue;
            }
            self.preferred.store(index, Relaxed);
            match (code, reply.json.get_mut("data")) {
                (200, Some(data)) if !data.is_null() => return Ok(data.take()),
                (401, _) if form.is_none() => self.tickets.forget(&()),
                _ => {}
            }
            last_failure = format!("it answered {code}; {}", advice(code, path));
            break;
        }
        Err(CachedError::new(format!("Proxmox, {path}: {last_failure}"), CACHE_TTL))
    }
}

fn advice(code: u16, path: &str) -> &'static str {
    match code {
        401 => "check the credential",
        403 if path.contains("/agent/") => "the login needs VM.GuestAgent.Audit, or before Proxmox VE 9 VM.Monitor",
        403 => "the login needs VM.Audit",
        500 if path.contains("/agent/") => "is the guest's agent enabled and running?",
        500 => "is the guest still there?",
        595 => "the guest's host is unreachable",
        _ => "is that the Proxmox API?",
    }
}
