//! Connecting as a context of a local kubeconfig says, with its files and its plugins.

use std::{path::Path, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue};

use super::{
    exec_plugin::ExecPlugin,
    files::read_kubeconfig,
    invalid,
    model::{Cluster, Context, User},
    oidc::Oidc,
    renewal::{Renewing, Source},
    validation::validate,
};
use crate::{
    net::{
        dial::DialConfig,
        direct::{Direct, Login},
        endpoint::{Credential, Endpoint},
        error::TransportError,
        kube_http::headers::{IMPERSONATE_GROUP, IMPERSONATE_UID, IMPERSONATE_USER, extra_header},
        transport::Transport,
    },
    util::text::decode_lossy,
};

const ACCOUNT_FILES: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A transport to `cluster` that authenticates as `user`. Nothing is contacted and no plugin is run yet.
pub fn connect(cluster: &Cluster, user: &User, dial: Arc<DialConfig>) -> Result<Direct<UserLogin>, TransportError> {
    let (endpoint, login) = read_entries(cluster, user)?;
    Ok(Direct::new(endpoint, login, dial))
}

/// The API server of `kubeconfig`'s current context, or else of the cluster that this process runs in.
pub fn own_cluster(kubeconfig: Option<&Path>, dial: DialConfig) -> anyhow::Result<Arc<dyn Transport>> {
    if let Some((cluster, user)) = in_cluster().filter(|_| kubeconfig.is_none()) {
        let (endpoint, login) = read_entries(&cluster, &user)?;
        // A pod's own API server is never behind a proxy, and NO_PROXY often lacks its address.
        return Ok(Arc::new(Direct::new(Endpoint { proxy: None, ..endpoint }, login, dial.into())));
    }
    let Context { cluster, user, .. } = read_kubeconfig(kubeconfig)?.context(None)?;
    Ok(Arc::new(connect(&cluster, &user, dial.into())?))
}

fn in_cluster() -> Option<(Cluster, User)> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let server = if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
    let cluster = Cluster { server, certificate_authority: format!("{ACCOUNT_FILES}/ca.crt"), ..Cluster::default() };
    let user = User { token_file: format!("{ACCOUNT_FILES}/token"), ..User::default() };
    Path::new(&user.token_file).exists().then_some((cluster, user))
}

fn read_entries(cluster: &Cluster, user: &User) -> Result<(Endpoint, UserLogin), TransportError> {
    validate(cluster, user)?;
    let cluster = cluster.embedded()?;
    let impersonation = impersonation(user).ok_or_else(|| invalid("its `as` fields are not valid names"))?;
    // No credential is sent in the clear.
    let login = if cluster.is_plain_http() { UserLogin::default() } else { UserLogin::new(&cluster, user)? };
    Ok((Endpoint::from_cluster(&cluster)?, UserLogin { impersonation, ..login }))
}

impl Cluster {
    /// The same entry with the CA in it, in place of a file's name.
    pub fn embedded(&self) -> Result<Self, TransportError> {
        let certificate_authority_data = embed(&self.certificate_authority, &self.certificate_authority_data)?;
        Ok(Self { certificate_authority: String::new(), certificate_authority_data, ..self.clone() })
    }
}

/// The file at `path` in base64, or without one `data`.
pub(super) fn embed(path: &str, data: &str) -> Result<String, TransportError> {
    Ok(if path.is_empty() { data.to_owned() } else { BASE64_STANDARD.encode(read(path)?) })
}

fn read(path: &str) -> Result<Vec<u8>, TransportError> {
    std::fs::read(path).map_err(|error| invalid(format!("cannot read {path}: {error}")))
}

fn read_token(path: &str) -> Result<Credential, TransportError> {
    match decode_lossy(&read(path)?).trim() {
        "" => Err(invalid(format!("the tokenFile {path} is empty"))),
        token => Credential::from_token(token),
    }
}

/// A context that says to act as somebody else usually does so to have fewer rights, so it must not be ignored.
fn impersonation(user: &User) -> Option<HeaderMap> {
    let mut pairs = vec![(Some(IMPERSONATE_USER), &user.as_user), (Some(IMPERSONATE_UID), &user.as_uid)];
    pairs.extend(user.as_groups.iter().map(|group| (Some(IMPERSONATE_GROUP), group)));
    for (key, values) in &user.as_user_extra {
        pairs.extend(values.iter().map(|value| (extra_header(key), value)));
    }
    let given = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| Some((name?, HeaderValue::from_bytes(value.as_bytes()).ok()?))).collect()
}

/// The ways in which a kubeconfig's user proves who they are.
#[derive(Default)]
pub struct UserLogin {
    embedded: Credential,
    impersonation: HeaderMap,
    /// Read for each request, since whatever writes it also renews it. While it can be read, it wins over a token.
    token_file: Option<String>,
    plugin: Option<Arc<Renewing>>,
}

impl UserLogin {
    fn new(cluster: &Cluster, user: &User) -> Result<Self, TransportError> {
        let mut user = user.clone();
        if user.has_certificate() {
            user.client_certificate_data = embed(&user.client_certificate, &user.client_certificate_data)?;
            user.client_key_data = embed(&user.client_key, &user.client_key_data)?;
        }
        let has_header = user.has_token() || !user.username.is_empty();
        let exec = user.exec.as_ref().filter(|_| !has_header && !user.has_certificate());
        let exec = exec.map(|exec| Source::Exec(ExecPlugin::of_user(exec, cluster)));
        let oidc = user.auth_provider.as_ref().map(|provider| Oidc::new(provider, &user)).transpose()?;
        Ok(Self {
            embedded: Credential::from_user(&user)?,
            impersonation: HeaderMap::new(),
            token_file: Some(user.token_file).filter(|path| !path.is_empty()),
            plugin: exec.or(oidc.filter(|_| !has_header).map(Source::Oidc)).map(Renewing::shared),
        })
    }
}

impl Login for UserLogin {
    async fn credential(&self) -> Result<Arc<Credential>, TransportError> {
        let fetched = match (self.token_file.as_deref().map(read_token), &self.plugin) {
            (Some(Err(_)), _) if !self.embedded.headers.is_empty() => Arc::default(),
            (Some(from_file), _) => Arc::new(from_file?),
            (None, Some(plugin)) => plugin.credential().await?,
            (None, None) => Arc::default(),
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
