//! Where a server is, and how to prove who we are to it.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderMap, Uri};
use hyper_util::client::proxy::matcher::Intercept;
use rustls::{pki_types::ServerName, sign::CertifiedKey};

use super::tls::Trust;

/// A server's address, the way to it, and whom to trust for its certificate.
#[derive(Clone)]
pub struct Endpoint {
    /// Has a scheme and a host, and may have a path that comes before every request's.
    pub server: Uri,
    pub tls_name: ServerName<'static>,
    pub trust: Trust,
    pub proxy: Option<Intercept>,
}

impl Endpoint {
    pub fn is_tls(&self) -> bool {
        self.server.scheme_str() == Some("https")
    }

    /// The HTTP proxy that is given each request to send on. Only plain HTTP goes that way; all else is tunnelled.
    pub fn forwarding_proxy(&self) -> Option<&Intercept> {
        self.proxy.as_ref().filter(|via| !self.is_tls() && matches!(via.uri().scheme_str(), Some("http" | "https")))
    }
}

/// The headers and the client certificate that authenticate a request.
#[derive(Default)]
pub struct Credential {
    pub headers: HeaderMap,
    pub certificate: Option<Arc<CertifiedKey>>,
}

/// The host of `url`, without the brackets of an IPv6 address.
pub fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("https") => 443,
        Some("http") => 80,
        // That of SOCKS.
        _ => 1080,
    })
}

pub fn is_loopback(url: &Uri) -> bool {
    host(url) == "localhost" || host(url).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
