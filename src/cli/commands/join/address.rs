//! The address at which the hub is to reach a member, and whom it is to trust there.

use anyhow::{Context, bail};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::Join;
use crate::{
    api::keys::JOINED,
    cli::commands::ContextClient,
    k8s::{
        kubeconfig::{
            embedded::{read_secret, secret_data},
            model::Cluster,
        },
        object::{Key, Object, ObjectExt},
    },
    net::{
        dial::{Dialer, Protocol},
        endpoint::Endpoint,
        error::{Reason, TransportError},
        tls::{self, Trust},
    },
};

pub struct Address {
    /// Has nothing in it that only this machine has.
    pub cluster: Cluster,
    /// False for an address that only the hub may be able to reach.
    pub answers_here: bool,
}

impl Join<'_> {
    /// The address of the member's context, unless another has been given. `secret` is the one that an earlier
    /// `join` stored. Nothing is written.
    pub(super) async fn address(&self, member: &ContextClient, secret: Option<&Object>) -> anyhow::Result<Address> {
        let mut own = Cluster { extensions: Vec::new(), ..member.endpoint.embedded()? };
        if !own.server.contains("://") {
            own.server.insert_str(0, if own.is_plain_http() { "http://" } else { "https://" });
        }
        // Somebody who gave --server the first time need not repeat it.
        let joined = self.existing().filter(|existing| existing.object.annotation(JOINED).is_some());
        let earlier = joined.and_then(|joined| joined.cluster.spec.server.as_ref()).filter(|server| !server.is_empty());
        let drops_proxy = self.options.server.is_some() && !own.proxy_url.is_empty();
        let chosen = self.options.server.as_ref().or(earlier);
        let Some(server) = chosen.filter(|&server| *server != own.server || drops_proxy) else {
            Endpoint::for_member(&own).context("the hub cannot use its context's address; give --server or --agent")?;
            return Ok(Address { cluster: own, answers_here: true });
        };

        // The proxy was the way to the other address.
        let moved = Cluster { server: server.clone(), proxy_url: String::new(), ..own };
        let endpoint = Endpoint::for_member(&moved).context("--server is unusable")?;
        // A context that goes through Rancher or Teleport has their CA, and not the cluster's.
        let verified_by = |ca: &str| Cluster {
            server: server.clone(),
            certificate_authority_data: BASE64_STANDARD.encode(ca),
            ..Cluster::default()
        };
        let own_ca = own_ca(member).await;
        let candidates = [Some(moved.clone()), own_ca.as_deref().map(verified_by), Some(verified_by(""))];
        let mut first_failure = None;
        for cluster in candidates.into_iter().flatten() {
            match shake_hands(&cluster).await {
                Ok(()) => return Ok(Address { cluster, answers_here: true }),
                Err(failure) if failure.reason == Reason::Unreachable => {
                    let guess = own_ca.as_deref().filter(|ca| !trusts(&endpoint, ca)).map_or(moved, verified_by);
                    return self.unreached(guess, secret, &failure);
                }
                Err(failure) => _ = first_failure.get_or_insert(failure),
            }
        }
        let failure = first_failure.map(|failure| failure.message).unwrap_or_default();
        bail!("{server} is not this cluster's address, so nothing was changed: {failure}")
    }

    /// Accepts an address that does not answer here, unless that would replace one which works. If it is the one that
    /// works, whom the hub trusts there stays too.
    fn unreached(&self, guess: Cluster, secret: Option<&Object>, failure: &TransportError) -> anyhow::Result<Address> {
        let Some(working) = self.existing().filter(|existing| existing.readiness().is_ready) else {
            return Ok(Address { cluster: guess, answers_here: false });
        };
        if working.cluster.spec.server.as_ref() != Some(&guess.server) {
            bail!(
                "it works as it is, and the new address does not answer from here, so nothing was changed; if only the \
                 hub can reach that, set spec.server with `kubectl edit membercluster {}`: {failure}",
                self.name
            );
        }
        let stored = secret.and_then(|secret| read_secret(Some(&guess.server), &secret_data(secret)).ok());
        Ok(Address { cluster: stored.map_or(guess, |(cluster, _)| cluster), answers_here: false })
    }
}

/// Whether a context's entry is for the cluster whose own CA is `ca`, and not for a proxy in front of it.
fn trusts(endpoint: &Endpoint, ca: &str) -> bool {
    let own = tls::certificates(ca.as_bytes()).unwrap_or_default();
    match &endpoint.trust {
        Trust::Roots(roots) => own.iter().any(|certificate| roots.contains(certificate)),
        other => *other == Trust::Anyone,
    }
}

/// The CA that the cluster gives its pods for its API server.
async fn own_ca(member: &ContextClient) -> Option<String> {
    let published = member.api("v1", "ConfigMap").fetch(&Key::new("kube-system", "kube-root-ca.crt")).await.ok()??;
    Some(published.text("/data/ca.crt").to_owned())
}

/// Connects without sending any credential.
async fn shake_hands(cluster: &Cluster) -> Result<(), TransportError> {
    let dialer = Dialer { endpoint: Endpoint::for_member(cluster)?, certificate: None, config: Default::default() };
    dialer.dial(Protocol::Http1).await.map(drop)
}
