//! Which agents exist, and what Argo CD calls their clusters.
//!
//! An agent is declared by a MemberCluster, or by a cluster Secret that upstream's tools wrote.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::Value;

use super::{Config, blocklist::Blocklist};
use crate::{
    api::{
        AgentMode, AgentStatus, Enrolment, MemberCluster, is_dns_label,
        keys::{AGENT_MODE, ARGOCD_AGENT_NAME, ARGOCD_SECRET_TYPE, MANAGED_BY},
    },
    k8s::{
        object::{Key, Object, ObjectExt},
        store::{Decoded, Store},
    },
    link::argocd::Stores,
};

/// The daemon's store of MemberClusters.
pub type MemberStore = Store<Decoded<MemberCluster>>;

/// An agent that may log in.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredAgent {
    pub name: String,
    pub mode: AgentMode,
    /// The UID of the object that declares it, followed by its enrolment's id. Tokens carry it, so they do not outlive
    /// that object even if its name does.
    pub uid: String,
}

/// What one MemberCluster says about its agent.
#[derive(Debug, PartialEq)]
pub enum Declaration {
    Agent(DeclaredAgent),
    /// It has no `spec.agent`, or is being deleted.
    NoAgent,
    /// It does not decode. Nobody may log in under its name, and nothing of its agent's is removed.
    Unreadable,
}

impl Declaration {
    pub fn of(member: &Decoded<MemberCluster>) -> Self {
        match &member.0 {
            Ok(member) => declared_agent(member).map_or(Self::NoAgent, Self::Agent),
            Err(_) => Self::Unreadable,
        }
    }
}

/// The agent that a MemberCluster declares.
pub fn declared_agent(member: &MemberCluster) -> Option<DeclaredAgent> {
    let agent = member.spec.agent.as_ref().filter(|_| member.metadata.deletion_timestamp.is_none())?;
    let enrolment_id = agent.enrolment.as_ref().map_or("", |enrolment| enrolment.id.as_str());
    Some(DeclaredAgent { name: member.name_any(), mode: agent.mode, uid: member.uid()? + enrolment_id })
}

/// A MemberCluster's `spec.agent.enrolment`.
pub fn enrolment(member: &MemberCluster) -> Option<&Enrolment> {
    member.spec.agent.as_ref()?.enrolment.as_ref()
}

/// A MemberCluster's `status.agent`, which is blank until an agent has connected.
pub fn agent_status(member: &Decoded<MemberCluster>) -> AgentStatus {
    let status = member.0.as_ref().ok().and_then(|member| member.status.as_ref());
    status.and_then(|status| status.agent.clone()).unwrap_or_default()
}

/// Whether flagship wrote this cluster Secret.
pub fn is_ours(secret: &Object) -> bool {
    secret.label(MANAGED_BY) == Some("flagship")
}

/// A read-only view of the objects on the hub that say who may log in.
pub struct Directory {
    members: MemberStore,
    secrets: Store,
    blocklist: Blocklist,
    /// Without Argo CD, `secrets` stays empty.
    argocd_enabled: bool,
    argocd_namespace: String,
    cluster_secret_mode: Option<AgentMode>,
    resource_proxy_url: String,
}

impl Directory {
    pub fn new(
        config: &Config,
        hub_namespace: &str,
        members: &MemberStore,
        stores: &Stores,
        blocklist: &Blocklist,
    ) -> Self {
        Self {
            members: members.clone(),
            secrets: stores.secrets.clone(),
            blocklist: blocklist.clone(),
            argocd_enabled: config.argocd_enabled,
            argocd_namespace: config.argocd_namespace.clone(),
            cluster_secret_mode: config.cluster_secret_mode,
            resource_proxy_url: config.resource_proxy_url(hub_namespace),
        }
    }

    /// Whether everything has been listed once. Until then, an agent's absence proves nothing.
    pub fn is_synced(&self) -> bool {
        let has_secrets = self.secrets.waiting_for().is_none() || !self.argocd_enabled;
        has_secrets && self.blocklist.waiting_for().is_none() && self.members.waiting_for().is_none()
    }

    /// Waits until it [`is_synced`](Self::is_synced), telling `report` what is in the way meanwhile.
    pub async fn synced(&self, report: impl Fn(&str)) {
        if self.argocd_enabled {
            self.secrets.synced(&report).await;
        }
        self.blocklist.synced(&report).await;
        self.members.synced(&report).await;
    }

    pub fn member(&self, name: &str) -> Option<Arc<Decoded<MemberCluster>>> {
        self.members.get(&Key::new("", name))
    }

    /// What the MemberCluster of this name says, which is [`Declaration::NoAgent`] if there is none.
    pub fn declaration(&self, name: &str) -> Declaration {
        self.member(name).map_or(Declaration::NoAgent, |member| Declaration::of(&member))
    }

    /// The agent that may log in under this name.
    pub fn agent(&self, name: &str) -> Option<DeclaredAgent> {
        if !self.is_agent_name(name) {
            return None;
        }
        match self.declaration(name) {
            Declaration::Agent(agent) => Some(agent),
            Declaration::Unreadable => None,
            Declaration::NoAgent => {
                let secret = self.foreign_cluster_secret(name)?;
                let mode = self.mode_of(&secret).unwrap_or_default();
                Some(DeclaredAgent { name: name.to_owned(), mode, uid: secret.uid()? })
            }
        }
    }

