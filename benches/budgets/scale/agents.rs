//! Simulated agents with ten Applications each, all connecting at once by mutual TLS.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use testbed::{
    Client,
    argocd::{self, application, applications},
    grpc::{AuthRequest, Call, Event, Grpc, SUBSCRIBE, Wire},
};

use super::{MEMBERS, SIZES, labels, selector};
use crate::{
    argocd::{send, watch_from_now},
    fleet::{Fleet, agent_member, stop},
    measure::resident_memory,
    report::{Budget::*, Growth},
};

const EACH: usize = 10;
const NAMESPACE: &str = "many";

/// Takes its Applications, reports on each as an agent does, and returns once the hub has acknowledged all that.
async fn converge(client: &Client) -> Call {
    let grpc = Grpc(client.clone(), Wire::Http2);
    let tokens = grpc.log_in(AuthRequest::new("mtls", "managed")).await.unwrap();
    let mut call = grpc.call(SUBSCRIBE, &tokens.access);
    let mut acknowledged = 0;
    while acknowledged < EACH {
        let event = call.next().await.unwrap();
        if event.name() == "eventProcessed/processed" {
            acknowledged += usize::from(event.attribute("eventid").starts_with("report"));
            continue;
        }
        call.send(event.acknowledgement());
        if event.name().starts_with("application/") {
            let mut copy = event.payload();
            copy["metadata"]["annotations"]["argocd.argoproj.io/source-uid"] = copy["metadata"]["uid"].clone();
            copy["status"] = json!({"health": {"status": "Healthy"}});
            let id = format!("report-{}", event.attribute("eventid"));
            call.send(Event::new("application/status-update", &id, &id, &copy));
        }
    }
    call
}

pub async fn run(fleet: &Fleet, growth: &mut Growth) {
    let link = argocd::Link::default();
    let hub = fleet.hub.connect().await;
    let mut agents = Vec::new();
    fleet.hub.create_namespace(NAMESPACE).await;
    for (column, size) in SIZES {
        eprintln!("Connecting {size} simulated agents...");
        let add = async |number: usize| {
            let name = format!("agent-{number}");
            let metadata = json!({"name": name, "labels": labels("agent", number)});
            send(&hub, "POST", MEMBERS, &agent_member(&metadata)).await;
            for index in 0..EACH {
                // As they are after an earlier connection.
                let mut app = application(&format!("{name}-{index}"));
                app["spec"]["destination"]["name"] = name.clone().into();
                app["status"] = json!({"health": {"status": "Healthy"}});
                send(&hub, "POST", &applications(NAMESPACE), &app).await;
            }
        };
        stream::iter(agents.len()..size).for_each_concurrent(8, add).await;
        agents.extend((agents.len()..size).map(|number| link.client(&format!("agent-{number}"))));
        let own = [
            selector("agent", size),
            "principal.mapping=destination".into(),
            format!("principal.allowed_namespaces=[{NAMESPACE}]"),
        ];
        let settings = [link.principal_settings(), own.into()].concat();

        // Until the hub shows every agent as connected, too.
        let connect_all = async || {
            let mut members = watch_from_now(&fleet.hub, MEMBERS).await;
            let started = Instant::now();
            let calls = join_all(agents.iter().map(converge)).await;
            let mut shown = HashSet::new();
            while shown.len() < size {
                let member: Value = members.next().await["object"].take();
                if member["status"]["agent"]["connected"] == true {
                    shown.insert(member["metadata"]["name"].to_string());
                }
            }
            (started.elapsed(), calls)
        };
        let first = fleet.daemon_with(&settings).await;
        first.until_metric("flagship_leader", Some(1.0)).await;
        let earlier = connect_all().await;
        fleet.hub.until(&format!("/api/v1/namespaces/argocd/secrets/cluster-agent-{}", size - 1), |_| true).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        first.signal("KILL");
        drop(earlier);

        let versions = async || {
            let lists = join_all(
                [
                    applications(NAMESPACE),
                    "/api/v1/namespaces/argocd/secrets".into(),
                    "/api/v1/namespaces/argocd/configmaps".into(),
                ]
                .map(async |path| fleet.hub.get(&path).await.ok()),
            )
            .await;
            lists
                .iter()
                .flat_map(|list| list["items"].as_array().unwrap())
                .map(|object| object["metadata"]["resourceVersion"].to_string())
                .collect::<HashSet<_>>()
        };
        let before = versions().await;
        let daemon = fleet.daemon_with(&settings).await;
        let (took, calls) = connect_all().await;
        let mut column = growth.column(column);
        column.add(
            "Agents with 10 Applications, all moving to a new replica: converged",
            "s",
            took.as_secs_f64(),
            AtMost(15.0),
        );
        column.add("Writes of unchanged objects", "", versions().await.difference(&before).count() as f64, AtMost(0.0));
        column.add("Peak memory of the principal", "MiB", resident_memory(daemon.id(), "VmHWM"), AtMost(300.0));
        drop(calls);
        stop(daemon).await;
    }
}
