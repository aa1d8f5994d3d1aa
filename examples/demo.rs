//! A hub, a member that it dials, a member that dials it, and flagship on this machine. Run it with `make demo`.

use serde_json::json;
use testbed::{Cluster, Daemon, Etcd, Kubectl, Output, argocd, eventually, expect, tool, workloads};

const NAMESPACE: &str = "flagship-system";

#[tokio::main]
async fn main() {
    let once = std::env::args().any(|argument| argument == "--once");
    tokio::select! {
        () = demo(once) => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    testbed::clean_up();
    println!("\nStopped everything and removed its files.");
}

async fn demo(once: bool) {
    let flagship = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("flagship");
    let etcd = Etcd::start();
    println!("Starting three Kubernetes API servers: a hub, and the members east and west...");
    let start = |name| Cluster::start(name, &etcd, &[]);
    let (hub, east, west) = tokio::join!(start("hub"), start("east"), start("west"));

    println!("Adding sample workloads (there are no nodes, so nothing really runs) and starting flagship...");
    let daemon_token = hub.prepare_as_hub(&flagship).await;
    hub.register(NAMESPACE, json!({"name": "east", "labels": {"env": "prod"}}), &east, &east.prepare_as_member().await)
        .await;
    add_workloads(&east, &[("shop", "cart"), ("shop", "web"), ("payments", "ledger")]).await;
    add_workloads(&west, &[("shop", "search"), ("shop", "web")]).await;
    hub.apply(
        "{apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {name: fleet}, spec: {names: Qualified}}",
    )
    .await;
    let (link, (), agent_token) =
        (argocd::Link::default(), argocd::prepare_hub(&hub).await, argocd::prepare_member(&west).await);
    let daemon = Daemon::spawn(&flagship, &hub.with_token(&daemon_token), NAMESPACE, &link.principal_settings());
    daemon.ready().await;

    println!(
        "Starting an agent on west, which the hub reaches only through its tunnel, and giving it an Application..."
    );
    hub.apply("{apiVersion: flagship.dev/v1alpha1, kind: MemberCluster, metadata: {name: west, labels: {env: staging}}, spec: {agent: {}}}").await;
    west.bind(None, "cluster-admin", "Group", "fleet-admins").await;
    hub.create_namespace("west").await;
    hub.create(&argocd::applications("west"), &argocd::application("shop")).await;
    let settings = [link.agent_settings("west", link.port), vec!["tunnel.enabled=true".to_owned()]].concat();
    let _agent = Daemon::agent(&flagship, &west.with_token(&agent_token), &settings);
    west.until(&format!("{}/shop", argocd::applications("argocd")), |_| true).await;

    let kubectl = contexts(&hub, &daemon).await;
    eventually("both members to be ready", async || {
        let members = kubectl.run("--context hub get memberclusters").await;
        expect(members.out.matches(" Connected").count() == 2, members)
    })
    .await;
    for command in ["--context hub get memberclusters", "get pods -A", "get applications -A"] {
        print!("\n$ kubectl {command}\n{}", kubectl.run(command).await.stdout());
    }
    west.kubectl("shop").run("set image deployment web web=registry.example/web:0.9").await.stdout();
    println!("\nSomebody has changed the Deployment web on west alone.");
    let compare = "compare deploy/web -n shop";
    let mend = "each -- kubectl -n shop set image deploy/web web=registry.example/web:1.0";
    for (command, status) in [(compare, 1), (mend, 0), (compare, 0)] {
        let arguments = command.replace("kubectl", &tool("kubectl").to_string_lossy());
        let output = Output::of(kubectl.command(&flagship, &arguments), "").await;
        print!("\n$ flagship {command}\n{}{}", output.out, output.err);
        assert_eq!(output.code, Some(status));
    }
    println!(
        "\nThings to try in another terminal{}:\n\n  \
         export KUBECONFIG={} PATH={}:$PATH\n  \
         kubectl get pods -A --watch                      # both members, merged\n  \
         kubectl -n shop describe pod cart                # found on east\n  \
         kubectl -n shop get pod web                      # on both: refused, with the names to use\n  \
         kubectl -n shop label pod web@west canary=true   # just that one\n  \
         kubectl --context fleet get pods -A              # a view that qualifies every name\n  \
         kubectl --context east get namespaces            # one member, unchanged\n  \
         kubectl --context hub -n west edit application   # and see it change on west\n  \
         curl http://127.0.0.1:{}/metrics",
        if once { " (run `make demo` without ONCE to keep it all running)" } else { "" },
        kubectl.kubeconfig.display(),
        tool("kubectl").parent().unwrap().display(),
        daemon.admin_port,
    );
    if !once {
        println!("\nPress Ctrl-C to stop.");
        std::future::pending::<()>().await;
    }
}

async fn add_workloads(member: &Cluster, apps: &[(&str, &str)]) {
    for namespace in ["shop", "payments"] {
        member.create_namespace(namespace).await;
    }
    for (namespace, app) in apps {
        member.create(&format!("/apis/apps/v1/namespaces/{namespace}/deployments"), &workloads::deployment(app)).await;
        workloads::running_pod(member, namespace, app, app).await;
    }
}

async fn contexts(hub: &Cluster, daemon: &Daemon) -> Kubectl {
    let proxy = daemon.client(hub).await;
    let [all, fleet, east, west] =
        ["/clusters/*", "/views/fleet", "/clusters/east", "/clusters/west"].map(|path| proxy.under(path));
    Kubectl::with_contexts(
        &[("all", &all), ("fleet", &fleet), ("east", &east), ("west", &west), ("hub", hub)],
        "default",
    )
}
