//! A load for an API server with `--goaway-chance`. Its clients never try again, so every retry is flagship's.

use futures::future::join_all;
use serde_json::json;

use crate::{Client, Reply};

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

pub struct Outcome {
    pub failures: Vec<Reply>,
    pub applied_twice: usize,
}

/// Has each of so many `clients` make `count` writes and reads through `proxy`, and then looks at what `server` holds.
pub async fn read_and_write(proxy: &Client, server: &Client, clients: usize, count: usize) -> Outcome {
    let run = async |client: usize| {
        let connection = proxy.connect().await;
        let mut replies = Vec::new();
        for number in 0..count {
            // The server makes up the name, so a write that it got twice is stored twice.
            let metadata = json!({"generateName": "shed-", "labels": {"write": format!("{client}-{number}")}});
            let padding = "x".repeat(if number % 20 == 0 { 100_000 } else { 100 });
            let object = json!({"metadata": metadata, "data": {"padding": padding}});
            replies.push(connection.send("POST", CONFIG_MAPS, object.to_string()).await);
            replies.push(connection.send("GET", "/api/v1/namespaces/default", "").await);
        }
        replies.retain(|reply| reply.code >= 300);
        replies
    };
    let failures = join_all((0..clients).map(run)).await.into_iter().flatten().collect();
    let stored = server.get(&format!("{CONFIG_MAPS}?labelSelector=write")).await.ok();
    let stored = stored["items"].as_array().unwrap();
    let distinct: std::collections::HashSet<_> =
        stored.iter().map(|item| &item["metadata"]["labels"]["write"]).collect();
    Outcome { failures, applied_twice: stored.len() - distinct.len() }
}
