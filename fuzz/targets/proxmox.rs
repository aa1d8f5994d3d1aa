//! Input: one of Proxmox's JSON replies, or else a guest's interface settings, which also serve as a host's name and
//! as tags.

#![no_main]

use std::net::IpAddr;

use flagship::fuzzing::{Guest, Search, decode_segment, reported_addresses};
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(reply) = serde_json::from_slice(input) {
        listing(&reply);
        report(&reply);
        for is_vm in [false, true] {
            guest(is_vm).static_addresses(&reply);
        }
    } else if let Ok(text) = str::from_utf8(input) {
        interface(text);
        listing(&json!([{"name": "web", "status": "running", "type": "qemu", "vmid": 1, "node": text, "tags": text}]));
    }
});

fn guest(is_vm: bool) -> Guest {
    Guest { title: String::new(), path: String::new(), is_vm }
}

fn listing(listed: &Value) {
    for (pool, tag) in [("", ""), ("east", ""), ("", "east")] {
        let Ok(found) = (Search { listed, pool, tag, suffixes: &[] }).find("web") else { continue };
        let mut guests = listed.as_array().unwrap().clone();
        let is_web = |name: &str| name.eq_ignore_ascii_case("web") || name.eq_ignore_ascii_case("web.");
        guests.retain(|guest| guest["name"].as_str().is_some_and(is_web) && guest["status"] == "running" && guest["template"] != 1);
        guests.retain(|guest| pool.is_empty() || guest["pool"] == pool);
        let tags = |guest: &Value| format!(";{};", guest["tags"].as_str().unwrap_or_default().replace([',', ' '], ";"));
        guests.retain(|guest| tag.is_empty() || tags(guest).contains(";east;"));
        let [only] = &guests[..] else { panic!("{} guests match", guests.len()) };

        let ["", "nodes", host, kind, id] = found.path.split('/').collect::<Vec<_>>()[..] else {
            panic!("{} has another shape", found.path)
        };
        assert!(host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"%-".contains(&byte)));
        assert_eq!(decode_segment(host).ok().as_deref(), only["node"].as_str(), "the host stays one segment");
        assert_eq!((&json!(kind), &json!(id.parse::<u64>().unwrap())), (&only["type"], &only["vmid"]));
        assert_eq!(found.is_vm, kind == "qemu");
    }
}

fn interface(settings: &str) {
    let address = |value: &str| {
        let (address, length) = value.split_once('/')?;
        let address = address.parse::<IpAddr>().ok()?;
        let bits = length.parse::<u8>().ok()?;
        let (max_bits, max_digits) = if address.is_ipv4() { (32, 2) } else { (128, 3) };
        (bits <= max_bits && length.len() <= max_digits && !length.starts_with('+')).then_some(address)
    };
    let own = settings.split(',').filter_map(|setting| setting.strip_prefix("ip=").or(setting.strip_prefix("ip6=")));
    let own: Vec<_> = own.map(address).collect();
    let expected = (own.iter().flatten().copied().collect(), !own.is_empty() && !own.contains(&None));
    assert_eq!(guest(true).static_addresses(&json!({"ipconfig0": settings})), expected);
    assert_eq!(guest(false).static_addresses(&json!({"net31": settings})), expected);
    assert_eq!(guest(true).static_addresses(&json!({"net0": settings, "description": settings})), (vec![], false));
}

fn report(reply: &Value) {
    let elements = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let entries = elements(&reply["result"]).into_iter().flat_map(|interface| elements(&interface["ip-addresses"]));
    let listed = entries.filter_map(|entry| entry["ip-address"].as_str()?.parse::<IpAddr>().ok());
    let reported: Vec<IpAddr> = reported_addresses(reply).collect();
    assert!(reported.iter().all(|address| !address.to_canonical().is_loopback()));
    assert!(listed.filter(|address| !address.to_canonical().is_loopback()).all(|address| reported.contains(&address)));
}
