//! What a Cluster object says about its shoot. The objects in it have no schema, so any field may be missing.

use kube::ResourceExt;

use crate::{
    api::keys::{GARDENER_FORCE_DELETION, GARDENER_GENERIC_KUBECONFIG},
    k8s::object::{Object, ObjectExt},
    util::text::is_true,
};

pub struct Shoot {
    /// The namespace of its control plane, on the seed.
    pub namespace: String,
    pub project: String,
    pub name: String,
    pub uid: String,
    pub seed: String,
    pub region: String,
    pub provider: String,
    pub purpose: String,
    /// The address of its API server, once that is known.
    pub url: Option<String>,
    /// The name of the Secret with its kubeconfig template.
    pub generic_kubeconfig: String,
    /// Whether it is hibernated, or on its way there or back.
    pub is_hibernated: bool,
    pub has_failed: bool,
    pub is_force_deleted: bool,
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
        let generic = cluster.annotation(GARDENER_GENERIC_KUBECONFIG);
        Self {
            project: project_in(&namespace).or(garden.strip_prefix("garden-")).unwrap_or(&garden).to_owned(),
            name: text("/metadata/name"),
            uid: text("/status/uid"),
            seed: match cluster.text("/spec/seed/metadata/name") {
                "" => text("/spec/seedName"),
                name => name.to_owned(),
            },
            region: text("/spec/region"),
            provider: text("/spec/provider/type"),
            purpose: text("/spec/purpose"),
            url: url(cluster),
            generic_kubeconfig: generic.unwrap_or("generic-token-kubeconfig").to_owned(),
            is_hibernated: shoot["status"]["isHibernated"] == true || shoot["spec"]["hibernation"]["enabled"] == true,
            has_failed: shoot["status"]["lastOperation"]["state"] == "Failed",
            is_force_deleted: shoot["metadata"]["annotations"][GARDENER_FORCE_DELETION].as_str().is_some_and(is_true),
            namespace,
        }
    }

    /// Whether it only hosts the control planes of other shoots.
    pub fn is_infrastructure(&self) -> bool {
        self.purpose == "infrastructure"
    }
}

/// During a shoot's first flow its Cluster has no addresses yet, so the external one is made as Gardener makes it.
fn url(cluster: &Object) -> Option<String> {
    let advertised = |name: &str| {
        let address =
            cluster.list("/spec/shoot/status/advertisedAddresses").iter().find(|address| address["name"] == name)?;
        address["url"].as_str().filter(|url| !url.is_empty()).map(str::to_owned)
    };
    let domain = Some(cluster.text("/spec/shoot/spec/dns/domain")).filter(|domain| !domain.is_empty());
    let external = advertised("external").or(domain.map(|domain| format!("https://api.{domain}")));
    external.or_else(|| advertised("internal")).or_else(|| advertised("unmanaged"))
}

#[test]
fn the_address_is_the_external_one_even_before_it_is_advertised() {
    let url = |domain: &str, names: &[&str]| {
        let addresses: Vec<_> = names.iter().map(|name| serde_json::json!({"name": name, "url": name})).collect();
        let shoot =
            serde_json::json!({"spec": {"dns": {"domain": domain}}, "status": {"advertisedAddresses": addresses}});
        url(&crate::k8s::object::Key::new("", "a").blank().data(serde_json::json!({"spec": {"shoot": shoot}})))
    };
    assert_eq!(url("web.example", &[]).unwrap(), "https://api.web.example");
    assert_eq!(url("web.example", &["internal", "external"]).unwrap(), "external");
    assert_eq!(url("", &["wildcard-tls-seed-bound", "internal"]).unwrap(), "internal");
    assert_eq!(url("", &["service-account-issuer", "unmanaged"]).unwrap(), "unmanaged");
    assert_eq!(url("", &["service-account-issuer"]), None);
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
