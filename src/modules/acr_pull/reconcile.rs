//! Reconciling one binding. Whatever fails, a Secret that exists stays.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Reconciler,
    azure::Password,
    binding::{self, BindingKey, Version},
    error::{ProvideError, UnusableBinding},
    pull_secret,
};
use crate::{
    api::keys::ACR_FINALIZER,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::{RequeueAfter, until},
    },
    runtime::metrics::Series,
};

/// How long a reconcile waits for Azure, so that deletions never queue behind an outage.
const AZURE_WAIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon a binding that is still waiting for Azure looks again.
const PENDING_INTERVAL: Duration = Duration::from_millis(500);
/// Added to the end of a cached failure, so that the next reconcile does not come just before it.
const RETRY_MARGIN: Duration = Duration::from_millis(50);

impl Reconciler {
    pub async fn reconcile(&self, version: Version, binding: Arc<Object>) -> Result<RequeueAfter, CallError> {
        let id = BindingKey { version, key: binding.key() };
        let was_pending = self.pending.lock().remove(&id);
        let bindings = self.bindings(version).store().api();
        let Some(binding) = bindings.edit(&id.key, |binding| binding.set_finalizer(ACR_FINALIZER, true)).await? else {
            return Ok(None);
        };
        if binding.is_terminating() {
            self.forget(&id);
            return self.finalize(version, &binding).await.map(|()| None);
        }

        let outcome = self.provide(version, &binding, was_pending).await;
        let error = outcome.as_ref().err().map(ToString::to_string);
        let next = match outcome {
            Ok(due) => Ok(Some(until(due))),
            Err(ProvideError::Pending) => {
                self.pending.lock().insert(id);
                return Ok(Some(PENDING_INTERVAL));
            }
            Err(ProvideError::Unusable(_)) => Ok(None),
            Err(ProvideError::Azure(error)) => {
                Ok(Some(error.retry_at.saturating_duration_since(Instant::now()) + RETRY_MARGIN))
            }
            Err(ProvideError::Cluster(error)) => Err(error),
        };
        self.report(&id, &binding, error).await.and(next)
    }

    /// Cleans up after a binding that is being deleted, and releases it.
    async fn finalize(&self, version: Version, binding: &Object) -> Result<(), CallError> {
        if !binding.has_finalizer(ACR_FINALIZER) {
            return Ok(());
        }
        self.clean_up(version, binding, None).await?;
        let release = |current: &mut Object| {
            if current.metadata.uid == binding.metadata.uid {
                current.set_finalizer(ACR_FINALIZER, false);
            }
        };
        self.bindings(version).store().api().edit(&binding.key(), release).await.map(drop)
    }

    fn secret_key(version: Version, binding: &Object) -> Key {
        let Key { namespace, name } = binding.key();
        Key { namespace, name: pull_secret::name(version, &name) }
    }

    /// Makes the Secret current and attaches it. Returns when its password is due.
    async fn provide(&self, version: Version, binding: &Object, was_pending: bool) -> Result<Timestamp, ProvideError> {
        let key = Self::secret_key(version, binding);
        let config = &self.azure.config;
        let mut secret = self.secrets.get(&key);
        // Old releases of msi-acrpull did not label their Secrets, and anybody can remove a label.
        if secret.is_none()
            && !was_pending
            && (version == Version::V1Beta1 || !binding.text("/status/tokenExpirationTime").is_empty())
        {
            secret = self.secrets.api().fetch(&key).await?;
        }
        let foreign =
            || CallError::refused(format!("Secret {key} exists and is not this binding's; delete or rename it"));
        if secret.as_ref().is_some_and(|secret| !pull_secret::is_owned_by(secret, binding)) {
            return Err(foreign().into());
        }
        let account = |name: &str| {
            self.accounts
                .get(&Key::new(&key.namespace, name))
                .ok_or_else(|| UnusableBinding::NoAccount(name.to_owned()))
        };
        if secret.is_some() {
            self.clean_up(version, binding, Some(binding::account_name(binding))).await?;
        }
        let desired = binding::read(version, binding, &self.cluster.name, config, account)?;
        config.permits(&self.cluster, &key.namespace, &desired.request)?;
        let account = account(binding::account_name(binding))?;

        let due = |password: &Password| pull_secret::due(version, password, config.rotation_fraction);
        let is_fresh = |password: &Password| Timestamp::now() < due(password);
        let held = secret.as_ref().and_then(|secret| pull_secret::password(secret, &desired));
        if held.is_some() {
            // Drift on the account is repaired even while Azure is down.
            self.attach(&account, &key.name, true).await?;
        }
        let (password, is_new) = match held.filter(is_fresh) {
            Some(held) => (held, false),
            None => {
                let answer = self.azure.password(&desired.request, &self.cluster.client, is_fresh);
                (answer.within(AZURE_WAIT_TIMEOUT).await.ok_or(ProvideError::Pending)??, true)
            }
        };
        let decide = |current: Option<&Object>| {
            let mut secret = current.cloned().unwrap_or_else(|| key.blank());
            match current {
                Some(current) if !pull_secret::is_owned_by(current, binding) => return Err(foreign()),
                Some(_) if !is_new => pull_secret::adopt(&mut secret, binding, &desired, &password),
                _ => pull_secret::fill(&mut secret, version, binding, &desired, &password),
            }
            Ok(Some(secret))
        };
        self.secrets.api().write(&key, decide).await?;
        self.attach(&account, &key.name, true).await?;
        if secret.is_none() {
            let message = format!("created the pull secret {}", key.name);
            self.bindings(version).events().inform(binding, "SecretCreated", &message).await;
        }
        Ok(due(&password))
    }

