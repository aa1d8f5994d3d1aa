//! Opening a connection to an endpoint: TCP, then any proxy, then TLS.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::Uri;
use hyper_util::{
    client::{
        legacy::connect::proxy::{SocksV5, Tunnel},
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use ipnet::IpNet;
use rustls::{pki_types::ServerName, sign::CertifiedKey};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tower::{ServiceExt, service_fn};

use super::{
    coalesced_reads::CoalescedReads,
    endpoint::{Endpoint, host, port},
    error::TransportError,
    tls,
    tls::Trust,
    transport::Io,
};
use crate::net::error::Reason;

/// The limits of outgoing connections.
#[derive(Clone, Debug)]
pub struct DialConfig {
    /// How long a silent HTTP/2 connection goes without a ping.
    pub ping_interval: Duration,
    /// How long a connection attempt or a ping may take.
    pub timeout: Duration,
    /// Addresses that are never dialled, whatever a name resolves to.
    pub denied_networks: Vec<IpNet>,
}

impl Default for DialConfig {
    fn default() -> Self {
        // Link-local addresses, where clouds serve instance credentials, and the one that AWS uses for that on IPv6.
        let denied = ["169.254.0.0/16", "fe80::/10", "fd00:ec2::254/128"];
        Self {
            ping_interval: Duration::from_secs(10),
            timeout: Duration::from_secs(5),
            denied_networks: denied.iter().filter_map(|network| network.parse().ok()).collect(),
        }
    }
}

impl DialConfig {
    /// For an address that the operator chose, as opposed to one from an object.
    pub fn unrestricted() -> Self {
        Self { denied_networks: Vec::new(), ..Self::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
    /// HTTP/2 with a request for wide windows, which only flagship's own listeners know.
    WideHttp2,
}

/// The ALPN name of [`Protocol::WideHttp2`].
pub const WIDE_HTTP2: &[u8] = b"flagship-wide-h2";

pub struct Dialer {
    pub endpoint: Endpoint,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub config: Arc<DialConfig>,
}

impl Dialer {
    /// Connects with `wanted` if the server speaks it, and HTTP/1.1 otherwise.
    pub async fn dial(&self, wanted: Protocol) -> Result<(Box<dyn Io>, Protocol), TransportError> {
        let Endpoint { server, tls_name, trust, proxy } = &self.endpoint;
        let connect = async {
            let stream = match proxy {
                Some(proxy) => self.through_proxy(proxy).await?,
                None => connect_tcp(server, &self.config.denied_networks).await?,
            };
            if !self.endpoint.is_tls() {
                return Ok((stream, Protocol::Http1));
            }
            let offers: &[&[u8]] = match wanted {
                Protocol::Http1 => &[b"http/1.1"],
                Protocol::Http2 => &[b"h2", b"http/1.1"],
                Protocol::WideHttp2 => &[WIDE_HTTP2, b"h2", b"http/1.1"],
            };
            let stream = handshake(stream, tls_name.clone(), trust, self.certificate.clone(), offers).await?;
            let agreed = match stream.get_ref().1.alpn_protocol() {
                Some(WIDE_HTTP2) => Protocol::WideHttp2,
                Some(b"h2") => Protocol::Http2,
                _ => Protocol::Http1,
            };
            Ok((Box::new(stream) as Box<dyn Io>, agreed))
        };
        timeout(self.config.timeout, connect).await.map_err(|_| self.silent())?
    }

    pub fn silent(&self) -> TransportError {
        TransportError::new(Reason::Unreachable, format!("no answer within {:?}", self.config.timeout))
    }

    async fn through_proxy(&self, via: &Intercept) -> Result<Box<dyn Io>, TransportError> {
        let server = &self.endpoint.server;
        // A name is resolved by the proxy, out of our sight. An address can still be checked.
        if let Ok(address) = host(server).parse() {
            check_address(address, &self.config.denied_networks)?;
        }
        let (config, trust) = (self.config.clone(), self.endpoint.trust.clone());
        let connector = service_fn(move |proxy: Uri| connect_to_proxy(proxy, trust.clone(), config.clone()));
        if self.endpoint.forwarding_proxy().is_some() {
            return Ok(connector.oneshot(via.uri().clone()).await?.into_inner());
        }
        let destination = format!("https://{}:{}", server.host().unwrap_or_default(), port(server));
        let destination: Uri =
            destination.parse().map_err(|error| TransportError::unreachable("the server URL", error))?;
        let step = format!("through the proxy {}:{}", host(via.uri()), port(via.uri()));
        let tunnel = if via.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks5")) {
            let mut socks = SocksV5::new(via.uri().clone(), connector);
            if let Some((user, password)) = via.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            socks.oneshot(destination).await.map_err(|error| TransportError::unreachable(&step, error))
        } else {
            let mut connect = Tunnel::new(via.uri().clone(), connector);
            if let Some(authorization) = via.basic_auth() {
                connect = connect.with_auth(authorization.clone());
            }
            connect.oneshot(destination).await.map_err(|error| TransportError::unreachable(&step, error))
        };
        Ok(tunnel?.into_inner())
    }
}

/// kubectl verifies an HTTPS proxy as it does the cluster. One with a public certificate is taken too.
async fn connect_to_proxy(
    proxy: Uri,
    trust: Trust,
    config: Arc<DialConfig>,
) -> Result<TokioIo<Box<dyn Io>>, TransportError> {
    let connect = || connect_tcp(&proxy, &config.denied_networks);
    if proxy.scheme_str() != Some("https") {
        return connect().await.map(TokioIo::new);
    }
    let name =
        ServerName::try_from(host(&proxy).to_owned()).map_err(|error| TransportError::unreachable("TLS", error))?;
    let stream = match handshake(connect().await?, name.clone(), &trust, None, &[]).await {
        Err(error) if error.reason == Reason::UntrustedCertificate && trust != Trust::System => {
            handshake(connect().await?, name, &Trust::System, None, &[]).await?
        }
        outcome => outcome?,
    };
    Ok(TokioIo::new(Box::new(stream)))
}

/// Resolves once and dials the very addresses that were checked, so a name cannot change its answer in between.
async fn connect_tcp(url: &Uri, denied: &[IpNet]) -> Result<Box<dyn Io>, TransportError> {
    let host = host(url);
    let port = port(url);
    let unreachable =
        |error: std::io::Error| TransportError::unreachable(&format!("cannot connect to {host}:{port}"), error);
    let addresses: Vec<_> = tokio::net::lookup_host((host, port)).await.map_err(unreachable)?.collect();
    addresses.iter().try_for_each(|address| check_address(address.ip(), denied))?;
    if addresses.is_empty() {
        return Err(unreachable(std::io::ErrorKind::AddrNotAvailable.into()));
    }
    // Each address gets a head start on the next, so that one that swallows packets costs little.
    let attempts = addresses.into_iter().zip(0..).map(|(address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(Duration::from_millis(250) * turn).await;
            }
            TcpStream::connect(address).await
        })
    });
    let (stream, _) = futures::future::select_ok(attempts).await.map_err(unreachable)?;
    crate::net::listener::tune(&stream);
    Ok(Box::new(CoalescedReads::new(stream)))
}

