//! Sample objects. No kubelet runs them; their status is written as if one had.

use serde_json::{Value, json};

use crate::Client;

pub fn pod(name: &str, app: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": app}},
        "spec": {"containers": [{"name": app, "image": format!("registry.example/{app}:1.0")}]},
    })
}

pub fn deployment(name: &str) -> Value {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod(name, name)["spec"]});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template},
    })
}

pub async fn running_pod(cluster: &Client, namespace: &str, name: &str, app: &str) {
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    cluster.create(&pods, &pod(name, app)).await;
    let container =
        json!({"name": app, "ready": true, "restartCount": 0, "image": app, "imageID": "", "state": {"running": {}}});
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [container]});
    cluster.patch(&format!("{pods}/{name}/status"), &json!({"status": status})).await;
}
