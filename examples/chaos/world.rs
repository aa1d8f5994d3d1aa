//! A hub with two replicas that run every module, the direct member east, and the tunnelled member west.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use testbed::{
    Ca, Client, Cluster, Daemon, Etcd, Relay, Reply,
    azure::{self, Azure},
    base64, free_port,
    grpc::claims,
    proxmox::{self, Proxmox},
    scratch,
    stock_agent::StockAgent,
    unbase64,
};

use crate::{
    history::{COPIED, IDENTITY, Intent, LEASE, PULL_SECRETS, REQUESTED},
    install::{self, NAMESPACE},
    stock,
    truth::Truth,
};

/// How far the members are from the hub.
const ROUND_TRIP: Duration = Duration::from_millis(20);
pub const CLUSTERS: [&str; 3] = ["hub", "east", "west"];
const ENROLMENT_SECRET: &str = "the-secret-of-the-enrolment";
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
omitManagedFields: true
rules:
  - level: RequestResponse
    verbs: [create, update, patch]
    resources: [{resources: [secrets]}, {group: certificates.k8s.io}]
";

/// What faults kill and freeze.
pub struct Processes {
    /// In the order of [`CLUSTERS`].
    pub servers: [Cluster; 3],
    pub replicas: [Daemon; 2],
    pub agent: Daemon,
}

