use serde::{Deserialize, Serialize};

use super::{
    Inventories, inventory::Inventory, machines, machines::Machines, proxmox, proxmox::Proxmox, rules, rules::Rules,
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
    /// A denied kubelet asks again within seconds, where one that is left pending waits 15 minutes.
    pub deny: bool,
    pub dry_run: bool,
    pub max_expiration_seconds: u64,
    /// For particular clusters. The first that fits counts.
    pub inventories: Vec<Choice>,
    /// For all other clusters: at most one of these three.
    pub proxmox: Option<proxmox::Config>,
    pub machines: Option<machines::Config>,
    pub rules: Option<rules::Config>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Choice {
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

impl Choice {
    fn count(&self) -> usize {
        usize::from(self.proxmox.is_some()) + usize::from(self.machines.is_some()) + usize::from(self.rules.is_some())
    }
}

impl Config {
    /// Each with its key below the section.
    fn choices(&self) -> Vec<(String, Choice)> {
        let Self { proxmox, machines, rules, .. } = self.clone();
        let others = Some(Choice { clusters: None, proxmox, machines, rules }).filter(|choice| choice.count() > 0);
        let listed = self
            .inventories
            .iter()
            .enumerate()
            .map(|(index, choice)| (format!(".inventories.{index}"), choice.clone()));
        listed.chain(others.map(|choice| (String::new(), choice))).collect()
    }

    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        if !self.enabled {
            return Ok(());
        }
        require(
            !self.choices().is_empty(),
            &format!("{section}.enabled"),
            "needs an inventory; set proxmox, machines, rules or inventories",
        )?;
        for (key, choice) in self.choices() {
            let key = format!("{section}{key}");
            require(choice.count() == 1, &key, "must have exactly one of proxmox, machines and rules")?;
            choice.proxmox.iter().try_for_each(|it| it.validate(&format!("{key}.proxmox")))?;
            choice.machines.iter().try_for_each(|it| it.validate(&format!("{key}.machines")))?;
            choice.rules.iter().try_for_each(|it| it.validate(&format!("{key}.rules")))?;
        }
        Ok(())
    }

    pub fn inventories(&self, hub: &Hub) -> Result<Inventories, String> {
        let build = |Choice { clusters, proxmox, machines, rules }| {
            let inventory: Box<dyn Inventory> = match (proxmox, machines, rules) {
                (Some(config), ..) => Box::new(Proxmox::new(config)?),
                (_, Some(config), _) => Box::new(Machines::new(config, hub)),
                (.., rules) => Box::new(Rules::new(rules.ok_or("an inventory is empty")?)?),
            };
            Ok((clusters, inventory))
        };
        self.choices().into_iter().map(|(_, choice)| build(choice)).collect()
    }
}
