//! What is shipped is what the binary and a cluster accept.

use std::process::Command;

use testbed::{Node, Relay, node};

use super::*;
use crate::{cli, world::servers};

#[tokio::test]
async fn the_shipped_crds_are_the_generated_ones() {
    let shipped = [
        include_str!("../../../manifests/base/crds.yaml"),
        include_str!("../../../manifests/components/acr-pull/crds.yaml"),
    ];
    assert!(cli::run("crds", &[], &[]).await.stdout() == shipped.join("---\n"), "they have drifted; run `make crds`");
}

/// OpenShift gives each namespace its own range of IDs, and refuses a pod that names one outside it.
pub fn leaves_ids_to_openshift(pod: &Value) -> bool {
    ["runAsUser", "runAsGroup", "fsGroup"].iter().all(|field| !pod.to_string().contains(field))
}

#[tokio::test]
async fn every_component_builds_into_a_restricted_pod_with_a_valid_config() {
    let (hub, site) = (
        &servers().await.hub.0,
        "csr_approver: {rules: {name_pattern: a, ip_prefixes: [10.0.0.0/8]}}\nprincipal: {redis: {address: 'a:1'}}\nimporters: {capi: [{namespaces: [a]}]}",
    );
    let kubectl = hub.kubectl("flagship-system");
    let hubs = "access principal argocd live-view self-registration token-requestor gardener acr-pull csr-approver importers api-service monitoring";
    let count = |directory: &str| std::fs::read_dir(format!("{ROOT}/manifests/{directory}")).unwrap().count();
    assert_eq!([count("components"), count("agent/components"), count("examples")], [hubs.split(' ').count(), 3, 3]);

    for (base, components, config) in [
        (
            "base",
            hubs.split(' ')
                .map(|it| format!("components/{it}"))
                .chain(["examples/load-balancer".into(), "examples/tls-passthrough".into()])
                .collect(),
            Some(site),
        ),
        ("base", vec!["examples/cert-manager".to_owned()], None),
        (
            "agent/base",
            ["tunnel", "argocd", "live-view"].map(|it| format!("agent/components/{it}")).to_vec(),
            Some(include_str!("../../../manifests/agent/base/agent.yaml")),
        ),
    ] {
        let components: Vec<String> = components.iter().map(|it| format!("manifests/{it}")).collect();
        let kustomization = json!({"resources": [format!("manifests/{base}")], "components": components});
        std::fs::write(kubectl.home.join("kustomization.yaml"), kustomization.to_string()).unwrap();
        Output::of(kubectl.command("cp", &format!("-r {ROOT}/manifests .")), "").await.stdout();
        let objects: Vec<Value> = serde_saphyr::from_multiple(&kubectl.run("kustomize .").await.stdout()).unwrap();
        let services = objects.iter().filter(|it| it["kind"] == "Service");
        assert!(
            services
                .map(|it| it["spec"]["ports"].to_string())
                .all(|ports| !ports.contains("admin") && !ports.contains("8080"))
        );

        let mut pod = objects.iter().find(|it| it["kind"] == "Deployment").unwrap()["spec"]["template"].clone();
        assert!(leaves_ids_to_openshift(&pod), "{pod}");
        pod["metadata"]["name"] = "trial".into();
        let pods = "/api/v1/namespaces/flagship-system/pods?dryRun=All&fieldValidation=Strict";
        hub.create(pods, &pod).await;
        let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap().iter();
        let variables: Vec<_> =
            variables.filter_map(|it| Some((it["name"].as_str()?, it["value"].as_str()?))).collect();
        if let Some(config) = config {
            cli::run("config check --config c.yaml", &[("c.yaml", config)], &variables).await.stdout();
        }
        pod["spec"]["hostPID"] = true.into();
        assert!(hub.send("POST", pods, &pod).await.failure(403).contains("restricted"));
    }
}

#[tokio::test]
#[ignore = "needs the real kubelet: make test-node"]
async fn the_shipped_pod_becomes_ready_with_in_cluster_credentials() {
    let hub = Cluster::start("hub", &Etcd::start(), &["--disable-admission-plugins=DefaultStorageClass"]).await;
    let kubectl = hub.kubectl("flagship-system");
    kubectl.run(&format!("apply -k {ROOT}/manifests")).await.stdout();
    // What kube-proxy and the controller-manager would provide.
    assert!(Command::new("ip").args(["address", "add", "10.96.0.1/32", "dev", "lo"]).status().unwrap().success());
    let _service = Relay::at("10.96.0.1:443", hub.port).await;
    let root = json!({"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": hub.ca.pem()}});
    hub.create("/api/v1/namespaces/flagship-system/configmaps", &root).await;

    let node = Node::start(&hub, false).await;
    node.import_program("localhost/flagship:test", flagship()).await;
    let mut pod =
        hub.get("/apis/apps/v1/namespaces/flagship-system/deployments/flagship").await.ok()["spec"]["template"]["spec"]
            .take();
    // This node has no pod network, and the restricted profile has no host network.
    kubectl.run("label namespace flagship-system pod-security.kubernetes.io/enforce-").await.stdout();
    (pod["hostNetwork"], pod["nodeName"]) = (true.into(), node::NAME.into());
    (pod["containers"][0]["image"], pod["containers"][0]["imagePullPolicy"]) =
        ("localhost/flagship:test".into(), "Never".into());
    node.run_pod(&hub, "flagship-system", json!({"name": "flagship"}), pod).await;

    hub.until("/api/v1/namespaces/flagship-system/pods/flagship", |pod| {
        pod["status"]["containerStatuses"][0]["ready"] == true
    })
    .await;
    let info = hub.until("/api/v1/namespaces/flagship-system/configmaps/flagship-info", |_| true).await;
    assert!(info["data"]["json"].as_str().unwrap().contains("system:serviceaccount:flagship-system:flagship"));
}
