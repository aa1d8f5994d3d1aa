//! Logging in, and tokens.

use futures::future::join_all;
use serde_json::json;
use testbed::{
    Ca, Client,
    argocd::Link,
    base64, eventually, expect,
    grpc::{PERMISSION_DENIED, RESOURCE_EXHAUSTED, Text, Tokens, UNAUTHENTICATED, UNAVAILABLE, claims},
};

use super::*;

const REFRESH_TOKEN: &str = "/authapi.Authentication/RefreshToken";

/// The code with which a call that needs a token ends.
async fn ping(grpc: &Grpc, token: &str) -> u32 {
    grpc.unary::<()>("/eventstreamapi.EventStream/Ping", token, ()).await.map_or_else(|(code, _)| code, |()| 0)
}

async fn login_code(client: Client, request: AuthRequest) -> u32 {
    Grpc(client, Wire::Http2).log_in(request).await.map_or_else(|(code, _)| code, |_| 0)
}

async fn until_code(code: u32, attempt: impl AsyncFn() -> u32) {
    eventually(&format!("code {code}"), async || {
        let seen = attempt().await;
        expect(seen == code, seen)
    })
    .await;
}

fn mtls() -> AuthRequest {
    AuthRequest::new("mtls", "managed")
}

#[tokio::test]
async fn a_certificate_admits_a_declared_agent_in_its_mode_at_any_version() {
    let fleet = Fleet::start("managed", &[]).await;
    let (name, agent) = (&fleet.east.name, fleet.link.client(&fleet.east.name));
    for version in ["", "0.5.0", "99.9.9-unreleased"] {
        assert_eq!(login_code(agent.clone(), AuthRequest { version: version.into(), ..mtls() }).await, 0);
    }
    assert_eq!(login_code(agent.clone(), AuthRequest::new("mtls", "autonomous")).await, PERMISSION_DENIED);
    assert_eq!(login_code(agent.clone(), AuthRequest::new("header", "managed")).await, UNAUTHENTICATED);
    // Declared, but its namespace is the one that holds everybody's Secrets.
    fleet.create_own(MEMBERS, "MemberCluster", &fleet.fill("argo-$ns"), json!({"agent": {}})).await;
    for stranger in [
        agent.anonymous(),
        agent.with_certificate(Ca::new("other").client(name, "agents")),
        agent.with_certificate(fleet.link.ca.expired_client(name, "agents")),
        agent.with_certificate(fleet.link.ca.client("undeclared", &format!("CN={name}"))),
        fleet.link.client(&fleet.fill("argo-$ns")),
    ] {
        assert_eq!(login_code(stranger, mtls()).await, UNAUTHENTICATED);
    }

    let revoked = fleet.link.ca.client(name, "agents");
    let grpc = Grpc(agent.with_certificate(revoked.clone()), Wire::Http2);
    let mut call = grpc.call(SUBSCRIBE, &grpc.log_in(mtls()).await.unwrap().access);
    call.next().await.unwrap();
    let blocklist = json!({"metadata": {"name": "argocd-agent-tls-blocklist"}, "data": {revoked.fingerprint(): ""}});
    fleet.hub.create(&fleet.in_argo("configmaps"), &blocklist).await;
    assert_eq!(call.ending().await.0, UNAVAILABLE);
    assert_eq!((login_code(grpc.0, mtls()).await, login_code(agent, mtls()).await), (UNAUTHENTICATED, 0));
}

#[tokio::test]
async fn the_blocklist_holds_without_argo_cd() {
    let fleet = Fleet::start("managed", &["principal.argocd_enabled=false"]).await;
    let revoked = fleet.link.ca.client(&fleet.east.name, "agents");
    let grpc = Grpc(
        fleet.link.client("").with_certificate(revoked.clone()).with_header("flagship-tunnel", "true"),
        Wire::Http2,
    );
    let call = grpc.call(SUBSCRIBE, &grpc.log_in(mtls()).await.unwrap().access);
    fleet.until_connected(true).await;
    let blocklist = json!({"metadata": {"name": "argocd-agent-tls-blocklist"}, "data": {revoked.fingerprint(): ""}});
    fleet.hub.create(&fleet.in_argo("configmaps"), &blocklist).await;
    assert_eq!(call.ending().await.0, UNAVAILABLE);
    assert_eq!(login_code(grpc.0, mtls()).await, UNAUTHENTICATED);
    assert_eq!(login_code(fleet.link.client(&fleet.east.name), mtls()).await, 0);
}

