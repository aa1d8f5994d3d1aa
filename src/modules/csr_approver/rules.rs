//! A name pattern, address ranges and DNS in place of an inventory.

use std::{net::IpAddr, time::Duration};

use futures::future::{BoxFuture, try_join_all};
use ipnet::IpNet;
use regex::Regex;
use serde::{Deserialize, Serialize};
use tokio::{net::lookup_host, time::timeout};

use super::{
    claim::Claim,
    inventory::{Inventory, Machine},
    rejection::{MismatchReason, Rejection, UnknownReason},
};
use crate::{
    api::is_dns_name,
    util::config::{Invalid, invalid, require},
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A regular expression that has to match the whole of each name.
    name_pattern: String,
    ip_prefixes: Vec<IpNet>,
    max_dns_names: usize,
    /// Whether each name has to be the node's, or that and a domain.
    match_node_name: bool,
    /// Whether each address has to be one that the names resolve to.
    resolve: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name_pattern: String::new(),
            ip_prefixes: Vec::new(),
            max_dns_names: 1,
            match_node_name: true,
            resolve: true,
        }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        require(
            !self.name_pattern.is_empty(),
            &format!("{section}.name_pattern"),
            "must be a regular expression for nodes' names",
        )?;
        require(
            !self.ip_prefixes.is_empty(),
            &format!("{section}.ip_prefixes"),
            "must list the nodes' networks, such as [10.0.0.0/24]",
        )?;
        Rules::new(self.clone()).map(drop).map_err(invalid(format!("{section}.name_pattern")))
    }
}

pub struct Rules {
    config: Config,
    /// The config's pattern, anchored at both ends.
    name_pattern: Regex,
}

impl Rules {
    pub fn new(config: Config) -> Result<Self, regex::Error> {
        // It is compiled alone first, so that `a)|(.*` cannot slip out of the anchors.
        Regex::new(&config.name_pattern)?;
        let name_pattern = Regex::new(&format!("^(?:{})$", config.name_pattern))?;
        Ok(Self { config, name_pattern })
    }

    fn allows_name(&self, node: &str, name: &str) -> bool {
        let is_nodes = name.strip_prefix(node).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        is_dns_name(name) && self.name_pattern.is_match(name) && (is_nodes || !self.config.match_node_name)
    }

    fn allows_address(&self, address: &IpAddr) -> bool {
        self.config.ip_prefixes.iter().any(|prefix| prefix.contains(address))
    }

    /// The part of a claim that the rules allow. `resolve` gives the addresses of a name.
    async fn machine<F>(&self, claim: &Claim, resolve: impl Fn(String) -> F) -> Result<Machine, Rejection>
    where
        F: Future<Output = Option<Vec<IpAddr>>>,
    {
        if claim.names.len() > self.config.max_dns_names {
            return Err(foreign_name(format!("{:?} are more names than max_dns_names allows", claim.names)));
        }
        let mut machine = Machine {
            title: format!("node {} by the rules", claim.node),
            names: claim.names.iter().filter(|name| self.allows_name(&claim.node, name)).cloned().collect(),
            addresses: claim.addresses.iter().copied().filter(|address| self.allows_address(address)).collect(),
            incomplete: None,
        };
        if !self.config.resolve || machine.vouches_for(claim).is_err() {
            return Ok(machine);
        }

        // A request with addresses only must not get round DNS.
        let names = if claim.names.is_empty() { std::slice::from_ref(&claim.node) } else { &claim.names };
        if let Some(name) = names.iter().find(|name| is_numeric(name) || !self.allows_name(&claim.node, name)) {
            return Err(foreign_name(format!("{name:?} is not a name that name_pattern allows")));
        }
        let lookups = names.iter().map(|name| async {
            resolve(name.clone()).await.ok_or_else(|| {
                Rejection::unknown(
                    UnknownReason::InventoryUnavailable,
                    format!("{:?} does not resolve on the hub", name.as_str()),
                )
            })
        });
        machine.addresses = try_join_all(lookups).await?.concat();
        match machine.addresses.iter().find(|address| !self.allows_address(address)) {
            Some(outside) => Err(foreign_name(format!("{names:?} resolve to {outside}, which is outside ip_prefixes"))),
            None => Ok(machine),
        }
    }
}

fn foreign_name(message: String) -> Rejection {
    Rejection::mismatch(MismatchReason::ForeignName, message)
}

/// Whether a resolver would read a name as an address.
fn is_numeric(name: &str) -> bool {
    let last_label = name.rsplit('.').next().unwrap_or_default();
    last_label.starts_with("0x") || last_label.bytes().all(|byte| byte.is_ascii_digit())
}

impl Inventory for Rules {
    fn look_up<'a>(&'a self, _: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Rejection>> {
        let resolve = |name: String| async move {
            let found = timeout(LOOKUP_TIMEOUT, lookup_host((name, 0))).await.ok()?.ok()?;
            Some(found.map(|address| address.ip().to_canonical()).collect())
        };
        Box::pin(self.machine(claim, resolve))
    }
}

#[tokio::test]
async fn names_are_anchored_and_dns_must_agree() {
    let config = Config {
        name_pattern: r"[a-z]+(\.example)?".into(),
        ip_prefixes: vec!["10.0.0.0/24".parse().unwrap()],
        ..Config::default()
    };
    let rules = Rules::new(config).unwrap();
    let dns = |name: String| async move {
        let known = [("a", "10.0.0.1"), ("a.example", "10.0.0.1"), ("auth.example", "10.0.0.2"), ("out", "192.0.2.1")];
        known.iter().find(|entry| entry.0 == name).map(|entry| vec![entry.1.parse().unwrap()])
    };
    for (node, names, address, expected) in [
        ("a", vec!["a.example"], "10.0.0.1", Ok(())),
        ("a", vec![], "10.0.0.1", Ok(())),
        ("a", vec![], "10.0.0.2", Err((true, "ForeignAddress"))),
        ("a", vec!["auth.example"], "10.0.0.2", Err((true, "ForeignName"))),
        ("a", vec!["a.example.evil"], "10.0.0.1", Err((true, "ForeignName"))),
        ("a", vec!["a", "a.example"], "10.0.0.1", Err((true, "ForeignName"))),
        ("lb.internal", vec![], "10.0.0.1", Err((true, "ForeignName"))),
        ("10.0.0.1", vec![], "10.0.0.1", Err((true, "ForeignName"))),
        ("out", vec!["out"], "10.0.0.1", Err((true, "ForeignName"))),
        ("new", vec!["new"], "10.0.0.1", Err((false, "InventoryUnavailable"))),
    ] {
        let claim = Claim {
            node: node.into(),
            names: names.into_iter().map(String::from).collect(),
            addresses: vec![address.parse().unwrap()],
        };
        let outcome = rules.machine(&claim, dns).await.and_then(|machine| machine.vouches_for(&claim));
        let summary = |rejection: Rejection| (matches!(rejection, Rejection::Mismatch { .. }), rejection.reason());
        assert_eq!(outcome.map_err(summary), expected, "{claim:?}");
    }
}
