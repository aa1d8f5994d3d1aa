//! Proxmox VE as the inventory.

mod client;
mod guest;

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use futures::future::BoxFuture;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use self::client::ProxmoxClient;
#[cfg(fuzzing)]
pub use self::guest::reported_addresses;
pub use self::{client::ProxmoxSetupError, guest::Guest};
use super::{
    claim::{Claim, canonical},
    inventory::{Inventory, Machine, for_cluster},
    rejection::{Rejection, UnknownReason},
};
use crate::{
    net::rest_client::check_url,
    util::config::{Invalid, invalid, require},
};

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
    /// The networks within which the guest agent is believed. There are none by default: the guest writes its answer.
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
        let listed = self.client.get("/cluster/resources?type=vm").await?;
        let guest = Guest::find(&listed, &claim.node, &for_cluster(pool, cluster), &for_cluster(tag, cluster))?;
        let config = self.client.get(&format!("{}/config?current=1", guest.path)).await?;
        // The list lags, and its id may have gone to another guest meanwhile.
        if config["name"].as_str().or(config["hostname"].as_str()).is_some_and(|name| name != claim.node) {
            let message = format!("{} is no longer called {}", guest.title, claim.node);
            return Err(Rejection::unknown(UnknownReason::NodeNotFound, message));
        }

        let (addresses, is_complete) = guest.static_addresses(&config);
        let in_domain = |suffix: &String| canonical(&format!("{}.{}", claim.node, suffix.trim_start_matches('.')));
        let names = dns_suffixes.iter().map(in_domain).chain([claim.node.clone()]).collect();
        let mut machine = Machine { title: guest.title, names, addresses, is_complete };

        let is_within = |address: &IpAddr| prefixes.iter().any(|prefix| prefix.contains(address));
        let unexplained: Vec<_> =
            claim.addresses.iter().filter(|address| !machine.addresses.contains(address)).collect();
        if guest.is_vm && !unexplained.is_empty() && unexplained.into_iter().all(is_within) {
            let reported = self.client.get(&format!("{}/agent/network-get-interfaces", guest.path)).await?;
            machine.addresses.extend(guest::reported_addresses(&reported).filter(is_within));
            machine.is_complete = false;
        }
        Ok(machine)
    }
}

impl Inventory for Proxmox {
    fn look_up<'a>(&'a self, cluster: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Rejection>> {
        Box::pin(self.machine(cluster, claim))
    }
}
