//! Building kube clients, for the hub and for any other cluster.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Context;
use http::{HeaderValue, header::USER_AGENT};
use k8s_openapi::ByteString;
use kube::{
    Client,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use super::{
    error::CALL_TIMEOUT,
    kubeconfig::{embedded, login::own_cluster},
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
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("flagship"));
        send(request.map(Body::new))
    });
    Client::new(service, "default")
}

/// A client that acts as flagship's account on a member, from that member's Secret.
pub fn client_from_secret(server: Option<&str>, data: &BTreeMap<String, ByteString>) -> Result<Client, TransportError> {
    let (endpoint, credential) = embedded::from_secret(server, data)?;
    Ok(client_over_transport(Arc::new(Direct::new(endpoint, Arc::new(credential), Arc::default()))))
}

fn client_over_transport(transport: Arc<dyn Transport>) -> Client {
    client_over(move |request| {
        let transport = transport.clone();
        async move { transport.send(request).await }
    })
}

/// A client from a kubeconfig, or else for the cluster that this process belongs to. `key` is the setting that chose
/// `kubeconfig`.
pub async fn client_from_path(kubeconfig: Option<&Path>, key: &str) -> anyhow::Result<Client> {
    own_client(&client_config(kubeconfig, key).await?, kubeconfig)
}

/// The client for the cluster that this process belongs to. `config` is what [`client_config`] made of `kubeconfig`.
///
/// It pings its connections, since a watch on one that has fallen silent looks like a cluster in which nothing changes.
pub fn own_client(config: &kube::Config, kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    let dial = DialConfig { denied_networks: Vec::new(), ..DialConfig::default() };
    match own_cluster(kubeconfig, dial) {
        Ok(transport) => Ok(client_over_transport(transport)),
        // kube takes some kubeconfigs that are refused for members, such as one for plain HTTP.
        Err(error) => {
            tracing::warn!(%error, "connections to this cluster get no pings, so a silent one may go unnoticed");
            Client::try_from(config.clone()).context("cannot build a client from the kubeconfig")
        }
    }
}

pub async fn client_config(kubeconfig: Option<&Path>, key: &str) -> anyhow::Result<kube::Config> {
    let mut config = match kubeconfig {
        Some(path) => config_from_kubeconfig(Kubeconfig::read_from(path))
            .await
            .with_context(|| format!("cannot use {key} {}", path.display()))?,
        None => match kube::Config::incluster() {
            Ok(in_cluster) => in_cluster,
            Err(_) => config_from_kubeconfig(Kubeconfig::read())
                .await
                .with_context(|| format!("not in a cluster, and the usual kubeconfig is unusable; set {key}"))?,
        },
    };
    // Callers have their own deadlines and retries; hidden ones would eat into those.
    config.default_retry = false;
    config.connect_timeout = Some(CALL_TIMEOUT);
    Ok(config)
}

pub async fn config_from_kubeconfig(read: Result<Kubeconfig, KubeconfigError>) -> anyhow::Result<kube::Config> {
    let kubeconfig = read.map_err(kubeconfig_problem)?;
    let names_a_proxy = kubeconfig
        .clusters
        .iter()
        .any(|named| named.cluster.as_ref().is_some_and(|cluster| cluster.proxy_url.is_some()));
    let options = KubeConfigOptions::default();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(kubeconfig_problem)?;
    // As in kubectl, HTTPS_PROXY is not for loopback.
    let is_loopback = matches!(config.cluster_url.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    config.proxy_url.take_if(|_| is_loopback && !names_a_proxy);
    Ok(config)
}

/// Describes a kubeconfig error without the parser's excerpt of the file, which could hold a credential.
fn kubeconfig_problem(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(_) => anyhow::anyhow!("it is not a valid kubeconfig; `kubectl config view` shows why"),
        other => anyhow::anyhow!("{other}"),
    }
}
