//! Discovery, single objects, and their Events.

use std::collections::HashMap;

use http::Method;
use serde_json::Value;

use super::{
    LiveView,
    tracking::{path, unmanaged},
};
use crate::{
    k8s::object::{Key, set},
    link::argocd::live::{Message, PLAIN_SUBRESOURCES, ResourceReply, ResourceRequest},
    net::kube_http::ApiError,
};

const PARAMETERS: [&str; 8] = [
    "fieldSelector",
    "labelSelector",
    "limit",
    "continue",
    "dryRun",
    "fieldManager",
    "propagationPolicy",
    "gracePeriodSeconds",
];
/// Argo CD asks for the Events of one object at a time.
const MAX_SUBJECTS: usize = 16;

impl LiveView<'_> {
    pub async fn answer_for_resource(&self, request: ResourceRequest) {
        let (status, resource) = match self.carry_out(&request).await {
            Ok(object) => (200, object),
            Err(error) => (error.code.as_u16(), error.to_status()),
        };
        self.link
            .send_unacked(Message::ResourceReply(ResourceReply {
                uuid: request.uuid,
                status,
                resource: resource.to_string(),
            }))
            .await;
    }

    async fn carry_out(&self, request: &ResourceRequest) -> Result<Value, ApiError> {
        self.require_enabled()?;
        let ResourceRequest { group, version, resource, namespace, name, subresource, method, body, params, .. } =
            request;
        match (&**method, &**group, &**version, &**resource) {
            ("GET", "", "", "") => return self.get("/apis").await,
            _ if !PLAIN_SUBRESOURCES.contains(&&**subresource) => {
                return Err(ApiError::forbidden("that subresource is not served"));
            }
            _ => {}
        }
        let version = if group.is_empty() { version.clone() } else { format!("{group}/{version}") };
        let (object, params) = (path(&version, namespace, resource, name)?, params.clone().unwrap_or_default());
        let passed = params.iter().filter(|(key, _)| PARAMETERS.contains(&key.as_str()));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(passed).finish();
        let target = if subresource.is_empty() {
            format!("{object}?{query}")
        } else {
            format!("{object}/{subresource}?{query}")
        };

        let (body, mut content_type) = (body.clone().unwrap_or_default().0, "application/json");
        match (&**method, name.is_empty(), subresource.is_empty()) {
            ("GET", true, true) if resource.is_empty() => return self.get(&object).await,
            ("GET", true, true) if resource == "events" => return self.events(&target).await,
            ("GET", false, true) => return self.managed(&object).await,
            ("GET" | "DELETE", false, _) => drop(self.managed(&object).await?),
            ("PATCH", false, _) => {
                content_type = params.get("content-type").map_or("application/merge-patch+json", String::as_str);
                self.managed(&object).await?;
            }
            ("POST", true, true) => {
                let created: Value =
                    serde_json::from_slice(&body).map_err(|_| ApiError::bad_request("the body is not JSON"))?;
                // Its own labels are the caller's word. Only an owner that exists beside it counts.
                let owner = self.resolve(&created["metadata"]["ownerReferences"][0], namespace).await;
                let owner =
                    owner.filter(|owner| owner["metadata"]["namespace"] == **namespace).ok_or_else(unmanaged)?;
                self.is_managed(&owner).await.then_some(()).ok_or_else(unmanaged)?;
            }
            _ => return Err(ApiError::forbidden("that verb is not served")),
        }
        self.json(self.call(method.parse().unwrap_or(Method::GET), &target, content_type, body).await?).await
    }

    /// Leaves out those that are about anything else than what the hub may see.
    async fn events(&self, target: &str) -> Result<Value, ApiError> {
        let (mut list, mut verdicts, mut kept) = (self.get(target).await?, HashMap::new(), Vec::new());
        for event in list["items"].as_array().map_or(&[][..], Vec::as_slice) {
            let subject = event.get("involvedObject").unwrap_or(&event["regarding"]);
            let [uid, namespace, name] =
                ["uid", "namespace", "name"].map(|key| subject[key].as_str().unwrap_or_default());
            if !verdicts.contains_key(uid) && verdicts.len() < MAX_SUBJECTS {
                let is_visible = match self.resolve(subject, namespace).await {
                    Some(_)
                        if subject["kind"] == "Application" && self.is_own_application(Key::new(namespace, name)) =>
                    {
                        true
                    }
                    Some(object) => self.is_managed(&object).await,
                    None => false,
                };
                verdicts.insert(uid, is_visible);
            }
            kept.extend((verdicts.get(uid) == Some(&true)).then(|| event.clone()));
        }
        set(&mut list, &["items"], kept);
        Ok(list)
    }
}
