//! `flagship doctor`. A check that cannot be made says so, and never stops the others.

mod access;
mod admins;
mod argocd;
mod members;
mod proxy;
mod rights;

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use self::proxy::ReachedProxy;
use super::{HubClient, Impersonation, Reporter, manifests, status::has_leader};
use crate::{
    api::installation::{Installation, PublicEndpoint, STATUS},
    k8s::object::Key,
    net::{connect::connect, dial::Protocol, error::Reason, tls, tls::Trust},
    runtime::admin::Overview,
    util::error::describe,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How a check ended.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckResult {
    Ok,
    Warning,
    Failed,
}

/// The result of one check, with what to do about it.
#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub verdict: CheckResult,
    pub detail: String,
    /// What to do. It is empty if all is well.
    pub remedy: String,
}

impl Finding {
    fn ok(check: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { check: check.into(), verdict: CheckResult::Ok, detail: detail.into(), remedy: String::new() }
    }

    fn failed(check: impl Into<String>, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: CheckResult::Failed, remedy: remedy.into(), ..Self::ok(check, detail) }
    }

    fn warning(check: impl Into<String>, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: CheckResult::Warning, ..Self::failed(check, detail, remedy) }
    }

    /// A warning about a check that could not be made.
    fn unchecked(check: impl Into<String>, error: impl Into<anyhow::Error>) -> Self {
        Self::warning(
            check,
            format!("not checked: {}", describe(&*error.into())),
            "run this with the rights of flagship-operator",
        )
    }
}

/// What the user asks of `doctor`.
pub struct DoctorOptions {
    pub as_user: Option<Impersonation>,
    pub server: Option<String>,
}

/// Runs every check. `crds` are this build's, as YAML.
pub async fn run(
    hub: &HubClient,
    crds: &str,
    options: &DoctorOptions,
    report: Reporter<'_>,
) -> anyhow::Result<Vec<Finding>> {
    let published = hub.installation().await?;
    let installation = published.clone().unwrap_or_default();
    report("checking the hub");
    let mut findings = check_crds(hub, crds, &installation).await?;
    findings.push(match has_leader(hub).await {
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
        Ok(overview) => {
            findings.extend(overview.map(|overview| check_overview(overview, &installation)).unwrap_or_default());
        }
        Err(error) => findings.push(Finding::unchecked("modules", error)),
    }
    for (module, endpoint) in [("proxy", &installation.proxy), ("principal", &installation.principal)] {
        if installation.has(module) {
            findings.push(check_public_url(module, endpoint).await);
        }
    }
    findings.extend(argocd::check(hub, &installation).await);
    let (proxy, about_proxy) = ReachedProxy::connect(hub, &installation, options).await;
    findings.extend(about_proxy);
    findings.extend(access::check(hub, &installation, options, proxy.as_ref()).await);
    report("checking the members");
    findings.extend(members::check(hub, &installation, options, proxy.as_ref()).await);
    Ok(findings)
}

/// Checks flagship's own CRDs, and those of other programs that its modules need.
async fn check_crds(hub: &HubClient, crds: &str, installation: &Installation) -> anyhow::Result<Vec<Finding>> {
    let api = hub.cluster.api("apiextensions.k8s.io/v1", "CustomResourceDefinition");
    let mut findings = Vec::new();
    for ours in manifests::parse(crds)?.iter().filter(|crd| crd["spec"]["group"] == "flagship.dev") {
        let name = ours["metadata"]["name"].as_str().unwrap_or_default();
        let check = format!("CRD {name}");
        let remedy = "run `flagship crds | kubectl apply -f -`";
        findings.push(match api.fetch(&Key::new("", name)).await {
            Ok(None) if ours["spec"]["names"]["kind"] == "AccessGrant" && !installation.has("access") => continue,
            Ok(None) => Finding::failed(check, "it is not installed", remedy),
            Ok(Some(crd)) if crd.data["spec"]["versions"][0]["schema"] != ours["spec"]["versions"][0]["schema"] => {
                Finding::warning(check, "its schema is not this version's, so the hub may drop fields", remedy)
            }
            Ok(Some(_)) => Finding::ok(check, "it is installed"),
            Err(error) => Finding::unchecked(check, error),
        });
    }
    let uses_argocd = installation.argocd_namespace.is_some();
    let install_argocd = "install Argo CD, or set principal.argocd_enabled to false";
    let install_gardener = "run flagship on a seed, or turn gardener off";
    for (name, is_needed, remedy) in [
        ("applications.argoproj.io", uses_argocd, install_argocd),
        ("appprojects.argoproj.io", uses_argocd, install_argocd),
        ("extensions.extensions.gardener.cloud", installation.has("gardener"), install_gardener),
    ] {
        if is_needed && matches!(api.fetch(&Key::new("", name)).await, Ok(None)) {
            findings.push(Finding::failed(format!("CRD {name}"), "it is not installed", remedy));
        }
    }
    Ok(findings)
}

/// Checks the warnings, the modules and the expiries that the leader reports.
fn check_overview(overview: Overview, installation: &Installation) -> Vec<Finding> {
    let unhealthy = overview.modules.iter().filter(|module| !module.is_healthy()).map(|module| {
        let detail = if module.running {
            format!("it waits for {}", module.waiting_for.join("; "))
        } else {
            module.last_failure.clone()
        };
        Finding::failed(format!("module {}", module.name), detail, "see the leader's log")
    });
    let expiring = overview.expiries.iter().map(|expiry| {
        let remedy = match &*expiry.kind {
            "member_credential" if installation.has("token_requestor") => {
                "it is not being renewed; see the Events of its Secret, or run `flagship join` for it"
            }
            "member_credential" => "enable token_requestor so that it renews itself, or run `flagship join` again",
            "tls_certificate" => "replace the file in tls.cert_file",
            _ => "see the Events of its Secret or binding",
        };
        let check = format!("{} {}", expiry.kind.replace('_', " "), expiry.title());
        if expiry.at <= Timestamp::now() {
            Finding::failed(check, format!("it expired at {}", expiry.at), remedy)
        } else {
            Finding::warning(check, format!("it expires at {}", expiry.at), remedy)
        }
    });
    let none =
        overview.expiries.is_empty().then(|| Finding::ok("certificates and credentials", "none is near its end"));
    let warnings = overview.warnings.iter().map(|warning| match warning.split_once("; ") {
        Some((detail, remedy)) => Finding::warning("daemon", detail, remedy),
        None => Finding::warning("daemon", warning, "see the leader's log"),
    });
    warnings.chain(unhealthy).chain(expiring).chain(none).collect()
}

/// Checks that a module's public URL answers with a certificate that its clients will trust.
async fn check_public_url(module: &str, endpoint: &PublicEndpoint) -> Finding {
    let check = format!("{module}.public_url");
    let Some(url) = endpoint.url.as_ref().and_then(|url| url.parse().ok()) else {
        return Finding::warning(
            check,
            "it is not set",
            "set it, unless you use the APIService or give --server each time",
        );
    };
    let Some(bundle) = &endpoint.trust else {
        return Finding::warning(
            check,
            "it has no CA yet",
            "join the first agent; if there are some, restore the Secret flagship-principal-ca",
        );
    };
    let trust = tls::certificates(bundle.ca.as_bytes()).map_or(Trust::System, Trust::Roots);
    match tokio::time::timeout(CONNECT_TIMEOUT, connect(&url, &trust, None, Protocol::Http2)).await {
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
