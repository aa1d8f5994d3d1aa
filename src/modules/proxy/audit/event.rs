//! An audit record as an `audit.k8s.io/v1` Event, at the level Metadata.

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{Audit, clipped, non_empty};
use crate::{
    api::keys::AUDIT_PREFIX,
    modules::proxy::{access::Caller, identity::Identity},
};

/// The Event of a request that has ended, or of a stream that has begun.
pub fn of(audit: &Audit, outcome: &str, members: &str, left_out: &str) -> Value {
    let now = Timestamp::now();
    let received = now.saturating_sub(audit.started.elapsed()).unwrap_or(now);
    // In an Event, `user` is who really called.
    let (user, impersonated) = match &audit.caller {
        Some(Caller::Known { identity, impersonator: Some(caller) }) => (user_info(caller), user_info(identity)),
        Some(Caller::Known { identity, impersonator: None }) => (user_info(identity), Value::Null),
        _ => (json!({}), Value::Null),
    };
    let object = audit.resource.as_ref().map(|resource| {
        without_nulls(json!({
            "apiGroup": non_empty(&resource.group), "apiVersion": resource.version, "resource": resource.plural,
            "subresource": resource.subresource, "namespace": resource.namespace, "name": resource.name,
        }))
    });
    let status = audit.code.map(|code| {
        without_nulls(json!({"metadata": {}, "code": code.as_u16(), "message": audit.error.as_deref().map(clipped)}))
    });
    let annotations = [
        ("outcome", outcome),
        ("members", members),
        ("left-out", left_out),
        ("grant", &audit.grants),
        ("dry-run", if audit.is_dry_run { "true" } else { "" }),
        ("caller-audit-id", audit.caller_id.as_deref().unwrap_or_default()),
    ];
    let annotations = annotations.into_iter().filter(|(_, value)| !value.is_empty());
    let annotations: Map<_, _> =
        annotations.map(|(key, value)| (format!("{AUDIT_PREFIX}{key}"), value.into())).collect();
    let has_begun = audit.is_stream && matches!(outcome, "ok" | "partial");
    without_nulls(json!({
        "kind": "Event", "apiVersion": "audit.k8s.io/v1", "level": "Metadata",
        "auditID": audit.id.to_str().ok(), "stage": if has_begun { "ResponseStarted" } else { "ResponseComplete" },
        "requestURI": audit.path(), "verb": audit.verb, "user": user, "impersonatedUser": impersonated,
        "sourceIPs": [audit.source], "userAgent": audit.user_agent, "objectRef": object, "responseStatus": status,
        "requestReceivedTimestamp": format!("{received:.6}"), "stageTimestamp": format!("{now:.6}"),
        "annotations": annotations,
    }))
}

/// Without the extras, some of which are credentials.
fn user_info(identity: &Identity) -> Value {
    without_nulls(json!({"username": identity.user, "uid": identity.uid, "groups": identity.groups}))
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
