//! One ID from the caller to a real member's own audit log, and what flagship records under it.

use std::{
    path::Path,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use testbed::{Ca, Cluster, Daemon, Etcd, FakeReply, FakeServer, Reply, eventually, scratch};

use crate::world::{World, until_code};

fn lines(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

fn audit_id(reply: &Reply) -> String {
    let ids: Vec<_> = reply.headers.get_all("audit-id").iter().collect();
    assert_eq!(ids.len(), 1, "{reply:?}");
    ids[0].to_str().unwrap().to_owned()
}

async fn line_where(daemon: &Daemon, holds: impl Fn(&Value) -> bool) -> Value {
    let fields = |mut line: Value| if line["fields"].is_object() { line["fields"].take() } else { line };
    eventually("an audit line", async || lines(&daemon.log()).into_iter().map(fields).find(&holds).ok_or(daemon.log()))
        .await
}

async fn event_in(file: &Path, id: &str) -> Value {
    eventually("an audit Event", async || {
        let events = lines(&std::fs::read_to_string(file).unwrap_or_default());
        events.into_iter().rfind(|event| event["auditID"] == id).ok_or_else(|| id.to_owned())
    })
    .await
}

#[tokio::test]
async fn one_id_reaches_the_caller_the_member_the_log_the_file_and_the_webhook() {
    let files = scratch("audit");
    std::fs::write(files.join("policy"), "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata}]")
        .unwrap();
    let flags = ["policy-file={}/policy", "log-path={}/member"]
        .map(|flag| format!("--audit-{}", flag.replace("{}", files.to_str().unwrap())));
    let member = Cluster::start("audited", &Etcd::start(), &[&flags[0], &flags[1]]).await;

    let (ca, received) = (Ca::new("webhook"), Arc::new(Mutex::new(Vec::<Value>::new())));
    let (kept, attempts) = (received.clone(), std::sync::atomic::AtomicUsize::new(0));
    let webhook = FakeServer::start(Some((&ca, "http/1.1")), move |request, body| {
        let list: Value = serde_json::from_slice(&body).unwrap();
        let is_welcome = request.headers["authorization"] == "Bearer hook-token" && list["kind"] == "EventList";
        let is_up = attempts.fetch_add(1, std::sync::atomic::Ordering::Relaxed) > 0;
        kept.lock().unwrap().extend(list["items"].as_array().unwrap().iter().filter(|_| is_up && is_welcome).cloned());
        async move { FakeReply::new(if is_up { 200 } else { 503 }, "") }
    })
    .await;
    std::fs::write(files.join("token"), "hook-token\n").unwrap();
    std::fs::write(files.join("ca"), ca.pem()).unwrap();
    let at = files.display();
    let settings = [
        "log.format=json".to_owned(),
        format!("proxy.audit.file={at}/ours"),
        format!("proxy.audit.webhook.url={}/events", webhook.client.url()),
        format!("proxy.audit.webhook.ca_file={at}/ca"),
        format!("proxy.audit.webhook.token_file={at}/token"),
    ];
    let world = World::start(&settings.each_ref().map(String::as_str)).await;
    let secret = json!({"token": member.prepare_as_member().await, "ca.crt": member.ca.pem()});
    let name = world.add_member("audited", json!({"server": member.url()}), secret).await;
    world.reason(&name, "Connected").await;

    let claiming = world.all.with_header("audit-id", "forged");
    let id = audit_id(&claiming.get(&world.path("configmaps?labelSelector=private")).await);
    let theirs = event_in(&files.join("member"), &id).await;
    assert_eq!((&theirs["impersonatedUser"]["username"], &theirs["verb"]), (&json!("admin"), &json!("list")));
    let line = line_where(&world.daemon, |line| line["audit_id"] == id).await;
    assert_eq!(
        [&line["user_agent"], &line["caller_audit_id"], &line["groups"]],
        ["testbed", "forged", "system:masters,fleet-admins,system:authenticated"]
    );
    let ours = event_in(&files.join("ours"), &id).await;
    for field in ["apiVersion", "kind", "level", "verb", "objectRef", "userAgent"] {
        assert_eq!(ours[field], theirs[field], "{field}");
    }
    assert_eq!(
        [&ours["requestURI"], &ours["user"]["username"]],
        [&format!("/clusters/*{}", world.path("configmaps")), "admin"]
    );
    assert_eq!(ours["stageTimestamp"].as_str().unwrap().len(), theirs["stageTimestamp"].as_str().unwrap().len());

    let refused = audit_id(&world.all.anonymous().get("/api").await);
    let passed = audit_id(&world.one(&name).get("/version").await);
    event_in(&files.join("member"), &passed).await;
    // The last Events are written before it stops.
    world.daemon.signal("TERM");
    world.daemon.exited().await;
    assert_eq!(event_in(&files.join("ours"), &refused).await["responseStatus"]["code"], 401);
    assert_eq!(*received.lock().unwrap(), lines(&std::fs::read_to_string(files.join("ours")).unwrap()));
    assert!(!world.daemon.log().contains("hook-token"));
}

#[tokio::test]
async fn the_line_tells_a_dry_run_from_a_write_and_names_what_was_created() {
    let world = World::start(&["log.format=json"]).await;
    let widgets = world.add_crd(&world.east, &["size"]).await;
    let east = world.one(&world.east.name);
    let logged = async |verb: &str, name: &str, is_dry_run: bool| {
        line_where(&world.daemon, |line| line["verb"] == verb && line["name"] == name && line["dry_run"] == is_dry_run)
            .await
    };
    for (client, namespace, name) in [(&east, "$ns", "one"), (&world.all, "$ns@$east", "merged")] {
        let kubectl = client.kubectl(&world.fill(namespace));
        for (verb, command) in [
            ("create", "create configmap NAME"),
            ("patch", "label configmap NAME a=b"),
            ("delete", "delete configmap NAME"),
        ] {
            for is_dry_run in [true, false] {
                let mode = if is_dry_run { "server" } else { "none" };
                kubectl.run(&format!("{} --dry-run={mode}", command.replace("NAME", name))).await.stdout();
                assert_eq!(logged(verb, name, is_dry_run).await["outcome"], "ok");
            }
        }
    }
    let mut widget = world.widget("", json!({"size": "x".repeat(200_000)}));
    widget["metadata"] = json!({"generateName": "made-"});
    east.with_header("accept-encoding", "gzip").send("POST", &widgets, &widget).await;
    let made = east.get(&widgets).await.ok()["items"][0]["metadata"]["name"].take();
    logged("create", made.as_str().unwrap(), false).await;

    // An API server ignores this query beside a body, and really deletes.
    world.put(&world.east, &["real", "searched"]).await;
    east.send("DELETE", &world.path("configmaps/real?dryRun=All"), &json!({})).await.ok();
    until_code(&world.east, &world.path("configmaps/real"), 404).await;
    logged("delete", "real", false).await;

    let (user, client) = world.user("sam");
    world.grant(&user, "clusters/*", &["delete"]).await;
    world.allow_config_maps(&world.east, &user).await;
    client.delete(&world.path("configmaps/searched")).await;
    let line = logged("delete", "searched", false).await;
    assert_eq!([&line["outcome"], &line["left_out"]], ["ok", &world.west.name]);
}

#[tokio::test]
async fn a_webhook_that_hangs_holds_up_no_request() {
    let stuck = FakeServer::start(None, |_, _| std::future::pending()).await;
    let world = World::start(&[&format!("proxy.audit.webhook.url=http://127.0.0.1:{}", stuck.client.port)]).await;
    let connection = world.all.connect().await;
    for _ in 0..3500 {
        assert_eq!(connection.send("GET", &"/x".repeat(600), "").await.code, 404);
    }
    assert!(world.daemon.metric("flagship_audit_events_dropped_total{sink=\"audit-webhook\"}").await > Some(0.0));
}
