//! Kubelets' serving certificates, against a fake of Proxmox.

use std::ops::Deref;

use rcgen::{DnType, IsCa, SanType};
use serde_json::{Value, json};
use testbed::{
    Client, Cluster, Daemon, Etcd, Node, Output, base64, eventually, expect, free_port, node,
    proxmox::{Proxmox, REQUESTS, as_node, signing_request},
    scratch,
};
use tokio::sync::{Mutex, MutexGuard};

use crate::world::{Site, Stage, flagship, text};

const RBAC: &str = include_str!("../../manifests/components/csr-approver/rbac.yaml");

/// Requests are cluster-scoped, so these tests take turns.
struct Approver {
    daemon: Daemon,
    stage: Stage,
    _turn: MutexGuard<'static, ()>,
}

impl Deref for Approver {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

impl Approver {
    async fn start(settings: &[&str]) -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        let (turn, stage) = (TURN.lock().await, Stage::new().await);
        let prepare = async |site: &Site| tokio::join!(site.apply(RBAC), site.delete(REQUESTS));
        tokio::join!(
            prepare(&stage.hub),
            prepare(&stage.east),
            prepare(&stage.west),
            stage.register(&stage.east),
            stage.register(&stage.west)
        );
        let own = ["csr_approver.enabled=true", "csr_approver.clusters={hub: true, selector: ''}"];
        Self { daemon: stage.lead(&[&own, settings].concat()).await, stage, _turn: turn }
    }

    /// Files a node's request, and returns its name.
    async fn ask(&self, site: &Site, node: &str, names: &[&str]) -> String {
        self.file(&as_node(site, node), signing_request("", node, names, |_| ())).await
    }

    async fn file(&self, requester: &Client, mut request: Value) -> String {
        request["metadata"] = json!({"generateName": format!("{}-", self.ns)});
        text(&requester.create(REQUESTS, &request).await["metadata"]["name"])
    }
}

async fn decision(cluster: &Client, name: &str) -> Value {
    cluster.get(&format!("{REQUESTS}/{name}")).await.ok()["status"]["conditions"].take()
}

async fn until_decided(cluster: &Client, name: &str, verdict: &str) {
    let decided =
        cluster.until(&format!("{REQUESTS}/{name}"), |request| request["status"]["conditions"].is_array()).await;
    let condition = &decided["status"]["conditions"][0];
    assert_eq!((&condition["type"], &condition["status"]), (&json!(verdict), &json!("True")), "{condition}");
}

async fn stays_pending(cluster: &Cluster, name: &str, event: &str) {
    cluster.event("default", name, event).await;
    assert_eq!(decision(cluster, name).await, Value::Null);
}

