//! One member reached directly and through its agent's tunnel, both by way of the proxy.

use serde_json::json;
use testbed::{Daemon, argocd, eventually, expect};

use crate::{
    fleet::{Fleet, LIST, PODS, agent_member, flagship},
    measure::{Cost, download, median},
    report::{Baselines, Report},
};

const LISTS: usize = 18;
const GETS: usize = 500;

pub async fn run(fleet: &Fleet, report: &mut Report) {
    eprintln!("Reading through a tunnel...");
    let link = argocd::Link::default();
    let member = &fleet.members[0];
    // Two daemons, since one would take the second way to a cluster for a duplicate.
    let (_plain, direct) = fleet.daemon("real").await;
    let metadata = json!({"name": "tunnelled", "labels": {"kind": "tunnelled"}});
    let declaration = agent_member(&metadata);
    fleet.hub.create("/apis/flagship.dev/v1alpha1/memberclusters", &declaration).await;
    let daemon =
        fleet.daemon_with(&[link.principal_settings(), vec!["hub.selector=kind=tunnelled".into()]].concat()).await;
    let settings = [
        link.agent_settings("tunnelled", link.port),
        vec!["tunnel.enabled=true".into(), "argocd.enabled=false".into()],
    ];
    let _agent =
        Daemon::agent(flagship(), &member.with_token(&argocd::prepare_member(member).await), &settings.concat());
    let tunnelled = daemon.client(&fleet.hub).await.under("/clusters/tunnelled");
    eventually("the tunnel", async || expect(tunnelled.get("/version").await.code == 200, "closed")).await;

    let ways = [direct.under("/clusters/east").connect().await, tunnelled.connect().await];
    let time = async |path: &str, rounds: usize| {
        let mut taken = [Vec::new(), Vec::new()];
        for _ in 0..=rounds {
            for (way, taken) in ways.iter().zip(&mut taken) {
                taken.push(Cost::of(None, download(way, path)).await.0.wall);
            }
        }
        taken.map(|taken| median(taken.into_iter().skip(1)))
    };
    let [direct, tunnelled] = time(LIST, LISTS).await;
    report.rate("A large list through the tunnel, in pods", PODS / fleet.members.len(), direct, tunnelled, 0.8);
    let [direct, tunnelled] = time("/api/v1/namespaces/default/pods/pod-0", GETS).await;
    report.added_delay(
        "A GET through the tunnel",
        Baselines::direct(direct),
        tunnelled,
        std::time::Duration::from_millis(1),
    );
    fleet.hub.delete("/apis/flagship.dev/v1alpha1/memberclusters/tunnelled").await;
}
