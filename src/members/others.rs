//! The registry's ways of connecting, for servers that are not in it.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Context;
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use k8s_openapi::ByteString;
use kube::config::Kubeconfig;
use rustls::sign::CertifiedKey;
use serde_json::json;

use super::{
    Config, Failure, Io, Link, Transport,
    dial::{Dialer, Protocol},
    direct::Direct,
    endpoint::{Credential, Endpoint, host},
    from_kubeconfig::transport_for,
    read_kubeconfig,
};
use crate::tls::Trust;

const ACCOUNT_FILES: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

fn unusable() -> Failure {
    Failure::new("InvalidServer", "its address is neither a DNS name nor an IP address")
}

/// A client that acts as flagship's account on a member, from that member's Secret.
pub fn client_from_secret(server: Option<&str>, data: &BTreeMap<String, ByteString>) -> Result<kube::Client, Failure> {
    let (endpoint, credential) = super::endpoint::from_secret(server, data)?;
    Ok(Link::new(String::new(), Box::new(Direct::new(endpoint, Arc::new(credential), Arc::default()))).client())
}

/// A pool of connections to `address`, whose certificate must be for `name`.
pub fn mutual_tls(
    address: &str,
    name: &'static str,
    trust: Trust,
    certificate: Arc<CertifiedKey>,
    config: &Arc<Config>,
) -> Result<Arc<dyn Transport>, Failure> {
    let server = format!("https://{address}").parse().map_err(|_| unusable())?;
    let endpoint = Endpoint { server, tls_name: name.try_into().map_err(|_| unusable())?, trust, proxy: None };
    let credential = Credential { certificate: Some(certificate), ..Credential::default() };
    Ok(Arc::new(Direct::new(endpoint, Arc::new(credential), config.clone())))
}

/// One connection to an address of the operator's own choice. HTTPS goes through `HTTPS_PROXY`, unless `NO_PROXY` says
/// otherwise or the host is `localhost` or a loopback address.
pub async fn connect(
    url: &Uri,
    trust: &Trust,
    certificate: Option<Arc<CertifiedKey>>,
    protocol: Protocol,
) -> Result<Box<dyn Io>, Failure> {
    let is_proxied = url.scheme_str() == Some("https") && !super::endpoint::is_loopback(url);
    let proxy = Matcher::from_env().intercept(url).filter(|_| is_proxied);
    let tls_name = host(url).to_owned().try_into().map_err(|_| unusable())?;
    let endpoint = Endpoint { server: url.clone(), tls_name, trust: trust.clone(), proxy };
    let config = Arc::new(Config { denied_networks: Vec::new(), ..Config::default() });
    Ok(Dialer { endpoint, certificate, config }.dial(protocol).await?.0)
}

/// The API server of `kubeconfig`'s current context, or else of the cluster that this process runs in.
pub fn own_cluster(kubeconfig: Option<&Path>) -> anyhow::Result<Arc<dyn Transport>> {
    let service = std::env::var("KUBERNETES_SERVICE_HOST").ok().zip(std::env::var("KUBERNETES_SERVICE_PORT").ok());
    let (kubeconfig, is_in_cluster) = match service.filter(|_| kubeconfig.is_none()) {
        Some((host, port)) => (in_cluster(&host, &port)?, true),
        None => (read_kubeconfig(kubeconfig)?, false),
    };
    let context = kubeconfig.current_context.as_deref().context("the kubeconfig needs a current-context")?;
    Ok(transport_for(&kubeconfig, context, !is_in_cluster)?)
}

fn in_cluster(host: &str, port: &str) -> serde_json::Result<Kubeconfig> {
    let server = if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
    serde_json::from_value(json!({
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "clusters": [{"name": "own", "cluster": {"server": server, "certificate-authority": format!("{ACCOUNT_FILES}/ca.crt")}}],
        "users": [{"name": "own", "user": {"tokenFile": format!("{ACCOUNT_FILES}/token")}}],
    }))
}
