//! Connections to servers that are not members: other replicas, the principal, and REST services.

use std::sync::Arc;

use http::Uri;
use rustls::sign::CertifiedKey;

use super::{
    dial::{DialConfig, Dialer, Protocol},
    direct::Direct,
    endpoint::{Credential, Endpoint, host},
    error::{Reason, TransportError},
    forward_proxy,
    tls::Trust,
    transport::{Io, Transport},
};

fn unusable() -> TransportError {
    TransportError::new(Reason::InvalidServer, "its address is neither a DNS name nor an IP address")
}

/// A pool of connections to `address`, whose certificate must be for `name`.
pub fn mutual_tls(
    address: &str,
    name: &'static str,
    trust: Trust,
    certificate: Arc<CertifiedKey>,
    config: &Arc<DialConfig>,
) -> Result<Arc<dyn Transport>, TransportError> {
    let server = format!("https://{address}").parse().map_err(|_| unusable())?;
    let endpoint = Endpoint { server, tls_name: name.try_into().map_err(|_| unusable())?, trust, proxy: None };
    let credential = Credential { certificate: Some(certificate), ..Credential::default() };
    Ok(Arc::new(Direct::new(endpoint, Arc::new(credential), config.clone())))
}

/// One connection to an address of the operator's own choice. HTTPS goes through `HTTPS_PROXY`, unless `NO_PROXY` says
/// otherwise or the host is `localhost` or a loopback address.
pub async fn connect(
    url: &Uri,
    trust: &Trust,
    certificate: Option<Arc<CertifiedKey>>,
    protocol: Protocol,
) -> Result<Box<dyn Io>, TransportError> {
    let proxy = forward_proxy::from_environment(url).filter(|_| url.scheme_str() == Some("https"));
    let tls_name = host(url).to_owned().try_into().map_err(|_| unusable())?;
    let endpoint = Endpoint { server: url.clone(), tls_name, trust: trust.clone(), proxy };
    let config = Arc::new(DialConfig::unrestricted());
    Ok(Dialer { endpoint, certificate, config }.dial(protocol).await?.0)
}
