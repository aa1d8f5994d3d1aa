//! Whether the daemon has the rights that the shipped manifests give it.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Finding;
use crate::{
    api::installation::Installation,
    cli::commands::{
        Hub, ask, manifests,
        manifests::{HUB_RIGHTS, NAMESPACE},
    },
};

fn each(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The attributes of one request for each verb and resource that the bindings in `yaml` allow.
fn needs(yaml: &str, namespace_of: impl Fn(&str) -> String) -> anyhow::Result<Vec<Value>> {
    let (objects, mut needs) = (manifests::parse(yaml)?, Vec::new());
    for binding in objects.iter().filter(|binding| binding["subjects"][0]["name"] == "flagship") {
        let is_role = |role: &&Value| {
            role["kind"] == binding["roleRef"]["kind"] && role["metadata"]["name"] == binding["roleRef"]["name"]
        };
        let namespace = binding["metadata"]["namespace"].as_str().map(&namespace_of);
        for rule in objects.iter().filter(is_role).filter_map(|role| role["rules"].as_array()).flatten() {
            for (group, resource) in
                each(&rule["apiGroups"]).flat_map(|group| each(&rule["resources"]).map(move |it| (group, it)))
            {
                let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                needs.extend(each(&rule["verbs"]).map(|verb| {
                    json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace, "name": rule["resourceNames"][0]})
                }));
            }
        }
    }
    Ok(needs)
}

pub async fn check(hub: &Hub, installation: &Installation) -> anyhow::Result<Vec<Finding>> {
    let usual = format!("system:serviceaccount:{}:flagship", hub.namespace);
    let user = if installation.account.is_empty() { &usual } else { &installation.account };
    let Some((account_namespace, _)) =
        user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'))
    else {
        return Ok(vec![Finding::ok(
            "RBAC",
            format!("not checked, as the daemon runs as {user}, whose groups are unknown"),
        )]);
    };
    let groups =
        ["system:authenticated", "system:serviceaccounts", &format!("system:serviceaccounts:{account_namespace}")];
    let namespace_of = |shipped: &str| match shipped {
        NAMESPACE => hub.namespace.clone(),
        "argocd" => installation.argocd_namespace.clone().unwrap_or_default(),
        other => other.to_owned(),
    };
    let review = async |need: Value| {
        let review = json!({"spec": {"user": user, "groups": groups, "resourceAttributes": need}});
        let answer =
            ask(&hub.connection.client, "/apis/authorization.k8s.io/v1/subjectaccessreviews", Some(review), None).await;
        let text = |key: &str| need[key].as_str().unwrap_or_default().to_owned();
        answer.map(|it| {
            (it["status"]["allowed"] != true)
                .then(|| format!("{} {}/{}", text("verb"), text("resource"), text("subresource")))
        })
    };

    let mut findings = Vec::new();
    for (module, yaml) in HUB_RIGHTS {
        if !(module.is_empty()
            || installation.has(module)
            || (module == "argocd" && installation.argocd_namespace.is_some()))
        {
            continue;
        }
        let (check, directory) = match module {
            "" => ("RBAC".to_owned(), "base".to_owned()),
            _ => (format!("RBAC for {module}"), format!("components/{}", module.replace('_', "-"))),
        };
        let lacking: Result<BTreeSet<_>, _> =
            stream::iter(needs(yaml, namespace_of)?).map(review).buffered(8).try_collect().await;
        findings.push(
            match lacking
                .map(|all| all.into_iter().flatten().map(|it| it.trim_end_matches('/').to_owned()).collect::<Vec<_>>())
            {
                Ok(lacking) if lacking.is_empty() => Finding::ok(check, format!("{user} has all its rights")),
                Ok(lacking) => Finding::failed(
                    check,
                    format!("{user} may not {}", lacking.join(", ")),
                    format!("apply manifests/{directory}/rbac.yaml"),
                ),
                Err(error) => Finding::unchecked(check, error),
            },
        );
    }
    Ok(findings)
}
