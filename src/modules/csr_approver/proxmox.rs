//! Proxmox VE as the inventory.

mod client;
mod guest;
mod privileges;
mod search;

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use futures::future::BoxFuture;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use self::client::ProxmoxClient;
#[cfg(fuzzing)]
pub use self::guest::{Guest, reported_addresses};
pub use self::{client::ProxmoxSetupError, search::Search};
use super::{
    claim::Claim,
    inventory::{Inventory, Machine, for_cluster},
    rejection::{Rejection, UnknownReason},
};
use crate::{
    net::rest_client::check_url,
    util::config::{Invalid, invalid, require},
};

const GUESTS: &str = "/cluster/resources?type=vm";

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    url: String,
    /// Other hosts of the same Proxmox cluster.
    fallback_urls: Vec<String>,
    ca_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    /// The user who logs in for a ticket, instead of a token.
    username: String,
    password_file: Option<PathBuf>,
    /// Which guests are a cluster's. In both, `{cluster}` stands for its name.
    pool: String,
    tag: String,
    /// The domains in which a guest's name also belongs to it.
    dns_suffixes: Vec<String>,
    /// The networks within which a guest is believed about its addresses. There are none by default: it can say anything.
    guest_agent_prefixes: Vec<IpNet>,
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        check_url(&self.url, false).map_err(invalid(format!("{section}.url")))?;
        for url in &self.fallback_urls {
            check_url(url, false).map_err(invalid(format!("{section}.fallback_urls")))?;
        }
        let has_one_login = self.token_file.is_some() != self.password_file.is_some()
            && self.username.is_empty() == self.password_file.is_none();
        require(has_one_login, section, "needs either token_file, or username and password_file")?;
        ProxmoxClient::new(self).map(drop).map_err(invalid(section.to_owned()))
    }
}

pub struct Proxmox {
    config: Config,
    client: Arc<ProxmoxClient>,
}

impl Proxmox {
    pub fn new(config: Config) -> Result<Self, ProxmoxSetupError> {
        Ok(Self { client: Arc::new(ProxmoxClient::new(&config)?), config })
    }

    async fn machine(&self, cluster: &str, claim: &Claim) -> Result<Machine, Rejection> {
        let Config { pool, tag, dns_suffixes, guest_agent_prefixes: prefixes, .. } = &self.config;
        let listed = self.client.get(GUESTS).await?;
        let (pool, tag) = (for_cluster(pool, cluster), for_cluster(tag, cluster));
        let search = Search { listed: &listed, pool: &pool, tag: &tag, suffixes: dns_suffixes };
        let guest = search.find(&claim.node)?;
        let config = self.client.get(&format!("{}/config?current=1", guest.path)).await?;
        // The list lags, and its id may have gone to another guest meanwhile.
        if config["name"]
            .as_str()
            .or(config["hostname"].as_str())
            .is_some_and(|name| !search.is_same_host(name, &claim.node))
        {
            let message = format!("{} is no longer called {}", guest.title, claim.node);
            return Err(Rejection::unknown(UnknownReason::NodeNotFound, message));
        }

        let is_only_its = |name: &&String| search.find(name).is_ok_and(|found| found.path == guest.path);
        let names = claim.names.iter().filter(is_only_its).cloned().collect();
        let (mut addresses, is_complete) = guest.static_addresses(&config);
        let mut incomplete = (!is_complete).then_some(
            "its config does not have all its addresses; list their network in guest_agent_prefixes, or for Cluster API \
             use machines",
        );
        let is_within = |address: &IpAddr| prefixes.iter().any(|prefix| prefix.contains(address));
        let unexplained: Vec<_> = claim.addresses.iter().filter(|address| !addresses.contains(address)).collect();
        if !unexplained.is_empty() && unexplained.into_iter().all(is_within) {
            let endpoint = if guest.is_vm { "agent/network-get-interfaces" } else { "interfaces" };
            let reported = self.client.get(&format!("{}/{endpoint}", guest.path)).await?;
            addresses.extend(guest::reported_addresses(&reported).filter(is_within));
            incomplete = Some("the guest does not report it");
        }
        Ok(Machine { title: guest.title, names, addresses, incomplete })
    }

    async fn lacks(&self, cluster: &str) -> Result<Vec<String>, Rejection> {
        let granted = self.client.get("/access/permissions").await?;
        let asks_agents = !self.config.guest_agent_prefixes.is_empty()
            && self.client.get(GUESTS).await?.as_array().into_iter().flatten().any(|guest| guest["type"] == "qemu");
        Ok(privileges::missing(&granted, &for_cluster(&self.config.pool, cluster), asks_agents))
    }
}

impl Inventory for Proxmox {
    fn look_up<'a>(&'a self, cluster: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Rejection>> {
        Box::pin(self.machine(cluster, claim))
    }

    fn missing_privileges<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, Result<Vec<String>, Rejection>> {
        Box::pin(self.lacks(cluster))
    }
}
