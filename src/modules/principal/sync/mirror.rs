//! What an autonomous agent's objects look like on the hub. No I/O happens here.

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    api::keys::{ARGOCD_NOTIFIED, ARGOCD_REFRESH_REQUEST, ARGOCD_SOURCE_UID, MIRROR_OF},
    k8s::object::{Object, ObjectExt, set},
    link::{
        argocd,
        argocd::{Kind, operation},
    },
    util::json::elements_mut,
};

/// Whether a hub object is this agent's to change. Names alone cannot tell: `a-b-c` could be agent `a`'s project `b-c`,
/// agent `a-b`'s project `c`, or the hub's own.
pub fn belongs_to(kind: Kind, object: &Object, agent: &str) -> bool {
    if let Some(owner) = object.annotation(MIRROR_OF) {
        return owner == agent;
    }
    // One that upstream wrote.
    let is_in_its_namespace = match kind {
        Kind::Application => object.metadata.namespace.as_deref() == Some(agent),
        _ => object.list("/spec/sourceNamespaces") == [agent],
    };
    is_in_its_namespace && object.annotation(ARGOCD_SOURCE_UID).is_some()
}

/// Makes `mirror` show `source`. `cluster` is what the hub's Argo CD calls the agent's cluster.
pub fn reflect(kind: Kind, mirror: &mut Object, source: &Object, agent: &str, cluster: &str) {
    let before = mirror.clone();
    let source = argocd::portable(source);
    mirror.metadata.labels = source.metadata.labels.clone();
    mirror.metadata.annotations = source.metadata.annotations.clone();
    mirror.metadata.finalizers = source.metadata.finalizers.clone();
    mirror.set_annotation(ARGOCD_SOURCE_UID, Some(&source.uid().unwrap_or_default()));
    mirror.set_annotation(MIRROR_OF, Some(agent));
    for own in ARGOCD_REFRESH_REQUEST.into_iter().chain([ARGOCD_NOTIFIED]) {
        mirror.set_annotation(own, before.annotation(own));
    }
    set(&mut mirror.data, &["spec"], source.data["spec"].clone());
    if kind == Kind::AppProject {
        return confine_project(&mut mirror.data, &source.name_any(), agent);
    }

    let project = Some(source.text("/spec/project")).filter(|name| !name.is_empty()).unwrap_or("default");
    set(&mut mirror.data, &["spec", "project"], format!("{agent}-{project}"));
    set(&mut mirror.data, &["spec", "destination", "name"], cluster);
    set(&mut mirror.data, &["spec", "destination", "server"], Value::Null);
    // Judged by what the hub showed before, not by the list of started ids that was just copied.
    let mut judged = before;
    operation::absorb(&mut judged, &source);
    for field in ["operation", "status"] {
        set(&mut mirror.data, &[field], judged.data[field].clone());
    }
    for resource in elements_mut(&mut mirror.data, "/status/resources") {
        if resource["group"] == "argoproj.io" && resource["kind"] == "Application" {
            set(resource, &["namespace"], agent);
        }
    }
}

fn confine_project(project: &mut Value, name: &str, agent: &str) {
    set(project, &["spec", "sourceNamespaces"], json!([agent]));
    for destination in elements_mut(project, "/spec/destinations") {
        set(destination, &["name"], agent);
        set(destination, &["server"], "*");
    }
    for policy in elements_mut(project, "/spec/roles").flat_map(|role| elements_mut(role, "/policies")) {
        if let Some(renamed) = policy.as_str().and_then(|line| rename_in_policy(line, name, agent)) {
            *policy = renamed.into();
        }
    }
}

fn rename_in_policy(line: &str, project: &str, agent: &str) -> Option<String> {
    let fields: Vec<&str> = line.split(',').map(str::trim).collect();
    let ["p", subject, resource @ ("applications" | "applicationsets" | "logs" | "exec"), action, object, effect] =
        fields[..]
    else {
        return None;
    };
    let role = subject.strip_prefix(&format!("proj:{project}:"));
    let subject = role.map_or(subject.to_owned(), |role| format!("proj:{agent}-{project}:{role}"));
    let inside = object.strip_prefix(&format!("{project}/"));
    let object = inside.map_or(object.to_owned(), |rest| format!("{agent}-{project}/{agent}/{rest}"));
    Some(format!("p, {subject}, {resource}, {action}, {object}, {effect}"))
}

#[test]
fn policies_follow_the_projects_new_name() {
    let renamed = |line| rename_in_policy(line, "shop", "east");
    let expected = "p, proj:east-shop:dev, logs, get, east-shop/east/*, allow";
    assert_eq!(renamed("p,proj:shop:dev, logs, get, shop/*, allow").as_deref(), Some(expected));
    assert_eq!(renamed("p, proj:shop:dev, clusters, get, shop/*, allow"), None);
    assert_eq!(renamed("g, team, proj:shop:dev"), None);
}
