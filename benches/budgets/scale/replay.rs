//! Any number of members in one light server, each playing back one real API server's pods from 50 ms away.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::request::Parts;
use serde_json::Value;
use testbed::{Ca, FakeReply, FakeServer, fields};
use tokio::sync::watch;

const DISTANCE: Duration = Duration::from_millis(50);

pub struct Replay {
    pub server: FakeServer,
    pub state: Arc<State>,
}

pub struct State {
    /// The pods as JSON, each with a comma before it.
    items: Vec<Bytes>,
    event: Bytes,
    /// The bytes of lists that have been sent.
    pub sent_bytes: AtomicUsize,
    /// Whether members under `/stalling` answer only probes.
    pub stalls: AtomicBool,
    /// Each member's version. Raising it sends that many events.
    pub events: watch::Sender<usize>,
}

impl Replay {
    pub async fn start(pods: &[Value]) -> Self {
        let mut event = pods[0].clone();
        (event["kind"], event["apiVersion"], event["metadata"]["resourceVersion"]) =
            ("Pod".into(), "v1".into(), "#########".into());
        let state = Arc::new(State {
            items: pods.iter().map(|pod| format!(",{pod}").into()).collect(),
            event: format!("{{\"type\":\"MODIFIED\",\"object\":{event}}}\n").into(),
            sent_bytes: AtomicUsize::new(0),
            stalls: AtomicBool::new(false),
            events: watch::Sender::new(100_000_000),
        });
        let shared = state.clone();
        Self {
            server: FakeServer::start(Some((&Ca::new("replay"), "h2")), move |head, _| shared.clone().answer(head))
                .await,
            state,
        }
    }
}

impl State {
    /// The size of one member's items.
    pub fn unpaged_bytes(&self) -> usize {
        self.items.iter().map(Bytes::len).sum()
    }

    async fn answer(self: Arc<Self>, head: Parts) -> FakeReply {
        tokio::time::sleep(DISTANCE).await;
        let query = fields(head.uri.query().unwrap_or_default().as_bytes());
        let number = |key: &str| query.get(key).and_then(|text| text.parse::<usize>().ok());
        match head.uri.path().rsplit('/').next() {
            Some("version") => FakeReply::new(200, r#"{"gitVersion":"v1.99.0"}"#),
            Some("selfsubjectaccessreviews") => FakeReply::new(201, r#"{"status":{"allowed":true}}"#),
            Some("pods") if self.stalls.load(Relaxed) && head.uri.path().starts_with("/stalling") => {
                std::future::pending().await
            }
            Some("pods") if query.contains_key("watch") => self.watch(number("resourceVersion").unwrap()),
            Some("pods") => self.list(number("continue").unwrap_or(0), number("limit").unwrap_or(usize::MAX)),
            _ => FakeReply::new(403, "{}"),
        }
    }

    fn list(&self, start: usize, limit: usize) -> FakeReply {
        let end = start.saturating_add(limit).min(self.items.len());
        let version = *self.events.borrow();
        let more = if end < self.items.len() {
            format!(r#","continue":"{end}","remainingItemCount":{}"#, self.items.len() - end)
        } else {
            String::new()
        };
        let mut body = format!(
            r#"{{"kind":"PodList","apiVersion":"v1","metadata":{{"resourceVersion":"{version}"{more}}},"items":["#
        )
        .into_bytes();
        for (index, item) in self.items[start..end].iter().enumerate() {
            body.extend_from_slice(if index == 0 { &item[1..] } else { item });
        }
        body.extend_from_slice(b"]}");
        self.sent_bytes.fetch_add(body.len(), Relaxed);
        FakeReply::new(200, body)
    }

    /// Each event is a write of its own, as from an API server.
    fn watch(self: Arc<Self>, from: usize) -> FakeReply {
        let at = self.event.windows(9).position(|window| window == b"#########").unwrap();
        let events = stream::unfold((self.events.subscribe(), from, self), move |(mut all, sent, state)| async move {
            all.wait_for(|&count| count > sent).await.ok()?;
            let mut event = state.event.to_vec();
            event[at..at + 9].copy_from_slice((sent + 1).to_string().as_bytes());
            Some((Bytes::from(event), (all, sent + 1, state)))
        });
        FakeReply::streaming(200, events.map(Ok))
    }
}