#[tokio::test]
async fn proxmox_must_vouch_for_every_name_of_one_running_guest_in_scope() {
    let pve = Proxmox::start().await;
    pve.state().privileges.extend(["Pool.Audit", "VM.GuestAgent.Audit"]);
    let mut config = pve.config(true);
    (config["pool"], config["dns_suffixes"], config["guest_agent_prefixes"]) =
        ("k8s-{cluster}".into(), json!(["example.com"]), json!(["10.1.0.0/24", "127.0.0.0/8"]));
    (config["fallback_urls"], config["url"]) =
        (json!([config["url"]]), format!("https://127.0.0.1:{}", free_port()).into());
    let it = Approver::start(&[&format!("csr_approver.proxmox={config}")]).await;
    let add = |name: &str, ipconfig: &str, mut overrides: Value| {
        overrides["pool"] = it.fill(overrides["pool"].as_str().unwrap_or("k8s-$east")).into();
        pve.add(name, ipconfig, overrides);
    };
    add(
        "a",
        "gw=10.0.0.1,ip=10.0.0.5/24,ip6=fd00::5/64",
        json!({"pending": {"ipconfig0": "ip=10.0.0.6/24"}, "agent": ["10.0.0.6"]}),
    );
    add("a", "ip=10.0.0.7/24", json!({"status": "stopped"}));
    add("a", "ip=10.0.0.8/24", json!({"template": 1}));
    add("box", "", json!({"type": "lxc", "config": {"hostname": "box", "net3": "name=eth0,ip=10.0.0.9/24,ip6=auto"}}));
    add("dhcp", "ip=dhcp", json!({"agent": ["10.1.0.4", "10.2.0.4"]}));
    let config = json!({"hostname": "leased", "net0": "name=eth0,ip=dhcp"});
    add("leased", "", json!({"type": "lxc", "config": config, "agent": ["10.1.0.6"]}));
    for name in ["Worker-A", "worker-b.example.com", "pair", "Pair.example.com"] {
        add(name, "ip=10.0.0.14/24", json!({}));
    }
    add("mute", "ip=dhcp", json!({}));
    add("theirs", "ip=10.0.0.10/24", json!({"pool": "k8s-$west"}));
    (0..2).for_each(|_| add("twin", "ip=10.0.0.11/24", json!({})));
    add("far", "ip=10.0.0.12/24", json!({"node": "offline"}));
    add("new", "ip=10.0.0.13/24", json!({"status": "unknown", "name": null, "template": null}));

    for (site, node, names) in [
        (&it.east, "a", &["a", "A.Example.com.", "10.0.0.5", "fd00:0::5"][..]),
        (&it.east, "box", &["box", "10.0.0.9"]),
        (&it.east, "dhcp", &["10.1.0.4"]),
        (&it.east, "leased", &["leased", "10.1.0.6"]),
        (&it.east, "worker-a", &["worker-a", "10.0.0.14"]),
        (&it.east, "worker-b", &["worker-b", "worker-b.example.com", "10.0.0.14"]),
        (&it.west, "theirs", &["theirs", "10.0.0.10"]),
    ] {
        until_decided(site, &it.ask(site, node, names).await, "Approved").await;
    }
    let mut late = String::new();
    for (node, names, event) in [
        ("a", &["a", "10.0.0.5", "kubernetes.default.svc"][..], "ForeignName: the name \"kubernetes.default.svc\""),
        ("a", &["*.example.com"], "ForeignName"),
        ("a", &["a", "10.0.0.1"], "ForeignAddress: the address 10.0.0.1"),
        ("a", &["10.0.0.0"], "ForeignAddress"),
        ("a", &["10.0.0.6"], "ForeignAddress"),
        ("a", &["10.0.0.7"], "ForeignAddress"),
        ("dhcp", &["10.2.0.4"], "UnknownAddress: the address 10.2.0.4"),
        ("dhcp", &["127.0.0.1"], "UnknownAddress"),
        ("mute", &["10.1.0.5"], "answered 500"),
        ("theirs", &["theirs"], "is in another pool"),
        ("twin", &["twin"], "all match twin"),
        ("pair", &["pair"], "all match pair"),
        ("leased", &["10.1.0.7"], "the guest does not report it"),
        ("far", &["far"], "host is unreachable"),
        ("new", &["new", "10.0.0.13"], "NodeNotFound"),
    ] {
        late = it.ask(&it.east, node, names).await;
        stays_pending(&it.east, &late, event).await;
    }
    assert!(
        it.daemon.metric(&it.fill("flagship_csr_oldest_pending_timestamp_seconds{cluster=\"$east\"}")).await.is_some()
    );
    assert_eq!(
        it.daemon.metric("flagship_csr_decisions_total{decision=\"mismatch\",reason=\"ForeignName\"}").await,
        Some(2.0)
    );

    pve.state()
        .guests
        .last_mut()
        .unwrap()
        .as_object_mut()
        .unwrap()
        .extend([("name".into(), "new".into()), ("status".into(), "running".into())]);
    until_decided(&it.east, &late, "Approved").await;
    assert!(!it.daemon.log().contains("a-proxmox-secret"));
}

#[tokio::test]
async fn a_missing_privilege_is_named_on_the_request_and_by_doctor() {
    let pve = Proxmox::start().await;
    pve.add("a", "ip=10.0.0.5/24", json!({"pool": "k8s"}));
    let mut config = pve.config(true);
    config["pool"] = "k8s".into();
    let it = Approver::start(&[&format!("csr_approver.proxmox={config}")]).await;
    let request = it.ask(&it.east, "a", &["a"]).await;
    stays_pending(&it.east, &request, "Pool.Audit on /pool/k8s").await;
    let admin = it.hub.kubectl("default");
    let until_doctor_objects = async |objects: bool| {
        eventually("doctor", async || {
            let report = Output::of(admin.command(flagship(), &it.fill("doctor --namespace $ns")), "").await;
            let is_objection = |line: &str| line.starts_with("FAIL") && line.contains("Pool.Audit on /pool/k8s");
            expect(report.out.lines().any(is_objection) == objects, report)
        })
        .await;
    };
    until_doctor_objects(true).await;
    pve.state().privileges.push("Pool.Audit");
    tokio::join!(until_decided(&it.east, &request, "Approved"), until_doctor_objects(false));
}

