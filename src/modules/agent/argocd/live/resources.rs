//! Discovery, single objects, and their Events.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Method;
use serde_json::Value;

use super::{
    api_server::{LocalApiServer, elements, path, read_json, text},
    tracking::{Tracker, untracked},
};
use crate::{
    k8s::object::set,
    link::{
        argocd::live::{DOCUMENT, Message, PLAIN_SUBRESOURCES, ResourceReply, ResourceRequest, is_document},
        event_stream::EventStream,
    },
    net::kube_http::ApiError,
};

/// The query parameters that are passed on.
const PARAMETERS: [&str; 10] = [
    "fieldSelector",
    "labelSelector",
    "limit",
    "continue",
    "dryRun",
    "fieldManager",
    "fieldValidation",
    "force",
    "propagationPolicy",
    "gracePeriodSeconds",
];
/// How many objects' Events one list may show. Argo CD asks for those of one object at a time.
const MAX_SUBJECTS: usize = 16;

/// Answers requests for resources from the API server.
pub struct ResourceHandler<'a> {
    api: LocalApiServer<'a>,
    tracker: Tracker<'a>,
    stream: &'a EventStream,
}

impl<'a> ResourceHandler<'a> {
    pub fn new(api: LocalApiServer<'a>, tracker: Tracker<'a>, stream: &'a EventStream) -> Self {
        Self { api, tracker, stream }
    }

    pub async fn answer(&self, request: ResourceRequest) {
        let answer = if request.resource == DOCUMENT {
            self.document(&request).await
        } else {
            self.execute(&request).await.map(|object| object.to_string())
        };
        let (status, resource) = match answer {
            Ok(text) => (200, text),
            Err(error) => (error.code.as_u16(), error.to_status().to_string()),
        };
        let reply = ResourceReply { uuid: request.uuid, status, resource };
        self.stream.send_unacked(Message::ResourceReply(reply)).await;
    }

    async fn document(&self, request: &ResourceRequest) -> Result<String, ApiError> {
        if request.name != "/version" {
            self.tracker.require_enabled()?;
        }
        if !is_document(&request.name) {
            return Err(ApiError::forbidden("that path is not served"));
        }
        let accept = request.params.as_ref().and_then(|params| params.get("accept")).map_or("*/*", String::as_str);
        Ok(BASE64_STANDARD.encode(self.api.document(&request.name, accept).await?))
    }

    async fn execute(&self, request: &ResourceRequest) -> Result<Value, ApiError> {
        let ResourceRequest { group, version, resource, namespace, name, subresource, method, .. } = request;
        // Without the version and discovery, the hub's Argo CD refuses to create or edit an Application.
        if method != "GET" || [resource, namespace, name].iter().any(|part| !part.is_empty()) {
            self.tracker.require_enabled()?;
        }
        if method == "GET" && group.is_empty() && version.is_empty() && resource.is_empty() {
            return self.api.get("/apis").await;
        }
        if !PLAIN_SUBRESOURCES.contains(&subresource.as_str()) {
            return Err(ApiError::forbidden("that subresource is not served"));
        }
        let api_version = if group.is_empty() { version.clone() } else { format!("{group}/{version}") };
        let object_path = path(&api_version, namespace, resource, name)?;
        let params = request.params.clone().unwrap_or_default();
        let passed = params.iter().filter(|(key, _)| PARAMETERS.contains(&key.as_str()));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(passed).finish();
        let target = if subresource.is_empty() {
            format!("{object_path}?{query}")
        } else {
            format!("{object_path}/{subresource}?{query}")
        };
        let body = request.body.clone().unwrap_or_default().0;

        let is_object = !name.is_empty();
        let is_collection = name.is_empty() && subresource.is_empty();
        match method.as_str() {
            "GET" if is_collection && resource.is_empty() => return self.api.get(&object_path).await,
            "GET" if is_collection && resource == "events" => return self.visible_events(&target).await,
            "GET" if is_object && subresource.is_empty() => return self.tracker.get_tracked(&object_path).await,
            "GET" | "DELETE" | "PATCH" if is_object => drop(self.tracker.get_tracked(&object_path).await?),
            "POST" if is_collection => self.require_tracked_owner(&body, namespace).await?,
            _ => return Err(ApiError::forbidden("that verb is not served")),
        }
        let content_type = match method.as_str() {
            "PATCH" => params.get("content-type").map_or("application/merge-patch+json", String::as_str),
            _ => "application/json",
        };
        read_json(self.api.call(method.parse().unwrap_or(Method::GET), &target, content_type, body).await?).await
    }

    /// Refuses a new object unless it has a tracked owner beside it. Its own labels are only the caller's word.
    async fn require_tracked_owner(&self, body: &[u8], namespace: &str) -> Result<(), ApiError> {
        let created: Value = serde_json::from_slice(body).map_err(|_| ApiError::bad_request("the body is not JSON"))?;
        let owner = self.api.resolve(&created["metadata"]["ownerReferences"][0], namespace).await;
        let owner = owner.filter(|owner| owner["metadata"]["namespace"] == *namespace).ok_or_else(untracked)?;
        if self.tracker.is_tracked(&owner).await { Ok(()) } else { Err(untracked()) }
    }

    /// A list of Events, without those about objects that the hub may not see.
    async fn visible_events(&self, target: &str) -> Result<Value, ApiError> {
        let mut list = self.api.get(target).await?;
        let mut is_visible = HashMap::new();
        let mut kept = Vec::new();
        for event in elements(&list["items"]) {
            let subject = event.get("involvedObject").unwrap_or(&event["regarding"]);
            let uid = text(&subject["uid"]);
            if !is_visible.contains_key(uid) && is_visible.len() < MAX_SUBJECTS {
                is_visible.insert(uid, self.tracker.is_visible_subject(subject).await);
            }
            if is_visible.get(uid) == Some(&true) {
                kept.push(event.clone());
            }
        }
        set(&mut list, &["items"], kept);
        Ok(list)
    }
}
