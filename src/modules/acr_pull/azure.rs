//! From an identity to a registry password: IMDS or Entra, and then the registry.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client, api::PostParams};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, sleep},
};

use super::{
    Config,
    binding::{AzureIdentity, PasswordRequest},
};
use crate::{
    k8s::error::call,
    net::{rest_client, rest_client::form, tls::Trust},
    util::{
        config::FileError,
        jwt,
        single_flight::{CachedError, Flight, SingleFlightCache},
    },
};

/// IMDS's own advice, which suits the other services too.
const RETRY_SECONDS: [u64; 5] = [2, 6, 14, 30, 60];
/// A refusal is not tried again until somebody has had time to fix its cause.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_mins(2);
/// A registry's token lasts three hours, so a longer pause would only let it run out.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// IMDS allows a machine 5 requests at once and 20 a second.
const MAX_IMDS_REQUESTS: usize = 5;
const IMDS_SPACING: Duration = Duration::from_millis(55);
const MAX_REQUESTS: usize = 32;
const ENTRA_MARGIN: Duration = Duration::from_mins(5);

/// Whom a request goes to, as it is named in errors and metrics.
#[derive(Clone, Copy, PartialEq, strum::Display)]
enum Service {
    #[strum(to_string = "IMDS")]
    Imds,
    Entra,
    #[strum(to_string = "registry")]
    Registry,
}

/// A registry's token, as a pull secret holds it.
#[derive(Clone)]
pub struct Password {
    pub token: Arc<str>,
    pub issued: Timestamp,
    pub expires: Timestamp,
}

/// The client of Azure's services, with the tokens that all clusters share.
pub struct Azure {
    pub config: Config,
    trust: Trust,
    /// By identity and audience, with how long each was good for.
    entra_tokens: SingleFlightCache<(AzureIdentity, String), (Arc<str>, Duration)>,
    passwords: SingleFlightCache<PasswordRequest, Password>,
    imds_requests: Semaphore,
    imds_turn: Mutex<()>,
    requests: Semaphore,
    /// The servers that have sent `Retry-After`, and until when. That holds for every binding.
    throttled: parking_lot::Mutex<HashMap<String, Instant>>,
}

impl Azure {
    pub fn new(config: &Config) -> Result<Self, FileError> {
        Ok(Self {
            config: config.clone(),
            trust: Trust::from_file(config.ca_file.as_deref())?,
            entra_tokens: SingleFlightCache::default(),
            passwords: SingleFlightCache::default(),
            imds_requests: Semaphore::new(MAX_IMDS_REQUESTS),
            imds_turn: Mutex::default(),
            requests: Semaphore::new(MAX_REQUESTS),
            throttled: Default::default(),
        })
    }

    /// A fresh password, for a binding in `cluster`. The caller must have checked that the binding may ask for it.
    pub fn password(
        self: &Arc<Self>,
        request: &PasswordRequest,
        cluster: &Client,
        is_fresh: impl FnOnce(&Password) -> bool,
    ) -> Flight<Password> {
        let ask = |failures| self.clone().exchange(request.clone(), cluster.clone(), failures);
        self.passwords.join(request.clone(), |password, _| is_fresh(password), ask)
    }

