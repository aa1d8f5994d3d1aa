//! The fields of Kubernetes' own objects that name another object. The manual lists them.

use crate::{modules::proxy::json::FieldPath, net::kube_http::Resource};

const CORE_EVENT: [FieldPath; 4] = [
    FieldPath("/involvedObject/name", &[2, 3]),
    FieldPath("/involvedObject/namespace", &[2, 2]),
    FieldPath("/related/name", &[13, 3]),
    FieldPath("/related/namespace", &[13, 2]),
];
const EVENT: [FieldPath; 4] = [
    FieldPath("/regarding/name", &[8, 3]),
    FieldPath("/regarding/namespace", &[8, 2]),
    FieldPath("/related/name", &[9, 3]),
    FieldPath("/related/namespace", &[9, 2]),
];

/// The group and the plural, unless a subresource has a type of its own.
fn kind_of(resource: &Resource) -> (&str, &str) {
    let has_own_type = resource.subresource.as_ref().is_some_and(|subresource| subresource != "status");
    if has_own_type { ("", "") } else { (&resource.group, &resource.plural) }
}

/// The fields that a view with qualified namespaces qualifies when they are read. Any view undoes that in a write.
pub fn qualified(resource: &Resource) -> &'static [FieldPath] {
    match kind_of(resource) {
        ("", "events") => &CORE_EVENT,
        ("events.k8s.io", "events") => &EVENT,
        ("", "endpoints") => &[
            FieldPath("/subsets/*/addresses/*/targetRef/namespace", &[2, 1, 2, 2]),
            FieldPath("/subsets/*/notReadyAddresses/*/targetRef/namespace", &[2, 2, 2, 2]),
        ],
        ("discovery.k8s.io", "endpointslices") => &[FieldPath("/endpoints/*/targetRef/namespace", &[2, 4, 2])],
        ("", "persistentvolumes") => &[FieldPath("/spec/claimRef/namespace", &[2, 4, 2])],
        ("", "serviceaccounts") => &[FieldPath("/secrets/*/namespace", &[2, 2])],
        ("rbac.authorization.k8s.io", "rolebindings" | "clusterrolebindings") => {
            &[FieldPath("/subjects/*/namespace", &[2, 4])]
        }
        ("admissionregistration.k8s.io", "mutatingwebhookconfigurations" | "validatingwebhookconfigurations") => {
            &[FieldPath("/webhooks/*/clientConfig/service/namespace", &[2, 2, 1, 1])]
        }
        ("apiregistration.k8s.io", "apiservices") => &[FieldPath("/spec/service/namespace", &[2, 1, 1])],
        _ => &[],
    }
}

/// The name of what an Event is about. Empty for any other resource.
pub fn event_subject(resource: &Resource) -> &'static [FieldPath] {
    if resource.plural == "events" { qualified(resource).get(..1).unwrap_or_default() } else { &[] }
}

/// The labels by which a workload or a Service selects its pods. They are only read, and so need no field numbers.
pub fn pod_selector(resource: &Resource) -> &'static [FieldPath] {
    match kind_of(resource) {
        ("", "services") => &[FieldPath("/spec/selector", &[])],
        ("apps", "deployments" | "replicasets" | "statefulsets" | "daemonsets") | ("batch", "jobs") => {
            &[FieldPath("/spec/selector/matchLabels", &[])]
        }
        _ => &[],
    }
}

/// The labels that a workload gives its pods, or else its selector.
pub fn pod_labels(resource: &Resource) -> &'static [FieldPath] {
    match kind_of(resource) {
        ("apps" | "batch", _) | ("", "replicationcontrollers") => &[FieldPath("/spec/template/metadata/labels", &[])],
        _ => pod_selector(resource),
    }
}

/// The fields that kubectl and controllers fill in from a name that they were given or have read. They lose `@member`
/// in a write, and do not gain it when they are read.
pub fn derived(resource: &Resource) -> &'static [FieldPath] {
    match kind_of(resource) {
        ("", "pods") => &[FieldPath("/spec/containers/*/name", &[2, 2, 1]), FieldPath("/spec/nodeName", &[2, 10])],
        ("", "services") => &[FieldPath("/spec/selector/*", &[2, 2, 2])],
        ("", "persistentvolumeclaims") => &[FieldPath("/spec/volumeName", &[2, 3])],
        ("apps", "deployments") => &[
            FieldPath("/spec/selector/matchLabels/*", &[2, 2, 1, 2]),
            FieldPath("/spec/template/metadata/labels/*", &[2, 3, 1, 11, 2]),
        ],
        ("batch", "jobs") => &[FieldPath("/spec/template/spec/containers/*/name", &[2, 6, 2, 2, 1])],
        ("batch", "cronjobs") => &[
            FieldPath("/spec/jobTemplate/metadata/name", &[2, 5, 1, 1]),
            FieldPath("/spec/jobTemplate/spec/template/spec/containers/*/name", &[2, 5, 2, 6, 2, 2, 1]),
        ],
        ("autoscaling", "horizontalpodautoscalers") => &[FieldPath("/spec/scaleTargetRef/name", &[2, 1, 2])],
        ("rbac.authorization.k8s.io", "rolebindings" | "clusterrolebindings") => &[FieldPath("/roleRef/name", &[3, 3])],
        _ => &[],
    }
}
