//! The live view's calls to this cluster's API server.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, header};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    api::{is_dns_label, is_dns_name},
    link::argocd::live::MAX_PAYLOAD_BYTES,
    net::{
        error::TransportError,
        kube_http::{ApiError, Body, Request, Response, read_body},
        transport::{Transport, Upgrade},
    },
};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest reply that is read. It must still fit into an event after being quoted as a JSON string.
const MAX_REPLY_BYTES: usize = MAX_PAYLOAD_BYTES / 4;

/// A client for objects of any kind. It checks no rights: callers ask the [`Tracker`](super::Tracker) first.
#[derive(Clone, Copy)]
pub struct LocalApiServer<'a> {
    transport: &'a dyn Transport,
}

impl<'a> LocalApiServer<'a> {
    pub fn new(transport: &'a dyn Transport) -> Self {
        Self { transport }
    }

    /// Sends one request. An unsuccessful reply becomes an error.
    pub async fn call(
        &self,
        method: Method,
        target: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<Response, ApiError> {
        let request = http::Request::builder().method(method).uri(target).header(header::CONTENT_TYPE, content_type);
        self.send(request, body).await
    }

    /// A document that describes the API server, in the media type `accept`.
    pub async fn document(&self, path: &str, accept: &str) -> Result<Bytes, ApiError> {
        read_whole(self.send(http::Request::get(path).header(header::ACCEPT, accept), Vec::new()).await?).await
    }

    async fn send(&self, request: http::request::Builder, body: Vec<u8>) -> Result<Response, ApiError> {
        let request = request.body(Body::from(body)).map_err(|error| ApiError::bad_request(error.to_string()))?;
        let sent = timeout(CALL_TIMEOUT, self.transport.send(request)).await;
        match sent.map_err(|_| ApiError::timeout("the member's API server does not answer"))? {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(ApiError::from_response(response).await),
            Err(error) => Err(ApiError::bad_gateway(error.message)),
        }
    }

    pub async fn get(&self, target: &str) -> Result<Value, ApiError> {
        read_json(self.call(Method::GET, target, "application/json", Vec::new()).await?).await
    }

    pub async fn upgrade(&self, request: Request) -> Result<Upgrade, TransportError> {
        self.transport.upgrade(request).await
    }

    /// The object that an owner reference or an Event points at, provided that it is that very one.
    pub async fn resolve(&self, reference: &Value, namespace: &str) -> Option<Value> {
        let version = reference["apiVersion"].as_str().filter(|version| !version.is_empty()).unwrap_or("v1");
        let discovery = self.get(&path(version, "", "", "").ok()?).await.ok()?;
        let serves_kind =
            |resource: &&Value| resource["kind"] == reference["kind"] && !text(&resource["name"]).contains('/');
        let resource = elements(&discovery["resources"]).iter().find(serves_kind)?;
        let namespace = if resource["namespaced"] == true { namespace } else { "" };
        let target = path(version, namespace, text(&resource["name"]), text(&reference["name"])).ok()?;
        self.get(&target).await.ok().filter(|object| object["metadata"]["uid"] == reference["uid"])
    }
}

async fn read_whole(response: Response) -> Result<Bytes, ApiError> {
    let body = timeout(CALL_TIMEOUT, read_body(response.into_body(), MAX_REPLY_BYTES)).await;
    body.ok().and_then(Result::ok).ok_or_else(|| ApiError::bad_gateway("the reply is too large, or broke off"))
}

pub async fn read_json(response: Response) -> Result<Value, ApiError> {
    serde_json::from_slice(&read_whole(response).await?).map_err(|_| ApiError::bad_gateway("the reply is not JSON"))
}

/// A JSON string, which is empty for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A JSON array, which is empty for any other value.
pub fn elements(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The path of a collection, or of an object if there is a `name`. Every part is the hub's choice, and so is checked.
pub fn path(api_version: &str, namespace: &str, plural: &str, name: &str) -> Result<String, ApiError> {
    let is_segment = |text: &str| !matches!(text, "." | "..") && !text.contains(['/', '%', '?', '#', '\\']);
    let is_discovery = plural.is_empty() && name.is_empty() && namespace.is_empty();
    let is_valid = api_version.splitn(2, '/').all(is_dns_name)
        && (namespace.is_empty() || is_dns_label(namespace))
        && (is_dns_label(plural) || is_discovery)
        // These would shift the meaning of the segments after them.
        && !matches!(plural, "watch" | "proxy")
        && is_segment(name);
    if !is_valid {
        return Err(ApiError::bad_request("that is not a Kubernetes path"));
    }
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let mut parts = vec![root, api_version];
    if !namespace.is_empty() && plural != "namespaces" {
        parts.extend(["namespaces", namespace]);
    }
    parts.extend([plural, name].into_iter().filter(|part| !part.is_empty()));
    Ok(format!("/{}", parts.join("/")))
}

#[test]
fn no_part_of_a_path_can_reach_another() {
    assert_eq!(path("apps/v1", "a", "deployments", "b").unwrap(), "/apis/apps/v1/namespaces/a/deployments/b");
    assert_eq!(path("v1", "a", "namespaces", "a").unwrap(), "/api/v1/namespaces/a");
    for [version, namespace, plural, name] in [
        ["v1", "a", "pods", "b/exec"],
        ["v1", "a", "pods", ".."],
        ["v1", "a", "pods", "b?watch=1"],
        ["v1", "a/secrets", "b", ""],
        ["apps/v1/namespaces", "", "a", ""],
        ["v1", "", "watch", "secrets"],
        ["v1", "", "", "secrets"],
    ] {
        assert!(path(version, namespace, plural, name).is_err(), "{version} {namespace} {plural} {name}");
    }
}
