//! kubectl's verbs on twins in a Plain view. Each is right or is refused, as the manual's table says.

use futures::{StreamExt, stream};
use serde_json::json;
use testbed::workloads;

use crate::world::{Site, World};

const MANUAL: &str = include_str!("../../../docs/modules/proxy-tools.md");

/// A command as the manual has it, the manual's verdict, and texts that it prints or, after a `!`, must not print.
type Case = (&'static str, &'static str, &'static [&'static str]);

const TWINS: &str = "exists on 2 members";
const OWN_URL: &str = "/clusters/NAME";

const CASES: &[Case] = &[
    ("rollout status deploy -l app=gate --timeout 5s", "Fails", &["Waiting for deployment"]),
    ("rollout status deploy/gate", "Refused", &[TWINS]),
    ("rollout status deploy/gate@east", "Right", &["successfully rolled out"]),
    (
        "wait --for condition=Available deploy -l app=gate --timeout 5s",
        "Fails",
        &["gate@east condition met", "timed out"],
    ),
    ("wait --for jsonpath={.status.readyReplicas}=1 deploy --all --timeout 5s", "Fails", &["!gate@west condition met"]),
    ("wait --for condition=Ready pod --all --timeout 5s", "Fails", &["!idle@west condition met"]),
    ("wait --for condition=Available deploy/solo", "Right", &["solo condition met"]),
    ("wait --for delete deploy/gate", "Refused", &[TWINS]),
    ("wait --for delete deploy --field-selector metadata.name=gate", "Refused", &[TWINS, "select by label"]),
    ("wait --for delete deploy -l app=gate --timeout 5s", "Fails", &["timed out"]),
    ("wait --for delete deploy/gate@wset", "Refused", &["no member \"wset\""]),
    ("get deploy gate", "Refused", &[TWINS, "--field-selector metadata.name=gate", "all-qualified"]),
    ("get deploy gate@wset", "Refused", &["no member \"wset\""]),
    ("get deploy gate@east gate@west", "Right", &["gate@east ", "gate@west ", "!\nNAME"]),
    ("get deploy -L flagship.dev/cluster", "Right", &["$west $west\n"]),
    ("describe pod -l app=gate", "Right", &["cluster: $east", "cluster: $west"]),
    ("describe service gate@west", "Right", &["10.0.0.2", "!10.0.0.1"]),
    ("describe pvc data@west", "Refused", &["@$west`"]),
    ("events", "Right", &["Pod/idle@east", "Pod/idle@west"]),
    ("top nodes -l app=gate", "Right", &["@east 500m 25%", "@west 500m 6%"]),
    ("top pods", "Right", &["idle@east 100m", "idle@west 200m"]),
    ("logs deploy/gate@west", "Right", &["Found 2 pods, using pod/a-west"]),
    ("logs -l app=gate", "Warns", &["the matching pods are on $east, $west"]),
    ("exec deploy/gate@west -- true", "Refused", &["POD@MEMBER"]),
    ("port-forward service/gate@west :80", "Refused", &["POD@MEMBER"]),
    ("drain -l app=gate", "Refused", &[OWN_URL]),
    ("scale deploy gate --replicas 2", "Refused", &[TWINS]),
    ("set image deploy -l app=gate gate=other", "Refused", &[TWINS]),
    ("rollout restart deploy -l app=gate", "Refused", &[TWINS]),
    ("delete deploy -l app=gate", "Refused", &[TWINS]),
    ("annotate configmap canary a=b", "Warns", &["is on member $east, and no other is changed"]),
    ("apply -f canary.json", "Warns", &["is on member $east", "flagship each"]),
    ("diff -f canary.json", "Warns", &["is on member $east"]),
    ("apply -f new.json", "Refused", &[OWN_URL, "flagship each"]),
    ("apply --server-side -f new.json", "Refused", &[OWN_URL, "flagship each"]),
    ("apply --prune -l app=map -f canary.json", "Refused", &[OWN_URL]),
    ("run once@east --image a", "Right", &["pod/once@east created"]),
    ("create deploy new@east --image a", "Right", &["new@east created"]),
    ("expose deploy solo@east --port 80", "Right", &["solo@east exposed"]),
];

