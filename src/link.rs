//! What the principal and the agent share: the event stream, the tunnel, and Argo CD's rules.

pub mod argocd;
pub mod event_stream;
pub mod proto;
pub mod tunnel;
pub mod websocket;
