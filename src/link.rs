//! What the principal and the agent share: the event stream, the tunnel, and Argo CD's rules.

#[cfg(feature = "argocd")]
pub mod argocd;
pub mod envelope;
pub mod event_stream;
pub mod proto;
pub mod tunnel;
pub mod websocket;

/// The version that our agent and principal report. By it, each knows that the other has flagship's extensions.
pub const VERSION: &str = concat!("flagship-", env!("CARGO_PKG_VERSION"));

/// A random id for an event, a request or a replica. It is not fit to be a secret.
pub fn unique_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
