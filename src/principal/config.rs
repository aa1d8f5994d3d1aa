use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::auth;
use crate::{
    api::{AgentMode, is_dns_label},
    argocd::Mapping,
    setting::{self, Invalid, Labels, Pattern, Patterns, duration, require},
    tls,
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    #[serde(deserialize_with = "setting::address::deserialize")]
    pub listen: SocketAddr,
    pub tls: TlsConfig,
    /// No TLS, for when a mesh or ingress in front provides it.
    pub h2c: bool,
    pub websocket: bool,
    #[serde(with = "duration")]
    pub keepalive_interval: Duration,
    pub auth: AuthConfig,
    /// The mode of agents that have a cluster Secret but no MemberCluster.
    pub cluster_secret_mode: AgentMode,

    pub argocd_namespace: String,
    pub mapping: Mapping,
    pub allowed_namespaces: Patterns,
    pub create_namespaces: bool,
    pub namespace_labels: BTreeMap<String, String>,
    pub selector: Labels,
    /// Deletes members' Applications that the hub lacks, which a hub that is half restored does too.
    pub prune_orphans: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub names: Vec<String>,
    pub client_ca_file: Option<PathBuf>,
    pub require_client_certificate: bool,
    /// The certificate must name the same agent as the token.
    pub match_client_certificate: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    pub method: Method,
    pub userpass_file: Option<PathBuf>,
    pub certificate_field: CertificateField,
    pub header: String,
    /// Its first group is the agent's name, in the certificate field or the header.
    pub pattern: Option<Pattern>,
    /// Who besides loopback may vouch for an agent with the header.
    pub trusted_proxies: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    #[default]
    Mtls,
    Userpass,
    Header,
}

impl Method {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mtls => "mtls",
            Self::Userpass => "userpass",
            Self::Header => "header",
        }
    }
}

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
            tls: TlsConfig::default(),
            h2c: false,
            websocket: false,
            keepalive_interval: Duration::from_secs(20),
            auth: AuthConfig::default(),
            cluster_secret_mode: AgentMode::Managed,
            argocd_namespace: "argocd".to_owned(),
            mapping: Mapping::Namespace,
            allowed_namespaces: Patterns::any(),
            create_namespaces: false,
            namespace_labels: BTreeMap::new(),
            selector: Labels::default(),
            prune_orphans: false,
        }
    }
}

impl TlsConfig {
    pub fn serving(&self) -> tls::Config {
        let Self { cert_file, key_file, names, .. } = self.clone();
        tls::Config { cert_file, key_file, names, ..tls::Config::default() }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let check = |holds: bool, key: &str, problem: &str| {
            require(holds || !self.enabled, &format!("{section}.{key}"), problem)
        };
        let Self { tls, auth, .. } = self;
        check(is_dns_label(&self.argocd_namespace), "argocd_namespace", "must be a namespace name")?;
        check(self.keepalive_interval.as_millis() >= 100, "keepalive_interval", "must be at least 100ms")?;

        let needs_certificates =
            auth.method == Method::Mtls || tls.require_client_certificate || tls.match_client_certificate;
        check(
            !self.h2c || !needs_certificates,
            "h2c",
            "rules out client certificates; set auth.method to userpass or header",
        )?;
        let problem = "is needed to verify client certificates; set it, or choose another auth.method";
        check(!needs_certificates || tls.client_ca_file.is_some(), "tls.client_ca_file", problem)?;
        check(
            auth.method != Method::Userpass || auth.userpass_file.is_some(),
            "auth.userpass_file",
            "is needed for the method userpass",
        )?;
        let is_header = auth.header.parse::<http::HeaderName>().is_ok();
        check(
            auth.method != Method::Header || is_header,
            "auth.header",
            "must name the header that the proxy in front sets",
        )?;
        let has_group = auth
            .pattern
            .as_ref()
            .map_or(auth.certificate_field == CertificateField::CommonName, |it| it.0.captures_len() > 1);
        check(
            has_group,
            "auth.pattern",
            "must have a group for the agent's name, such as ^spiffe://fleet/agent/(.+)$",
        )?;

        if self.enabled {
            tls.serving().validate(&format!("{section}.tls"))?;
            auth::open_client_ca(self).map_err(setting::invalid(format!("{section}.tls.client_ca_file")))?;
            auth::open_passwords(self).map_err(setting::invalid(format!("{section}.auth.userpass_file")))?;
        }
        Ok(())
    }
}
