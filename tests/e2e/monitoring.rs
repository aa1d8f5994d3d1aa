//! The dashboard, the alerts and the manual, against the metrics that flagship really has.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use regex::Regex;
use serde_json::{Value, json};
use testbed::{
    Client, Cluster, Daemon, Etcd, argocd,
    azure::{self, Azure},
    base64, eventually, expect, free_port,
    grpc::{AuthRequest, Grpc, SUBSCRIBE, Wire},
    proxmox::{Proxmox, REQUESTS, as_node, signing_request},
};

use crate::{
    compatibility::released_metrics,
    token_requestor::PREFIX,
    world::{MEMBERS, flagship, text, until_code},
};

const ALERTS: &str = include_str!("../../manifests/components/monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../manifests/components/monitoring/dashboard.json");
const NAMESPACE: &str = "flagship-system";

/// What Prometheus adds to each scrape, given the PodMonitor.
const TARGET: &str = r#"job="flagship",pod="flagship-0""#;

type Labels = BTreeMap<String, String>;

fn captures<'a, const N: usize>(pattern: &str, text: &'a str) -> Vec<[&'a str; N]> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found.extract().1).collect()
}

/// Every series of a reply from `/metrics`, as Prometheus would store it.
fn scraped(metrics: &str) -> Vec<(String, Labels)> {
    let pair = Regex::new(r#"(\w+)="([^"]*)""#).unwrap();
    let series = |[name, own]: [&str; 2]| {
        let labels = format!("{TARGET},{own}");
        (name.to_owned(), pair.captures_iter(&labels).map(|it| (it[1].to_owned(), it[2].to_owned())).collect())
    };
    captures(r"(?m)^(\w+)(.*)$", metrics).into_iter().chain([["up", ""]]).map(series).collect()
}

/// A metric that a query reads, with the labels that it must have and, where the query gives one, their value.
#[derive(Debug, PartialEq)]
struct Need {
    metric: String,
    labels: BTreeMap<String, Option<String>>,
}

impl Need {
    /// `template` is the legend or the annotations. Labels that it shows, or that the query groups by, are needed of every
    /// metric in the query.
    fn of(query: &str, template: &str) -> Vec<Self> {
        let grouping = r"\b(?:by|without|on|ignoring)\s*\(([^)]*)\)";
        let grouped: Vec<&str> = captures(grouping, query).into_iter().flat_map(|[list]| list.split(',')).collect();
        let grouped: Vec<&str> = grouped.into_iter().map(str::trim).filter(|label| !label.is_empty()).collect();
        for [label] in captures(r"\{\{\s*(?:\$labels\.)?(\w+)", template) {
            assert!(grouped.contains(&label), "{template} shows {label}, by which {query} does not group");
        }
        let bare = Regex::new(&format!(r"{grouping}|\[[^\]]*\]")).unwrap().replace_all(query, " ");
        let need = |[metric, selector]: [&str; 2]| {
            let mut labels: BTreeMap<_, _> = grouped.iter().map(|&label| (label.to_owned(), None)).collect();
            for [label, operator, value] in captures(r#"(\w+)\s*([=!~]+)\s*"([^"]*)""#, selector) {
                labels.insert(label.to_owned(), (operator == "=").then(|| value.to_owned()));
            }
            Self { metric: metric.to_owned(), labels }
        };
        // Any other word is taken for a metric, so that a mistake in the prefix shows too.
        let is_metric =
            |&[word, next]: &[&str; 2]| next != "(" && !["and", "bool", "offset", "or", "unless"].contains(&word);
        let words = captures(r"\b([a-zA-Z_]\w*)\s*(\{[^}]*\}|\(|)", &bare);
        let needs: Vec<Self> = words.into_iter().filter(is_metric).map(need).collect();
        assert!(!needs.is_empty(), "{query} reads no metric");
        needs
    }

    fn is_met(&self, series: &[(String, Labels)]) -> bool {
        let fits = |labels: &Labels| {
            self.labels.iter().all(|(label, wanted)| {
                labels.get(label).is_some_and(|value| wanted.as_ref().is_none_or(|wanted| wanted == value))
            })
        };
        series.iter().any(|(name, labels)| *name == self.metric && fits(labels))
    }
}

/// Of every query at any depth, since Grafana moves the panels of a collapsed row into it.
fn needs_in(document: &Value) -> Vec<Need> {
    match document {
        Value::Object(fields) if fields.contains_key("expr") => {
            Need::of(&text(&document["expr"]), &format!("{} {}", document["legendFormat"], document["annotations"]))
        }
        Value::Object(fields) => fields.values().flat_map(needs_in).collect(),
        Value::Array(items) => items.iter().flat_map(needs_in).collect(),
        _ => Vec::new(),
    }
}

/// The rows of the manual's table: metrics, and the labels that they have between them.
fn documented() -> Vec<(Vec<&'static str>, BTreeSet<&'static str>)> {
    let quoted = |cell| captures(r"`(\w+)`", cell).into_iter().map(|[word]| word);
    let rows = captures(r"(?m)^\| (`flagship_[^|]*)\|([^|]*)\|", include_str!("../../docs/reference/metrics.md"));
    rows.into_iter().map(|[names, labels]| (quoted(names).collect(), quoted(labels).collect())).collect()
}

/// Metrics' names are the only string literals that start with `flagship_`.
pub fn emitted(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| emitted(&entry.unwrap().path())).collect();
    }
    captures(r#""(flagship_\w+)"#, &fs::read_to_string(path).unwrap()).into_iter().map(|[name]| name.into()).collect()
}

