//! What the daemon tells the commands about itself, in two ConfigMaps of its namespace.

use serde::{Deserialize, Serialize};

/// Holds an [`Installation`], which every user of the hub may read.
pub const INFO: &str = "flagship-info";
/// Holds the leader's modules and the expiries that are near.
pub const STATUS: &str = "flagship-status";
/// The one key of each.
pub const DOCUMENT: &str = "json";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Installation {
    pub version: String,
    /// The config sections that are enabled.
    pub modules: Vec<String>,
    /// The daemon's user name on the hub.
    pub account: String,
    /// Which MemberClusters are this installation's.
    pub selector: String,
    pub reserved_prefixes: Vec<String>,
    /// `None` unless the principal syncs Argo CD.
    pub argocd_namespace: Option<String>,
    /// `None` too if the daemon is of the release 5ee49c0.
    pub argocd: Option<ArgoCdSettings>,
    /// The audience of the tokens that `acr_pull` asks for. `None` unless that is on.
    pub acr_audience: Option<String>,
    pub proxy: PublicEndpoint,
    pub principal: PublicEndpoint,
}

/// The principal's settings that the hub's Argo CD has to agree with.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ArgoCdSettings {
    pub maps_by_namespace: bool,
    /// `None` if the resource proxy is off.
    pub resource_proxy_url: Option<String>,
    pub has_redis_proxy: bool,
    pub redis_compression: String,
}

/// How to reach a listener from outside.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct PublicEndpoint {
    pub url: Option<String>,
    /// `None` while it has no certificate.
    pub trust: Option<TrustBundle>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct TrustBundle {
    /// As PEM. Empty for the system's roots.
    pub ca: String,
    /// Set if the CA is the daemon's own.
    pub fingerprint: Option<String>,
}

impl Installation {
    pub fn has(&self, module: &str) -> bool {
        self.modules.iter().any(|enabled| enabled == module)
    }
}
