//! The values with which the chart `flagship-agent` installs what `join --agent` would. No I/O happens here.

use serde_json::{Value, json};

use crate::{
    cli::commands::manifests::{self, MemberAccount, Module},
    k8s::object::set,
    util::json::elements,
};

/// The modules for which the chart has no switch of its own.
const EXTRA_ROLES: [&str; 3] = ["access", "csr-approver", "token-requestor"];

/// Whether the chart can give this module's rights. Those of `acr_pull` come with policies that name the namespace.
pub fn supports(module: Module) -> bool {
    module != Module::AcrPull
}

/// `objects` are those that `join` has made for the member.
pub fn from_objects(objects: &[Value]) -> anyhow::Result<Value> {
    let agent = MemberAccount::Agent;
    let find = |kind: &str, name: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
            .unwrap_or(&Value::Null)
    };
    let files = &find("ConfigMap", agent.name())["data"];
    let config = manifests::parse(files["agent.yaml"].as_str().unwrap_or_default())?.pop();
    let image = &find("Deployment", agent.name())["spec"]["template"]["spec"]["containers"][0]["image"];
    let admins = |kind: &str| -> Vec<&Value> {
        let subjects = elements(find("ClusterRoleBinding", agent.admin_binding_name()), "subjects");
        subjects.filter(|subject| subject["kind"] == kind).map(|subject| &subject["name"]).collect()
    };
    let roles = EXTRA_ROLES.map(|role| find("ClusterRole", &format!("{}-{role}", agent.name())));
    let rules: Vec<&Value> = roles.into_iter().flat_map(|role| elements(role, "rules")).collect();
    let mut values = json!({
        "image": {"repository": image}, "config": config, "admins": {"groups": admins("Group"), "users": admins("User")},
        "tunnelRules": find("ClusterRole", &format!("{}-tunnel", agent.name()))["rules"], "extraRules": rules,
    });
    set(&mut values, &["ca"], files["ca.crt"].clone());
    set(&mut values, &["enrolmentToken"], find("Secret", "flagship-agent-enrolment")["stringData"]["token"].clone());
    Ok(values)
}
