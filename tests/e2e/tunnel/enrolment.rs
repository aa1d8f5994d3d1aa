//! Tokens, certificates and the CAs behind them.

use testbed::{
    KeyPair,
    grpc::{AuthRequest, Grpc, UNAUTHENTICATED, Wire},
};

use super::*;

const CAS: [&str; 3] = ["principal", "agent", "replica"];

impl Nat {
    async fn ca(&self, purpose: &str) -> Value {
        self.hub.get(&self.path(&format!("secrets/flagship-{purpose}-ca"))).await.ok()
    }

    async fn pair(&self) -> KeyPair {
        let identity = self.identity().await;
        KeyPair { certificate: unbase64(&identity["tls.crt"]), key: unbase64(&identity["tls.key"]) }
    }

    async fn until_login_is_refused(&self, pair: &KeyPair) {
        let client = Client::new(self.replica.port, &unbase64(&self.ca("principal").await["data"]["ca.crt"]));
        let grpc = Grpc(client.with_certificate(pair.clone()), Wire::Http2);
        eventually("a refusal", async || {
            let code = grpc.log_in(AuthRequest::new("mtls", "managed")).await.err().map(|(code, _)| code);
            expect(code == Some(UNAUTHENTICATED), code)
        })
        .await;
    }
}

#[tokio::test]
async fn a_token_works_once_before_it_expires_and_only_with_the_right_hub() {
    let it = Nat::start(&[]).await;
    let other_hub = format!("principal.ca_fingerprint=sha256:{}", "0".repeat(64));
    it.spawn_agent(&[&other_hub]).await.logged("fails verification").await;
    it.give_token("2", "2020-01-01T00:00:00Z").await;
    it.spawn_agent(&[]).await.logged("token has expired").await;

    it.give_token("3", "2999-01-01T00:00:00Z").await;
    let agent = it.agent(&[]).await;
    let shown = shell("openssl x509 -noout -subject -ext extendedKeyUsage", &it.pair().await.certificate)
        .await
        .replace(' ', "");
    it.assert_has(&shown, "subject=CN=$east,O=3333333333333333\n");
    assert!(shown.contains("ClientAuthentication") && !shown.contains("Server"), "{shown}");
    assert!(!(agent.log() + &it.replica.daemon.log()).contains("the-secret"));

    // A token that was rolled back costs it nothing.
    let (token, pair) = (std::fs::read_to_string(&it.token_file).unwrap(), it.pair().await);
    drop(agent);
    std::fs::write(&it.token_file, token.replace(&"3".repeat(16), &"2".repeat(16))).unwrap();
    it.agent(&[]).await.logged("keeping the earlier identity").await;
    assert_eq!(it.pair().await.key, pair.key);
    std::fs::write(&it.token_file, token).unwrap();

    // Another cluster's agent, with a copy of the token.
    it.east.bind(Some("default"), "flagship-agent-identity", "User", AGENT_ACCOUNT).await;
    it.spawn_agent(&["auth.enrolment.namespace=default"]).await.logged("token has been used").await;
}

#[tokio::test]
async fn an_agent_recovers_from_a_crash_in_mid_enrolment_and_renews_unaided() {
    let it = Nat::start(&["principal.agent_certificate_lifetime=9s"]).await;
    drop(it.agent(&[]).await);
    // As if the hub had answered, and the agent had died before storing the answer.
    eventually("the hub's record to match", async || {
        let identity = it.identity().await;
        let key = identity.get("next.key").unwrap_or(&identity["tls.key"]);
        let crashed = json!({"data": {"tls.crt": null, "tls.key": identity["tls.key"], "next.key": key}});
        expect(
            it.east.send("PATCH", &it.path("secrets/flagship-agent-identity"), &crashed).await.code == 200,
            "refused",
        )
    })
    .await;
    std::fs::remove_file(&it.token_file).unwrap();
    let agent = it.agent(&[]).await;
    let first = it.pair().await;
    it.east
        .until(&it.path("secrets/flagship-agent-identity"), |secret| unbase64(&secret["data"]["tls.key"]) != first.key)
        .await;
    it.until_reachable(&it.proxy).await;

    drop(agent);
    it.until_login_is_refused(&it.pair().await).await;
    it.agent(&[]).await;
}