fn check_address(address: IpAddr, denied: &[IpNet]) -> Result<(), TransportError> {
    let address = address.to_canonical();
    match denied.iter().find(|network| network.contains(&address)) {
        Some(network) => Err(TransportError::new(
            Reason::AddressDenied,
            format!("its address {address} is in {network}, which members.denied_networks forbids"),
        )),
        None => Ok(()),
    }
}

async fn handshake(
    stream: Box<dyn Io>,
    name: ServerName<'static>,
    trust: &Trust,
    certificate: Option<Arc<CertifiedKey>>,
    protocols: &[&[u8]],
) -> Result<TlsStream<Box<dyn Io>>, TransportError> {
    let config =
        tls::client_config(trust, certificate, protocols).map_err(|error| TransportError::unreachable("TLS", error))?;
    TlsConnector::from(config).connect(name, stream).await.map_err(|error| {
        let Some(rustls::Error::InvalidCertificate(problem)) = error.get_ref().and_then(|inner| inner.downcast_ref())
        else {
            return TransportError::unreachable("TLS handshake", error);
        };
        TransportError::new(Reason::UntrustedCertificate, format!("its certificate {}", tls::explain(problem)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_addresses_are_denied_by_default_in_any_spelling() {
        let denied = DialConfig::default().denied_networks;
        let is_denied = |address: &str| check_address(address.parse().unwrap(), &denied).is_err();
        assert!(["169.254.0.1", "::ffff:169.254.0.1", "fe80::1", "fd00:ec2::254"].into_iter().all(is_denied));
        assert!(!["127.0.0.1", "10.0.0.1", "fd00::1"].into_iter().any(is_denied));
    }
}
