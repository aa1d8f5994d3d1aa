//! The `csr_approver` section of the config.

use serde::{Deserialize, Serialize};

use super::{
    inventory::{Inventories, Inventory},
    machines::{self, Machines},
    proxmox::{self, Proxmox},
    rules::{self, Rules},
};
use crate::{
    k8s::hub::Hub,
    members::runner::Selection,
    util::config::{Invalid, require},
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    pub clusters: Selection,
    /// Whether a mismatch is denied. A denied kubelet asks again within seconds, where one that is left pending waits
    /// 15 minutes.
    pub deny: bool,
    /// Whether decisions are only reported.
    pub dry_run: bool,
    pub max_expiration_seconds: u64,
    /// The inventories of particular clusters. The first that fits counts.
    pub inventories: Vec<InventoryConfig>,
    /// The inventory of all other clusters: at most one of these three.
    pub proxmox: Option<proxmox::Config>,
    pub machines: Option<machines::Config>,
    pub rules: Option<rules::Config>,
}

/// One inventory, and the clusters that it is for.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct InventoryConfig {
    clusters: Option<Selection>,
    proxmox: Option<proxmox::Config>,
    machines: Option<machines::Config>,
    rules: Option<rules::Config>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: false,
            clusters: Selection::default(),
            deny: false,
            dry_run: false,
            max_expiration_seconds: 367 * 86_400,
            inventories: Vec::new(),
            proxmox: None,
            machines: None,
            rules: None,
        }
    }
}

/// Why an inventory cannot be set up.
#[derive(Debug, thiserror::Error)]
pub enum InventoryError {
    #[error("an inventory is empty")]
    Empty,
    #[error(transparent)]
    Proxmox(#[from] proxmox::ProxmoxSetupError),
    #[error(transparent)]
    NamePattern(#[from] regex::Error),
}

impl InventoryConfig {
    /// How many kinds of inventory are set.
    fn count(&self) -> usize {
        usize::from(self.proxmox.is_some()) + usize::from(self.machines.is_some()) + usize::from(self.rules.is_some())
    }

    fn validate(&self, key: &str) -> Result<(), Invalid> {
        match (&self.proxmox, &self.machines, &self.rules) {
            (Some(proxmox), None, None) => proxmox.validate(&format!("{key}.proxmox")),
            (None, Some(machines), None) => machines.validate(&format!("{key}.machines")),
            (None, None, Some(rules)) => rules.validate(&format!("{key}.rules")),
            _ => require(false, key, "must have exactly one of proxmox, machines and rules"),
        }
    }

    fn build(&self, hub: &Hub) -> Result<Box<dyn Inventory>, InventoryError> {
        match (&self.proxmox, &self.machines, &self.rules) {
            (Some(proxmox), ..) => Ok(Box::new(Proxmox::new(proxmox.clone())?)),
            (_, Some(machines), _) => Ok(Box::new(Machines::new(machines.clone(), hub))),
            (.., Some(rules)) => Ok(Box::new(Rules::new(rules.clone())?)),
            (None, None, None) => Err(InventoryError::Empty),
        }
    }
}

impl Config {
    /// The inventory of the clusters that no entry of `inventories` is for, if there is one.
    fn default_inventory(&self) -> Option<InventoryConfig> {
        let Self { proxmox, machines, rules, .. } = self.clone();
        Some(InventoryConfig { clusters: None, proxmox, machines, rules }).filter(|inventory| inventory.count() > 0)
    }

    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        if !self.enabled {
            return Ok(());
        }
        for (index, inventory) in self.inventories.iter().enumerate() {
            inventory.validate(&format!("{section}.inventories.{index}"))?;
        }
        match self.default_inventory() {
            Some(inventory) => inventory.validate(section),
            None => require(
                !self.inventories.is_empty(),
                &format!("{section}.enabled"),
                "needs an inventory; set proxmox, machines, rules or inventories",
            ),
        }
    }

    pub(super) fn inventories(&self, hub: &Hub) -> Result<Inventories, InventoryError> {
        let mut inventories = Inventories::default();
        for config in self.inventories.iter().chain(&self.default_inventory()) {
            inventories.push(config.clusters.clone(), config.build(hub)?);
        }
        Ok(inventories)
    }
}
