//! Credential providers. The real `aws eks get-token` signs offline, and a stand-in for EKS checks its signature.

use std::sync::{Arc, Mutex};

use aws_lc_rs::{digest, hmac};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use testbed::{Ca, FakeReply, FakeServer, Relay, base64, fields, scratch, tool};

use crate::world::{MEMBERS, Stage, World, text};

const KEY_ID: &str = "AKIAMADEUPMADEUP0000";
const SECRET_KEY: &str = "made-up-secret-key";

/// Whether `token` is a request to STS that [`SECRET_KEY`] has signed for `cluster`, by Signature Version 4.
fn is_signed_for(token: &str, cluster: &str) -> Option<bool> {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let sha256 = |text: &str| hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref());
    let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix("Bearer k8s-aws-v1.")?).ok()?).ok()?;
    let (host, query) = url.strip_prefix("https://")?.split_once("/?")?;
    let parameters = fields(query.as_bytes());
    let scope = parameters["X-Amz-Credential"].strip_prefix(KEY_ID)?.strip_prefix('/')?;
    let mut signed: Vec<&str> = query.split('&').filter(|pair| !pair.starts_with("X-Amz-Signature=")).collect();
    signed.sort_unstable();
    let request = format!(
        "GET\n/\n{}\nhost:{host}\nx-k8s-aws-id:{cluster}\n\nhost;x-k8s-aws-id\n{}",
        signed.join("&"),
        sha256("")
    );
    let to_sign = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{}", parameters["X-Amz-Date"], sha256(&request));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let signature = scope.split('/').chain([&*to_sign]).fold(format!("AWS4{SECRET_KEY}").into_bytes(), sign);
    Some(parameters["Action"] == "GetCallerIdentity" && hex(&signature) == parameters["X-Amz-Signature"])
}

