//! Reading Proxmox's replies. No I/O happens here.

use std::net::IpAddr;

use ipnet::IpNet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::util::json::elements;

/// The characters that are escaped in a host's name.
const HOST_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
const MAX_INTERFACES: u8 = 32;

/// A virtual machine or a container, both of which Proxmox calls guests.
pub struct Guest {
    /// What messages call it.
    pub title: String,
    /// Its path below the API's root.
    pub path: String,
    /// Whether it is a virtual machine.
    pub is_vm: bool,
}

impl Guest {
    /// The guest of an entry in the list of resources.
    pub(super) fn read(entry: &Value) -> Option<Self> {
        let kind = entry["type"].as_str().filter(|kind| matches!(*kind, "qemu" | "lxc"))?;
        let id = entry["vmid"].as_u64()?;
        let host = utf8_percent_encode(entry["node"].as_str().filter(|host| is_segment(host))?, HOST_ESCAPES);
        Some(Self { title: format!("guest {id}"), path: format!("/nodes/{host}/{kind}/{id}"), is_vm: kind == "qemu" })
    }

    /// The addresses in a guest's config, and whether those are all: none is left to DHCP or to the guest itself.
    pub fn static_addresses(&self, config: &Value) -> (Vec<IpAddr>, bool) {
        let prefix = if self.is_vm { "ipconfig" } else { "net" };
        let mut addresses = Vec::new();
        let mut has_others = false;
        for index in 0..MAX_INTERFACES {
            let Some(settings) = config[format!("{prefix}{index}")].as_str() else {
                has_others |= config[format!("net{index}")].is_string();
                continue;
            };
            for setting in settings.split(',') {
                let Some(("ip" | "ip6", value)) = setting.split_once('=') else { continue };
                match value.parse::<IpNet>() {
                    Ok(network) => addresses.push(network.addr()),
                    Err(_) => has_others = true,
                }
            }
        }
        let is_complete = !addresses.is_empty() && !has_others;
        (addresses, is_complete)
    }
}

/// Whether a name is one segment of a path. Encoding it is not enough: a server may decode a path before it splits it.
fn is_segment(host: &str) -> bool {
    !matches!(host, "" | "." | "..") && !host.contains('/')
}

/// The addresses that a VM's agent or a container reports, without loopback.
pub fn reported_addresses(reply: &Value) -> impl Iterator<Item = IpAddr> {
    let interfaces = reply.get("result").unwrap_or(reply).as_array().into_iter().flatten();
    let addresses = interfaces.flat_map(|interface| {
        let listed = elements(interface, "ip-addresses").filter_map(|entry| entry["ip-address"].as_str()?.parse().ok());
        // Older releases give only these for a container.
        let single = ["inet", "inet6"].map(|family| interface[family].as_str()?.parse::<IpNet>().ok());
        listed.chain(single.into_iter().flatten().map(|network| network.addr()))
    });
    addresses.filter(|address: &IpAddr| !address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn loopback_does_not_count_in_any_notation() {
        let entries =
            ["127.0.0.1", "::1", "::ffff:127.0.0.1", "10.0.0.5"].map(|address| json!({"ip-address": address}));
        let reply = json!({"result": [{"ip-addresses": entries}]});
        assert_eq!(Vec::from_iter(reported_addresses(&reply)), [IpAddr::from([10, 0, 0, 5])]);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn only_the_hosts_own_addresses_count_in_any_order(
            settings in Just(vec![
                "ip=10.0.0.5/24", "gw=10.0.0.1", "ip6=fd00::5/64", "gw6=fd00::1", "name=ip=10.0.0.9/8", "ip", "=",
            ]).prop_shuffle(),
            index in 0..32, is_vm: bool, has_dhcp: bool,
        ) {
            let (own, other) = if is_vm { ("ipconfig", "net") } else { ("net", "ipconfig") };
            let mut config = json!({format!("{other}0"): "ip=10.0.0.7/24"});
            config[format!("{own}{index}")] = settings.join(",").into();
            config[format!("{own}{}", (index + 1) % 32)] = if has_dhcp { "ip=dhcp,ip6=auto" } else { "" }.into();
            let guest = Guest { title: String::new(), path: String::new(), is_vm };
            let (mut addresses, is_complete) = guest.static_addresses(&config);
            addresses.sort();
            let has_bare_interface = is_vm && !matches!(index, 0 | 31);
            let expected = ("[10.0.0.5, fd00::5]".to_owned(), !has_dhcp && !has_bare_interface);
            prop_assert_eq!((format!("{addresses:?}"), is_complete), expected);
        }
    }
}
