//! The overlays of Argo CD, a stock agent's credentials, and what `doctor` says about the set-up.

use testbed::{
    Client, KeyPair, eventually, expect,
    grpc::{AuthRequest, Grpc, Wire},
    stock_agent::StockAgent,
    unbase64,
};

use super::*;

impl Newcomer {
    /// Applies an outline of Argo CD, with the overlay of this name, and returns the workloads.
    async fn install_argo_cd(&self, context: &str, overlay: &str) -> String {
        let script = format!(
            "mkdir -p {overlay}; cp {ROOT}/tests/fixtures/argocd-outline.yaml {overlay}/install.yaml
            echo '{{namespace: argocd, resources: [install.yaml], components: [../manifests/argocd/{overlay}]}}' \\
                >{overlay}/kustomization.yaml
            kubectl --context {context} apply -k {overlay} >/dev/null
            kubectl --context {context} -n argocd get statefulsets,deployments -o 'jsonpath={{.items[*].metadata.name}}'"
        );
        self.shell(&script).await.stdout().replace("argocd-", "")
    }

    /// Waits until doctor's warnings about Argo CD have exactly these words, in order.
    async fn doctor_warns(&self, words: &[&str]) {
        eventually("doctor's warnings", async || {
            let output = self.shell("flagship doctor").await;
            let warnings = output.out.lines().filter(|line| line.starts_with("warn") && line.contains("Argo CD"));
            let warnings: Vec<&str> = warnings.collect();
            let match_up = warnings.iter().zip(words).all(|(warning, words)| warning.contains(words));
            expect(warnings.len() == words.len() && match_up, &output)
        })
        .await;
    }

    /// A client with what `join --stock` has put on edge.
    async fn stock_credentials(&self) -> Grpc {
        let read = async |name: &str| self.edge.get(&format!("/api/v1/namespaces/argocd/secrets/{name}")).await.ok();
        let (ca, pair) = (read("argocd-agent-ca").await, read("argocd-agent-client-tls").await);
        let pair = KeyPair { certificate: unbase64(&pair["data"]["tls.crt"]), key: unbase64(&pair["data"]["tls.key"]) };
        Grpc(Client::new(self.ports[1], &unbase64(&ca["data"]["ca.crt"])).with_certificate(pair), Wire::Http2)
    }
}

#[tokio::test]
async fn a_stock_agent_joins_by_one_command_and_doctor_names_what_argo_cd_lacks() {
    let it = Newcomer::start().await;
    tokio::join!(argocd::install_crds(&it.hub), argocd::install_crds(&it.east), argocd::install_crds(&it.edge));
    assert_eq!(it.install_argo_cd("edge", "managed").await, "application-controller redis repo-server");
    let autonomous = it.install_argo_cd("east", "autonomous").await;
    assert_eq!(autonomous, "application-controller applicationset-controller redis repo-server");

    it.live(async {
        let fleet =
            "{resources: [manifests/base], components: [manifests/components/principal, manifests/components/argocd]}";
        it.shell(&format!("echo '{fleet}' >kustomization.yaml; kubectl apply -k .")).await.stdout();
        it.doctor_warns(&["has no ConfigMap argocd-cmd-params-cm"]).await;

        let join = async |flags: &str| {
            let output = it.shell(&format!("flagship join edge --agent --stock --member-context edge {flags}")).await;
            output.succeeded().unwrap();
            output
        };
        assert!(
            !join("--dry-run").await.out.contains("BEGIN") && it.hub.get(&format!("{MEMBERS}/edge")).await.code == 404
        );
        assert!(join("").await.err.contains("agent.mode to managed"));
        let first = it.stock_credentials().await;
        let login = || AuthRequest { namespace: "argocd".into(), ..AuthRequest::new("mtls", "managed") };
        let _agent = StockAgent::start(first.clone(), login(), it.edge.under(""));
        it.hub.create_namespace("edge").await;
        it.hub.create(&argocd::applications("edge"), &argocd::application("web")).await;
        it.edge.until(&format!("{}/web", argocd::applications("argocd")), |_| true).await;

        it.shell(&format!("kubectl -n argocd apply -f {ROOT}/tests/fixtures/argocd-outline.yaml")).await.stdout();
        it.doctor_warns(&["hides the Applications of edge", "the hub has none", "Redis proxy is off"]).await;
        let damage = "kubectl -n argocd set image statefulset/argocd-application-controller main=argocd:v3.3.0
            kubectl -n argocd apply -f manifests/argocd/autonomous/project.yaml
            kubectl -n flagship-system delete service flagship";
        it.shell(damage).await.stdout();
        it.doctor_warns(&["hides", "before v3.4", "does not go to edge", "no Service offers", "Redis proxy is off"])
            .await;
        it.shell("kubectl -n argocd delete statefulsets --all; kubectl apply -k .").await.stdout();
        assert!(!it.install_argo_cd("hub", "hub").await.contains("application-controller"));
        let project = format!("{}/default", argocd::projects("argocd"));
        it.hub.patch(&project, &json!({"spec": {"sourceNamespaces": ["e*"]}})).await;
        it.doctor_warns(&["Redis proxy is off"]).await;

        // A renewal leaves the earlier certificate good, and a rotation does not.
        join("").await;
        first.log_in(login()).await.unwrap();
        join("--rotate").await;
        let rotated = it.stock_credentials().await;
        eventually("the rotation", async || rotated.log_in(login()).await.map_err(|(_, message)| message)).await;
        assert!(first.log_in(login()).await.is_err());
        it.shell("flagship leave edge").await.stdout();
        assert_eq!(it.edge.get("/api/v1/namespaces/argocd/secrets").await.ok()["items"], json!([]));
    })
    .await;
}
