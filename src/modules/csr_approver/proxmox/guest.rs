//! Reading Proxmox's replies. No I/O happens here.

use std::net::IpAddr;

use ipnet::IpNet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::modules::csr_approver::inventory::Doubt;

const HOST: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

pub struct Guest {
    pub title: String,
    /// Below the API's root.
    pub path: String,
    /// As opposed to a container.
    pub is_vm: bool,
}

impl Guest {
    /// Only ids are unique. A guest that is new, hidden by an ACL or on a host that is down looks like none at all, so
    /// nothing here is final. An empty `pool` or `tag` does not narrow the search.
    pub fn find(listed: &Value, name: &str, pool: &str, tag: &str) -> Result<Self, Doubt> {
        let has_tag =
            |guest: &Value| guest["tags"].as_str().is_some_and(|tags| tags.split([';', ',', ' ']).any(|it| it == tag));
        let is_it = |guest: &&Value| {
            let is_in_scope = (pool.is_empty() || guest["pool"] == pool) && (tag.is_empty() || has_tag(guest));
            guest["name"] == name && guest["status"] == "running" && guest["template"] != 1 && is_in_scope
        };
        let found: Vec<&Value> = listed.as_array().into_iter().flatten().filter(is_it).collect();
        let read = |guest: &Value| {
            let (kind, id) =
                (guest["type"].as_str().filter(|kind| matches!(*kind, "qemu" | "lxc"))?, guest["vmid"].as_u64()?);
            let host = utf8_percent_encode(guest["node"].as_str().filter(|host| is_segment(host))?, HOST).to_string();
            Some(Self {
                title: format!("guest {id}"),
                path: format!("/nodes/{host}/{kind}/{id}"),
                is_vm: kind == "qemu",
            })
        };
        let only = if let [guest] = found[..] { read(guest) } else { None };
        only.ok_or_else(|| {
            Doubt::unknown(
                "NodeNotFound",
                format!("{} running guests in scope are called {name}, not one; has the login VM.Audit?", found.len()),
            )
        })
    }

    /// Also returns whether those are all: none is left to DHCP or to the guest itself.
    pub fn static_addresses(&self, config: &Value) -> (Vec<IpAddr>, bool) {
        let prefix = if self.is_vm { "ipconfig" } else { "net" };
        let interfaces = (0..32).filter_map(|index| config[format!("{prefix}{index}")].as_str());
        let settings =
            interfaces.flat_map(|interface| interface.split(',')).filter_map(|setting| setting.split_once('='));
        let values: Vec<_> = settings
            .filter(|(key, _)| matches!(*key, "ip" | "ip6"))
            .map(|(_, value)| value.parse::<IpNet>().ok())
            .collect();
        let is_unset =
            |index| config[format!("net{index}")].is_string() && !config[format!("{prefix}{index}")].is_string();
        (
            values.iter().flatten().map(IpNet::addr).collect(),
            !values.is_empty() && !(0..32).any(is_unset) && values.iter().all(Option::is_some),
        )
    }
}

/// Encoding is not enough: a server may decode a path before it splits it.
fn is_segment(host: &str) -> bool {
    !matches!(host, "" | "." | "..") && !host.contains('/')
}

pub fn reported_addresses(reply: &Value) -> impl Iterator<Item = IpAddr> {
    let entries = reply["result"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|interface| interface["ip-addresses"].as_array())
        .flatten();
    entries
        .filter_map(|entry| entry["ip-address"].as_str()?.parse::<IpAddr>().ok())
        .filter(|address| !address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_hosts_name_cannot_change_the_shape_of_the_path() {
        let path = |host| {
            let listed = json!([{"name": "web", "status": "running", "type": "qemu", "vmid": 1, "node": host}]);
            Guest::find(&listed, "web", "", "").ok().map(|guest| guest.path)
        };
        assert_eq!(path("pve-1").as_deref(), Some("/nodes/pve-1/qemu/1"));
        assert_eq!(["", "..", "a/qemu/2"].map(path), [None, None, None]);
    }

    #[test]
    fn loopback_does_not_count_in_any_notation() {
        let entries = ["127.0.0.1", "::1", "::ffff:127.0.0.1", "10.0.0.5"].map(|it| json!({"ip-address": it}));
        let reply = json!({"result": [{"ip-addresses": entries}]});
        assert_eq!(Vec::from_iter(reported_addresses(&reply)), [IpAddr::from([10, 0, 0, 5])]);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn only_the_hosts_own_addresses_count_in_any_order(
            settings in Just(vec!["ip=10.0.0.5/24", "gw=10.0.0.1", "ip6=fd00::5/64", "gw6=fd00::1", "name=ip=10.0.0.9/8", "ip", "="]).prop_shuffle(),
            index in 0..32, is_vm: bool, has_dhcp: bool,
        ) {
            let (own, other) = if is_vm { ("ipconfig", "net") } else { ("net", "ipconfig") };
            let mut config = json!({format!("{own}{index}"): settings.join(","), format!("{other}0"): "ip=10.0.0.7/24"});
            config[format!("{own}{}", (index + 1) % 32)] = if has_dhcp { "ip=dhcp,ip6=auto" } else { "" }.into();
            let (mut addresses, is_complete) = Guest { title: String::new(), path: String::new(), is_vm }.static_addresses(&config);
            addresses.sort();
            let has_bare_interface = is_vm && !matches!(index, 0 | 31);
            let expected = ("[10.0.0.5, fd00::5]".to_owned(), !has_dhcp && !has_bare_interface);
            prop_assert_eq!((format!("{addresses:?}"), is_complete), expected);
        }
    }
}
