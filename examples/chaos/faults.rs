//! Carries a schedule out. Every fault is healed before its lane goes on.

use std::{fmt::Debug, time::Duration};

use serde_json::{Value, json};
use testbed::{Cluster, Daemon, Process, Relay, eventually, expect};
use tokio::time::sleep;

use crate::{
    history::{IDENTITY, REQUESTED},
    load::ask_for_renewal,
    schedule::{Chore, Edge, Harm, Replica, Schedule, Server, Step},
    world::{Processes, World, attempt, secret_path},
};

pub async fn inflict(world: &World, processes: &mut Processes, schedule: &Schedule) {
    let Processes { servers, replicas, agent } = processes;
    tokio::join!(
        each(world, &schedule.replicas, async |(harm, which), hold| replica(world, replicas, harm, which, hold).await),
        each(world, &schedule.servers, async |(harm, which), hold| {
            world.may_expire.update(|may| may || (harm == Harm::Kill && which != Server::Hub));
            server(&mut servers[which as usize], harm, hold).await
        }),
        each(world, &schedule.edges, async |(harm, edge), hold| match edge {
            Edge::Agent => daemon(world, agent, harm, sleep(hold)).await,
            Edge::Tunnel => link(&world.entrance, harm, sleep(hold)).await,
            Edge::LinkToEast => link(&world.to_east, harm, sleep(hold)).await,
            Edge::AgentsLinkToWest => link(&world.to_west, harm, sleep(hold)).await,
        }),
        each(world, &schedule.chores, async |chore, hold| match chore {
            Chore::CompactEtcd => {
                world.may_expire.set(true);
                world.truth.compact().await;
            }
            Chore::RotateTokens => rotate_tokens(world).await,
            Chore::RotateCa(purpose) => rotate_ca(world, purpose, hold).await,
        }),
    );
}

async fn each<T: Copy + Debug>(world: &World, lane: &[Step<T>], mut run: impl AsyncFnMut(T, Duration)) {
    for Step { pause, fault, hold } in lane {
        let note = |what| {
            let (now, revision) = (jiff::Timestamp::now(), world.truth.revision());
            world.old_logs.borrow_mut().push_str(&format!("{now:.6} CHAOS {fault:?} {what} at revision {revision}\n"));
        };
        sleep(*pause).await;
        note("begins");
        run(*fault, *hold).await;
        note("ends");
    }
}

async fn freeze(process: &Process, meanwhile: impl Future<Output = ()>) {
    process.signal("STOP");
    meanwhile.await;
    process.signal("CONT");
}

async fn link(relay: &Relay, harm: Harm, meanwhile: impl Future<Output = ()>) {
    match harm {
        Harm::Cut => relay.cut(),
        _ => relay.stall(),
    }
    meanwhile.await;
    relay.restore();
}

async fn daemon(world: &World, daemon: &mut Daemon, harm: Harm, meanwhile: impl Future<Output = ()>) {
    if harm == Harm::Freeze {
        return freeze(daemon, meanwhile).await;
    }
    daemon.signal("KILL");
    meanwhile.await;
    world.old_logs.borrow_mut().push_str(&daemon.log());
    daemon.restart().await;
}

async fn server(cluster: &mut Cluster, harm: Harm, hold: Duration) {
    if harm == Harm::Freeze {
        return freeze(&cluster.process, sleep(hold)).await;
    }
    // Starting takes long enough to count as the outage.
    cluster.process.signal("KILL");
    cluster.restart().await;
}

async fn replica(world: &World, replicas: &mut [Daemon; 2], harm: Harm, which: Replica, hold: Duration) {
    let leader = eventually("a leader", async || world.leader().ok_or_else(String::new)).await;
    let victim = if which == Replica::Leader { leader } else { 1 - leader };
    // A leader comes back only once its successor has had time to write.
    let meanwhile = async {
        eventually("a successor", async || expect(world.leader() == Some(1 - victim), world.leader())).await;
        sleep(hold).await;
    };
    match harm {
        Harm::Kill | Harm::Freeze => {
            // As a load balancer's health check would.
            world.prefer(1 - victim);
            daemon(world, &mut replicas[victim], harm, meanwhile).await;
        }
        Harm::Cut | Harm::Stall => {
            // Its caches go stale while it still takes agents.
            world.prefer(victim);
            link(&world.to_hub[victim], harm, meanwhile).await;
        }
    }
}

async fn patch(world: &World, key: &str, body: Value) {
    eventually("the hub to take a patch", async || {
        expect(attempt(&world.admins[0], "PATCH", &secret_path(key), &body).await.is_some(), key)
    })
    .await;
}

async fn rotate_tokens(world: &World) {
    let key = "hub/secrets/flagship-system/flagship-principal-jwt";
    let old = world.truth.until(key, |secret| !secret.text("/data/current").is_empty()).await;
    patch(world, key, json!({"data": {"current": null, "previous": old.text("/data/current")}})).await;
    for key in REQUESTED {
        eventually("the hub to take a patch", async || ask_for_renewal(world, key).await.ok_or_else(String::new)).await;
    }
}

/// Follows docs/modules/tunnel.md, but waits only `hold` where that says a minute.
async fn rotate_ca(world: &World, purpose: &str, hold: Duration) {
    let key = format!("hub/secrets/flagship-system/flagship-{purpose}-ca");
    for stage in ["trust", "issue", "retire"] {
        let before = world.truth.until(&key, |_| true).await;
        patch(world, &key, json!({"metadata": {"annotations": {"flagship.dev/rotation": stage}}})).await;
        let after = world.truth.until(&key, |secret| secret.object["data"] != before.object["data"]).await;
        if stage == "trust" && purpose == "principal" {
            world.truth.until(IDENTITY, |secret| secret.text("/data/ca.crt") == after.text("/data/ca.crt")).await;
        } else if stage == "issue" {
            sleep(hold).await;
        }
    }
}
