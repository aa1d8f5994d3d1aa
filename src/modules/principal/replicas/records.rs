//! Where each agent's connection is on record.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::{AgentStatus, MemberCluster, keys::AGENT_STATUS},
    k8s::{
        error::CallError,
        object::{Object, ObjectExt},
        store::{Decoded, Store},
    },
    modules::principal::directory::{Directory, MemberStore, agent_status},
};

/// The object that holds an agent's [`AgentStatus`], as it was read.
pub enum StatusRecord {
    Member(Arc<Decoded<MemberCluster>>),
    /// The cluster Secret of an agent that has no MemberCluster.
    Secret(Arc<Object>),
}

impl StatusRecord {
    /// The status, which is blank until the agent has connected.
    pub fn status(&self) -> AgentStatus {
        match self {
            Self::Member(member) => agent_status(member),
            Self::Secret(secret) => {
                serde_json::from_str(secret.annotation(AGENT_STATUS).unwrap_or_default()).unwrap_or_default()
            }
        }
    }
}

/// Reads and writes the records of all agents.
#[derive(Clone)]
pub struct StatusRecords {
    directory: Arc<Directory>,
    members: MemberStore,
    secrets: Store,
}

impl StatusRecords {
    pub fn new(directory: &Arc<Directory>, members: &MemberStore, secrets: &Store) -> Self {
        Self { directory: directory.clone(), members: members.clone(), secrets: secrets.clone() }
    }

    pub fn get(&self, agent: &str) -> Option<StatusRecord> {
        let in_secret = || self.directory.foreign_cluster_secret(agent).map(StatusRecord::Secret);
        self.directory.member(agent).map(StatusRecord::Member).or_else(in_secret)
    }

    pub fn all(&self) -> impl Iterator<Item = StatusRecord> + use<> {
        let secrets = self.secrets.matching(|secret| secret.annotation(AGENT_STATUS).is_some());
        self.members.all().into_iter().map(StatusRecord::Member).chain(secrets.into_iter().map(StatusRecord::Secret))
    }

    /// Sets the status, unless the record has changed since it was read, or does not decode. The watch is then about to
    /// deliver the newer state, which gets its own turn.
    pub async fn write(&self, record: &StatusRecord, status: &AgentStatus) -> Result<(), CallError> {
        match record {
            StatusRecord::Member(member) => {
                let Ok(member) = &member.0 else { return Ok(()) };
                match self.members.patch_status(member, json!({"agent": status})).await {
                    Err(error) if error.is_stale() => Ok(()),
                    outcome => outcome,
                }
            }
            StatusRecord::Secret(read) => {
                let annotate = |secret: &mut Object| {
                    if secret.resource_version() == read.resource_version() {
                        secret.set_annotation(AGENT_STATUS, Some(&json!(status).to_string()));
                    }
                };
                self.secrets.api().edit(&read.key(), annotate).await.map(drop)
            }
        }
    }
}
