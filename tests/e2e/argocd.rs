//! The principal and agents. No Argo CD runs: the tests make the writes that its controller would.

mod auth;
mod autonomous;
mod deletion;
mod faults;
mod link;
mod live;
mod managed;
mod mapping;
mod memory;
mod registration;
mod replicas;
mod requests;

use std::ops::Deref;

use serde_json::{Value, json};
use testbed::{
    Daemon, Relay,
    argocd::{self, applications},
    grpc::{AuthRequest, Call, Grpc, SUBSCRIBE, Wire},
    stock_agent::StockAgent,
};
use tokio::sync::OnceCell;

use crate::world::{DAEMON_ACCOUNT, MEMBERS, Site, Stage, flagship, servers};

pub const AGENT_ACCOUNT: &str = "system:serviceaccount:flagship-system:flagship-agent";
const SOURCE_UID: &str = "argocd.argoproj.io/source-uid";
const REFRESH: &str = "argocd.argoproj.io/refresh";

/// The agents' tokens for east and west.
pub async fn agent_tokens() -> &'static (String, String) {
    static TOKENS: OnceCell<(String, String)> = OnceCell::const_new();
    let prepare = || async {
        let all = servers().await;
        let ((), east, west) = tokio::join!(
            argocd::prepare_hub(&all.hub.0),
            argocd::prepare_member(&all.east.0),
            argocd::prepare_member(&all.west.0)
        );
        (east, west)
    };
    TOKENS.get_or_init(prepare).await
}

/// A principal whose Argo CD lives in `argo-$ns`, with the agent `$east` declared. Members' Argo CD lives in `$ns`.
struct Fleet {
    daemon: Daemon,
    link: argocd::Link,
    /// Between agents and the principal.
    network: Relay,
    mode: &'static str,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Make {
    Ours,
    Stock,
}

/// Runs until it is dropped.
enum Agent {
    Ours(Box<Daemon>),
    Stock(StockAgent),
}

impl Agent {
    /// Fails if a stock agent has met something that would break a real one.
    fn finish(self) -> Vec<String> {
        match self {
            Self::Ours(daemon) => {
                daemon.exit_status().map_or(Vec::new(), |status| panic!("the agent has exited: {status}"))
            }
            Self::Stock(mut agent) => agent.received(),
        }
    }
}

async fn principal(stage: &Stage, link: &argocd::Link, settings: &[&str]) -> Daemon {
    let own = [
        "proxy.enabled=false",
        "principal.argocd_namespace=argo-$ns",
        "principal.allowed_namespaces=['*-$ns']",
        "leader_election.lease_duration=4s",
    ];
    let filled =
        own.iter().chain(settings).map(|it| stage.fill(it).replace("$files", link.directory.to_str().unwrap()));
    let all: Vec<String> = link.principal_settings().into_iter().chain(filled).collect();
    let daemon = stage.spawn(&all.iter().map(String::as_str).collect::<Vec<_>>());
    daemon.ready().await;
    daemon
}

impl Fleet {
    /// In `settings`, `$files` is the link's directory.
    async fn start(mode: &'static str, settings: &[&str]) -> Self {
        Self::with_link(argocd::Link::default(), mode, settings).await
    }

    async fn with_link(link: argocd::Link, mode: &'static str, settings: &[&str]) -> Self {
        let (stage, _) = tokio::join!(Stage::new(), agent_tokens());
        let argo = stage.fill("argo-$ns");
        tokio::join!(stage.hub.create_namespace(&argo), stage.hub.create_namespace(&stage.east.name));
        tokio::join!(
            stage.hub.bind(Some(&argo), "flagship-principal-argocd", "User", DAEMON_ACCOUNT),
            stage.east.bind(Some(&stage.ns), "flagship-agent", "User", AGENT_ACCOUNT),
            stage.create_own(MEMBERS, "MemberCluster", &stage.east.name, json!({"agent": {"mode": mode}})),
        );
        let daemon = principal(&stage, &link, settings).await;
        Self { daemon, network: Relay::to(link.port).await, link, mode, stage }
    }

