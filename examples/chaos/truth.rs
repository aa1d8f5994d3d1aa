//! Records every write from etcd itself, which outlives the API servers and owes nothing to flagship.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use testbed::{Etcd, eventually, expect, unbase64};
use tokio::net::TcpStream;

use crate::history::{LEASE, Write};

const RECORDED: [&str; 4] = ["/secrets/", "/configmaps/chaos/", "/applications/", "/certificatesigningrequests/"];

/// A reply of JSON lines.
pub struct Lines(Incoming, Vec<u8>);

impl Lines {
    pub fn new(body: Incoming) -> Self {
        Self(body, Vec::new())
    }

    /// `None` once the reply has ended or broken.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.1.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.1.drain(..=end).collect();
                return Some(serde_json::from_slice(&line).expect("a line of a watch is not JSON"));
            }
            self.1.extend_from_slice(&self.0.frame().await?.ok()?.into_data().unwrap_or_default());
        }
    }
}

#[derive(Default)]
struct Log {
    revision: u64,
    writes: Vec<Write>,
    state: BTreeMap<String, Write>,
}

#[derive(Clone)]
pub struct Truth {
    address: String,
    log: Arc<Mutex<Log>>,
}

fn number(text: &Value) -> u64 {
    text.as_str().and_then(|it| it.parse().ok()).unwrap_or_else(|| panic!("{text} is not a revision"))
}

impl Log {
    fn add(&mut self, event: &Value) {
        let key = unbase64(&event["kv"]["key"]).trim_start_matches('/').to_owned();
        let revision = number(&event["kv"]["mod_revision"]);
        self.revision = revision;
        if key != LEASE && !RECORDED.iter().any(|part| key.contains(part)) {
            return;
        }
        if event["type"] == "DELETE" {
            self.writes.extend(self.state.remove(&key).map(|last| Write { revision, is_deletion: true, ..last }));
        } else {
            let stored = BASE64_STANDARD.decode(event["kv"]["value"].as_str().unwrap()).unwrap();
            let mut object: Value = serde_json::from_slice(&stored).unwrap();
            object["metadata"]["managedFields"].take();
            let write = Write::new(revision, key.clone(), object);
            self.state.insert(key, write.clone());
            self.writes.push(write);
        }
    }
}

impl Truth {
    pub async fn record(etcd: &Etcd) -> Self {
        let truth = Self { address: etcd.url.replace("http://", ""), log: Arc::default() };
        let everything = json!({"create_request": {"key": "AA==", "range_end": "AA=="}});
        let (mut lines, log) = (Lines::new(truth.call("watch", everything).await), truth.log.clone());
        lines.next().await.expect("etcd did not confirm the watch");
        tokio::spawn(async move {
            while let Some(line) = lines.next().await {
                line["result"]["events"].as_array().into_iter().flatten().for_each(|event| log.lock().add(event));
            }
        });
        truth
    }

    async fn call(&self, method: &str, body: Value) -> Incoming {
        let socket = TcpStream::connect(&self.address).await.unwrap();
        let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::post(format!("/v3/{method}")).header("host", &self.address);
        let reply = sender.send_request(request.body(Full::new(Bytes::from(body.to_string()))).unwrap()).await.unwrap();
        assert_eq!(reply.status(), 200, "etcd refused {method}");
        reply.into_body()
    }

    /// Waits until all that etcd has by now is recorded.
    pub async fn catch_up(&self) -> u64 {
        let reply = self.call("kv/range", json!({"key": "AA=="})).await.collect().await.unwrap().to_bytes();
        let wanted = number(&serde_json::from_slice::<Value>(&reply).unwrap()["header"]["revision"]);
        eventually("the record of etcd", async || expect(self.revision() >= wanted, self.revision())).await;
        wanted
    }

    pub async fn compact(&self) {
        drop(self.call("kv/compaction", json!({"revision": self.catch_up().await, "physical": true})).await);
    }

    /// Forgets all but the present state, and returns its revision.
    pub fn begin(&self) -> u64 {
        let mut log = self.log.lock();
        log.writes = log.state.values().cloned().collect();
        log.writes.sort_by_key(|write| write.revision);
        log.revision
    }

    pub fn revision(&self) -> u64 {
        self.log.lock().revision
    }

    pub fn writes(&self) -> Vec<Write> {
        self.log.lock().writes.clone()
    }

    pub fn get(&self, key: &str) -> Option<Write> {
        self.log.lock().state.get(key).cloned()
    }

    pub fn under(&self, prefix: &str) -> Vec<Write> {
        self.log.lock().state.values().filter(|write| write.key.starts_with(prefix)).cloned().collect()
    }

    pub async fn until(&self, key: &str, holds: impl Fn(&Write) -> bool) -> Write {
        eventually(key, async || self.get(key).filter(&holds).ok_or_else(|| "not as wanted".to_owned())).await
    }
}
