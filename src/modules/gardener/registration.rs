//! Making a shoot known, as a member and to Rancher Fleet: each is a Secret with a kubeconfig, and an object that names it.
//!
//! Names can collide, and change when a shoot migrates, so both objects carry the control plane's namespace as a label.

use std::collections::{BTreeMap, HashMap};

use kube::{Client, ResourceExt};
use serde_json::json;

use super::{Config, Gardener, config::FleetConfig, shoot::Shoot};
use crate::{
    api::keys::SHOOT,
    k8s::{
        client::client_from_path,
        error::CallError,
        hub::Hub,
        object::{Key, Object, ObjectExt, set},
        object_api::{ObjectApi, resource},
    },
};

/// The Fleet managers, by project. The default is under `None`.
pub struct Managers(HashMap<Option<String>, (FleetConfig, Client)>);

impl Managers {
    pub async fn connect(config: &Config, hub: &Hub) -> anyhow::Result<Self> {
        let mut managers = HashMap::new();
        for (project, fleet) in config.fleets() {
            let client = match &fleet.kubeconfig {
                Some(path) => client_from_path(Some(path), "the Fleet manager's kubeconfig").await?,
                None => hub.client.clone(),
            };
            managers.insert(project.cloned(), (fleet.clone(), client));
        }
        Ok(Self(managers))
    }

    fn of(&self, project: &str) -> Option<(&FleetConfig, Place)> {
        let (config, client) = self.0.get(&Some(project.to_owned())).or(self.0.get(&None))?;
        let clusters = ObjectApi::new(client, resource("fleet.cattle.io/v1alpha1", "Cluster"));
        Some((config, Place::new(client, &config.namespace, clusters, &config.namespace)))
    }
}

/// Where the two objects go, each store with its namespace.
struct Place {
    secrets: (ObjectApi, String),
    clusters: (ObjectApi, String),
}

impl Place {
    fn new(client: &Client, secret_namespace: &str, clusters: ObjectApi, cluster_namespace: &str) -> Self {
        let secrets = ObjectApi::new(client, resource("v1", "Secret"));
        Self { secrets: (secrets, secret_namespace.to_owned()), clusters: (clusters, cluster_namespace.to_owned()) }
    }

    /// Deletes what `owner` has here, but for the cluster and Secret named in `kept`.
    async fn clear(&self, owner: &str, kept: [&str; 2]) -> Result<(), CallError> {
        for ((store, namespace), kept) in [&self.clusters, &self.secrets].into_iter().zip(kept) {
            let found = match store.search(namespace, &format!("{SHOOT}={owner}")).await {
                Err(no_such_type) if no_such_type.is_not_found() => continue,
                found => found?,
            };
            for object in found.iter().filter(|object| object.name_any() != kept) {
                store.delete(object).await?;
            }
        }
        Ok(())
    }
}

async fn keep(
    (store, namespace): &(ObjectApi, String),
    name: &str,
    owner: &str,
    fill: impl Fn(&mut Object) + Sync,
) -> Result<(), CallError> {
    let key = Key::new(namespace, name);
    let decide = |current: Option<&Object>| {
        if current.is_some_and(|object| object.label(SHOOT) != Some(owner)) {
            return Err(CallError::refused(format!(
                "it is not this shoot's; if it should be, label it {SHOOT}={owner}"
            )));
        }
        let mut object = current.cloned().unwrap_or_else(|| key.blank());
        fill(&mut object);
        object.labels_mut().insert(SHOOT.to_owned(), owner.to_owned());
        Ok(Some(object))
    };
    store.write(&key, decide).await.map(drop).map_err(|error| error.in_step(&key))
}

fn labels<const N: usize>(own: [(&str, &str); N], configured: BTreeMap<String, String>) -> BTreeMap<String, String> {
    own.into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .chain(configured)
        .collect()
}

impl Gardener {
    fn members(&self) -> Place {
        Place::new(&self.hub.client, &self.hub.namespace, self.hub.member_cluster_api(), "")
    }

    pub async fn register_member(&self, shoot: &Shoot, kubeconfig: &str) -> Result<(), CallError> {
        let (place, name) = (self.members(), format!("{}--{}", shoot.project, shoot.name));
        let own = [
            ("project", &*shoot.project),
            ("region", &shoot.region),
            ("provider", &shoot.provider),
            ("purpose", &shoot.purpose),
        ];
        let (labels, secret) = (labels(own, self.config.member_labels.clone()), format!("shoot--{name}"));
        let fill = |member: &mut Object| {
            member.keep_labels(&labels);
            set(&mut member.data, &["spec", "secretRef", "name"], &*secret);
        };
        let registered = async {
            keep(&place.secrets, &secret, &shoot.namespace, |secret| secret.set_secret("kubeconfig", kubeconfig))
                .await?;
            keep(&place.clusters, &name, &shoot.namespace, fill).await
        };
        registered.await.map_err(|error| error.in_step("registering the member"))
    }

    pub async fn remove_member(&self, namespace: &str) -> Result<(), CallError> {
        self.members().clear(namespace, ["", ""]).await.map_err(|error| error.in_step("removing the member"))
    }

    pub async fn register_with_fleet(
        &self,
        extension: &Object,
        shoot: &Shoot,
        kubeconfig: &str,
    ) -> Result<(), CallError> {
        let Some((config, place)) = self.managers.of(&shoot.project) else { return Ok(()) };
        let provided = &extension.data["spec"]["providerConfig"];
        let provided =
            provided["projectConfig"].get(&shoot.project).unwrap_or(&provided["defaultConfig"]).get("labels").cloned();
        let own = [("corebundle", "true"), ("region", &*shoot.region), ("cluster", &shoot.name), ("seed", &shoot.seed)];
        let labels = serde_json::from_value::<Option<BTreeMap<String, String>>>(provided.unwrap_or(json!(null)))
            .map(|provided| labels(own, provided.filter(|it| !it.is_empty()).unwrap_or_else(|| config.labels.clone())))
            .map_err(|_| CallError::refused("the labels in spec.providerConfig must be a map of strings"));

        let name = format!("{}{}", shoot.seed, shoot.name);
        let secret = format!("kubecfg-{name}");
        let registered = async {
            // A foreign Cluster must not be handed this shoot's kubeconfig, nor ours be pointed at a foreign Secret.
            let cluster = place.clusters.0.fetch(&Key::new(&config.namespace, &name)).await?;
            if cluster.is_none_or(|cluster| cluster.label(SHOOT) == Some(&shoot.namespace)) {
                keep(&place.secrets, &secret, &shoot.namespace, |secret| secret.set_secret("value", kubeconfig))
                    .await?;
            }
            // Only now, so that bad labels do not hold up a renewal.
            let labels = labels?;
            let fill = |cluster: &mut Object| {
                cluster.keep_labels(&labels);
                set(&mut cluster.data, &["spec", "kubeConfigSecret"], &*secret);
            };
            keep(&place.clusters, &name, &shoot.namespace, fill).await?;
            place.clear(&shoot.namespace, [&name, &secret]).await
        };
        registered.await.map_err(|error| error.in_step("registering with Fleet"))
    }

    pub async fn remove_from_fleet(&self, namespace: &str, project: &str) -> Result<(), CallError> {
        let Some((_, place)) = self.managers.of(project) else { return Ok(()) };
        place.clear(namespace, ["", ""]).await.map_err(|error| error.in_step("removing the shoot from Fleet"))
    }
}
