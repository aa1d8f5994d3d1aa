//! The address at which the hub is to reach a member, and whom it is to trust there.

use anyhow::{Context, bail};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::Join;
use crate::{
    api::keys::JOINED,
    cli::commands::ContextClient,
    k8s::{
        kubeconfig::model::Cluster,
        object::{Key, ObjectExt},
    },
    net::{
        dial::{Dialer, Protocol},
        endpoint::Endpoint,
        error::{Reason, TransportError},
    },
};

pub struct Address {
    /// Has nothing in it that only this machine has.
    pub cluster: Cluster,
    /// False for an address that only the hub may be able to reach.
    pub answers_here: bool,
}

impl Join<'_> {
    /// The address of the member's context, unless another has been given. Nothing is written.
    pub(super) async fn address(&self, member: &ContextClient) -> anyhow::Result<Address> {
        let mut own = Cluster { extensions: Vec::new(), ..member.endpoint.embedded()? };
        if !own.server.contains("://") {
            own.server.insert_str(0, if own.is_plain_http() { "http://" } else { "https://" });
        }
        // Somebody who gave --server the first time need not repeat it.
        let joined = self.existing().filter(|existing| existing.object.annotation(JOINED).is_some());
        let earlier = joined.and_then(|joined| joined.cluster.spec.server.as_ref()).filter(|server| !server.is_empty());
        let Some(server) = self.options.server.as_ref().or(earlier).filter(|&server| *server != own.server) else {
            Endpoint::for_member(&own).context("the hub cannot use its context's address; give --server or --agent")?;
            return Ok(Address { cluster: own, answers_here: true });
        };

        // The proxy was the way to the other address.
        let moved = Cluster { server: server.clone(), proxy_url: String::new(), ..own };
        Endpoint::for_member(&moved).context("--server is unusable")?;
        // A context that goes through Rancher or Teleport has their CA, and not the cluster's.
        let verified_by =
            |ca: String| Cluster { server: server.clone(), certificate_authority_data: ca, ..Cluster::default() };
        let candidates = [Some(moved.clone()), own_ca(member).await.map(verified_by), Some(verified_by(String::new()))];
        let mut first_failure = None;
        for cluster in candidates.into_iter().flatten() {
            match shake_hands(&cluster).await {
                Ok(()) => return Ok(Address { cluster, answers_here: true }),
                Err(failure) if failure.reason == Reason::Unreachable => return self.unreached(moved, &failure),
                Err(failure) => _ = first_failure.get_or_insert(failure),
            }
        }
        let failure = first_failure.map(|failure| failure.message).unwrap_or_default();
        bail!("{server} is not this cluster's address, so nothing was changed: {failure}")
    }

    /// Accepts an address that does not answer here, unless that would replace one which works.
    fn unreached(&self, cluster: Cluster, failure: &TransportError) -> anyhow::Result<Address> {
        let working = self.existing().filter(|existing| existing.readiness().is_ready);
        if working.is_some_and(|working| working.cluster.spec.server.as_ref() != Some(&cluster.server)) {
            bail!(
                "it works as it is, and the new address does not answer from here, so nothing was changed; if only the \
                 hub can reach that, set spec.server with `kubectl edit membercluster {}`: {failure}",
                self.name
            );
        }
        Ok(Address { cluster, answers_here: false })
    }
}

/// The CA that the cluster gives its pods for its API server, in base64.
async fn own_ca(member: &ContextClient) -> Option<String> {
    let published = member.api("v1", "ConfigMap").fetch(&Key::new("kube-system", "kube-root-ca.crt")).await.ok()??;
    Some(BASE64_STANDARD.encode(published.text("/data/ca.crt")))
}

/// Connects without sending any credential.
async fn shake_hands(cluster: &Cluster) -> Result<(), TransportError> {
    let dialer = Dialer { endpoint: Endpoint::for_member(cluster)?, certificate: None, config: Default::default() };
    dialer.dial(Protocol::Http1).await.map(drop)
}
