//! The section `argocd` of the agent's config.

use serde::{Deserialize, Serialize};

use crate::{
    api::AgentMode,
    link::argocd::{Mapping, redis},
    util::config::{Invalid, Labels, Patterns, require},
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ArgoConfig {
    pub enabled: bool,
    pub mode: AgentMode,
    /// The namespace of this cluster's Argo CD.
    pub namespace: String,
    pub mapping: Mapping,
    /// Where Applications may live besides `namespace`, with destination mapping.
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

impl ArgoConfig {
    pub fn validate(&self) -> Result<(), Invalid> {
        self.redis.validate("argocd.redis")?;
        let is_supported = self.mode == AgentMode::Managed || self.mapping == Mapping::Namespace;
        require(is_supported, "argocd.mapping", "destination mapping needs the managed mode")
    }
}
