use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::connect::Credentials;
use crate::{
    api::{AgentMode, EnrolmentToken, is_dns_label, is_dns_name},
    link::{
        VERSION,
        argocd::{Mapping, redis},
    },
    runtime::{admin, logging::LogConfig},
    util::{
        config::{Invalid, Labels, Patterns, duration, require},
        text::read_file,
    },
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
    pub log: LogConfig,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrincipalConfig {
    pub url: String,
    pub ca_file: Option<PathBuf>,
    /// Stands in for `ca_file`, until an enrolled agent has learned the hub's bundle.
    pub ca_fingerprint: Option<String>,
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
    pub enrolment: EnrolmentConfig,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnrolmentConfig {
    /// Setting it turns enrolment on. The file may go once the agent has its certificate.
    pub token_file: Option<PathBuf>,
    /// Where the agent keeps its key and certificate.
    pub namespace: String,
    pub secret: String,
}

impl Default for EnrolmentConfig {
    fn default() -> Self {
        Self { token_file: None, namespace: "flagship-system".to_owned(), secret: "flagship-agent-identity".to_owned() }
    }
}

impl EnrolmentConfig {
    pub fn read_token(&self) -> Result<EnrolmentToken, String> {
        let path = self.token_file.clone().unwrap_or_default();
        let text = read_file(&path).map_err(|error| error.to_string());
        let token = text.and_then(|text| text.trim().parse().map_err(str::to_owned));
        token.map_err(|problem| format!("auth.enrolment.token_file {}: {problem}", path.display()))
    }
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
    /// Whether the hub's Argo CD may look at and change what this one manages.
    pub live_view: bool,
    pub redis: redis::Config,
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
            ca_fingerprint: None,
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
            live_view: true,
            redis: redis::Config::default(),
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
        let has_work = argocd.enabled || self.tunnel.enabled;
        require(has_work, "argocd.enabled", "the agent would have nothing to do; set it or tunnel.enabled to true")?;
        let enrolment = &auth.enrolment;
        let is_alone = enrolment.token_file.is_none() || (auth.cert_file.is_none() && auth.userpass_file.is_none());
        require(
            is_alone,
            "auth.enrolment.token_file",
            "rules out auth.cert_file and auth.userpass_file; set one of them",
        )?;
        require(is_dns_label(&enrolment.namespace), "auth.enrolment.namespace", "must be a namespace name")?;
        require(is_dns_name(&enrolment.secret), "auth.enrolment.secret", "must be a Secret's name")?;
        argocd.redis.validate("argocd.redis")?;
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
