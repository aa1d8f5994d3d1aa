//! Cluster API's Machines on the hub as the inventory.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use kube::Client;
use serde::{Deserialize, Serialize};

use super::{
    claim::{Claim, canonical},
    inventory::{Doubt, Inventory, Machine, for_cluster},
};
use crate::{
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

const FRESH_FOR: Duration = Duration::from_secs(2);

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
        let is_name = |template: &str| crate::api::is_dns_name(&for_cluster(template, "a"));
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
    /// By cluster.
    lists: SingleFlightCache<String, Arc<Vec<Object>>>,
}

impl Machines {
    pub fn new(config: Config, hub: &Hub) -> Self {
        Self { config, hub: hub.client.clone(), lists: SingleFlightCache::default() }
    }
}

async fn list(hub: Client, namespace: String, cluster: String) -> Result<Arc<Vec<Object>>, CachedError> {
    let at = async |version: &str| {
        let machines = ObjectApi::new(&hub, resource(&format!("cluster.x-k8s.io/{version}"), "Machine"));
        machines.search(&namespace, &format!("cluster.x-k8s.io/cluster-name={cluster}")).await
    };
    let listed = match at("v1beta2").await {
        Err(not_served) if not_served.is_not_found() => at("v1beta1").await,
        listed => listed,
    };
    listed
        .map(Arc::new)
        .map_err(|error| CachedError::new(format!("cannot list Machines in {namespace}: {error}"), FRESH_FOR))
}

impl Inventory for Machines {
    fn look_up<'a>(&'a self, cluster: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Doubt>> {
        Box::pin(async move {
            let [namespace, name] =
                [&self.config.namespace, &self.config.cluster_name].map(|it| for_cluster(it, cluster));
            let ask = |_| list(self.hub.clone(), namespace.clone(), name.clone());
            let all = self.lists.join(cluster.to_owned(), |_, age| age < FRESH_FOR, ask).outcome.await?;
            let found: Vec<_> =
                all.iter().filter(|it| it.text("/status/nodeRef/name") == claim.node && !it.is_terminating()).collect();
            let [machine] = found[..] else {
                return Err(Doubt::unknown(
                    "NodeNotFound",
                    format!("{} Machines of {namespace}/{name} have the node {}, not one", found.len(), claim.node),
                ));
            };
            let of_type = |types: &'static [&str]| {
                let entries = machine
                    .list("/status/addresses")
                    .iter()
                    .filter(|it| it["type"].as_str().is_some_and(|kind| types.contains(&kind)));
                entries.filter_map(|entry| entry["address"].as_str())
            };
            let names: Vec<String> = of_type(&["Hostname", "InternalDNS", "ExternalDNS"]).map(canonical).collect();
            let addresses: Vec<_> =
                of_type(&["InternalIP", "ExternalIP"]).filter_map(|text| text.parse().ok()).collect();
            let title = format!("Machine {}", machine.key());
            if names.is_empty() && !claim.names.is_empty() {
                return Err(Doubt::unknown("UnknownAddress", format!("{title} has no names in status.addresses yet")));
            }
            Ok(Machine { title, names, is_complete: !addresses.is_empty(), addresses })
        })
    }
}
