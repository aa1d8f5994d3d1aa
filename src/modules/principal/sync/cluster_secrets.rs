//! The Secrets by which Argo CD's UI and ApplicationSets know each agent's cluster.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;

use super::ApplicationsByAgent;
use crate::{
    api::{
        AgentMode,
        keys::{ARGOCD_AGENT_NAME, ARGOCD_SECRET_TYPE, ARGOCD_SKIP_RECONCILE, KEPT_LABELS, MANAGED_BY},
    },
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
    },
    link::argocd::Stores,
    modules::principal::{
        Config,
        auth::Tokens,
        config::default_resource_proxy_url,
        directory::{Declaration, DeclaredAgent, Directory, agent_status, is_ours},
    },
    runtime::certificates::shared_ca::SharedCa,
};

/// Keeps a cluster Secret for each agent that a MemberCluster declares.
pub struct ClusterSecrets {
    stores: Arc<Stores>,
    index: Arc<ApplicationsByAgent>,
    directory: Arc<Directory>,
    /// The resource proxy's URL if the config gives none.
    default_url: String,
    /// The issuer of tokens for the resource proxy, if that is on.
    tokens: Option<Arc<Tokens>>,
    /// The CA of the resource proxy, if that is on and has no certificate file.
    ca: Option<Arc<SharedCa>>,
}

impl ClusterSecrets {
    pub fn new(
        config: &Config,
        hub_namespace: &str,
        stores: &Arc<Stores>,
        index: &Arc<ApplicationsByAgent>,
        directory: &Arc<Directory>,
        tokens: &Arc<Tokens>,
        resource_proxy_ca: &Arc<SharedCa>,
    ) -> Self {
        let has_proxy = config.resource_proxy.listen.is_some();
        Self {
            stores: stores.clone(),
            index: index.clone(),
            directory: directory.clone(),
            default_url: default_resource_proxy_url(hub_namespace),
            tokens: has_proxy.then(|| tokens.clone()),
            ca: (has_proxy && config.resource_proxy.tls.cert_file.is_none()).then(|| resource_proxy_ca.clone()),
        }
    }

    pub async fn reconcile(&self, name: &str) -> Result<(), CallError> {
        let key = self.directory.own_cluster_secret(name);
        match self.directory.declaration(name) {
            Declaration::Agent(agent) if self.directory.foreign_cluster_secret(name).is_none() => {
                self.write(&key, &agent).await
            }
            Declaration::Unreadable => Ok(()),
            Declaration::Agent(_) | Declaration::NoAgent => match self.stores.secrets.get(&key) {
                Some(secret) if is_ours(&secret) => self.stores.secrets.api().delete(&secret).await,
                _ => Ok(()),
            },
        }
    }

    /// A value that changes whenever the key or the CA does, and with them every Secret.
    pub fn credentials_fingerprint(&self) -> Option<String> {
        self.argocd_config(&DeclaredAgent { name: String::new(), mode: AgentMode::Managed, uid: String::new() }).ok()
    }

    async fn write(&self, key: &Key, agent: &DeclaredAgent) -> Result<(), CallError> {
        let has_synced = self.directory.member(&agent.name).is_some_and(|member| agent_status(&member).argocd);
        let config = self.argocd_config(agent)?;
        let server = self.server(&agent.name)?;
        let decide = |current: Option<&Object>| match current {
            Some(foreign) if !is_ours(foreign) => Ok(None),
            // One that exists stays although a restore has lost the status: ApplicationSets would delete without it.
            Some(ours) => Ok(Some(self.filled(ours.clone(), &agent.name, &server, &config))),
            None => Ok(has_synced.then(|| self.filled(key.blank(), &agent.name, &server, &config))),
        };
        self.stores.secrets.api().write(key, decide).await.map(drop)
    }

    /// The Secret's `server`. It stays the default one while an Application names that, as adding the live view would
    /// otherwise leave the Application without a destination.
    fn server(&self, agent: &str) -> Result<String, CallError> {
        let stored = self.directory.cluster_server(agent);
        let configured = self.directory.configured_server(agent);
        if stored == configured || !stored.starts_with(&self.default_url) {
            return Ok(configured);
        }
        if let Some(problem) = self.stores.applications.waiting_for() {
            return Err(CallError::pending(format!("waiting for {problem}")));
        }
        let mut apps = self.index.of(agent).into_iter().filter_map(|key| self.stores.applications.get(&key));
        let is_named = apps.any(|app| app.text("/spec/destination/server") == stored);
        Ok(if is_named { stored } else { configured })
    }

    fn filled(&self, mut secret: Object, agent: &str, server: &str, config: &str) -> Object {
        let mut inherited = self.directory.member(agent).map(|member| member.labels().clone()).unwrap_or_default();
        // A label that somebody else has put on the Secret is theirs.
        let ours = secret.annotation(KEPT_LABELS).unwrap_or_default();
        inherited.retain(|key, _| secret.label(key).is_none() || ours.split(',').any(|kept| kept == key));
        inherited.retain(|key, _| ![ARGOCD_SECRET_TYPE, ARGOCD_AGENT_NAME, MANAGED_BY].contains(&key.as_str()));
        secret.keep_labels(&inherited);
        let labels = [(ARGOCD_SECRET_TYPE, "cluster"), (ARGOCD_AGENT_NAME, agent), (MANAGED_BY, "flagship")];
        secret.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        // This keeps the hub's own controller off the cluster.
        secret.set_annotation(ARGOCD_SKIP_RECONCILE, Some("true"));
        secret.set_secret("name", agent);
        secret.set_secret("server", server);
        secret.set_secret("config", config);
        secret
    }

    /// The Secret's `config`, which says how Argo CD logs in to the resource proxy.
    fn argocd_config(&self, agent: &DeclaredAgent) -> Result<String, CallError> {
        let mut config = json!({"tlsClientConfig": {"insecure": false}});
        if let Some(tokens) = &self.tokens {
            let token = tokens.issue_for_live_view(agent).map_err(|error| CallError::pending(error.to_string()))?;
            config["bearerToken"] = token.into();
        }
        if let Some(ca) = &self.ca {
            let ca = ca.current().map_err(|problem| CallError::pending(format!("waiting for {problem}")))?;
            config["tlsClientConfig"]["caData"] = json!(k8s_openapi::ByteString(ca.bundle_pem().into()));
        }
        Ok(config.to_string())
    }
}
