//! Logging in as a context of a local kubeconfig says, with its files and exec plugins.

use std::{collections::HashMap, path::Path, sync::Arc};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue};
use hyper_util::client::proxy::matcher::Matcher;
use kube::config::{AuthInfo, Kubeconfig};
use serde_json::json;

use super::{embedded, exec_plugin::ExecPlugin, files::read_kubeconfig};
use crate::{
    net::{
        dial::DialConfig,
        direct::{Direct, Login},
        endpoint::{Credential, Endpoint, is_loopback},
        error::{Reason, TransportError},
        kube_http::headers::{IMPERSONATE_GROUP, IMPERSONATE_UID, IMPERSONATE_USER, extra_header},
        transport::Transport,
    },
    util::text::decode_lossy,
};

const ACCOUNT_FILES: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The API server of `kubeconfig`'s current context, or else of the cluster that this process runs in.
pub fn own_cluster(kubeconfig: Option<&Path>, dial: DialConfig) -> anyhow::Result<Arc<dyn Transport>> {
    let service = std::env::var("KUBERNETES_SERVICE_HOST").ok().zip(std::env::var("KUBERNETES_SERVICE_PORT").ok());
    let (kubeconfig, is_in_cluster) = match service.filter(|_| kubeconfig.is_none()) {
        Some((host, port)) => (in_cluster(&host, &port)?, true),
        None => (read_kubeconfig(kubeconfig)?, false),
    };
    let context = kubeconfig.current_context.as_deref().context("the kubeconfig needs a current-context")?;
    let (mut endpoint, login) = read_context(&kubeconfig, context, &mut HashMap::new())?;
    endpoint.proxy.take_if(|_| is_in_cluster);
    Ok(Arc::new(Direct::new(endpoint, login, Arc::new(dial))))
}

fn in_cluster(host: &str, port: &str) -> serde_json::Result<Kubeconfig> {
    let server = if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
    let ca_file = format!("{ACCOUNT_FILES}/ca.crt");
    serde_json::from_value(json!({
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "clusters": [{"name": "own", "cluster": {"server": server, "certificate-authority": ca_file}}],
        "users": [{"name": "own", "user": {"tokenFile": format!("{ACCOUNT_FILES}/token")}}],
    }))
}

/// A context's server and user. Contexts with the same exec plugin share its credential through `plugins`.
pub fn read_context(
    kubeconfig: &Kubeconfig,
    name: &str,
    plugins: &mut HashMap<String, Arc<ExecPlugin>>,
) -> Result<(Endpoint, UserLogin), TransportError> {
    let (mut cluster, mut user) = embedded::context(kubeconfig, name)?;
    let embed = |data: Option<String>, path: &Option<String>| match path {
        Some(path) if data.is_none() && !path.is_empty() => read(path).map(|bytes| Some(BASE64_STANDARD.encode(bytes))),
        _ => Ok(data),
    };
    cluster.certificate_authority_data =
        embed(cluster.certificate_authority_data.take(), &cluster.certificate_authority)?;
    user.client_certificate_data = embed(user.client_certificate_data.take(), &user.client_certificate)?;
    if user.client_key_data.is_none() {
        user.client_key_data = embed(None, &user.client_key)?.map(Into::into);
    }
    if let Some(provider) = &user.auth_provider {
        let problem = format!("auth-provider {} is not supported; switch this user to an exec plugin", provider.name);
        user.token = Some(
            provider
                .config
                .get("id-token")
                .ok_or(TransportError::new(Reason::UnsupportedCredential, problem))?
                .as_str()
                .into(),
        );
    }

    let mut endpoint = Endpoint::from_cluster(&cluster)?;
    if endpoint.proxy.is_none() && !is_loopback(&endpoint.server) {
        endpoint.proxy = Matcher::from_env().intercept(&endpoint.server);
    }
    let plugin = user.exec.take().map(|exec| ExecPlugin::new(exec, &cluster));
    let login = UserLogin {
        embedded: Credential::from_user(&user)?,
        impersonation: impersonation(&user)
            .ok_or(TransportError::new(Reason::InvalidCredential, "its `as` fields are not valid names"))?,
        token_file: user.token_file.filter(|path| !path.is_empty()),
        plugin: plugin.map(|plugin| plugins.entry(plugin.key()).or_insert_with(|| Arc::new(plugin)).clone()),
    };
    Ok((endpoint, login))
}

fn read(path: &str) -> Result<Vec<u8>, TransportError> {
    std::fs::read(path)
        .map_err(|error| TransportError::new(Reason::InvalidCredential, format!("cannot read {path}: {error}")))
}

/// A context that says to act as somebody else usually does so to have fewer rights, so it must not be ignored.
fn impersonation(user: &AuthInfo) -> Option<HeaderMap> {
    let mut pairs: Vec<_> = user.impersonate.iter().map(|name| (Some(IMPERSONATE_USER), name)).collect();
    pairs.extend(user.impersonate_uid.iter().map(|uid| (Some(IMPERSONATE_UID), uid)));
    pairs.extend(user.impersonate_groups.iter().flatten().map(|group| (Some(IMPERSONATE_GROUP), group)));
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        pairs.extend(values.iter().map(|value| (extra_header(key), value)));
    }
    let given = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| Some((name?, HeaderValue::from_bytes(value.as_bytes()).ok()?))).collect()
}

/// The ways in which a kubeconfig's user proves who they are.
pub struct UserLogin {
    embedded: Credential,
    impersonation: HeaderMap,
    /// Read for each request, since whatever writes it also renews it.
    token_file: Option<String>,
    plugin: Option<Arc<ExecPlugin>>,
}

impl Login for UserLogin {
    async fn credential(&self) -> Result<Arc<Credential>, TransportError> {
        // As in kubectl, a plugin runs only if there is no token.
        let fetched = match (&self.token_file, &self.plugin) {
            (Some(path), _) => Arc::new(Credential::from_token(&decode_lossy(&read(path)?))?),
            (None, Some(plugin)) if self.embedded.headers.is_empty() => plugin.credential().await?,
            _ => Arc::default(),
        };
        let mut headers = if fetched.headers.is_empty() { &self.embedded.headers } else { &fetched.headers }.clone();
        headers.extend(self.impersonation.clone());
        let certificate = fetched.certificate.as_ref().or(self.embedded.certificate.as_ref()).cloned();
        Ok(Arc::new(Credential { headers, certificate }))
    }

    fn rejected(&self) {
        if let Some(plugin) = &self.plugin {
            plugin.rejected();
        }
    }
}
