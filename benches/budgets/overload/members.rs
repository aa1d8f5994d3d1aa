//! Any number of members in one light server, which plays back a real API server's discovery and OpenAPI.
//!
//! ConfigMaps take a megabyte each, pods are of the usual size, there are no Secrets, and a watch of widgets never stops
//! adding columns.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::request::Parts;
use serde_json::{Value, json};
use testbed::{Ca, Cluster, FakeReply, FakeServer, eventually, expect, fields};
use tokio::sync::watch;

use crate::fleet::pod;

pub const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
pub const LARGE_OBJECTS_EACH: usize = 4;
const CRDS: usize = 300;
const PODS_EACH: usize = 1000;

pub struct Members {
    pub server: FakeServer,
    pub state: Arc<State>,
}

pub struct State {
    /// Discovery and OpenAPI, by path.
    documents: HashMap<&'static str, Bytes>,
    large_object: Bytes,
    pod: Bytes,
    crafted: Bytes,
    /// Whether each member's OpenAPI has a field and an ETag of its own.
    pub differs: AtomicBool,
    /// Whether the first member answers discovery with a short text of a huge tree.
    pub is_hostile: AtomicBool,
    /// Raising it sends one large event on every watch of ConfigMaps.
    pub updates: watch::Sender<usize>,
}