#[tokio::test]
async fn a_restored_hub_has_its_agents_back_and_a_new_member_of_the_same_name_has_not() {
    let mut it = Nat::start(&[]).await;
    let agent = it.agent(&[]).await;
    let (member, pair) = (it.hub.get(&it.member()).await.ok(), it.pair().await);
    let backup = futures::future::join_all(CAS.map(|purpose| it.ca(purpose))).await;
    let restored = |object: &Value| {
        let mut object = object.clone();
        object["metadata"] = json!({"name": object["metadata"]["name"], "labels": object["metadata"]["labels"]});
        object
    };

    it.replica.daemon.signal("KILL");
    it.hub.delete(&it.member()).await;
    for name in ["principal-ca", "agent-ca", "replica-ca", "principal-jwt"] {
        it.hub.delete(&it.path(&format!("secrets/flagship-{name}"))).await;
    }
    it.replica.daemon.exited().await;
    it.replica.daemon.restart().await;
    // Neither leading nor an agent's visit may have it make new CAs.
    it.replica.daemon.until_metric("flagship_leader", Some(1.0)).await;
    it.network.until_dialled().await;
    it.hub.create(MEMBERS, &restored(&member)).await;
    it.replica.daemon.logged("restore it").await;
    // These would conflict if the hub had made new ones.
    for ca in &backup[..2] {
        it.hub.create(&it.path("secrets"), &restored(ca)).await;
    }
    it.until_reachable(&it.proxy).await;

    it.hub.delete(&it.member()).await;
    it.create_own(MEMBERS, "MemberCluster", &it.east.name, json!({"agent": {}})).await;
    it.until_login_is_refused(&pair).await;
    it.give_token("2", "2999-01-01T00:00:00Z").await;
    it.until_login_is_refused(&pair).await;
    it.until_reachable(&it.proxy).await;
    assert!(it.pair().await.key != pair.key && agent.exit_status().is_none());
}

#[tokio::test]
async fn an_agents_certificate_opens_nothing_else_and_each_ca_rotates_in_stages() {
    let it = Nat::start(&[]).await;
    let (mut agent, other) = (it.agent(&[]).await, replica(&it, &[]).await);
    let (forwarding, old) = (other.daemon.client(&it.hub).await, it.pair().await);
    it.one().with_certificate(old.clone()).get("/version").await.failure(401);
    let peer_port = Client::new(it.replica.peer_port, &unbase64(&it.ca("replica").await["data"]["ca.crt"]));
    let route = format!("tunnel/{}", it.east.name);
    let curl = async |pair: &KeyPair| {
        let (directory, mut curl) = (scratch("curl"), std::process::Command::new("curl"));
        let (certificate, key) = pair.write(&directory, "client");
        curl.args([
            "-ks",
            "--http2",
            "--noproxy",
            "*",
            "-H",
            &format!("flagship-route: {route}"),
            &format!("{}/version", peer_port.url()),
        ]);
        curl.arg("--cert").arg(certificate).arg("--key").arg(key);
        Output::of(curl, "").await.out.contains("gitVersion")
    };
    let data = it.ca("replica").await["data"].take();
    let as_replica = testbed::Ca(KeyPair { certificate: unbase64(&data["tls.crt"]), key: unbase64(&data["tls.key"]) });
    assert_eq!([curl(&old).await, curl(&as_replica.client("any", "-")).await], [false, true]);

    for stage in ["trust", "issue", "retire"] {
        for purpose in CAS {
            let (path, before) = (it.path(&format!("secrets/flagship-{purpose}-ca")), it.ca(purpose).await);
            it.hub.patch(&path, &json!({"metadata": {"annotations": {"flagship.dev/rotation": stage}}})).await;
            it.hub.until(&path, |secret| secret["data"] != before["data"]).await;
        }
        let bundle = it.ca("principal").await["data"]["ca.crt"].take();
        let has_learned = |secret: &Value| {
            secret["data"]["ca.crt"] == bundle
                && (stage == "trust") == (unbase64(&secret["data"]["tls.crt"]) == old.certificate)
        };
        it.east.until(&it.path("secrets/flagship-agent-identity"), has_learned).await;
        it.until_reachable(&forwarding).await;
    }
    it.until_login_is_refused(&old).await;
    assert!(!curl(&as_replica.client("any", "-")).await);
    agent.restart().await;
    it.until_reachable(&forwarding).await;
}
