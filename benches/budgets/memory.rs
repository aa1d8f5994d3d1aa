//! The daemon's resident memory, when idle and while it merges large lists.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use serde_json::json;
use testbed::{Client, Cluster, FakeMember, FakeReply, argocd, azure::Azure, eventually, expect, proxmox::Proxmox};

use crate::{
    fleet::{Fleet, LIST, MEMBERS, stop},
    measure::{download, resident_memory},
    report::Report,
};

const ROUNDS: usize = 3;
const CONCURRENT_LISTS: usize = 8;
const REPETITIONS: usize = 10;
/// A merged list of the standard load that is smaller than this has lost items.
const MIN_LIST_BYTES: usize = 30_000_000;
const IMPORTERS: [&str; 4] = ["capi", "argocd", "fleet", "profile"];
/// The namespace that every importer watches.
const IMPORTS: &str = "imports";
const DAEMON_ACCOUNT: &str = "system:serviceaccount:flagship-system:flagship";

pub async fn run(fleet: &Fleet, report: &mut Report) {
    eprintln!("Measuring memory...");
    let idle = idle_with_every_module(fleet).await;
    report.memory("Idle memory, every module on", Some(resident_memory(fleet.nginx.id(), "VmRSS")), idle, 30.0);

    let peak = peak_while_listing(fleet, "real", MIN_LIST_BYTES).await;
    list_concurrently(&fleet.through_nginx).await;
    let nginx = resident_memory(fleet.nginx.id(), "VmHWM");
    report.memory("Peak memory, 8 whole lists at once", Some(nginx), peak, 64.0);

    // Ten times the pods would take the API servers minutes to store, so their recorded replies are played ten times.
    let mut replays = Vec::new();
    for (name, member) in MEMBERS.iter().zip(&fleet.direct) {
        let chunks = with_repeated_items(&member.get(LIST).await.body);
        let body = move || futures::stream::iter(chunks.clone().into_iter().map(Ok));
        let replay = FakeMember::start("h2", move |_| FakeReply::streaming(200, body())).await;
        fleet.register(&format!("{name}-replay"), "replay", &replay.client, "unused").await;
        replays.push(replay);
    }
    let peak = peak_while_listing(fleet, "replay", REPETITIONS * MIN_LIST_BYTES).await;
    report.memory("The same at 100,000 pods (replayed)", None, peak, 64.0);
}

/// The chunks of a list that holds each of `list`'s items [`REPETITIONS`] times.
fn with_repeated_items(list: &Bytes) -> Vec<Bytes> {
    const ITEMS: &[u8] = b"\"items\":[";
    let start = memchr::memmem::find(list, ITEMS).unwrap() + ITEMS.len();
    let end = memchr::memrchr(b']', list).unwrap();
    let mut chunks = vec![list.slice(..end)];
    for _ in 1..REPETITIONS {
        chunks.extend([Bytes::from(","), list.slice(start..end)]);
    }
    chunks.push(list.slice(end..));
    chunks
}

/// Peak resident memory in MiB of a fresh daemon that merges the lists of the members of one kind.
async fn peak_while_listing(fleet: &Fleet, kind: &str, min_bytes: usize) -> f64 {
    let (daemon, proxy) = fleet.daemon(kind).await;
    for _ in 0..ROUNDS {
        let sizes = list_concurrently(&[proxy.under("/clusters/*")]).await;
        assert!(sizes.iter().all(|&size| size > min_bytes), "{sizes:?}");
    }
    let peak = resident_memory(daemon.id(), "VmHWM");
    stop(daemon).await;
    peak
}

/// Downloads [`CONCURRENT_LISTS`] lists from each server at once, and returns their sizes.
async fn list_concurrently(servers: &[Client]) -> Vec<usize> {
    let clients = servers.iter().cycle().take(CONCURRENT_LISTS * servers.len());
    join_all(clients.map(async |client| download(&client.connect().await, LIST).await)).await
}

/// Resident memory in MiB, once the daemon leads, its importers watch their sources, and it has settled.
async fn idle_with_every_module(fleet: &Fleet) -> f64 {
    prepare_for_every_module(&fleet.hub).await;
    let azure = Azure::start().await;
    let proxmox = Proxmox::start().await;
    let link = argocd::Link::default();
    let settings = [
        azure.settings(),
        link.principal_settings(),
        ["access", "token_requestor", "gardener", "csr_approver", "importers"]
            .map(|name| format!("{name}.enabled=true"))
            .into(),
        IMPORTERS.map(|name| format!("importers.{name}=[{{namespaces: [{IMPORTS}]}}]")).into(),
        vec![format!("csr_approver.proxmox={}", proxmox.config(true))],
    ];
    let daemon = fleet.daemon_with(&settings.concat()).await;
    eventually("every importer to be watching", async || {
        let (_, metrics) = daemon.admin("/metrics", "").await?;
        let is_synced = |line: &&str| line.starts_with("flagship_importer_synced") && line.ends_with(" 1");
        let synced = metrics.lines().filter(is_synced).count();
        expect(synced == IMPORTERS.len(), synced)
    })
    .await;
    daemon.until_metric("flagship_leader", Some(1.0)).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let memory = resident_memory(daemon.id(), "VmRSS");
    stop(daemon).await;
    memory
}

/// Installs other projects' CRDs and the importers' rights. A module that lacks them only waits, in less memory.
async fn prepare_for_every_module(hub: &Cluster) {
    for (file, kind, scope, has_status) in [
        ("gardener-cluster", "extensions.gardener.cloud/v1alpha1/Cluster", "Cluster", false),
        ("gardener-extension", "extensions.gardener.cloud/v1alpha1/Extension", "Namespaced", true),
        ("gardener-managedresource", "resources.gardener.cloud/v1alpha1/ManagedResource", "Namespaced", true),
        ("fleet-cluster", "fleet.cattle.io/v1alpha1/Cluster", "Namespaced", true),
        ("clusterprofile", "multicluster.x-k8s.io/v1alpha1/ClusterProfile", "Namespaced", true),
    ] {
        hub.install_crd(file, kind, scope, has_status).await;
    }
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let cluster_api = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "clusters.cluster.x-k8s.io"},
        "spec": {
            "group": "cluster.x-k8s.io", "scope": "Namespaced", "names": {"plural": "clusters", "kind": "Cluster"},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
        },
    });
    hub.apply(&cluster_api.to_string()).await;

    hub.apply(include_str!("../../manifests/components/access/rbac.yaml")).await;
    hub.create_namespace(IMPORTS).await;
    for importer in IMPORTERS {
        hub.bind(Some(IMPORTS), &format!("flagship-import-{importer}"), "User", DAEMON_ACCOUNT).await;
    }
}
