//! The reconcilers, on the hub, against fakes of Azure and Proxmox.

use std::time::Instant;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{
    Events,
    azure::{Azure, binding},
    proxmox::{Proxmox, REQUESTS, as_node, signing_request},
};

use crate::{
    argocd::{WRITERS, send, watch_from_now},
    fleet::{Fleet, stop},
    report::Report,
};

const BINDINGS: usize = 1000;
const NODES: usize = 500;

/// Waits for `count` events that have `mark` in them.
async fn until_seen(events: &mut Events, count: usize, mark: &str) {
    for _ in 0..count {
        while !String::from_utf8(events.next_line().await.unwrap()).unwrap().contains(mark) {}
    }
}

pub async fn pull_secrets(fleet: &Fleet, report: &mut Report) {
    eprintln!("Serving {BINDINGS} AcrPullBindings...");
    let azure = Azure::start().await;
    let hub = &fleet.hub;
    let connection = hub.connect().await;
    let bindings =
        |namespace: &str| format!("/apis/acrpull.microsoft.com/v1beta2/namespaces/{namespace}/acrpullbindings");
    let core = |namespace: &str, rest: &str| format!("/api/v1/namespaces/{namespace}/{rest}");
    for namespace in ["by-hand", "by-flagship"] {
        hub.create_namespace(namespace).await;
        let create = async |number| {
            let name = format!("app-{number}");
            let mut binding = binding(&name);
            binding["spec"]["serviceAccountName"] = name.clone().into();
            binding["metadata"]["labels"] = json!({"for": namespace});
            send(&connection, "POST", &core(namespace, "serviceaccounts"), &json!({"metadata": {"name": name}})).await;
            send(&connection, "POST", &bindings(namespace), &binding).await;
        };
        stream::iter(0..BINDINGS).for_each_concurrent(WRITERS, create).await;
    }

    // What flagship has to write for each: the finalizer, the Secret, the account, an Event and the status.
    let by_hand = async |mut binding: Value| {
        let name = binding["metadata"]["name"].as_str().unwrap().to_owned();
        let path = format!("{}/{name}", bindings("by-hand"));
        let metadata = json!({"name": name});
        binding["metadata"]["finalizers"] = json!(["msi-acrpull.microsoft.com"]);
        send(&connection, "PUT", &path, &binding).await;
        let secret = json!({
            "metadata": metadata, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"},
        });
        send(&connection, "POST", &core("by-hand", "secrets"), &secret).await;
        send(
            &connection,
            "PUT",
            &core("by-hand", &format!("serviceaccounts/{name}")),
            &json!({"metadata": metadata, "imagePullSecrets": [metadata]}),
        )
        .await;
        send(
            &connection,
            "POST",
            &core("by-hand", "events"),
            &json!({"metadata": metadata, "involvedObject": {"namespace": "by-hand"}}),
        )
        .await;
        send(
            &connection,
            "PATCH",
            &format!("{path}/status"),
            &json!({"status": {"tokenExpirationTime": "2030-01-01T00:00:00Z"}}),
        )
        .await;
    };
    let listed = hub.get(&bindings("by-hand")).await.ok()["items"].take();
    let started = Instant::now();
    stream::iter(listed.as_array().unwrap().clone()).for_each_concurrent(WRITERS, by_hand).await;
    let directly = started.elapsed();

    let settings = [azure.settings(), vec!["acr_pull.selector=for=by-flagship".into()]].concat();
    let mut events = watch_from_now(hub, &bindings("by-flagship")).await;
    let daemon = fleet.daemon_with(&settings).await;
    // From its first write, so that waiting for the Lease does not count.
    until_seen(&mut events, 1, "finalizers").await;
    let started = Instant::now();
    until_seen(&mut events, BINDINGS, "tokenExpirationTime").await;
    report.rate("1,000 AcrPullBindings of one identity", BINDINGS, directly, started.elapsed(), 0.7);
    report.count("Calls to IMDS for them", azure.calls("imds"), 1);

    stop(daemon).await;
    let state = async || {
        let collections = ["secrets", "serviceaccounts", "events"]
            .map(|resource| core("by-flagship", resource))
            .into_iter()
            .chain([bindings("by-flagship")]);
        let lists = futures::future::join_all(collections.map(async |path| hub.get(&path).await.ok())).await;
        lists
            .iter()
            .flat_map(|list| list["items"].as_array().unwrap())
            .map(|object| object["metadata"]["resourceVersion"].clone())
            .collect::<Vec<_>>()
    };
    let calls = azure.state().calls.len();
    let before = state().await;
    let daemon = fleet.daemon_with(&settings).await;
    testbed::eventually("every binding to be seen", async || {
        let seen = daemon.admin("/metrics", "").await?.1.matches("\nflagship_acr_token_expiry").count();
        testbed::expect(seen == BINDINGS, seen)
    })
    .await;
    let writes = state().await.iter().filter(|version| !before.contains(version)).count();
    report.count("Calls to Azure and writes after a restart", azure.state().calls.len() - calls + writes, 0);
    stop(daemon).await;
}

pub async fn certificates(fleet: &Fleet, report: &mut Report) {
    eprintln!("Deciding {NODES} certificate requests...");
    let pve = Proxmox::start().await;
    let hub = &fleet.hub;
    let file = async |number: usize| {
        let node = format!("node-{number}");
        let address = format!("10.0.{}.{}", number / 200, number % 200 + 1);
        pve.add(&node, &format!("ip={address}/16"), json!({}));
        as_node(hub, &node).create(REQUESTS, &signing_request(&node, &node, &[&node, &address], |_| ())).await;
    };
    stream::iter(0..NODES).for_each_concurrent(8, file).await;
    let mut events = watch_from_now(hub, REQUESTS).await;
    let daemon = fleet
        .daemon_with(&["csr_approver.enabled=true".into(), format!("csr_approver.proxmox={}", pve.config(true))])
        .await;
    until_seen(&mut events, NODES, r#""type":"Approved""#).await;
    let lists = pve.state().paths.iter().filter(|path| *path == "cluster/resources").count();
    report.count("Guest lists fetched to approve 500 requests at once", lists, 5);
    stop(daemon).await;
}
