//! The root of the config. Each section belongs to the code that uses it.

mod layers;

pub use layers::{ConfigError, Layers, Setting};
use serde::{Deserialize, Serialize};

use crate::{
    k8s::hub,
    members,
    runtime::{
        admin, election::ElectionConfig, executor::RuntimeConfig, logging::LogConfig, memory::MemoryConfig,
        supervisor::ShutdownConfig,
    },
    util::config::Invalid,
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub hub: hub::Config,
    pub admin: admin::Config,
    pub log: LogConfig,
    pub leader_election: ElectionConfig,
    pub memory: MemoryConfig,
    pub runtime: RuntimeConfig,
    pub shutdown: ShutdownConfig,
    pub members: members::Config,
    #[cfg(feature = "access")]
    pub access: crate::modules::access::Config,
    #[cfg(not(feature = "access"))]
    pub access: compiled_out::CompiledOut,
    #[cfg(feature = "acr_pull")]
    pub acr_pull: crate::modules::acr_pull::Config,
    #[cfg(not(feature = "acr_pull"))]
    pub acr_pull: compiled_out::CompiledOut,
    #[cfg(feature = "csr_approver")]
    pub csr_approver: crate::modules::csr_approver::Config,
    #[cfg(not(feature = "csr_approver"))]
    pub csr_approver: compiled_out::CompiledOut,
    #[cfg(feature = "gardener")]
    pub gardener: crate::modules::gardener::Config,
    #[cfg(not(feature = "gardener"))]
    pub gardener: compiled_out::CompiledOut,
    #[cfg(feature = "importers")]
    pub importers: crate::modules::importers::Config,
    #[cfg(not(feature = "importers"))]
    pub importers: compiled_out::CompiledOut,
    #[cfg(feature = "token_requestor")]
    pub token_requestor: crate::modules::token_requestor::Config,
    #[cfg(not(feature = "token_requestor"))]
    pub token_requestor: compiled_out::CompiledOut,
    #[cfg(feature = "principal")]
    pub principal: crate::modules::principal::Config,
    #[cfg(not(feature = "principal"))]
    pub principal: compiled_out::CompiledOut,
    #[cfg(feature = "proxy")]
    pub proxy: crate::modules::proxy::Config,
    #[cfg(not(feature = "proxy"))]
    pub proxy: compiled_out::CompiledOut,
}

impl Config {
    pub fn load(layers: &Layers) -> Result<Self, ConfigError> {
        layers.extract(Self::validate)
    }

    pub fn enabled_modules(&self) -> Vec<String> {
        let sections = serde_json::to_value(self).unwrap_or_default();
        let enabled = sections.as_object().into_iter().flatten().filter(|(_, section)| section["enabled"] == true);
        enabled.map(|(name, _)| name.clone()).collect()
    }

    fn validate(&self) -> Result<(), Invalid> {
        self.hub.validate()?;
        self.admin.validate()?;
        self.log.validate()?;
        self.leader_election.validate()?;
        self.memory.validate()?;
        self.runtime.validate()?;
        self.members.validate()?;
        self.access.validate("access")?;
        self.acr_pull.validate("acr_pull")?;
        self.csr_approver.validate("csr_approver")?;
        self.gardener.validate("gardener")?;
        self.importers.validate("importers")?;
        #[cfg(feature = "importers")]
        self.importers.validate_providers("importers", |name| self.members.credential_providers.contains_key(name))?;
        self.token_requestor.validate("token_requestor")?;
        self.principal.validate("principal")?;
        self.proxy.validate("proxy")
    }
}

#[cfg(any(test, not(feature = "default")))]
mod compiled_out {
    use super::{Deserialize, Invalid, Serialize};

    /// The section of a module that this build lacks. Its other keys are ignored, so one file can serve every build.
    #[derive(Clone, Debug, Default, Deserialize, Serialize)]
    #[serde(default)]
    pub struct CompiledOut {
        enabled: bool,
    }

    impl CompiledOut {
        pub fn validate(&self, module: &str) -> Result<(), Invalid> {
            let problem = format!("this build lacks that module; set it to false, or build with `--features {module}`");
            crate::util::config::require(!self.enabled, &format!("{module}.enabled"), &problem)
        }
    }

    #[test]
    fn enabling_it_is_an_error_that_names_the_feature() {
        let section =
            |enabled| serde_json::from_value::<CompiledOut>(serde_json::json!({"enabled": enabled, "listen": 1}));
        assert!(section(false).unwrap().validate("proxy").is_ok());
        let Invalid { key, problem } = section(true).unwrap().validate("proxy").unwrap_err();
        assert!(key == "proxy.enabled" && problem.contains("--features proxy"), "{key}: {problem}");
    }
}
