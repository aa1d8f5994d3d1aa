//! The `gardener` section of the config.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    api::is_dns_label,
    util::config::{Invalid, duration, require},
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    /// The `spec.type` of the Extensions that this installation serves.
    pub extension_type: String,
    /// How long waiting goes on before it is reported as an error. It does not end then.
    #[serde(with = "duration")]
    pub timeout: Duration,
    /// Further labels for the MemberClusters.
    pub member_labels: BTreeMap<String, String>,
    /// The Fleet manager for projects that have none of their own.
    pub fleet: Option<FleetConfig>,
    /// The Fleet managers of particular projects. An entry replaces `fleet` whole.
    pub project_fleets: BTreeMap<String, FleetConfig>,
}

/// A Rancher Fleet manager with which shoots are registered.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetConfig {
    /// The manager's kubeconfig. Without one, the manager is the hub.
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: false,
            extension_type: "shoot-fleet-agent".to_owned(),
            timeout: Duration::from_mins(1),
            member_labels: BTreeMap::new(),
            fleet: None,
            project_fleets: BTreeMap::new(),
        }
    }
}

impl Default for FleetConfig {
    fn default() -> Self {
        Self { kubeconfig: None, namespace: "clusters".to_owned(), labels: BTreeMap::new() }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        require(is_dns_label(&self.extension_type), &format!("{section}.extension_type"), "must be a DNS label")?;
        for (project, fleet) in self.fleets().filter(|_| self.enabled) {
            let key =
                project.map_or(format!("{section}.fleet"), |project| format!("{section}.project_fleets.{project}"));
            require(is_dns_label(&fleet.namespace), &format!("{key}.namespace"), "must be a namespace name")?;
            require(
                fleet.kubeconfig.as_ref().is_none_or(|path| path.exists()),
                &format!("{key}.kubeconfig"),
                "there is no such file",
            )?;
        }
        Ok(())
    }

    /// Each Fleet manager with its project, which the default has none of.
    pub fn fleets(&self) -> impl Iterator<Item = (Option<&String>, &FleetConfig)> {
        let projects = self.project_fleets.iter().map(|(project, fleet)| (Some(project), fleet));
        self.fleet.iter().map(|fleet| (None, fleet)).chain(projects)
    }

    pub fn finalizer(&self) -> String {
        format!("extensions.gardener.cloud/{}", self.extension_type)
    }

    /// The name of our ServiceAccount on each shoot.
    pub fn account(&self) -> String {
        format!("extension-{}", self.extension_type)
    }

    /// The name of the Secret that asks for that account's token.
    pub fn access_secret(&self) -> String {
        format!("shoot-access-{}", self.account())
    }

    /// The name of the ManagedResource with that account's rights, and of its Secret.
    pub fn managed_resource(&self) -> String {
        format!("{}-shoot", self.account())
    }
}
