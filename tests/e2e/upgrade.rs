//! The release and this build on the same clusters: one after the other, and side by side.
//!
//! `make test-upgrade` builds the release from git history, and names its directory in `FLAGSHIP_TEST_RELEASE`.

use std::{
    collections::BTreeMap,
    ops::Deref,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use serde_json::{Value, json};
use testbed::{
    Client, Cluster, Daemon,
    argocd::{self, applications},
    eventually, expect, free_port, scratch, unbase64,
};

use crate::{
    compatibility,
    install::Newcomer,
    world::{MEMBERS, VIEWS, flagship, text, version},
};

const NAMESPACE: &str = "flagship-system";
const SECRETS: &str = "/api/v1/namespaces/flagship-system/secrets";
const CONFIG_MAPS: &str = "/api/v1/namespaces/shop/configmaps";
const VIEW: &str = "/views/prod";

/// One version of flagship: its program, and the manifests that shipped with it.
struct Build {
    image: &'static str,
    binary: PathBuf,
    manifests: PathBuf,
}

static OLD: LazyLock<Build> = LazyLock::new(|| {
    let directory = PathBuf::from(std::env::var_os("FLAGSHIP_TEST_RELEASE").expect("run this with make test-upgrade"));
    Build { image: "old", binary: directory.join("flagship"), manifests: directory.join("manifests") }
});

static NEW: LazyLock<Build> = LazyLock::new(|| Build {
    image: "new",
    binary: flagship().to_owned(),
    manifests: Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests"),
});

fn binary_in(image: &str) -> &'static Path {
    let build = [&*OLD, &*NEW].into_iter().find(|build| build.image == image);
    &build.unwrap_or_else(|| panic!("{image} is the image of neither build")).binary
}

/// A hub, the direct member `east`, and `edge`, whose enrolled agent tunnels and syncs Argo CD.
struct Fleet(Newcomer);

impl Deref for Fleet {
    type Target = Newcomer;

    fn deref(&self) -> &Newcomer {
        &self.0
    }
}

impl Fleet {
    /// The clusters, without flagship. Each member has the ConfigMaps `a` and `b`.
    async fn start() -> Self {
        let clusters = Newcomer::start().await;
        tokio::join!(argocd::install_crds(&clusters.hub), argocd::install_crds(&clusters.edge));
        clusters.hub.create_namespace("edge").await;
        for member in [&clusters.east, &clusters.edge] {
            member.create_namespace("shop").await;
            for name in ["a", "b"] {
                member.create(CONFIG_MAPS, &json!({"metadata": {"name": name}})).await;
            }
        }
        Self(clusters)
    }

    /// Runs one of a build's commands, which must succeed, and returns what it prints.
    async fn command(&self, build: &Build, arguments: &str) -> String {
        self.shell(&format!("{:?} {arguments}", build.binary)).await.stdout()
    }

    /// Installs a build on the hub as the guide does, over whichever is there.
    async fn deploy(&self, build: &Build) {
        let config = json!({
            "proxy": {"public_url": format!("https://127.0.0.1:{}", self.ports[0])},
            "principal": {"public_url": format!("https://127.0.0.1:{}", self.ports[1])},
            "leader_election": {"lease_duration": "8s"},
        });
        let kustomization = json!({
            "resources": ["manifests/base"],
            "components": (["token-requestor", "principal", "argocd"].map(|name| format!("manifests/components/{name}"))),
            "images": [{"name": "flagship", "newName": build.image}],
            "configMapGenerator": [
                {"name": "flagship-config", "namespace": NAMESPACE, "behavior": "replace", "files": ["hub.yaml"]},
            ],
        });
        let directory = scratch("kustomization");
        std::fs::write(directory.join("hub.yaml"), config.to_string()).unwrap();
        std::fs::write(directory.join("kustomization.yaml"), kustomization.to_string()).unwrap();

        let previous_leader = self.leader().await;
        let apply = format!("cd {directory:?}; cp -r {:?} manifests; kubectl apply -k .", build.manifests);
        self.shell(&apply).await.stdout();
        self.shell(&format!("kubectl -n {NAMESPACE} rollout status deployment/flagship")).await.stdout();
        eventually("the new replica to lead", async || {
            let leader = self.leader().await;
            expect(leader.is_string() && leader != previous_leader, leader)
        })
        .await;
    }

