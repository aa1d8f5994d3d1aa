//! Building kube clients, for the hub and for any other cluster.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use http::{HeaderValue, header::USER_AGENT};
use kube::Client;

use super::kubeconfig::{
    embedded::{self, SecretData},
    login::own_cluster,
};
use crate::net::{
    dial::DialConfig,
    direct::Direct,
    error::TransportError,
    kube_http::{Body, Request, Response},
    transport::Transport,
};

/// A client whose requests go through `send`, which adds the server's address and the credential.
pub fn client_over<F>(send: impl Fn(Request) -> F + Send + 'static) -> Client
where
    F: Future<Output = Result<Response, TransportError>> + Send + 'static,
{
    let service = tower::service_fn(move |mut request: http::Request<kube::client::Body>| {
        request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static("flagship"));
        send(request.map(Body::new))
    });
    Client::new(service, "default")
}

pub fn client_over_transport(transport: Arc<dyn Transport>) -> Client {
    client_over(move |request| {
        let transport = transport.clone();
        async move { transport.send(request).await }
    })
}

/// The way to a member that the daemon would take, given that member's Secret.
pub fn transport_from_secret(server: Option<&str>, data: &SecretData) -> Result<Arc<dyn Transport>, TransportError> {
    let (endpoint, credential) = embedded::from_secret(server, data)?;
    Ok(Arc::new(Direct::new(endpoint, Arc::new(credential), Arc::default())))
}

/// The way to the cluster of a kubeconfig, or else to the one that this process runs in. `key` is the setting that
/// chose `kubeconfig`.
pub fn transport_from_path(kubeconfig: Option<&Path>, key: &str) -> anyhow::Result<Arc<dyn Transport>> {
    own_cluster(kubeconfig, DialConfig::unrestricted()).with_context(|| match kubeconfig {
        Some(path) => format!("cannot use {key} {}", path.display()),
        None => format!("not in a cluster, and the usual kubeconfig is unusable; set {key}"),
    })
}

/// Like [`transport_from_path`], as a client.
pub fn client_from_path(kubeconfig: Option<&Path>, key: &str) -> anyhow::Result<Client> {
    transport_from_path(kubeconfig, key).map(client_over_transport)
}
