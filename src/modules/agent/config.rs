//! The config of `flagship agent`.

use std::{error::Error, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

#[cfg(not(feature = "argocd"))]
use self::compiled_out::TunnelOnlyArgoConfig as ArgoConfig;
#[cfg(feature = "argocd")]
use super::argocd::ArgoConfig;
use super::credentials::Credentials;
use crate::{
    api::{EnrolmentToken, is_dns_label, is_dns_name},
    link::VERSION,
    runtime::{admin, logging::LogConfig, memory::MemoryConfig},
    util::{
        config::{Invalid, duration, require},
        error::BoxError,
        text::read_file,
    },
};

const MIN_KEEPALIVE_INTERVAL: Duration = Duration::from_millis(100);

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
    pub memory: MemoryConfig,
}

/// How to reach the principal.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrincipalConfig {
    pub url: String,
    pub ca_file: Option<PathBuf>,
    /// The hash of the hub's CA. It stands in for `ca_file`, until an enrolled agent has learned the hub's bundle.
    pub ca_fingerprint: Option<String>,
    pub websocket: bool,
    pub gzip: bool,
    #[serde(with = "duration")]
    pub keepalive_interval: Duration,
    /// The version that the agent reports. Upstream's principal takes only its own.
    pub agent_version: String,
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

/// How the agent proves who it is. With neither a password nor a certificate, a proxy on the way vouches for it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    pub userpass_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub enrolment: EnrolmentConfig,
}

/// How the agent gets a certificate from the hub, and where it keeps that.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnrolmentConfig {
    /// The token's file. Setting it turns enrolment on, and the file may go once the agent has its certificate.
    pub token_file: Option<PathBuf>,
    /// The namespace of `secret`.
    pub namespace: String,
    /// The Secret that holds the agent's key and certificate.
    pub secret: String,
}

impl Default for EnrolmentConfig {
    fn default() -> Self {
        Self { token_file: None, namespace: "flagship-system".to_owned(), secret: "flagship-agent-identity".to_owned() }
    }
}

/// The token's file cannot be read, or holds no token.
#[derive(Clone, Debug, thiserror::Error)]
#[error("auth.enrolment.token_file {}: {source}", path.display())]
pub struct TokenFileError {
    path: PathBuf,
    source: Arc<dyn Error + Send + Sync>,
}

impl EnrolmentConfig {
    pub fn read_token(&self) -> Result<EnrolmentToken, TokenFileError> {
        let path = self.token_file.clone().unwrap_or_default();
        let failed = |source: BoxError| TokenFileError { path: path.clone(), source: source.into() };
        let text = read_file(&path).map_err(|error| failed(error.into()))?;
        text.trim().parse::<EnrolmentToken>().map_err(|error| failed(error.into()))
    }
}

/// Whether the hub may reach this cluster's API server.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TunnelConfig {
    pub enabled: bool,
}

impl Config {
    pub fn validate(&self) -> Result<(), Invalid> {
        let Self { principal, auth, argocd, .. } = self;
        self.admin.validate()?;
        self.log.validate()?;
        self.memory.validate()?;
        require(
            principal.keepalive_interval >= MIN_KEEPALIVE_INTERVAL,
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
        require(is_dns_label(&argocd.namespace), "argocd.namespace", "must be a namespace name")?;
        argocd.validate()?;
        require(
            auth.cert_file.is_some() == auth.key_file.is_some(),
            "auth.cert_file",
            "and auth.key_file go together",
        )?;
        Credentials::read(self).map(drop)
    }
}

#[cfg(any(test, not(feature = "argocd")))]
mod compiled_out {
    use super::{Deserialize, Invalid, Serialize, require};
    use crate::api::AgentMode;

    /// The section `argocd` in a build without that feature. It has what every agent says when it logs in. The other
    /// keys are ignored, so one file can serve every build.
    #[derive(Clone, Debug, Deserialize, Serialize)]
    #[serde(default)]
    pub struct TunnelOnlyArgoConfig {
        pub enabled: bool,
        pub mode: AgentMode,
        pub namespace: String,
    }

    /// The defaults of a full build, so that a file which counts on sync is refused and does not quietly lose it.
    impl Default for TunnelOnlyArgoConfig {
        fn default() -> Self {
            Self { enabled: true, mode: AgentMode::Managed, namespace: "argocd".to_owned() }
        }
    }

    impl TunnelOnlyArgoConfig {
        pub fn validate(&self) -> Result<(), Invalid> {
            let problem = "this build lacks Argo CD sync; set it to false and tunnel.enabled to true, \
                or build with `--features argocd`";
            require(!self.enabled, "argocd.enabled", problem)
        }
    }

    #[test]
    fn sync_must_be_switched_off_and_the_error_names_the_feature() {
        use serde_json::json;
        let validate = |section| serde_json::from_value::<TunnelOnlyArgoConfig>(section).unwrap().validate();
        assert!(validate(json!({"enabled": false, "adoption": "never"})).is_ok());
        for section in [json!({}), json!({"enabled": true})] {
            let Invalid { key, problem } = validate(section).unwrap_err();
            assert!(key == "argocd.enabled" && problem.contains("--features argocd"), "{key}: {problem}");
        }
    }
}
