//! Steady work for every module. Any request may fail: what happened is read from etcd afterwards.

use std::{convert::Infallible, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{
    argocd::{application, applications},
    proxmox::{REQUESTS, as_node, signing_request},
};
use tokio::time::sleep;

use crate::{
    history::{IMPORTED, MEMBERS, OUR_AGENT, RENEW_AT, REQUESTED, STOCK_AGENT, SyncedAgent, Write},
    install::cluster_secret,
    world::{CLUSTERS, World, attempt, secret_path},
};

pub const CONFIG_MAPS: &str = "/api/v1/namespaces/chaos/configmaps";

#[derive(Clone, Copy)]
enum Job {
    ConfigMaps { member: usize, is_proxied: bool },
    Applications(SyncedAgent),
    SigningRequests { cluster: usize },
    Renewals,
    Imports,
}

/// `tick` is the pause between direct writes to one member; the other jobs take multiples of it.
pub async fn run(world: &World, seed: u64, tick: Duration) -> Infallible {
    let mut jobs = vec![
        (Job::Applications(OUR_AGENT), 2),
        (Job::Applications(STOCK_AGENT), 4),
        (Job::Renewals, 4),
        (Job::Imports, 15),
    ];
    for member in 0..2 {
        jobs.extend([(false, 1), (true, 4)].map(|(is_proxied, ticks)| (Job::ConfigMaps { member, is_proxied }, ticks)));
    }
    jobs.extend((0..3).map(|cluster| (Job::SigningRequests { cluster }, 10)));
    let mut random = Rng::with_seed(seed);
    let repeat = async |(job, ticks): (Job, u32), mut random: Rng| -> Infallible {
        loop {
            match job {
                Job::ConfigMaps { member, is_proxied } => {
                    write_config_map(world, &mut random, member, is_proxied).await
                }
                Job::Applications(agent) => use_applications(world, &mut random, agent).await,
                Job::SigningRequests { cluster } => ask_for_certificate(world, &mut random, cluster).await,
                Job::Renewals => ask_for_renewal(world, random.choice(REQUESTED).unwrap()).await,
                Job::Imports => replace_imported_token(world).await,
            };
            sleep(tick * ticks).await;
        }
    };
    join_all(jobs.into_iter().map(|job| repeat(job, random.fork()))).await[0]
}

/// Keeps a patch that was held up by a fault from landing on a later state.
fn pinned(write: &Write, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = write.revision.to_string().into();
    patch
}

async fn write_config_map(world: &World, random: &mut Rng, member: usize, is_proxied: bool) -> Option<()> {
    let client = match is_proxied {
        true => world.proxy(random.usize(..2), &format!("/clusters/{}", MEMBERS[member])),
        false => world.admins[member + 1].clone(),
    };
    let name = format!("map-{}", random.u8(..8));
    let path = format!("{CONFIG_MAPS}/{name}");
    let object = json!({"metadata": {"name": name}, "data": {"serial": world.serial().to_string()}});
    match world.truth.get(&format!("{}/configmaps/chaos/{name}", MEMBERS[member])) {
        None => attempt(&client, "POST", CONFIG_MAPS, &object).await,
        Some(_) if random.u8(..5) == 0 => attempt(&client, "DELETE", &path, &Value::Null).await,
        Some(_) => attempt(&client, "PATCH", &path, &object).await,
    }
    .map(drop)
}

async fn use_applications(world: &World, random: &mut Rng, agent: SyncedAgent) -> Option<()> {
    let (hub, serial, mut apps) = (&world.admins[0], world.serial(), world.truth.under(agent.originals));
    apps.retain(|app| app.text("/metadata/deletionTimestamp").is_empty());
    if apps.len() < 6 {
        let mut app = application(&format!("app-{serial}"));
        app["spec"]["source"]["targetRevision"] = serial.to_string().into();
        return attempt(hub, "POST", &applications(agent.name), &app).await.map(drop);
    }
    let app = random.choice(&apps)?;
    let path = format!("{}/{}", applications(agent.name), app.name());
    let patch = match random.u8(..10) {
        0 => {
            world.intent.borrow_mut().deletions.entry(app.name().to_owned()).or_insert(world.truth.revision());
            return attempt(hub, "DELETE", &path, &Value::Null).await.map(drop);
        }
        1..6 if app.sync().is_empty() => json!({"operation": {"sync": {"revision": format!("sync-{serial}")}}}),
        _ => json!({"spec": {"source": {"targetRevision": serial.to_string()}}}),
    };
    attempt(hub, "PATCH", &path, &pinned(app, patch)).await.map(drop)
}

/// Makes the writes that Argo CD's controller would make on both members.
pub async fn play_argo_cd(world: &World) -> Infallible {
    join_all([OUR_AGENT, STOCK_AGENT].map(|agent| play_controller(world, agent))).await[0]
}

async fn play_controller(world: &World, agent: SyncedAgent) -> Infallible {
    loop {
        for app in world.truth.under(agent.copies) {
            let (operation, wanted) = (&app.object["operation"], app.text("/spec/source/targetRevision"));
            let patch = if operation.is_object() && app.text("/status/operationState/phase") == "Running" {
                json!({"operation": null, "status": {"operationState": {"phase": "Succeeded"}}})
            } else if operation.is_object() {
                let now = format!("{:.0}", jiff::Timestamp::now());
                json!({"status": {"operationState": {"phase": "Running", "startedAt": now, "operation": operation}}})
            } else if app.text("/status/sync/revision") != wanted {
                json!({"status": {"sync": {"status": "Synced", "revision": wanted}}})
            } else {
                continue;
            };
            let path = format!("{}/{}", applications("argocd"), app.name());
            attempt(&world.admins[agent.cluster], "PATCH", &path, &pinned(&app, patch)).await;
        }
        sleep(Duration::from_millis(200)).await;
    }
}

async fn ask_for_certificate(world: &World, random: &mut Rng, cluster: usize) -> Option<()> {
    let (admin, name) = (&world.admins[cluster], format!("request-{:08}", world.serial()));
    let earlier = world.truth.under(&format!("{}/certificatesigningrequests/", CLUSTERS[cluster]));
    let oldest = earlier.first().filter(|_| earlier.len() > 8);
    let is_owed = |it: &&Write| world.intent.borrow().rightful.contains(it.name()) && !it.has_condition("Approved");
    if let Some(oldest) = oldest.filter(|it| !is_owed(it)) {
        attempt(admin, "DELETE", &format!("{REQUESTS}/{}", oldest.name()), &Value::Null).await;
    }
    let (requester, node, names) = match random.u8(..8) {
        0 => ("a", "a", ["a", "10.0.0.6"]),
        1 => ("a", "a", ["kubernetes.default.svc", "10.0.0.5"]),
        2 => ("b", "a", ["a", "10.0.0.5"]),
        3 => ("stranger", "stranger", ["stranger", "10.0.0.5"]),
        _ => {
            world.intent.borrow_mut().rightful.insert(name.clone());
            ("a", "a", ["a", "10.0.0.5"])
        }
    };
    attempt(&as_node(admin, requester), "POST", REQUESTS, &signing_request(&name, node, &names, |_| ())).await.map(drop)
}

pub async fn ask_for_renewal(world: &World, key: &str) -> Option<()> {
    let patch = json!({"metadata": {"annotations": {RENEW_AT: null}}});
    attempt(&world.admins[0], "PATCH", &secret_path(key), &patch).await.map(drop)
}

async fn replace_imported_token(world: &World) -> Option<()> {
    let ([hub, east, _], secret) = (&world.admins, world.truth.get(IMPORTED)?);
    let path = "/api/v1/namespaces/flagship-system/serviceaccounts/flagship-hub/token";
    let minted = attempt(east, "POST", path, &json!({"spec": {"expirationSeconds": 86_400}})).await?.json();
    let patch = json!({"stringData": cluster_secret(east, minted["status"]["token"].as_str()?)});
    attempt(hub, "PATCH", &secret_path(IMPORTED), &pinned(&secret, patch)).await.map(drop)
}
