//! A name pattern, address ranges and DNS in place of an inventory.

use std::{net::IpAddr, time::Duration};

use futures::future::{BoxFuture, try_join_all};
use ipnet::IpNet;
use regex::Regex;
use serde::{Deserialize, Serialize};
use tokio::{net::lookup_host, time::timeout};

use super::{
    claim::Claim,
    inventory::{Doubt, Inventory, Machine},
};
use crate::util::config::{Invalid, invalid, require};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Has to match the whole of each name.
    name_pattern: String,
    ip_prefixes: Vec<IpNet>,
    max_dns_names: usize,
    /// Each name is the node's, or that and a domain.
    match_node_name: bool,
    /// Each address is one that the names resolve to.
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

pub struct Rules(Config, Regex);

impl Rules {
    pub fn new(config: Config) -> Result<Self, String> {
        // Alone first, so that `a)|(.*` cannot slip out of the anchors.
        let anchored =
            Regex::new(&config.name_pattern).and_then(|_| Regex::new(&format!("^(?:{})$", config.name_pattern)));
        Ok(Self(config, anchored.map_err(|error| error.to_string())?))
    }

    fn allows_name(&self, node: &str, name: &str) -> bool {
        let is_nodes = name.strip_prefix(node).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        crate::api::is_dns_name(name) && self.1.is_match(name) && (is_nodes || !self.0.match_node_name)
    }

    fn allows_address(&self, address: &IpAddr) -> bool {
        self.0.ip_prefixes.iter().any(|prefix| prefix.contains(address))
    }

    async fn machine<F>(&self, claim: &Claim, resolve: impl Fn(String) -> F) -> Result<Machine, Doubt>
    where
        F: Future<Output = Option<Vec<IpAddr>>>,
    {
        if claim.names.len() > self.0.max_dns_names {
            return Err(Doubt::mismatch(
                "ForeignName",
                format!("{:?} are more names than max_dns_names allows", claim.names),
            ));
        }
        let names: Vec<String> =
            claim.names.iter().filter(|name| self.allows_name(&claim.node, name)).cloned().collect();
        let addresses = claim.addresses.iter().copied().filter(|address| self.allows_address(address)).collect();
        let mut machine =
            Machine { title: format!("node {} by the rules", claim.node), names, addresses, is_complete: true };
        if !self.0.resolve || machine.vouches_for(claim).is_err() {
            return Ok(machine);
        }

        // A request with addresses only must not get round DNS.
        let names = if claim.names.is_empty() { std::slice::from_ref(&claim.node) } else { &claim.names };
        // Resolvers read a numeric name as the address itself.
        let is_numeric = |name: &str| {
            name.rsplit('.')
                .next()
                .is_some_and(|last| last.starts_with("0x") || last.bytes().all(|it| it.is_ascii_digit()))
        };
        if let Some(name) = names.iter().find(|name| is_numeric(name) || !self.allows_name(&claim.node, name)) {
            return Err(Doubt::mismatch("ForeignName", format!("{name:?} is not a name that name_pattern allows")));
        }
        let lookups = names.iter().map(|name| async {
            resolve(name.clone())
                .await
                .ok_or_else(|| Doubt::unknown("InventoryUnavailable", format!("{:?} does not resolve", name.as_str())))
        });
        machine.addresses = try_join_all(lookups).await?.concat();
        match machine.addresses.iter().find(|address| !self.allows_address(address)) {
            Some(outside) => Err(Doubt::mismatch(
                "ForeignName",
                format!("{names:?} resolve to {outside}, which is outside ip_prefixes"),
            )),
            None => Ok(machine),
        }
    }
}

impl Inventory for Rules {
    fn look_up<'a>(&'a self, _: &'a str, claim: &'a Claim) -> BoxFuture<'a, Result<Machine, Doubt>> {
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
        assert_eq!(outcome.map_err(|doubt| (doubt.is_final, doubt.reason)), expected, "{claim:?}");
    }
}