    /// Another replica, and its port for agents.
    async fn replica(&self, settings: &[&str]) -> (Daemon, u16) {
        let port = testbed::free_port();
        (
            principal(self, &self.link, &[&[&*format!("principal.listen=127.0.0.1:{port}")], settings].concat()).await,
            port,
        )
    }

    async fn spawn_agent(&self, site: &Site, settings: &[&str]) -> Daemon {
        let (east, west) = agent_tokens().await;
        let own = [format!("argocd.namespace={}", self.ns), format!("argocd.mode={}", self.mode)];
        let filled = settings.iter().map(|it| self.fill(it).replace("$files", self.link.directory.to_str().unwrap()));
        let all: Vec<String> =
            self.link.agent_settings(&site.name, self.network.port).into_iter().chain(own).chain(filled).collect();
        Daemon::agent(
            flagship(),
            &site.relayed().with_token(if site.name == self.east.name { east } else { west }),
            &all,
        )
    }

    async fn our_agent(&self, settings: &[&str]) -> Daemon {
        let agent = self.spawn_agent(&self.east, settings).await;
        agent.ready().await;
        agent
    }

    fn stock_agent(&self, wire: Wire, version: &str) -> StockAgent {
        let login =
            AuthRequest { version: version.into(), namespace: self.ns.clone(), ..AuthRequest::new("mtls", self.mode) };
        StockAgent::start(
            Grpc(self.link.client(&self.east.name).with_port(self.network.port), wire),
            login,
            self.east.under(""),
        )
    }

    async fn agent(&self, make: Make) -> Agent {
        let agent = match make {
            Make::Ours => Agent::Ours(self.our_agent(&[]).await.into()),
            Make::Stock => Agent::Stock(self.stock_agent(Wire::Http2, "0.9.0")),
        };
        self.until_connected(true).await;
        agent
    }

    /// A stream on which the test itself is the agent `name`.
    async fn subscribe(&self, name: &str, mode: &str) -> Call {
        let grpc = Grpc(self.link.client(name), Wire::Http2);
        let tokens = testbed::eventually("a login", async || {
            let login = AuthRequest { namespace: self.ns.clone(), ..AuthRequest::new("mtls", mode) };
            grpc.log_in(login).await.map_err(|(_, message)| message)
        })
        .await;
        let mut call = grpc.call(SUBSCRIBE, &tokens.access);
        call.tell("heartbeat/ping", &Value::Null).await;
        call
    }

    fn member(&self) -> String {
        format!("{MEMBERS}/{}", self.east.name)
    }

    async fn until_connected(&self, is_connected: bool) -> Value {
        self.hub.until(&self.member(), |member| member["status"]["agent"]["connected"] == is_connected).await
    }

    async fn go_offline(&self) {
        self.network.cut();
        self.until_connected(false).await;
    }

    /// An Application's path on the hub, and on the member.
    fn paths(&self, name: &str) -> (String, String) {
        (format!("{}/{name}", applications(&self.east.name)), format!("{}/{name}", applications(&self.ns)))
    }

    async fn create_on_hub(&self, name: &str, metadata: Value) -> Value {
        let mut app = argocd::application(name);
        app["metadata"] = metadata;
        app["metadata"]["name"] = name.into();
        self.hub.create(&applications(&self.east.name), &app).await
    }

    /// Creates an Application on the hub, and returns its paths once the member has it.
    async fn synced(&self, name: &str, metadata: Value) -> (String, String) {
        let ((original, copy), created) = (self.paths(name), self.create_on_hub(name, metadata).await);
        self.east.until(&copy, |it| it["metadata"]["annotations"][SOURCE_UID] == created["metadata"]["uid"]).await;
        (original, copy)
    }