#[tokio::test]
async fn only_a_kubelets_own_request_passes_and_an_outage_never_denies() {
    let pve = Proxmox::start().await;
    pve.add("a", "ip=10.0.0.5/24", json!({"tags": "k8s;prod", "agent": ["10.0.0.6"]}));
    pve.add("b", "ip=10.0.0.5/24", json!({"tags": "k8s-old"}));
    let mut config = pve.config(false);
    config["tag"] = "k8s".into();
    let it = Approver::start(&[
        &format!("csr_approver.proxmox={config}"),
        "csr_approver.deny=true",
        "csr_approver.max_expiration_seconds=3600",
    ])
    .await;
    let (hub, node) = (&it.hub, as_node(&it.hub, "a"));
    let good = || signing_request("", "a", &["a"], |_| ());
    let with = |field: &str, value: Value| {
        let mut request = good();
        request["spec"][field] = value;
        request
    };
    let other_signer = it.file(&node, with("signerName", "example.com/other".into())).await;
    until_decided(
        hub,
        &it.file(&node, with("usages", json!(["server auth", "key encipherment", "digital signature"]))).await,
        "Approved",
    )
    .await;

    let with_key = async |key: &str| {
        let subject = "-subj /O=system:nodes/CN=system:node:a -addext subjectAltName=DNS:a";
        let mut openssl = std::process::Command::new("openssl");
        openssl.args(format!("req -new -newkey {key} -nodes -keyout key {subject}").split(' '));
        openssl.current_dir(scratch("key"));
        with("request", base64(Output::of(openssl, "").await.stdout()).into())
    };
    let strong = with_key("ec -pkeyopt ec_paramgen_curve:P-521 -sha512").await;
    until_decided(hub, &it.file(&node, strong).await, "Approved").await;
    let outsider =
        hub.with_header("impersonate-user", "system:node:a").with_header("impersonate-group", "system:masters");
    for (requester, request, reason) in [
        (&hub.under(""), good(), "NotANode"),
        (&outsider, good(), "NotANode"),
        (&as_node(hub, "b"), good(), "WrongSubject"),
        (
            &node,
            signing_request("", "a", &["a"], |it| {
                it.distinguished_name.push(DnType::OrganizationName, "system:masters")
            }),
            "WrongSubject",
        ),
        (
            &node,
            signing_request("", "a", &["a"], |it| {
                it.subject_alt_names.push(SanType::URI("spiffe://a".try_into().unwrap()))
            }),
            "WrongNameKind",
        ),
        (
            &node,
            signing_request("", "a", &["a"], |it| it.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained)),
            "MalformedRequest",
        ),
        (&node, with("usages", json!(["digital signature", "server auth", "client auth"])), "WrongUsages"),
        (&node, with("expirationSeconds", 3601.into()), "TooLongLived"),
        (&node, with_key("rsa:1024").await, "WeakKey"),
        (&node, signing_request("", "a", &["10.0.0.6"], |_| ()), "ForeignAddress"),
    ] {
        let name = it.file(requester, request).await;
        until_decided(hub, &name, "Denied").await;
        assert_eq!(decision(hub, &name).await[0]["reason"], reason);
    }
    stays_pending(hub, &it.ask(hub, "b", &["b"]).await, "NodeNotFound").await;
    assert!(pve.state().paths.iter().all(|path| !path.contains("agent")), "the guest agent is opt-in");

    // Meanwhile its ticket lapses, and the request is replaced by a bad one of the same name.
    pve.state().is_down = true;
    pve.state().tickets.clear();
    eventually("its earlier answers to go stale", async || {
        let event = hub.event("default", &it.file(&node, good()).await, "").await;
        expect(event.contains("InventoryUnavailable"), event)
    })
    .await;
    let (waiting, swapped) = (it.file(&node, good()).await, it.file(&node, good()).await);
    stays_pending(hub, &waiting, "InventoryUnavailable").await;
    hub.delete(&format!("{REQUESTS}/{swapped}")).await;
    node.create(REQUESTS, &signing_request(&swapped, "a", &["b"], |_| ())).await;
    pve.state().is_down = false;
    tokio::join!(until_decided(hub, &waiting, "Approved"), until_decided(hub, &swapped, "Denied"));
    assert_eq!(decision(hub, &other_signer).await, Value::Null);
}

