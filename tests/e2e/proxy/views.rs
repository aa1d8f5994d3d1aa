//! ClusterViews, and `name@member`.

use serde_json::{Value, json};
use testbed::{FakeMember, FakeReply, Output, eventually, expect, tool, workloads};

use crate::world::{MEMBERS, VIEWS, World, change, keys};

#[tokio::test]
async fn a_view_lists_its_members_in_status_and_needs_its_own_grant() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let view = world.view("prod", json!({"selector": {"matchLabels": {"env": "prod"}}})).await;
    let status_is = async |reason: &str, members: Value| {
        eventually("the view's status", async || {
            let status = world.hub.get(&world.fill(&format!("{VIEWS}/prod-$ns"))).await.ok()["status"].take();
            expect(status["conditions"][0]["reason"] == reason && status["members"] == members, status)
        })
        .await
    };
    status_is("NoMembers", json!([])).await;
    assert!(view.get(&world.path("configmaps")).await.warnings().contains("no member"));
    world.hub.patch(&world.fill(&format!("{MEMBERS}/$west")), &json!({"metadata": {"labels": {"env": "prod"}}})).await;
    status_is("Serving", json!([world.west.name])).await;

    let (user, client) = world.user("alice");
    world.grant(&user, &world.fill("views/prod-$ns"), &["get"]).await;
    world.allow_config_maps(&world.west, &user).await;
    assert_eq!(
        keys(&client.under(&world.fill("/views/prod-$ns")).get(&world.path("configmaps")).await.ok()),
        ["west/b"]
    );
    client.get("/version").await.failure(403);
    world.proxy.under("/views/none").get("/version").await.failure(404);

    let unusable = json!({"spec": {"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}});
    world.hub.patch(&world.fill(&format!("{VIEWS}/prod-$ns")), &unusable).await;
    status_is("InvalidSelector", json!([])).await;
    assert!(view.get("/version").await.failure(503).contains("needs fixing"));
}

#[tokio::test]
async fn a_fail_view_answers_503_rather_than_in_part() {
    let world = World::start(&[]).await;
    let strict = world.view("strict", json!({"onMemberFailure": "Fail"})).await;
    world.put(&world.east, &["a"]).await;
    let (user, client) = world.user("half");
    world.grant(&user, &world.fill("views/strict-$ns"), &["get"]).await;
    world.allow_config_maps(&world.east, &user).await;
    client.under(&world.fill("/views/strict-$ns")).get(&world.path("configmaps")).await.failure(503);

    world.lose(&world.west).await;
    for path in ["configmaps", "configmaps?limit=1", "configmaps?watch=1", "configmaps/a", "configmaps/none"] {
        world.assert_has(&strict.get(&world.path(path)).await.failure(503), "member \"$west\"");
    }
    strict.get(&world.fill(&world.path("configmaps/a@$east"))).await.ok();
}

#[tokio::test]
async fn a_qualified_view_tells_twins_apart() {
    let world = World::start(&[]).await;
    let view = world.view("names", json!({"names": "Qualified"})).await;
    tokio::join!(world.put(&world.east, &["twin", "kept"]), world.put(&world.west, &["twin"]));
    let (kubectl, path) = (view.kubectl(&world.ns), world.path("configmaps"));
    assert_eq!(keys(&view.get(&path).await.ok()), ["east/kept@east", "east/twin@east", "west/twin@west"]);
    world.assert_has(&kubectl.run("get configmaps").await.stdout(), "\ntwin@$west ");
    let mut watch = view.watch(&world.fill(&format!("{path}?watch=1&fieldSelector=metadata.name=twin@$west"))).await;
    assert_eq!(change(&watch.next().await), "ADDED west/twin@west");

    kubectl.run("delete configmaps -l name=twin").await.stdout();
    assert_eq!(change(&watch.next().await), "DELETED west/twin@west");
    assert_eq!(keys(&world.all.get(&path).await.ok()), ["east/kept"]);
}

#[tokio::test]
async fn kubectl_works_on_one_twin_by_its_qualified_name() {
    let world = World::start(&[]).await;
    let deployments = world.fill("/apis/apps/v1/namespaces/$ns/deployments");
    for site in [&world.east, &world.west] {
        let created = site.create(&deployments, &workloads::deployment("web")).await;
        let about =
            json!({"kind": "Deployment", "name": "web", "namespace": world.ns, "uid": created["metadata"]["uid"]});
        let event =
            json!({"metadata": {"name": "e"}, "involvedObject": about, "message": format!("seen on {}", site.name)});
        site.create(&world.path("events"), &event).await;
    }
    let (kubectl, path) = (world.all.kubectl(&world.ns), format!("{deployments}/web"));
    let run = async |command: &str| kubectl.run(&world.fill(command)).await.stdout();
    let (untouched, stored) = (world.east.get(&path).await.ok(), async || world.west.get(&path).await.ok());

    assert_eq!(run("get deployment web@$west -o name").await, world.fill("deployment.apps/web@$west\n"));
    world.assert_has(&run("get deployment web@$west").await, "\nweb@$west ");
    let described = run("describe deployment web@$west").await;
    assert!(described.contains(&world.fill("seen on $west")) && !described.contains(&world.east.name), "{described}");

    run(r#"patch deployment web@$west -p '{"spec":{"minReadySeconds":3}}'"#).await;
    let mut edit = kubectl.command(tool("kubectl"), &world.fill("edit deployment web@$west"));
    edit.env("KUBE_EDITOR", "sed -i s/minReadySeconds:.3/minReadySeconds:\\ 4/");
    Output::of(edit, "").await.stdout();
    assert_eq!(stored().await["spec"]["minReadySeconds"], 4);
    for (flags, limit) in [("", 5), ("--server-side --force-conflicts", 6)] {
        let mut manifest = workloads::deployment("web");
        manifest["metadata"]["name"] = world.fill("web@$west").into();
        manifest["spec"]["revisionHistoryLimit"] = limit.into();
        kubectl.run_with_input(&format!("apply {flags} -f -"), &manifest.to_string()).await.stdout();
        assert_eq!(stored().await["spec"]["revisionHistoryLimit"], limit);
    }
    run("scale deployment web@$west --replicas 2").await;
    run("scale deployment web@$west --current-replicas 2 --replicas 3").await;

    let rollout = kubectl.spawn(&world.fill("rollout status deployment web@$west"));
    let wait =
        kubectl.spawn(&world.fill("wait --for=jsonpath={.status.readyReplicas}=3 --timeout 80s deployment web@$west"));
    rollout.logged("Waiting").await;
    let status = json!({
        "observedGeneration": stored().await["metadata"]["generation"],
        "replicas": 3, "updatedReplicas": 3, "readyReplicas": 3, "availableReplicas": 3,
    });
    world.west.patch(&format!("{path}/status"), &json!({"status": status})).await;
    assert!(rollout.exited().await.success() && wait.exited().await.success());

    run("delete deployment web@$west").await;
    assert_eq!(world.west.get(&path).await.code, 404);
    assert_eq!(world.east.get(&path).await.ok(), untouched);
}

#[tokio::test]
async fn real_names_may_contain_an_at_sign() {
    let world = World::start(&[]).await;
    let roles = world.fill("/apis/rbac.authorization.k8s.io/v1/namespaces/$ns/roles");
    for name in ["ann@corp", &world.fill("odd@$west")] {
        world.east.create(&roles, &json!({"metadata": {"name": name}})).await;
    }
    let kubectl = world.all.kubectl(&world.ns);
    let run = async |command: &str| {
        kubectl.run(&world.fill(command)).await.stdout().replace("role.rbac.authorization.k8s.io/", "")
    };
    assert_eq!(run("get roles -o name").await, world.fill("ann@corp@$east\nodd@$west@$east\n"));
    assert_eq!(run("get role ann@corp -o name").await, "ann@corp\n");
    run("label role ann@corp@$east odd@$west@$east a=b").await;
    run("delete roles -l a=b").await;
    assert_eq!(world.east.get(&roles).await.ok()["items"], json!([]));
}

#[tokio::test]
async fn the_cluster_label_picks_members_and_spares_the_others() {
    let world = World::start(&[]).await;
    let spared = FakeMember::start("h2", |_| FakeReply::new(500, "{}")).await;
    let name = world.add_fake("spared", &spared).await;
    tokio::join!(world.put(&world.east, &["a", "b"]), world.put(&world.west, &["a"]));
    for (selector, expected) in [
        ("flagship.dev/cluster=$west", vec!["west/a"]),
        ("name=a,flagship.dev/cluster in ($east,$west)", vec!["east/a", "west/a"]),
        (&format!("flagship.dev/cluster notin ($west,{name})"), vec!["east/a", "east/b"]),
    ] {
        let reply = world.all.get(&world.fill(&world.path(&format!("configmaps?labelSelector={selector}")))).await;
        assert_eq!(keys(&reply.ok()), expected);
    }
    assert!(spared.requests().is_empty());
}

#[tokio::test]
async fn commands_that_would_pick_any_members_pod_are_refused() {
    let world = World::start(&[]).await;
    world.east.create(&world.fill("/apis/apps/v1/namespaces/$ns/deployments"), &workloads::deployment("web")).await;
    world.east.create("/api/v1/nodes", &json!({"metadata": {"name": world.ns}})).await;
    workloads::running_pod(&world.east, &world.ns, "web-1", "web").await;
    workloads::running_pod(&world.west, &world.ns, "web-2", "web").await;
    let kubectl = world.all.kubectl(&world.ns);
    for command in ["exec deploy/web -- true", "attach deploy/web", "port-forward deploy/web :80"] {
        world.assert_has(&kubectl.run(command).await.complaint(), "name the pod as POD@MEMBER");
    }
    for command in ["cp", "debug", "drain"] {
        let client = world.all.with_header("kubectl-command", &format!("kubectl {command}"));
        assert!(client.get(&world.path("pods")).await.failure(400).contains("/clusters/NAME"));
    }
    assert!(kubectl.run(&world.fill("drain $ns")).await.complaint().contains("/clusters/NAME"));
    assert_eq!(world.east.get(&world.fill("/api/v1/nodes/$ns")).await.ok()["spec"]["unschedulable"], Value::Null);
    world.assert_has(&kubectl.run("logs -l app=web").await.err, "the matching pods are on $east, $west;");
}

#[tokio::test]
async fn commands_that_would_delete_what_they_cannot_restore_are_refused() {
    let world = World::start(&[]).await;
    let manifest = |name| {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"app": "a"}}}).to_string()
    };
    for (site, name) in [(&world.east, "e"), (&world.west, "w")] {
        site.kubectl(&world.ns).run_with_input("apply -f -", &manifest(name)).await.stdout();
    }
    for command in ["apply --prune -l app=a --prune-allowlist core/v1/ConfigMap", "replace --force"] {
        let refusal =
            world.all.kubectl(&world.ns).run_with_input(&format!("{command} -f -"), &manifest("e")).await.complaint();
        assert!(refusal.contains("/clusters/NAME"), "{refusal}");
    }
    assert_eq!(keys(&world.all.get(&world.path("configmaps")).await.ok()), ["east/e", "west/w"]);
}

#[tokio::test]
async fn references_that_kubectl_fills_in_are_stored_unqualified() {
    let world = World::start(&[]).await;
    let (direct, kubectl) = (world.east.kubectl(&world.ns), world.all.kubectl(&world.ns));
    direct.run("create deployment web --image a").await.stdout();
    direct.run("create cronjob nightly --image a --schedule @daily").await.stdout();
    kubectl.run(&world.fill("autoscale deployment web@$east --max 3")).await.stdout();
    kubectl.run(&world.fill("create job now@$east --from cronjob/nightly@$east")).await.stdout();
    assert_eq!(direct.run("get hpa web -o jsonpath={.spec.scaleTargetRef.name}").await.stdout(), "web");
    assert_eq!(direct.run("get job now -o jsonpath={.metadata.ownerReferences[0].name}").await.stdout(), "nightly");
}
