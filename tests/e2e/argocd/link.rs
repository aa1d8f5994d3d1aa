//! The stream itself, and what the hub shows about it.

use serde_json::{Value, json};
use testbed::{
    base64,
    grpc::{Event, Text, UNAUTHENTICATED, UNAVAILABLE},
};

use super::*;
use crate::world::version;

#[tokio::test]
async fn both_agents_sync_over_gzip_and_websocket() {
    let fleet = Fleet::start("managed", &["principal.websocket=true"]).await;
    for (name, wire, setting) in
        [("gzip", Wire::Gzip, "principal.gzip=true"), ("websocket", Wire::WebSocket, "principal.websocket=true")]
    {
        let both_ways = async |name: String| {
            let (original, copy) = fleet.synced(&name, json!({"annotations": {"large": "x".repeat(200_000)}})).await;
            fleet.east.patch(&copy, &health("Healthy")).await;
            fleet.hub.until(&original, has_health("Healthy")).await;
        };
        let mut stock = fleet.stock_agent(wire, "0.9.0");
        both_ways(format!("stock-{name}")).await;
        assert!(stock.received().contains(&format!("application/create stock-{name}")));
        drop(stock);
        let _ours = fleet.our_agent(&[setting]).await;
        both_ways(format!("ours-{name}")).await;
    }
    let over_websocket = Grpc(fleet.link.client(&fleet.east.name), Wire::WebSocket);
    assert_eq!(over_websocket.call(SUBSCRIBE, "wrong").ending().await.0, UNAUTHENTICATED);
}

#[tokio::test]
async fn health_and_version_are_open_and_reflection_needs_a_token() {
    let fleet = Fleet::start("managed", &[]).await;
    let (agent, stranger) = (Grpc(fleet.link.client(&fleet.east.name), Wire::Http2), fleet.link.client("").anonymous());
    let stranger = Grpc(stranger, Wire::Http2);
    assert!(stranger.unary::<Text>("/versionapi.Version/Version", "", ()).await.unwrap().text.starts_with("flagship-"));
    let mut health = stranger.call("/grpc.health.v1.Health/Watch", "");
    health.send_bytes(&[]);
    health.half_close();
    assert_eq!(health.next_bytes().await.unwrap(), [0x08, 1][..], "serving");

    let token = agent.log_in(AuthRequest::new("mtls", "managed")).await.unwrap().access;
    for version in ["v1", "v1alpha"] {
        let method = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        assert_eq!(agent.call(&method, "").ending().await.0, UNAUTHENTICATED);
        let mut reflection = agent.call(&method, &token);
        // Field 7, which lists the services.
        reflection.send_bytes(&[0x3a, 0]);
        assert!(
            String::from_utf8_lossy(&reflection.next_bytes().await.unwrap()).contains("eventstreamapi.EventStream")
        );
    }
    let unasked =
        Grpc(fleet.link.client(&fleet.east.name), Wire::WebSocket).log_in(AuthRequest::new("mtls", "managed")).await;
    assert!(unasked.unwrap_err().1.contains("400"));
}

#[tokio::test]
async fn bad_events_are_refused_and_counted_and_the_stream_goes_on() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "managed").await;
    call.send_bytes(&[0xff; 9]);
    call.send_bytes(&[]);
    for (name, payload) in [
        ("application/status-update", json!("text")),
        ("application/status-update", json!({"metadata": {"name": "../../secrets/a"}})),
        ("application/status-update", json!({"metadata": {"name": "a"}, "status": "x".repeat(6 << 20)})),
        ("application/explode", json!({})),
        ("applicationset/create", json!({})),
        ("clusterCacheInfoUpdate/cluster-cache-info-update", json!({"applicationsCount": 1})),
    ] {
        call.tell(name, &payload).await;
    }
    for (reason, count) in [("malformed", 4.0), ("oversized", 1.0), ("unknown", 2.0)] {
        assert_eq!(
            fleet.daemon.metric(&format!("flagship_argocd_events_refused_total{{reason=\"{reason}\"}}")).await,
            Some(count)
        );
    }

    // An event that is not acknowledged comes again.
    fleet.create_on_hub("web", json!({})).await;
    let is_create = |event: &Event| event.name() == "application/create";
    let (first, second) = (call.until(is_create).await, call.until(is_create).await);
    assert!(first.payload() == second.payload() && first.attribute("eventid") != second.attribute("eventid"));
    call.tell("application/status-update", &json!({"metadata": {"name": "web"}, "status": 1, "operation": []})).await;
    call.tell("heartbeat/ping", &Value::Null).await;
}

