//! Trying a new token in the very way that the hub is going to use it.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::POLL_INTERVAL;
use crate::{
    cli::commands::request_json,
    k8s::{
        client::{client_over_transport, transport_from_secret},
        error::{CALL_TIMEOUT, CallError},
        kubeconfig::embedded::secret_data,
        object::Object,
    },
    members::impersonation,
    net::transport::Transport,
};

/// How long a member's authorizer may take to see new bindings.
const RBAC_DELAY: Duration = Duration::from_secs(10);
const REMEDY: &str = "a proxy in front of a cluster, such as Rancher's, Teleport's or GKE's DNS endpoint, may refuse \
                      ServiceAccount tokens; give the cluster's own address with --server, or use --agent";

pub struct Proof<'a> {
    server: &'a str,
    transport: std::sync::Arc<dyn Transport>,
}

impl<'a> Proof<'a> {
    /// `secret` is the member's Secret as it would be on the hub.
    pub fn new(server: &'a str, secret: &Object) -> anyhow::Result<Self> {
        Ok(Self { server, transport: transport_from_secret(Some(server), &secret_data(secret))? })
    }

    /// Checks that the server knows the token, whatever rights that has yet.
    pub async fn authenticates(&self) -> anyhow::Result<()> {
        match self.read_kube_system().await {
            Err(error) if !error.is_forbidden() => Err(self.unusable(&error)),
            _ => Ok(()),
        }
    }

    /// Checks that the token reaches the cluster with this UID, and may impersonate there.
    pub async fn works(&self, cluster_uid: &str) -> anyhow::Result<()> {
        let deadline = Instant::now() + RBAC_DELAY;
        let seen = loop {
            match self.read_kube_system().await {
                Ok(namespace) => break namespace,
                Err(error) if error.is_forbidden() && Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                Err(error) => return Err(self.unusable(&error)),
            }
        };
        let server = self.server;
        ensure!(seen["metadata"]["uid"] == cluster_uid, "{server} leads to another cluster; correct --server");
        loop {
            let refusal = tokio::time::timeout(CALL_TIMEOUT, impersonation::refusal(&*self.transport)).await;
            match refusal.with_context(|| format!("{server} does not answer"))?? {
                None => return Ok(()),
                Some(refusal) if Instant::now() >= deadline => {
                    bail!("its new token cannot impersonate at {server} ({refusal}); {REMEDY}")
                }
                Some(_) => sleep(POLL_INTERVAL).await,
            }
        }
    }

    async fn read_kube_system(&self) -> Result<Value, CallError> {
        request_json(&client_over_transport(self.transport.clone()), "/api/v1/namespaces/kube-system", None, None).await
    }

    fn unusable(&self, error: &CallError) -> anyhow::Error {
        let cause = if error.code() == Some(401) { "Unauthorized".to_owned() } else { error.to_string() };
        anyhow!("its new token does not work at {} ({cause}); {REMEDY}", self.server)
    }
}
