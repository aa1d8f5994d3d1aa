//! Members that can only dial out. `make test-tunnel` also runs the proxy's and the reconcilers' suites through one.

mod enrolment;
mod replicas;

use std::{
    ops::Deref,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use serde_json::{Value, json};
use testbed::{Client, Daemon, FakeMember, FakeReply, Output, Relay, eventually, expect, free_port, scratch, unbase64};

use crate::{
    argocd::{AGENT_ACCOUNT, agent_tokens},
    world::{MEMBERS, Stage, change, flagship, keys, linger, until_code, version},
};

/// How far the agent is from the hub.
const ROUND_TRIP: Duration = Duration::from_millis(20);

/// A replica with its own CAs.
struct Replica {
    daemon: Daemon,
    port: u16,
    peer_port: u16,
}

/// A hub without Argo CD, where `$west` is a direct member and `$east` has been given an enrolment token.
struct Nat {
    replica: Replica,
    /// Between the agent and the replicas.
    network: Relay,
    token_file: PathBuf,
    fingerprint: String,
    /// The proxy's root, as the hub's admin.
    proxy: Client,
    stage: Stage,
}

impl Deref for Nat {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

async fn replica(stage: &Stage, settings: &[&str]) -> Replica {
    let (port, peer_port) = (free_port(), free_port());
    let own = format!(
        "principal={{enabled: true, argocd_enabled: false, listen: '127.0.0.1:{port}', peer_listen: '127.0.0.1:{peer_port}'}}"
    );
    let daemon = stage.spawn(&[&[&*own, "leader_election.lease_duration=4s"], settings].concat());
    daemon.ready().await;
    Replica { daemon, port, peer_port }
}

async fn shell(script: &str, input: &str) -> String {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script]);
    Output::of(command, input).await.stdout()
}

async fn sha256(text: &str) -> String {
    shell("sha256sum", text).await[..64].to_owned()
}

impl Nat {
    async fn start(settings: &[&str]) -> Self {
        let (stage, _) = tokio::join!(Stage::new(), agent_tokens());
        stage.east.bind(Some(&stage.ns), "flagship-agent-identity", "User", AGENT_ACCOUNT).await;
        stage.register(&stage.west).await;
        stage.create_own(MEMBERS, "MemberCluster", &stage.east.name, json!({"agent": {}})).await;
        let replica = replica(&stage, settings).await;
        let ca = stage.hub.until(&stage.path("secrets/flagship-principal-ca"), |_| true).await;
        let digest = "openssl x509 -noout -pubkey | openssl pkey -pubin -outform der | sha256sum";
        let it = Self {
            fingerprint: format!("sha256:{}", &shell(digest, &unbase64(&ca["data"]["tls.crt"])).await[..64]),
            network: Relay::distant(replica.port, ROUND_TRIP).await,
            token_file: scratch("token").join("token"),
            proxy: replica.daemon.client(&stage.hub).await,
            replica,
            stage,
        };
        it.give_token("1", "2999-01-01T00:00:00Z").await;
        it
    }

    async fn give_token(&self, digit: &str, expires: &str) {
        let (id, secret) = (digit.repeat(16), format!("the-secret-{digit}"));
        let enrolment = json!({"id": id, "tokenHash": sha256(&secret).await, "expires": expires, "keyHash": null});
        self.hub.patch(&self.member(), &json!({"spec": {"agent": {"enrolment": enrolment}}})).await;
        std::fs::write(&self.token_file, format!("\u{feff}{}.{id}.{secret}\r\n", self.east.name)).unwrap();
    }

    fn member(&self) -> String {
        format!("{MEMBERS}/{}", self.east.name)
    }