    async fn exchange(
        self: Arc<Self>,
        request: PasswordRequest,
        cluster: Client,
        failures: u32,
    ) -> Result<Password, CachedError> {
        let PasswordRequest { identity, audience, registry, scope } = request;
        let ask = |failures| self.clone().entra_token(identity.clone(), audience.clone(), cluster, failures);
        let is_good = |(_, life): &(_, Duration), age| age < life.saturating_sub(ENTRA_MARGIN).max(*life / 2);
        let (entra_token, _) =
            self.entra_tokens.join((identity.clone(), audience.clone()), is_good, ask).outcome.await?;

        let base = self.config.registry_urls.get(&registry).cloned().unwrap_or_else(|| format!("https://{registry}"));
        let post = async |endpoint: &str, fields: &[(&str, &str)], field: &str| {
            let url = format!("{}/oauth2/{endpoint}", base.trim_end_matches('/'));
            let fields = [fields, &[("service", &*registry)]].concat();
            let reply = self.send(Service::Registry, &url, Some(form(&fields)), failures).await?;
            token_in(&reply, field, Service::Registry)
        };
        let mut fields = vec![("grant_type", "access_token"), ("access_token", &*entra_token)];
        if let AzureIdentity::Workload { tenant, .. } = &identity {
            fields.push(("tenant", tenant));
        }
        let mut token = post("exchange", &fields, "refresh_token").await?;
        if !scope.is_empty() {
            token = post(
                "token",
                &[("grant_type", "refresh_token"), ("refresh_token", &token), ("scope", &scope)],
                "access_token",
            )
            .await?;
        }
        // In whole seconds, as it is stored.
        let issued = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
        let expires = jwt::expiry(&token).filter(|&expires| expires > Timestamp::now());
        let unusable = || {
            CachedError::new(
                "the registry's token has expired already or does not say when it will; check the clock",
                PAUSE_AFTER_REFUSAL,
            )
        };
        Ok(Password { token, issued, expires: expires.ok_or_else(unusable)? })
    }

    async fn entra_token(
        self: Arc<Self>,
        identity: AzureIdentity,
        audience: String,
        cluster: Client,
        failures: u32,
    ) -> Result<(Arc<str>, Duration), CachedError> {
        let (service, reply) = match &identity {
            AzureIdentity::Client(id) => (Service::Imds, self.ask_imds("client_id", id, &audience, failures).await?),
            AzureIdentity::Resource(id) => (Service::Imds, self.ask_imds("msi_res_id", id, &audience, failures).await?),
            AzureIdentity::Workload { authority, tenant, client, account, .. } => {
                let wanted = json!({"spec": {"audiences": [self.config.token_audience], "expirationSeconds": 600}});
                let accounts = Api::<ServiceAccount>::namespaced(cluster, &account.namespace);
                let issued: Value =
                    call(accounts.create_subresource("token", &account.name, &PostParams::default(), &wanted))
                        .await
                        .map_err(|error| {
                            CachedError::new(
                                format!("no token for ServiceAccount {account}: {error}"),
                                retry_pause(failures),
                            )
                        })?;
                let fields = form(&[
                    ("grant_type", "client_credentials"),
                    ("client_id", client),
                    ("scope", &format!("{audience}/.default")),
                    ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
                    ("client_assertion", issued["status"]["token"].as_str().unwrap_or_default()),
                ]);
                let base = self
                    .config
                    .authority_urls
                    .get(authority)
                    .cloned()
                    .unwrap_or_else(|| format!("https://{authority}"));
                let url = format!("{}/{tenant}/oauth2/v2.0/token", base.trim_end_matches('/'));
                (Service::Entra, self.send(Service::Entra, &url, Some(fields), failures).await?)
            }
        };
        // IMDS writes numbers as strings, and hands out tokens that are partly spent.
        let seconds = |field: &str| reply[field].as_i64().or_else(|| reply[field].as_str()?.parse().ok());
        let left =
            seconds("expires_on").map(|at| at.saturating_sub(Timestamp::now().as_second())).or(seconds("expires_in"));
        Ok((
            token_in(&reply, "access_token", service)?,
            Duration::from_secs(left.unwrap_or_default().max(0).unsigned_abs()),
        ))
    }

    async fn ask_imds(&self, parameter: &str, id: &str, audience: &str, failures: u32) -> Result<Value, CachedError> {
        let _permit = self.imds_requests.acquire().await;
        let turn = self.imds_turn.lock().await;
        let query = form(&[("api-version", "2018-02-01"), ("resource", audience), (parameter, id)]);
        let url = format!("{}/metadata/identity/oauth2/token?{query}", self.config.imds_url.trim_end_matches('/'));
        let space_out = async {
            sleep(IMDS_SPACING).await;
            drop(turn);
        };
        tokio::join!(self.send(Service::Imds, &url, None, failures), space_out).0
    }

