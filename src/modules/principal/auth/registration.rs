//! What an agent's first login settles on the hub: its MemberCluster, or the mode on its cluster Secret.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use tokio::time::timeout;

use crate::{
    api::{
        AgentMode,
        keys::{AGENT_MODE, SELF_REGISTERED},
    },
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object, ObjectExt, set},
        object_api::ObjectApi,
        store::Store,
    },
    modules::principal::{
        Config,
        config::SelfRegistrationConfig,
        directory::{Declaration, Directory, MemberStore},
    },
};

/// How long the watch may take to show a new MemberCluster.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Writes what is missing from the declaration of an agent that has proven its name.
pub struct Registrar {
    config: SelfRegistrationConfig,
    directory: Arc<Directory>,
    members: MemberStore,
    member_api: ObjectApi,
    secrets: Store,
}

impl Registrar {
    pub fn new(config: &Config, hub: &Hub, directory: &Arc<Directory>, members: &MemberStore, secrets: &Store) -> Self {
        Self {
            config: config.self_registration.clone(),
            directory: directory.clone(),
            members: members.clone(),
            member_api: hub.member_cluster_api(),
            secrets: secrets.clone(),
        }
    }

    /// Declares the agent in `mode`, as far as the hub leaves that open and the config allows it.
    pub async fn register(&self, name: &str, mode: AgentMode) -> Result<(), CallError> {
        if !self.directory.is_agent_name(name) || self.directory.declaration(name) != Declaration::NoAgent {
            return Ok(());
        }
        match self.directory.foreign_cluster_secret(name) {
            Some(secret) => self.record_mode(&secret.key(), mode).await,
            None if self.may_take(name) => self.create_member(name, mode).await,
            None => Ok(()),
        }
    }

    /// Under the name of another cluster, the agent would get that one's Applications and repository credentials.
    fn may_take(&self, name: &str) -> bool {
        self.config.enabled && self.config.names.matches(name) && !self.directory.is_other_cluster(name)
    }

    /// Once recorded, the mode holds, so that a managed agent's credential cannot start to write on the hub.
    async fn record_mode(&self, key: &Key, mode: AgentMode) -> Result<(), CallError> {
        let record = |secret: &mut Object| {
            if self.directory.mode_of(secret).is_none() {
                secret.set_annotation(AGENT_MODE, Some(mode.as_str()));
            }
        };
        self.secrets.api().edit(key, record).await.map(drop)
    }

    /// A MemberCluster that exists is never changed: the name may be that of a member without an agent.
    async fn create_member(&self, name: &str, mode: AgentMode) -> Result<(), CallError> {
        let key = Key::new("", name);
        let mut member = key.blank();
        member.labels_mut().extend(self.config.labels.clone());
        member.set_annotation(SELF_REGISTERED, Some("true"));
        set(&mut member.data, &["spec", "agent", "mode"], mode.as_str());
        let mut changes = self.members.subscribe();
        self.member_api.write(&key, |existing| Ok(existing.is_none().then(|| member.clone()))).await?;
        let is_watched = async { while self.directory.member(name).is_none() && changes.changed().await.is_ok() {} };
        let unseen = "its MemberCluster is not watched; give it what hub.selector asks for in principal.self_registration.labels";
        timeout(WATCH_TIMEOUT, is_watched).await.map_err(|_| CallError::pending(unseen))
    }
}
