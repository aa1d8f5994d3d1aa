//! The `principal` section of the config.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::auth;
use crate::{
    api::{AgentMode, installation::ArgoCdSettings, is_dns_label},
    link::argocd::{Mapping, redis},
    net::rest_client::check_url,
    runtime::certificates::serving,
    util::{
        config,
        config::{Invalid, Labels, Pattern, Patterns, duration, require},
    },
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    #[serde(deserialize_with = "config::address::deserialize")]
    pub listen: SocketAddr,
    /// The URL at which agents reach the principal.
    pub public_url: Option<String>,
    /// The address on which it serves other replicas.
    #[serde(deserialize_with = "config::address::deserialize")]
    pub peer_listen: SocketAddr,
    pub tls: TlsConfig,
    /// Turns TLS off, for when a mesh or ingress in front provides it.
    pub h2c: bool,
    pub websocket: bool,
    #[serde(with = "duration")]
    pub keepalive_interval: Duration,
    pub auth: AuthConfig,
    #[serde(with = "duration")]
    pub agent_certificate_lifetime: Duration,
    /// The mode of agents that have a cluster Secret but no MemberCluster. Without it, each keeps that of its first login.
    pub cluster_secret_mode: Option<AgentMode>,
    pub self_registration: SelfRegistrationConfig,

    /// False on a hub without Argo CD, where agents only tunnel.
    pub argocd_enabled: bool,
    pub argocd_namespace: String,
    pub mapping: Mapping,
    pub allowed_namespaces: Patterns,
    pub create_namespaces: bool,
    pub namespace_labels: BTreeMap<String, String>,
    pub selector: Labels,
    /// Deletes members' Applications that the hub lacks, which a hub that is half restored does too.
    pub prune_orphans: bool,
    pub resource_proxy: ResourceProxyConfig,
    /// The hub's own Argo CD Redis.
    pub redis: redis::Config,
    #[serde(deserialize_with = "config::address::optional")]
    pub redis_proxy_listen: Option<SocketAddr>,
    /// Whether the Redis proxy speaks TLS, with the resource proxy's certificate.
    pub redis_proxy_tls: bool,
}

/// Which agents get a MemberCluster merely by proving their names.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct SelfRegistrationConfig {
    pub enabled: bool,
    pub names: Patterns,
    /// The labels of their MemberClusters.
    pub labels: BTreeMap<String, String>,
}

impl Default for SelfRegistrationConfig {
    fn default() -> Self {
        Self { enabled: false, names: Patterns::any(), labels: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ResourceProxyConfig {
    #[serde(deserialize_with = "config::address::optional")]
    pub listen: Option<SocketAddr>,
    /// The URL at which Argo CD reaches it, if that is not `flagship.NAMESPACE.svc:9090`.
    pub url: Option<String>,
    pub tls: serving::Config,
    /// The CA of the client certificates in cluster Secrets that upstream's tools wrote.
    pub client_ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub names: Vec<String>,
    pub min_version: serving::TlsVersion,
    pub client_ca_file: Option<PathBuf>,
    pub require_client_certificate: bool,
    /// The certificate must name the same agent as the token.
    pub match_client_certificate: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    pub method: AuthMethod,
    pub userpass_file: Option<PathBuf>,
    pub certificate_field: CertificateField,
    pub header: String,
    /// A regular expression whose first group is the agent's name, in the certificate field or the header.
    pub pattern: Option<Pattern>,
    /// The networks, besides loopback, whose header is believed.
    pub trusted_proxies: Vec<IpNet>,
}

/// How agents without an enrolment prove their names.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuthMethod {
    #[default]
    Mtls,
    Userpass,
    Header,
}

impl AuthMethod {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mtls => "mtls",
            Self::Userpass => "userpass",
            Self::Header => "header",
        }
    }
}

/// The part of a client certificate that names the agent.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CertificateField {
    #[default]
    CommonName,
    Subject,
    Uri,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: false,
            listen: ([0, 0, 0, 0], 8443).into(),
            public_url: None,
            peer_listen: ([0, 0, 0, 0], 8444).into(),
            tls: TlsConfig::default(),
            h2c: false,
            websocket: false,
            keepalive_interval: Duration::from_secs(20),
            auth: AuthConfig::default(),
            agent_certificate_lifetime: Duration::from_hours(24 * 30),
            cluster_secret_mode: None,
            self_registration: SelfRegistrationConfig::default(),
            argocd_enabled: true,
            argocd_namespace: "argocd".to_owned(),
            mapping: Mapping::Namespace,
            allowed_namespaces: Patterns::any(),
            create_namespaces: false,
            namespace_labels: BTreeMap::new(),
            selector: Labels::default(),
            prune_orphans: false,
            resource_proxy: ResourceProxyConfig::default(),
            redis: redis::Config::default(),
            redis_proxy_listen: None,
            redis_proxy_tls: false,
        }
    }
}

