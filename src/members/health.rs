//! Finding out whether a member answers, and which cluster it is.

use std::sync::Arc;

use anyhow::anyhow;
use http::{StatusCode, header};
use serde_json::Value;

use crate::{
    net::{
        error::{Reason, TransportError},
        kube_http::{ApiError, Body, Request, Response, read_body},
        transport::Transport,
    },
    util::{text::truncate, tree::parse_json},
};

/// The largest reply, and its largest tree. A namespace may have 256 KiB of annotations.
const MAX_REPLY_BYTES: usize = 512 << 10;
const MAX_TREE_BYTES: usize = 2 << 20;
/// How much is kept of a version or a UID, both of which go into status.
const MAX_TEXT_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    /// Not probed yet.
    Unknown,
    Ready {
        version: Arc<str>,
        /// The UID of `kube-system`, where flagship's credential may read it.
        cluster_uid: Option<Arc<str>>,
        /// What it says against impersonation. Such a member still serves the reconcilers.
        impersonation_refusal: Option<Arc<str>>,
    },
    Down(TransportError),
}

/// The reason of the `Ready` condition of a member that refuses impersonation.
pub const CANNOT_IMPERSONATE: &str = "CannotImpersonate";

impl Health {
    /// Whether the proxy can serve callers from it.
    pub fn is_usable(&self) -> bool {
        matches!(self, Self::Ready { impersonation_refusal: None, .. })
    }

    /// The message that goes with [`CANNOT_IMPERSONATE`].
    pub fn impersonation_problem(&self) -> Option<String> {
        let Self::Ready { impersonation_refusal: Some(refusal), .. } = self else { return None };
        Some(format!(
            "it answers, but its credential cannot impersonate, so the proxy cannot use it ({refusal}); run \
             `flagship join` for it, with --server or --agent if it is behind Rancher's proxy"
        ))
    }
}

pub(super) async fn probe(transport: &dyn Transport) -> Result<Health, TransportError> {
    // Reading an object also shows that storage works. Neither request has to be permitted.
    let (version, namespace) =
        tokio::try_join!(read(transport, "/version"), read(transport, "/api/v1/namespaces/kube-system"))?;
    Ok(Health::Ready {
        version: truncate(version["gitVersion"].as_str().unwrap_or("unknown"), MAX_TEXT_BYTES).into(),
        cluster_uid: namespace["metadata"]["uid"].as_str().map(|uid| truncate(uid, MAX_TEXT_BYTES).into()),
        impersonation_refusal: None,
    })
}

pub(super) fn probe_request(path: &'static str) -> Request {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = http::Uri::from_static(path);
    request.headers_mut().insert(header::ACCEPT, header::HeaderValue::from_static("application/json"));
    request.headers_mut().insert(header::USER_AGENT, header::HeaderValue::from_static("flagship"));
    request
}

pub(super) async fn json_body(response: Response) -> anyhow::Result<Value> {
    let body = read_body(response.into_body(), MAX_REPLY_BYTES).await.map_err(|error| anyhow!("{error}"))?;
    parse_json(&body, MAX_TREE_BYTES).map_err(|_| anyhow!("the reply is not JSON; check the server URL"))
}

async fn read(transport: &dyn Transport, path: &'static str) -> Result<Value, TransportError> {
    let response = transport.send(probe_request(path)).await?;
    let unhealthy = |problem: String| TransportError::new(Reason::Unhealthy, format!("GET {path}: {problem}"));
    match response.status() {
        StatusCode::OK => json_body(response).await.map_err(|problem| unhealthy(problem.to_string())),
        StatusCode::UNAUTHORIZED => Err(TransportError::unauthorized()),
        StatusCode::NOT_FOUND if path == "/version" => Err(unhealthy("not found; check the server URL's path".into())),
        StatusCode::FORBIDDEN | StatusCode::NOT_FOUND | StatusCode::TOO_MANY_REQUESTS => Ok(Value::Null),
        code => Err(unhealthy(format!("{}: {}", code.as_u16(), ApiError::from_response(response).await))),
    }
}
