//! The `proxy` section of the config.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{access::jwt::Issuers, audit, quota::Limits};
use crate::{
    runtime::certificates::serving,
    util::{
        config,
        config::{Invalid, duration, require},
    },
};

/// The proxy's settings.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    #[serde(deserialize_with = "config::address::deserialize")]
    pub listen: SocketAddr,
    /// The URL at which users reach the proxy.
    pub public_url: Option<String>,
    /// Whether to keep the `caBundle` of the hub's APIService current.
    pub api_service: bool,
    pub tls: serving::Config,
    /// How long a merged request waits for a member to start answering.
    #[serde(with = "duration")]
    pub member_timeout: Duration,
    pub auth: AuthConfig,
    pub audit: audit::Config,
    pub limits: Limits,
}

/// The settings under `proxy.auth`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    /// How long the hub's answers about tokens and grants are reused.
    #[serde(with = "duration")]
    pub cache_ttl: Duration,
    /// How much longer a positive answer is reused while the hub cannot be asked.
    #[serde(with = "duration")]
    pub grace_period: Duration,
    /// Further prefixes of user and group names that members see with `hub:` in front.
    pub reserved_prefixes: Vec<String>,
    /// A Kubernetes AuthenticationConfiguration, whose issuers' tokens the proxy verifies itself.
    pub authentication_config: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: true,
            listen: ([0, 0, 0, 0], 9443).into(),
            public_url: None,
            api_service: false,
            tls: serving::Config::default(),
            member_timeout: Duration::from_secs(5),
            auth: AuthConfig::default(),
            audit: audit::Config::default(),
            limits: Limits::default(),
        }
    }
}

impl Default for AuthConfig {
    fn default() -> Self {
        Self {
            cache_ttl: Duration::from_secs(10),
            grace_period: Duration::ZERO,
            reserved_prefixes: Vec::new(),
            authentication_config: None,
        }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        require(!self.member_timeout.is_zero(), &format!("{section}.member_timeout"), "must be more than zero")?;
        let Limits { requests, streams, connections } = self.limits;
        for (key, limit) in [("requests", requests), ("streams", streams), ("connections", connections)] {
            require(
                (1..=10_000_000).contains(&limit),
                &format!("{section}.limits.{key}"),
                "must be from 1 to 10000000",
            )?;
        }
        if let Some(url) = &self.public_url {
            crate::net::rest_client::check_url(url, false).map_err(config::invalid(format!("{section}.public_url")))?;
        }
        if !self.enabled {
            return Ok(());
        }
        if let Some(path) = &self.auth.authentication_config {
            Issuers::open(path).map_err(config::invalid(format!("{section}.auth.authentication_config")))?;
        }
        self.audit.validate(&format!("{section}.audit"))?;
        self.tls.validate(&format!("{section}.tls"))
    }
}
