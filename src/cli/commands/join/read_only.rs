//! What `join --read-only` has to know about a member.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use http::{Request, header};
use serde_json::Value;

use crate::{cli::commands::ContextClient, k8s::error::call, util::json::elements};

const FEATURE_GAUGE: &str = r#"kubernetes_feature_enabled{name="ConstrainedImpersonation","#;
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

/// Fails unless `member` has constrained impersonation. Its version does not tell, since that is a feature gate.
pub async fn check_support(member: &ContextClient) -> anyhow::Result<()> {
    let metrics = member.client.request_text(Request::get("/metrics").body(Vec::new())?).await;
    let metrics =
        metrics.context("--read-only reads the member's /metrics, to see if it has constrained impersonation")?;
    ensure!(
        metrics.lines().any(|line| line.starts_with(FEATURE_GAUGE) && line.ends_with(" 1")),
        "--read-only needs constrained impersonation, which this member lacks, so nothing was changed; upgrade it to \
         Kubernetes 1.36, or join it without that flag and use a ClusterView with readOnly"
    );
    Ok(())
}

/// The resources of each API group that `member` serves, without their subresources.
pub async fn resources(member: &ContextClient) -> anyhow::Result<BTreeMap<String, BTreeSet<String>>> {
    let mut found = BTreeMap::<String, BTreeSet<String>>::new();
    for path in ["/api", "/apis"] {
        let request = Request::get(path).header(header::ACCEPT, AGGREGATED).body(Vec::new())?;
        let discovery: Value =
            call(member.client.request(request)).await.context("cannot read the member's discovery")?;
        for group in elements(&discovery, "items") {
            let resources = elements(group, "versions").flat_map(|version| elements(version, "resources"));
            // An aggregated API may serve a subresource with no resource of its own.
            let readable = resources.filter(|resource| elements(resource, "verbs").any(|verb| verb == "get"));
            for plural in readable.filter_map(|resource| resource["resource"].as_str()) {
                let name = group["metadata"]["name"].as_str().unwrap_or_default();
                found.entry(name.to_owned()).or_default().insert(plural.to_owned());
            }
        }
    }
    Ok(found)
}
