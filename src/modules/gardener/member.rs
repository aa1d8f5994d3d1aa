//! A shoot as a member of the fleet.

use serde_json::{Value, json};

use super::{
    Gardener,
    registration::{OwnedObjects, Registration, merge_labels},
    shoot::Shoot,
};
use crate::{
    api::{
        INVALID_KEY,
        keys::{HIBERNATED, SHOOT},
    },
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
    },
};

fn member_name(shoot: &Shoot) -> String {
    format!("{}--{}", shoot.project, shoot.name)
}

fn secret_name(shoot: &Shoot) -> String {
    format!("shoot--{}", member_name(shoot))
}

impl Gardener {
    /// The registration of the shoot whose control plane is in the namespace `owner`.
    fn member_registration<'a>(&'a self, owner: &'a str) -> Registration<'a> {
        Registration {
            secrets: OwnedObjects { api: self.secrets.clone(), namespace: &self.hub.namespace, owner },
            clusters: OwnedObjects { api: self.hub.member_cluster_api(), namespace: "", owner },
        }
    }

    pub async fn register_member(&self, shoot: &Shoot, kubeconfig: &str) -> Result<(), CallError> {
        let Registration { secrets, clusters } = self.member_registration(&shoot.namespace);
        let built_in = [
            ("project", &*shoot.project),
            ("region", &shoot.region),
            ("provider", &shoot.provider),
            ("purpose", &shoot.purpose),
        ];
        let labels = merge_labels(&built_in, &self.config.member_labels);
        let fill_secret = |secret: &mut Object| {
            set(&mut secret.data, &["data", INVALID_KEY], Value::Null);
            secret.set_secret("kubeconfig", kubeconfig);
        };
        let fill_member = |member: &mut Object| {
            member.keep_labels(&labels);
            set(&mut member.data, &["spec", "secretRef", "name"], secret_name(shoot));
            if member.annotation(HIBERNATED).is_some() {
                member.set_annotation(HIBERNATED, None);
                set(&mut member.data, &["spec", "suspended"], Value::Null);
            }
        };
        let register = async {
            secrets.ensure(&secret_name(shoot), fill_secret).await?;
            clusters.ensure(&member_name(shoot), fill_member).await
        };
        register.await.map_err(|error| error.in_step("registering the member"))
    }

    /// Takes a hibernating shoot out of the views, and keeps whatever people have set on its member.
    pub async fn suspend_member(&self, shoot: &Shoot) -> Result<(), CallError> {
        let is_ours = |object: &Object| object.label(SHOOT) == Some(&shoot.namespace);
        let suspend = |member: &mut Object| {
            // One that somebody has suspended stays so when it wakes.
            if is_ours(member) && member.data["spec"]["suspended"] != true {
                member.set_annotation(HIBERNATED, Some("true"));
                set(&mut member.data, &["spec", "suspended"], true);
            }
        };
        // Its address is about to go, and its token to run out.
        let clear = |secret: &mut Object| {
            if is_ours(secret) {
                set(&mut secret.data, &["data"], json!({}));
                secret.set_secret(INVALID_KEY, "the shoot is hibernated");
            }
        };
        let edit = async {
            self.hub.member_cluster_api().edit(&Key::new("", &member_name(shoot)), suspend).await?;
            self.secrets.edit(&Key::new(&self.hub.namespace, &secret_name(shoot)), clear).await
        };
        edit.await.map(drop).map_err(|error| error.in_step("suspending the member"))
    }

    pub async fn remove_member(&self, namespace: &str) -> Result<(), CallError> {
        self.member_registration(namespace).remove(|_| true).await.map_err(|error| error.in_step("removing the member"))
    }
}
