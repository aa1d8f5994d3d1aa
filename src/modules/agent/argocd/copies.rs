//! What a member's object should become, given its desired state. No I/O happens here.

use kube::ResourceExt;
use serde_json::Value;

use super::{
    config::{Adoption, ArgoConfig},
    desired_state::{Applied, DesiredState},
};
use crate::{
    api::keys::{
        ADOPTED, ARGOCD_ADOPTION_POLICY, ARGOCD_NOTIFIED, ARGOCD_PRUNING_FINALIZER, ARGOCD_REFRESH_REQUEST,
        ARGOCD_REMAPPED, ARGOCD_SOURCE_UID, STARTED_OPERATIONS,
    },
    k8s::object::{Object, ObjectExt, set},
    link::argocd::{self, Kind, ObjectId, operation},
};

/// The settings of `kustomize` without one of which Argo CD takes the whole block for empty.
const KUSTOMIZE_SETTINGS: [&str; 13] = [
    "namePrefix",
    "nameSuffix",
    "version",
    "namespace",
    "images",
    "replicas",
    "commonLabels",
    "commonAnnotations",
    "patches",
    "components",
    "kubeVersion",
    "apiVersions",
    "ignoreMissingComponents",
];

/// Whether an annotation is written on the member, and kept whatever the hub's object has.
fn is_local_annotation(name: &str) -> bool {
    [ADOPTED, ARGOCD_NOTIFIED, STARTED_OPERATIONS].contains(&name) || ARGOCD_REFRESH_REQUEST.contains(&name)
}

/// The hub's object as it belongs in this cluster.
pub fn localized(ObjectId(kind, key): &ObjectId, original: &Object) -> Object {
    let mut copy = argocd::portable(original);
    copy.set_annotation(ARGOCD_SOURCE_UID, Some(argocd::source_uid(original)));
    copy.annotations_mut().retain(|name, _| !is_local_annotation(name));
    set(&mut copy.data, &["status"], Value::Null);
    set(&mut copy.data, &["operation"], Value::Null);
    if *kind == Kind::Application {
        let has_moved = original.metadata.namespace.as_ref() != Some(&key.namespace);
        copy.set_annotation(ARGOCD_REMAPPED, has_moved.then_some("true"));
        set(&mut copy.data, &["spec", "destination", "name"], "in-cluster");
        set(&mut copy.data, &["spec", "destination", "server"], Value::Null);
    }
    copy
}

/// Whether an object came from the hub, and is still the hub's to change.
pub fn is_copy(object: &Object, config: &ArgoConfig) -> bool {
    object.annotation(ARGOCD_SOURCE_UID).is_some() && argocd::is_selected(object, &config.selector)
}

/// Why the hub may not write over `local`, if it may not.
pub fn obstacle(
    kind: Kind,
    local: Option<&Object>,
    desired: &DesiredState,
    config: &ArgoConfig,
) -> Option<&'static str> {
    if desired.copy.as_ref().is_some_and(|copy| !config.selector.matches(copy.labels())) {
        return Some("it does not match the agent's argocd.selector");
    }
    let local = local.filter(|local| !is_copy(local, config))?;
    let allows_adoption = match local.annotation(ARGOCD_ADOPTION_POLICY) {
        Some(policy) => policy != "never",
        None => config.adoption == Adoption::Always,
    };
    match kind {
        _ if !argocd::is_selected(local, &config.selector) => {
            Some("the member has one of that name with the ignore-sync label, or outside the agent's argocd.selector")
        }
        Kind::Application if !(allows_adoption && desired.may_adopt) => {
            Some("the member has its own Application of that name, and the adoption policy is never")
        }
        Kind::AppProject if !allows_adoption => {
            Some("the member has its own project of that name, and the adoption policy is never")
        }
        Kind::Repository => Some("the member has its own Secret of that name"),
        // Argo CD is installed with an empty one.
        Kind::GpgKey if local.data["data"].as_object().is_some_and(|keys| !keys.is_empty()) => {
            Some("the member has GPG keys of its own")
        }
        _ => None,
    }
}

