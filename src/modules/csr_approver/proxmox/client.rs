//! Asking Proxmox, from whichever host answers. Replies are kept briefly, so a flood of requests does not reach it.

use std::{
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
        config::Reloaded,
        single_flight::{CachedError, SingleFlightCache},
    },
};

const FRESH_FOR: Duration = Duration::from_secs(5);
/// A ticket lasts two hours.
const TICKET_USE: Duration = Duration::from_hours(1);
const MAX_REQUESTS: usize = 8;

pub struct Client {
    urls: Vec<String>,
    /// The index of the one that answered last.
    preferred: AtomicUsize,
    trust: Trust,
    /// Empty if `secret` is a token.
    username: String,
    secret: Reloaded<String>,
    tickets: SingleFlightCache<(), Arc<str>>,
    /// By path.
    replies: SingleFlightCache<String, Arc<Value>>,
    requests: Semaphore,
}

impl Client {
    pub fn new(config: &Config) -> Result<Self, crate::util::error::BoxError> {
        let token = |text: &str| match text.trim().trim_start_matches("PVEAPIToken=") {
            token if token.split_once('!').is_some_and(|(user, rest)| user.contains('@') && rest.contains('=')) => {
                Ok(token.to_owned())
            }
            _ => Err("it must hold USER@REALM!ID=SECRET".to_owned()),
        };
        let secret = match (&config.token_file, &config.password_file) {
            (Some(path), _) => Reloaded::open(path, token)?,
            (None, path) => Reloaded::open(path.as_ref().ok_or("it has no login")?, |text| {
                Ok::<_, std::convert::Infallible>(text.trim_end_matches(['\r', '\n']).to_owned())
            })?,
        };
        Ok(Self {
            urls: [&config.url]
                .into_iter()
                .chain(&config.fallback_urls)
                .map(|url| url.trim_end_matches('/').to_owned())
                .collect(),
            preferred: AtomicUsize::new(0),
            trust: Trust::from_file(config.ca_file.as_deref())?,
            username: config.username.clone(),
            secret,
            tickets: SingleFlightCache::default(),
            replies: SingleFlightCache::default(),
            requests: Semaphore::new(MAX_REQUESTS),
        })
    }

    /// The `data` of a reply.
    pub async fn get(self: &Arc<Self>, path: &str) -> Result<Arc<Value>, CachedError> {
        self.replies
            .join(path.to_owned(), |_, age| age < FRESH_FOR, |_| self.clone().fetch(path.to_owned()))
            .outcome
            .await
    }

    async fn fetch(self: Arc<Self>, path: String) -> Result<Arc<Value>, CachedError> {
        let (header, credential) = match self.username.as_str() {
            "" => ("authorization", format!("PVEAPIToken={}", self.secret.get())),
            _ => (
                "cookie",
                format!(
                    "PVEAuthCookie={}",
                    self.tickets.join((), |_, age| age < TICKET_USE, |_| self.clone().log_in()).outcome.await?
                ),
            ),
        };
        self.send(&path, &[(header, &credential)], None).await.map(Arc::new)
    }

    async fn log_in(self: Arc<Self>) -> Result<Arc<str>, CachedError> {
        let form = rest_client::form(&[("username", &self.username), ("password", &self.secret.get())]);
        let granted = self.send("/access/ticket", &[], Some(form)).await?;
        granted["ticket"].as_str().map(Arc::from).ok_or_else(|| CachedError::new("Proxmox gave no ticket", FRESH_FOR))
    }

    async fn send(&self, path: &str, headers: &[(&str, &str)], form: Option<String>) -> Result<Value, CachedError> {
        let (_permit, first, mut problem) =
            (self.requests.acquire().await, self.preferred.load(Relaxed), String::new());
        for index in (first..first + self.urls.len()).map(|index| index % self.urls.len()) {
            metrics::counter!("flagship_csr_proxmox_requests_total").increment(1);
            match rest_client::send(
                &self.trust,
                &format!("{}/api2/json{path}", self.urls[index]),
                headers,
                form.clone(),
            )
            .await
            {
                Err(failure) => problem = failure.message,
                // From a load balancer in front of a host that is down.
                Ok(reply) if matches!(reply.code.as_u16(), 502..=504) => {
                    problem = format!("it answered {}", reply.code.as_u16())
                }
                Ok(mut reply) => {
                    self.preferred.store(index, Relaxed);
                    let advice = match (reply.code.as_u16(), reply.json.get_mut("data")) {
                        (200, Some(data)) if !data.is_null() => return Ok(data.take()),
                        (401, _) => "check the credential",
                        (403, _) => "the login needs VM.Audit, and VM.GuestAgent.Audit for the guest agent",
                        (500, _) => "is the guest there, and its agent running if that was asked?",
                        (595, _) => "the guest's host is unreachable",
                        _ => "is that the Proxmox API?",
                    };
                    if reply.code == 401 && form.is_none() {
                        self.tickets.forget(&());
                    }
                    problem = format!("it answered {}; {advice}", reply.code.as_u16());
                    break;
                }
            }
        }
        Err(CachedError::new(format!("Proxmox, {path}: {problem}"), FRESH_FOR))
    }
}
