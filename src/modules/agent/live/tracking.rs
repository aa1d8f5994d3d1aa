//! Whether an object belongs to one of this agent's Applications.

use std::time::Duration;

use http::{Method, header};
use serde_json::Value;
use tokio::time::timeout;

use super::LiveView;
use crate::{
    api::{
        is_dns_label, is_dns_name,
        keys::{ARGOCD_TRACKING_ID, INSTANCE},
    },
    k8s::object::{Key, Object, ObjectExt},
    link::argocd::{Kind, ObjectId, live::MAX_PAYLOAD_BYTES},
    net::kube_http::{ApiError, Body, Response, read_body},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_OWNER_LEVELS: usize = 5;

/// The path of a collection, or of an object if there is a `name`. Every part is the hub's choice, and so is checked.
pub fn path(api_version: &str, namespace: &str, plural: &str, name: &str) -> Result<String, ApiError> {
    let is_segment = |text: &str| !matches!(text, "." | "..") && !text.contains(['/', '%', '?', '#', '\\']);
    let is_valid = api_version.splitn(2, '/').all(is_dns_name)
        && (namespace.is_empty() || is_dns_label(namespace))
        && (is_dns_label(plural) || plural.is_empty() && name.is_empty() && namespace.is_empty())
        // These would shift the meaning of the segments after them.
        && !matches!(plural, "watch" | "proxy")
        && is_segment(name);
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let scope = if namespace.is_empty() || plural == "namespaces" { ["", ""] } else { ["namespaces", namespace] };
    let parts = [root, api_version, scope[0], scope[1], plural, name].into_iter().filter(|part| !part.is_empty());
    is_valid
        .then(|| parts.flat_map(|part| ["/", part]).collect())
        .ok_or_else(|| ApiError::bad_request("that is not a Kubernetes path"))
}

/// The Application that Argo CD's annotation or label names, as `NAME` or `NAMESPACE_NAME`.
fn tracked_by(object: &Value) -> Option<&str> {
    let metadata = &object["metadata"];
    let by_id = metadata["annotations"][ARGOCD_TRACKING_ID].as_str().and_then(|id| id.split(':').next());
    by_id.or(metadata["labels"][INSTANCE].as_str())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl LiveView<'_> {
    /// Unsuccessful replies become errors.
    pub async fn call(
        &self,
        method: Method,
        target: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<Response, ApiError> {
        let request = http::Request::builder().method(method).uri(target).header(header::CONTENT_TYPE, content_type);
        let request = request.body(Body::from(body)).map_err(|error| ApiError::bad_request(error.to_string()))?;
        let sent = timeout(CALL_TIMEOUT, self.agent.cluster.send(request)).await;
        match sent.map_err(|_| ApiError::timeout("the member's API server does not answer"))? {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(ApiError::from_response(response).await),
            Err(failure) => Err(ApiError::bad_gateway(failure.message)),
        }
    }

    pub async fn json(&self, response: Response) -> Result<Value, ApiError> {
        let body = timeout(CALL_TIMEOUT, read_body(response.into_body(), MAX_PAYLOAD_BYTES / 4)).await;
        let parsed = body.ok().and_then(Result::ok).and_then(|body| serde_json::from_slice(&body).ok());
        parsed.ok_or_else(|| ApiError::bad_gateway("the reply is too large, or broke off"))
    }

    pub async fn get(&self, target: &str) -> Result<Value, ApiError> {
        self.json(self.call(Method::GET, target, "application/json", Vec::new()).await?).await
    }

    pub fn is_own_application(&self, key: Key) -> bool {
        self.agent.stores.get(&ObjectId(Kind::Application, key)).is_some_and(|app| self.agent.is_reportable(&app))
    }

    /// The object that an owner reference or an Event points at, provided that it is that very one.
    pub async fn resolve(&self, reference: &Value, namespace: &str) -> Option<Value> {
        let version = Some(text(&reference["apiVersion"])).filter(|it| !it.is_empty()).unwrap_or("v1");
        let discovery = self.get(&path(version, "", "", "").ok()?).await.ok()?;
        let is_it = |it: &&Value| it["kind"] == reference["kind"] && !text(&it["name"]).contains('/');
        let resource = discovery["resources"].as_array()?.iter().find(is_it)?;
        let namespace = if resource["namespaced"] == true { namespace } else { "" };
        let target = path(version, namespace, text(&resource["name"]), text(&reference["name"])).ok()?;
        self.get(&target).await.ok().filter(|object| object["metadata"]["uid"] == reference["uid"])
    }

    pub async fn is_managed(&self, object: &Value) -> bool {
        // Argo CD marks no CRD, but lists them.
        if object["kind"] == "CustomResourceDefinition" {
            let is_it = |it: &Value| it["kind"] == object["kind"] && it["name"] == object["metadata"]["name"];
            let lists_it =
                |app: &Object| self.agent.is_reportable(app) && app.list("/status/resources").iter().any(is_it);
            return !self.agent.stores.applications.matching(lists_it).is_empty();
        }
        let mut level = vec![object.clone()];
        for _ in 0..=MAX_OWNER_LEVELS {
            let application = |name: &str| match name.split_once('_') {
                Some((namespace, name)) => Key::new(namespace, name),
                None => Key::new(&self.agent.argocd().namespace, name),
            };
            if level.iter().filter_map(tracked_by).any(|name| self.is_own_application(application(name))) {
                return true;
            }
            let mut owners = Vec::new();
            for object in level.iter().take(4) {
                let metadata = &object["metadata"];
                for owner in metadata["ownerReferences"].as_array().map_or(&[][..], Vec::as_slice).iter().take(4) {
                    owners.extend(self.resolve(owner, text(&metadata["namespace"])).await);
                }
            }
            level = owners;
        }
        false
    }

    /// The object at `target`, if the hub may see it.
    pub async fn managed(&self, target: &str) -> Result<Value, ApiError> {
        self.require_enabled()?;
        let object = self.get(target).await?;
        if self.is_managed(&object).await { Ok(object) } else { Err(unmanaged()) }
    }

    pub fn require_enabled(&self) -> Result<(), ApiError> {
        self.agent
            .argocd()
            .live_view
            .then_some(())
            .ok_or_else(|| ApiError::forbidden("the agent has argocd.live_view off"))
    }
}

pub fn unmanaged() -> ApiError {
    ApiError::forbidden("no Application of this agent manages that object")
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