fn crd(number: usize) -> Value {
    let group = format!("group-{}.example", number / 5);
    let field =
        |index: usize| (format!("field{index}"), json!({"type": "string", "description": "What it does. ".repeat(8)}));
    let spec = json!({"type": "object", "properties": (0..20).map(field).collect::<Value>()});
    let version = json!({
        "name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}},
    });
    let names = json!({"plural": format!("things{number}"), "kind": format!("Thing{number}")});
    json!({
        "metadata": {"name": format!("things{number}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
    })
}

impl Members {
    pub async fn record(source: &Cluster) -> Self {
        eprintln!("Recording an API server with {CRDS} CRDs...");
        for number in 0..CRDS {
            source.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd(number)).await;
        }
        let mut documents = HashMap::new();
        for (path, accept) in [("/apis", AGGREGATED), ("/api", AGGREGATED), ("/openapi/v2", "application/json")] {
            let document = eventually("the last CRD to be published", async || {
                let body = source.with_header("accept", accept).get(path).await.body;
                let is_complete = memchr::memmem::find(&body, format!("things{}", CRDS - 1).as_bytes()).is_some();
                expect(is_complete || path == "/api", path).map(|()| body)
            })
            .await;
            eprintln!("  {path} has {} bytes", document.len());
            documents.insert(path, document);
        }
        let large_object =
            json!({"metadata": {"name": "large", "resourceVersion": "2"}, "data": {"a": "a".repeat(1_000_000)}});
        let state = Arc::new(State {
            documents,
            large_object: large_object.to_string().into(),
            pod: pod(0).to_string().into(),
            crafted: format!(r#"{{"items":[{}0]}}"#, r#"{"":0},"#.repeat(590_000)).into(),
            differs: false.into(),
            is_hostile: false.into(),
            updates: watch::Sender::new(0),
        });
        let shared = state.clone();
        let answer = move |head: Parts, _| std::future::ready(shared.answer(&head));
        Self { server: FakeServer::start(Some((&Ca::new("light"), "h2")), answer).await, state }
    }

    pub fn reset(&self) {
        self.state.differs.store(false, Relaxed);
        self.state.is_hostile.store(false, Relaxed);
        self.state.updates.send_replace(0);
    }
}

fn chunks(parts: impl IntoIterator<Item = Bytes, IntoIter: Send + 'static>) -> FakeReply {
    FakeReply::streaming(200, stream::iter(parts).map(Ok))
}

impl State {
    fn answer(&self, head: &Parts) -> FakeReply {
        let (member, path) = head.uri.path().split_at("/light-000".len());
        let query = fields(head.uri.query().unwrap_or_default().as_bytes());
        let number = |key: &str| query.get(key).and_then(|text| text.parse::<usize>().ok());
        let list = |item: &Bytes, count: usize| list(item, count, number("continue"), number("limit"));
        match (path.rsplit('/').next().unwrap_or_default(), query.contains_key("watch")) {
            ("apis", _) if member == "/light-000" && self.is_hostile.load(Relaxed) => {
                FakeReply::new(200, self.crafted.clone())
            }
            _ if self.documents.contains_key(path) => self.document(member, path, head),
            ("version", _) => FakeReply::new(200, r#"{"gitVersion":"v1.99.0"}"#),
            ("selfsubjectaccessreviews", _) => FakeReply::new(201, r#"{"status":{"allowed":true}}"#),
            ("configmaps", true) => self.large_events(),
            ("configmaps", false) => list(&self.large_object, LARGE_OBJECTS_EACH),
            ("pods", _) => list(&self.pod, if path.contains("/few/") { 1 } else { PODS_EACH }),
            ("widgets", true) => FakeReply::streaming(200, stream::iter(2..).map(|round| Ok(new_columns(round)))),
            ("secrets", true) => FakeReply::streaming(200, stream::pending()),
            ("widgets" | "secrets", false) => list(&self.pod, 0),
            ("large", _) => FakeReply::new(200, self.large_object.clone()),
            ("a", _) => FakeReply::new(200, self.pod.clone()),
            _ => FakeReply::new(403, "{}"),
        }
    }

    fn document(&self, member: &str, path: &str, head: &Parts) -> FakeReply {
        let edition = if self.differs.load(Relaxed) { member } else { "" };
        let tag = format!("\"{edition:>128}\"").replace(' ', "0");
        if head.headers.get("if-none-match").is_some_and(|known| *known == tag) {
            return FakeReply::new(304, "");
        }
        let start = Bytes::from(format!(r#"{{"x-edition{edition}":1,"#));
        chunks([start, self.documents[path].slice(1..)]).with_header("etag", &tag)
    }

    fn large_events(&self) -> FakeReply {
        let event = [Bytes::from(r#"{"type":"MODIFIED","object":"#), self.large_object.clone(), "}\n".into()];
        let updates = stream::unfold((self.updates.subscribe(), 0), |(mut all, sent)| async move {
            all.wait_for(|&count| count > sent).await.ok()?;
            Some(((), (all, sent + 1)))
        });
        FakeReply::streaming(200, updates.flat_map(move |()| stream::iter(event.clone())).map(Ok))
    }
}

/// One page of a list of `count` copies of `item`.
fn list(item: &Bytes, count: usize, start: Option<usize>, limit: Option<usize>) -> FakeReply {
    let start = start.unwrap_or(0);
    let end = limit.map_or(count, |limit| count.min(start + limit));
    let mut metadata = json!({"resourceVersion": "1"});
    if end < count {
        metadata["continue"] = end.to_string().into();
        metadata["remainingItemCount"] = (count - end).into();
    }
    let head = Bytes::from(format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{metadata},"items":["#));
    // Small items go out together, as an API server's buffer gathers them.
    let batch_size = (16_000 / item.len()).max(1);
    let item = item.clone();
    let batch = move |first: usize| {
        let separator = Bytes::from(if first == start { "" } else { "," });
        let count = batch_size.min(end - first);
        [separator, if count == 1 { item.clone() } else { vec![&item[..]; count].join(&b',').into() }]
    };
    chunks([head].into_iter().chain((start..end).step_by(batch_size).flat_map(batch)).chain(["]}".into()]))
}

fn new_columns(round: usize) -> Bytes {
    let columns: Vec<String> = (0..256).map(|number| format!(r#"{{"name":"c-{round}-{number}"}}"#)).collect();
    let table = format!(
        r#"{{"kind":"Table","apiVersion":"meta.k8s.io/v1","metadata":{{"resourceVersion":"{round}"}},"columnDefinitions":[{}],"rows":[{{"cells":[]}}]}}"#,
        columns.join(",")
    );
    format!("{{\"type\":\"MODIFIED\",\"object\":{table}}}\n").into()
}
