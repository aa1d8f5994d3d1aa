//! What is kept for a shoot, on the hub and in Fleet.

use testbed::{Kubectl, azure::jwt, now, workloads};

use super::*;
use crate::{
    token_requestor::{PREFIX, renew_in},
    world::{key, restart, until_code, until_older, version},
};

const TOKEN_EXPIRY: &str = "flagship_gardener_token_expiry_timestamp_seconds";

#[tokio::test]
async fn an_extension_alone_leads_to_fleet_and_the_merged_list_and_its_deletion_removes_everything() {
    let mut seed = Seed::registered().await;
    let extension = seed.hub.get(&seed.gardenlet.extension()).await.ok();
    assert_eq!(extension["metadata"]["finalizers"], json!([seed.fill("extensions.gardener.cloud/$ns")]));
    assert_eq!(
        (&extension["status"]["observedGeneration"], &extension["status"]["lastOperation"]["progress"]),
        (&json!(1), &json!(100))
    );
    let (cluster, secret) = seed.in_fleet("oneweb");
    let registered = seed.west.get(&cluster).await.ok();
    let labels = json!({"corebundle": "true", "region": "configured", "cluster": "web", "seed": "one", "flagship.dev/shoot": seed.namespace});
    assert_eq!(
        (&registered["metadata"]["labels"], &registered["spec"]["kubeConfigSecret"]),
        (&labels, &json!("kubecfg-oneweb"))
    );

    workloads::running_pod(&seed.east, &seed.ns, "shop", "shop").await;
    let kubeconfig = seed.fleet_kubeconfig(|_| true).await;
    assert_eq!(Kubectl::new(&kubeconfig).run(&seed.fill("-n $ns get pods -o name")).await.stdout(), "pod/shop\n");
    let labels = seed.hub.get(&seed.member()).await.ok()["metadata"]["labels"].take();
    assert_eq!(
        ["project", "region", "provider", "purpose"].map(|key| text(&labels[key])).join(" "),
        seed.fill("my-$ns eu aws production")
    );
    // The shoot is also the member on which its tokens are minted, and of two such the older is in views.
    seed.hub.delete(&seed.fill(&format!("{MEMBERS}/$east"))).await;
    seed.hub.send("DELETE", &seed.fill(&seed.path("secrets/$east")), &Value::Null).await;
    seed.daemon.until_metric(&seed.fill("flagship_member_up{member=\"$east\"}"), None).await;
    until_older(&seed.hub.get(&seed.member()).await.ok()).await;
    seed.register(&seed.east).await;
    let (all, pods) = (
        seed.daemon.client(&seed.hub).await.under("/clusters/*"),
        seed.fill(&seed.path("pods?labelSelector=flagship.dev/cluster=my-$ns--web")),
    );
    assert!(key(&all.until(&pods, |list| list["items"][0].is_object()).await["items"][0]).ends_with("/shop"));

    // A renewal and a new address reach Fleet unasked.
    seed.hub.patch(&seed.secret("shoot-access-extension-$ns"), &renew_in(-1)).await;
    let renewed = seed.fleet_kubeconfig(|it| it["users"][1] != kubeconfig["users"][1]).await;
    seed.advertise(&seed.east.relayed().url()).await;
    assert_eq!(
        seed.fleet_kubeconfig(|it| it["clusters"][1]["cluster"]["server"] == seed.east.relayed().url()).await["users"],
        renewed["users"]
    );
    seed.gardenlet.add_generic_kubeconfig("rotated").await;
    seed.hub
        .patch(
            &seed.gardenlet.cluster(),
            &json!({"metadata": {"annotations": {"generic-token-kubeconfig.secret.gardener.cloud/name": "rotated"}}}),
        )
        .await;
    assert_eq!(
        seed.fleet_kubeconfig(|it| it["current-context"] == "rotated").await["users"][1]["user"],
        renewed["users"][1]["user"]
    );

    let versions = async |seed: &Seed| {
        [version(&seed.hub.get(&seed.gardenlet.extension()).await.ok()), version(&seed.west.get(&secret).await.ok())]
    };
    let before = versions(&seed).await;
    restart(&mut seed.daemon).await;
    // An Extension's reconciles do not overlap, so the second repair shows that the first one has ended.
    for round in ["first", "second"] {
        seed.west.patch(&cluster, &json!({"metadata": {"labels": {"corebundle": null}}})).await;
        seed.hub.patch(&seed.gardenlet.cluster(), &json!({"metadata": {"annotations": {"round": round}}})).await;
        seed.west.until(&cluster, |cluster| cluster["metadata"]["labels"]["corebundle"] == "true").await;
    }
    assert_eq!(versions(&seed).await, before);

    seed.gardenlet.delete(false).await;
    let own = [
        seed.member(),
        seed.rights(),
        seed.secret("shoot-access-extension-$ns"),
        seed.secret("extension-$ns-shoot"),
        seed.fill(&seed.path("secrets/shoot--my-$ns--web")),
    ];
    for (site, path) in own.iter().map(|path| (&seed.hub, path)).chain([(&seed.west, &cluster), (&seed.west, &secret)])
    {
        assert_eq!(site.get(path).await.code, 404, "{path}");
    }
    assert!(!seed.daemon.log().contains(&text(&renewed["users"][1]["user"]["token"])));
}

