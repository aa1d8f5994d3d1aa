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

#[tokio::test]
async fn an_agents_objects_take_only_so_much_even_over_several_sessions() {
    let fleet = Fleet::start("autonomous", &["memory.budget=64Mi"]).await;
    // As a tree, each takes 7 of the 32 MiB that an agent may have.
    let dense = |name: &str| {
        let mut app = argocd::application(name);
        app["status"] = json!({"resources": vec![json!({"name": "a"}); 10_000]});
        Event::new("application/create", name, name, &app)
    };
    for name in ["a", "b", "c", "d"] {
        let call = fleet.subscribe(&fleet.east.name, "autonomous").await;
        call.send(dense(name));
        fleet.hub.until(&fleet.paths(name).0, |_| true).await;
    }
    let call = fleet.subscribe(&fleet.east.name, "autonomous").await;
    call.send(dense("e"));
    fleet.daemon.until_metric("flagship_argocd_events_refused_total{reason=\"too_many\"}", Some(1.0)).await;
    assert_eq!(fleet.hub.get(&fleet.paths("e").0).await.code, 404);
}