/// Makes `local` match `copy`. It is updated in place whatever the UIDs say, since deleting it to create it again could
/// prune workloads.
pub fn conform(kind: Kind, local: &mut Object, copy: &Object, is_fresh: bool) {
    if kind != Kind::Application && local.uid().is_some() && local.annotation(ARGOCD_SOURCE_UID).is_none() {
        local.set_annotation(ADOPTED, Some("true"));
    }
    // Between events, what the member's controllers add is left alone, so that nobody fights.
    if is_fresh {
        local.labels_mut().clear();
        local.annotations_mut().retain(|name, _| is_local_annotation(name));
    }
    local.labels_mut().extend(copy.labels().clone());
    local.annotations_mut().extend(copy.annotations().clone());
    set_pruning(local, copy.finalizers());
    let mut kept = vec![("status", local.data["status"].clone()), ("operation", local.data["operation"].clone())];
    if kind == Kind::Application && normalized(&local.data["spec"]) == normalized(&copy.data["spec"]) {
        kept.push(("spec", local.data["spec"].clone()));
    }
    local.data = copy.data.clone();
    for (field, value) in kept {
        set(&mut local.data, &[field], value);
    }
}

/// Removes the empty fields within `value`, and returns whether anything is left of it.
fn retain_non_empty(value: &mut Value) -> bool {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| retain_non_empty(field));
            !fields.is_empty()
        }
        Value::Array(elements) => !elements.is_empty(),
        Value::String(text) => !text.is_empty(),
        Value::Bool(is_set) => *is_set,
        Value::Number(_) => true,
        Value::Null => false,
    }
}

/// A spec without its empty settings. Argo CD's controller rewrites specs that way, and undoing that would never end.
fn normalized(spec: &Value) -> Value {
    let mut spec = spec.clone();
    let sources = (0..spec["sources"].as_array().map_or(0, Vec::len)).map(|index| format!("/sources/{index}"));
    for source in sources.chain(["/source".to_owned()]) {
        if let Some(Value::Object(fields)) = spec.pointer_mut(&source) {
            fields.retain(|name, field| match name.as_str() {
                "directory" | "helm" => retain_non_empty(field),
                "kustomize" => retain_non_empty(field) && KUSTOMIZE_SETTINGS.iter().any(|key| field.get(key).is_some()),
                _ => true,
            });
        }
    }
    // An empty `automated` has a meaning: it turns automatic syncs on.
    if spec["syncPolicy"]["automated"].is_null() && !retain_non_empty(&mut spec["syncPolicy"].clone()) {
        set(&mut spec, &["syncPolicy"], Value::Null);
    }
    if spec["project"].as_str().is_none_or(str::is_empty) {
        set(&mut spec, &["project"], "default");
    }
    spec
}

/// Gives `local` exactly those pruning finalizers that are among `wanted`.
pub fn set_pruning(local: &mut Object, wanted: &[String]) {
    local.finalizers_mut().retain(|name| !name.starts_with(ARGOCD_PRUNING_FINALIZER) || wanted.contains(name));
    for name in wanted.iter().filter(|name| name.starts_with(ARGOCD_PRUNING_FINALIZER)) {
        local.set_finalizer(name, true);
    }
}

/// Writes the requests to refresh, to terminate and to start an operation into `app`.
pub fn apply_requests(app: &mut Object, desired: &DesiredState) -> Applied {
    app.annotations_mut().extend(desired.refresh.iter().flatten().cloned());
    if desired.termination.as_ref().is_some_and(|started_at| operation::is_running(app, started_at)) {
        operation::terminate(app);
    }
    let Some(requested) = &desired.operation else { return Applied::Fully };
    if operation::start(app, requested) { Applied::Fully } else { Applied::ExceptOperation }
}

#[test]
fn a_kustomize_block_of_nothing_but_flags_is_none() {
    let spec = |kustomize: Value| normalized(&serde_json::json!({"source": {"kustomize": kustomize}}));
    assert_eq!(spec(serde_json::json!({"labelWithoutSelector": true, "namePrefix": ""})), spec(Value::Null));
    assert_ne!(spec(serde_json::json!({"labelWithoutSelector": true, "namePrefix": "a"})), spec(Value::Null));
}