    async fn send(
        &self,
        service: Service,
        url: &str,
        form: Option<String>,
        failures: u32,
    ) -> Result<Value, CachedError> {
        let is_imds = service == Service::Imds;
        let _permit = if is_imds { None } else { Some(self.requests.acquire().await) };
        // Entra throttles by tenant, which is the part of its URL before that.
        let server = url.split("/oauth2/").next().unwrap_or_default();
        if let Some(&retry_at) = self.throttled.lock().get(server).filter(|&&until| until > Instant::now()) {
            return Err(CachedError {
                message: format!("{service} is throttling, and has asked for a pause"),
                retry_at,
            });
        }
        let outcome =
            rest_client::send(&self.trust, url, if is_imds { &[("metadata", "true")] } else { &[] }, form).await;
        let succeeded = outcome.as_ref().is_ok_and(|reply| reply.code == 200);
        let label = if succeeded { "ok" } else { "failed" };
        metrics::counter!("flagship_acr_requests_total", "service" => service.to_string(), "outcome" => label)
            .increment(1);
        let reply =
            outcome.map_err(|failure| CachedError::new(format!("{service}: {failure}"), retry_pause(failures)))?;
        if succeeded {
            return Ok(reply.json);
        }
        let code = reply.code.as_u16();
        let is_transient = matches!(code, 429 | 500..) || (is_imds && matches!(code, 404 | 410));
        let mut pause = if is_transient { retry_pause(failures) } else { PAUSE_AFTER_REFUSAL };
        if let Some(asked) = reply.retry_after.filter(|_| is_transient).map(|asked| asked.min(MAX_RETRY_AFTER)) {
            let mut throttled = self.throttled.lock();
            throttled.retain(|_, until| *until > Instant::now());
            throttled.insert(server.to_owned(), Instant::now() + asked);
            pause = pause.max(asked);
        }
        Err(CachedError::new(
            format!("{service} answered {code}{}{}", error_codes(&reply.json), advice(service, code)),
            pause,
        ))
    }
}

fn retry_pause(failures: u32) -> Duration {
    Duration::from_secs(RETRY_SECONDS[(failures as usize).min(RETRY_SECONDS.len() - 1)])
}

fn token_in(reply: &Value, field: &str, service: Service) -> Result<Arc<str>, CachedError> {
    let token = reply[field].as_str().filter(|token| !token.is_empty());
    token
        .map(Arc::from)
        .ok_or_else(|| CachedError::new(format!("the reply from {service} has no {field}"), retry_pause(1)))
}

/// The short error codes of a reply, and nothing more: descriptions may quote the request, and with it a token.
fn error_codes(reply: &Value) -> String {
    let is_code =
        |text: &&str| text.len() <= 40 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let word =
        reply["error"].as_str().or(reply["errors"][0]["code"].as_str()).filter(is_code).map(|code| format!(" {code}"));
    word.into_iter().chain(reply["error_codes"][0].as_u64().map(|number| format!(" AADSTS{number}"))).collect()
}

fn advice(service: Service, code: u16) -> &'static str {
    match (service, code) {
        (_, 300..=399) => "; redirects are not followed",
        (Service::Imds, 400) => "; is the identity assigned to the hub's nodes?",
        (Service::Entra, 400 | 401) => {
            "; does a federated credential match the account's issuer, subject and audience?"
        }
        (Service::Registry, 401 | 403) => {
            "; has the identity AcrPull, or on a registry with ABAC Container Registry Repository Reader, and does the \
             registry need acr_pull.registry_audience_for?"
        }
        _ => "",
    }
}
