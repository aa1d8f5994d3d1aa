//! An agent that sends more than a replica has room for.

use testbed::grpc::Event;

use super::*;

#[tokio::test]
async fn a_message_that_inflates_past_the_agents_share_is_skipped_and_the_session_goes_on() {
    let fleet = Fleet::start("managed", &["memory.budget=64Mi"]).await;
    let grpc = Grpc(fleet.link.client(&fleet.east.name), Wire::Gzip);
    let mut call = grpc.call(SUBSCRIBE, &grpc.log_in(AuthRequest::new("mtls", "managed")).await.unwrap().access);
    call.send_bytes(&vec![0; 24 << 20]);
    let crafted = json!({"metadata": {"name": "a"}, "status": vec![json!({"": 0}); 60_000]});
    call.tell("application/status-update", &crafted).await;

    fleet.daemon.logged("skipped an agent's event").await;
    assert_eq!(fleet.daemon.metric("flagship_argocd_events_refused_total{reason=\"oversized\"}").await, Some(1.0));
    drop(call);
    fleet.daemon.until_metric("flagship_memory_reserved_bytes", Some(0.0)).await;
}

/// An Application that takes 7 MiB as a tree.
fn dense(name: &str) -> Event {
    let mut app = argocd::application(name);
    app["status"] = json!({"resources": vec![json!({"name": "a"}); 10_000]});
    Event::new("application/create", name, name, &app)
}

#[tokio::test]
async fn agents_objects_take_only_so_much_over_several_sessions_agents_and_replicas() {
    const TOO_MANY: &str = "flagship_argocd_events_refused_total{reason=\"too_many\"}";
    // The quota is 32 MiB, of which one agent may have 24.
    let fleet = Fleet::start("autonomous", &["memory.budget=64Mi"]).await;
    for name in ["a", "b", "c"] {
        let call = fleet.subscribe(&fleet.east.name, "autonomous").await;
        call.send(dense(name));
        fleet.hub.until(&fleet.paths(name).0, |_| true).await;
    }
    let call = fleet.subscribe(&fleet.east.name, "autonomous").await;
    call.send(dense("d"));
    fleet.daemon.until_metric(TOO_MANY, Some(1.0)).await;
    assert_eq!(fleet.hub.get(&fleet.paths("d").0).await.code, 404);

    let west = &fleet.west.name;
    fleet.hub.create_namespace(west).await;
    fleet.create_own(MEMBERS, "MemberCluster", west, json!({"agent": {"mode": "autonomous"}})).await;
    let (other, port) = fleet.replica(&["memory.budget=64Mi"]).await;
    let grpc = Grpc(fleet.link.client(west).with_port(port), Wire::Http2);
    let mut call = grpc.call(SUBSCRIBE, &grpc.log_in(AuthRequest::new("mtls", "autonomous")).await.unwrap().access);
    call.send(dense("first"));
    call.send(dense("second"));
    call.tell("application/create", &argocd::application("small")).await;
    assert_eq!(other.metric(TOO_MANY).await, Some(1.0));
    for (name, code) in [("small", 200), ("second", 404)] {
        assert_eq!(fleet.hub.get(&format!("{}/{name}", applications(west))).await.code, code);
    }
}