#[test]
fn the_manual_names_exactly_the_metrics_in_the_source() {
    let listed: BTreeSet<String> = documented().into_iter().flat_map(|row| row.0).map(str::to_owned).collect();
    let emitted = emitted(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let (missing, stale): (Vec<_>, Vec<_>) =
        (emitted.difference(&listed).collect(), listed.difference(&emitted).collect());
    assert!(
        missing.is_empty() && stale.is_empty(),
        "docs/reference/metrics.md lacks {missing:?}, and should lose {stale:?}"
    );
}

#[test]
fn a_wrong_metric_label_or_value_in_a_query_is_noticed() {
    let series = scraped("# TYPE flagship_a counter\nflagship_a{kind=\"x\"} 1\nflagship_b{other=\"y\"} 1\n");
    let holds = |query| Need::of(query, "").iter().all(|need| need.is_met(&series));
    assert!(holds(r#"sum by (kind, pod) (rate(flagship_a{kind="x"}[5m])) > 1e3 unless flagship_a offset 1h"#));
    for query in [
        "flagship_a / flagshp_b",
        "sum by (other) (flagship_a)",
        r#"flagship_a{other!="y"}"#,
        r#"rate(flagship_a{kind="y"}[5m])"#,
    ] {
        assert!(!holds(query), "{query}");
    }
}

/// A hub of the test's own, which is its own member too: other suites' daemons would compete for its objects.
async fn hub() -> Cluster {
    let hub = Cluster::start("monitored", &Etcd::start(), &[]).await;
    hub.prepare_as_hub(flagship()).await;
    tokio::join!(
        argocd::prepare_hub(&hub),
        hub.install_crd("gardener-cluster", "extensions.gardener.cloud/v1alpha1/Cluster", "Cluster", false),
        hub.install_crd("gardener-extension", "extensions.gardener.cloud/v1alpha1/Extension", "Namespaced", true),
        hub.install_crd(
            "gardener-managedresource",
            "resources.gardener.cloud/v1alpha1/ManagedResource",
            "Namespaced",
            true
        ),
    );
    let token = hub.prepare_as_member().await;
    hub.register(NAMESPACE, json!({"name": "near"}), &hub, &token).await;
    hub.register(NAMESPACE, json!({"name": "gone"}), &hub.with_port(free_port()), &token).await;
    hub
}

/// One request that can be met, and one that cannot.
async fn ask_for_tokens(hub: &Cluster) {
    for member in ["near", "gone"] {
        let labels = json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "flagship"});
        let annotations = json!({
            "flagship.dev/mint-on": member, format!("{PREFIX}name"): "flagship-hub", format!("{PREFIX}namespace"): NAMESPACE,
        });
        let metadata = json!({"name": format!("token-{member}"), "labels": labels, "annotations": annotations});
        hub.create(&format!("/api/v1/namespaces/{NAMESPACE}/secrets"), &json!({"metadata": metadata})).await;
    }
}

/// One binding that can be served, and one whose registry is not allowed.
async fn ask_for_pull_secrets(hub: &Cluster) {
    hub.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": "app"}})).await;
    let mut refused = azure::binding("refused");
    refused["spec"]["acr"]["server"] = "registry.invalid".into();
    for binding in [azure::binding("web"), refused] {
        hub.create("/apis/acrpull.microsoft.com/v1beta2/namespaces/default/acrpullbindings", &binding).await;
    }
}

/// A shoot that has its token but never gets its rights, and so fails.
async fn add_shoot(hub: &Cluster) {
    let (namespace, api) = ("shoot--my--web", "extensions.gardener.cloud/v1alpha1");
    hub.create_namespace(namespace).await;
    let kubeconfig = hub.with_token(&hub.token(NAMESPACE, "flagship-hub", 3600).await).kubeconfig().to_string();
    for name in ["generic-token-kubeconfig", "shoot-access-extension-shoot-fleet-agent"] {
        let labels =
            json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "shoot"});
        let secret = json!({"metadata": {"name": name, "labels": labels}, "data": {"kubeconfig": base64(&kubeconfig)}});
        hub.create(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret).await;
    }
    let shoot = json!({"metadata": {"name": "web"}, "status": {"advertisedAddresses": [{"name": "external", "url": hub.url()}]}});
    let object = |kind, spec| json!({"apiVersion": api, "kind": kind, "metadata": {"name": namespace}, "spec": spec});
    let cluster = object("Cluster", json!({"cloudProfile": {}, "seed": {}, "shoot": shoot}));
    hub.create(&format!("/apis/{api}/clusters"), &cluster).await;
    let extension = object("Extension", json!({"type": "shoot-fleet-agent"}));
    hub.create(&format!("/apis/{api}/namespaces/{namespace}/extensions"), &extension).await;
}

