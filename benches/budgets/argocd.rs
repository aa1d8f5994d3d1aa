//! Applications from the hub to one agent's cluster, beside the same writes made directly.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{
    Client, Connection, Daemon, Events,
    argocd::{self, application, applications},
};

use crate::{
    fleet::{Fleet, agent_member, flagship, let_crds_settle},
    measure::median,
    report::{Baselines, Report},
};

const APPLICATIONS: usize = 2000;
const CHANGES: usize = 200;
/// Concurrent writes of the direct client: as many as flagship has in flight.
pub const WRITERS: usize = 32;

async fn watch(cluster: &Client, namespace: &str) -> Events {
    watch_from_now(cluster, &applications(namespace)).await
}

pub async fn watch_from_now(cluster: &Client, collection: &str) -> Events {
    let now = cluster.get(&format!("{collection}?limit=1")).await.ok();
    cluster
        .watch(&format!(
            "{collection}?watch=1&resourceVersion={}",
            now["metadata"]["resourceVersion"].as_str().unwrap()
        ))
        .await
}

pub async fn send(connection: &Connection, method: &str, path: &str, object: &Value) -> Value {
    connection.send(method, path, object.to_string()).await.ok()
}

/// From the first write until a watch on the member has seen every Application.
async fn burst(mut arrivals: Events, write: impl AsyncFn(Value)) -> Duration {
    let started = Instant::now();
    let writes = stream::iter(0..APPLICATIONS)
        .for_each_concurrent(WRITERS, |number| write(application(&format!("app-{number}"))));
    let arrived = async {
        for _ in 0..APPLICATIONS {
            assert!(arrivals.next_line().await.unwrap().starts_with(br#"{"type":"ADDED""#));
        }
    };
    tokio::join!(writes, arrived);
    started.elapsed()
}

pub async fn run(fleet: &Fleet, report: &mut Report) {
    eprintln!("Syncing {APPLICATIONS} Applications...");
    let hub = &fleet.hub;
    let member = &fleet.members[0];
    let link = argocd::Link::default();
    let token = argocd::prepare_member(member).await;
    let_crds_settle().await;
    tokio::join!(hub.create_namespace("synced"), hub.create_namespace("direct"), member.create_namespace("direct"));
    let on_hub = hub.connect().await;
    let on_member = member.connect().await;
    let direct = applications("direct");

    // The least that it takes: the user's create, and the copy. flagship also writes its inventory, in batches.
    let by_hand = async |app: Value| {
        send(&on_hub, "POST", &direct, &app).await;
        send(&on_member, "POST", &direct, &app).await;
    };
    let directly = burst(watch(member, "direct").await, by_hand).await;

    let declaration = agent_member(&json!({"name": "synced"}));
    hub.create("/apis/flagship.dev/v1alpha1/memberclusters", &declaration).await;
    let _daemon = fleet
        .daemon_with(&[link.principal_settings(), vec!["principal.allowed_namespaces=[synced]".into()]].concat())
        .await;
    let agent = Daemon::agent(flagship(), &member.with_token(&token), &link.agent_settings("synced", link.port));
    agent.ready().await;
    let synced = burst(watch(member, "argocd").await, async |app| {
        drop(send(&on_hub, "POST", &applications("synced"), &app).await)
    })
    .await;
    report.rate("2,000 Applications to one agent", APPLICATIONS, directly, synced, 0.7);

    tokio::time::sleep(Duration::from_secs(2)).await;
    let mut arrivals = [watch(member, "direct").await, watch(member, "argocd").await];
    let mut delays = [Vec::new(), Vec::new()];
    for round in 0..CHANGES {
        let change = json!({"spec": {"source": {"targetRevision": round.to_string()}}});
        for (index, namespace) in ["direct", "synced"].into_iter().enumerate() {
            let path = format!("{}/app-{round}", applications(namespace));
            let started = Instant::now();
            send(&on_hub, "PATCH", &path, &change).await;
            if namespace == "direct" {
                send(&on_member, "PATCH", &path, &change).await;
            }
            arrivals[index].next_line().await.unwrap();
            delays[index].push(started.elapsed());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    let [directly, synced] = delays.map(|delays| median(delays.into_iter()));
    report.added_delay("One change to an Application", Baselines::direct(directly), synced, Duration::from_millis(10));
}
