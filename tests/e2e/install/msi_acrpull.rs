//! The way over from msi-acrpull's chart.

use testbed::azure::{Azure, binding};

use super::*;

/// A chart with what matters of theirs: its names, and CRDs among the templates, with nothing that keeps them.
const STAND_IN: &str = r#"
mkdir -p theirs/templates && cd theirs
printf 'apiVersion: v2\nname: acrpull\nversion: 0.1.0\n' >Chart.yaml
cp ../manifests/components/acr-pull/crds.yaml templates
write() { kubectl create "$@" --dry-run=client -o yaml >"templates/$1.yaml"; }
write namespace acrpull
write deployment acrpull -n acrpull --image=acrpull
write clusterrole acrpull-controller --verb=get --resource=secrets
write clusterrolebinding acrpull-controller-binding --clusterrole=acrpull-controller --serviceaccount=acrpull:acrpull
"#;

#[tokio::test]
#[ignore = "needs the real helm: make test-node"]
async fn moving_from_msi_acrpulls_chart_keeps_every_binding() {
    let ((hub, workstation), azure) = tokio::join!(helm::with_one_cluster(), Azure::start());
    hub.install_schemaless_crd("monitoring.coreos.com/v1/PodMonitor", "Namespaced", false).await;
    let chart = std::env::var("FLAGSHIP_TEST_ACRPULL_CHART").unwrap_or_else(|_| "theirs".to_owned());
    workstation.shell(&format!("({STAND_IN}); helm install acrpull {chart}")).await.stdout();
    workstation
        .shell("kubectl create serviceaccount app; kubectl wait crd --all --for condition=Established")
        .await
        .stdout();
    let (bindings, mut theirs) =
        ("/apis/acrpull.microsoft.com/v1beta2/namespaces/default/acrpullbindings", binding("web"));
    theirs["metadata"]["finalizers"] = json!(["msi-acrpull.microsoft.com"]);
    let uid = hub.create(bindings, &theirs).await["metadata"]["uid"].take();

    let story = async {
        workstation.shell("echo 'config: {acr_pull: {enabled: true}}' >values.yaml").await.stdout();
        workstation.follow("modules/acr.md", ..).await;
        assert_eq!(workstation.shell("helm list -A -q").await.stdout(), "flagship\n");
        let kinds = "deployments,clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings";
        let left = workstation.shell(&format!("kubectl get {kinds} -A -o name")).await.stdout();
        assert!(!left.contains("/acrpull") && !left.contains("/controller-"), "{left}");
        hub.until("/api/v1/namespaces/default/secrets/acr-pull-web", |_| true).await;

        workstation.shell("helm uninstall flagship -n flagship-system").await.stdout();
        let kept = hub.get(&format!("{bindings}/web")).await.ok()["metadata"].take();
        assert_eq!([&kept["uid"], &kept["deletionTimestamp"]], [&uid, &Value::Null]);
    };
    let settings = [azure.settings(), vec![format!("proxy.listen=127.0.0.1:{}", free_port())]].concat();
    tokio::select! { () = story => {}, never = deployments::run(&hub, |_| flagship(), &settings) => match never {} }
}