/// Stays connected for as long as the result is kept, having sent one event that is refused.
async fn connect_agent(hub: &Cluster, principal: Client) -> testbed::grpc::Call {
    let spec = json!({"agent": {"mode": "managed"}});
    let member = json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": {"name": "far"}, "spec": spec});
    hub.create(MEMBERS, &member).await;
    let grpc = Grpc(principal, Wire::Http2);
    let log_in = async || grpc.log_in(AuthRequest::new("mtls", "managed")).await.map_err(|(_, message)| message);
    let mut call = grpc.call(SUBSCRIBE, &eventually("a login", log_in).await.access);
    call.tell("application/explode", &json!({})).await;
    call
}

#[tokio::test]
async fn every_metric_and_label_that_a_query_names_is_served() {
    let (alerts, panels) = (needs_in(&serde_saphyr::from_str(ALERTS).unwrap()), needs_in(&DASHBOARD.parse().unwrap()));
    assert!(!alerts.is_empty() && !panels.is_empty());

    let (hub, azure, proxmox) = tokio::join!(hub(), Azure::start(), Proxmox::start());
    let link = argocd::Link::default();
    let own = [
        "token_requestor.enabled=true",
        "gardener={enabled: true, timeout: 1s}",
        "acr_pull.clusters={hub: true}",
        "csr_approver={enabled: true, clusters: {hub: true}}",
        &format!("csr_approver.proxmox={}", proxmox.config(true)),
    ];
    let settings = [own.map(str::to_owned).into(), link.principal_settings(), azure.settings()].concat();
    // As the hub's admin: each module's own suite checks its RBAC.
    let daemon = Daemon::spawn(flagship(), &hub, NAMESPACE, &settings);
    daemon.ready().await;

    // Most series appear with their first event, so each module gets work, and some that fails.
    tokio::join!(ask_for_tokens(&hub), ask_for_pull_secrets(&hub), add_shoot(&hub));
    as_node(&hub, "stranger").create(REQUESTS, &signing_request("stranger", "stranger", &["stranger"], |_| ())).await;
    let _agent = connect_agent(&hub, link.client("far")).await;
    fs::write(link.directory.join("serving.crt"), "broken").unwrap();
    let proxy = daemon.client(&hub).await;
    until_code(&proxy, "/clusters/*/api/v1/namespaces", 200).await;
    until_code(&proxy, "/clusters/near/api/v1/namespaces/none", 404).await;
    let _watch = proxy.watch("/clusters/near/api/v1/namespaces?watch=1").await;

    let series = eventually("every series", async || {
        let series = scraped(&daemon.admin("/metrics", "").await?.1);
        let unmet: Vec<&Need> = alerts.iter().chain(&panels).filter(|need| !need.is_met(&series)).collect();
        expect(unmet.is_empty(), unmet).map(|()| series)
    })
    .await;

    let rows = documented();
    for (name, labels) in series.iter().filter(|(name, _)| name != "up") {
        let family = ["_bucket", "_count", "_sum"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
        let row = rows.iter().find(|row| row.0.contains(&family));
        for label in labels.keys().filter(|label| !["job", "le", "pod"].contains(&label.as_str())) {
            assert!(row.is_some_and(|row| row.1.contains(label.as_str())), "the manual lacks {name}'s label {label}");
        }
        for label in released_metrics().filter(|(metric, _)| *metric == family).flat_map(|(_, labels)| labels) {
            assert!(labels.contains_key(label), "{name} has lost the label {label}, which the release had");
        }
    }
}