    async fn leader(&self) -> Value {
        let lease = self.hub.get(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/flagship")).await;
        lease.json()["spec"]["holderIdentity"].clone()
    }

    async fn join_east(&self, commands: &Build) {
        self.command(commands, "join east --member-context east --label env=prod").await;
        // The token that `join` gets is replaced at once.
        let is_renewed =
            |secret: &Value| secret["metadata"]["annotations"].to_string().contains("token-renew-timestamp");
        self.hub.until(&format!("{SECRETS}/member-east"), is_renewed).await;
    }

    /// Enrols edge, or if it is enrolled already, changes its agent's image.
    async fn join_edge(&self, commands: &Build, agent: &Build) {
        let flags = format!("--member-context edge --label env=prod --agent --with argocd --image {}", agent.image);
        self.command(commands, &format!("join edge {flags}")).await;
        let rollout = format!("kubectl --context edge -n {NAMESPACE} rollout status deployment/flagship-agent");
        self.shell(&rollout).await.stdout();
    }

    async fn add_view(&self) {
        let view = json!({
            "apiVersion": "flagship.dev/v1alpha1", "kind": "ClusterView", "metadata": {"name": "prod"},
            "spec": {"selector": {"matchLabels": {"env": "prod"}}, "onMemberFailure": "Fail"},
        });
        self.hub.create(VIEWS, &view).await;
    }

    /// The view on the deployed replica, for a client that trusts the CA that the hub has now.
    async fn view(&self) -> Client {
        let ca = self.hub.get(&format!("{SECRETS}/flagship-proxy-ca")).await.ok();
        Client::new(self.ports[0], &unbase64(&ca["data"]["ca.crt"])).with_token(&self.hub.admin_token).under(VIEW)
    }

    /// A replica beside the deployed one. No agent dials it, so it reaches edge through the other.
    async fn add_replica(&self, build: &Build) -> Daemon {
        let account = self.hub.with_token(&self.hub.token(NAMESPACE, "flagship", 3600).await);
        let settings = [
            "principal.enabled=true".to_owned(),
            format!("principal.listen=127.0.0.1:{}", free_port()),
            format!("principal.peer_listen=127.0.0.1:{}", free_port()),
        ];
        let replica = Daemon::spawn(&build.binary, &account, NAMESPACE, &settings);
        replica.ready().await;
        replica
    }

    async fn add_application(&self) {
        self.hub.create(&applications("edge"), &argocd::application("web")).await;
    }

    /// Sends a revision down to edge and a status back up, and returns the UID of edge's copy.
    async fn sync(&self, revision: &str) -> Value {
        let original = format!("{}/web", applications("edge"));
        let copy = format!("{}/web", applications("argocd"));
        self.hub.patch(&original, &json!({"spec": {"source": {"targetRevision": revision}}})).await;
        let arrived = self.edge.until(&copy, |app| app["spec"]["source"]["targetRevision"] == revision).await;
        self.edge.patch(&copy, &json!({"status": {"sync": {"status": "Synced", "revision": revision}}})).await;
        self.hub.until(&original, |app| app["status"]["sync"]["revision"] == revision).await;
        arrived["metadata"]["uid"].clone()
    }

    /// Checks that a build's `status`, `doctor` and `kubeconfig` understand the hub.
    async fn inspect(&self, commands: &Build) {
        let expected = json!([["east", "direct", true], ["edge", "tunnel", true]]);
        eventually("status to show both members", async || {
            let status: Value = self.command(commands, "status -o json").await.parse().unwrap();
            let members = status["members"].as_array().into_iter().flatten();
            let shown: Value =
                members.map(|member| json!([member["name"], member["transport"], member["ready"]])).collect();
            expect(shown == expected && status["leader"] == true && status["agents"][0]["connected"] == true, &status)
        })
        .await;
        self.command(commands, "doctor").await;
        self.command(commands, "kubeconfig >fleet.kubeconfig").await;
        self.use_kubeconfig().await;
    }

    /// Reads both members with the kubeconfig that [`inspect`](Self::inspect) last wrote.
    async fn use_kubeconfig(&self) {
        for member in ["east", "edge"] {
            let get = format!("kubectl --kubeconfig fleet.kubeconfig --context {member} -n shop get cm a -o name");
            assert_eq!(self.shell(&get).await.stdout(), "configmap/a\n");
        }
    }

    /// Removes both members, and checks that nothing of flagship's is left on them.
    async fn leave(&self, commands: &Build) {
        let kinds =
            "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,secrets,configmaps,deployments";
        for member in ["east", "edge"] {
            self.command(commands, &format!("leave {member} --member-context {member}")).await;
            let left = self.shell(&format!("kubectl --context {member} get {kinds} -A -o name")).await.stdout();
            assert!(left.contains("configmap/a") && !left.contains("flagship"), "{left}");
        }
        assert_eq!(self.hub.get(MEMBERS).await.ok()["items"], json!([]));
    }
}

/// The data of flagship's Secrets on a cluster, by name. The resource proxy's CA is left out, since the release's
/// component `argocd` has no resource proxy, and so the upgrade adds it.
async fn secrets(cluster: &Cluster) -> BTreeMap<String, Value> {
    let list = cluster.get(SECRETS).await.ok();
    let items = list["items"].as_array().unwrap().iter();
    items
        .filter(|secret| secret["metadata"]["name"] != "flagship-resource-proxy-ca")
        .map(|secret| (text(&secret["metadata"]["name"]), secret["data"].clone()))
        .collect()
}

/// `east/a`: a merged object's member and name.
fn address(object: &Value) -> String {
    let metadata = &object["metadata"];
    format!("{}/{}", text(&metadata["annotations"]["flagship.dev/cluster"]), text(&metadata["name"]))
}

fn addresses(list: &Value) -> Vec<String> {
    list["items"].as_array().unwrap().iter().map(address).collect()
}

/// Waits until a view has both members, and returns its list of ConfigMaps.
async fn until_whole(view: &Client) -> Value {
    let has_both = |list: &Value| ["east/a", "edge/a"].iter().all(|&wanted| addresses(list).contains(&wanted.into()));
    view.until(CONFIG_MAPS, has_both).await
}

/// What a client holds in the middle of its work, and expects any replica to honour.
struct Position {
    /// Its resourceVersion is where a watch goes on.
    list: Value,
    /// It has a continue token.
    first_page: Value,
}

impl Position {
    async fn take(view: &Client) -> Self {
        Self { list: until_whole(view).await, first_page: view.get(&format!("{CONFIG_MAPS}?limit=1")).await.ok() }
    }

