//! One member reached directly and through its agent's tunnel, both by way of the proxy.

use std::time::Duration;

use futures::future::OptionFuture;
use serde_json::json;
use testbed::{Client, Daemon, Relay, argocd, eventually, expect};

use crate::{
    fleet::{Fleet, LIST, MEMBER_CLUSTERS, PODS, agent_member, flagship, stop},
    measure::{compare, download},
    report::{Baselines, Report},
};

const LISTS: usize = 18;
const GETS: usize = 500;

/// The first member behind an agent, with a daemon of its own.
pub struct Tunnel {
    /// The member's URL on the proxy.
    pub client: Client,
    daemon: Daemon,
    _agent: Daemon,
    _relay: Option<Relay>,
}

impl Tunnel {
    /// With a `round_trip`, the agent is that far from the hub.
    pub async fn open(fleet: &Fleet, round_trip: Option<Duration>) -> Self {
        let link = argocd::Link::default();
        let member = &fleet.members[0];
        let metadata = json!({"name": "tunnelled", "labels": {"kind": "tunnelled"}});
        fleet.hub.create(MEMBER_CLUSTERS, &agent_member(&metadata)).await;
        let daemon =
            fleet.daemon_with(&[link.principal_settings(), vec!["hub.selector=kind=tunnelled".into()]].concat()).await;
        let relay = OptionFuture::from(round_trip.map(|round_trip| Relay::distant(link.port, round_trip))).await;
        let settings = [
            link.agent_settings("tunnelled", relay.as_ref().map_or(link.port, |relay| relay.port)),
            vec!["tunnel.enabled=true".into(), "argocd.enabled=false".into()],
        ];
        let agent =
            Daemon::agent(flagship(), &member.with_token(&argocd::prepare_member(member).await), &settings.concat());
        let client = daemon.client(&fleet.hub).await.under("/clusters/tunnelled");
        eventually("the tunnel", async || expect(client.get("/version").await.code == 200, "closed")).await;
        Self { client, daemon, _agent: agent, _relay: relay }
    }

    pub async fn close(self, fleet: &Fleet) {
        stop(self.daemon).await;
        fleet.hub.delete(&format!("{MEMBER_CLUSTERS}/tunnelled")).await;
    }
}

pub async fn run(fleet: &Fleet, report: &mut Report) {
    eprintln!("Reading through a tunnel...");
    // Two daemons, since one would take the second way to a cluster for a duplicate.
    let (_plain, direct) = fleet.daemon("real").await;
    let tunnel = Tunnel::open(fleet, None).await;

    let ways = [direct.under("/clusters/east").connect().await, tunnel.client.connect().await];
    let time = async |path: &str, rounds: usize| {
        compare(rounds, ways.each_ref(), async |way| _ = download(way, path).await).await
    };
    let [direct, tunnelled] = time(LIST, LISTS).await;
    report.rate("A large list through the tunnel, in pods", PODS / fleet.members.len(), direct, tunnelled, 0.8);
    let [direct, tunnelled] = time("/api/v1/namespaces/default/pods/pod-0", GETS).await;
    report.added_delay("A GET through the tunnel", Baselines::direct(direct), tunnelled, Duration::from_millis(1));
    tunnel.close(fleet).await;
}
