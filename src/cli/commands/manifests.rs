//! The shipped manifests, as the commands apply or check them. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{admins, keys::RIGHTS},
    util::json::elements_mut,
};

macro_rules! shipped {
    ($path:literal) => {
        include_str!(concat!("../../../manifests/", $path))
    };
}

/// The namespace that the shipped manifests use, on the hub and on members.
pub const NAMESPACE: &str = "flagship-system";
pub const AGENT_DEPLOYMENT: &str = shipped!("agent/base/deployment.yaml");

/// The ServiceAccount that flagship acts as on a member.
#[derive(Clone, Copy)]
pub enum MemberAccount {
    /// The one whose token the hub holds.
    Direct,
    /// The one that the agent runs as.
    Agent,
}

impl MemberAccount {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Direct => "flagship-hub",
            Self::Agent => "flagship-agent",
        }
    }

    /// The name of the ClusterRoleBinding that gives the admin groups cluster-admin.
    pub const fn admin_binding_name(self) -> &'static str {
        match self {
            Self::Direct => admins::DIRECT_BINDING,
            Self::Agent => admins::AGENT_BINDING,
        }
    }

    /// The name of the role, and of its binding, with which it binds the roles of AccessGrants.
    pub fn access_role_name(self) -> String {
        format!("{}-access", self.name())
    }
}

/// One shipped file of rights that the daemon needs on the hub.
pub struct HubRights {
    /// The component that needs them, or `None` for those that every installation needs.
    pub component: Option<&'static str>,
    pub yaml: &'static str,
}

pub const HUB_RIGHTS: [HubRights; 9] = [
    HubRights { component: None, yaml: shipped!("base/rbac.yaml") },
    HubRights { component: Some("principal"), yaml: shipped!("components/principal/rbac.yaml") },
    HubRights { component: Some("argocd"), yaml: shipped!("components/argocd/rbac.yaml") },
    HubRights { component: Some("access"), yaml: shipped!("components/access/rbac.yaml") },
    HubRights { component: Some("token_requestor"), yaml: shipped!("components/token-requestor/rbac.yaml") },
    HubRights { component: Some("gardener"), yaml: shipped!("components/gardener/rbac.yaml") },
    HubRights { component: Some("acr_pull"), yaml: shipped!("components/acr-pull/rbac.yaml") },
    HubRights { component: Some("csr_approver"), yaml: shipped!("components/csr-approver/rbac.yaml") },
    HubRights { component: Some("importers"), yaml: shipped!("components/importers/rbac.yaml") },
];

/// What a member can be given rights for, besides the proxy.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Module {
    /// Bind the roles of AccessGrants: admin, edit and view, unless --bind-role names others
    Access,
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

/// What the hub may do on one member. Names are as the member sees them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rights {
    pub modules: BTreeSet<Module>,
    /// The groups that are bound to cluster-admin.
    pub admin_groups: Vec<String>,
    /// Whether those were named, and so do not follow the hub's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_named_admins: bool,
    /// The users that are bound to cluster-admin.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub admin_users: Vec<String>,
    /// The users that the hub may impersonate. Empty allows anybody, in any group.
    pub users: Vec<String>,
    /// The groups that those users may be in, besides the admin groups.
    pub groups: Vec<String>,
    /// The ClusterRoles that were named for the hub to bind.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub roles: BTreeSet<String>,
    /// Whether the hub may impersonate only to read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_read_only: bool,
    #[serde(skip)]
    pub derived: DerivedRights,
}

/// The rights that each `join` works out anew, from the hub and the member as they are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DerivedRights {
    /// The ClusterRoles that the hub may bind.
    pub roles: BTreeSet<String>,
    /// The groups of the AccessGrants that select the member.
    pub grant_groups: Vec<String>,
    /// The keys of the callers' extra attributes that the hub sends.
    pub extras: Vec<String>,
    /// The audience to which `acr_pull` is confined. `None` for a member that has no admission policies.
    pub acr_audience: Option<String>,
    /// For a read-only member: the resources of each API group.
    pub resources: BTreeMap<String, BTreeSet<String>>,
}

/// The roles that AccessGrants may name unless `join` is told others.
pub const USUAL_ROLES: [&str; 3] = ["admin", "edit", "view"];

