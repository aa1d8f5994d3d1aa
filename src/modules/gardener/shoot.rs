//! What a Cluster object says about its shoot. The objects in it have no schema, so any field may be missing.

use kube::ResourceExt;

use crate::{
    api::keys::GARDENER_GENERIC_KUBECONFIG,
    k8s::object::{Object, ObjectExt},
};

pub struct Shoot {
    /// The namespace of its control plane, on the seed.
    pub namespace: String,
    pub project: String,
    pub name: String,
    pub seed: String,
    pub region: String,
    pub provider: String,
    pub purpose: String,
    pub external_url: Option<String>,
    /// The name of the Secret with its kubeconfig template.
    pub generic_kubeconfig: String,
    /// Whether it is hibernated, or on its way there or back.
    pub is_hibernated: bool,
    pub has_failed: bool,
}

/// The project in `shoot--PROJECT--NAME`. Neither name may have two hyphens in a row.
pub fn project_in(namespace: &str) -> Option<&str> {
    Some(namespace.strip_prefix("shoot--")?.split_once("--")?.0)
}

impl Shoot {
    pub fn of(cluster: &Object) -> Self {
        let namespace = cluster.name_any();
        let shoot = &cluster.data["spec"]["shoot"];
        let text = |pointer: &str| cluster.text(&format!("/spec/shoot{pointer}")).to_owned();
        let garden = text("/metadata/namespace");
        let external =
            cluster.list("/spec/shoot/status/advertisedAddresses").iter().find(|address| address["name"] == "external");
        let generic = cluster.annotation(GARDENER_GENERIC_KUBECONFIG);
        Self {
            project: project_in(&namespace).or(garden.strip_prefix("garden-")).unwrap_or(&garden).to_owned(),
            name: text("/metadata/name"),
            seed: match cluster.text("/spec/seed/metadata/name") {
                "" => text("/spec/seedName"),
                name => name.to_owned(),
            },
            region: text("/spec/region"),
            provider: text("/spec/provider/type"),
            purpose: text("/spec/purpose"),
            external_url: external
                .and_then(|address| address["url"].as_str())
                .filter(|url| !url.is_empty())
                .map(str::to_owned),
            generic_kubeconfig: generic.unwrap_or("generic-token-kubeconfig").to_owned(),
            is_hibernated: shoot["status"]["isHibernated"] == true || shoot["spec"]["hibernation"]["enabled"] == true,
            has_failed: shoot["status"]["lastOperation"]["state"] == "Failed",
            namespace,
        }
    }

    /// Whether it only hosts the control planes of other shoots.
    pub fn is_infrastructure(&self) -> bool {
        self.purpose == "infrastructure"
    }
}

#[test]
fn project_names_keep_their_hyphens() {
    let project = |namespace, garden| {
        let spec = serde_json::json!({"spec": {"shoot": {"metadata": {"namespace": garden}}}});
        Shoot::of(&crate::k8s::object::Key::new("", namespace).blank().data(spec)).project
    };
    assert_eq!(project("shoot--my-team--web-1", "custom"), "my-team");
    assert_eq!(project("shoot-my-team-web", "garden-my-team"), "my-team");
    assert_eq!(project("old", "garden"), "garden");
}
