//! The standard load: 10,000 pods on three real members, with nginx in front of each for comparison.

use std::{path::Path, process::Command, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use testbed::{Ca, Client, Cluster, Daemon, Etcd, Process, eventually, expect, free_port, scratch};

pub const MEMBERS: [&str; 3] = ["east", "north", "west"];
pub const PODS: usize = 10_000;
pub const LIST: &str = "/api/v1/pods";
pub const MEMBER_CLUSTERS: &str = "/apis/flagship.dev/v1alpha1/memberclusters";
/// Who the members see, by every route.
pub const IMPERSONATION: [(&str, &str); 2] = [("impersonate-user", "admin"), ("impersonate-group", "fleet-admins")];
const NAMESPACE: &str = "flagship-system";

const MODULES_RBAC: [&str; 5] = [
    include_str!("../../manifests/components/acr-pull/rbac.yaml"),
    include_str!("../../manifests/components/csr-approver/rbac.yaml"),
    include_str!("../../manifests/components/gardener/rbac.yaml"),
    include_str!("../../manifests/components/importers/rbac.yaml"),
    include_str!("../../manifests/components/token-requestor/rbac.yaml"),
];

pub struct Fleet {
    /// Like flagship, these use the member's token and impersonate, so that the members do equal work for all.
    pub direct: Vec<Client>,
    pub through_nginx: Vec<Client>,
    pub nginx: Process,
    pub hub: Cluster,
    pub members: Vec<Cluster>,
    /// The token that flagship holds for each member.
    pub tokens: Vec<String>,
    pub etcd: Arc<Etcd>,
    daemon_token: String,
}

pub fn flagship() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_flagship"))
}

/// A MemberCluster that is reached only through its agent.
pub fn agent_member(metadata: &Value) -> Value {
    json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": metadata, "spec": {"agent": {}}})
}

/// Waits until a daemon has `count` members that are up.
pub async fn until_up(daemon: &Daemon, count: usize) {
    eventually("every member to be up", async || {
        let metrics = daemon.admin("/metrics", "").await?.1;
        let up = metrics.lines().filter(|line| line.starts_with("flagship_member_up") && line.ends_with(" 1")).count();
        expect(up == count, up)
    })
    .await;
}

/// A token with which flagship may impersonate on `member` and do nothing else, so that it learns no UID.
pub async fn token_without_uid(member: &Cluster) -> String {
    let name = testbed::unique("impersonator");
    member.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": name}})).await;
    let rule = json!({"apiGroups": [""], "resources": ["users", "groups"], "verbs": ["impersonate"]});
    member.allow(None, &format!("system:serviceaccount:default:{name}"), rule).await;
    member.token("default", &name, 86_400).await
}

/// For 2 s after a CRD is established, an API server holds each create of that kind for 2 s. That would slow down whatever
/// is measured first.
pub async fn let_crds_settle() {
    tokio::time::sleep(Duration::from_secs(2)).await;
}

/// Stops a daemon gracefully, so that its Lease is free at once.
pub async fn stop(daemon: Daemon) {
    daemon.signal("TERM");
    daemon.exited().await;
}

impl Fleet {
    pub async fn start(with_pods: bool) -> Self {
        assert!(
            Command::new("nginx").arg("-v").output().is_ok(),
            "the benchmark compares with nginx; install it and put it on PATH"
        );
        eprintln!("Starting a hub and three members...");
        let etcd = Etcd::start();
        let mut members = join_all(MEMBERS.iter().chain(&["hub"]).map(|name| Cluster::start(name, &etcd, &[]))).await;
        let hub = members.pop().unwrap();
        let tokens = join_all(members.iter().map(Cluster::prepare_as_member)).await;
        if with_pods {
            eprintln!("Creating {PODS} pods...");
            join_all(members.iter().enumerate().map(|(index, member)| create_pods(member, index))).await;
        }

        let as_admin =
            |client: Client| IMPERSONATION.iter().fold(client, |client, (name, value)| client.with_header(name, value));
        let direct: Vec<Client> =
            members.iter().zip(&tokens).map(|(member, token)| as_admin(member.with_token(token))).collect();
        let (nginx, through_nginx) = start_nginx(&members, &tokens).await;
        let daemon_token = hub.prepare_as_hub(flagship()).await;
        testbed::argocd::prepare_hub(&hub).await;
        hub.apply(&MODULES_RBAC.join("---\n")).await;
        let fleet = Self { direct, through_nginx, nginx, daemon_token, hub, members, tokens, etcd };
        for ((name, member), token) in MEMBERS.iter().zip(&fleet.direct).zip(&fleet.tokens) {
            fleet.register(name, "real", member, token).await;
        }
        let_crds_settle().await;
        fleet
    }

    pub async fn register(&self, name: &str, kind: &str, server: &Client, token: &str) {
        self.hub.register(NAMESPACE, json!({"name": name, "labels": {"kind": kind}}), server, token).await;
    }

    /// Registers `server` under many names. It must not tell flagship its UID, or they would count as duplicates.
    pub async fn register_many(
        &self,
        names: impl Iterator<Item = String>,
        labels: Value,
        server: &Client,
        token: &str,
    ) {
        let register = async |name| {
            self.hub.register(NAMESPACE, json!({"name": name, "labels": labels}), server, token).await;
        };
        stream::iter(names).for_each_concurrent(4, register).await;
    }

