//! Whether an object belongs to one of this agent's Applications, which is all that the hub may see.

use serde_json::Value;

use super::api_server::{LocalApiServer, elements, path, text};
use crate::{
    api::keys::{ARGOCD_TRACKING_ID, INSTANCE, OLM_OPERATOR_GROUP},
    k8s::object::{Key, Object, ObjectExt},
    modules::agent::argocd::local::LocalObjects,
    net::kube_http::ApiError,
};

/// How far owner references are followed.
const MAX_OWNER_LEVELS: usize = 5;
/// How many objects of one level have their owners looked up.
const MAX_OBJECTS_PER_LEVEL: usize = 4;
const MAX_OWNERS_PER_OBJECT: usize = 4;

/// Follows Argo CD's resource tracking from an object to its Application.
#[derive(Clone, Copy)]
pub struct Tracker<'a> {
    api: LocalApiServer<'a>,
    local: &'a LocalObjects,
}

impl<'a> Tracker<'a> {
    pub fn new(api: LocalApiServer<'a>, local: &'a LocalObjects) -> Self {
        Self { api, local }
    }

    /// Refuses if `argocd.live_view` is off.
    pub fn require_enabled(&self) -> Result<(), ApiError> {
        if self.local.config().live_view {
            Ok(())
        } else {
            Err(ApiError::forbidden("the agent has argocd.live_view off"))
        }
    }

    /// The object at `target`, if the hub may see it.
    pub async fn get_tracked(&self, target: &str) -> Result<Value, ApiError> {
        self.require_enabled()?;
        let object = self.api.get(target).await?;
        if self.is_tracked(&object).await { Ok(object) } else { Err(untracked()) }
    }

    /// The path of a pod, if the hub may see it.
    pub async fn tracked_pod_path(&self, namespace: &str, name: &str) -> Result<String, ApiError> {
        let pod = path("v1", namespace, "pods", name)?;
        self.get_tracked(&pod).await?;
        Ok(pod)
    }

    /// Whether the hub may see the Events of `subject`: one of the agent's Applications, or an object that they track.
    pub async fn is_visible_subject(&self, subject: &Value) -> bool {
        let namespace = text(&subject["namespace"]);
        let Some(object) = self.api.resolve(subject, namespace).await else { return false };
        let is_own_application = subject["kind"] == "Application"
            && self.local.is_synced_application(Key::new(namespace, text(&subject["name"])));
        is_own_application || self.is_tracked(&object).await
    }

    /// Whether one of the agent's Applications manages an object, or one of its owners.
    pub async fn is_tracked(&self, object: &Value) -> bool {
        // Argo CD marks no CRD, but lists them.
        if object["kind"] == "CustomResourceDefinition" {
            return self.is_listed(object);
        }
        let mut level = vec![object.clone()];
        let label = self.instance_label().await;
        for _ in 0..=MAX_OWNER_LEVELS {
            if level.iter().any(|object| self.is_marked(object, &label)) {
                return true;
            }
            level = self.owners(&level).await;
        }
        false
    }

    /// Whether one of the agent's Applications has an object among the resources in its status.
    fn is_listed(&self, object: &Value) -> bool {
        let is_object = |entry: &Value| entry["kind"] == object["kind"] && entry["name"] == object["metadata"]["name"];
        let lists_object = |app: &Object| app.list("/status/resources").iter().any(is_object);
        !self.local.synced_applications(lists_object).is_empty()
    }

    /// The label by which this cluster's Argo CD tracks resources, if it does so by label.
    async fn instance_label(&self) -> String {
        let target = format!("/api/v1/namespaces/{}/configmaps/argocd-cm", self.local.config().namespace);
        let settings = self.api.get(&target).await.unwrap_or_default();
        let label = settings["data"]["application.instanceLabelKey"].as_str().filter(|label| !label.is_empty());
        label.unwrap_or(INSTANCE).to_owned()
    }

    /// Whether Argo CD's annotation or label names one of the agent's Applications, as `NAME` or `NAMESPACE_NAME`.
    fn is_marked(&self, object: &Value, label: &str) -> bool {
        let metadata = &object["metadata"];
        let by_id = metadata["annotations"][ARGOCD_TRACKING_ID].as_str().and_then(|id| id.split(':').next());
        let Some(application) = by_id.or(metadata["labels"][label].as_str()) else { return false };
        let (namespace, name) = application.split_once('_').unwrap_or((&self.local.config().namespace, application));
        self.local.is_synced_application(Key::new(namespace, name))
    }

    async fn owners(&self, objects: &[Value]) -> Vec<Value> {
        let mut owners = Vec::new();
        for object in objects.iter().take(MAX_OBJECTS_PER_LEVEL) {
            let metadata = &object["metadata"];
            for reference in elements(&metadata["ownerReferences"]).iter().take(MAX_OWNERS_PER_OBJECT) {
                owners.extend(self.api.resolve(reference, text(&metadata["namespace"])).await);
            }
            if object["kind"] == "ClusterServiceVersion"
                && let Some(group) = metadata["annotations"][OLM_OPERATOR_GROUP].as_str()
                && let Ok(target) =
                    path("operators.coreos.com/v1", text(&metadata["namespace"]), "operatorgroups", group)
            {
                owners.extend(self.api.get(&target).await.ok());
            }
        }
        owners
    }
}

/// The refusal of an object that the hub may not see.
pub fn untracked() -> ApiError {
    ApiError::forbidden("no Application of this agent manages that object")
}