/// What the load, the faults and the watchers share.
pub struct World {
    pub truth: Truth,
    /// In the order of [`CLUSTERS`]. No link that can be cut is in their way.
    pub admins: [Client; 3],
    /// From each replica.
    pub to_hub: [Relay; 2],
    pub to_east: Relay,
    /// From the agent to its own API server.
    pub to_west: Relay,
    /// From the agent to the replicas.
    pub entrance: Relay,
    pub stock_agent: RefCell<StockAgent>,
    pub intent: RefCell<Intent>,
    /// The logs of processes that were killed.
    pub old_logs: RefCell<String>,
    /// Set once a member has restarted or etcd was compacted.
    pub may_expire: Cell<bool>,
    pub audit_log: PathBuf,
    /// The id of each replica's token, as the audit log shows it, and the replica's name.
    pub token_ids: BTreeMap<String, String>,
    issuers: [String; 3],
    /// The replica that the entrance tries first.
    preferred: Cell<usize>,
    serial: Cell<u64>,
    proxies: [Client; 2],
    secrets: Vec<String>,
    azure: Azure,
    _proxmox: Proxmox,
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A request that may meet any fault.
pub async fn attempt(client: &Client, method: &str, path: &str, body: &Value) -> Option<Reply> {
    let sent = client.try_send(method, path, if body.is_null() { String::new() } else { body.to_string() });
    let reply = tokio::time::timeout(Duration::from_secs(2), sent).await.ok()?.ok()?;
    (reply.code < 300).then_some(reply)
}

/// The URL path of a Secret's key in etcd.
pub fn secret_path(key: &str) -> String {
    let [_, _, namespace, name] = key.split('/').collect::<Vec<_>>()[..] else { panic!("{key} is no Secret") };
    format!("/api/v1/namespaces/{namespace}/secrets/{name}")
}

fn module_settings(azure: &Azure, proxmox: &Proxmox, fleet: &Client) -> Vec<String> {
    let (clusters, fleet) = ("{hub: true, selector: role=real}", fleet.kubectl("default").kubeconfig);
    let own = [
        "log.level=info,flagship=debug",
        "members={probe_interval: 1s, probe_timeout: 2s}",
        "proxy.member_timeout=2s",
        "principal={enabled: true, keepalive_interval: 2s, agent_certificate_lifetime: 45s}",
        // Gardener's class, since our requestor stands in for Gardener's too.
        "token_requestor={enabled: true, class: shoot}",
        "token_requestor.namespaces={shoot--my--web: {default_member: east, accounts: [kube-system/*]}}",
        &format!("gardener={{enabled: true, fleet: {{kubeconfig: {fleet:?}}}}}"),
        "importers={enabled: true, argocd: [{namespaces: [imports]}]}",
        &format!("acr_pull.clusters={clusters}"),
        &format!("acr_pull.identities=[{{ids: ['{}'], clusters: {clusters}, namespaces: [chaos]}}]", azure::CLIENT_ID),
        &format!("csr_approver={{enabled: true, deny: true, clusters: {clusters}}}"),
        &format!("csr_approver.proxmox={}", proxmox.config(true)),
    ];
    [own.map(str::to_owned).into(), azure.settings()].concat()
}

/// Returns the agent's settings.
async fn enrol(hub: &Cluster, truth: &Truth, entrance: &Relay) -> Vec<String> {
    let (id, token_file) = ("1".repeat(16), scratch("token").join("token"));
    std::fs::write(&token_file, format!("west.{id}.{ENROLMENT_SECRET}")).unwrap();
    let enrolment =
        json!({"id": id, "tokenHash": sha256(ENROLMENT_SECRET.as_bytes()), "expires": "2999-01-01T00:00:00Z"});
    let member = json!({
        "apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": {"name": "west", "labels": {"role": "real"}},
        "spec": {"agent": {"mode": "managed"}},
    });
    hub.create("/apis/flagship.dev/v1alpha1/memberclusters", &member).await;
    let ca = truth.until("hub/secrets/flagship-system/flagship-principal-ca", |_| true).await;
    let path = "/apis/flagship.dev/v1alpha1/memberclusters/west";
    hub.patch(path, &json!({"spec": {"agent": {"enrolment": enrolment}}})).await;
    let der = pem::parse(unbase64(&ca.object["data"]["tls.crt"])).unwrap();
    let fingerprint = sha256(x509_parser::parse_x509_certificate(der.contents()).unwrap().1.public_key().raw);
    vec![
        format!("principal={{url: 'https://127.0.0.1:{}', ca_fingerprint: 'sha256:{fingerprint}'}}", entrance.port),
        format!("auth.enrolment.token_file={}", token_file.display()),
        "principal.keepalive_interval=1s".into(),
        "log.level=info,flagship=debug".into(),
        "tunnel.enabled=true".into(),
    ]
}

impl World {
    pub async fn start(flagship: &Path, lease_duration: &str) -> (Self, Processes) {
        let (etcd, audit) = (Etcd::start(), scratch("audit"));
        std::fs::write(audit.join("policy"), AUDIT_POLICY).unwrap();
        let start = async |name: &str, own: &[&str]| {
            let prefix = format!("--etcd-prefix=/{name}");
            let common = [&*prefix, "--storage-media-type=application/json", "--etcd-compaction-interval=0"];
            Cluster::start(name, &etcd, &[&common, own].concat()).await
        };
        let policy = format!("--audit-policy-file={}/policy", audit.display());
        let log = format!("--audit-log-path={}/log", audit.display());
        let audited = [&*policy, &log, "--audit-log-maxsize=100000"];
        // A watch cache would hide compaction.
        let (hub, east, west) =
            tokio::join!(start("hub", &audited), start("east", &[]), start("west", &["--watch-cache=false"]));
        let truth = Truth::record(&etcd).await;
        let ((), east_token, agent_token) =
            tokio::join!(install::hub(&hub, flagship), install::east(&east), install::west(&west));

        let (azure, proxmox) = tokio::join!(Azure::start(), Proxmox::start());
        azure.state().lifetime = 8;
        proxmox.add("a", "ip=10.0.0.5/24", json!({}));
        proxmox.add("b", "ip=10.0.0.6/24", json!({}));
        let (to_east, to_west) = (Relay::distant(east.port, ROUND_TRIP).await, Relay::to(west.port).await);
        let (to_hub, ports) = ([Relay::to(hub.port).await, Relay::to(hub.port).await], [free_port(), free_port()]);
        let entrance = Relay::distant(ports[0], ROUND_TRIP).await;
        entrance.also(ports[1]);
        let relayed_east = east.with_port(to_east.port);
        hub.register(NAMESPACE, json!({"name": "east", "labels": {"role": "real"}}), &relayed_east, &east_token).await;

        let tokens = [hub.token(NAMESPACE, "flagship", 86_400).await, hub.token(NAMESPACE, "flagship", 86_400).await];
        let modules = module_settings(&azure, &proxmox, &relayed_east);
        let stock_ca = Ca::new("stock agents");
        let (stock_ca_file, _) = stock_ca.0.write(&scratch("stock"), "ca");
        let replicas = [0, 1].map(|index| {
            let own = [
                format!("HOSTNAME=replica-{index}"),
                format!("runtime.threads={}", index + 1),
                format!("leader_election.lease_duration={lease_duration}"),
                format!("principal.listen=127.0.0.1:{}", ports[index]),
                format!("principal.tls.client_ca_file={}", stock_ca_file.display()),
                format!("principal.peer_listen=127.0.0.1:{}", free_port()),
            ];
            let way = hub.with_port(to_hub[index].port).with_token(&tokens[index]);
            Daemon::spawn(flagship, &way, NAMESPACE, &[&modules[..], &own].concat())
        });
        tokio::join!(replicas[0].ready(), replicas[1].ready());
        let settings = enrol(&hub, &truth, &entrance).await;
        let agent = Daemon::agent(flagship, &west.with_port(to_west.port).with_token(&agent_token), &settings);
        agent.ready().await;
        let stock_agent = stock::start(&hub, &east, &truth, &stock_ca, entrance.port).await;
        install::work(&hub, &east, &west).await;
        for key in REQUESTED.into_iter().chain(PULL_SECRETS).chain(COPIED.map(|it| it.1)).chain([IDENTITY]) {
            truth.until(key, |secret| secret.credential.is_some()).await;
        }

        let servers = [hub, east, west];
        let token_id = |index: usize| format!("JTI={}", claims(&tokens[index])["jti"].as_str().unwrap());
        let fixed = [agent_token, ENROLMENT_SECRET.to_owned(), proxmox::TOKEN.to_owned()];
        let world = Self {
            admins: servers.each_ref().map(|server| server.under("")),
            issuers: servers.each_ref().map(|server| server.issuer.clone()),
            proxies: [replicas[0].client(&servers[0]).await, replicas[1].client(&servers[0]).await],
            token_ids: (0..2).map(|index| (token_id(index), format!("replica-{index}"))).collect(),
            secrets: servers.iter().map(|server| server.admin_token.clone()).chain(tokens).chain(fixed).collect(),
            audit_log: audit.join("log"),
            stock_agent: stock_agent.into(),
            intent: RefCell::default(),
            old_logs: RefCell::default(),
            may_expire: Cell::new(false),
            preferred: Cell::new(0),
            serial: Cell::new(0),
            _proxmox: proxmox,
            truth,
            to_hub,
            to_east,
            to_west,
            entrance,
            azure,
        };
        (world, Processes { servers, replicas, agent })
    }

