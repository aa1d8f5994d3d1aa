//! The shipped manifests, as the commands apply or check them. No I/O happens here.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::keys::RIGHTS;

macro_rules! shipped {
    ($path:literal) => {
        include_str!(concat!("../../../manifests/", $path))
    };
}

pub const NAMESPACE: &str = "flagship-system";
pub const DIRECT_ACCOUNT: &str = "flagship-hub";
pub const AGENT_ACCOUNT: &str = "flagship-agent";
pub const AGENT_DEPLOYMENT: &str = shipped!("agent/base/deployment.yaml");

/// What the daemon needs on the hub, by the module that needs it.
pub const HUB_RIGHTS: [(&str, &str); 8] = [
    ("", shipped!("base/rbac.yaml")),
    ("principal", shipped!("components/principal/rbac.yaml")),
    ("argocd", shipped!("components/argocd/rbac.yaml")),
    ("token_requestor", shipped!("components/token-requestor/rbac.yaml")),
    ("gardener", shipped!("components/gardener/rbac.yaml")),
    ("acr_pull", shipped!("components/acr-pull/rbac.yaml")),
    ("csr_approver", shipped!("components/csr-approver/rbac.yaml")),
    ("importers", shipped!("components/importers/rbac.yaml")),
];

/// What a member can be given rights for, besides the proxy.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Module {
    /// Mint tokens for any account
    #[value(alias = "token_requestor")]
    TokenRequestor,
    /// Keep ACR pull secrets
    #[value(alias = "acr_pull")]
    AcrPull,
    /// Approve kubelet serving certificates
    #[value(alias = "csr_approver")]
    CsrApprover,
    /// Sync Argo CD; needs --agent
    Argocd,
    /// Let the hub's Argo CD see and change what it manages; needs --agent
    LiveView,
}

/// Names are as the member sees them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rights {
    pub modules: BTreeSet<Module>,
    /// Bound to cluster-admin.
    pub admin_groups: Vec<String>,
    /// Empty for anybody, in any group.
    pub users: Vec<String>,
    pub groups: Vec<String>,
}

pub fn parse(yaml: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(yaml)?)
}

fn rbac(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": name}})
}

fn binding(name: &str, role: &str, subjects: Value) -> Value {
    let mut binding = rbac("ClusterRoleBinding", name);
    binding["roleRef"] = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role});
    binding["subjects"] = subjects;
    binding
}

pub fn admin_binding_name(account: &str) -> String {
    format!("{account}-admins")
}

impl Rights {
    /// Everything that gives `account` these rights, in an order that can be applied.
    pub fn objects(&self, account: &str) -> anyhow::Result<Vec<Value>> {
        let mut objects = match account {
            AGENT_ACCOUNT => {
                [parse(shipped!("agent/base/rbac.yaml"))?, parse(shipped!("agent/components/tunnel/rbac.yaml"))?]
                    .concat()
            }
            _ => parse(shipped!("member/rbac.yaml"))?,
        };
        for object in &mut objects {
            if object["kind"] == "ServiceAccount" {
                object["metadata"]["annotations"] = json!({RIGHTS: json!(self).to_string()});
            }
            object.get_mut("rules").and_then(Value::as_array_mut).into_iter().for_each(|rules| self.narrow(rules));
        }
        for module in &self.modules {
            let (suffix, yaml) = match module {
                Module::TokenRequestor => ("token-requestor", shipped!("member/token-minting.yaml")),
                Module::AcrPull => ("acr-pull", shipped!("components/acr-pull/rbac.yaml")),
                Module::CsrApprover => ("csr-approver", shipped!("components/csr-approver/rbac.yaml")),
                Module::Argocd => ("", shipped!("agent/components/argocd/rbac.yaml")),
                Module::LiveView => ("", shipped!("agent/components/live-view/rbac.yaml")),
            };
            let shipped = parse(yaml)?;
            if suffix.is_empty() {
                objects.extend(shipped);
                continue;
            }
            // Under names of their own, since the member may be the hub, which has the originals.
            let name = format!("{account}-{suffix}");
            let mut role = rbac("ClusterRole", &name);
            role["rules"] = shipped.first().map_or(Value::Null, |original| original["rules"].clone());
            objects.extend([
                role,
                binding(&name, &name, json!([{"kind": "ServiceAccount", "name": account, "namespace": NAMESPACE}])),
            ]);
        }
        if !self.admin_groups.is_empty() {
            let subjects = self.admin_groups.iter().map(|name| json!({"kind": "Group", "name": name})).collect();
            objects.push(binding(&admin_binding_name(account), "cluster-admin", subjects));
        }
        Ok(objects)
    }

    fn narrow(&self, rules: &mut Vec<Value>) {
        if !self.users.is_empty() && rules.extract_if(.., |rule| rule["verbs"] == json!(["impersonate"])).count() > 0 {
            let groups = [&self.groups[..], &self.admin_groups].concat();
            // A rule with no names would allow them all.
            for (resource, names) in
                [("users", &self.users), ("groups", &groups)].into_iter().filter(|it| !it.1.is_empty())
            {
                rules.push(json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": ["impersonate"]}));
            }
        }
    }
}

#[test]
fn narrowed_rights_have_no_rule_without_names() {
    let rights = Rights { users: vec!["ann".into()], modules: [Module::AcrPull].into(), ..Rights::default() };
    for account in [DIRECT_ACCOUNT, AGENT_ACCOUNT] {
        let objects = rights.objects(account).unwrap();
        let rules = objects.iter().filter_map(|object| object["rules"].as_array()).flatten();
        let impersonation: Vec<_> =
            rules.filter(|rule| rule["verbs"][0] == "impersonate").map(|rule| &rule["resourceNames"]).collect();
        assert_eq!(impersonation, [&json!(["ann"])]);
        assert!(
            objects.iter().filter_map(|object| object["subjects"].as_array()).flatten().all(|it| it["name"] == account)
        );
    }
}
