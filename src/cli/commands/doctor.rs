//! `flagship doctor`. A check that cannot be made says so, and never stops the others.

mod members;
mod rights;

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::{Hub, Progress, manifests};
use crate::{
    api::installation::{Installation, PublicEndpoint, STATUS},
    k8s::object::Key,
    net::{dial::Protocol, error::Reason, tls, tls::Trust},
    runtime::admin::Overview,
    util::error::describe,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub verdict: Verdict,
    pub detail: String,
    /// Empty if all is well.
    pub remedy: String,
}

impl Finding {
    fn ok(check: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { check: check.into(), verdict: Verdict::Ok, detail: detail.into(), remedy: String::new() }
    }

    fn failed(check: impl Into<String>, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, remedy: remedy.into(), ..Self::ok(check, detail) }
    }

    fn warning(check: impl Into<String>, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, ..Self::failed(check, detail, remedy) }
    }

    fn unchecked(check: impl Into<String>, error: impl Into<anyhow::Error>) -> Self {
        Self::warning(
            check,
            format!("not checked: {}", describe(&*error.into())),
            "run this with the rights of flagship-operator",
        )
    }
}

pub struct Options {
    pub as_user: Option<String>,
    pub server: Option<String>,
}

/// `crds` are this build's, as YAML.
pub async fn run(hub: &Hub, crds: &str, options: &Options, progress: Progress<'_>) -> anyhow::Result<Vec<Finding>> {
    let published = hub.installation().await?;
    let installation = published.clone().unwrap_or_default();
    progress("checking the hub");
    let mut findings = check_crds(hub, crds, &installation).await?;
    findings.push(match hub.has_leader().await {
        Ok(true) if published.is_some() => {
            Finding::ok("daemon", format!("version {} runs {}", installation.version, installation.modules.join(", ")))
        }
        Ok(_) => {
            let remedy = format!(
                "see `kubectl -n {} logs deploy/flagship`, or choose the hub with --context and --namespace",
                hub.namespace
            );
            Finding::failed("daemon", "no replica leads and reports, so members' status may be old", remedy)
        }
        Err(error) => Finding::unchecked("daemon", error),
    });
    findings.extend(rights::check(hub, &installation).await?);
    match hub.published(STATUS).await {
        Ok(overview) => findings.extend(overview.map(check_overview).unwrap_or_default()),
        Err(error) => findings.push(Finding::unchecked("modules", error)),
    }
    for (module, entrance) in [("proxy", &installation.proxy), ("principal", &installation.principal)] {
        if installation.has(module) {
            findings.push(check_entrance(module, entrance).await);
        }
    }
    progress("checking the members");
    findings.extend(members::check(hub, &installation, options).await);
    Ok(findings)
}

async fn check_crds(hub: &Hub, crds: &str, installation: &Installation) -> anyhow::Result<Vec<Finding>> {
    let (store, mut findings) = (hub.connection.api("apiextensions.k8s.io/v1", "CustomResourceDefinition"), Vec::new());
    for ours in manifests::parse(crds)?.iter().filter(|crd| crd["spec"]["group"] == "flagship.dev") {
        let name = ours["metadata"]["name"].as_str().unwrap_or_default();
        let (check, remedy) = (format!("CRD {name}"), "run `flagship crds | kubectl apply -f -`");
        findings.push(match store.fetch(&Key::new("", name)).await {
            Ok(None) => Finding::failed(check, "it is not installed", remedy),
            Ok(Some(crd)) if crd.data["spec"]["versions"][0]["schema"] != ours["spec"]["versions"][0]["schema"] => {
                Finding::warning(check, "its schema is not this version's, so the hub may drop fields", remedy)
            }
            Ok(Some(_)) => Finding::ok(check, "it is installed"),
            Err(error) => Finding::unchecked(check, error),
        });
    }
    for (name, is_needed, remedy) in [
        (
            "applications.argoproj.io",
            installation.argocd_namespace.is_some(),
            "install Argo CD, or set principal.argocd_enabled to false",
        ),
        (
            "appprojects.argoproj.io",
            installation.argocd_namespace.is_some(),
            "install Argo CD, or set principal.argocd_enabled to false",
        ),
        (
            "extensions.extensions.gardener.cloud",
            installation.has("gardener"),
            "run flagship on a seed, or turn gardener off",
        ),
    ] {
        if is_needed && matches!(store.fetch(&Key::new("", name)).await, Ok(None)) {
            findings.push(Finding::failed(format!("CRD {name}"), "it is not installed", remedy));
        }
    }
    Ok(findings)
}

fn check_overview(overview: Overview) -> Vec<Finding> {
    let unwell = overview.modules.iter().filter(|module| !module.is_healthy()).map(|module| {
        let detail = if module.running {
            format!("it waits for {}", module.waiting_for.join("; "))
        } else {
            module.last_failure.clone()
        };
        Finding::failed(format!("module {}", module.name), detail, "see the leader's log")
    });
    let expiring = overview.expiries.iter().map(|expiry| {
        let subject: Vec<&str> = expiry.subject.values().map(String::as_str).collect();
        let remedy = match &*expiry.kind {
            "member_credential" => "enable token_requestor so that it renews itself, or run `flagship join` again",
            "tls_certificate" => "replace the file in tls.cert_file",
            _ => "see the Events of its Secret or binding",
        };
        let check = format!("{} {}", expiry.kind.replace('_', " "), subject.join("/"));
        match expiry.at <= Timestamp::now() {
            true => Finding::failed(check, format!("it expired at {}", expiry.at), remedy),
            false => Finding::warning(check, format!("it expires at {}", expiry.at), remedy),
        }
    });
    let none =
        overview.expiries.is_empty().then(|| Finding::ok("certificates and credentials", "none is near its end"));
    unwell.chain(expiring).chain(none).collect()
}

async fn check_entrance(module: &str, entrance: &PublicEndpoint) -> Finding {
    let check = format!("{module}.public_url");
    let Some(url) = entrance.url.as_ref().and_then(|url| url.parse().ok()) else {
        return Finding::warning(
            check,
            "it is not set",
            "set it, unless you use the APIService or give --server each time",
        );
    };
    let Some(voucher) = &entrance.trust else {
        return Finding::warning(
            check,
            "it has no CA yet",
            "join the first agent; if there are some, restore the Secret flagship-principal-ca",
        );
    };
    let trust = tls::certificates(voucher.ca.as_bytes()).map_or(Trust::System, Trust::Roots);
    match tokio::time::timeout(
        Duration::from_secs(10),
        crate::net::connect::connect(&url, &trust, None, Protocol::Http2),
    )
    .await
    {
        Ok(Ok(_)) => Finding::ok(check, format!("{url} answers with a trusted certificate")),
        Ok(Err(failure)) if failure.reason == Reason::UntrustedCertificate => Finding::failed(
            check,
            format!("{url}: {failure}"),
            "pass TLS through to the daemon, or put that name in its certificate",
        ),
        Ok(Err(failure)) => {
            Finding::failed(check, format!("{url}: {failure}"), "check the Service, its load balancer and DNS")
        }
        Err(_) => {
            Finding::failed(check, format!("{url} does not answer"), "check the Service, its load balancer and DNS")
        }
    }
}
