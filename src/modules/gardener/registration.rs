//! Making a shoot known, as a member and to Rancher Fleet. Each registration is a Secret with a kubeconfig, and a
//! cluster object that names it.
//!
//! Names can collide, and change when a shoot migrates, so both objects carry the control plane's namespace as a label.

use std::collections::{BTreeMap, HashMap};

use kube::{Client, ResourceExt};
use serde::Deserialize;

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
pub struct FleetManagers(HashMap<Option<String>, FleetManager>);

struct FleetManager {
    config: FleetConfig,
    client: Client,
}

impl FleetManagers {
    pub fn connect(config: &Config, hub: &Hub) -> anyhow::Result<Self> {
        let mut managers = HashMap::new();
        for (project, fleet) in config.fleets() {
            let client = match &fleet.kubeconfig {
                Some(path) => client_from_path(Some(path), "the Fleet manager's kubeconfig")?,
                None => hub.client.clone(),
            };
            managers.insert(project.cloned(), FleetManager { config: fleet.clone(), client });
        }
        Ok(Self(managers))
    }

    fn of(&self, project: &str) -> Option<&FleetManager> {
        self.0.get(&Some(project.to_owned())).or(self.0.get(&None))
    }
}

impl FleetManager {
    /// The registration here of the shoot whose control plane is in the namespace `owner`.
    fn registration<'a>(&'a self, owner: &'a str) -> ShootRegistration<'a> {
        let objects = |api_version, kind| OwnedObjects {
            api: ObjectApi::new(&self.client, resource(api_version, kind)),
            namespace: &self.config.namespace,
            owner,
        };
        ShootRegistration { secrets: objects("v1", "Secret"), clusters: objects("fleet.cattle.io/v1alpha1", "Cluster") }
    }
}

/// One shoot's objects on the hub or on a Fleet manager.
struct ShootRegistration<'a> {
    secrets: OwnedObjects<'a>,
    clusters: OwnedObjects<'a>,
}

impl ShootRegistration<'_> {
    async fn remove(&self) -> Result<(), CallError> {
        self.clusters.prune(None).await?;
        self.secrets.prune(None).await
    }
}

/// The objects of one kind, in one namespace, that are labelled as one shoot's.
struct OwnedObjects<'a> {
    api: ObjectApi,
    namespace: &'a str,
    /// The namespace of the shoot's control plane.
    owner: &'a str,
}

impl OwnedObjects<'_> {
    fn is_foreign(&self, object: &Object) -> bool {
        object.label(SHOOT) != Some(self.owner)
    }

    /// Whether somebody else has an object of this name.
    async fn is_taken(&self, name: &str) -> Result<bool, CallError> {
        Ok(self.api.fetch(&Key::new(self.namespace, name)).await?.is_some_and(|object| self.is_foreign(&object)))
    }

    /// Creates or updates an object, unless it is somebody else's.
    async fn ensure(&self, name: &str, fill: impl Fn(&mut Object) + Sync) -> Result<(), CallError> {
        let key = Key::new(self.namespace, name);
        let decide = |current: Option<&Object>| {
            if current.is_some_and(|object| self.is_foreign(object)) {
                let label = format!("{SHOOT}={}", self.owner);
                return Err(CallError::refused(format!("it is not this shoot's; if it should be, label it {label}")));
            }
            let mut object = current.cloned().unwrap_or_else(|| key.blank());
            fill(&mut object);
            object.labels_mut().insert(SHOOT.to_owned(), self.owner.to_owned());
            Ok(Some(object))
        };
        self.api.write(&key, decide).await.map(drop).map_err(|error| error.in_step(&key))
    }

    /// Deletes all of them but the one called `kept`.
    async fn prune(&self, kept: Option<&str>) -> Result<(), CallError> {
        let owned = match self.api.search(self.namespace, &format!("{SHOOT}={}", self.owner)).await {
            Err(no_such_kind) if no_such_kind.is_not_found() => return Ok(()),
            owned => owned?,
        };
        for object in owned {
            if object.metadata.name.as_deref() != kept {
                self.api.delete(&object).await?;
            }
        }
        Ok(())
    }
}

/// The built-in labels that have a value, and the configured ones, which win over them.
fn merge_labels(built_in: &[(&str, &str)], configured: BTreeMap<String, String>) -> BTreeMap<String, String> {
    let built_in = built_in.iter().filter(|(_, value)| !value.is_empty());
    built_in.map(|&(key, value)| (key.to_owned(), value.to_owned())).chain(configured).collect()
}

