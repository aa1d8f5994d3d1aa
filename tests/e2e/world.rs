//! What every test starts from: a daemon, a namespace and two members of its own, on API servers that all tests share.

use std::{
    ops::Deref,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use serde_json::{Value, json};
use testbed::{Client, Cluster, Daemon, Etcd, FakeMember, Relay, argocd, eventually, expect, free_port};
use tokio::sync::OnceCell;

pub const MEMBERS: &str = "/apis/flagship.dev/v1alpha1/memberclusters";
pub const VIEWS: &str = "/apis/flagship.dev/v1alpha1/clusterviews";
pub const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io,application/json";
pub const MEMBER_ACCOUNT: &str = "system:serviceaccount:flagship-system:flagship-hub";
pub const DAEMON_ACCOUNT: &str = "system:serviceaccount:flagship-system:flagship";

pub fn flagship() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_flagship"))
}

/// Each with the token that flagship holds for it.
pub struct Servers {
    pub hub: (Cluster, String),
    pub east: (Cluster, String),
    /// Has an etcd of its own, so that mixed-up resourceVersions show, and no WatchList, like an older cluster.
    pub west: (Cluster, String),
}

pub async fn servers() -> &'static Servers {
    static SERVERS: OnceCell<Servers> = OnceCell::const_new();
    let start = || async {
        let (shared, own) = (Etcd::start(), Etcd::start());
        let (hub, east, west) = tokio::join!(
            Cluster::start("hub", &shared, &[]),
            Cluster::start("east", &shared, &[]),
            Cluster::start("west", &own, &["--feature-gates=WatchList=false"]),
        );
        let tokens = tokio::join!(hub.prepare_as_hub(flagship()), east.prepare_as_member(), west.prepare_as_member());
        Servers { hub: (hub, tokens.0), east: (east, tokens.1), west: (west, tokens.2) }
    };
    SERVERS.get_or_init(start).await
}

/// A shared API server as one test sees it. The daemon reaches it through `relay`; the test reaches it directly.
pub struct Site {
    pub name: String,
    pub token: &'static str,
    pub relay: Relay,
    cluster: &'static Cluster,
}

impl Site {
    async fn new(name: String, (cluster, token): &'static (Cluster, String), namespace: &str) -> Self {
        cluster.create_namespace(namespace).await;
        Self { name, token, relay: Relay::to(cluster.port).await, cluster }
    }

    /// The way that the daemon takes.
    pub fn relayed(&self) -> Client {
        self.cluster.with_port(self.relay.port).with_token(self.token)
    }
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

/// Everything but the daemon. `hub.selector` keeps other tests' members and views out of sight.
pub struct Stage {
    /// The daemon's namespace on the hub, and the test's on the members.
    pub ns: String,
    pub hub: Site,
    pub east: Site,
    pub west: Site,
    /// Set by `make test-tunnel`, under which east is registered as a member that only dials out.
    tunnel: Option<Tunnel>,
}

/// East's agent uses the hub's account and relay, so that rights and faults are the same as without it.
struct Tunnel {
    link: argocd::Link,
    /// Leads to whichever replica runs.
    entrance: Relay,
    agent: OnceLock<Daemon>,
}

impl Stage {
    pub async fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let (servers, ns) = (servers().await, format!("t{}", COUNT.fetch_add(1, Relaxed)));
        let site = |name, server| Site::new(format!("{name}-{ns}"), server, &ns);
        let (hub, east, west) =
            tokio::join!(site("hub", &servers.hub), site("east", &servers.east), site("west", &servers.west));
        hub.bind(Some(&ns), "flagship-own-namespace", "User", DAEMON_ACCOUNT).await;
        let tunnel = match std::env::var_os("FLAGSHIP_TEST_TUNNEL") {
            Some(_) => Some(Tunnel {
                link: argocd::Link::default(),
                entrance: Relay::to(free_port()).await,
                agent: OnceLock::new(),
            }),
            None => None,
        };
        Self { ns, hub, east, west, tunnel }
    }

    /// Starts a replica, with short intervals unless `settings` say otherwise.
    pub fn spawn(&self, settings: &[&str]) -> Daemon {
        let selector = format!("hub.selector=test={}", self.ns);
        let quick = [&selector, "proxy.auth.cache_ttl=1s", "members.probe_interval=1s", "proxy.member_timeout=20s"];
        let mut all: Vec<String> = [&quick, settings].concat().into_iter().map(str::to_owned).collect();
        if let Some(Tunnel { link, entrance, .. }) = &self.tunnel {
            let port = free_port();
            all.extend(link.principal_settings());
            all.extend([format!("principal.listen=127.0.0.1:{port}"), "principal.argocd_enabled=false".to_owned()]);
            entrance.also(port);
        }
        Daemon::spawn(flagship(), &self.hub.relayed(), &self.ns, &all)
    }

    /// Like [`spawn`](Self::spawn), for settings that need [`fill`](Self::fill)ing. Waits until the replica leads.
    pub async fn lead(&self, settings: &[impl AsRef<str>]) -> Daemon {
        let filled: Vec<String> = settings.iter().map(|setting| self.fill(setting.as_ref())).collect();
        let daemon = self.spawn(&filled.iter().map(String::as_str).collect::<Vec<_>>());
        daemon.ready().await;
        daemon.until_metric("flagship_leader", Some(1.0)).await;
        daemon
    }

