//! Agents that have no MemberCluster when they first log in.

use testbed::{Client, azure::jwt, free_port};

use super::*;
use crate::world::until_code;

impl Fleet {
    /// The gRPC code of one login.
    async fn log_in(&self, name: &str, mode: &str) -> u32 {
        let login = Grpc(self.link.client(name), Wire::Http2).log_in(AuthRequest::new("mtls", mode)).await;
        login.map_or_else(|(code, _)| code, |_| 0)
    }
}

#[tokio::test]
async fn an_agent_of_upstreams_secret_keeps_its_own_mode_and_is_reached_from_every_replica() {
    let (fleet, port) = (Fleet::start("managed", &[]).await, free_port());
    let tls = "tls: {cert_file: $files/serving.crt, key_file: $files/serving.key}";
    let listen =
        format!("principal.resource_proxy={{listen: '127.0.0.1:{port}', client_ca_file: $files/ca.crt, {tls}}}");
    let _front = fleet.replica(&[&listen]).await;
    let name = fleet.fill("legacy-$ns");
    let token = jwt(&json!({"sub": name}));
    let labels = json!({"argocd.argoproj.io/secret-type": "cluster", "argocd-agent.argoproj-labs.io/agent-name": name});
    let data = json!({"name": name, "config": json!({"bearerToken": token}).to_string()});
    let secret = json!({"metadata": {"name": "legacy", "labels": labels}, "stringData": data});
    fleet.hub.create(&fleet.in_argo("secrets"), &secret).await;

    let _call = fleet.subscribe(&name, "autonomous").await;
    assert_eq!(fleet.log_in(&name, "managed").await, 7);

    // Upstream's self-registered Secrets share one certificate, and the token names the agent.
    let shared = fleet.link.client("shared").with_port(port);
    let with_token = |client: &Client, token: &str| client.with_header("authorization", &format!("Bearer {token}"));
    let (argo, list) = (with_token(&shared, &token), fleet.path("configmaps"));
    // Only the agent's session refuses a list.
    until_code(&argo, &list, 403).await;
    with_token(&shared, &jwt(&json!({"sub": name, "jti": "forged"}))).get(&list).await.failure(401);
    with_token(&shared.anonymous(), &token).get(&list).await.failure(401);

    fleet.daemon.signal("KILL");
    let is_gone = |secret: &Value| {
        secret["metadata"]["annotations"]["flagship.dev/agent-status"]
            .as_str()
            .unwrap()
            .contains(r#""connected":false"#)
    };
    fleet.hub.until(&fleet.in_argo("secrets/legacy"), is_gone).await;
}

#[tokio::test]
async fn an_agent_registers_itself_only_under_a_free_name_that_the_config_allows() {
    let mut fleet = Fleet::start("managed", &[]).await;
    let [new, taken, other] = ["edge-new-$ns", "edge-taken-$ns", "other-$ns"].map(|name| fleet.fill(name));
    assert_eq!(fleet.log_in(&new, "autonomous").await, 16);

    fleet.hub.apply(include_str!("../../../manifests/components/self-registration/rbac.yaml")).await;
    fleet.create_own(MEMBERS, "MemberCluster", &taken, json!({"secretRef": {"name": "none"}})).await;
    let labels = fleet.hub.get(&fleet.member()).await.ok()["metadata"]["labels"].take();
    let setting = format!("principal.self_registration={{enabled: true, names: ['edge-*'], labels: {labels}}}");
    fleet.daemon.signal("KILL");
    fleet.link.port = free_port();
    fleet.daemon = principal(&fleet, &fleet.link, &[&setting]).await;

    let _call = fleet.subscribe(&new, "autonomous").await;
    let member = fleet.hub.until(&format!("{MEMBERS}/{new}"), |it| it["status"]["agent"]["connected"] == true).await;
    assert_eq!(member["spec"]["agent"], json!({"mode": "autonomous"}));
    assert_eq!(fleet.log_in(&new, "managed").await, 7);
    assert_eq!([fleet.log_in(&taken, "managed").await, fleet.log_in(&other, "managed").await], [16, 16]);
    assert!(fleet.hub.get(&format!("{MEMBERS}/{taken}")).await.ok()["spec"]["agent"].is_null());
    let labels = json!({"argocd.argoproj.io/secret-type": "cluster"});
    let secret = json!({"metadata": {"name": "plain", "labels": labels}, "stringData": {"name": "edge-plain"}});
    fleet.hub.create(&fleet.in_argo("secrets"), &secret).await;
    fleet.pass_sentinel_agent().await;
    assert_eq!(fleet.log_in("edge-plain", "managed").await, 16);
    let stranger = Grpc(fleet.link.client("edge-unproven").anonymous(), Wire::Http2);
    assert_eq!(stranger.log_in(AuthRequest::new("mtls", "managed")).await.unwrap_err().0, 16);
    assert_eq!(fleet.hub.get(&format!("{MEMBERS}/edge-unproven")).await.code, 404);
}
