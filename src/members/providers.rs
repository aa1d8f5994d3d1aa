//! Credential providers: programs in the daemon's config that get a cloud member's token, so that none is stored.
//!
//! An object chooses a provider by name, and one word of its arguments. The config chooses all else, and above all the
//! servers, since a cloud's token often opens every cluster of the account.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Config;
use crate::{
    api::{ProviderRef, is_dns_label},
    k8s::kubeconfig::{
        exec_plugin::ExecPlugin,
        model::{Cluster, Exec, Variable},
        renewal::{Renewing, Source},
    },
    net::{
        direct::Direct,
        endpoint::{Endpoint, host, port},
        error::{Reason, TransportError},
        transport::Transport,
    },
    util::config::{Hidden, Invalid, Patterns, require},
};

const PLACEHOLDER: &str = "{cluster}";

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    pub command: String,
    #[serde(default)]
    pub args: Vec<String>,
    /// Beside the daemon's own variables.
    #[serde(default)]
    pub env: BTreeMap<String, Hidden>,
    /// Where its tokens may go, each as `HOST` or `HOST:PORT`.
    pub servers: Patterns,
}

impl Provider {
    pub(super) fn validate(&self, name: &str) -> Result<(), Invalid> {
        let key = format!("members.credential_providers.{name}");
        require(is_dns_label(name), &key, "must be named with lower-case letters, digits and dashes")?;
        let is_fixed = !self.command.is_empty() && !self.command.contains(PLACEHOLDER);
        require(is_fixed, &format!("{key}.command"), "must name one program; {cluster} is only for args")?;
        let servers = Vec::from(self.servers.clone());
        require(
            !servers.is_empty() && !servers.iter().any(|pattern| pattern.contains("://")),
            &format!("{key}.servers"),
            "must list the hosts that may get its tokens, without a scheme, such as *.eks.amazonaws.com",
        )?;
        require(
            servers.iter().all(|pattern| has_fixed_end(pattern)),
            &format!("{key}.servers"),
            "may have no regular expression, and no * or ? after a host's last dot, which could match a stranger's domain",
        )
    }

    /// Checks that only a listed server could read a token that is sent to `cluster`.
    fn endpoint(&self, name: &str, cluster: &Cluster) -> Result<Endpoint, TransportError> {
        let refuse = |problem: String| Err(TransportError::new(Reason::InvalidServer, problem));
        let endpoint = Endpoint::for_member(cluster)?;
        let host = host(&endpoint.server).to_ascii_lowercase();
        if !self.servers.matches(&host) && !self.servers.matches(&format!("{host}:{}", port(&endpoint.server))) {
            return refuse(format!("{host} is not among members.credential_providers.{name}.servers"));
        }
        let is_redirected = !cluster.proxy_url.is_empty() || !cluster.tls_server_name.is_empty();
        if is_redirected || cluster.insecure_skip_tls_verify || !endpoint.is_tls() {
            return refuse(
                "a credential provider needs https, and no proxy-url, tls-server-name or insecure-skip-tls-verify; \
                 for a proxy, set HTTPS_PROXY on the daemon"
                    .to_owned(),
            );
        }
        Ok(endpoint)
    }

    fn exec(&self, cluster: &str) -> Result<Exec, TransportError> {
        // So that it can be neither an option, a path, a URL nor anything that a shell would read.
        let is_word = cluster.len() <= 100
            && cluster.starts_with(|first: char| first.is_ascii_alphanumeric())
            && cluster.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_word {
            let problem =
                "spec.credentialProvider.cluster must be up to 100 letters, digits, - and _, with no - or _ first";
            return Err(TransportError::new(Reason::InvalidSpec, problem));
        }
        let variable =
            |(name, value): (&String, &Hidden)| Variable { name: name.clone(), value: value.expose().into() };
        Ok(Exec {
            command: self.command.clone(),
            args: self.args.iter().map(|argument| argument.replace(PLACEHOLDER, cluster)).collect(),
            env: self.env.iter().map(variable).collect(),
            install_hint: "Is its command in the daemon's pod?".to_owned(),
            ..Exec::default()
        })
    }
}

/// Whether a pattern is a glob that no name can match by adding a domain, as `10.0.0.evil.example` does `10.0.0.*`.
fn has_fixed_end(pattern: &str) -> bool {
    let last_label = pattern.rsplit('.').next().unwrap_or_default().split(':').next().unwrap_or_default();
    !pattern.starts_with('/') && !last_label.contains(['*', '?'])
}

/// The URL of `member`'s server, and a way to it with the tokens of a provider.
pub(super) fn connect(
    config: &Config,
    member: &str,
    reference: &ProviderRef,
    cluster: &Cluster,
) -> Result<(String, Box<dyn Transport>), TransportError> {
    let name = &reference.name;
    let provider = config.credential_providers.get(name).ok_or_else(|| {
        let problem = format!("there is no credential provider {name:?}; add it to members.credential_providers");
        TransportError::new(Reason::InvalidSpec, problem)
    })?;
    let endpoint = provider.endpoint(name, cluster)?;
    let exec = provider.exec(reference.cluster.as_deref().unwrap_or(member))?;
    let transport =
        Direct::new(endpoint, Renewing::shared(Source::Exec(ExecPlugin::of_provider(name, exec))), config.dial());
    Ok((transport.server(), Box::new(transport)))
}

#[test]
fn an_object_chooses_neither_the_command_nor_where_its_token_goes() {
    let provider: Provider =
        serde_saphyr::from_str("{command: x, args: ['-c={cluster}'], servers: ['*.eks.example', 'b:1']}").unwrap();
    assert_eq!(provider.exec("Shop_1-a").ok().unwrap().args, ["-c=Shop_1-a"]);
    assert!(["", "-x", "a b", "file://a", "../a", "$(a)", "a;b"].iter().all(|cluster| provider.exec(cluster).is_err()));

    let at = |server: &str| Cluster { server: server.to_owned(), ..Cluster::default() };
    let is_allowed = |cluster: &Cluster| provider.endpoint("p", cluster).is_ok();
    assert!(["https://A.gr7.eks.example", "https://a.eks.example:6443/x", "b:1"].map(at).iter().all(is_allowed));
    let listed = || at("https://a.eks.example");
    let elsewhere = [
        "https://a.eks.example.evil",
        "https://evil/a.eks.example",
        "https://a.eks.example@evil",
        "https://evil#a.eks.example",
        "b",
    ];
    let redirected = [
        Cluster { proxy_url: "http://evil".into(), ..listed() },
        Cluster { tls_server_name: "evil".into(), ..listed() },
        Cluster { insecure_skip_tls_verify: true, ..listed() },
    ];
    assert!(!elsewhere.map(at).iter().chain(&redirected).any(is_allowed));
}

#[test]
fn a_server_pattern_cannot_be_extended_into_another_domain() {
    assert!(["*.eks.amazonaws.com", "gke-*.gke.goog:*", "10.0.0.[1-9]", "10.0.0.5:443"].into_iter().all(has_fixed_end));
    assert!(!["*", "10.0.0.*", "10.0.0.*:443", "shop.example*", r"/shop\.example/"].into_iter().any(has_fixed_end));
}