    async fn spawn_agent(&self, settings: &[&str]) -> Daemon {
        let own = [
            format!(
                "principal={{url: 'https://127.0.0.1:{}', ca_fingerprint: '{}'}}",
                self.network.port, self.fingerprint
            ),
            format!("auth.enrolment={{token_file: {:?}, namespace: {}}}", self.token_file, self.ns),
        ];
        let all = [&[&*own[0], &own[1], "argocd.enabled=false", "tunnel.enabled=true"], settings].concat();
        Daemon::agent(flagship(), &self.east.relayed().with_token(&agent_tokens().await.0), &all)
    }

    async fn agent(&self, settings: &[&str]) -> Daemon {
        let agent = self.spawn_agent(settings).await;
        agent.ready().await;
        self.until_reachable(&self.proxy).await;
        self.reason(&self.east.name, "Connected").await;
        agent
    }

    fn one(&self) -> Client {
        self.proxy.under(&format!("/clusters/{}", self.east.name))
    }

    async fn until_reachable(&self, proxy: &Client) {
        until_code(&proxy.under(&format!("/clusters/{}", self.east.name)), "/version", 200).await;
    }

    async fn identity(&self) -> Value {
        self.east.get(&self.path("secrets/flagship-agent-identity")).await.ok()["data"].take()
    }
}

#[tokio::test]
async fn a_member_that_dials_out_is_read_as_the_caller_with_no_credential_on_the_hub() {
    let it = Nat::start(&[]).await;
    let (all, path) = (it.proxy.under("/clusters/*"), it.path("configmaps"));
    tokio::join!(it.put(&it.east, &["a"]), it.put(&it.west, &["b"]), it.reason(&it.west.name, "Connected"));
    let before = all.get(&path).await;
    assert_eq!(
        (keys(&before.ok()), before.warnings()),
        (vec!["west/b".to_owned()], String::new()),
        "it is in no view yet"
    );

    let _agent = it.agent(&[]).await;
    let list = all.until(&path, |list| keys(list) == ["east/a", "west/b"]).await;
    let status = it.hub.get(&it.member()).await.ok()["status"].take();
    assert!(status["agent"]["tunnel"] == true && status["kubernetesVersion"].is_string(), "{status}");
    let secrets = it.hub.get(&it.path("secrets")).await.ok().to_string();
    assert!(!secrets.contains(&it.east.name), "the hub has a Secret for it");

    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let sly = it.one().with_header("flagship-ca", "true").with_header("flagship-upgrade", "websocket");
    let seen = sly.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &review).await;
    assert_eq!(seen["status"]["userInfo"]["username"], "admin");

    let mut events = all.watch(&format!("{path}?watch=1&resourceVersion={}", version(&list))).await;
    it.network.cut();
    it.reason(&it.east.name, "AgentDisconnected").await;
    it.assert_has(&it.one().get(&path).await.failure(503), "member \"$east\": its agent is not connected");
    it.assert_has(&all.get(&path).await.warnings(), "$east");
    it.put(&it.east, &["meanwhile"]).await;
    it.network.restore();
    assert_eq!(change(&events.next_change().await), "ADDED east/meanwhile");
}

#[tokio::test]
async fn large_replies_and_writes_pass_whole_over_a_long_and_narrow_line() {
    let it = Nat::start(&[]).await;
    it.network.set_line(Duration::from_millis(100), Some(4_000_000));
    let _agent = it.agent(&[]).await;
    let mut random = fastrand::Rng::with_seed(1);
    let texts: Vec<String> = (0..8).map(|_| (0..900_000).map(|_| random.alphanumeric()).collect()).collect();
    let (one, path) = (it.one(), it.path("configmaps"));
    for (number, text) in texts.iter().enumerate() {
        one.create(&path, &json!({"metadata": {"name": number.to_string()}, "data": {"a": text}})).await;
    }
    let paged = it.proxy.under("/clusters/*").kubectl(&it.ns);
    let (whole, paged) =
        tokio::join!(one.get(&path), paged.run("get cm --chunk-size 3 -o jsonpath={.items[*].data.a}"));
    assert!(whole.ok()["items"].as_array().unwrap().iter().map(|item| &item["data"]["a"]).eq(&texts));
    assert!(paged.stdout() == texts.join(" "));
}

