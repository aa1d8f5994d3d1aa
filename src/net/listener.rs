//! A bound TCP port that outlives restarts of the task that serves it.

mod pre_auth;
mod read_limit;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use arc_swap::ArcSwapOption;
pub use pre_auth::{PreAuthLimiter, PreAuthPermit};
pub use read_limit::PreAuthReadLimit;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};

#[derive(Clone)]
pub struct Listener {
    socket: Arc<ArcSwapOption<TcpListener>>,
    address: SocketAddr,
}

impl Listener {
    /// `key` is the setting that chose `address`.
    pub async fn bind(key: &str, address: SocketAddr) -> anyhow::Result<Self> {
        let socket = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; free that port or change {key}"))?;
        let address = socket.local_addr()?;
        tracing::info!(key, %address, "listening");
        Ok(Self { socket: Arc::new(ArcSwapOption::from_pointee(socket)), address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Frees the port, so that new clients are refused at once and try another replica.
    pub fn close(&self) {
        self.socket.store(None);
    }

    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        let Some(socket) = self.socket.load_full() else { return std::future::pending().await };
        loop {
            match socket.accept().await {
                Ok((stream, peer)) => {
                    tune(&stream);
                    return (stream, peer);
                }
                // Usually out of descriptors, which passes as connections close.
                Err(error) => {
                    tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }
}

/// Each member and each agent takes a descriptor, and the usual soft limit is 1,024.
pub fn allow_many_descriptors() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let Rlimit { maximum, .. } = getrlimit(Nofile);
    if let Err(error) = setrlimit(Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on descriptors");
    }
}

/// Sends small writes at once, and notices a dead peer on connections that have no pings of their own.
pub fn tune(stream: &TcpStream) {
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));
    if let Err(error) = stream.set_nodelay(true).and_then(|()| SockRef::from(stream).set_tcp_keepalive(&keepalive)) {
        tracing::debug!(%error, "cannot set socket options");
    }
}