/// The labels of a Fleet Cluster. Those in the Extension replace those in the config.
fn fleet_labels(extension: &Object, shoot: &Shoot, fleet: &FleetConfig) -> Result<BTreeMap<String, String>, CallError> {
    let provided = &extension.data["spec"]["providerConfig"];
    let provided = provided["projectConfig"].get(&shoot.project).unwrap_or(&provided["defaultConfig"]);
    let provided = Option::<BTreeMap<String, String>>::deserialize(&provided["labels"])
        .map_err(|_| CallError::refused("the labels in spec.providerConfig must be a map of strings"))?;
    let configured = provided.filter(|labels| !labels.is_empty()).unwrap_or_else(|| fleet.labels.clone());
    let built_in = [("corebundle", "true"), ("region", &shoot.region), ("cluster", &shoot.name), ("seed", &shoot.seed)];
    Ok(merge_labels(&built_in, configured))
}

impl Gardener {
    /// The registration as a member of the shoot whose control plane is in the namespace `owner`.
    fn member_registration<'a>(&'a self, owner: &'a str) -> ShootRegistration<'a> {
        ShootRegistration {
            secrets: OwnedObjects { api: self.secrets.clone(), namespace: &self.hub.namespace, owner },
            clusters: OwnedObjects { api: self.hub.member_cluster_api(), namespace: "", owner },
        }
    }

    pub async fn register_member(&self, shoot: &Shoot, kubeconfig: &str) -> Result<(), CallError> {
        let ShootRegistration { secrets, clusters } = self.member_registration(&shoot.namespace);
        let name = format!("{}--{}", shoot.project, shoot.name);
        let secret_name = format!("shoot--{name}");
        let built_in = [
            ("project", &*shoot.project),
            ("region", &shoot.region),
            ("provider", &shoot.provider),
            ("purpose", &shoot.purpose),
        ];
        let labels = merge_labels(&built_in, self.config.member_labels.clone());
        let fill = |member: &mut Object| {
            member.keep_labels(&labels);
            set(&mut member.data, &["spec", "secretRef", "name"], &*secret_name);
        };
        let register = async {
            secrets.ensure(&secret_name, |secret| secret.set_secret("kubeconfig", kubeconfig)).await?;
            clusters.ensure(&name, fill).await
        };
        register.await.map_err(|error| error.in_step("registering the member"))
    }

    pub async fn remove_member(&self, namespace: &str) -> Result<(), CallError> {
        self.member_registration(namespace).remove().await.map_err(|error| error.in_step("removing the member"))
    }

    pub async fn register_with_fleet(
        &self,
        extension: &Object,
        shoot: &Shoot,
        kubeconfig: &str,
    ) -> Result<(), CallError> {
        let Some(manager) = self.managers.of(&shoot.project) else { return Ok(()) };
        let ShootRegistration { secrets, clusters } = manager.registration(&shoot.namespace);
        let name = format!("{}{}", shoot.seed, shoot.name);
        let secret_name = format!("kubecfg-{name}");
        let register = async {
            // A foreign Cluster must not be handed this shoot's kubeconfig, nor ours be pointed at a foreign Secret.
            if !clusters.is_taken(&name).await? {
                secrets.ensure(&secret_name, |secret| secret.set_secret("value", kubeconfig)).await?;
            }
            // The labels are read only now, so that bad ones do not hold up a renewal.
            let labels = fleet_labels(extension, shoot, &manager.config)?;
            let fill = |cluster: &mut Object| {
                cluster.keep_labels(&labels);
                set(&mut cluster.data, &["spec", "kubeConfigSecret"], &*secret_name);
            };
            clusters.ensure(&name, fill).await?;
            clusters.prune(Some(&name)).await?;
            secrets.prune(Some(&secret_name)).await
        };
        register.await.map_err(|error| error.in_step("registering with Fleet"))
    }

    pub async fn remove_from_fleet(&self, namespace: &str, project: &str) -> Result<(), CallError> {
        let Some(manager) = self.managers.of(project) else { return Ok(()) };
        manager.registration(namespace).remove().await.map_err(|error| error.in_step("removing the shoot from Fleet"))
    }
}
