//! The ways to run Argo CD, each with clusters of its own.

use std::{path::Path, time::Duration};

use serde_json::json;
use testbed::{
    Cluster, Daemon, Etcd, Workstation,
    argocd::{self, Link},
    eventually, expect, free_port, scratch,
};

use crate::argocd::{ArgoCd, QUICK_RESYNC};

const MEMBER: &str = "/apis/flagship.dev/v1alpha1/memberclusters/east";

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Argo CD in one cluster, without flagship.
    Alone,
    DestinationMapping,
    NamespaceMapping,
    Autonomous,
    /// Argo CD on the hub alone, which reaches the member through the proxy and the tunnel.
    Central,
}

pub struct Site {
    pub layout: Layout,
    /// The Argo CD that users talk to.
    pub argocd: ArgoCd,
    /// The member's own, if it has one.
    pub on_member: Option<ArgoCd>,
    _daemons: Vec<Daemon>,
    /// The hub comes first, and the member last.
    clusters: Vec<Cluster>,
}

pub fn flagship() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_flagship"))
}

impl Site {
    pub async fn start(layout: Layout) -> Self {
        Self::with_resync(layout, QUICK_RESYNC).await
    }

    pub async fn with_resync(layout: Layout, resync: Duration) -> Self {
        let etcd = Etcd::start();
        if layout == Layout::Alone {
            let cluster = Cluster::start("alone", &etcd, &[]).await;
            let argocd = whole_argocd(&cluster, resync).await;
            let metadata =
                json!({"name": "in-cluster", "labels": {"argocd.argoproj.io/secret-type": "cluster", "env": "prod"}});
            let data = json!({"name": "in-cluster", "server": "https://kubernetes.default.svc"});
            cluster
                .create("/api/v1/namespaces/argocd/secrets", &json!({"metadata": metadata, "stringData": data}))
                .await;
            return Self { layout, argocd, on_member: None, _daemons: Vec::new(), clusters: vec![cluster] };
        }
        let (hub, member) = tokio::join!(Cluster::start("hub", &etcd, &[]), Cluster::start("east", &etcd, &[]));
        let (hub_token, agent_token) = tokio::join!(hub.prepare_as_hub(flagship()), argocd::prepare_member(&member));
        argocd::prepare_hub(&hub).await;
        let mode = if layout == Layout::Autonomous { "autonomous" } else { "managed" };
        let metadata = json!({"name": "east", "labels": {"env": "prod"}});
        let declaration = json!({
            "apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": metadata, "spec": {"agent": {"mode": mode}},
        });
        hub.create(MEMBER.rsplit_once('/').unwrap().0, &declaration).await;

        let link = Link::default();
        let start_both = async |on_hub: Vec<String>, on_member: Vec<String>| {
            let on_hub = [link.principal_settings(), on_hub].concat();
            let daemon = Daemon::spawn(flagship(), &hub.with_token(&hub_token), "flagship-system", &on_hub);
            let on_member = [link.agent_settings("east", link.port), on_member].concat();
            let agent = Daemon::agent(flagship(), &member.with_token(&agent_token), &on_member);
            tokio::join!(daemon.ready(), agent.ready());
            vec![daemon, agent]
        };
        if layout == Layout::Central {
            let on_member = vec!["tunnel.enabled=true".into(), "argocd.enabled=false".into()];
            let daemons = start_both(vec!["principal.argocd_enabled=false".into()], on_member).await;
            hub.until(MEMBER, |member| member["status"]["conditions"][0]["status"] == "True").await;
            follow_central_guide(&hub, &member, daemons[0].proxy_port).await;
            let mut argocd = whole_argocd(&hub, resync).await;
            argocd.collect_garbage_in(&member);
            return Self { layout, argocd, on_member: None, _daemons: daemons, clusters: vec![hub, member] };
        }

        let (mut argocd, mut on_member) = tokio::join!(ArgoCd::start(&hub), ArgoCd::start(&member));
        member.apply(include_str!("../../manifests/agent/components/live-view/rbac.yaml")).await;
        hub.create_namespace("east").await;
        let mapping = if layout == Layout::DestinationMapping { "destination" } else { "namespace" };
        let (resource_port, redis_port) = (free_port(), free_port());
        let hub_settings = vec![
            format!("principal.mapping={mapping}"),
            "principal.allowed_namespaces=[east]".into(),
            format!(
                "principal.resource_proxy={{listen: '127.0.0.1:{resource_port}', url: 'https://127.0.0.1:{resource_port}'}}"
            ),
            format!("principal.redis_proxy_listen=127.0.0.1:{redis_port}"),
            argocd.redis.setting("principal.redis"),
        ];
        let member_settings = vec![
            format!("argocd.mode={mode}"),
            format!("argocd.mapping={mapping}"),
            on_member.redis.setting("argocd.redis"),
        ];
        let daemons = start_both(hub_settings, member_settings).await;
        on_member.run_controller(resync);
        argocd.run_set_controller();
        argocd.run_server(redis_port).await;
        match layout {
            Layout::Autonomous => on_member.run_server(on_member.redis.port).await,
            Layout::NamespaceMapping => drop(argocd.cli("proj add-source-namespace default east").await.stdout()),
            _ => {}
        }
        member.until(&format!("{}/default", argocd::projects("argocd")), |_| true).await;
        eventually("the cluster Secret", async || {
            let listed = argocd.cli("cluster list").await;
            expect(listed.out.contains("agentName=east"), listed)
        })
        .await;
        Self { layout, argocd, on_member: Some(on_member), _daemons: daemons, clusters: vec![hub, member] }
    }

    pub fn hub(&self) -> &Cluster {
        &self.clusters[0]
    }

    pub fn member(&self) -> &Cluster {
        self.clusters.last().unwrap()
    }
}

async fn whole_argocd(cluster: &Cluster, resync: Duration) -> ArgoCd {
    let mut argocd = ArgoCd::start(cluster).await;
    argocd.run_controller(resync);
    argocd.run_set_controller();
    argocd.run_server(argocd.redis.port).await;
    argocd
}

/// Runs the guide's shell blocks. Only what a pod would provide is replaced: the proxy's address and the token's file.
async fn follow_central_guide(hub: &Cluster, member: &Cluster, proxy_port: u16) {
    let directory = scratch("guide");
    for account in ["argocd-application-controller", "argocd-server"] {
        hub.create("/api/v1/namespaces/argocd/serviceaccounts", &json!({"metadata": {"name": account}})).await;
    }
    std::fs::write(directory.join("token"), hub.token("argocd", "argocd-application-controller", 86_400).await)
        .unwrap();
    let mut workstation = Workstation::new(&[("hub", hub), ("east", member)], flagship()).await;
    workstation.replacements = vec![
        ("flagship.flagship-system.svc:9443", format!("127.0.0.1:{proxy_port}")),
        ("/var/run/secrets/kubernetes.io/serviceaccount", directory.display().to_string()),
    ];
    workstation.follow("guides/argocd-central.md", ..).await;
}
