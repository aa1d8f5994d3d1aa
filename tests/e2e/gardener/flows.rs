//! gardenlet's flows. Each of them fails if the Extension reports an error.

use super::*;

#[tokio::test]
async fn a_new_shoot_is_registered_under_its_domain_within_its_first_flow() {
    // The daemon does not select the member, so that nothing looks the domain up.
    let seed = Seed::start(&["gardener.member_labels={test: none}"]).await;
    seed.gardenlet.sync(|shoot| shoot["spec"]["dns"] = json!({"domain": "web.invalid"})).await;
    let resource_manager = async {
        let registered = seed.fleet_kubeconfig(|_| true).await;
        seed.apply_rights().await;
        registered
    };
    let ((), registered) = tokio::join!(seed.gardenlet.create(), resource_manager);
    assert_eq!(registered["clusters"][1]["cluster"]["server"], "https://api.web.invalid");
    seed.gardenlet.delete(false).await;
}

#[tokio::test]
async fn hibernation_keeps_the_member_with_what_people_have_set_on_it() {
    let seed = Seed::registered().await;
    let theirs = json!({"metadata": {"labels": {"tier": "gold"}}, "spec": {"identity": {"extras": ["oid"]}}});
    let before = seed.hub.patch(&seed.member(), &theirs).await;
    let in_fleet = seed.west.get(&seed.in_fleet("oneweb").0).await.ok();
    seed.gardenlet.set_hibernated(true, async || ()).await;
    assert_eq!(seed.hub.get(&seed.member()).await.ok()["spec"]["suspended"], true);

    seed.gardenlet.set_hibernated(false, async || ()).await;
    let after = seed.hub.until(&seed.member(), |member| member["spec"] == before["spec"]).await;
    assert_eq!(after["metadata"]["labels"], before["metadata"]["labels"]);
    assert_eq!(seed.west.get(&seed.in_fleet("oneweb").0).await.ok(), in_fleet);

    // One that somebody has suspended does not wake with its shoot.
    seed.hub.patch(&seed.member(), &json!({"spec": {"suspended": true}})).await;
    for is_hibernated in [true, false] {
        seed.gardenlet.set_hibernated(is_hibernated, async || ()).await;
    }
    seed.gardenlet.reconcile().await;
    assert_eq!(seed.hub.get(&seed.member()).await.ok()["spec"]["suspended"], true);
}

#[tokio::test]
async fn a_migration_keeps_the_fleet_cluster() {
    let seed = Seed::registered().await;
    let (cluster, secret) = seed.in_fleet("oneweb");
    let before = seed.west.get(&cluster).await.ok();
    seed.gardenlet.migrate().await;
    assert_eq!([seed.hub.get(&seed.member()).await.code, seed.west.get(&secret).await.code], [404, 200]);

    tokio::join!(seed.gardenlet.restore("two"), seed.apply_rights());
    let after = seed.west.get(&cluster).await.ok()["metadata"].take();
    assert_eq!([&after["uid"], &after["labels"]["seed"]], [&before["metadata"]["uid"], &json!("two")]);
    assert_eq!(
        [seed.hub.get(&seed.member()).await.code, seed.west.get(&seed.in_fleet("twoweb").0).await.code],
        [200, 404]
    );
    seed.gardenlet.delete(false).await;
    assert_eq!([seed.west.get(&cluster).await.code, seed.west.get(&secret).await.code], [404; 2]);
}

#[tokio::test]
async fn a_failed_shoot_gets_no_answer_and_a_migrated_one_is_left_alone() {
    let seed = Seed::registered().await;
    let extension = seed.gardenlet.extension();
    seed.gardenlet.sync(|shoot| shoot["status"]["lastOperation"]["state"] = "Failed".into()).await;
    // Its registration is still kept, so a change shows that what came before it has been seen.
    let relabel = async |tier: &str| {
        let labels = json!({"spec": {"providerConfig": {"defaultConfig": {"labels": {"tier": tier}}}}});
        seed.hub.patch(&extension, &labels).await;
        seed.west.until(&seed.in_fleet("oneweb").0, |cluster| cluster["metadata"]["labels"]["tier"] == tier).await;
    };
    relabel("silver").await;
    seed.gardenlet.ask("reconcile").await;
    relabel("gold").await;
    assert_eq!(seed.hub.get(&extension).await.ok()["metadata"]["annotations"][OPERATION], "reconcile");
    seed.gardenlet.reconcile().await;

    seed.gardenlet.ask("migrate").await;
    seed.until_state("Migrate Succeeded", "").await;
    for ignored in ["reconcile", "wait-for-state"] {
        seed.gardenlet.ask(ignored).await;
        seed.pass_sentinel().await;
        assert_eq!(seed.hub.get(&extension).await.ok()["metadata"]["finalizers"], Value::Null);
        assert_eq!(seed.hub.get(&seed.member()).await.code, 404);
    }
}

#[tokio::test]
async fn a_forced_deletion_does_not_wait_for_the_resource_manager() {
    let seed = Seed::registered().await;
    let held = json!({"metadata": {"finalizers": ["resources.gardener.cloud/gardener-resource-manager"]}});
    seed.hub.patch(&seed.rights(), &held).await;
    seed.gardenlet.delete(true).await;
    assert!(seed.hub.get(&seed.rights()).await.ok()["metadata"]["deletionTimestamp"].is_string());
    assert_eq!(
        [seed.hub.get(&seed.member()).await.code, seed.west.get(&seed.in_fleet("oneweb").0).await.code],
        [404; 2]
    );
}

#[tokio::test]
async fn an_outage_of_fleet_holds_up_no_flow_and_is_made_up_for() {
    let mut seed = Seed::registered().await;
    let (cluster, secret) = seed.in_fleet("oneweb");
    seed.west.relay.cut();
    seed.west.delete(&secret).await;
    let answer = seed.gardenlet.reconcile().await;
    seed.assert_has(&text(&answer["status"]["lastOperation"]["description"]), "Fleet is behind");
    seed.west.relay.restore();
    seed.fleet_kubeconfig(|_| true).await;

    seed.west.relay.cut();
    seed.gardenlet.delete(false).await;
    let record = seed.fill(&seed.path("secrets/fleet-removal-shoot--my-$ns--web"));
    assert_eq!([seed.hub.get(&record).await.code, seed.west.get(&cluster).await.code], [200; 2]);
    crate::world::restart(&mut seed.daemon).await;
    seed.west.relay.restore();
    seed.hub.until_gone(&record).await;
    assert_eq!([seed.west.get(&cluster).await.code, seed.west.get(&secret).await.code], [404; 2]);
}
