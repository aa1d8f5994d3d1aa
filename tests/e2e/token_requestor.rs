//! Tokens in Secrets, minted on real API servers.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{Client, Cluster, Daemon, Etcd, base64, grpc::claims, now, unbase64};
use tokio::sync::OnceCell;

use crate::world::{DAEMON_ACCOUNT, MEMBER_ACCOUNT, Stage, linger, restart, servers, text, version};

pub const PREFIX: &str = "serviceaccount.resources.gardener.cloud/";
const RENEW_AT: &str = "serviceaccount.resources.gardener.cloud/token-renew-timestamp";
pub const MINTING_RBAC: &str = include_str!("../../manifests/member/token-minting.yaml");

/// Tokens may be minted on the hub and on east. West has only what every member has.
pub async fn stage() -> Stage {
    static INSTALLED: OnceCell<()> = OnceCell::const_new();
    let install = || async {
        let (hub, east) = (&servers().await.hub.0, &servers().await.east.0);
        tokio::join!(
            hub.apply(include_str!("../../manifests/components/token-requestor/rbac.yaml")),
            hub.apply(MINTING_RBAC),
            east.apply(MINTING_RBAC)
        );
    };
    let (stage, ()) = tokio::join!(Stage::new(), async { *INSTALLED.get_or_init(install).await });
    tokio::join!(
        stage.register(&stage.east),
        stage.hub.bind(Some(&stage.ns), "flagship-token-secrets", "User", DAEMON_ACCOUNT)
    );
    stage
}

async fn start(settings: &[&str]) -> (Stage, Daemon) {
    let stage = stage().await;
    let daemon = stage.lead(&[&["token_requestor.enabled=true"], settings].concat()).await;
    (stage, daemon)
}

/// Asks for the account `$ns/app` on east. A key without a slash gets the usual prefix.
fn request(stage: &Stage, name: &str, annotations: Value) -> Value {
    let usual = json!({"flagship.dev/mint-on": "$east", "name": "app", "namespace": "$ns"});
    let entries = usual.as_object().unwrap().iter().chain(annotations.as_object().unwrap());
    let mut all: serde_json::Map<_, _> = entries
        .map(|(key, value)| (if key.contains('/') { key.clone() } else { format!("{PREFIX}{key}") }, value.clone()))
        .collect();
    all.retain(|_, value| !value.is_null());
    let labels =
        json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "flagship"});
    stage.fill(&json!({"metadata": {"name": name, "labels": labels, "annotations": all}}).to_string()).parse().unwrap()
}

/// Waits for a token other than `old`.
async fn token(cluster: &Client, path: &str, old: &str) -> String {
    unbase64(
        &cluster.until(path, |secret| ![old, ""].contains(&&*unbase64(&secret["data"]["token"]))).await["data"]["token"],
    )
}

async fn who_has(cluster: &Client, token: &str) -> String {
    text(
        &cluster.with_token(token).create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await["status"]
            ["userInfo"]["username"],
    )
}

/// The token's lifetime, and the seconds from its issue to its renewal.
fn schedule(secret: &Value) -> (i64, i64) {
    let (claims, renew_at) =
        (claims(&unbase64(&secret["data"]["token"])), text(&secret["metadata"]["annotations"][RENEW_AT]));
    let issued = claims["iat"].as_i64().unwrap();
    (claims["exp"].as_i64().unwrap() - issued, renew_at.parse::<jiff::Timestamp>().unwrap().as_second() - issued)
}

pub fn renew_in(seconds: i64) -> Value {
    json!({"metadata": {"annotations": {RENEW_AT: jiff::Timestamp::from_second(now() + seconds).unwrap().to_string()}}})
}

