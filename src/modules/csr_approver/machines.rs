//! Cluster API's Machines on the hub as the inventory.

use std::{net::IpAddr, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use ipnet::IpNet;
use kube::Client;
use serde::{Deserialize, Serialize};

use super::{
    claim::{Claim, canonical},
    inventory::{Inventory, Machine, for_cluster},
    rejection::{Rejection, UnknownReason},
};
use crate::{
    api::{is_dns_name, keys::CAPI_CLUSTER_NAME},
    k8s::{
        hub::Hub,
        object::{Object, ObjectExt},
        object_api::{ObjectApi, resource},
    },
    util::{
        config::{Invalid, require},
        single_flight::{CachedError, SingleFlightCache},
    },
};

/// How long a list of Machines, or the failure to get one, is reused.
const CACHE_TTL: Duration = Duration::from_secs(2);

/// Where a cluster's Machines are. In both fields, `{cluster}` stands for its name.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    namespace: String,
    cluster_name: String,
}

impl Default for Config {
    fn default() -> Self {
        Self { namespace: String::new(), cluster_name: "{cluster}".to_owned() }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let is_name = |template: &str| is_dns_name(&for_cluster(template, "a"));
        require(
            is_name(&self.namespace),
            &format!("{section}.namespace"),
            "must be the Machines' namespace, in which {cluster} stands for the member",
        )?;
        require(is_name(&self.cluster_name), &format!("{section}.cluster_name"), "must be the name of the Cluster")
    }
}

pub struct Machines {
    config: Config,
    hub: Client,
    /// The Machines, by cluster.
    lists: SingleFlightCache<String, Arc<Vec<Object>>>,
}

impl Machines {
    pub fn new(config: Config, hub: &Hub) -> Self {
        Self { config, hub: hub.client.clone(), lists: SingleFlightCache::default() }
    }

    async fn machine(&self, cluster: &str, claim: &Claim) -> Result<Machine, Rejection> {
        let namespace = for_cluster(&self.config.namespace, cluster);
        let name = for_cluster(&self.config.cluster_name, cluster);
        let ask = |_| list(self.hub.clone(), namespace.clone(), name.clone());
        let all = self.lists.join(cluster.to_owned(), |_, age| age < CACHE_TTL, ask).outcome.await?;
        let has_node = |machine: &&Object| machine.text("/status/nodeRef/name") == claim.node;
        let found: Vec<_> = all.iter().filter(has_node).filter(|machine| !machine.is_terminating()).collect();
        let [machine] = found[..] else {
            let message =
                format!("{} Machines of {namespace}/{name} have the node {}, not one", found.len(), claim.node);
            return Err(Rejection::unknown(UnknownReason::NodeNotFound, message));
        };

        let mut names = Vec::new();
        let mut addresses = Vec::new();
        for entry in machine.list("/status/addresses") {
            let Some(address) = entry["address"].as_str() else { continue };
            match entry["type"].as_str() {
                Some("Hostname" | "InternalDNS" | "ExternalDNS") => names.push(canonical(address)),
                Some("InternalIP" | "ExternalIP") => {
                    // Some providers write a prefix length too.
                    addresses
                        .extend(address.parse::<IpAddr>().or(address.parse().map(|network: IpNet| network.addr())));
                }
                _ => {}
            }
        }
        let title = format!("Machine {}", machine.key());
        if names.is_empty() && addresses.is_empty() {
            let message = format!("{title} has nothing in status.addresses yet");
            return Err(Rejection::unknown(UnknownReason::UnknownAddress, message));
        }
        // Some providers publish only addresses. The node's name is then known from `nodeRef` alone.
        if names.is_empty() {
            names.push(claim.node.clone());
        }
        let incomplete = addresses.is_empty().then_some("its status.addresses has no IP address yet");
        Ok(Machine { title, names, addresses, incomplete })
    }
}

/// Lists the Machines of one Cluster, in the newest version that the hub serves.
async fn list(hub: Client, namespace: String, cluster: String) -> Result<Arc<Vec<Object>>, CachedError> {
    let at = async |version: &str| {
        let machines = ObjectApi::new(&hub, resource(&format!("cluster.x-k8s.io/{version}"), "Machine"));
        machines.search(&namespace, &format!("{CAPI_CLUSTER_NAME}={cluster}")).await
    };
    let listed = match at("v1beta2").await {
        Err(not_served) if not_served.is_not_found() => at("v1beta1").await,
        listed => listed,
    };
    listed
        .map(Arc::new)
        .map_err(|error| CachedError::new(format!("cannot list Machines in {namespace}: {error}"), CACHE_TTL))
}

impl Inventory for Machines {
    fn look_up<'a>(&'a self, cluster: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Rejection>> {
        Box::pin(self.machine(cluster, claim))
    }
}
