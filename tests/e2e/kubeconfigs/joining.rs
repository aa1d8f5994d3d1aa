//! What `join` proves before it stores a token, and members that answer but cannot serve callers.

use serde_json::{Value, json};
use testbed::{Ca, Client, Cluster, Etcd, FakeReply, FakeServer, Kubectl, Output, Relay, free_port};

use crate::world::{MEMBERS, Stage, flagship};

/// A stand-in for Rancher's proxy: it has its own CA, refuses impersonation, and takes only its own token, for which it
/// acts as the cluster's owner.
async fn rancher(cluster: &Client) -> (FakeServer, Client) {
    let cluster = cluster.clone();
    let server = FakeServer::start(Some((&Ca::new("rancher"), "h2")), move |head, body| {
        let content_type = head.headers.get("content-type").map_or("application/json", |value| value.to_str().unwrap());
        let cluster = cluster.with_header("content-type", content_type);
        async move {
            let refusal =
                |code, message| FakeReply::new(code, json!({"type": "error", "message": message}).to_string());
            if head.headers["authorization"] != "Bearer ranchers-own" {
                return refusal(401, "must authenticate");
            }
            if head.headers.contains_key("impersonate-user") {
                return refusal(403, "not allowed to impersonate user");
            }
            let reply = cluster
                .try_send(head.method.as_str(), head.uri.path_and_query().unwrap().as_str(), body)
                .await
                .unwrap();
            FakeReply::new(reply.code, reply.body)
        }
    })
    .await;
    let client = server.client.with_token("ranchers-own");
    (server, client)
}

async fn run(stage: &Stage, user: &Kubectl, arguments: &str) -> Output {
    Output::of(user.command(flagship(), &stage.fill(&format!("{arguments} --namespace $ns"))), "").await
}

async fn lead_with_requestor(stage: &Stage) -> testbed::Daemon {
    stage.hub.apply(include_str!("../../../manifests/components/token-requestor/rbac.yaml")).await;
    let secrets = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["*"]});
    stage.hub.allow(Some(&stage.ns), crate::world::DAEMON_ACCOUNT, secrets).await;
    stage.lead(&["token_requestor.enabled=true"]).await
}

#[tokio::test]
async fn a_cluster_behind_rancher_says_so_and_joins_at_its_own_address() {
    let (stage, member) = tokio::join!(Stage::new(), async { Cluster::start("downstream", &Etcd::start(), &[]).await });
    let root_ca = json!({"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": member.ca.pem()}});
    member.create("/api/v1/namespaces/kube-system/configmaps", &root_ca).await;
    let (_proxy, through_rancher) = rancher(&member).await;
    let daemon = lead_with_requestor(&stage).await;
    let user = Kubectl::with_contexts(&[("hub", &stage.hub), ("prod", &through_rancher)], "default");

    let secret = json!({"kubeconfig": through_rancher.kubeconfig().to_string()});
    let name = stage.add_member("prod", json!({}), secret).await;
    assert!(stage.reason(&name, "CannotImpersonate").await.contains("run `flagship join`"));
    daemon.until_metric(&format!("flagship_member_up{{member=\"{name}\"}}"), Some(0.0)).await;
    let doctor = run(&stage, &user, "doctor").await;
    assert!(doctor.code == Some(1) && doctor.out.contains("add --server with the cluster's own address"), "{doctor:?}");

    // A reconciler needs no impersonation.
    let labels =
        json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "flagship"});
    let annotations = json!({
        "flagship.dev/mint-on": name, "serviceaccount.resources.gardener.cloud/name": "robot",
        "serviceaccount.resources.gardener.cloud/namespace": "default",
    });
    stage
        .hub
        .create(
            &stage.path("secrets"),
            &json!({"metadata": {"name": "robot", "labels": labels, "annotations": annotations}}),
        )
        .await;
    stage.hub.until(&stage.path("secrets/robot"), |secret| secret["data"]["token"].is_string()).await;

    let join = format!("join {name} --member-context prod");
    let refused = run(&stage, &user, &join).await.complaint();
    assert!(refused.contains("its new token does not work") && refused.contains("--server"), "{refused}");
    let kinds = "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts";
    let left = member.kubectl("default").run(&format!("get {kinds} -A -o name")).await.stdout();
    assert!(!left.contains("flagship"), "{left}");
    assert_eq!(stage.hub.get(&stage.path(&format!("secrets/member-{name}"))).await.code, 404);

    // An address that only the hub reaches gets the cluster's CA, and not Rancher's.
    let planned = run(&stage, &user, &format!("{join} --dry-run --server https://127.0.0.1:{}", free_port())).await;
    assert!(planned.stdout().replace(char::is_whitespace, "").contains(&testbed::base64(member.ca.pem())));

    let joined = run(&stage, &user, &format!("{join} --server {}", member.url())).await;
    assert!(
        joined.out.contains("is ready")
            && joined.err.contains(&format!("no longer uses the Secret {}/{name}", stage.ns)),
        "{joined:?}"
    );
    let renewed = |secret: &Value| secret["metadata"]["annotations"]["flagship.dev/minted-by"].is_string();
    let secret = stage.hub.until(&stage.path(&format!("secrets/member-{name}")), renewed).await;
    assert_eq!(secret["metadata"]["annotations"]["flagship.dev/token-lifetime"], "720h");

    // None of these may cost it the token that works.
    let forbid = |_, _| std::future::ready(FakeReply::new(403, "{}"));
    let forbidding = FakeServer::start(Some((&member.ca, "http/1.1")), forbid).await;
    for (flags, cause) in [
        (format!("--rotate --server {}", through_rancher.url()), "nothing was changed: its new token does not work"),
        (format!("--rotate --server https://127.0.0.1:{}", free_port()), "does not answer from here"),
        (format!("--rotate --server {}", stage.east.url()), "is not this cluster's address"),
        (format!("--rotate --server {}", forbidding.client.url()), "its new token does not work"),
        ("--rotate --server http://prod.example".to_owned(), "--server is unusable"),
        ("--rotate --admin-user ' a'".to_owned(), "no space at either end"),
        ("--rotate --impersonate-extra OID".to_owned(), "lower case"),
        ("--rotate --bind-role '*'".to_owned(), "one ClusterRole"),
    ] {
        let complaint = run(&stage, &user, &format!("{join} {flags}")).await.complaint();
        assert!(complaint.contains(cause), "{flags}: {complaint}");
    }
    member.with_token(&testbed::unbase64(&secret["data"]["token"])).get("/api/v1/namespaces/kube-system").await.ok();
}