#[tokio::test]
async fn a_token_is_minted_works_is_renewed_and_survives_an_outage() {
    let (stage, daemon) = start(&["token_requestor.check_interval=2s"]).await;
    let (path, account) = (stage.path("secrets/app"), stage.path("serviceaccounts/app"));
    let mut theirs = request(&stage, "theirs", json!({}));
    theirs["metadata"]["labels"]["resources.gardener.cloud/class"] = "shoot".into();
    let theirs = stage.hub.create(&stage.path("secrets"), &theirs).await;
    stage
        .hub
        .create(
            &stage.path("secrets"),
            &request(&stage, "app", json!({"labels": r#"{"a":"b"}"#, "inject-ca-bundle": "T"})),
        )
        .await;

    let first = token(&stage.hub, &path, "").await;
    assert_eq!(who_has(&stage.east, &first).await, stage.fill("system:serviceaccount:$ns:app"));
    let (secret, created) = (stage.hub.get(&path).await.ok(), stage.east.get(&account).await.ok());
    assert!(matches!(schedule(&secret), (43_200, 34_559..=36_350)), "{:?}", schedule(&secret));
    assert_eq!(unbase64(&secret["data"]["bundle.crt"]), stage.east.ca.pem());
    assert_eq!(
        (&created["automountServiceAccountToken"], &created["metadata"]["labels"]),
        (&json!(false), &json!({"a": "b"}))
    );
    daemon
        .until_metric(
            &stage.fill("flagship_token_expiry_timestamp_seconds{namespace=\"$ns\",secret=\"app\"}"),
            claims(&first)["exp"].as_f64(),
        )
        .await;

    stage.hub.patch(&path, &renew_in(2)).await;
    let second = token(&stage.hub, &path, &first).await;
    stage.lose(&stage.east).await;
    stage.hub.patch(&path, &json!({"metadata": {"annotations": {RENEW_AT: null}}})).await;
    stage.hub.event(&stage.ns, "app", "RenewalFailed").await;
    assert_eq!(token(&stage.hub, &path, "").await, second);
    stage.east.relay.restore();
    let third = token(&stage.hub, &path, &second).await;

    stage.east.delete(&account).await;
    let fourth = token(&stage.hub, &path, &third).await;
    assert_eq!(who_has(&stage.east, &fourth).await, stage.fill("system:serviceaccount:$ns:app"));
    assert_eq!(stage.hub.get(&stage.path("secrets/theirs")).await.ok(), theirs);
    assert!([first, second, third, fourth].iter().all(|token| !daemon.log().contains(token)));
}

#[tokio::test]
async fn a_token_goes_into_the_current_context_or_a_target_secret() {
    let (stage, _daemon) = start(&[]).await;
    let mut kubeconfig = stage.east.anonymous().kubeconfig();
    kubeconfig["users"] =
        json!([{"name": "other", "user": {"token": "kept"}}, {"name": "default", "user": {"tokenFile": "/missing"}}]);
    kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] = base64("stale").into();
    let mut secret =
        request(&stage, "config", json!({"inject-ca-bundle": "true", "token-expiration-duration": "1h30m"}));
    secret["stringData"] = json!({"kubeconfig": kubeconfig.to_string()});
    stage.hub.create(&stage.path("secrets"), &secret).await;
    let filled =
        stage.hub.until(&stage.path("secrets/config"), |it| it["metadata"]["annotations"][RENEW_AT].is_string()).await;
    let filled: Value = serde_saphyr::from_str(&unbase64(&filled["data"]["kubeconfig"])).unwrap();
    assert_eq!(
        (&filled["users"][0], &filled["users"][1]["user"]["tokenFile"]),
        (&kubeconfig["users"][0], &json!("/missing"))
    );
    assert_eq!(unbase64(&filled["clusters"][0]["cluster"]["certificate-authority-data"]), stage.east.ca.pem());
    who_has(&stage.east, &text(&filled["users"][1]["user"]["token"])).await;

    let target = |field: &str| format!("token-requestor.resources.gardener.cloud/target-secret-{field}");
    let mut secret = request(&stage, "source", json!({target("name"): "delivered", target("namespace"): "$ns"}));
    secret["stringData"] = json!({"token": "stale", "other": "kept"});
    stage.hub.create(&stage.path("secrets"), &secret).await;
    who_has(&stage.east, &token(&stage.east, &stage.path("secrets/delivered"), "").await).await;
    stage.hub.until(&stage.path("secrets/source"), |it| it["data"] == json!({"other": base64("kept")})).await;
}

#[tokio::test]
async fn a_malformed_request_gets_an_event_that_names_the_field_and_is_left_alone() {
    let (stage, daemon) = start(&[]).await;
    let cases = [
        (json!({"token-expiration-duration": "1d"}), "token-expiration-duration"),
        (json!({"token-expiration-duration": "5m"}), "at least 10m"),
        (json!({"labels": "a=b"}), "/labels"),
        (json!({"name": "../x"}), "/name must be"),
        (json!({"namespace": null}), "set the annotations"),
        (json!({"flagship.dev/mint-on": null}), "flagship.dev/mint-on"),
        (json!({"flagship.dev/mint-on": "nowhere"}), "there is no member nowhere"),
        (json!({"flagship.dev/mint-on": "_hub"}), "namespaces.$ns.hub"),
        (json!({}), "the key kubeconfig"),
    ];
    for (index, (annotations, expected)) in cases.into_iter().enumerate() {
        let (name, mut secret) = (format!("case-{index}"), request(&stage, &format!("case-{index}"), annotations));
        secret["stringData"] =
            json!({if expected.contains("kubeconfig") { "kubeconfig" } else { "token" }: "users: [hunter2"});
        let created = stage.hub.create(&stage.path("secrets"), &secret).await;
        assert!(!stage.hub.event(&stage.ns, &name, &stage.fill(expected)).await.contains("hunter2"));
        assert_eq!(stage.hub.get(&stage.path(&format!("secrets/{name}"))).await.ok(), created);
    }
    assert_eq!(daemon.metric("flagship_token_failures_total{reason=\"InvalidRequest\"}").await, Some(7.0));
    assert!(!daemon.log().contains("hunter2"));
}

#[tokio::test]
async fn what_gardeners_requestors_forgive_or_supply_is_forgiven_and_supplied() {
    let stage = stage().await;
    let garden = stage.fill("garden-$ns");
    stage.hub.create_namespace(&garden).await;
    stage.hub.bind(Some(&garden), "flagship-token-secrets", "User", DAEMON_ACCOUNT).await;
    let grant = "token_requestor.namespaces={garden-$ns: \
        {default_member: $east, accounts: [$ns/*], class: garden, account_namespace: $ns, audiences: [gardener]}}";
    let _daemon = stage.lead(&["token_requestor.enabled=true", grant]).await;

    let target = |field: &str| format!("token-requestor.resources.gardener.cloud/target-secret-{field}");
    let sloppy = [
        json!({"labels": "", "token-renew-timestamp": "", "token-expiration-duration": "", target("name"): "", target("namespace"): ""}),
        json!({"token-renew-timestamp": "soon", "inject-ca-bundle": "yes", target("name"): "half"}),
    ];
    for (index, annotations) in sloppy.into_iter().enumerate() {
        stage.hub.create(&stage.path("secrets"), &request(&stage, &format!("s{index}"), annotations)).await;
        who_has(&stage.east, &token(&stage.hub, &stage.path(&format!("secrets/s{index}")), "").await).await;
    }

    let mut moved = request(&stage, "moved", json!({"namespace": null, "flagship.dev/mint-on": null}));
    moved["metadata"]["labels"]["resources.gardener.cloud/class"] = "garden".into();
    let secrets = format!("/api/v1/namespaces/{garden}/secrets");
    stage.hub.create(&secrets, &moved).await;
    let minted = claims(&token(&stage.hub, &format!("{secrets}/moved"), "").await);
    assert_eq!(
        [&minted["sub"], &minted["aud"]],
        [&json!(stage.fill("system:serviceaccount:$ns:app")), &json!(["gardener"])]
    );
}

#[tokio::test]
async fn another_namespace_gets_only_what_is_listed_for_it() {
    let stage = stage().await;
    for namespace in ["team-$ns", "unlisted-$ns"].map(|it| stage.fill(it)) {
        stage.hub.create_namespace(&namespace).await;
        stage.hub.bind(Some(&namespace), "flagship-token-secrets", "User", DAEMON_ACCOUNT).await;
    }
    let grant = "token_requestor.namespaces={team-$ns: {default_member: $east, hub: true, accounts: [$ns/app*], target_namespaces: [$ns]}}";
    let _daemon = stage.lead(&["token_requestor.enabled=true", grant]).await;
    let secrets = |namespace: &str| stage.fill(&format!("/api/v1/namespaces/{namespace}/secrets"));
    let unwatched = stage.hub.create(&secrets("unlisted-$ns"), &request(&stage, "app", json!({}))).await;

    let target = |field: &str| format!("token-requestor.resources.gardener.cloud/target-secret-{field}");
    for (name, annotations) in [
        ("members", json!({"flagship.dev/mint-on": "$west"})),
        ("accounts", json!({"namespace": "kube-system"})),
        ("target-namespaces", json!({target("name"): "a", target("namespace"): "kube-system"})),
    ] {
        stage.hub.create(&secrets("team-$ns"), &request(&stage, name, annotations)).await;
        stage
            .hub
            .event(&stage.fill("team-$ns"), name, &stage.fill(&format!("team-$ns.{}", name.replace('-', "_"))))
            .await;
    }
    for (name, mint_on, cluster) in [("by-default", Value::Null, &stage.east), ("on-hub", json!("_hub"), &stage.hub)] {
        stage.hub.create(&secrets("team-$ns"), &request(&stage, name, json!({"flagship.dev/mint-on": mint_on}))).await;
        who_has(cluster, &token(&stage.hub, &format!("{}/{name}", secrets("team-$ns")), "").await).await;
    }
    assert_eq!(stage.hub.get(&format!("{}/app", secrets("unlisted-$ns"))).await.ok(), unwatched);
}

#[tokio::test]
async fn a_members_own_credential_renews_itself_with_no_gap_and_no_loop() {
    let (stage, daemon) = start(&["token_requestor.check_interval=1s"]).await;
    let stingy = Cluster::start("stingy", &Etcd::start(), &["--service-account-max-token-expiration=1h"]).await;
    stage
        .hub
        .register(&stage.ns, stage.metadata(&stage.fill("stingy-$ns")), &stingy, &stingy.prepare_as_member().await)
        .await;
    stage.register(&stage.west).await;
    let proxy = daemon.client(&stage.hub).await;

    for (member, expected) in [("$west", (2_592_000, 82_079..86_460)), ("stingy-$ns", (3600, 854..960))] {
        let (member, own) = (
            stage.fill(member),
            json!({"flagship.dev/mint-on": member, "name": "flagship-hub", "namespace": "flagship-system"}),
        );
        stage.reason(&member, "Connected").await;
        let (path, proxy) = (stage.path(&format!("secrets/{member}")), proxy.under(&format!("/clusters/{member}")));
        let mut watch =
            proxy.watch("/api/v1/namespaces/default/configmaps?watch=1&resourceVersion=0&labelSelector=renewed").await;
        let traffic = async {
            for _ in 0..2000 {
                proxy.get("/api/v1/namespaces/default").await.ok();
            }
        };
        let renewals = async {
            let first = token(&stage.hub, &path, "").await;
            stage.hub.patch(&path, &request(&stage, &member, own)).await;
            let second = token(&stage.hub, &path, &first).await;
            stage.hub.patch(&path, &renew_in(-1)).await;
            token(&stage.hub, &path, &second).await;
            let settled = stage.hub.get(&path).await.ok();
            linger().await;
            assert_eq!(version(&stage.hub.get(&path).await.ok()), version(&settled));
            schedule(&settled)
        };
        let (lifetime, renewal) =
            tokio::select! { schedule = renewals => schedule, () = traffic => panic!("it was not renewed") };
        assert!(lifetime == expected.0 && expected.1.contains(&renewal), "{lifetime} {renewal}");
        proxy
            .create(
                "/api/v1/namespaces/default/configmaps",
                &json!({"metadata": {"name": stage.ns, "labels": {"renewed": ""}}}),
            )
            .await;
        assert_eq!(watch.next().await["type"], "ADDED");
    }

    let expired = testbed::azure::jwt(&json!({"sub": MEMBER_ACCOUNT, "exp": now() - 60}));
    // No longer a request, or it might be renewed with the token that the registry still holds.
    let lapsed = json!({"metadata": {"labels": null}, "stringData": {"token": expired}});
    stage.hub.patch(&stage.fill(&stage.path("secrets/$west")), &lapsed).await;
    assert!(stage.reason(&stage.west.name, "CredentialExpired").await.contains("flagship join"));
}

#[tokio::test]
async fn a_restart_with_500_current_secrets_mints_and_writes_nothing() {
    let (stage, mut daemon) = start(&[]).await;
    let (secrets, connection) = (stage.path("secrets"), stage.hub.connect().await);
    let create = async |number| {
        drop(
            connection.send("POST", &secrets, request(&stage, &format!("s{number}"), json!({})).to_string()).await.ok(),
        )
    };
    stream::iter(0..500).for_each_concurrent(4, create).await;
    let all_seen = async |daemon: &Daemon| {
        daemon.until_series("flagship_token_expiry_timestamp_seconds", 500).await;
        linger().await;
        (
            stage.hub.get(&secrets).await.ok()["items"].take(),
            stage.hub.get(&stage.path("events")).await.ok()["items"].take(),
        )
    };
    let before = all_seen(&daemon).await;
    restart(&mut daemon).await;
    assert!(all_seen(&daemon).await == before);
    assert_eq!(daemon.metric("flagship_tokens_minted_total").await, None);
}
