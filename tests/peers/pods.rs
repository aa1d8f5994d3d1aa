//! Logs and terminals, on a real kubelet. The oracle is an API server of the member's own Argo CD.

use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use testbed::{Node, PATIENCE, eventually, expect};
use tokio_tungstenite::tungstenite::{Message, client::IntoClientRequest};

use crate::{
    argocd::ArgoCd,
    git::GitServer,
    sites::{Layout, Site},
};

/// Types a line into the UI's terminal, and returns what is shown up to `end`.
async fn terminal(argocd: &ArgoCd, line: &str, end: &str) -> String {
    let query = "pod=web&container=main&appName=web&appNamespace=argocd&projectName=default&namespace=default&shell=sh";
    let mut request = format!("ws://127.0.0.1/terminal?{query}").into_client_request().unwrap();
    request.headers_mut().insert("cookie", "argocd.token=a.b.c".parse().unwrap());
    let connection = tokio::net::TcpStream::connect(("127.0.0.1", argocd.server_port)).await.unwrap();
    let (mut socket, _) = tokio_tungstenite::client_async(request, connection).await.unwrap();
    let mut shown = String::new();
    let mut unsent =
        Some([json!({"operation": "resize", "cols": 91, "rows": 17}), json!({"operation": "stdin", "data": line})]);
    while !shown.contains(end) {
        let message = tokio::time::timeout(PATIENCE, socket.next()).await.unwrap();
        let Message::Text(text) = message.unwrap_or_else(|| panic!("it ended after {shown:?}")).unwrap() else {
            continue;
        };
        shown += text.parse::<Value>().unwrap()["data"].as_str().unwrap();
        for message in unsent.take().into_iter().flatten() {
            socket.send(Message::text(message.to_string())).await.unwrap();
        }
    }
    shown
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn logs_and_terminals_are_the_members_own() {
    let (git, mut site) = tokio::join!(GitServer::start(), Site::start(Layout::DestinationMapping));
    let _node = Node::start(site.member(), false).await;
    let spec = Node::pod_spec("echo first; echo second; sleep 600");
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec});
    let url = git.commit_files("web", vec![("pod.json".into(), pod.to_string())]).await;
    let create = format!("app create web --repo {url} --path . --dest-name east --dest-namespace default");
    for step in [&*create, "app sync web", "app wait web --health --timeout 60"] {
        site.argocd.cli(step).await.stdout();
    }
    let own = site.on_member.as_mut().unwrap();
    own.run_server(own.redis.port).await;

    for argocd in [&*own, &site.argocd] {
        eventually("the log", async || {
            let log = argocd.cli("app logs web").await;
            expect(log.out == "first\nsecond\n", log)
        })
        .await;
        assert_eq!(argocd.cli("app logs web --tail 1 --container main").await.stdout(), "second\n");
        assert_eq!(argocd.cli("app logs web --filter fir").await.stdout(), "first\n");
        let shown = terminal(argocd, "sleep 1; busybox stty size; echo $((6 * 7))\n", "\n42").await;
        assert!(shown.contains("17 91"), "{shown:?}");
    }
}