#[tokio::test]
async fn each_cluster_has_its_own_inventory() {
    let inventories = "csr_approver.inventories=[\
        {clusters: {selector: member=$east}, machines: {namespace: $ns}},\
        {clusters: {selector: member=$west}, rules: {name_pattern: 'local.*', ip_prefixes: [127.0.0.0/8, '::1/128']}}]";
    let it = Approver::start(&[inventories]).await;
    stays_pending(&it.hub, &it.ask(&it.hub, "a", &["a"]).await, "NoInventory").await;
    until_decided(&it.west, &it.ask(&it.west, "localhost", &["localhost", "127.0.0.1"]).await, "Approved").await;
    stays_pending(&it.west, &it.ask(&it.west, "localhost", &["localhost", "127.0.0.2"]).await, "ForeignAddress").await;

    it.hub.install_crd("capi-machine", "cluster.x-k8s.io/v1beta2,v1beta1/Machine", "Namespaced", true).await;
    let machines = it.fill("/apis/cluster.x-k8s.io/v1beta2/namespaces/$ns/machines");
    let set_status = async |name: &str, status: Value| {
        it.hub.patch(&format!("{machines}/{name}/status"), &json!({"status": status})).await
    };
    for (name, cluster) in [("own", &it.east.name), ("foreign", &it.west.name)] {
        let spec = json!({"clusterName": cluster, "bootstrap": {"dataSecretName": "a"}, "infrastructureRef": {"apiGroup": "a.example", "kind": "A", "name": "a"}});
        let metadata = json!({"name": name, "labels": {"cluster.x-k8s.io/cluster-name": cluster}});
        it.hub.create(&machines, &json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": metadata, "spec": spec})).await;
        set_status(name, json!({"nodeRef": {"name": "a"}})).await;
    }
    let addresses = |address| json!({"addresses": [{"type": "Hostname", "address": "A."}, {"type": "InternalIP", "address": address}]});
    set_status("foreign", addresses("10.0.0.6")).await;
    let early = it.ask(&it.east, "a", &["a", "10.0.0.5"]).await;
    stays_pending(&it.east, &early, "UnknownAddress").await;
    set_status("own", addresses("10.0.0.5")).await;
    until_decided(&it.east, &early, "Approved").await;
    stays_pending(&it.east, &it.ask(&it.east, "a", &["a", "10.0.0.6"]).await, "ForeignAddress").await;

    // Some providers publish no name, and write a prefix length.
    set_status("own", json!({"addresses": [{"type": "InternalIP", "address": "10.0.0.7/26"}]})).await;
    until_decided(&it.east, &it.ask(&it.east, "a", &["a", "10.0.0.7"]).await, "Approved").await;
    stays_pending(&it.east, &it.ask(&it.east, "a", &["b", "10.0.0.7"]).await, "ForeignName").await;
}

#[tokio::test]
async fn a_dry_run_only_reports() {
    let rules = "csr_approver.rules={name_pattern: a, ip_prefixes: [10.0.0.0/24], resolve: false}";
    let it = Approver::start(&[rules, "csr_approver.dry_run=true", "csr_approver.deny=true"]).await;
    let (good, bad) = (it.ask(&it.east, "a", &["a"]).await, it.ask(&it.east, "a", &["b"]).await);
    tokio::join!(
        stays_pending(&it.east, &good, "it would be approved"),
        stays_pending(&it.east, &bad, "it would be denied")
    );
}

#[tokio::test]
#[ignore = "needs the real kubelet: make test-node"]
async fn a_real_kubelet_gets_a_certificate_that_the_api_server_verifies() {
    let (stage, pve) = (Stage::new().await, Proxmox::start().await);
    let cluster = Cluster::start("verifying", &Etcd::start(), &["--kubelet-certificate-authority=$files/ca.crt"]).await;
    stage.hub.register(&stage.ns, stage.metadata("verifying"), &cluster, &cluster.prepare_as_member().await).await;
    cluster.apply(RBAC).await;
    let (_signer, node) = (cluster.run_controllers("csrsigning"), Node::start(&cluster, true).await);
    node.run(&cluster, "default", json!({"name": "web"}), "echo started; sleep 1000").await;
    let kubectl = cluster.kubectl("default");
    assert!(kubectl.run("logs web").await.complaint().contains("tls"));

    pve.add(node::NAME, &format!("ip={}/24", node::ADDRESS), json!({}));
    let _daemon = stage
        .lead(&[
            "csr_approver.enabled=true",
            "csr_approver.clusters={selector: ''}",
            &format!("csr_approver.proxmox={}", pve.config(true)),
        ])
        .await;
    cluster.until(REQUESTS, |list| list["items"][0]["status"]["certificate"].is_string()).await;
    testbed::eventually("logs", async || {
        let logs = kubectl.run("logs web").await;
        testbed::expect(logs.out == "started\n", logs)
    })
    .await;
}