    /// Readiness does not wait for members, and a replica that has just started may not have found east's tunnel yet.
    pub async fn until_east_is_up(&self, replica: &Daemon) {
        replica.until_metric(&self.fill("flagship_member_up{member=\"$east\"}"), Some(1.0)).await;
    }

    pub fn metadata(&self, name: &str) -> Value {
        json!({"name": name, "labels": {"test": self.ns, "member": name}})
    }

    pub async fn register(&self, site: &Site) {
        let Some(Tunnel { link, entrance, agent }) = self.tunnel.as_ref().filter(|_| site.name == self.east.name)
        else {
            return self.register_directly(site).await;
        };
        self.create_own(MEMBERS, "MemberCluster", &site.name, json!({"agent": {}})).await;
        let own = vec!["tunnel.enabled=true".to_owned(), "argocd.enabled=false".to_owned()];
        agent.get_or_init(|| {
            Daemon::agent(flagship(), &site.relayed(), &[link.agent_settings(&site.name, entrance.port), own].concat())
        });
    }

    async fn register_directly(&self, site: &Site) {
        self.hub.register(&self.ns, self.metadata(&site.name), &site.relayed(), site.token).await;
    }

    /// Adds a member whose Secret has the same name and these keys.
    pub async fn add_member(&self, name: &str, mut spec: Value, secret: Value) -> String {
        let name = format!("{name}-{}", self.ns);
        self.hub.create(&self.path("secrets"), &json!({"metadata": {"name": name}, "stringData": secret})).await;
        spec["secretRef"] = json!({"name": name});
        self.create_own(MEMBERS, "MemberCluster", &name, spec).await;
        name
    }

    pub async fn add_fake(&self, name: &str, fake: &FakeMember) -> String {
        let secret = json!({"token": "the-members-token", "ca.crt": fake.client.ca});
        let name = self.add_member(name, json!({"server": fake.client.url()}), secret).await;
        self.reason(&name, "Connected").await;
        name
    }

    pub async fn create_own(&self, path: &str, kind: &str, name: &str, spec: Value) {
        let object =
            json!({"apiVersion": "flagship.dev/v1alpha1", "kind": kind, "metadata": self.metadata(name), "spec": spec});
        self.hub.create(path, &object).await;
    }

    /// Waits until a member's `Ready` condition has this reason, and returns its message.
    pub async fn reason(&self, member: &str, reason: &str) -> String {
        eventually(&format!("{member} to be {reason}"), async || {
            let object = self.hub.get(&format!("{MEMBERS}/{member}")).await.ok();
            let ready = &object["status"]["conditions"][0];
            let is_current = ready["observedGeneration"] == object["metadata"]["generation"];
            expect(is_current && ready["reason"] == reason, ready).map(|()| text(&ready["message"]))
        })
        .await
    }

    /// Cuts a member off, and waits until the daemon knows.
    pub async fn lose(&self, site: &Site) {
        site.relay.cut();
        self.reason(&site.name, "Unreachable").await;
    }

    pub async fn regain(&self, site: &Site) {
        site.relay.restore();
        self.reason(&site.name, "Connected").await;
    }

    /// The path of something in the core group and the test's namespace, such as `pods` or `pods/web/log`.
    pub fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.ns)
    }

    /// Creates ConfigMaps, each labelled with its own name.
    pub async fn put(&self, site: &Site, names: &[&str]) {
        for name in names {
            let metadata = json!({"name": name, "labels": {"name": name}});
            site.create(&self.path("configmaps"), &json!({"metadata": metadata, "data": {"on": site.name}})).await;
        }
    }

    /// Spells out `$east`, `$west` and `$ns`.
    pub fn fill(&self, template: &str) -> String {
        template.replace("$east", &self.east.name).replace("$west", &self.west.name).replace("$ns", &self.ns)
    }

    #[track_caller]
    pub fn assert_has(&self, text: &str, template: &str) {
        assert!(text.contains(&self.fill(template)), "{:?} is not in {text:?}", self.fill(template));
    }

    /// Adds a namespaced CRD with printer columns for the given fields of `spec`, and returns its collection's path.
    pub async fn add_crd(&self, site: &Site, columns: &[&str]) -> String {
        let column = |name: &&str| json!({"name": name, "type": "string", "jsonPath": format!(".spec.{name}")});
        let fields: Value =
            columns.iter().map(|&name| (name, json!({"type": "string", "description": "A field."}))).collect();
        let version = json!({
            "name": "v1", "served": true, "storage": true,
            "additionalPrinterColumns": columns.iter().map(column).collect::<Value>(),
            "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}},
        });
        let (group, names) = (format!("{}.example", self.ns), json!({"plural": "widgets", "kind": "Widget"}));
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("widgets.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
        });
        site.apply(&crd.to_string()).await;
        let path = format!("/apis/{group}/v1/namespaces/{}/widgets", self.ns);
        eventually("the CRD to be served", async || expect(site.get(&path).await.code == 200, "not yet")).await;
        path
    }

    pub fn widget(&self, name: &str, spec: Value) -> Value {
        json!({"apiVersion": format!("{}.example/v1", self.ns), "kind": "Widget", "metadata": {"name": name}, "spec": spec})
    }
}

