//! Losing one of two replicas under load.

use std::{cell::Cell, time::Duration};

use super::*;
use crate::world::{change, linger, until_code, version};

/// Both outlast the test's patience, so it fails if recovery waits for a missed keepalive or for a new leader.
const RARE_KEEPALIVES: &str = "principal.keepalive_interval=10m";
const LONG_LEASE: &str = "leader_election.lease_duration=10m";

async fn one_of_two_is_killed(holds_the_agent: bool) {
    let settings = ["proxy.enabled=true", RARE_KEEPALIVES, LONG_LEASE];
    let fleet = Fleet::start("managed", &settings).await;
    fleet.daemon.until_metric("flagship_leader", Some(1.0)).await;
    let second = fleet.replica(&settings).await;
    let _agent = fleet.our_agent(&["tunnel.enabled=true", RARE_KEEPALIVES]).await;
    fleet.network.also(second.1);
    let (victim, survivor) = if holds_the_agent { (&fleet.daemon, &second.0) } else { (&second.0, &fleet.daemon) };
    let (proxy, path) = (survivor.client(&fleet.hub).await, fleet.path("configmaps"));
    let (one, all) = (proxy.under(&fleet.fill("/clusters/$east")), proxy.under("/clusters/*"));
    let list = until_code(&all, &path, 200).await.json();
    let mut events = all.watch(&format!("{path}?watch=1&resourceVersion={}", version(&list))).await;

    let (written, is_done) = (Cell::new(0), Cell::new(false));
    let load = async {
        while !is_done.get() {
            let name = format!("n{}", written.get());
            fleet.put(&fleet.east, &[&name]).await;
            fleet.create_on_hub(&name, json!({})).await;
            written.set(written.get() + 1);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let fault = async {
        let mut seen = 0;
        let mut watch_until = async |count| {
            while seen < count {
                assert_eq!(change(&events.next_change().await), format!("ADDED east/n{seen}"));
                seen += 1;
            }
        };
        watch_until(10).await;
        victim.signal("KILL");
        let later = written.get() + 2;
        let copy = fleet.paths(&format!("n{later}")).1;
        tokio::join!(until_code(&one, &path, 200), watch_until(later + 1), fleet.east.until(&copy, |_| true));
        let leads = survivor.metric("flagship_leader").await == Some(1.0);
        assert_eq!(leads, !holds_the_agent, "the Lease has changed hands");
        is_done.set(true);
        watch_until(written.get()).await;
    };
    tokio::join!(load, fault);
    fleet.east.until(&applications(&fleet.ns), |list| list["items"].as_array().unwrap().len() == written.get()).await;
}

#[tokio::test]
async fn reads_watches_and_sync_outlast_the_replica_that_holds_the_agent() {
    one_of_two_is_killed(true).await;
}

#[tokio::test]
async fn reads_watches_and_sync_outlast_the_other_replica() {
    one_of_two_is_killed(false).await;
}

#[tokio::test]
async fn an_unread_reply_delays_no_event() {
    let fleet = Fleet::start("managed", &["proxy.enabled=true"]).await;
    let _agent = fleet.our_agent(&["tunnel.enabled=true"]).await;
    for number in 0..8 {
        let secret = json!({"metadata": {"name": format!("large-{number}")}, "stringData": {"a": "a".repeat(900_000)}});
        fleet.east.create(&fleet.path("secrets"), &secret).await;
    }
    let one = fleet.daemon.client(&fleet.hub).await.under(&fleet.fill("/clusters/$east"));
    until_code(&one, "/version", 200).await;
    let unread =
        futures::future::join_all((0..4).map(async |_| one.open("GET", &fleet.path("secrets"), "").await.unwrap()))
            .await;
    // For the replies to fill every buffer on their way.
    linger().await;
    fleet.synced("web", json!({})).await;
    for reply in unread {
        assert!(testbed::Reply::read(reply).await.unwrap().body.len() > 9_000_000);
    }
}