    /// Greater with every call.
    pub fn serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    /// A replica's proxy, for a caller who keeps up with its CA.
    pub fn proxy(&self, replica: usize, scope: &str) -> Client {
        let mut client = self.proxies[replica % 2].under(scope);
        let ca = self.truth.get("hub/secrets/flagship-system/flagship-proxy-ca").unwrap();
        client.ca = unbase64(&ca.object["data"]["ca.crt"]);
        client
    }

    pub fn leader(&self) -> Option<usize> {
        self.truth.get(LEASE)?.text("/spec/holderIdentity").strip_prefix("replica-")?[..1].parse().ok()
    }

    /// Sends the agent's next connections to this replica.
    pub fn prefer(&self, replica: usize) {
        if self.preferred.replace(replica) != replica {
            self.entrance.rotate();
        }
    }

    /// The credentials that are in no Secret.
    pub fn secrets(&self) -> Vec<String> {
        let secrets = self.secrets.iter().cloned().chain(self.azure.tokens());
        secrets.flat_map(|secret| [base64(&secret), secret]).collect()
    }

    /// Shows each stored token to its issuer, and takes each way to each member.
    pub async fn probe(&self) -> Vec<(String, bool)> {
        let mut probes = Vec::new();
        for key in REQUESTED.into_iter().chain(PULL_SECRETS).chain(COPIED.map(|it| it.1)) {
            let works = match self.truth.get(key).as_ref().and_then(|secret| secret.token()) {
                Some(token) => self.works(token).await,
                None => false,
            };
            probes.push((format!("the token in {key}"), works));
        }
        for (replica, member) in [(0, "east"), (0, "west"), (1, "east"), (1, "west")] {
            let proxy = self.proxy(replica, &format!("/clusters/{member}"));
            let works = attempt(&proxy, "GET", "/api/v1/namespaces/chaos", &Value::Null).await.is_some();
            probes.push((format!("the way from replica-{replica} to {member}"), works));
        }
        probes
    }

    async fn works(&self, token: &str) -> bool {
        let (claims, review) = (claims(token), "/apis/authentication.k8s.io/v1/selfsubjectreviews");
        match self.issuers.iter().position(|issuer| claims["iss"] == **issuer) {
            Some(index) => attempt(&self.admins[index].with_token(token), "POST", review, &json!({})).await.is_some(),
            None => claims["exp"].as_i64() > Some(testbed::now()) && self.azure.tokens().iter().any(|it| it == token),
        }
    }
}
