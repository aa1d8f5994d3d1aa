//! `join --read-only`, on an API server that has constrained impersonation.

use std::path::Path;

use serde_json::json;
use testbed::{Cluster, Daemon, Etcd, Kubectl, Output, eventually, expect, unbase64, workloads};

#[tokio::test]
#[ignore = "needs kube-apiserver 1.36 or later: make test-peers"]
async fn a_read_only_member_refuses_writes_and_shells_even_to_its_token() {
    let (flagship, etcd) = (Path::new(env!("CARGO_BIN_EXE_flagship")), Etcd::start());
    let newer = crate::peers().join("kube-apiserver");
    let (hub, east) =
        tokio::join!(Cluster::start("hub", &etcd, &[]), Cluster::start_program(&newer, "east", &etcd, &[]));
    let token = hub.prepare_as_hub(flagship).await;
    let daemon = Daemon::spawn(flagship, &hub.with_token(&token), "flagship-system", &["proxy.auth.cache_ttl=1s"]);
    let admin = Kubectl::with_contexts(&[("hub", &hub), ("east", &east)], "default");
    let join = async |flags: &str| {
        Output::of(admin.command(flagship, &format!("join east --member-context east {flags}")), "").await
    };
    workloads::running_pod(&east, "default", "web", "web").await;
    join("").await.stdout();
    join("--read-only").await.stdout();
    join("").await.stdout();
    assert!(join("--with token-requestor").await.complaint().contains("excludes the rights of modules"));

    let proxy = daemon.client(&hub).await.under("/clusters/east");
    let kubectl = proxy.kubectl("default");
    eventually("the old rule to go", async || {
        expect(kubectl.run("create namespace x --dry-run=server").await.code != Some(0), "allowed")
    })
    .await;
    for read in [
        "get pods,deployments -A",
        "describe pod web",
        "get clusterrole admin",
        "auth whoami",
        "auth can-i --list",
        "explain pods",
    ] {
        kubectl.run(read).await.stdout();
    }
    let secret = hub.get("/api/v1/namespaces/flagship-system/secrets/member-east").await.ok();
    let stolen = east.with_token(&unbase64(&secret["data"]["token"]));
    let stolen = stolen.with_header("impersonate-user", "eve").with_header("impersonate-group", "hub:system:masters");
    let web = "/api/v1/namespaces/default/pods/web";
    for client in [&proxy, &stolen] {
        client.get(web).await.ok();
        client.send("DELETE", web, &json!({})).await.failure(403);
        for path in [&format!("{web}/exec?command=sh&stdout=1"), &format!("{web}/proxy/"), "/api/v1/nodes/n/proxy/pods"]
        {
            client.get(path).await.failure(403);
        }
    }

    // An open stream still notices a revocation.
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["watch"]});
    let binding = east.allow(None, "ann", rule).await;
    hub.allow(None, "ann", json!({"apiGroups": ["proxy.flagship.dev"], "resources": ["*"], "verbs": ["get"]})).await;
    let watch =
        proxy.with_certificate(hub.ca.client("ann", "team")).watch("/api/v1/pods?watch=1&resourceVersion=0").await;
    east.delete(&binding).await;
    assert_eq!(watch.rest().await.len(), 1);

    join("--read-only=false").await.stdout();
    eventually("a write", async || kubectl.run("create namespace x").await.succeeded()).await;
}