#[tokio::test]
async fn a_given_address_drops_the_contexts_proxy_and_keeps_a_ca_that_works_from_the_hub() {
    let (stage, member) = tokio::join!(Stage::new(), async { Cluster::start("private", &Etcd::start(), &[]).await });
    let (daemon, bastion, from_hub) =
        (stage.lead(&[""; 0]).await, Relay::connect_proxy().await, Relay::to(member.port).await);
    let user = Kubectl::with_contexts(&[("hub", &stage.hub), ("private", &member)], "default");
    user.run(&format!("config set-cluster private --proxy-url {}", super::proxy_url("http", &bastion))).await.stdout();
    let join = "join private-$ns --member-context private --label test=$ns";
    let secret = stage.path(&stage.fill("secrets/member-private-$ns"));
    let stored = async || stage.hub.get(&secret).await.ok()["data"].take();

    run(&stage, &user, join).await.stdout();
    assert!(testbed::unbase64(&stored().await["kubeconfig"]).contains("proxy-url"));
    let join = format!("{join} --server https://127.0.0.1:{}", from_hub.port);
    run(&stage, &user, &join).await.stdout();
    assert_eq!(stored().await["kubeconfig"], Value::Null);

    // The member's status stays as it is, like that of one which the hub can reach and the user cannot.
    drop(daemon);
    from_hub.cut();
    let bundle = testbed::base64(format!("{}{}", member.ca.pem(), Ca::new("balancer").pem()));
    stage.hub.patch(&secret, &json!({"data": {"ca.crt": bundle}})).await;
    run(&stage, &user, &format!("{join} --rotate --timeout 0s")).await.stdout();
    assert_eq!(stored().await["ca.crt"], bundle);
}

#[tokio::test]
async fn a_cloud_member_gets_its_admin_its_extras_and_warnings_that_fit_its_lifetime() {
    let capped = async { Cluster::start("eks", &Etcd::start(), &["--service-account-max-token-expiration=24h"]).await };
    let (stage, member) = tokio::join!(Stage::new(), capped);
    let daemon = lead_with_requestor(&stage).await;
    let relay = Relay::to(member.port).await;
    let contexts =
        [("hub", &**stage.hub), (&stage.fill("jo@eks-$ns.eu-west-1.eksctl.io"), &member.with_port(relay.port))];
    let user = Kubectl::with_contexts(&contexts, "default");
    let join = "join --member-context 'jo@*' --label test=$ns";

    let flags = "--admin-user jo-$ns --impersonate-user other --impersonate-extra oid -o json";
    let joined = run(&stage, &user, &format!("{join} {flags}")).await;
    assert!(joined.err.contains("its tokens last 24h; if the hub is down for over 18h"), "{joined:?}");
    let outcome: Value = serde_json::from_str(&joined.stdout()).unwrap();
    let name = stage.fill("eks-$ns");
    assert_eq!(
        json!([outcome[0]["name"], outcome[0]["ready"], outcome[0]["token_lifetime_seconds"]]),
        json!([name, true, 86_400])
    );
    daemon
        .until_metric(&format!("flagship_member_credential_notice_seconds{{member=\"{name}\"}}"), Some(43_200.0))
        .await;
    let page: Value = serde_json::from_str(&daemon.admin("/status.json", "").await.unwrap().1).unwrap();
    assert!(page["expiries"].as_array().unwrap().iter().any(|expiry| expiry["notice_seconds"] == 43_200), "{page}");

    // A repeated join keeps both.
    run(&stage, &user, join).await.stdout();
    let jo = stage.fill("jo-$ns");
    let rule = json!({"apiGroups": ["proxy.flagship.dev"], "resources": ["clusters/proxy"], "verbs": ["*"]});
    stage.hub.allow(None, &jo, rule).await;
    let proxy = daemon.client(&stage.hub).await.under(&format!("/clusters/{name}"));
    let as_jo = proxy.with_header("impersonate-user", &jo).with_header("impersonate-extra-oid", "7");
    as_jo.get("/api/v1/secrets").await.ok();
    let seen = as_jo.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await;
    assert_eq!(seen["status"]["userInfo"]["extra"], json!({"oid": ["7"]}));

    // A cluster that has the name which the general rule gives keeps that.
    let general = stage.fill("eks-$ns-eu-west-1-eksctl-io");
    run(&stage, &user, &format!("leave {name}")).await.stdout();
    run(&stage, &user, &format!("{join} {general} --timeout 0s")).await.stdout();
    assert!(run(&stage, &user, join).await.stdout().contains(&general));
    assert_eq!(stage.hub.get(&format!("{MEMBERS}/{name}")).await.code, 404);
}
