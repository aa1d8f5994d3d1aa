//! One stock controller for the whole fleet.

use serde_json::{Value, json};
use testbed::{Client, Cluster, Etcd, workloads};

use crate::world::{Stage, VIEWS, World, text, until_code};

async fn until_count(member: &Client, path: &str, count: usize) -> Vec<Value> {
    let list = member.until(path, |list| list["items"].as_array().unwrap().len() == count).await;
    list["items"].as_array().unwrap().clone()
}

/// Has members of its own, since the controllers would act on every other test's objects.
#[tokio::test]
async fn one_kube_controller_manager_runs_the_workloads_of_two_members() {
    let stage = Stage::new().await;
    let etcd = Etcd::start();
    let (east, west) = tokio::join!(Cluster::start("east", &etcd, &[]), Cluster::start("west", &etcd, &[]));
    let (deployments, jobs) = ("/apis/apps/v1/namespaces/shop/deployments", "/apis/batch/v1/namespaces/shop/jobs");
    let pods = |app: &str| format!("/api/v1/namespaces/shop/pods?labelSelector=app={app}");
    let members = [("east", &east, 2), ("west", &west, 3)];
    for (name, member, replicas) in members {
        let metadata = stage.metadata(&format!("{name}-{}", stage.ns));
        stage.hub.register(&stage.ns, metadata, member, &member.prepare_as_member().await).await;
        member.create_namespace("shop").await;
        let mut web = workloads::deployment("web");
        web["spec"]["replicas"] = replicas.into();
        member.create(deployments, &web).await;
        let mut template = workloads::deployment("report")["spec"]["template"].take();
        template["spec"]["restartPolicy"] = "Never".into();
        member.create(jobs, &json!({"metadata": {"name": "report"}, "spec": {"template": template}})).await;
    }
    let spec = json!({"names": "QualifiedNamespaces", "onMemberFailure": "Fail"});
    stage.create_own(VIEWS, "ClusterView", &stage.ns, spec).await;
    let daemon = stage.lead(&[] as &[&str]).await;
    let view = daemon.client(&stage.hub).await.under(&format!("/views/{}", stage.ns));
    until_code(&view, deployments, 200).await;
    let manager = stage.hub.run_controllers_on(&view, "deployment,replicaset,job,garbagecollector");

    for (_, member, replicas) in members {
        let made = until_count(member, &pods("web"), replicas).await;
        let sets = until_count(member, "/apis/apps/v1/namespaces/shop/replicasets", 1).await;
        assert!(made.iter().all(|pod| pod["metadata"]["ownerReferences"][0]["uid"] == sets[0]["metadata"]["uid"]));
        member.until(&format!("{deployments}/web"), |web| web["status"]["updatedReplicas"] == replicas).await;
        member.event("shop", "web", "ScalingReplicaSet").await;

        let pod = text(&until_count(member, &pods("report"), 1).await[0]["metadata"]["name"]);
        let succeeded = json!({"status": {"phase": "Succeeded"}});
        member.patch(&format!("/api/v1/namespaces/shop/pods/{pod}/status"), &succeeded).await;
        member.until(&format!("{jobs}/report"), |job| job["status"]["completionTime"].is_string()).await;
    }

    // A change on one member is that member's alone.
    east.kubectl("shop").run("scale deployment web --replicas 1").await.stdout();
    until_count(&east, &pods("web"), 1).await;
    west.delete(&format!("{deployments}/web")).await;
    until_count(&west, &pods("web"), 0).await;
    until_count(&east, &pods("web"), 1).await;

    for (name, member, _) in members {
        let stored = member.kubectl("shop").run("get deployments,replicasets,jobs,pods,events -o yaml").await.stdout();
        assert!(!stored.contains(&format!("@{name}")) && !stored.contains("flagship.dev/"), "{stored}");
    }
    assert!(manager.exit_status().is_none() && !manager.log().contains("panic"), "{}", manager.log());
}

#[tokio::test]
async fn owners_and_namespace_fields_are_qualified_when_read_and_native_when_stored() {
    let world = World::start(&[]).await;
    let node = world.east.create("/api/v1/nodes", &json!({"metadata": {"name": world.ns}})).await;
    let map = world.east.create(&world.path("configmaps"), &json!({"metadata": {"name": "owner"}})).await;
    let owner = |object: &Value| {
        let metadata = &object["metadata"];
        json!({"apiVersion": "v1", "kind": object["kind"], "name": metadata["name"], "uid": metadata["uid"]})
    };
    let binding = json!({
        "metadata": {"name": "child", "ownerReferences": [owner(&node), owner(&map)]},
        "roleRef": {"kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "name": "app", "namespace": world.ns}],
    });
    let bindings =
        |namespace| world.fill(&format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings"));
    world.east.create(&bindings("$ns"), &binding).await;
    let shown = |binding: &Value| {
        let fields = [
            "/metadata/name",
            "/metadata/namespace",
            "/metadata/ownerReferences/0/name",
            "/metadata/ownerReferences/1/name",
            "/subjects/0/namespace",
        ];
        fields.map(|pointer| text(binding.pointer(pointer).unwrap())).join(" ")
    };

    for (names, namespace, expected) in [
        ("QualifiedNamespaces", "$ns@$east", "child $ns@$east $ns@$east owner $ns@$east"),
        ("Qualified", "$ns", "child@$east $ns $ns@$east owner@$east $ns"),
    ] {
        let view = world.view(&names.to_lowercase(), json!({"names": names})).await;
        let list = view.get(&bindings("$ns")).await.ok();
        let mut read = list["items"][0].clone();
        assert_eq!(shown(&read), world.fill(expected));
        read["metadata"]["labels"] = json!({"through": names});
        let path = format!("{}/{}", bindings(namespace), text(&read["metadata"]["name"]));
        assert_eq!(shown(&view.send("PUT", &path, &read).await.ok()), world.fill(expected));
        let stored = world.east.get(&format!("{}/child", bindings("$ns"))).await.ok();
        assert_eq!(shown(&stored), world.fill("child $ns $ns owner $ns"));

        read["metadata"]["ownerReferences"][0]["name"] = world.fill("$ns@$west").into();
        assert!(view.send("PUT", &path, &read).await.failure(400).contains("two members"));
    }
}
