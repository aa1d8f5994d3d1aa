//! The guide from an empty hub to a synced guestbook, word for word.

use serde_json::json;
use testbed::{Cluster, Etcd, Workstation, deployments, free_port};

use crate::{
    argocd::{ArgoCd, QUICK_RESYNC},
    git::GitServer,
    peers,
    sites::flagship,
};

const GUIDE: &str = "guides/argocd.md";
const OUTLINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/argocd-outline.yaml");

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn leads_to_a_synced_guestbook_with_its_live_view() {
    let etcd = Etcd::start();
    let (hub, edge, git) =
        tokio::join!(Cluster::start("hub", &etcd, &[]), Cluster::start("edge", &etcd, &[]), GitServer::start());
    let spec = json!({"ports": [{"port": 80}]});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "guestbook-ui"}, "spec": spec});
    let repository = git.commit_files("examples", vec![("guestbook/ui.json".into(), service.to_string())]).await;
    let manifest = Some(peers().join("install.yaml")).filter(|real| real.exists()).unwrap_or(OUTLINE.into());
    eprintln!("Argo CD's manifest is {}", manifest.display());

    let [principal, resources, redis_proxy] = [(); 3].map(|()| free_port());
    let mut workstation = Workstation::new(&[("hub", &hub), ("edge", &edge)], flagship()).await;
    workstation.path.push(peers());
    workstation.variables.extend([
        ("ARGOCD_MANIFEST", format!("file://{}", manifest.display())),
        ("PRINCIPAL_URL", format!("https://127.0.0.1:{principal}")),
        ("REPOSITORY", repository),
    ]);
    workstation.follow(GUIDE, ..1).await;
    let (mut on_hub, mut on_member) = tokio::join!(ArgoCd::start(&hub), ArgoCd::start(&edge));
    on_member.run_controller(QUICK_RESYNC);
    workstation.variables.extend(on_hub.cli_variables());

    // Only the addresses and files that pods and Services would provide.
    let hub_settings = [
        format!("proxy.listen=127.0.0.1:{}", free_port()),
        format!("principal={{listen: '127.0.0.1:{principal}', peer_listen: '127.0.0.1:{}'}}", free_port()),
        format!("principal.resource_proxy={{listen: '127.0.0.1:{resources}', url: 'https://127.0.0.1:{resources}'}}"),
        format!("principal.redis_proxy_listen=127.0.0.1:{redis_proxy}"),
        on_hub.redis.setting("principal.redis"),
    ];
    let member_settings = [on_member.redis.setting("argocd.redis")];
    let story = async {
        workstation.follow(GUIDE, 1..3).await;
        on_hub.run_server(redis_proxy).await;
        let checked = workstation.follow(GUIDE, 3..4).await;
        let about_argo_cd: Vec<&str> = checked.lines().filter(|line| line.contains("Argo CD")).collect();
        assert!(about_argo_cd.len() == 5 && about_argo_cd.iter().all(|line| line.starts_with("ok")), "{checked}");
        let shown = workstation.follow(GUIDE, 4..).await;
        let live = edge.get("/api/v1/namespaces/default/services/guestbook-ui").await.ok();
        assert!(shown.contains("Service/guestbook-ui"), "{shown}");
        assert!(shown.contains(live["metadata"]["uid"].as_str().unwrap()), "{shown}");
    };
    tokio::select! {
        () = story => {}
        never = deployments::run(&hub, |_| flagship(), &hub_settings) => match never {},
        never = deployments::run(&edge, |_| flagship(), &member_settings) => match never {},
    }
}
