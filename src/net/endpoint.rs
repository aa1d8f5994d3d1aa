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

pub fn is_loopback(url: &Uri) -> bool {
    host(url) == "localhost" || host(url).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