    /// Whether any agent could have this name. Argo CD's namespace holds everybody's projects and Secrets.
    pub fn is_agent_name(&self, name: &str) -> bool {
        is_dns_label(name) && name != self.argocd_namespace
    }

    /// The mode of the agent that a cluster Secret declares, unless its first login is still to settle that.
    pub fn mode_of(&self, secret: &Object) -> Option<AgentMode> {
        self.cluster_secret_mode.or_else(|| secret.annotation(AGENT_MODE)?.parse().ok())
    }

    /// The current enrolment of the member of this name.
    pub fn enrolment(&self, name: &str) -> Option<Enrolment> {
        enrolment(self.member(name)?.0.as_ref().ok()?).cloned()
    }

    /// Every name that a MemberCluster or a cluster Secret has, whether or not it is an agent's.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<String> = self.members.all().iter().map(|member| member.name_any()).collect();
        let secrets = self.secrets.all();
        names.extend(secrets.iter().filter_map(|secret| secret.label(ARGOCD_AGENT_NAME)).map(str::to_owned));
        names
    }

    /// Whether the certificate with this fingerprint is revoked.
    pub fn is_blocklisted(&self, fingerprint: &str) -> bool {
        self.blocklist.contains(fingerprint)
    }

    /// The agent's cluster Secret, if somebody else wrote one. Ours follow from a MemberCluster, and must not admit its
    /// agent once that is gone.
    pub fn foreign_cluster_secret(&self, agent: &str) -> Option<Arc<Object>> {
        let is_foreign = |secret: &Object| {
            secret.label(ARGOCD_AGENT_NAME) == Some(agent)
                && secret.label(ARGOCD_SECRET_TYPE) == Some("cluster")
                && !is_ours(secret)
        };
        self.secrets.matching(is_foreign).into_iter().min_by_key(|secret| secret.name_any())
    }

    /// Whether Argo CD knows a cluster of this name or URL, other than by a Secret of flagship's.
    pub fn is_other_cluster(&self, name_or_server: &str) -> bool {
        let describes_it = |secret: &Object| {
            secret.label(ARGOCD_SECRET_TYPE) == Some("cluster")
                && !is_ours(secret)
                && ["name", "server"].iter().any(|key| text_in(secret, key).as_deref() == Some(name_or_server))
        };
        matches!(name_or_server, "in-cluster" | "https://kubernetes.default.svc")
            || !self.secrets.matching(describes_it).is_empty()
    }

    /// The key of the cluster Secret that flagship keeps for an agent.
    pub fn own_cluster_secret(&self, agent: &str) -> Key {
        Key::new(&self.argocd_namespace, &format!("cluster-{agent}"))
    }

    /// The URL that the config gives to the agent's cluster.
    pub fn configured_server(&self, agent: &str) -> String {
        format!("{}?agentName={agent}", self.resource_proxy_url)
    }

    /// The URL by which Argo CD knows the agent's cluster.
    pub fn cluster_server(&self, agent: &str) -> String {
        let secret = self.foreign_cluster_secret(agent).or_else(|| self.secrets.get(&self.own_cluster_secret(agent)));
        secret.and_then(|secret| text_in(&secret, "server")).unwrap_or_else(|| self.configured_server(agent))
    }

    /// The token with which Argo CD logs in to the resource proxy, if somebody else's cluster Secret has one.
    pub fn foreign_token(&self, agent: &str) -> Option<String> {
        let config: Value = serde_json::from_str(&self.foreign_field(agent, "config")?).ok()?;
        config["bearerToken"].as_str().map(str::to_owned)
    }

    /// The name by which Argo CD knows the agent's cluster.
    pub fn cluster_name(&self, agent: &str) -> String {
        self.foreign_field(agent, "name").unwrap_or_else(|| agent.to_owned())
    }

    fn foreign_field(&self, agent: &str, key: &str) -> Option<String> {
        text_in(&*self.foreign_cluster_secret(agent)?, key)
    }
}

/// One key of a Secret, if it is text.
fn text_in(secret: &Object, key: &str) -> Option<String> {
    String::from_utf8(secret.secret(key)?).ok()
}

#[test]
fn a_member_declares_its_agent_unless_it_is_terminating_or_does_not_decode() {
    use serde_json::json;

    let declaration = |deleted_at: Option<&str>, spec: Value| {
        let metadata = json!({"name": "east", "uid": "u-", "deletionTimestamp": deleted_at});
        let member = json!({"metadata": metadata, "spec": spec});
        Declaration::of(&serde_json::from_value(member).unwrap())
    };
    let enrolled = json!({"agent": {"enrolment": {"id": "id", "tokenHash": "", "expires": ""}}});
    let east = DeclaredAgent { name: "east".to_owned(), mode: AgentMode::Managed, uid: "u-id".to_owned() };
    assert_eq!(declaration(None, enrolled.clone()), Declaration::Agent(east));
    assert_eq!(declaration(Some("2030-01-01T00:00:00Z"), enrolled), Declaration::NoAgent);
    assert_eq!(declaration(None, json!({"secretRef": {"name": "east"}})), Declaration::NoAgent);
    assert_eq!(declaration(None, json!({"agent": {"enrolment": {"id": 1}}})), Declaration::Unreadable);
}
