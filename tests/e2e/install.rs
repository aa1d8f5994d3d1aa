//! The manifests, the commands and the guides, on control planes that have never seen flagship.

mod argo_cd;
mod commands;
mod helm;
mod manifests;
mod msi_acrpull;

use std::{ops::Deref, path::Path};

use serde_json::{Value, json};
use testbed::{Cluster, Etcd, Kubectl, Output, Workstation, argocd, deployments, free_port};

use crate::world::{MEMBERS, flagship};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A new user's machine: a copy of the manifests, and admin contexts for three clusters.
pub struct Newcomer {
    pub hub: Cluster,
    pub east: Cluster,
    pub edge: Cluster,
    workstation: Workstation,
    /// Of the proxy, the principal, and the principal for its peers.
    pub ports: [u16; 3],
}

impl Deref for Newcomer {
    type Target = Workstation;

    fn deref(&self) -> &Workstation {
        &self.workstation
    }
}

impl Newcomer {
    pub async fn start() -> Self {
        let etcd = Etcd::start();
        let start = |name| Cluster::start(name, &etcd, &[]);
        let (hub, east, edge) = tokio::join!(start("hub"), start("east"), start("edge"));
        let mut workstation = Workstation::new(&[("hub", &hub), ("east", &east), ("edge", &edge)], flagship()).await;
        let ports = [(); 3].map(|()| free_port());
        let urls = [("PROXY_URL", ports[0]), ("PRINCIPAL_URL", ports[1])];
        workstation.variables.extend(urls.map(|(name, port)| (name, format!("https://127.0.0.1:{port}"))));
        Self { hub, east, edge, workstation, ports }
    }

    /// Keeps the clusters' Deployments running meanwhile.
    pub async fn live(&self, story: impl Future<Output = ()>) {
        self.live_with(|_| flagship(), story).await;
    }

    /// Like [`live`](Self::live), where images differ in the program that they hold.
    pub async fn live_with(&self, binary_in: fn(&str) -> &'static Path, story: impl Future<Output = ()>) {
        let keys = ["proxy.listen", "principal.listen", "principal.peer_listen"];
        let settings: Vec<String> =
            keys.iter().zip(self.ports).map(|(key, port)| format!("{key}=127.0.0.1:{port}")).collect();
        tokio::select! {
            () = story => {}
            never = deployments::run(&self.hub, binary_in, &settings) => match never {},
            never = deployments::run(&self.edge, binary_in, &[]) => match never {},
        }
    }
}

#[tokio::test]
async fn the_guides_work_word_for_word() {
    let it = Newcomer::start().await;
    it.live(async {
        let printed = it.follow("guides/install.md", ..).await;
        let homes: Vec<&str> = printed.lines().filter(|line| line.starts_with("kube-system")).filter_map(|it| it.split(' ').next_back()).collect();
        assert_eq!(homes, ["east", "edge"], "{printed}");
        assert!(!printed.contains("FAIL") && !printed.contains("warn "), "{printed}");

        // They fill the role `edit`.
        let _controllers = [&it.east, &it.edge].map(|member| member.run_controllers("clusterrole-aggregation"));
        for member in [&it.east, &it.edge] {
            member.create_namespace("shop").await;
            testbed::workloads::running_pod(member, "shop", "web", "web").await;
            let fills = |role: &Value| role["rules"].to_string().contains("\"namespaces\"") && role["rules"].to_string().contains("pods/exec");
            member.until("/apis/rbac.authorization.k8s.io/v1/clusterroles/edit", fills).await;
        }
        it.follow("guides/teams.md", ..1).await;
        // Alice has nothing but her own login.
        let alice = it.hub.with_certificate(it.hub.ca.client("alice", "team-shop"));
        let alice = Kubectl::with_contexts(&[("hub", &alice)], "default").kubeconfig;
        let printed = it.follow_as(&alice, "guides/teams.md", 1..2).await;
        for expected in ["shop@east   web", "shop@edge   web", "shop@edge   Active", "configmap/settings created"] {
            assert!(printed.contains(expected), "{printed}");
        }
        let as_alice = async |arguments: &str| it.shell(&format!("kubectl --kubeconfig shop.kubeconfig {arguments}")).await;
        assert_eq!(as_alice("config get-contexts -o name").await.stdout(), "east\nedge\nmine\n");
        assert_eq!(as_alice("get pods -o name").await.stdout(), "pod/web\npod/web\n");
        assert!(as_alice("--context edge -n default get pods").await.complaint().contains("forbidden"));
        let each = it.shell("flagship each --kubeconfig shop.kubeconfig --parallel 1 -- kubectl get pods -o name").await;
        assert_eq!(each.stdout(), "east | pod/web\nedge | pod/web\n");
        assert!(it.follow("guides/teams.md", 2..).await.contains("the grant team-shop gives edit in shop on east, edge"));

        it.follow("guides/gitops.md", ..).await;
        it.check_fleet_commands().await;

        // What other modules would have left.
        argocd::prepare_hub(&it.hub).await;
        let mut app = argocd::application("web");
        app["metadata"]["finalizers"] = json!(["agent.flagship.dev/a", argocd::PRUNING, "agent.flagship.dev/b"]);
        it.hub.create(&argocd::applications("argocd"), &app).await;
        it.shell("flagship crds | kubectl --context east apply -f -; flagship join east --member-context east --with acr-pull").await.stdout();
        let (mut binding, bindings) = (testbed::azure::binding("web"), "/apis/acrpull.microsoft.com/v1beta2/namespaces/shop/acrpullbindings");
        binding["metadata"]["finalizers"] = json!(["msi-acrpull.microsoft.com"]);
        it.east.create(bindings, &binding).await;

        it.follow("operations/backup.md", ..).await;
        let finalizers = |list: Value| list["items"][0]["metadata"].as_object().unwrap().get("finalizers").cloned();
        assert_eq!(finalizers(it.hub.get(&argocd::applications("argocd")).await.ok()), Some(json!([argocd::PRUNING])));
        assert_eq!(finalizers(it.east.get(bindings).await.ok()), None);
        assert_eq!(it.hub.get(MEMBERS).await.ok()["items"], json!([]));
        for member in ["east", "edge"] {
            let kinds = "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,secrets,configmaps,deployments,pods";
            let left = it.shell(&format!("kubectl --context {member} get {kinds} -A -o name")).await.stdout();
            assert!(left.contains("pod/web") && !left.contains("flagship") && !left.contains("secret/"), "{left}");
        }
    })
    .await;
}