#[tokio::test]
async fn what_is_missing_is_reported_and_a_timeout_does_not_end_the_waiting() {
    let seed = Seed::start(&["gardener.timeout=3s", "token_requestor.enabled=false"]).await;
    seed.advertise(&seed.east.url()).await;
    seed.gardenlet.add_extension("reconcile").await;
    seed.until_state("Create Error", "generic-token-kubeconfig does not exist").await;
    seed.hub
        .create(
            seed.secret("").trim_end_matches('/'),
            &json!({"metadata": {"name": "generic-token-kubeconfig"}, "stringData": {"kubeconfig": "clusters: []"}}),
        )
        .await;
    seed.hub.event(&seed.namespace, "agent", "current-context").await;
    seed.hub.delete(&seed.secret("generic-token-kubeconfig")).await;
    seed.gardenlet.add_generic_kubeconfig("generic-token-kubeconfig").await;

    let timed_out = seed.until_state("Create Error", "timed out after 3s, and still waiting for a current token").await;
    assert!(timed_out["status"]["lastError"]["description"].is_string());
    let access = seed.secret("shoot-access-extension-$ns");
    let secret = seed.hub.get(&access).await.ok();
    assert_eq!(
        (
            &secret["metadata"]["labels"]["resources.gardener.cloud/class"],
            &secret["metadata"]["annotations"][format!("{PREFIX}namespace")]
        ),
        (&json!("shoot"), &json!("kube-system"))
    );
    let mut kubeconfig: Value = serde_saphyr::from_str(&unbase64(&secret["data"]["kubeconfig"])).unwrap();
    assert_eq!(kubeconfig["users"][1]["user"], json!({}));
    seed.apply_rights().await;
    // That the second expired token has been read shows that all is done about the first.
    for (expires_in, code) in [(-2, 404), (-1, 404), (3600, 200)] {
        let expires = now() + expires_in;
        kubeconfig["users"][1]["user"]["token"] = jwt(&json!({"exp": expires})).into();
        seed.hub.patch(&access, &json!({"stringData": {"kubeconfig": kubeconfig.to_string()}})).await;
        let series = format!("{TOKEN_EXPIRY}{{namespace=\"{}\"}}", seed.namespace);
        seed.daemon.until_metric(&series, Some(expires as f64)).await;
        until_code(&seed.west, &seed.in_fleet("oneweb").0, code).await;
    }
    assert_eq!(seed.until_state("Create Succeeded", "").await["status"]["lastError"], Value::Null);
}

