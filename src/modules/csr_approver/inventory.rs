//! Something other than the node that knows what the node is.

use std::net::IpAddr;

use futures::future::BoxFuture;

use super::{
    claim::Claim,
    rejection::{MismatchReason, Rejection, UnknownReason},
};
use crate::{
    members::runner::{Cluster, Selection},
    util::text::truncate,
};

pub trait Inventory: Send + Sync {
    /// The names and addresses of the claim's node. The claim's own serve only to spare needless questions.
    fn look_up<'a>(&'a self, cluster: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Rejection>>;

    /// What its login lacks to see this cluster's nodes, each such as `Pool.Audit on /pool/east`.
    fn missing_privileges<'a>(&'a self, _cluster: &'a str) -> BoxFuture<'a, Result<Vec<String>, Rejection>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

/// The configured inventories, in order.
#[derive(Default)]
pub struct Inventories(Vec<ScopedInventory>);

struct ScopedInventory {
    /// The clusters that it is for. `None` means all.
    clusters: Option<Selection>,
    inventory: Box<dyn Inventory>,
}

impl Inventories {
    pub fn push(&mut self, clusters: Option<Selection>, inventory: Box<dyn Inventory>) {
        self.0.push(ScopedInventory { clusters, inventory });
    }

    /// The first inventory that is for this cluster.
    pub fn of(&self, cluster: &Cluster) -> Option<&dyn Inventory> {
        let scoped =
            self.0.iter().find(|scoped| scoped.clusters.as_ref().is_none_or(|clusters| clusters.includes(cluster)))?;
        Some(&*scoped.inventory)
    }
}

/// What an inventory knows about a node.
pub struct Machine {
    /// What messages call it, such as `guest 100`.
    pub title: String,
    /// Its DNS names, in canonical form.
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    /// Why it may have more addresses than those, as with DHCP, and what to do about that.
    pub incomplete: Option<&'static str>,
}

impl Machine {
    /// Checks that every name and address in a claim is this machine's.
    pub fn vouches_for(&self, claim: &Claim) -> Result<(), Rejection> {
        let title = &self.title;
        if let Some(name) = claim.names.iter().find(|name| !self.names.contains(name)) {
            let message = format!("the name {:?} does not belong to {title}", truncate(name, 256));
            return Err(Rejection::mismatch(MismatchReason::ForeignName, message));
        }
        let Some(address) = claim.addresses.iter().find(|address| !self.addresses.contains(address)) else {
            return Ok(());
        };
        let Some(cause) = self.incomplete else {
            let message = format!("the address {address} does not belong to {title}");
            return Err(Rejection::mismatch(MismatchReason::ForeignAddress, message));
        };
        let message = format!("the address {address} is not known to belong to {title}: {cause}");
        Err(Rejection::unknown(UnknownReason::UnknownAddress, message))
    }
}

/// A setting with `{cluster}` filled in, which lets it name something different for each cluster.
pub fn for_cluster(template: &str, cluster: &str) -> String {
    template.replace("{cluster}", cluster)
}
