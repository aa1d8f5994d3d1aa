//! Two replicas, both active.

use super::*;

#[tokio::test]
async fn any_replica_reaches_the_agent_without_writing_and_a_draining_one_hands_it_over() {
    let it = Nat::start(&[]).await;
    let (agent, other) = (it.agent(&[]).await, replica(&it, &[]).await);
    let (forwarding, path) = (other.daemon.client(&it.hub).await, it.path("configmaps"));
    it.until_reachable(&forwarding).await;
    let all = forwarding.under("/clusters/*");
    let list = eventually("both members", async || {
        let reply = all.get(&path).await;
        expect(reply.code == 200 && reply.warnings().is_empty(), &reply).map(|()| reply.json())
    })
    .await;
    let mut events = all.watch(&format!("{path}?watch=1&resourceVersion={}", version(&list))).await;

    let before = it.hub.get(&it.member()).await.ok();
    forwarding.under(&it.fill("/clusters/$east")).create(&path, &json!({"metadata": {"name": "a"}})).await;
    assert_eq!(change(&events.next_change().await), "ADDED east/a");
    // It takes the leader two checks of every replica to give up on one that is gone.
    let sentinel = it.fill("sentinel-$ns");
    it.create_own(MEMBERS, "MemberCluster", &sentinel, json!({"agent": {}})).await;
    let claim = json!({"connected": true, "replica": "gone", "address": format!("127.0.0.1:{}", free_port())});
    it.hub.patch(&format!("{MEMBERS}/{sentinel}/status"), &json!({"status": {"agent": claim}})).await;
    it.hub.until(&format!("{MEMBERS}/{sentinel}"), |member| member["status"]["agent"]["connected"] == false).await;
    assert_eq!(it.hub.get(&it.member()).await.ok(), before);

    it.network.also(other.port);
    it.replica.daemon.signal("TERM");
    assert!(it.replica.daemon.exited().await.success());
    it.put(&it.east, &["b"]).await;
    assert_eq!(change(&events.next_change().await), "ADDED east/b");
    let address = format!("127.0.0.1:{}", other.peer_port);
    it.hub.until(&it.member(), |member| member["status"]["agent"]["address"] == *address).await;

    // Neither is left to say that the agent is gone.
    let _third = replica(&it, &[]).await;
    other.daemon.signal("KILL");
    drop(agent);
    it.hub.until(&it.member(), |member| member["status"]["agent"]["connected"] == false).await;
}