/// A stage with both members registered and a daemon that is ready.
pub struct World {
    pub daemon: Daemon,
    /// The proxy's root, as the hub's admin, whose group `fleet-admins` may do anything on the members.
    pub proxy: Client,
    /// `/clusters/*`.
    pub all: Client,
    stage: Stage,
}

impl World {
    pub async fn start(settings: &[&str]) -> Self {
        Self::on(Stage::new().await, settings).await
    }

    /// For a test that is about a member's Secret, of which a tunnel has none.
    pub async fn start_without_tunnel(settings: &[&str]) -> Self {
        Self::on(Stage { tunnel: None, ..Stage::new().await }, settings).await
    }

    async fn on(stage: Stage, settings: &[&str]) -> Self {
        tokio::join!(stage.register(&stage.east), stage.register(&stage.west));
        let daemon = stage.spawn(settings);
        daemon.ready().await;
        tokio::join!(stage.reason(&stage.east.name, "Connected"), stage.reason(&stage.west.name, "Connected"));
        let proxy = daemon.client(&stage.hub).await;
        Self { daemon, all: proxy.under("/clusters/*"), proxy, stage }
    }

    pub fn one(&self, member: &str) -> Client {
        self.proxy.under(&format!("/clusters/{member}"))
    }

    /// Creates a ClusterView and waits until it is served.
    pub async fn view(&self, name: &str, spec: Value) -> Client {
        let name = format!("{name}-{}", self.ns);
        self.create_own(VIEWS, "ClusterView", &name, spec).await;
        let view = self.proxy.under(&format!("/views/{name}"));
        eventually("the view", async || expect(view.get("/healthz").await.code == 200, "not served")).await;
        view
    }

    /// A user with a certificate from the hub, in the group `team`, who has no rights anywhere.
    pub fn user(&self, name: &str) -> (String, Client) {
        let name = format!("{name}-{}", self.ns);
        let client = self.all.with_certificate(self.hub.ca.client(&name, "team"));
        (name, client)
    }

    /// Lets a hub user use one scope, such as `clusters/*`. Returns the binding's path.
    pub async fn grant(&self, user: &str, scope: &str, verbs: &[&str]) -> String {
        let (resource, name) = scope.split_once('/').unwrap();
        let rule = json!({
            "apiGroups": ["proxy.flagship.dev"], "resources": [format!("{resource}/proxy")],
            "resourceNames": [name], "verbs": verbs,
        });
        self.hub.allow(None, user, rule).await
    }

    /// Lets a user do anything to ConfigMaps in the test's namespace on one member. Returns the binding's path.
    pub async fn allow_config_maps(&self, site: &Site, user: &str) -> String {
        site.allow(Some(&self.ns), user, json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]})).await
    }
}

impl Deref for World {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

pub fn version(object: &Value) -> String {
    text(&object["metadata"]["resourceVersion"])
}

/// `east/web`: a merged object's member and name, without the test's suffix.
pub fn key(object: &Value) -> String {
    let member = text(&object["metadata"]["annotations"]["flagship.dev/cluster"]);
    let (site, suffix) = member.rsplit_once('-').unwrap();
    format!("{site}/{}", text(&object["metadata"]["name"]).replace(&format!("-{suffix}"), ""))
}

/// The sorted [`key`]s of a merged list.
pub fn keys(list: &Value) -> Vec<String> {
    let mut keys: Vec<String> = list["items"].as_array().unwrap().iter().map(key).collect();
    keys.sort();
    keys
}

/// `ADDED east/web`.
pub fn change(event: &Value) -> String {
    assert_ne!(event["type"], "ERROR", "{event}");
    format!("{} {}", text(&event["type"]), key(&event["object"]))
}

/// Stops a daemon so that its Lease is free at once, and starts it again.
pub async fn restart(daemon: &mut Daemon) {
    daemon.signal("TERM");
    daemon.exited().await;
    daemon.restart().await;
}

/// Waits until whatever is created next counts as younger than `object`. Creation times are whole seconds.
pub async fn until_older(object: &Value) {
    let created: jiff::Timestamp = text(&object["metadata"]["creationTimestamp"]).parse().unwrap();
    eventually("the next second", async || expect(testbed::now() > created.as_second(), created)).await;
}

/// Time for something that must not happen to happen. A last resort, as it shows little on a slow machine: use it only
/// where flagship gives no sign of having finished, and after any sign of its having begun.
pub async fn linger() {
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
}

/// Waits until a GET gives this status.
pub async fn until_code(client: &Client, path: &str, code: u16) -> testbed::Reply {
    eventually(&format!("{path} to give {code}"), async || {
        let reply = client.try_send("GET", path, "").await?;
        expect(reply.code == code, &reply).map(|()| reply)
    })
    .await
}