    /// Takes a new Application from creation to deletion, with a change in each direction. It follows all earlier
    /// changes through both ends' watches and the stream, so whatever those were to cause has had its turn.
    async fn pass_sentinel(&self) {
        let name = testbed::unique("sentinel");
        let (on_hub, on_member) = self.paths(&name);
        if self.mode == "managed" {
            self.synced(&name, json!({})).await;
            self.east.patch(&on_member, &health("Healthy")).await;
            self.hub.until(&on_hub, has_health("Healthy")).await;
            self.hub.delete(&on_hub).await;
        } else {
            self.mirrored(&name).await;
            self.hub.patch(&on_hub, &json!({"metadata": {"annotations": {REFRESH: "normal"}}})).await;
            self.east.until(&on_member, |app| app["metadata"]["annotations"][REFRESH] == "normal").await;
            self.east.delete(&on_member).await;
        }
        tokio::join!(self.hub.until_gone(&on_hub), self.east.until_gone(&on_member));
    }

    /// Has another agent come and go, which follows all earlier changes to agents' status and cluster Secrets.
    async fn pass_sentinel_agent(&self) {
        let name = testbed::unique("sentinel");
        let secret = self.in_argo(&format!("secrets/cluster-{name}"));
        self.create_own(MEMBERS, "MemberCluster", &name, json!({"agent": {}})).await;
        let _call = self.subscribe(&name, "managed").await;
        self.hub.until(&secret, |_| true).await;
        self.hub.delete(&format!("{MEMBERS}/{name}")).await;
        self.hub.until_gone(&secret).await;
    }

    /// Creates an Application on an autonomous member, and waits until the hub has it.
    async fn mirrored(&self, name: &str) {
        self.east.create(&applications(&self.ns), &argocd::application(name)).await;
        self.hub.until(&self.paths(name).0, |_| true).await;
    }

    /// A path in the core group and the hub's Argo CD namespace.
    fn in_argo(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/argo-{}/{rest}", self.ns)
    }

    /// Waits until east's inventory has exactly these lines.
    async fn until_inventory_is(&self, lines: &str) {
        let path = self.fill(&self.in_argo("configmaps/flagship-inventory-$east"));
        self.hub.until(&path, |inventory| inventory["data"]["applications"] == self.fill(lines)).await;
    }

    /// Waits for an operation on the member, and does with it what Argo CD would.
    async fn begin_operation(&self, path: &str, started_at: &str) -> Value {
        let operation = self.east.until(path, |app| app["operation"].is_object()).await["operation"].take();
        let state = json!({"phase": "Running", "startedAt": started_at, "operation": operation});
        self.east.patch(path, &json!({"status": {"operationState": state}})).await;
        operation
    }

    async fn end_operation(&self, path: &str) {
        self.east.patch(path, &json!({"operation": null, "status": {"operationState": {"phase": "Succeeded"}}})).await;
    }
}

impl Deref for Fleet {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

fn revision(name: &str) -> Value {
    json!({"spec": {"source": {"targetRevision": name}}})
}

fn has_revision(name: &str) -> impl Fn(&Value) -> bool {
    move |app| app["spec"]["source"]["targetRevision"] == name
}

fn health(status: &str) -> Value {
    json!({"status": {"health": {"status": status}}})
}

fn has_health(status: &str) -> impl Fn(&Value) -> bool {
    move |app| app["status"]["health"]["status"] == status
}

fn sync_request(revision: &str) -> Value {
    json!({"operation": {"sync": {"revision": revision}}})
}

/// Makes a test for our agent and one for a stock agent out of each function that takes a [`Make`].
macro_rules! for_both_agents {
    ($($name:ident),* $(,)?) => {
        mod ours {
            $(#[tokio::test] async fn $name() { super::$name(super::Make::Ours).await })*
        }
        mod stock {
            $(#[tokio::test] async fn $name() { super::$name(super::Make::Stock).await })*
        }
    };
}
use for_both_agents;