#[tokio::test]
async fn a_registration_heals_keeps_others_labels_and_refuses_foreign_objects() {
    let seed = Seed::registered().await;
    let (cluster, secret) = seed.in_fleet("oneweb");
    seed.west.delete(&secret).await;
    seed.west.patch(&cluster, &json!({"metadata": {"labels": {"theirs": "kept"}}})).await;
    seed.hub
        .patch(
            &seed.gardenlet.extension(),
            &json!({"spec": {"providerConfig": {"defaultConfig": {"labels": {"tier": "gold"}}}}}),
        )
        .await;
    seed.gardenlet.ask("reconcile").await;
    assert_eq!(seed.until_state("Reconcile Succeeded", "").await["status"]["observedGeneration"], 2);
    let labels = seed.west.get(&cluster).await.ok()["metadata"]["labels"].take();
    assert_eq!(
        (["theirs", "tier", "region"].map(|key| text(&labels[key])), seed.west.get(&secret).await.code),
        (["kept", "gold", "eu"].map(String::from), 200)
    );

    let foreign =
        seed.west.patch(&cluster, &json!({"metadata": {"labels": {"flagship.dev/shoot": "shoot--other--web"}}})).await;
    seed.gardenlet.ask("reconcile").await;
    let refused = seed.until_state("Reconcile Error", "it is not this shoot's").await;
    assert_eq!(refused["status"]["lastError"]["codes"], json!(["ERR_RETRYABLE_CONFIGURATION_PROBLEM"]));
    seed.hub.delete(&seed.gardenlet.extension()).await;
    seed.hub.until_gone(&seed.gardenlet.extension()).await;
    assert_eq!(seed.west.get(&cluster).await.ok(), foreign);
}

#[tokio::test]
async fn malformed_labels_are_a_configuration_problem_and_a_seeds_extension_is_not_ours() {
    let seed = Seed::registered().await;
    let of_seed = seed.add_stray_extension(Some("seed")).await;
    for (labels, problem) in [(json!(["a"]), "a map of strings"), (json!({"team": "a b"}), "metadata.labels")] {
        let malformed = json!({"spec": {"providerConfig": {"defaultConfig": {"labels": labels}}}});
        seed.hub.patch(&seed.gardenlet.extension(), &malformed).await;
        let refused = seed.until_state("Reconcile Error", problem).await;
        assert_eq!(refused["status"]["lastError"]["codes"], json!(["ERR_CONFIGURATION_PROBLEM"]));
    }
    seed.pass_sentinel().await;
    let untouched = seed.hub.get(&of_seed).await.ok();
    assert_eq!([&untouched["status"], &untouched["metadata"]["finalizers"]], [&Value::Null; 2]);
}

#[tokio::test]
async fn the_old_extensions_cluster_is_taken_over_only_if_it_leads_to_this_shoot() {
    let seed = Seed::start(&[]).await;
    let (cluster, secret) = seed.in_fleet("oneweb");
    let leading_to = |client: &testbed::Client| json!({"value": client.anonymous().kubeconfig().to_string()});
    let theirs = json!({"metadata": {"name": "kubecfg-oneweb"}, "stringData": leading_to(&seed.west)});
    let theirs = seed.west.create(&seed.path("secrets"), &theirs).await;
    let old = json!({
        "apiVersion": "fleet.cattle.io/v1alpha1", "kind": "Cluster",
        "metadata": {"name": "oneweb"}, "spec": {"kubeConfigSecret": "kubecfg-oneweb"},
    });
    let old = seed.west.create(cluster.rsplit_once('/').unwrap().0, &old).await;
    seed.gardenlet.create().await;
    seed.apply_rights().await;
    seed.until_state("Reconcile Error", "it is not this shoot's").await;
    assert_eq!(seed.west.get(&secret).await.ok(), theirs);

    seed.west.patch(&secret, &json!({"stringData": leading_to(&seed.east)})).await;
    seed.gardenlet.ask("reconcile").await;
    seed.until_state("Reconcile Succeeded", "as they should be").await;
    let adopted = seed.west.get(&cluster).await.ok()["metadata"].take();
    assert_eq!(
        [&adopted["uid"], &adopted["labels"]["flagship.dev/shoot"]],
        [&old["metadata"]["uid"], &json!(seed.namespace)]
    );
    seed.fleet_kubeconfig(|kubeconfig| kubeconfig["users"][1]["user"]["token"].is_string()).await;
}