#[tokio::test]
async fn an_old_stream_closing_after_its_replacement_opened_changes_nothing() {
    let fleet = Fleet::start("managed", &[]).await;
    let old = fleet.subscribe(&fleet.east.name, "managed").await;
    let mut new = fleet.subscribe(&fleet.east.name, "managed").await;
    assert_eq!(old.ending().await.0, UNAVAILABLE);
    fleet.create_on_hub("web", json!({})).await;
    new.until(|event| event.name() == "application/create").await;
    fleet.daemon.logged("agent disconnected").await;
    fleet.pass_sentinel_agent().await;
    assert_eq!(fleet.hub.get(&fleet.member()).await.ok()["status"]["agent"]["connected"], true);
    assert_eq!(
        fleet.daemon.metric(&fleet.fill("flagship_principal_agent_connected{agent=\"$east\"}")).await,
        Some(1.0)
    );
}

#[tokio::test]
async fn keepalives_fill_an_idle_stream_and_find_a_dead_peer() {
    let fleet = Fleet::start("managed", &["principal.keepalive_interval=2s", "principal.websocket=true"]).await;
    let mut idle = fleet.subscribe(&fleet.east.name, "managed").await;
    for _ in 0..2 {
        idle.until(|event| event.name() == "eventProcessed/processed").await;
    }
    for websocket in ["principal.websocket=false", "principal.websocket=true"] {
        let agent = fleet.our_agent(&["principal.keepalive_interval=2s", websocket]).await;
        fleet
            .hub
            .until(&fleet.member(), |it| {
                it["status"]["agent"]["connected"] == true && it["status"]["agent"]["version"] != "0.9.0"
            })
            .await;
        fleet.network.stall();
        fleet.until_connected(false).await;
        agent.logged("the peer has been silent").await;
        fleet.network.restore();
        agent.ready().await;
    }
}

#[tokio::test]
async fn status_follows_the_connection_and_removal_leaves_nothing_behind() {
    let mut fleet = Fleet::start("managed", &["principal.keepalive_interval=500ms"]).await;
    let agent = fleet.our_agent(&[]).await;
    fleet.reason(&fleet.east.name, "AgentConnected").await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    let connected = fleet.until_connected(true).await;
    assert_eq!(connected["status"]["agent"]["version"], concat!("flagship-", env!("CARGO_PKG_VERSION")));
    // Nothing else is left to send, so these are keepalives.
    fleet.daemon.until_counted("flagship_argocd_events_sent_total", 4.0).await;
    assert_eq!(version(&fleet.hub.get(&fleet.member()).await.ok()), version(&connected));

    let secret = fleet.hub.until(&fleet.fill(&fleet.in_argo("secrets/cluster-$east")), |_| true).await;
    assert_eq!(secret["metadata"]["labels"]["argocd-agent.argoproj-labs.io/agent-name"], *fleet.east.name);
    assert_eq!(
        (&secret["metadata"]["annotations"]["argocd.argoproj.io/skip-reconcile"], &secret["data"]["name"]),
        (&json!("true"), &json!(base64(&fleet.east.name)))
    );

    fleet.daemon.signal("TERM");
    assert!(fleet.daemon.exited().await.success());
    assert_eq!(fleet.hub.get(&fleet.member()).await.ok()["status"]["agent"]["connected"], false);
    fleet.daemon.restart().await;
    fleet.until_connected(true).await;

    fleet.hub.delete(&fleet.member()).await;
    agent.logged("is not an agent here").await;
    fleet.hub.until_gone(&fleet.fill(&fleet.in_argo("secrets/cluster-$east"))).await;
    fleet.hub.until(&original, |app| app["metadata"]["finalizers"].is_null()).await;
    assert_eq!(fleet.east.get(&copy).await.code, 200);
    assert!(!fleet.daemon.admin("/metrics", "").await.unwrap().1.contains(&fleet.east.name));
}

#[tokio::test]
async fn the_agents_of_a_replica_that_died_do_not_stay_connected() {
    let mut fleet = Fleet::start("managed", &[]).await;
    let _call = fleet.subscribe(&fleet.east.name, "managed").await;
    fleet.until_connected(true).await;
    fleet.daemon.restart().await;
    fleet.reason(&fleet.east.name, "AgentDisconnected").await;
}
