//! What a Cluster object says about its shoot. The objects in it have no schema, so any field may be missing.

use kube::ResourceExt;

use crate::{
    api::keys::GARDENER_GENERIC_KUBECONFIG,
    k8s::object::{Object, ObjectExt},
};

pub struct Shoot {
    /// Of its control plane.
    pub namespace: String,
    pub project: String,
    pub name: String,
    pub seed: String,
    pub region: String,
    pub provider: String,
    pub purpose: String,
    pub external_url: Option<String>,
    pub generic_kubeconfig: String,
    /// Hibernated, or on its way there or back.
    pub is_asleep: bool,
    pub has_failed: bool,
}

/// The project in `shoot--PROJECT--NAME`. Neither name may have two hyphens in a row.
pub fn project_in(namespace: &str) -> Option<&str> {
    Some(namespace.strip_prefix("shoot--")?.split_once("--")?.0)
}

impl Shoot {
    pub fn of(cluster: &Object) -> Self {
        let (namespace, shoot) = (cluster.name_any(), &cluster.data["spec"]["shoot"]);
        let text = |pointer: &str| cluster.text(&format!("/spec/shoot{pointer}")).to_owned();
        let garden = text("/metadata/namespace");
        let external =
            cluster.list("/spec/shoot/status/advertisedAddresses").iter().find(|it| it["name"] == "external");
        let generic = cluster.annotation(GARDENER_GENERIC_KUBECONFIG);
        Self {
            project: project_in(&namespace).or(garden.strip_prefix("garden-")).unwrap_or(&garden).to_owned(),
            name: text("/metadata/name"),
            seed: Some(cluster.text("/spec/seed/metadata/name").to_owned())
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| text("/spec/seedName")),
            region: text("/spec/region"),
            provider: text("/spec/provider/type"),
            purpose: text("/spec/purpose"),
            external_url: external
                .and_then(|address| address["url"].as_str())
                .filter(|url| !url.is_empty())
                .map(str::to_owned),
            generic_kubeconfig: generic.unwrap_or("generic-token-kubeconfig").to_owned(),
            is_asleep: shoot["status"]["isHibernated"] == true || shoot["spec"]["hibernation"]["enabled"] == true,
            has_failed: shoot["status"]["lastOperation"]["state"] == "Failed",
            namespace,
        }
    }
}

#[test]
fn project_names_keep_their_hyphens() {
    let project = |namespace, garden| {
        let spec = serde_json::json!({"spec": {"shoot": {"metadata": {"namespace": garden}}}});
        Shoot::of(&crate::k8s::object::Key::new("", namespace).blank().data(spec)).project
    };
    assert_eq!(project("shoot--my-team--web-1", "custom"), "my-team");
    assert_eq!(
        (project("shoot-my-team-web", "garden-my-team"), project("old", "garden")),
        ("my-team".into(), "garden".into())
    );
}
