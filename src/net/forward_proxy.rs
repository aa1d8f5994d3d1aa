//! Which proxy a connection goes through. The variables are read by Go's rules, since kubectl is set up by those.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ipnet::IpNet;

use super::endpoint::{host, is_loopback, port};

/// The proxy at an http, https or socks5 URL.
pub fn parse(url: &str) -> Option<Intercept> {
    let is_usable = |via: &Intercept| matches!(via.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    Matcher::builder().all(url).build().intercept(&Uri::from_static("https://any")).filter(is_usable)
}

/// The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for `server`.
pub fn from_environment(server: &Uri) -> Option<Intercept> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()]
            .into_iter()
            .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let url = variable(if server.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" })?;
    parse(&url).filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()))
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let (host, port) = (host(server).to_lowercase(), port(server).to_string());
    // No proxy could know which cluster this name means.
    let is_own_cluster = host == "kubernetes.default.svc";
    is_loopback(server)
        || is_own_cluster
        || no_proxy.to_lowercase().split(',').any(|entry| covers(entry.trim(), &host, &port))
}

/// Whether one entry of `NO_PROXY` is about this host and port.
fn covers(entry: &str, host: &str, port: &str) -> bool {
    let address = host.parse().ok().map(|address: IpAddr| address.to_canonical());
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let name = match entry.rsplit_once(':') {
        // Without brackets, it is an IPv6 address.
        Some((name, _)) if name.contains(':') && !name.ends_with(']') => entry,
        Some((name, wanted)) if wanted.is_empty() || wanted == port => name.trim_matches(['[', ']']),
        Some(_) => return false,
        None => entry,
    };
    match (name.parse::<IpAddr>(), name.strip_prefix("*.").or(name.strip_prefix('.'))) {
        (Ok(listed), _) => address == Some(listed.to_canonical()),
        _ if address.is_some() || name.is_empty() => false,
        (_, Some(domain)) => host.ends_with(&format!(".{domain}")),
        (_, None) => host == name || host.ends_with(&format!(".{name}")),
    }
}

#[test]
fn no_proxy_follows_gos_rules() {
    for (no_proxy, exempt, proxied) in [
        ("corp", "a.corp CORP:1", "acorp corp.example"),
        ("*.corp, .lab", "a.corp a.b.lab", "corp lab"),
        ("a:6443,b:443", "a:6443 x.a:6443 b", "a a:1 b:6443"),
        ("10.0.0.0/8,fd00::/8", "10.1.2.3:1 [fd00::1]", "11.0.0.1 a"),
        ("10.0.0.1:1,[fd00::1]:1,fd00::2", "10.0.0.1:1 [fd00::1]:1 [fd00::2]:7", "10.0.0.1 [fd00::1]"),
        (".1, ,:1,a*", "localhost 127.0.0.9 [::1]", "10.0.0.1 a:1 ab"),
        ("", "kubernetes.default.svc", "kubernetes.default.svc.example"),
        ("a,*", "b 10.0.0.1", ""),
    ] {
        let is_exempt = |server: &str| is_exempt(&format!("https://{server}").parse().unwrap(), no_proxy);
        assert!(exempt.split_whitespace().all(is_exempt) && !proxied.split_whitespace().any(is_exempt), "{no_proxy}");
    }
}
