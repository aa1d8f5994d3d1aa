//! Something other than the node that knows what the node is.

use std::net::IpAddr;

use futures::future::BoxFuture;

use super::claim::Claim;
use crate::util::single_flight::CachedError;

pub trait Inventory: Send + Sync {
    /// The names and addresses of the claim's node. The claim's own serve only to spare needless questions.
    fn look_up<'a>(&'a self, cluster: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Doubt>>;
}

pub struct Machine {
    /// For messages, such as `guest 100`.
    pub title: String,
    /// In canonical form.
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    /// False if it may have more than the inventory knows yet, as with DHCP.
    pub is_complete: bool,
}

/// Why a request is not approved.
#[derive(Debug)]
pub struct Doubt {
    /// Asking again would not help.
    pub is_final: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Doubt {
    pub fn mismatch(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_final: true, reason, message: message.into() }
    }

    pub fn unknown(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_final: false, reason, message: message.into() }
    }
}

impl From<CachedError> for Doubt {
    fn from(error: CachedError) -> Self {
        Self::unknown("InventoryUnavailable", error.message)
    }
}

impl Machine {
    pub fn vouches_for(&self, claim: &Claim) -> Result<(), Doubt> {
        if let Some(name) = claim.names.iter().find(|name| !self.names.contains(name)) {
            let name = crate::util::text::truncate(name, 256);
            return Err(Doubt::mismatch("ForeignName", format!("the name {name:?} does not belong to {}", self.title)));
        }
        match claim.addresses.iter().find(|address| !self.addresses.contains(address)) {
            None => Ok(()),
            Some(address) if self.is_complete => Err(Doubt::mismatch(
                "ForeignAddress",
                format!("the address {address} does not belong to {}", self.title),
            )),
            Some(address) => Err(Doubt::unknown(
                "UnknownAddress",
                format!("the address {address} is not known to belong to {}", self.title),
            )),
        }
    }
}

/// Lets one setting name something different for each cluster.
pub fn for_cluster(template: &str, cluster: &str) -> String {
    template.replace("{cluster}", cluster)
}
