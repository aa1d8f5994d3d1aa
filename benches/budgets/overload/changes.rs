//! How soon a replica follows a change of one member, and at what cost.

use std::time::{Duration, Instant};

use serde_json::json;
use testbed::{Relay, eventually, expect};

use super::until_up;
use crate::{
    fleet::{Fleet, stop},
    measure::Cost,
    report::{Budget, Column},
};

const MEMBER: &str = "/apis/flagship.dev/v1alpha1/memberclusters/light-099";
const CHANGES: u32 = 50;
/// Long enough that no two changes are taken together.
const CHANGE_INTERVAL: Duration = Duration::from_millis(100);

pub async fn run(fleet: &Fleet, size: usize, column: &mut Column<'_>) {
    let network = Relay::to(fleet.hub.port).await;
    let daemon = fleet.daemon_through(network.port, &[format!("hub.selector=among-{size}")]).await;
    until_up(&daemon, size).await;

    let relabel = async {
        for round in 0..CHANGES {
            fleet.hub.patch(MEMBER, &json!({"metadata": {"labels": {"round": round.to_string()}}})).await;
            tokio::time::sleep(CHANGE_INTERVAL).await;
        }
    };
    let (idle, ()) = Cost::of(Some(daemon.id()), tokio::time::sleep(CHANGE_INTERVAL * CHANGES)).await;
    let (busy, ()) = Cost::of(Some(daemon.id()), relabel).await;
    let each = busy.cpu.saturating_sub(idle.cpu) / CHANGES;
    column.add("A change to one member's labels: CPU", "ms", each.as_secs_f64() * 1e3, Budget::Unset);

    let mut member = fleet.hub.get(MEMBER).await.ok();
    let proxy = daemon.client(&fleet.hub).await.under("/clusters/light-099");
    proxy.get("/version").await.ok();
    network.silence();
    let started = Instant::now();
    fleet.hub.delete(MEMBER).await;
    eventually("the member to be gone", async || {
        let code = proxy.get("/version").await.code;
        expect(code == 404, code)
    })
    .await;
    let served = started.elapsed().as_secs_f64();
    column.add("The hub's connection goes silent: a deleted member is gone after", "s", served, Budget::AtMost(30.0));
    stop(daemon).await;
    member["metadata"] = json!({"name": member["metadata"]["name"], "labels": member["metadata"]["labels"]});
    fleet.hub.create(MEMBER.rsplit_once('/').unwrap().0, &member).await;
}