/// `gate` is rolled out on east and not on west, and only east has `solo` and `canary`.
async fn populate(world: &World, site: &Site, is_east: bool) {
    let deployments = world.fill("/apis/apps/v1/namespaces/$ns/deployments");
    for name in if is_east { &["gate", "solo"][..] } else { &["gate"] } {
        site.create(&deployments, &workloads::deployment(name)).await;
        let ready = u8::from(is_east);
        let status = json!({
            "observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": ready, "availableReplicas": ready,
            "conditions": [{"type": "Available", "status": if is_east { "True" } else { "False" }}],
        });
        site.patch(&format!("{deployments}/{name}/status"), &json!({"status": status})).await;
    }
    if is_east {
        workloads::running_pod(site, &world.ns, "idle", "gate").await;
    } else {
        site.create(&world.path("pods"), &workloads::pod("idle", "gate")).await;
        // kubectl prefers a pod that runs, and east's has run for longer.
        workloads::running_pod(site, &world.ns, "a-west", "gate").await;
    }
    let objects = r#"
{apiVersion: v1, kind: Service, metadata: {name: gate}, spec: {selector: {app: gate}, ports: [{port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: gate, labels: {kubernetes.io/service-name: gate}},
 addressType: IPv4, endpoints: [{addresses: [10.0.0.$n]}], ports: [{port: 80, name: ""}]}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
 spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
---
{apiVersion: v1, kind: Event, metadata: {name: e}, involvedObject: {kind: Pod, name: idle, namespace: $ns}, message: seen}
---
{apiVersion: v1, kind: Node, metadata: {name: $ns, labels: {app: gate}}, status: {allocatable: {cpu: $cores, memory: 1Gi}}}
---
{apiVersion: metrics.k8s.io/v1beta1, kind: NodeMetrics, metadata: {name: $ns, labels: {app: gate}}, usage: {cpu: 500m, memory: 1Mi}}
---
{apiVersion: metrics.k8s.io/v1beta1, kind: PodMetrics, metadata: {name: idle}, containers: [{name: gate, usage: {cpu: $n00m}}]}
"#;
    site.apply(
        &[metrics_crd("nodes", "NodeMetrics", "Cluster"), metrics_crd("pods", "PodMetrics", "Namespaced")]
            .join("\n---\n"),
    )
    .await;
    let (number, cores) = if is_east { ("1", "2") } else { ("2", "8") };
    let objects = world.fill(objects).replace("$n", number).replace("$cores", cores);
    site.kubectl(&world.ns).run_with_input("create -f -", &format!("---{objects}")).await.stdout();
}

/// Stands in for metrics-server, which needs kubelets to read from.
fn metrics_crd(plural: &str, kind: &str, scope: &str) -> String {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.metrics.k8s.io"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": "metrics.k8s.io", "scope": scope, "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
        },
    })
    .to_string()
}

#[tokio::test]
async fn every_verb_is_right_or_refused() {
    let world = World::start(&[]).await;
    populate(&world, &world.east, true).await;
    populate(&world, &world.west, false).await;
    let kubectl = world.all.kubectl(&world.ns);
    for name in ["canary", "new"] {
        let manifest =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"app": "map"}}});
        std::fs::write(kubectl.home.join(format!("{name}.json")), manifest.to_string()).unwrap();
    }
    world.east.kubectl(&world.ns).run(&format!("apply -f {}/canary.json", kubectl.home.display())).await.stdout();

    let fill = |text: &str| world.fill(&text.replace("@east", "@$east").replace("@west", "@$west"));
    let check = async |&(command, verdict, texts): &Case| {
        let output = kubectl.run(&fill(command)).await;
        let mut printed: Vec<char> = format!("{}{}", output.out, output.err).chars().collect();
        printed.dedup_by(|next, last| (*next, *last) == (' ', ' '));
        let printed = String::from_iter(printed);
        let holds = |text: &&str| printed.contains(&fill(text.trim_start_matches('!'))) != text.starts_with('!');
        let is_as_told = texts.iter().all(holds) && (output.code == Some(0)) == matches!(verdict, "Right" | "Warns");
        (!is_as_told).then(|| format!("{command}: {:?} {printed}", output.code))
    };
    // Those at the end create objects, which the others would see.
    let (reads, writes) = CASES.split_at(CASES.len() - 3);
    let mut wrong: Vec<_> = stream::iter(reads).map(check).buffered(4).collect().await;
    wrong.extend(stream::iter(writes).then(check).collect::<Vec<_>>().await);
    let wrong: Vec<String> = wrong.into_iter().flatten().collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    let stored = world.east.kubectl(&world.ns).run("get pods,deployments,services -o yaml").await.stdout();
    assert!(!stored.contains('@'), "{stored}");
}

#[test]
fn the_manual_has_the_same_table() {
    let (_, table) = MANUAL.split_once("| kubectl command |").unwrap();
    let mut documented = Vec::new();
    for row in table.lines().skip(2).take_while(|line| line.starts_with('|')) {
        let cells: Vec<&str> = row.split('|').collect();
        let verdict = cells[2].trim().split([' ', ':', ',']).next().unwrap();
        documented.extend(cells[1].split('`').skip(1).step_by(2).map(|command| (command, verdict)));
    }
    let tested = CASES.iter().map(|&(command, verdict, _)| (command.trim_end_matches(" --timeout 5s"), verdict));
    assert_eq!(documented, tested.collect::<Vec<_>>());
}
