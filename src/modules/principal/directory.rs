//! Which agents exist.

use kube::ResourceExt;
use serde::Deserialize;

use super::Principal;
use crate::{
    api::{
        AgentMode, Enrolment, is_dns_label,
        keys::{ARGOCD_AGENT_NAME, ARGOCD_SECRET_TYPE, MANAGED_BY},
    },
    k8s::object::{Key, Object, ObjectExt},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Agent {
    pub name: String,
    pub mode: AgentMode,
    /// Of the object that admits it, and of its enrolment. Tokens carry it, so they do not outlive that object even if its name does.
    pub uid: String,
}

/// The agent that a MemberCluster declares.
pub fn declared(member: &Object) -> Option<Agent> {
    let mode = AgentMode::deserialize(&member.data["spec"].get("agent")?["mode"]).unwrap_or_default();
    let uid = member.uid()? + member.text("/spec/agent/enrolment/id");
    Some(Agent { name: member.name_any(), mode, uid }).filter(|_| !member.is_terminating())
}

/// One that does not decode still counts, and admits nobody.
pub fn enrolment(member: &Object) -> Option<Enrolment> {
    Some(Enrolment::deserialize(member.data["spec"]["agent"].get("enrolment")?).unwrap_or_default())
}

pub fn is_ours(secret: &Object) -> bool {
    secret.label(MANAGED_BY) == Some("flagship")
}

impl Principal {
    pub fn agent(&self, name: &str) -> Option<Agent> {
        // That namespace holds everybody's projects and Secrets.
        if !is_dns_label(name) || name == self.config.argocd_namespace {
            return None;
        }
        self.members.get(&Key::new("", name)).and_then(|member| declared(&member)).or_else(|| {
            let uid = self.foreign_cluster_secret(name)?.uid()?;
            Some(Agent { name: name.to_owned(), mode: self.config.cluster_secret_mode, uid })
        })
    }

    /// Our own Secrets follow from a MemberCluster, and must not admit its agent once that is gone.
    pub fn foreign_cluster_secret(&self, agent: &str) -> Option<std::sync::Arc<Object>> {
        let is_theirs = |secret: &Object| {
            secret.label(ARGOCD_AGENT_NAME) == Some(agent)
                && secret.label(ARGOCD_SECRET_TYPE) == Some("cluster")
                && !is_ours(secret)
        };
        self.stores.secrets.matching(is_theirs).into_iter().min_by_key(|secret| secret.name_any())
    }

    /// The URL by which Argo CD knows the agent's cluster.
    pub fn cluster_server(&self, agent: &str) -> String {
        let theirs =
            self.foreign_cluster_secret(agent).and_then(|secret| String::from_utf8(secret.secret("server")?).ok());
        theirs.unwrap_or_else(|| match &self.config.resource_proxy.url {
            Some(url) => format!("{}?agentName={agent}", url.trim_end_matches('/')),
            None => format!("https://flagship.{}.svc:9090?agentName={agent}", self.hub.namespace),
        })
    }

    /// What Argo CD calls the agent's cluster.
    pub fn cluster_name(&self, agent: &str) -> String {
        let named =
            self.foreign_cluster_secret(agent).and_then(|secret| String::from_utf8(secret.secret("name")?).ok());
        named.unwrap_or_else(|| agent.to_owned())
    }
}
