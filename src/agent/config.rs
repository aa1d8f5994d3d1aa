use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::connect::Credentials;
use crate::{
    admin,
    api::{AgentMode, is_dns_label},
    argocd::{Mapping, VERSION},
    setting::{Invalid, Labels, Patterns, duration, require},
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub kubeconfig: Option<PathBuf>,
    pub principal: PrincipalConfig,
    pub auth: AuthConfig,
    pub argocd: ArgoConfig,
    pub tunnel: TunnelConfig,
    pub admin: admin::Config,
    pub log: admin::LogConfig,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrincipalConfig {
    pub url: String,
    pub ca_file: Option<PathBuf>,
    pub websocket: bool,
    pub gzip: bool,
    #[serde(with = "duration")]
    pub keepalive_interval: Duration,
    /// What the agent says that it is. Upstream's principal takes only its own version.
    pub agent_version: String,
}

/// With neither a password nor a certificate, a proxy on the way vouches for the agent.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    pub userpass_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ArgoConfig {
    pub enabled: bool,
    pub mode: AgentMode,
    pub namespace: String,
    pub mapping: Mapping,
    /// Besides `namespace`, with destination mapping.
    pub allowed_namespaces: Patterns,
    pub create_namespaces: bool,
    pub selector: Labels,
    pub adoption: Adoption,
}

/// Whether the hub takes over an Application that the member already has.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Adoption {
    Always,
    Never,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TunnelConfig {
    pub enabled: bool,
}

impl Default for PrincipalConfig {
    fn default() -> Self {
        Self {
            url: String::new(),
            ca_file: None,
            websocket: false,
            gzip: false,
            keepalive_interval: Duration::from_secs(20),
            agent_version: VERSION.to_owned(),
        }
    }
}

impl Default for ArgoConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            mode: AgentMode::Managed,
            namespace: "argocd".to_owned(),
            mapping: Mapping::Namespace,
            allowed_namespaces: Patterns::default(),
            create_namespaces: false,
            selector: Labels::default(),
            adoption: Adoption::Always,
        }
    }
}

impl Config {
    pub fn validate(&self) -> Result<(), Invalid> {
        let Self { principal, auth, argocd, .. } = self;
        self.admin.validate()?;
        self.log.validate()?;
        require(
            principal.keepalive_interval.as_millis() >= 100,
            "principal.keepalive_interval",
            "must be at least 100ms",
        )?;
        require(!self.tunnel.enabled, "tunnel.enabled", "this version has no tunnel; set it to false")?;
        require(argocd.enabled, "argocd.enabled", "the agent would have nothing to do; set it to true")?;
        require(is_dns_label(&argocd.namespace), "argocd.namespace", "must be a namespace name")?;
        let is_supported = argocd.mode == AgentMode::Managed || argocd.mapping == Mapping::Namespace;
        require(is_supported, "argocd.mapping", "destination mapping needs the managed mode")?;
        require(
            auth.cert_file.is_some() == auth.key_file.is_some(),
            "auth.cert_file",
            "and auth.key_file go together",
        )?;
        Credentials::read(self).map(drop)
    }
}