    /// Reads the remaining pages, writes over a listed object of each member, and watches for those writes.
    async fn resume(self, view: &Client) {
        until_whole(view).await;
        let mut page = self.first_page;
        let mut paged = addresses(&page);
        assert_eq!(paged.len(), 1);
        while let Some(token) = page["metadata"]["continue"].as_str().filter(|token| !token.is_empty()) {
            page = view.get(&format!("{CONFIG_MAPS}?limit=1&continue={token}")).await.ok();
            paged.extend(addresses(&page));
        }
        paged.sort();
        assert_eq!(paged, ["east/a", "east/b", "edge/a", "edge/b"]);

        let mut expected = Vec::new();
        for listed in self.list["items"].as_array().unwrap().iter().filter(|item| item["metadata"]["name"] == "b") {
            let path = format!("{CONFIG_MAPS}/b@{}", text(&listed["metadata"]["annotations"]["flagship.dev/cluster"]));
            let held = version(listed);
            let write = json!({"metadata": {"resourceVersion": held}, "data": {"replaces": held}});
            view.patch(&path, &write).await;
            view.send("PATCH", &path, &write).await.failure(409);
            expected.push(format!("MODIFIED {}", address(listed)));
        }
        let mut watch = view.watch(&format!("{CONFIG_MAPS}?watch=1&resourceVersion={}", version(&self.list))).await;
        let mut seen = Vec::new();
        for _ in ["east", "edge"] {
            let event = watch.next_change().await;
            assert_ne!(event["type"], "ERROR", "{event}");
            seen.push(format!("{} {}", text(&event["type"]), address(&event["object"])));
        }
        seen.sort();
        expected.sort();
        assert_eq!(seen, expected);
    }
}

#[tokio::test]
#[ignore = "needs the release: make test-upgrade"]
async fn this_build_carries_on_with_what_the_release_stored() {
    let fleet = Fleet::start().await;
    let story = async {
        fleet.deploy(&OLD).await;
        tokio::join!(fleet.join_east(&OLD), fleet.join_edge(&OLD, &OLD), fleet.add_view(), fleet.add_application());
        let copy = fleet.sync("before").await;
        let view = fleet.view().await;
        let position = Position::take(&view).await;
        fleet.inspect(&OLD).await;
        let on_hub = secrets(&fleet.hub).await;
        let on_edge = secrets(&fleet.edge).await;
        for name in ["proxy-ca", "principal-ca", "agent-ca", "replica-ca", "principal-jwt"] {
            assert!(on_hub[&format!("flagship-{name}")].is_object(), "{name}");
        }
        assert!(on_edge["flagship-agent-identity"]["tls.crt"].is_string());

        // The hub first, while the agent is still the release's.
        fleet.deploy(&NEW).await;
        position.resume(&view).await;
        fleet.use_kubeconfig().await;
        assert_eq!(fleet.sync("new-hub").await, copy);

        fleet.join_edge(&NEW, &NEW).await;
        assert_eq!(fleet.sync("new-agent").await, copy);
        let position = Position::take(&view).await;
        fleet.inspect(&NEW).await;

        // And back, as after an upgrade that went badly.
        fleet.deploy(&OLD).await;
        position.resume(&view).await;
        assert_eq!(fleet.sync("rolled-back").await, copy);

        assert!(secrets(&fleet.hub).await == on_hub, "a key or a member's token was replaced");
        assert!(secrets(&fleet.edge).await == on_edge, "the agent's identity was replaced");
        fleet.leave(&NEW).await;
    };
    fleet.live_with(binary_in, story).await;
}

/// The hub's leader is of one build. The commands, the agent and a second replica are of the other.
async fn side_by_side(leader: &Build, other: &Build) {
    let fleet = Fleet::start().await;
    let story = async {
        fleet.deploy(leader).await;
        tokio::join!(fleet.join_east(other), fleet.join_edge(other, other), fleet.add_view(), fleet.add_application());
        fleet.sync("mixed").await;
        let on_leader = fleet.view().await;
        until_whole(&on_leader).await;
        fleet.inspect(other).await;

        let replica = fleet.add_replica(other).await;
        let on_other = on_leader.with_port(replica.proxy_port);
        Position::take(&on_leader).await.resume(&on_other).await;
        Position::take(&on_other).await.resume(&on_leader).await;
        fleet.leave(leader).await;
    };
    fleet.live_with(binary_in, story).await;
}

#[tokio::test]
#[ignore = "needs the release: make test-upgrade"]
async fn the_releases_agent_replica_and_commands_work_with_this_hub() {
    side_by_side(&NEW, &OLD).await;
}

#[tokio::test]
#[ignore = "needs the release: make test-upgrade"]
async fn this_agent_replica_and_commands_work_with_the_releases_hub() {
    side_by_side(&OLD, &NEW).await;
}

#[tokio::test]
#[ignore = "needs the release: make test-upgrade"]
async fn the_release_accepts_its_fixtures() {
    compatibility::assert_configs_are_accepted(&OLD.binary).await;
    compatibility::assert_commands_are_accepted(&OLD.binary).await;
}