#[tokio::test]
async fn the_name_may_come_from_the_subject_or_a_uri_and_must_match_the_token_if_asked() {
    for (field, pattern) in [("subject", "^O=agents,CN=([^,]+)$"), ("uri", "^spiffe://fleet/(.+)$")] {
        let settings =
            [format!("principal.auth.certificate_field={field}"), format!("principal.auth.pattern={pattern}")];
        let fleet =
            Fleet::start("managed", &[&settings[0], &settings[1], "principal.tls.match_client_certificate=true"]).await;
        let holding = |name: &str| match field {
            "uri" => Grpc(
                fleet
                    .link
                    .client("")
                    .with_certificate(fleet.link.ca.client_with_uri(&format!("spiffe://fleet/{name}"))),
                Wire::Http2,
            ),
            _ => Grpc(fleet.link.client(name), Wire::Http2),
        };
        let token = holding(&fleet.east.name).log_in(mtls()).await.unwrap().access;
        assert_eq!(
            (ping(&holding(&fleet.east.name), &token).await, ping(&holding("other"), &token).await),
            (0, UNAUTHENTICATED)
        );
    }
}

#[tokio::test]
async fn tokens_have_upstreams_claims_keep_to_their_purpose_and_die_with_the_agent() {
    let fleet = Fleet::start("managed", &[]).await;
    let grpc = Grpc(fleet.link.client(&fleet.east.name), Wire::Http2);
    let Tokens { access, refresh, principal_namespace } = grpc.log_in(mtls()).await.unwrap();
    assert_eq!(principal_namespace, fleet.fill("argo-$ns"));
    for (token, audience, seconds) in
        [(&access, "argocd-agent-server-access", 300), (&refresh, "argocd-agent-server-refresh", 86_400)]
    {
        let claims = claims(token);
        assert_eq!(
            (&claims["aud"], &claims["sub"]),
            (&json!([audience]), &json!(fleet.fill(r#"{"clientID":"$east","mode":"managed"}"#)))
        );
        assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), seconds);
    }
    let renew = async |token: &str| grpc.unary::<Tokens>(REFRESH_TOKEN, "", Text { text: token.into() }).await;
    let renewed = renew(&refresh).await.unwrap();
    assert!(renewed.refresh.is_empty() && ping(&grpc, &renewed.access).await == 0);
    assert_eq!(renew(&access).await.unwrap_err().0, UNAUTHENTICATED);
    let unsigned = format!("{}.{}.", base64(r#"{"alg":"none"} "#), access.split('.').nth(1).unwrap());
    for wrong in [&refresh, "", &unsigned, &access[..access.len() - 2]] {
        assert_eq!(grpc.call(SUBSCRIBE, wrong).ending().await.0, UNAUTHENTICATED);
    }

    let secret = fleet.path("secrets/flagship-principal-jwt");
    let old_key = fleet.hub.get(&secret).await.ok()["data"]["current"].take();
    fleet.hub.patch(&secret, &json!({"data": {"previous": old_key, "current": null}})).await;
    fleet.hub.until(&secret, |secret| secret["data"]["current"].is_string()).await;
    until_code(0, async || ping(&grpc, &access).await).await;
    let fresh = grpc.log_in(mtls()).await.unwrap();
    fleet.hub.patch(&secret, &json!({"data": {"previous": null}})).await;
    until_code(UNAUTHENTICATED, async || ping(&grpc, &access).await).await;

    let mut call = grpc.call(SUBSCRIBE, &fresh.access);
    call.next().await.unwrap();
    fleet.hub.delete(&fleet.member()).await;
    assert_eq!(call.ending().await.0, UNAVAILABLE);
    fleet.create_own(MEMBERS, "MemberCluster", &fleet.east.name, json!({"agent": {}})).await;
    until_code(0, async || login_code(grpc.0.clone(), mtls()).await).await;
    assert_eq!(
        (ping(&grpc, &fresh.access).await, renew(&fresh.refresh).await.unwrap_err().0),
        (UNAUTHENTICATED, UNAUTHENTICATED)
    );
    assert!(!fleet.daemon.log().contains(&access));
}

#[tokio::test]
async fn upstreams_cluster_secret_admits_in_the_configured_mode_and_ours_admits_nobody() {
    let fleet = Fleet::start("managed", &["principal.cluster_secret_mode=autonomous"]).await;
    let secret = |name: &str, managed_by: &str| {
        let labels = json!({"argocd.argoproj.io/secret-type": "cluster", "argocd-agent.argoproj-labs.io/agent-name": name, "app.kubernetes.io/managed-by": managed_by});
        json!({"metadata": {"name": format!("cluster-{name}"), "labels": labels}, "stringData": {"name": name}})
    };
    let (legacy, autonomous) = (fleet.fill("legacy-$ns"), || AuthRequest::new("mtls", "autonomous"));
    fleet.hub.create(&fleet.in_argo("secrets"), &secret("leftover", "flagship")).await;
    fleet.hub.create(&fleet.in_argo("secrets"), &secret(&legacy, "argocd-agentctl")).await;
    let call = fleet.subscribe(&legacy, "autonomous").await;
    assert_eq!(login_code(fleet.link.client(&legacy), mtls()).await, PERMISSION_DENIED);
    assert_eq!(login_code(fleet.link.client("leftover"), autonomous()).await, UNAUTHENTICATED);
    fleet.hub.delete(&fleet.in_argo(&format!("secrets/cluster-{legacy}"))).await;
    assert_eq!(call.ending().await.0, UNAVAILABLE);

    let unlabelled = json!({"metadata": {"name": fleet.fill("cluster-plain-$ns")}});
    for (name, foreign) in [(legacy.clone(), secret(&legacy, "somebody")), (fleet.fill("plain-$ns"), unlabelled)] {
        let created = fleet.hub.create(&fleet.in_argo("secrets"), &foreign).await;
        fleet.create_own(MEMBERS, "MemberCluster", &name, json!({"agent": {}})).await;
        fleet.subscribe(&name, "managed").await;
        fleet.hub.delete(&format!("{MEMBERS}/{name}")).await;
        fleet.pass_sentinel_agent().await;
        assert_eq!(fleet.hub.get(&fleet.in_argo(&format!("secrets/cluster-{name}"))).await.ok(), created);
    }
}

#[tokio::test]
async fn passwords_are_reloaded_and_guessing_locks_nobody_out() {
    let link = Link::default();
    let (users, own) = (link.directory.join("users"), link.directory.join("own"));
    std::fs::write(&users, "# nobody yet\n").unwrap();
    let settings = [
        "principal.auth.method=userpass",
        "principal.auth.userpass_file=$files/users",
        "principal.tls.require_client_certificate=true",
    ];
    let fleet = Fleet::with_link(link, "managed", &settings).await;
    let log_in = async |client: Client, password: &str| {
        let credentials =
            [("clientid".into(), fleet.east.name.clone()), ("clientsecret".into(), password.into())].into();
        login_code(client, AuthRequest { credentials, ..AuthRequest::new("userpass", "managed") }).await
    };
    let attempt = async |password: &str| log_in(fleet.link.client("anybody"), password).await;
    let set_password = |password: &str| {
        std::fs::write(&users, format!("\u{feff}{}:{}\r\n", fleet.east.name, bcrypt::hash(password, 4).unwrap()))
            .unwrap();
    };
    set_password("pass:word");
    until_code(0, async || attempt("pass:word").await).await;
    assert_eq!(log_in(fleet.link.client("").anonymous(), "pass:word").await, UNAUTHENTICATED);

    let guesses = join_all((0..40).map(|_| attempt("guess"))).await;
    assert!(guesses.contains(&RESOURCE_EXHAUSTED) && !guesses.contains(&0), "{guesses:?}");
    assert_eq!(attempt("pass:word").await, 0, "a source that has failed is slowed, but not locked out");

    set_password("changed");
    until_code(UNAUTHENTICATED, async || attempt("pass:word").await).await;
    std::fs::write(&users, "half-written").unwrap();
    std::fs::write(&own, format!("{}:changed\r\n", fleet.east.name)).unwrap();
    eventually("the broken file to be read", async || {
        attempt("changed").await;
        expect(fleet.daemon.log().contains("keeping the last good content"), "not in the log")
    })
    .await;
    let agent = fleet.our_agent(&["auth.userpass_file=$files/own"]).await;
    assert!(!(fleet.daemon.log() + &agent.log()).contains(":changed"));
}

#[tokio::test]
async fn a_header_from_loopback_names_the_agent_over_plaintext() {
    let settings = [
        "principal.h2c=true",
        "principal.auth.method=header",
        "principal.auth.header=X-Identity",
        "principal.auth.pattern=^sa/(.+)$",
    ];
    let fleet = Fleet::start("managed", &settings).await;
    let vouched = |value: &str| Grpc(fleet.link.client("").with_header("x-identity", value), Wire::Plaintext);
    assert_eq!(
        vouched(&fleet.east.name).log_in(AuthRequest::new("header", "managed")).await.unwrap_err().0,
        UNAUTHENTICATED
    );
    let login = AuthRequest { namespace: fleet.ns.clone(), ..AuthRequest::new("header", "managed") };
    let mut agent = StockAgent::start(vouched(&fleet.fill("sa/$east")), login, fleet.east.under(""));
    fleet.synced("web", json!({})).await;
    assert!(agent.received().contains(&"application/create web".to_owned()));
}

#[tokio::test]
async fn the_minimum_tls_version_refuses_older_clients() {
    let fleet = Fleet::start("managed", &["proxy.enabled=true", "principal.tls.min_version=tls1.3"]).await;
    let shakes_hands = async |port: u16, version: &str| {
        let mut openssl = std::process::Command::new("openssl");
        openssl.args(["s_client", version, "-connect", &format!("127.0.0.1:{port}")]);
        testbed::Output::of(openssl, "").await.out.contains("BEGIN CERTIFICATE")
    };
    assert!(shakes_hands(fleet.link.port, "-tls1_3").await && !shakes_hands(fleet.link.port, "-tls1_2").await);
    assert!(shakes_hands(fleet.daemon.proxy_port, "-tls1_2").await);
}
