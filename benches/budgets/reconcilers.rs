//! The reconcilers, on the hub, against fakes of Azure and Proxmox.

use std::time::{Duration, Instant};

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
    measure::resident_memory,
    report::Report,
};

const BINDINGS: usize = 1000;
const NODES: usize = 500;

/// Resident memory in MiB, once the daemon leads and has settled.
pub async fn with_every_module(fleet: &Fleet) -> f64 {
    let (azure, pve, link) = (Azure::start().await, Proxmox::start().await, testbed::argocd::Link::default());
    let enabled = ["token_requestor", "gardener", "csr_approver"].map(|module| format!("{module}.enabled=true"));
    let settings = [
        azure.settings(),
        link.principal_settings(),
        enabled.into(),
        vec![format!("csr_approver.proxmox={}", pve.config(true))],
    ];
    let daemon = fleet.daemon_with(&settings.concat()).await;
    daemon.until_metric("flagship_leader", Some(1.0)).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let memory = resident_memory(daemon.id(), "VmRSS");
    stop(daemon).await;
    memory
}

/// Waits for `count` events that have `mark` in them.
async fn until_seen(events: &mut Events, count: usize, mark: &str) {
    for _ in 0..count {
        while !String::from_utf8(events.next_line().await.unwrap()).unwrap().contains(mark) {}
    }
}

pub async fn pull_secrets(fleet: &Fleet, report: &mut Report) {
    eprintln!("Serving {BINDINGS} AcrPullBindings...");
    let (azure, hub, connection) = (Azure::start().await, &fleet.hub, fleet.hub.connect().await);
    let bindings =
        |namespace: &str| format!("/apis/acrpull.microsoft.com/v1beta2/namespaces/{namespace}/acrpullbindings");
    let core = |namespace: &str, rest: &str| format!("/api/v1/namespaces/{namespace}/{rest}");
    for namespace in ["by-hand", "by-flagship"] {
        hub.create_namespace(namespace).await;
        let create = async |number| {
            let (name, mut binding) = (format!("app-{number}"), binding(&format!("app-{number}")));
            (binding["spec"]["serviceAccountName"], binding["metadata"]["labels"]) =
                (name.clone().into(), json!({"for": namespace}));
            send(&connection, "POST", &core(namespace, "serviceaccounts"), &json!({"metadata": {"name": name}})).await;
            send(&connection, "POST", &bindings(namespace), &binding).await;
        };
        stream::iter(0..BINDINGS).for_each_concurrent(WRITERS, create).await;
    }

    // What flagship has to write for each: the finalizer, the Secret, the account, an Event and the status.
    let by_hand = async |mut binding: Value| {
        let name = binding["metadata"]["name"].as_str().unwrap().to_owned();
        let (path, metadata) = (format!("{}/{name}", bindings("by-hand")), json!({"name": name}));
        binding["metadata"]["finalizers"] = json!(["msi-acrpull.microsoft.com"]);
        send(&connection, "PUT", &path, &binding).await;
        let secret = json!({"metadata": metadata, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}});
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
    let (listed, started) = (hub.get(&bindings("by-hand")).await.ok()["items"].take(), Instant::now());
    stream::iter(listed.as_array().unwrap().clone()).for_each_concurrent(WRITERS, by_hand).await;
    let directly = started.elapsed();

    let (settings, mut events) = (
        [azure.settings(), vec!["acr_pull.selector=for=by-flagship".into()]].concat(),
        watch_from_now(hub, &bindings("by-flagship")).await,
    );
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
            .map(|it| core("by-flagship", it))
            .into_iter()
            .chain([bindings("by-flagship")]);
        let lists = futures::future::join_all(collections.map(async |path| hub.get(&path).await.ok())).await;
        lists
            .iter()
            .flat_map(|list| list["items"].as_array().unwrap())
            .map(|it| it["metadata"]["resourceVersion"].clone())
            .collect::<Vec<_>>()
    };
    let calls = azure.state().calls.len();
    let (before, daemon) = (state().await, fleet.daemon_with(&settings).await);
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
    let (pve, hub) = (Proxmox::start().await, &fleet.hub);
    let file = async |number: usize| {
        let (node, address) = (format!("node-{number}"), format!("10.0.{}.{}", number / 200, number % 200 + 1));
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
