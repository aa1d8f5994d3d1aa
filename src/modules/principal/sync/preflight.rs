//! What must hold on the hub before a session may sync.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kube::Client;
use tokio::{sync::Semaphore, time::timeout};

use super::Routing;
use crate::{
    api::AgentMode,
    k8s::{
        error::CallError,
        object::{Key, Object, set},
        object_api::{ObjectApi, resource},
    },
    link::{
        argocd::{Kind, Mapping, Stores},
        unique_id,
    },
    modules::principal::{Config, directory::DeclaredAgent},
    util::single_flight::{CachedError, SingleFlightCache},
};

/// The ConfigMap with the principal's UID. Agents take a new UID to mean a new hub, so upstream's is kept.
pub const IDENTITY_CONFIG_MAP: &str = "argocd-agent-principal-identity";
const IDENTITY_KEY: &str = "principal-uid";
/// How many sessions create what they need at once. A whole fleet's requests would overflow the API server's queues.
const MAX_CONCURRENT_SETUPS: usize = 32;

/// Checks that this replica is current, and creates what a session needs.
pub struct Preflight {
    stores: Arc<Stores>,
    routing: Arc<Routing>,
    namespaces: ObjectApi,
    argocd_enabled: bool,
    mapping: Mapping,
    /// The labels of agents' namespaces. `None` if flagship does not create those.
    namespace_labels: Option<BTreeMap<String, String>>,
    hub_probe: SingleFlightCache<(), ()>,
    setups: Semaphore,
}

impl Preflight {
    pub fn new(config: &Config, client: &Client, stores: &Arc<Stores>, routing: &Arc<Routing>) -> Self {
        Self {
            stores: stores.clone(),
            routing: routing.clone(),
            namespaces: ObjectApi::new(client, resource("v1", "Namespace")),
            argocd_enabled: config.argocd_enabled,
            mapping: config.mapping,
            namespace_labels: config.create_namespaces.then(|| config.namespace_labels.clone()),
            hub_probe: SingleFlightCache::default(),
            setups: Semaphore::new(MAX_CONCURRENT_SETUPS),
        }
    }

    /// Returns the principal's UID once the agent may sync.
    pub async fn prepare(&self, agent: &DeclaredAgent, catch_up_timeout: Duration) -> Result<String, CallError> {
        if !self.argocd_enabled {
            return Err(CallError::refused("the hub syncs nothing, as principal.argocd_enabled is false"));
        }
        self.catch_up(catch_up_timeout).await?;
        let is_busy = |_| CallError::pending("the principal is preparing other agents' sessions");
        let _permit = timeout(catch_up_timeout, self.setups.acquire()).await.map_err(is_busy)?;
        self.create_namespace(agent).await?;
        self.principal_uid().await
    }

    /// Waits for the stores to be current. The agent may come from a replica that knows more, and old state would
    /// revive deleted Applications and their syncs.
    async fn catch_up(&self, catch_up_timeout: Duration) -> Result<(), CallError> {
        let synced = join_all(Kind::ALL.map(|kind| self.stores.of(kind).synced(|_| ())));
        drop(timeout(catch_up_timeout, synced).await);
        if let Some(waiting_for) = self.stores.waiting_for(&Kind::ALL) {
            return Err(CallError::pending(format!("the principal is waiting for {waiting_for}")));
        }
        self.probe_hub().await?;
        let caught_up = join_all(Kind::ALL.map(|kind| self.stores.of(kind).caught_up()));
        match timeout(catch_up_timeout, caught_up).await {
            Ok(_) => Ok(()),
            Err(_) => Err(CallError::pending("the principal is catching up with the hub")),
        }
    }

    /// Waits for an answer from the hub, since a watch may not have noticed yet that it is away. Agents that connect
    /// together share one request.
    async fn probe_hub(&self) -> Result<(), CallError> {
        let (api, key) = (self.stores.config_maps.api().clone(), self.identity_key());
        let probe = async move {
            api.fetch(&key).await.map(drop).map_err(|error| CachedError::new(error.to_string(), Duration::ZERO))
        };
        let flight = self.hub_probe.join((), |(), _| false, |_| probe);
        flight.outcome.await.map_err(|error| CallError::pending(error.message))
    }

    async fn create_namespace(&self, agent: &DeclaredAgent) -> Result<(), CallError> {
        let is_needed = self.mapping == Mapping::Namespace || agent.mode == AgentMode::Autonomous;
        if self.namespace_labels.is_none() || !is_needed || !self.routing.allows(&agent.name) {
            return Ok(());
        }
        let key = Key::new("", &agent.name);
        let mut namespace = key.blank();
        namespace.metadata.labels = self.namespace_labels.clone();
        self.namespaces.write(&key, |existing| Ok(existing.is_none().then(|| namespace.clone()))).await.map(drop)
    }

    async fn principal_uid(&self) -> Result<String, CallError> {
        let uid_in = |identity: &Object| identity.data["data"][IDENTITY_KEY].as_str().unwrap_or_default().to_owned();
        let give_uid = |identity: &mut Object| {
            if uid_in(identity).is_empty() {
                set(&mut identity.data, &["data", IDENTITY_KEY], unique_id());
            }
        };
        let identity = self.stores.config_maps.api().ensure(&self.identity_key(), give_uid).await?;
        Ok(uid_in(&identity))
    }

    fn identity_key(&self) -> Key {
        self.routing.in_argocd_namespace(IDENTITY_CONFIG_MAP)
    }
}
