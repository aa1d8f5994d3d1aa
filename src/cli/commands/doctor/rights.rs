//! Whether the daemon has the rights that the shipped manifests give it.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Finding;
use crate::{
    api::installation::Installation,
    cli::commands::{
        HubClient, manifests,
        manifests::{HUB_RIGHTS, HubRights, NAMESPACE},
        request_json,
    },
    k8s::error::CallError,
};

const MAX_CONCURRENT_REVIEWS: usize = 8;
const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

/// One finding for the base rights, and one for those of each part that is installed.
pub async fn check(hub: &HubClient, installation: &Installation) -> anyhow::Result<Vec<Finding>> {
    let usual = format!("system:serviceaccount:{}:flagship", hub.namespace);
    let user = if installation.account.is_empty() { &usual } else { &installation.account };
    let account = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    let Some((account_namespace, _)) = account else {
        let detail = format!("not checked, as the daemon runs as {user}, whose groups are unknown");
        return Ok(vec![Finding::ok("RBAC", detail)]);
    };
    let groups =
        ["system:authenticated", "system:serviceaccounts", &format!("system:serviceaccounts:{account_namespace}")];
    let namespace_of = |shipped: &str| match shipped {
        NAMESPACE => hub.namespace.clone(),
        "argocd" => installation.argocd_namespace.clone().unwrap_or_default(),
        other => other.to_owned(),
    };

    let mut findings = Vec::new();
    for HubRights { component, yaml } in HUB_RIGHTS {
        let (check, directory) = match component {
            None => ("RBAC".to_owned(), "base".to_owned()),
            Some(name) if is_installed(name, installation) => {
                (format!("RBAC for {name}"), format!("components/{}", name.replace('_', "-")))
            }
            Some(_) => continue,
        };
        let (optional, needed) = granted_requests(yaml, namespace_of)?.into_iter().partition(is_optional);
        let problem = |denied: BTreeSet<String>| format!("{user} may not {}", Vec::from_iter(denied).join(", "));
        let remedy = format!("apply manifests/{directory}/rbac.yaml");
        let denied = tokio::try_join!(denied(hub, user, &groups, needed), denied(hub, user, &groups, optional));
        findings.push(match denied {
            Ok((needed, _)) if !needed.is_empty() => Finding::failed(check, problem(needed), remedy),
            Ok((_, optional)) if !optional.is_empty() => Finding::warning(check, problem(optional), remedy),
            Ok(_) => Finding::ok(check, format!("{user} has all its rights")),
            Err(error) => Finding::unchecked(check, error),
        });
    }
    Ok(findings)
}

/// Whether the daemon runs without this right, which the manifests of an older release lack.
fn is_optional(request: &Value) -> bool {
    let changes_inventory = request["resource"] == "configmaps"
        && request["name"].is_null()
        && (request["verb"] == "update" || request["verb"] == "delete");
    changes_inventory || request["group"] == "events.k8s.io" || request["name"] == "argocd-agent-tls-blocklist"
}

/// Whether the daemon uses a component. All but Argo CD sync are modules.
fn is_installed(component: &str, installation: &Installation) -> bool {
    installation.has(component) || (component == "argocd" && installation.argocd_namespace.is_some())
}

/// The attributes of one request for each verb and resource that the bindings in `yaml` allow.
fn granted_requests(yaml: &str, namespace_of: impl Fn(&str) -> String) -> anyhow::Result<Vec<Value>> {
    let objects = manifests::parse(yaml)?;
    let mut requests = Vec::new();
    for binding in objects.iter().filter(|binding| binding["subjects"][0]["name"] == "flagship") {
        let is_role = |role: &&Value| {
            role["kind"] == binding["roleRef"]["kind"] && role["metadata"]["name"] == binding["roleRef"]["name"]
        };
        let namespace = binding["metadata"]["namespace"].as_str().map(&namespace_of);
        for rule in objects.iter().filter(is_role).filter_map(|role| role["rules"].as_array()).flatten() {
            for group in strings(&rule["apiGroups"]) {
                for resource in strings(&rule["resources"]) {
                    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                    requests.extend(strings(&rule["verbs"]).map(|verb| {
                        json!({
                            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                            "namespace": namespace, "name": rule["resourceNames"][0],
                        })
                    }));
                }
            }
        }
    }
    Ok(requests)
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Those of `requests` that the hub would refuse to `user`, each written like `create pods/exec`.
async fn denied(
    hub: &HubClient,
    user: &str,
    groups: &[&str],
    requests: Vec<Value>,
) -> Result<BTreeSet<String>, CallError> {
    let review = async |request: Value| {
        let review = json!({"spec": {"user": user, "groups": groups, "resourceAttributes": request}});
        let review = request_json(&hub.cluster.client, ACCESS_REVIEWS, Some(review), None).await?;
        let text = |key: &str| request[key].as_str().unwrap_or_default();
        let title = format!("{} {}/{}", text("verb"), text("resource"), text("subresource"));
        Ok::<_, CallError>((review["status"]["allowed"] != true).then(|| title.trim_end_matches('/').to_owned()))
    };
    let outcomes: Vec<_> = stream::iter(requests).map(review).buffered(MAX_CONCURRENT_REVIEWS).try_collect().await?;
    Ok(outcomes.into_iter().flatten().collect())
}