/// The API server of the EKS cluster `name`, and the tokens that it has been sent.
async fn eks(name: &'static str) -> (FakeServer, Arc<Mutex<Vec<String>>>) {
    let tokens = Arc::<Mutex<Vec<String>>>::default();
    let seen = tokens.clone();
    let server = FakeServer::start(Some((&Ca::new(name), "h2")), move |head, _| {
        let token = head.headers["authorization"].to_str().unwrap();
        seen.lock().unwrap().push(token.to_owned());
        let code = if is_signed_for(token, name) == Some(true) { 200 } else { 401 };
        std::future::ready(FakeReply::new(code, r#"{"gitVersion": "v1.34.0-eks"}"#))
    })
    .await;
    (server, tokens)
}

fn provider(name: &str, settings: Value) -> String {
    format!("members.credential_providers.{name}={settings}")
}

#[tokio::test]
#[ignore = "needs the AWS CLI; run `make test-node`"]
async fn eks_members_need_no_stored_token() {
    let stage = Stage::new().await;
    let ((shop, tokens), (billing, _), (unlisted, leaked)) = tokio::join!(eks("shop"), eks("billing"), eks("shop"));
    let settings = json!({
        "command": tool("aws"), "args": ["eks", "get-token", "--cluster-name", "{cluster}", "--output", "json"],
        "env": {
            "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "eu-west-1",
            "AWS_EC2_METADATA_DISABLED": "true", "HOME": scratch("aws"),
        },
        "servers": ([&shop, &billing].map(|server| format!("127.0.0.1:{}", server.client.port))),
    });
    stage.hub.apply(include_str!("../../../manifests/components/importers/rbac.yaml")).await;
    stage.hub.bind(Some(&stage.ns), "flagship-import-argocd", "User", crate::world::DAEMON_ACCOUNT).await;
    let rule = json!([{"namespaces": ["$ns"], "credential_providers": ["eks"], "member_labels": {"test": "$ns"}}]);
    let importer = format!("importers.argocd={rule}");
    let daemon = stage.lead(&[&provider("eks", settings), "importers.enabled=true", &importer]).await;

    let add = async |name: &str, server: &FakeServer, cluster: &str| {
        let spec = json!({"server": server.client.url(), "credentialProvider": {"name": "eks", "cluster": cluster}});
        stage.add_member(name, spec, json!({"ca.crt": server.client.ca})).await
    };
    stage.reason(&add("shop", &shop, "shop").await, "Connected").await;
    stage.reason(&add("wrong", &shop, "other").await, "Unauthorized").await;
    let refusal = stage.reason(&add("unlisted", &unlisted, "shop").await, "InvalidServer").await;
    assert!(refusal.contains("credential_providers.eks.servers") && leaked.lock().unwrap().is_empty(), "{refusal}");

    let config =
        json!({"awsAuthConfig": {"clusterName": "billing"}, "tlsClientConfig": {"caData": base64(&billing.client.ca)}});
    let metadata = json!({"name": "billing", "labels": {"argocd.argoproj.io/secret-type": "cluster"}});
    let data = json!({"server": billing.client.url(), "config": config.to_string()});
    stage.hub.create(&stage.path("secrets"), &json!({"metadata": metadata, "stringData": data})).await;
    let imported = stage.fill("argocd-$ns--billing");
    stage
        .hub
        .until(&format!("{MEMBERS}/{imported}"), |member| member["spec"]["credentialProvider"]["cluster"] == "billing")
        .await;
    stage.reason(&imported, "Connected").await;

    let stored = stage.hub.get(&stage.path("secrets")).await.ok().to_string() + &daemon.log();
    let token = tokens.lock().unwrap()[0].replace("Bearer ", "");
    assert!([&token, SECRET_KEY].iter().all(|secret| !stored.contains(secret) && !stored.contains(&base64(secret))));
}

#[tokio::test]
async fn a_providers_token_is_replaced_before_it_ends_and_its_output_is_never_shown() {
    let (log, token) = (scratch("provider").join("ran"), &crate::world::servers().await.east.1);
    let script = r#"echo "$0" >>$LOG; echo "$TOKEN" >&2; [ "$0" = good ] || { echo "$TOKEN"; exit 3; }
        printf '{"status": {"token": "%s", "expirationTimestamp": "%s"}}' "$TOKEN" "$(date -u -d '3 sec' +%FT%TZ)""#;
    let env = json!({"LOG": log, "TOKEN": token});
    let settings =
        json!({"command": "/bin/sh", "args": ["-c", script, "{cluster}"], "env": env, "servers": ["127.0.0.1"]});
    let world = World::start(&[&provider("cloud", settings)]).await;
    let add = async |name: &str, provider: &str| {
        let spec = json!({"server": world.east.url(), "credentialProvider": {"name": provider, "cluster": name}});
        world.add_member(name, spec, json!({"ca.crt": world.east.ca.pem()})).await
    };
    crate::world::until_older(&world.hub.get(&format!("{MEMBERS}/{}", world.east.name)).await.ok()).await;
    let good = add("good", "cloud").await;
    world.reason(&good, "Duplicate").await;
    testbed::eventually("two renewals", async || {
        assert_eq!(text(&world.one(&good).get("/api/v1/namespaces/default").await.ok()["kind"]), "Namespace");
        let ran = std::fs::read_to_string(&log).unwrap();
        testbed::expect(ran.lines().count() > 2, ran)
    })
    .await;

    let failure = world.reason(&add("bad", "cloud").await, "LoginFailed").await;
    assert!(failure.contains("credential provider cloud failed") && !(failure + &world.daemon.log()).contains(token));
    assert!(world.reason(&add("unknown", "other").await, "InvalidSpec").await.contains("members.credential_providers"));
}

#[tokio::test]
async fn the_hub_reaches_members_through_https_proxy_unless_no_proxy_says_otherwise() {
    let (stage, proxy) = (Stage::new().await, Relay::connect_proxy().await);
    let variables =
        [format!("HTTPS_PROXY={}", super::proxy_url("http", &proxy)), format!("NO_PROXY=0.0.0.0:{}", stage.west.port)];
    let _daemon = stage.lead(&variables).await;
    for (site, is_proxied) in [(&stage.west, false), (&stage.east, true)] {
        let mut kubeconfig = site.with_token(site.token).kubeconfig();
        kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into();
        let spec = json!({"server": format!("https://0.0.0.0:{}", site.port)});
        let name = stage.add_member(&site.name, spec, json!({"kubeconfig": kubeconfig.to_string()})).await;
        stage.reason(&name, "Connected").await;
        assert_eq!(proxy.connections() > 0, is_proxied);
    }
}
