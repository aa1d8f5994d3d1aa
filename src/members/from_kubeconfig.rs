//! Members from the contexts of the user's own kubeconfig, reached with the user's own credentials.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;
use http::{HeaderMap, HeaderValue};
use hyper_util::client::proxy::matcher::Matcher;
use kube::config::{AuthInfo, Kubeconfig};

use super::{
    Config, Failure, Fleet, Link, Member, Registry, Transport,
    context_names::member_names,
    direct::{Direct, Login},
    endpoint::{self, Credential, Endpoint},
    exec_plugin::ExecPlugin,
    link::Probing,
};
use crate::kube_http::headers::{IMPERSONATE_GROUP, IMPERSONATE_UID, IMPERSONATE_USER, extra_header};

pub struct LocalMember {
    pub name: String,
    pub context: String,
    pub namespace: Option<String>,
}

pub struct KubeconfigSource {
    pub members: Vec<LocalMember>,
    config: Arc<Config>,
    registry: Registry,
}

impl KubeconfigSource {
    /// Publishes the contexts that are `wanted`. Nothing is contacted and no plugin is run until a request needs it.
    /// Names depend on the whole kubeconfig, so that they stay the same whichever contexts are chosen.
    pub fn publish(
        kubeconfig: &Kubeconfig,
        wanted: impl Fn(&str) -> bool,
        reserved_names: &[&str],
        config: &Config,
        registry: &Registry,
    ) -> Self {
        let mut contexts: Vec<_> = kubeconfig.contexts.iter().collect();
        contexts.sort_by_key(|context| &context.name);
        contexts.dedup_by_key(|context| &context.name);
        let names = member_names(&contexts.iter().map(|it| it.name.as_str()).collect::<Vec<_>>(), reserved_names);

        let (config, mut plugins, mut fleet, mut members) =
            (Arc::new(config.clone()), HashMap::new(), Fleet::new(), Vec::new());
        let mut ways_in = HashSet::new();
        for (name, context) in names.into_iter().zip(contexts).filter(|(_, context)| wanted(&context.name)) {
            let link = match read_context(kubeconfig, &context.name, &mut plugins) {
                Ok((endpoint, login)) => {
                    Link::new(endpoint.server.to_string(), Box::new(Direct::new(endpoint, login, config.clone())))
                }
                Err(failure) => Link::new(String::new(), Box::new(failure) as Box<dyn Transport>),
            };
            let member = Member {
                name: name.clone(),
                labels: Default::default(),
                identity: Default::default(),
                // Contexts that differ only in their namespace would make every object its own twin.
                is_routable: ways_in.insert(context.context.as_ref().map(|it| (&it.cluster, &it.user))),
                duplicate_of: None,
                secret: None,
                link,
            };
            fleet.insert(name.clone(), Arc::new(member));
            let namespace = context.context.as_ref().and_then(|context| context.namespace.clone());
            members.push(LocalMember { name, context: context.name.clone(), namespace });
        }
        registry.publish(fleet);
        Self { members, config, registry: registry.clone() }
    }

    pub fn monitor(&self) -> impl Future<Output = anyhow::Result<Infallible>> + use<> {
        let fleet = self.registry.fleet().unwrap_or_default();
        let monitors =
            join_all(fleet.values().map(|it| it.link.clone().monitor(self.config.clone(), Probing::OnDemand, |_| ())));
        async {
            monitors.await;
            std::future::pending().await
        }
    }
}

pub fn transport_for(
    kubeconfig: &Kubeconfig,
    context: &str,
    may_use_proxy: bool,
) -> Result<Arc<dyn Transport>, Failure> {
    let (mut endpoint, login) = read_context(kubeconfig, context, &mut HashMap::new())?;
    endpoint.proxy.take_if(|_| !may_use_proxy);
    Ok(Arc::new(Direct::new(endpoint, login, Arc::default())))
}

fn read_context(
    kubeconfig: &Kubeconfig,
    name: &str,
    plugins: &mut HashMap<String, Arc<ExecPlugin>>,
) -> Result<(Endpoint, UserLogin), Failure> {
    let (mut cluster, mut user) = endpoint::context(kubeconfig, name)?;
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
            provider.config.get("id-token").ok_or(Failure::new("UnsupportedCredential", problem))?.as_str().into(),
        );
    }

    let mut endpoint = Endpoint::from_cluster(&cluster)?;
    if endpoint.proxy.is_none() && !endpoint::is_loopback(&endpoint.server) {
        endpoint.proxy = Matcher::from_env().intercept(&endpoint.server);
    }
    let plugin = user.exec.take().map(|exec| ExecPlugin::new(exec, &cluster));
    let login = UserLogin {
        embedded: Credential::from_user(&user)?,
        impersonation: impersonation(&user)
            .ok_or(Failure::new("InvalidCredential", "its `as` fields are not valid names"))?,
        token_file: user.token_file.filter(|path| !path.is_empty()),
        plugin: plugin.map(|plugin| plugins.entry(plugin.key()).or_insert_with(|| Arc::new(plugin)).clone()),
    };
    Ok((endpoint, login))
}

fn read(path: &str) -> Result<Vec<u8>, Failure> {
    std::fs::read(path).map_err(|error| Failure::new("InvalidCredential", format!("cannot read {path}: {error}")))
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

struct UserLogin {
    embedded: Credential,
    impersonation: HeaderMap,
    /// Read for each request, since whatever writes it also renews it.
    token_file: Option<String>,
    plugin: Option<Arc<ExecPlugin>>,
}

impl Login for UserLogin {
    async fn credential(&self) -> Result<Arc<Credential>, Failure> {
        // As in kubectl, a plugin runs only if there is no token.
        let fetched = match (&self.token_file, &self.plugin) {
            (Some(path), _) => Arc::new(Credential::from_token(&String::from_utf8_lossy(&read(path)?))?),
            (None, Some(plugin)) if self.embedded.headers.is_empty() => plugin.credential().await?,
            _ => Arc::default(),
        };
        let mut headers = if fetched.headers.is_empty() { &self.embedded.headers } else { &fetched.headers }.clone();
        headers.extend(self.impersonation.clone());
        let certificate = fetched.certificate.as_ref().or(self.embedded.certificate.as_ref()).cloned();
        Ok(Arc::new(Credential { headers, certificate }))
    }

    fn rejected(&self) {
        self.plugin.iter().for_each(|plugin| plugin.rejected());
    }
}
