//! Connections in both directions: dialling, pools, listeners, TLS, Kubernetes over HTTP, and the memory budget.

pub mod body;
mod coalesced_reads;
pub mod connect;
pub mod dial;
pub mod direct;
pub mod endpoint;
pub mod error;
pub mod forward_proxy;
pub mod http2;
pub mod kube_http;
pub mod listener;
pub mod load;
pub mod memory;
mod pool;
mod replay;
pub mod rest_client;
pub mod tls;
pub mod transport;