/// Counts the replies that are still being produced.
struct Producing(Arc<AtomicUsize>);

impl Drop for Producing {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[tokio::test]
async fn unread_replies_delay_nothing_and_are_cancelled_one_by_one() {
    let (stage, link, _) = (Stage::new().await, testbed::argocd::Link::default(), agent_tokens().await);
    let (open, sent) = (Arc::<AtomicUsize>::default(), Arc::<AtomicUsize>::default());
    let (counted, summed) = (open.clone(), sent.clone());
    let member = FakeMember::start("h2", move |request| {
        if request.uri.path() != "/endless" {
            return FakeReply::new(200, "{}").with_header("flagship-failure", "NoTunnel");
        }
        counted.fetch_add(1, Relaxed);
        let (producing, summed) = (Producing(counted.clone()), summed.clone());
        let chunk = move || {
            let _until_the_reply_is_dropped = &producing;
            summed.fetch_add(1, Relaxed);
            Ok(Bytes::from(vec![0; 1 << 16]))
        };
        FakeReply::streaming(200, futures::stream::repeat_with(chunk))
    })
    .await;
    stage.create_own(MEMBERS, "MemberCluster", &stage.east.name, json!({"agent": {}})).await;
    let daemon = stage.lead(&[link.principal_settings(), vec!["principal.argocd_enabled=false".into()]].concat()).await;
    // Argo CD sync is on, but neither end can do it.
    let settings = [link.agent_settings(&stage.east.name, link.port), vec!["tunnel.enabled=true".into()]].concat();
    let _agent = Daemon::agent(flagship(), &member.client.with_token("the-agents-token"), &settings);
    let one = daemon.client(&stage.hub).await.under(&format!("/clusters/{}", stage.east.name));
    until_code(&one, "/small", 200).await;

    let mut unread =
        futures::future::join_all((0..6).map(async |_| one.open("GET", "/endless", "").await.unwrap())).await;
    eventually("every buffer to be full", async || {
        let before = sent.load(Relaxed);
        linger().await;
        expect(sent.load(Relaxed) == before, before)
    })
    .await;
    assert!(sent.load(Relaxed) << 16 < 6 * (16 << 20), "{} chunks are held somewhere", sent.load(Relaxed));
    assert_eq!(one.get("/small").await.code, 200);
    unread.truncate(2);
    eventually("four to be cancelled", async || expect(open.load(Relaxed) == 2, &open)).await;

    let request = member.requests().into_iter().rfind(|it| it.uri.path() == "/small").unwrap();
    let tokens: Vec<_> = request.headers.get_all("authorization").iter().collect();
    assert_eq!(
        (&tokens[..], &request.headers["impersonate-user"]),
        (&[&"Bearer the-agents-token".parse().unwrap()][..], &"admin".parse().unwrap())
    );
}

#[tokio::test]
async fn the_agent_honours_proxy_variables_and_tunnels_over_websocket_too() {
    // 0.0.0.0 leads to this machine without being a loopback address, which would never be proxied.
    let it = Nat::start(&["principal.public_url=https://0.0.0.0", "principal.websocket=true"]).await;
    let proxy = Relay::connect_proxy().await;
    let (via, url) = (
        format!("HTTPS_PROXY=http://user:secret@127.0.0.1:{}", proxy.port),
        format!("principal.url=https://0.0.0.0:{}", it.network.port),
    );
    drop(it.agent(&[&via, &url, "NO_PROXY=0.0.0.0"]).await);
    assert_eq!(proxy.connections(), 0);

    it.reason(&it.east.name, "AgentDisconnected").await;
    let agent = it.agent(&[&via, &url, "principal.websocket=true"]).await;
    assert!(proxy.connections() > 0 && !agent.log().contains("secret"));
    it.put(&it.east, &["a"]).await;
    assert_eq!(it.one().get(&it.path("configmaps/a")).await.code, 200);
}