pub const ADMISSION_API: &str = "admissionregistration.k8s.io/v1";
pub const USUAL_ACR_AUDIENCE: &str = "api://AzureCRTokenExchange";

/// The documents of a YAML file.
pub fn parse(yaml: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(yaml)?)
}

fn allows_impersonation(rule: &Value) -> bool {
    rule["verbs"] == json!(["impersonate"])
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

/// The rules of the first role in `yaml`, as a role that is bound to `account`. Both get names of their own, since the
/// member may be the hub, which has the originals.
fn renamed_role(account: MemberAccount, suffix: &str, yaml: &str) -> anyhow::Result<Vec<Value>> {
    let name = format!("{}-{suffix}", account.name());
    let mut role = rbac("ClusterRole", &name);
    role["rules"] = parse(yaml)?.first().map_or(Value::Null, |original| original["rules"].clone());
    let subjects = json!([{"kind": "ServiceAccount", "name": account.name(), "namespace": NAMESPACE}]);
    Ok(vec![role, binding(&name, &name, subjects)])
}

/// The policies that confine `account` to what `acr_pull` needs, under names of their own.
fn acr_policies(account: MemberAccount, audience: &str) -> anyhow::Result<Vec<Value>> {
    let own_names = format!("{}-acr-pull-", account.name());
    let mut objects = parse(&shipped!("components/acr-pull/policies.yaml").replace("flagship-acr-pull-", &own_names))?;
    let is_account = format!("request.userInfo.username == 'system:serviceaccount:{NAMESPACE}:{}'", account.name());
    for policy in &mut objects {
        for condition in elements_mut(policy, "/spec/matchConditions") {
            condition["expression"] = json!(is_account);
        }
        for variable in elements_mut(policy, "/spec/variables") {
            let expression = variable["expression"].as_str().unwrap_or_default();
            variable["expression"] =
                expression.replace(&format!("'{USUAL_ACR_AUDIENCE}'"), &json!(audience).to_string()).into();
        }
    }
    Ok(objects)
}

impl Module {
    /// The objects that give `account` this module's rights.
    fn objects(self, account: MemberAccount) -> anyhow::Result<Vec<Value>> {
        match self {
            // Its role follows from the derived rights.
            Self::Access => Ok(Vec::new()),
            Self::TokenRequestor => renamed_role(account, "token-requestor", shipped!("member/token-minting.yaml")),
            Self::AcrPull => renamed_role(account, "acr-pull", shipped!("components/acr-pull/rbac.yaml")),
            Self::CsrApprover => renamed_role(account, "csr-approver", shipped!("components/csr-approver/rbac.yaml")),
            Self::Argocd => parse(shipped!("agent/components/argocd/rbac.yaml")),
            Self::LiveView => parse(shipped!("agent/components/live-view/rbac.yaml")),
        }
    }
}

impl Rights {
    /// Whether the hub may not simply impersonate anybody.
    pub fn is_narrowed(&self) -> bool {
        !self.users.is_empty() || self.is_read_only
    }

    pub fn has_admins(&self) -> bool {
        !self.admin_groups.is_empty() || !self.admin_users.is_empty()
    }

    /// Everything that gives `account` these rights, in an order that can be applied.
    pub fn objects(&self, account: MemberAccount) -> anyhow::Result<Vec<Value>> {
        let mut objects = match account {
            MemberAccount::Direct => parse(shipped!("member/rbac.yaml"))?,
            MemberAccount::Agent => {
                [parse(shipped!("agent/base/rbac.yaml"))?, parse(shipped!("agent/components/tunnel/rbac.yaml"))?]
                    .concat()
            }
        };
        for object in &mut objects {
            if object["kind"] == "ServiceAccount" {
                object["metadata"]["annotations"] = json!({RIGHTS: json!(self).to_string()});
            }
            if let Some(rules) = object.get_mut("rules").and_then(Value::as_array_mut)
                && rules.iter().any(allows_impersonation)
            {
                self.narrow_impersonation(rules);
                rules.extend(self.extras_rule());
            }
        }
        if let Some(audience) = &self.derived.acr_audience {
            objects.extend(acr_policies(account, audience)?);
        }
        for module in &self.modules {
            objects.extend(module.objects(account)?);
        }
        if !self.derived.roles.is_empty() {
            let mut access = renamed_role(account, "access", shipped!("member/access.yaml"))?;
            for rule in access.iter_mut().flat_map(|object| elements_mut(object, "/rules")) {
                if let Some(names) = rule.get_mut("resourceNames") {
                    *names = json!(self.derived.roles);
                }
            }
            objects.extend(access);
        }
        if self.has_admins() {
            let of_kind = |kind: &'static str| move |name| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name});
            let subjects = self
                .admin_groups
                .iter()
                .map(of_kind("Group"))
                .chain(self.admin_users.iter().map(of_kind("User")))
                .collect();
            objects.push(binding(account.admin_binding_name(), "cluster-admin", subjects));
        }
        Ok(objects)
    }

    /// Replaces any rule that allows impersonation, if users are named or it is only for reading.
    fn narrow_impersonation(&self, rules: &mut Vec<Value>) {
        if !self.is_narrowed() {
            return;
        }
        rules.retain(|rule| !allows_impersonation(rule));
        let api_group = if self.is_read_only { "authentication.k8s.io" } else { "" };
        let verb = self.impersonation_verb();
        let users = [&self.users[..], &self.admin_users].concat();
        let groups = [&self.groups[..], &self.admin_groups, &self.derived.grant_groups].concat();
        for (resource, names) in [("users", &users), ("groups", &groups)] {
            let mut rule = json!({"apiGroups": [api_group], "resources": [resource], "verbs": [verb]});
            if !self.users.is_empty() {
                // A rule with no names would allow them all.
                if names.is_empty() {
                    continue;
                }
                rule["resourceNames"] = json!(names);
            }
            rules.push(rule);
        }
        if self.is_read_only {
            rules.extend(self.reading_rules());
        }
    }

    fn impersonation_verb(&self) -> &'static str {
        if self.is_read_only { "impersonate:user-info" } else { "impersonate" }
    }

    fn extras_rule(&self) -> Option<Value> {
        let resources: Vec<_> =
            self.derived.extras.iter().map(|key| format!("userextras/{}", key.to_lowercase())).collect();
        let rule = json!({"apiGroups": ["authentication.k8s.io"], "resources": resources, "verbs": [self.impersonation_verb()]});
        (!resources.is_empty()).then_some(rule)
    }

    /// What constrained impersonation lets the hub do as somebody else.
    fn reading_rules(&self) -> Vec<Value> {
        let rule = |verb: &str, group: &str, resources: Value| json!({"apiGroups": [group], "resources": resources, "verbs": [format!("impersonate-on:user-info:{verb}")]});
        let mut rules = vec![
            json!({"nonResourceURLs": ["*"], "verbs": ["impersonate-on:user-info:get"]}),
            rule("list", "*", json!(["*"])),
            rule("watch", "*", json!(["*"])),
            // Without these, nothing would tell that an open stream has lost its right.
            rule("create", "authorization.k8s.io", json!(["selfsubjectaccessreviews", "selfsubjectrulesreviews"])),
            rule("create", "authentication.k8s.io", json!(["selfsubjectreviews"])),
            rule("get", "*", json!(["*/scale", "*/status"])),
            rule("get", "", json!(["pods/log"])),
        ];
        // `get` on `*` would take in pods/exec and nodes/proxy, each of which is a shell.
        rules.extend(self.derived.resources.iter().map(|(group, plurals)| rule("get", group, json!(plurals))));
        rules
    }
}

#[test]
fn narrowed_rights_have_no_rule_without_names() {
    let rights = Rights { users: vec!["ann".into()], modules: [Module::AcrPull].into(), ..Rights::default() };
    for account in [MemberAccount::Direct, MemberAccount::Agent] {
        let objects = rights.objects(account).unwrap();
        let rules = objects.iter().filter_map(|object| object["rules"].as_array()).flatten();
        let impersonation: Vec<_> =
            rules.filter(|rule| rule["verbs"][0] == "impersonate").map(|rule| &rule["resourceNames"]).collect();
        assert_eq!(impersonation, [&json!(["ann"])]);
        let mut subjects = objects.iter().filter_map(|object| object["subjects"].as_array()).flatten();
        assert!(subjects.all(|subject| subject["name"] == account.name()));
    }
}
