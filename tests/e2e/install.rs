//! The manifests, the commands and the guides, on control planes that have never seen flagship.

mod commands;
mod manifests;

use std::path::Path;

use serde_json::{Value, json};
use testbed::{Cluster, Etcd, Kubectl, Output, argocd, deployments, free_port, tool};

use crate::world::{MEMBERS, flagship};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A new user's machine: a copy of the manifests, and admin contexts for three clusters.
pub struct Newcomer {
    pub hub: Cluster,
    pub east: Cluster,
    pub edge: Cluster,
    home: Kubectl,
    /// Of the proxy, the principal, and the principal for its peers.
    pub ports: [u16; 3],
}

impl Newcomer {
    pub async fn start() -> Self {
        let etcd = Etcd::start();
        let start = |name| Cluster::start(name, &etcd, &[]);
        let (hub, east, edge) = tokio::join!(start("hub"), start("east"), start("edge"));
        let mut kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "current-context": "hub"});
        for (section, field) in [("clusters", "cluster"), ("users", "user"), ("contexts", "context")] {
            let entry = |(name, cluster): (&str, &Cluster)| {
                let own = if field == "context" {
                    json!({"cluster": name, "user": name})
                } else {
                    cluster.kubeconfig()[section][0][field].take()
                };
                json!({"name": name, field: own})
            };
            kubeconfig[section] = [("hub", &hub), ("east", &east), ("edge", &edge)].map(entry).into();
        }
        let it = Self { hub, east, edge, home: Kubectl::new(&kubeconfig), ports: [(); 3].map(|()| free_port()) };
        it.shell(&format!("cp -r {ROOT}/manifests .")).await.stdout();
        it
    }

    pub async fn shell(&self, script: &str) -> Output {
        let mut shell = self.home.command("bash", "-euo pipefail -c \"$SCRIPT\"");
        let directories = [flagship().parent().unwrap().to_owned(), tool("kubectl").parent().unwrap().to_owned()];
        let path = std::env::join_paths(
            directories.into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
        );
        shell.env("SCRIPT", script).env("PATH", path.unwrap()).env("IMAGE", "registry.example/flagship:0.1.0");
        shell.envs(
            [("PROXY_URL", self.ports[0]), ("PRINCIPAL_URL", self.ports[1])]
                .map(|(name, port)| (name, format!("https://127.0.0.1:{port}"))),
        );
        Output::of(shell, "").await
    }

    /// Runs a page's `sh` blocks, word for word, and returns what they print.
    async fn follow(&self, page: &str, blocks: impl std::ops::RangeBounds<usize>) -> String {
        let text = std::fs::read_to_string(Path::new(ROOT).join("docs").join(page)).unwrap();
        let mut printed = String::new();
        for (_, block) in text.split("```sh\n").skip(1).enumerate().filter(|(index, _)| blocks.contains(index)) {
            printed += &self.shell(block.split_once("```").unwrap().0).await.stdout();
        }
        printed
    }

    /// Keeps the clusters' Deployments running meanwhile.
    async fn live(&self, story: impl Future<Output = ()>) {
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

        it.follow("guides/access.md", ..).await;
        for member in [&it.east, &it.edge] {
            testbed::workloads::running_pod(member, "shop", "web", "web").await;
        }
        // Alice has nothing but her own login.
        let alice = it.hub.with_certificate(it.hub.ca.client("alice", "team-shop")).kubectl("default").kubeconfig;
        it.shell(&format!("flagship kubeconfig --kubeconfig {alice:?} views/prod east >alice")).await.stdout();
        let as_alice = async |arguments: &str| it.shell(&format!("kubectl --kubeconfig alice {arguments}")).await;
        assert_eq!(as_alice("-n shop get pods -o name").await.stdout(), "pod/web\npod/web\n");
        assert!(as_alice("-n default get pods").await.complaint().contains("forbidden"));
        assert!(as_alice("--context east -n shop get pods").await.complaint().to_lowercase().contains("forbidden"));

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
