//! The charts, with the real helm.

use std::collections::BTreeSet;

use testbed::{eventually, expect, gardenlet::Gardenlet, tool};

use super::*;
use crate::world::text;

/// A machine with helm, and one cluster as the context `hub`.
pub async fn with_one_cluster() -> (Cluster, Workstation) {
    let hub = Cluster::start("hub", &Etcd::start(), &[]).await;
    let mut workstation = Workstation::new(&[("hub", &hub)], flagship()).await;
    workstation.path.push(tool("helm").parent().unwrap().to_owned());
    (hub, workstation)
}

async fn newcomer() -> Newcomer {
    let mut it = Newcomer::start().await;
    it.workstation.path.push(tool("helm").parent().unwrap().to_owned());
    it
}

/// The kubeconfig is the one that was printed at first, so this also shows that the proxy's CA is the same.
async fn until_both_members_answer(it: &Newcomer) {
    eventually("both members", async || {
        let listed = it.shell("kubectl --kubeconfig fleet.kubeconfig get namespaces -o name").await;
        expect(listed.out.matches("kube-system").count() == 2, listed)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the real helm: make test-node"]
async fn a_fleet_from_the_charts_outlasts_an_upgrade_and_an_uninstall() {
    let it = newcomer().await;
    it.live(async {
        it.follow("guides/helm.md", ..3).await;
        until_both_members_answer(&it).await;
        let report = it.shell("flagship doctor --namespace fleet").await.stdout();
        assert!(!report.contains("FAIL") && !report.contains("warn "), "{report}");

        let roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
        it.hub.get(&format!("{roles}/flagship-access")).await.ok();
        let upgrade =
            "helm upgrade flagship manifests/charts/flagship -n fleet -f values.yaml --set config.access.enabled=false";
        it.shell(upgrade).await.stdout();
        it.hub.get(&format!("{roles}/flagship-access")).await.failure(404);
        let lacks_access = |info: &Value| !text(&info["data"]["json"]).contains("\"access\"");
        it.hub.until("/api/v1/namespaces/fleet/configmaps/flagship-info", lacks_access).await;
        until_both_members_answer(&it).await;

        it.shell("helm uninstall flagship -n fleet; helm uninstall flagship-agent -n fleet --kube-context edge")
            .await
            .stdout();
        for context in ["hub", "edge"] {
            let left = it.shell(&format!("kubectl --context {context} get clusterroles,deployments -A -o name")).await;
            assert!(!left.stdout().contains("flagship"));
        }
        // The agent's token has been used, so it gets in only with the key that it has kept.
        it.follow("guides/helm.md", 1..2).await;
        it.shell(
            "helm install flagship-agent manifests/charts/flagship-agent --kube-context edge -n fleet -f edge.yaml",
        )
        .await
        .stdout();
        until_both_members_answer(&it).await;
        let left = it.shell("flagship leave edge --namespace fleet --member-context edge 2>&1").await.stdout();
        assert!(left.contains("helm uninstall"), "{left}");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the real helm: make test-node"]
async fn the_chart_takes_over_a_kustomize_install() {
    let it = newcomer().await;
    let _collector = it.hub.run_controllers("garbagecollector");
    it.live(async {
        it.follow("guides/install.md", ..).await;
        it.follow("guides/helm.md", ..1).await;
        it.follow("guides/helm.md", 3..).await;
        until_both_members_answer(&it).await;
        let deployment = it.hub.get("/apis/apps/v1/namespaces/flagship-system/deployments/flagship").await.ok();
        assert!(!deployment["spec"].to_string().contains("__ENABLED"), "{deployment}");
        it.shell("helm uninstall flagship -n flagship-system").await.stdout();
        assert_eq!(it.hub.get(MEMBERS).await.ok()["items"].as_array().unwrap().len(), 2);
    })
    .await;
}

/// The roles, bindings and admission policies among the objects that a script prints.
async fn rights(workstation: &Workstation, script: &str) -> BTreeSet<String> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&workstation.shell(script).await.stdout()).unwrap();
    let is_right = |object: &Value| ["Role", "AdmissionPolicy"].iter().any(|part| text(&object["kind"]).contains(part));
    let described = |mut object: Value| {
        object["metadata"] = json!([object["metadata"]["namespace"], object["metadata"]["name"]]);
        object.sort_all_objects();
        // The chart writes CEL's strings with the other quotes.
        object.to_string().replace("\\\"", "'")
    };
    objects.into_iter().filter(is_right).map(described).collect()
}

#[tokio::test]
#[ignore = "needs the real helm: make test-node"]
async fn each_module_gets_the_same_rights_from_a_chart_as_from_kustomize() {
    let (_hub, workstation) = with_one_cluster().await;
    let (hub, agent) = (("flagship", "manifests"), ("flagship-agent", "manifests/agent"));
    for ((chart, directory), components, settings) in [
        (hub, "", ""),
        (hub, "access", "access.enabled"),
        (hub, "acr-pull", "acr_pull.enabled"),
        (hub, "api-service", "proxy.api_service"),
        (hub, "csr-approver", "csr_approver.enabled"),
        (hub, "gardener", "gardener.enabled"),
        (hub, "importers", "importers.enabled"),
        (hub, "principal", "principal.enabled"),
        (hub, "principal argocd live-view", "principal.enabled principal.argocd_enabled"),
        (hub, "principal argocd", "principal.enabled principal.argocd_namespace=argocd"),
        (hub, "principal self-registration", "principal.enabled principal.self_registration.enabled"),
        (hub, "token-requestor", "token_requestor.enabled"),
        (agent, "tunnel", "tunnel.enabled"),
        (agent, "argocd", "argocd.enabled"),
        (agent, "argocd", "argocd.mode=managed"),
        (agent, "argocd live-view", "argocd.enabled argocd.live_view"),
    ] {
        let components: Vec<_> =
            components.split_whitespace().map(|it| format!("{directory}/components/{it}")).collect();
        let kustomization = json!({"resources": [format!("{directory}/base")], "components": components});
        let kustomize = format!("echo '{kustomization}' >kustomization.yaml; kubectl kustomize .");
        let flags: Vec<_> = settings
            .split_whitespace()
            .map(|it| format!("--set config.{it}{}", if it.contains('=') { "" } else { "=true" }))
            .collect();
        let url = if chart == agent.0 { "--set config.principal.url=https://hub.invalid" } else { "" };
        let helm = format!("helm template manifests/charts/{chart} -n flagship-system {url} {}", flags.join(" "));
        let (expected, got) = (rights(&workstation, &kustomize).await, rights(&workstation, &helm).await);
        let differences: Vec<_> = expected.symmetric_difference(&got).collect();
        assert!(!got.is_empty() && differences.is_empty(), "{components:?}: {differences:#?}");
        let elsewhere = rights(&workstation, &helm.replace("flagship-system", "fleet")).await;
        assert!(
            elsewhere.iter().all(|right| !right.contains("RoleBinding") || !right.contains("flagship-system")),
            "{elsewhere:#?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs the real helm: make test-node"]
async fn every_option_gives_objects_that_a_cluster_accepts_and_a_misspelt_one_is_refused() {
    let (hub, workstation) = with_one_cluster().await;
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        hub.install_schemaless_crd(&format!("monitoring.coreos.com/v1/{kind}"), "Namespaced", false).await;
    }
    workstation.shell("kubectl create namespace 123; kubectl create namespace argocd").await.stdout();
    workstation.shell("kubectl label namespace 123 pod-security.kubernetes.io/enforce=restricted").await.stdout();
    let (on, peers) = (json!({"enabled": true}), json!([{"namespaceSelector": {}}]));
    let placement = json!({"nodeSelector": {"pool": "identity"}, "tolerations": [{"key": "a", "operator": "Exists"}]});
    let shared = json!({
        "image": {"repository": "registry.example:5000/flagship", "tag": "7"}, "resources": {"limits": {"memory": "1Gi"}},
        "podLabels": {"team": "shop"}, "files": {"a.txt": "text"}, "serviceMonitor": on,
        "networkPolicy": {"enabled": true, "monitoring": peers},
    });
    let principal = json!({"enabled": true, "argocd_enabled": true, "redis_proxy_listen": "0.0.0.0:6379"});
    let of_hub = json!({"config": {"principal": principal}, "alerts": on, "dashboard": on, "publicService": on});
    let of_agent =
        json!({"config": {"principal": {"url": "https://hub.invalid"}, "tunnel": on}, "admins": {"groups": ["a: b"]}});
    for (chart, own) in [("flagship", of_hub), ("flagship-agent", of_agent)] {
        let values = [&placement, &shared, &own].map(|values| format!("-f <(echo '{values}')")).join(" ");
        let install = format!("helm install {chart} manifests/charts/{chart} -n 123 {values}");
        assert!(
            workstation.shell(&format!("{install} --set nodeSelecter.a=b")).await.complaint().contains("nodeSelecter")
        );
        workstation.shell(&install).await.stdout();

        let mut pod =
            hub.get(&format!("/apis/apps/v1/namespaces/123/deployments/{chart}")).await.ok()["spec"]["template"].take();
        let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
        assert_eq!(json!({"nodeSelector": spec["nodeSelector"], "tolerations": spec["tolerations"]}), placement);
        assert_eq!(
            [&container["image"], &container["resources"]["limits"]["memory"], &pod["metadata"]["labels"]["team"]],
            ["registry.example:5000/flagship:7", "1Gi", "shop"]
        );
        assert!(super::manifests::leaves_ids_to_openshift(&pod), "{pod}");
        pod["metadata"]["name"] = "trial".into();
        hub.create("/api/v1/namespaces/123/pods?dryRun=All", &pod).await;
        workstation.shell(&format!("kubectl -n 123 get networkpolicy/{chart} servicemonitor/{chart}")).await.stdout();
    }
    workstation.shell("kubectl -n 123 get poddisruptionbudget/flagship prometheusrule/flagship").await.stdout();
}

#[tokio::test]
#[ignore = "needs the real helm: make test-node"]
async fn gardeners_registration_holds_a_chart_that_serves_shoots() {
    let (seed, workstation) = with_one_cluster().await;
    let archives =
        "mkdir out; for platform in {darwin,linux}-{amd64,arm64}; do touch out/flagship-v1.2.3-$platform.tar.gz; done";
    let package =
        format!("{ROOT}/scripts/package.sh 1.2.3 registry.example/flagship out https://code.example/releases/v1.2.3");
    let printed = workstation
        .shell(&format!("{archives}; {package}; cat out/controller-registration.yaml; echo ---; cat out/flagship.yaml"))
        .await;
    let [registration, deployment, plugin] = &serde_saphyr::from_multiple::<Value>(&printed.stdout()).unwrap()[..]
    else {
        panic!()
    };
    assert_eq!(registration["spec"]["deployment"]["deploymentRefs"][0]["name"], deployment["metadata"]["name"]);
    assert_eq!(plugin["spec"]["platforms"].as_array().unwrap().len(), 4);

    // gardenlet renders the chart with these further values, and has its resource manager apply the objects.
    let injected = json!({"gardener": {
        "version": "v1.130.0", "gardenlet": {"featureGates": {}},
        "garden": {"clusterIdentity": "garden", "genericKubeconfigSecretName": "generic-garden-kubeconfig-a"},
        "seed": {"name": "one", "clusterIdentity": "one", "provider": "aws", "region": "eu", "spec": {}},
    }});
    let (helm, namespace) = (&deployment["helm"], "extension-flagship-a1b2c");
    let mut workstation = workstation;
    workstation.variables.push(("CHART", text(&helm["rawChart"])));
    let render = format!(
        "echo $CHART | base64 -d >chart.tgz; helm template flagship chart.tgz -n {namespace} -f <(echo '{}') -f <(echo '{injected}')",
        helm["values"]
    );
    tokio::join!(
        seed.create_namespace(namespace),
        seed.create_namespace("shoot--a--web"),
        testbed::gardenlet::install_crds(&seed)
    );
    seed.apply(&workstation.shell(&render).await.stdout()).await;
    let pod =
        seed.get(&format!("/apis/apps/v1/namespaces/{namespace}/deployments/flagship")).await.ok()["spec"]["template"]
            .take();
    assert_eq!(pod["spec"]["containers"][0]["image"], "registry.example/flagship:1.2.3");
    for target in ["dns", "runtime-apiserver", "public-networks", "private-networks"] {
        assert_eq!(pod["metadata"]["labels"][format!("networking.gardener.cloud/to-{target}")], "allowed");
    }

    let gardenlet = Gardenlet::new(&seed, "shoot--a--web", &text(&registration["spec"]["resources"][0]["type"]), &seed);
    let life = async {
        gardenlet.create().await;
        seed.until("/api/v1/namespaces/shoot--a--web/secrets/shoot-access-extension-shoot-fleet-agent", |_| true).await;
        gardenlet.delete(false).await;
    };
    let listen = [format!("proxy.listen=127.0.0.1:{}", free_port())];
    tokio::select! { () = life => {}, never = deployments::run(&seed, |_| flagship(), &listen) => match never {} }
}