/// Where the Service `flagship` of a daemon in `namespace` has the resource proxy.
pub fn default_resource_proxy_url(namespace: &str) -> String {
    format!("https://flagship.{namespace}.svc:9090")
}

impl TlsConfig {
    pub fn serving(&self) -> serving::Config {
        let Self { cert_file, key_file, names, min_version, .. } = self.clone();
        serving::Config { cert_file, key_file, names, min_version, ..serving::Config::default() }
    }
}

impl Config {
    /// The URL at which Argo CD reaches the resource proxy of a daemon in `namespace`.
    pub fn resource_proxy_url(&self, namespace: &str) -> String {
        match &self.resource_proxy.url {
            Some(url) => url.trim_end_matches('/').to_owned(),
            None => default_resource_proxy_url(namespace),
        }
    }

    /// What `flagship doctor` compares with the hub's Argo CD.
    pub fn argocd_settings(&self, namespace: &str) -> ArgoCdSettings {
        ArgoCdSettings {
            maps_by_namespace: self.mapping == Mapping::Namespace,
            resource_proxy_url: self.resource_proxy.listen.map(|_| self.resource_proxy_url(namespace)),
            has_redis_proxy: self.redis_proxy_listen.is_some(),
            redis_compression: self.redis.compression.to_string(),
        }
    }

    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let check = |holds: bool, key: &str, problem: &str| {
            require(holds || !self.enabled, &format!("{section}.{key}"), problem)
        };
        let Self { tls, auth, .. } = self;
        check(is_dns_label(&self.argocd_namespace), "argocd_namespace", "must be a namespace name")?;
        check(self.keepalive_interval.as_millis() >= 100, "keepalive_interval", "must be at least 100ms")?;

        let needs_certificates =
            auth.method == AuthMethod::Mtls || tls.require_client_certificate || tls.match_client_certificate;
        check(
            !self.h2c || !needs_certificates,
            "h2c",
            "rules out client certificates; set auth.method to userpass or header",
        )?;
        // Without it, mtls admits enrolled agents only.
        let is_needed = needs_certificates && auth.method != AuthMethod::Mtls;
        check(
            !is_needed || tls.client_ca_file.is_some(),
            "tls.client_ca_file",
            "is needed to verify client certificates",
        )?;
        check(self.agent_certificate_lifetime.as_secs() >= 3, "agent_certificate_lifetime", "must be at least 3s")?;
        let has_redis = self.redis_proxy_listen.is_none() || self.redis.address.is_some();
        check(has_redis, "redis_proxy_listen", "needs redis.address beside it")?;
        let has_certificate = !self.redis_proxy_tls || self.resource_proxy.listen.is_some();
        check(has_certificate, "redis_proxy_tls", "needs resource_proxy.listen, whose certificate it uses")?;
        for (key, url) in [("public_url", &self.public_url), ("resource_proxy.url", &self.resource_proxy.url)] {
            if let Some(url) = url {
                check_url(url, self.h2c).map_err(config::invalid(format!("{section}.{key}")))?;
            }
        }
        check(
            auth.method != AuthMethod::Userpass || auth.userpass_file.is_some(),
            "auth.userpass_file",
            "is needed for the method userpass",
        )?;
        let is_header = auth.header.parse::<http::HeaderName>().is_ok();
        check(
            auth.method != AuthMethod::Header || is_header,
            "auth.header",
            "must name the header that the proxy in front sets",
        )?;
        let has_group = auth
            .pattern
            .as_ref()
            .map_or(auth.certificate_field == CertificateField::CommonName, |pattern| pattern.0.captures_len() > 1);
        check(
            has_group,
            "auth.pattern",
            "must have a group for the agent's name, such as ^spiffe://fleet/agent/(.+)$",
        )?;

        if self.enabled {
            tls.serving().validate(&format!("{section}.tls"))?;
            self.resource_proxy.tls.validate(&format!("{section}.resource_proxy.tls"))?;
            self.redis.validate(&format!("{section}.redis"))?;
            for (key, path) in [("tls", &tls.client_ca_file), ("resource_proxy", &self.resource_proxy.client_ca_file)] {
                auth::open_client_ca(path.as_deref())
                    .map_err(config::invalid(format!("{section}.{key}.client_ca_file")))?;
            }
            auth::open_password_file(auth).map_err(config::invalid(format!("{section}.auth.userpass_file")))?;
        }
        Ok(())
    }
}