    /// Removes the members of one kind and their Secrets, which a later part's daemon would otherwise serve.
    pub async fn unregister(&self, kind: &str) {
        let path = format!("{MEMBER_CLUSTERS}?labelSelector=kind={kind}");
        for member in self.hub.send("DELETE", &path, &Value::Null).await.ok()["items"].as_array().unwrap() {
            let name = member["metadata"]["name"].as_str().unwrap();
            self.hub.delete(&format!("/api/v1/namespaces/{NAMESPACE}/secrets/{name}")).await;
        }
    }

    pub async fn daemon_with(&self, settings: &[String]) -> Daemon {
        self.daemon_through(self.hub.port, settings).await
    }

    /// A daemon that reaches the hub on `port`, which may be a relay's.
    pub async fn daemon_through(&self, port: u16, settings: &[String]) -> Daemon {
        let more = std::env::var("FLAGSHIP_BENCH_SET").unwrap_or_default();
        let settings: Vec<&str> = settings.iter().map(String::as_str).chain(more.split_whitespace()).collect();
        let daemon =
            Daemon::spawn(flagship(), &self.hub.with_token(&self.daemon_token).with_port(port), NAMESPACE, &settings);
        daemon.ready().await;
        eprintln!("  flagship is process {}", daemon.id());
        daemon
    }

    /// A fresh daemon for the members of one kind, audit log included. It is patient, as they share its two cores.
    pub async fn daemon(&self, kind: &str) -> (Daemon, Client) {
        let daemon = self.daemon_with(&[format!("hub.selector=kind={kind}"), "proxy.member_timeout=60s".into()]).await;
        let client = daemon.client(&self.hub).await;
        (daemon, client)
    }
}

async fn create_pods(member: &Cluster, index: usize) {
    const WRITERS: usize = 4;
    let connection = member.connect().await;
    let write = async |writer: usize| {
        for number in (index..PODS).step_by(MEMBERS.len()).skip(writer).step_by(WRITERS) {
            let created = connection.send("POST", "/api/v1/namespaces/default/pods", pod(number).to_string()).await;
            assert_eq!(created.code, 201, "{created:?}");
        }
    };
    join_all((0..WRITERS).map(write)).await;
}

/// A pod that is about 3.6 kB as the API server returns it, with its managed fields.
pub fn pod(number: usize) -> Value {
    let app = format!("service-{}", number % 50);
    let variable = |index: usize| {
        let value = (number + 1) * (index + 7) * 2_654_435_761;
        json!({"name": format!("SETTING_{index}"), "value": format!("{value:x}")})
    };
    let variables: Vec<Value> = (0..9).map(variable).collect();
    json!({
        "metadata": {
            "name": format!("pod-{number}"),
            "labels": {"app": app, "tier": "backend", "pod-template-hash": format!("{:x}", number * 7919)},
            "annotations": {"prometheus.io/scrape": "true", "example.com/config": r#"{"retries":3,"hosts":["a","b"]}"#},
        },
        "spec": {
            "containers": [{
                "name": "main", "image": format!("registry.example/{app}:1.4.2"), "env": variables,
                "ports": [{"name": "http", "containerPort": 8080}],
                "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
                "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
                "volumeMounts": [{"name": "config", "mountPath": "/etc/config"}],
            }],
            "volumes": [{"name": "config", "configMap": {"name": app}}],
        },
    })
}

/// Starts nginx with TLS on both sides, upstream keep-alive, its access log on, and buffers that do not hold it back.
async fn start_nginx(members: &[Cluster], tokens: &[String]) -> (Process, Vec<Client>) {
    let directory = scratch("nginx");
    let ca = Ca::new("nginx");
    ca.server(&["127.0.0.1"]).write(&directory, "serving");
    let clients: Vec<Client> = members.iter().map(|_| Client::new(free_port(), ca.pem())).collect();
    let server = |((member, token), client): ((&Cluster, &String), &Client)| {
        let (upstream, port) = (member.port, client.port);
        format!(
            "upstream m{port} {{ server 127.0.0.1:{upstream}; keepalive 32; keepalive_requests 1000000; }}
             server {{
                 listen 127.0.0.1:{port} ssl http2;
                 location / {{
                     proxy_pass https://m{port};
                     proxy_set_header Connection '';
                     proxy_set_header Authorization 'Bearer {token}';
                     proxy_set_header Impersonate-User admin;
                     proxy_set_header Impersonate-Group fleet-admins;
                 }}
             }}"
        )
    };
    let temporary: String =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|module| format!("{module}_temp_path tmp;")).concat();
    let config = format!(
        "daemon off; pid nginx.pid; error_log stderr; worker_processes auto; events {{}}
         http {{
             access_log access.log; {temporary} keepalive_requests 1000000;
             ssl_certificate serving.crt; ssl_certificate_key serving.key; ssl_protocols TLSv1.3;
             proxy_ssl_protocols TLSv1.3; proxy_http_version 1.1;
             proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 8 64k;
             http2_chunk_size 16k;
             {}
         }}",
        members.iter().zip(tokens).zip(&clients).map(server).collect::<String>()
    );
    std::fs::write(directory.join("nginx.conf"), config).unwrap();
    let nginx = Process::spawn("nginx", Command::new("nginx").args(["-c", "nginx.conf", "-p"]).arg(&directory));
    eventually("nginx", async || {
        clients[0].try_send("GET", "/version", "").await.and_then(|reply| expect(reply.code == 200, reply))
    })
    .await;
    (nginx, clients)
}
