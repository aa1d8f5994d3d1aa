//! The stand-in for a stock argocd-agent, with all of its habits. It shares the way to the replicas with our agent.

use serde_json::json;
use testbed::{
    Ca, Client,
    grpc::{AuthRequest, Grpc, Wire},
    stock_agent::StockAgent,
    unbase64,
};

use crate::{history::STOCK_AGENT, truth::Truth};

/// Declares the agent and starts it. `ca` vouches for it, and `port` leads to the replicas.
pub async fn start(hub: &Client, cluster: &Client, truth: &Truth, ca: &Ca, port: u16) -> StockAgent {
    let member = json!({
        "apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": {"name": STOCK_AGENT.name},
        "spec": {"agent": {"mode": "managed"}},
    });
    hub.create("/apis/flagship.dev/v1alpha1/memberclusters", &member).await;
    let (truth, certificate) = (truth.clone(), ca.client(STOCK_AGENT.name, "agents"));
    // As if its Secret were kept current through a rotation of the principal's CA.
    let principal = move || {
        let serving_ca = truth.get("hub/secrets/flagship-system/flagship-principal-ca").unwrap();
        let client = Client::new(port, &unbase64(&serving_ca.object["data"]["ca.crt"]));
        Grpc(client.with_certificate(certificate.clone()), Wire::Http2)
    };
    let login = AuthRequest { namespace: "argocd".into(), ..AuthRequest::new("mtls", "managed") };
    StockAgent::start_erratic(principal, login, cluster.under(""))
}
