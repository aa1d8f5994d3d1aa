//! One look at one binding. Whatever fails, a Secret that exists stays.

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
    binding,
    binding::{Item, Version},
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

/// How long a worker waits for Azure, so that deletions never queue behind an outage.
const PATIENCE: Duration = Duration::from_secs(1);

enum Problem {
    /// A change to the binding, the account or the config will bring it back.
    Lasting(String),
    Azure(String, Instant),
    /// Azure has not answered yet.
    Pending,
    Cluster(CallError),
}

impl From<CallError> for Problem {
    fn from(error: CallError) -> Self {
        Self::Cluster(error)
    }
}

impl Reconciler {
    pub async fn reconcile(&self, item: Item) -> Result<RequeueAfter, CallError> {
        let (Item(version, key), bindings) = (&item, self.bindings(item.0));
        let was_pending = self.pending.lock().remove(&item);
        // Before its first list a store reads from the server, which knows nothing of our selector.
        let binding = match bindings.get(key) {
            Some(_) => bindings.api().edit(key, |binding| binding.set_finalizer(ACR_FINALIZER, true)).await?,
            None => None,
        };
        let Some(binding) = binding.clone().filter(|binding| !binding.is_terminating()) else {
            self.expiries.lock().remove(&item);
            if let Some(binding) = binding.filter(|binding| binding.has_finalizer(ACR_FINALIZER)) {
                self.clean_up(*version, &binding, None).await?;
                bindings
                    .api()
                    .edit(key, |it| it.set_finalizer(ACR_FINALIZER, it.metadata.uid != binding.metadata.uid))
                    .await?;
            }
            return Ok(None);
        };

        let (error, next) = match self.provide(*version, &binding, was_pending).await {
            Ok(due) => (None, Ok(Some(until(due)))),
            Err(Problem::Pending) => {
                self.pending.lock().insert(item);
                return Ok(Some(PATIENCE / 2));
            }
            Err(Problem::Lasting(problem)) => (Some(problem), Ok(None)),
            Err(Problem::Azure(problem, retry_at)) => {
                (Some(problem), Ok(Some(retry_at.saturating_duration_since(Instant::now()) + PATIENCE / 20)))
            }
            Err(Problem::Cluster(error)) => (Some(error.to_string()), Err(error)),
        };
        self.report(&item, &binding, error).await.and(next)
    }

    fn secret_key(version: Version, binding: &Object) -> Key {
        let Key { namespace, name } = binding.key();
        Key { namespace, name: pull_secret::name(version, &name) }
    }

    /// Returns when the password is due.
    async fn provide(&self, version: Version, binding: &Object, was_pending: bool) -> Result<Timestamp, Problem> {
        let (key, config) = (Self::secret_key(version, binding), &self.azure.config);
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
                .ok_or_else(|| format!("ServiceAccount {name:?} does not exist"))
        };
        if secret.is_some() {
            self.clean_up(version, binding, Some(binding::account_name(binding))).await?;
        }
        let wanted = binding::read(version, binding, &self.cluster.name, config, account).map_err(Problem::Lasting)?;
        config.permits(&self.cluster, &key.namespace, &wanted.order).map_err(Problem::Lasting)?;
        let account = account(binding::account_name(binding)).map_err(Problem::Lasting)?;

        let due = |password: &Password| pull_secret::due(version, password, config.rotation_fraction);
        let is_fresh = |password: &Password| Timestamp::now() < due(password);
        let held = secret.as_ref().and_then(|secret| pull_secret::password(secret, &wanted));
        if held.is_some() {
            // Drift on the account is repaired even while Azure is down.
            self.attach(&account, &key.name, true).await?;
        }
        let (password, is_new) = match held.filter(is_fresh) {
            Some(held) => (held, false),
            None => {
                let answer = self.azure.password(&wanted.order, &self.cluster.client, is_fresh).within(PATIENCE).await;
                (answer.ok_or(Problem::Pending)?.map_err(|error| Problem::Azure(error.message, error.retry_at))?, true)
            }
        };
        let decide = |current: Option<&Object>| {
            let mut secret = current.cloned().unwrap_or_else(|| key.blank());
            match current {
                Some(current) if !pull_secret::is_owned_by(current, binding) => return Err(foreign()),
                Some(_) if !is_new => pull_secret::adopt(&mut secret, binding, &wanted, &password),
                _ => pull_secret::fill(&mut secret, version, binding, &wanted, &password),
            }
            Ok(Some(secret))
        };
        self.secrets.api().write(&key, decide).await?;
        self.attach(&account, &key.name, true).await?;
        if secret.is_none() {
            self.bindings(version)
                .api()
                .inform(binding, "SecretCreated", &format!("created the pull secret {}", key.name))
                .await;
        }
        Ok(due(&password))
    }

    async fn attach(&self, account: &Object, secret: &str, is_wanted: bool) -> Result<(), CallError> {
        let (key, mut hasher) = (account.key(), DefaultHasher::new());
        if self.accounts.get(&key).is_some_and(|account| pull_secret::is_attached(&account, secret) != is_wanted) {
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

    async fn report(&self, item: &Item, binding: &Object, error: Option<String>) -> Result<(), CallError> {
        let (Item(version, key), bindings) = (item, self.bindings(item.0));
        let secret =
            self.secrets.get(&Self::secret_key(*version, binding)).filter(|it| pull_secret::is_owned_by(it, binding));
        let mut status = json!({"error": error});
        if let Some((issued, expires)) = secret.and_then(|secret| pull_secret::times(&secret)) {
            (status["lastTokenRefreshTime"], status["tokenExpirationTime"]) =
                (format!("{issued:.0}").into(), format!("{expires:.0}").into());
            let labels = [
                ("cluster", &*self.cluster.name),
                ("namespace", &key.namespace),
                ("secret", &pull_secret::name(*version, &key.name)),
            ];
            let series =
                Series::new("flagship_acr_token_expiry_timestamp_seconds", &labels, expires.as_second() as f64);
            self.expiries.lock().insert(item.clone(), series);
        }
        if error.is_some() {
            metrics::counter!("flagship_acr_failures_total").increment(1);
        }
        let is_news = |(field, value): (&String, &Value)| {
            binding.text(&format!("/status/{field}")) != value.as_str().unwrap_or_default()
        };
        if status.as_object().is_some_and(|fields| fields.iter().any(is_news)) {
            match bindings.api().patch_status(binding, status).await {
                // The watch is about to deliver the newer state, which gets its own turn.
                Err(stale) if stale.is_stale() => return Ok(()),
                patched => patched?,
            };
            if let Some(error) = error {
                bindings.api().warn(binding, "Failed", &error).await;
            }
        }
        Ok(())
    }
}
