//! A real kubelet and a real registry.

use std::process::Command;

use serde_json::json;
use testbed::{Node, Output, Process, azure::binding, free_port, node::IMAGE, scratch};

use super::*;

#[tokio::test]
#[ignore = "needs the real kubelet: make test-node"]
async fn the_kubelet_pulls_with_the_secret_and_not_without() {
    let it =
        Registry::start(&["acr_pull.identities=[{ids: ['*'], clusters: {selector: ''}, namespaces: ['*']}]"]).await;
    // containerd sends everything for the registry's name to loopback. The sandbox has no other network.
    let (port, directory) = (free_port(), scratch("registry"));
    std::fs::create_dir_all("/run/registries/shop.azurecr.io").unwrap();
    let hosts = format!("server = 'http://127.0.0.1:{port}'\n[host.'http://127.0.0.1:{port}']");
    std::fs::write("/run/registries/shop.azurecr.io/hosts.toml", hosts).unwrap();
    let node = Node::start(&it.east, false).await;
    it.bind(&it.east, binding("web"), json!({})).await;

    let (user, password) = ("00000000-0000-0000-0000-000000000000", it.password(&it.east, "acr-pull-web", "").await);
    std::fs::write(directory.join("users"), format!("{user}:{}\n", bcrypt::hash(&password, 4).unwrap())).unwrap();
    let config = json!({
        "version": "0.1", "http": {"addr": format!("127.0.0.1:{port}")}, "storage": {"filesystem": {"rootdirectory": directory}},
        "auth": {"htpasswd": {"realm": "test", "path": directory.join("users")}},
    });
    std::fs::write(directory.join("config.yaml"), config.to_string()).unwrap();
    let registry =
        Process::spawn("registry", Command::new("docker-registry").arg("serve").arg(directory.join("config.yaml")));
    registry.logged("listening on").await;
    let mut push = Command::new("ctr");
    push.args([
        "-n",
        "k8s.io",
        "images",
        "push",
        "--plain-http",
        "--user",
        &format!("{user}:{password}"),
        &format!("127.0.0.1:{port}/web:1"),
        IMAGE,
    ]);
    Output::of(push, "").await.stdout();

    let mut spec = Node::pod_spec("sleep 1000");
    (spec["containers"][0]["image"], spec["containers"][0]["imagePullPolicy"]) =
        ("shop.azurecr.io/web:1".into(), "Always".into());
    it.east.create(&it.path("pods"), &json!({"metadata": {"name": "without"}, "spec": spec})).await;
    it.east.event(&it.ns, "without", "401 Unauthorized").await;
    spec["imagePullSecrets"] = json!([{"name": "acr-pull-web"}]);
    node.run_pod(&it.east, &it.ns, json!({"name": "with"}), spec).await;
}