    /// Adds a Secret to an account's `imagePullSecrets`, or removes it.
    async fn attach(&self, account: &Object, secret: &str, is_wanted: bool) -> Result<(), CallError> {
        let key = account.key();
        if self.accounts.get(&key).is_some_and(|account| pull_secret::is_attached(&account, secret) != is_wanted) {
            let mut hasher = DefaultHasher::new();
            key.hash(&mut hasher);
            let _turn = self.account_locks[hasher.finish() as usize % self.account_locks.len()].lock().await;
            self.accounts.api().edit(&key, |account| pull_secret::set_attached(account, secret, is_wanted)).await?;
        }
        Ok(())
    }

    /// Detaches and deletes what the binding has, but for its own Secret on the account `kept`. Needs nothing of Azure.
    async fn clean_up(&self, version: Version, binding: &Object, kept: Option<&str>) -> Result<(), CallError> {
        let key = Self::secret_key(version, binding);
        let mut owned: Vec<Arc<Object>> = self.secrets.in_namespace(&key.namespace);
        owned.retain(|secret| pull_secret::is_owned_by(secret, binding));
        let mut names: Vec<String> = owned.iter().map(|secret| secret.key().name).collect();
        if !names.contains(&key.name) {
            // It may have been collected already, or lack its label. A foreign one is not ours to detach.
            let secret = self.secrets.api().fetch(&key).await?;
            if secret.as_ref().is_none_or(|secret| pull_secret::is_owned_by(secret, binding)) {
                names.push(key.name.clone());
                owned.extend(secret);
            }
        }
        for account in self.accounts.in_namespace(&key.namespace) {
            let is_kept = |name: &String| *name == key.name && account.metadata.name.as_deref() == kept;
            for name in names.iter().filter(|name| pull_secret::is_attached(&account, name) && !is_kept(name)) {
                self.attach(&account, name, false).await?;
            }
        }
        for secret in owned.iter().filter(|secret| kept.is_none() || secret.key() != key) {
            self.secrets.api().delete(secret).await?;
        }
        Ok(())
    }

    /// Writes the Secret's times and the error to the status, if they are news.
    async fn report(&self, id: &BindingKey, binding: &Object, error: Option<String>) -> Result<(), CallError> {
        let BindingKey { version, key } = id;
        let bindings = self.bindings(*version);
        let secret = self
            .secrets
            .get(&Self::secret_key(*version, binding))
            .filter(|secret| pull_secret::is_owned_by(secret, binding));
        let mut status = json!({"error": error});
        if let Some((issued, expires)) = secret.and_then(|secret| pull_secret::times(&secret)) {
            status["lastTokenRefreshTime"] = format!("{issued:.0}").into();
            status["tokenExpirationTime"] = format!("{expires:.0}").into();
            let labels = [
                ("cluster", &*self.cluster.name),
                ("namespace", &key.namespace),
                ("secret", &pull_secret::name(*version, &key.name)),
            ];
            let series =
                Series::new("flagship_acr_token_expiry_timestamp_seconds", &labels, expires.as_second() as f64);
            self.expiries.lock().insert(id.clone(), series);
        }
        if error.is_some() {
            metrics::counter!("flagship_acr_failures_total").increment(1);
        }
        let is_news = |(field, value): (&String, &Value)| {
            binding.text(&format!("/status/{field}")) != value.as_str().unwrap_or_default()
        };
        if status.as_object().is_some_and(|fields| fields.iter().any(is_news)) {
            match bindings.store().api().patch_status(binding, status).await {
                // The watch is about to deliver the newer state, which gets its own turn.
                Err(stale) if stale.is_stale() => return Ok(()),
                patched => patched?,
            };
            if let Some(error) = error {
                bindings.events().warn(binding, "Failed", &error).await;
            }
        }
        Ok(())
    }
}
