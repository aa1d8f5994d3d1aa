//! The life of a binding's Secret.

use serde_json::json;
use testbed::{
    azure::{CLIENT_ID, binding, jwt},
    base64, eventually, expect, now,
};

use super::*;
use crate::{
    status_page::overview,
    world::{MEMBERS, restart, version},
};

const ANY_IDENTITY: &str = "acr_pull.identities=[{ids: ['*'], clusters: {hub: true, selector: ''}, namespaces: ['*']}]";
const USER: &str = "00000000-0000-0000-0000-000000000000";

fn docker_config(password: &str) -> Value {
    json!({"auths": {"shop.azurecr.io": {"username": USER, "password": password, "email": "msi-acrpull@azurecr.io", "auth": base64(format!("{USER}:{password}"))}}})
}

#[tokio::test]
async fn both_versions_get_a_secret_that_is_attached_repaired_and_cleaned_up() {
    let mut it = Registry::start(&[ANY_IDENTITY]).await;
    for is_hub in [true, false] {
        let site = if is_hub { &it.stage.hub } else { &it.stage.east };
        let (new, old) =
            (it.bind(site, binding("web"), json!({})).await, it.bind(site, old_binding("web"), json!({})).await);
        let (served, _) = (until_served(site, &new).await, until_served(site, &old).await);
        it.until_attached(site, "app", &["theirs", "acr-pull-web", "web-msi-acrpull-secret"]).await;
        assert_eq!(it.rights(site, "acr-pull-web").await, format!("{CLIENT_ID} shop.azurecr.io repository:web:pull"));
        assert_eq!(it.rights(site, "web-msi-acrpull-secret").await, format!("{CLIENT_ID} shop.azurecr.io "));
        let path = it.path("secrets/acr-pull-web");
        let secret = site.get(&path).await.ok();
        assert_eq!(
            unbase64(&secret["data"][".dockerconfigjson"]).parse::<Value>().unwrap(),
            docker_config(&password_in(&secret))
        );
        assert_eq!(
            (&secret["metadata"]["ownerReferences"][0]["uid"], &served["metadata"]["finalizers"]),
            (&served["metadata"]["uid"], &json!([FINALIZER]))
        );
        assert_eq!(
            secret["metadata"]["annotations"]["acr.microsoft.com/token.expiry"],
            served["status"]["tokenExpirationTime"]
        );

        let forged = docker_config(&jwt(&json!({"exp": now() + 9999}))).to_string();
        for damage in [
            json!({"stringData": {".dockerconfigjson": "{}"}}),
            json!({"stringData": {".dockerconfigjson": forged}}),
            json!({"metadata": {"labels": null}}),
        ] {
            site.patch(&path, &damage).await;
            site.until(&path, |repaired| {
                repaired["data"] == secret["data"] && repaired["metadata"]["labels"] == secret["metadata"]["labels"]
            })
            .await;
        }
        site.delete(&path).await;
        site.patch(&it.path("serviceaccounts/app"), &json!({"imagePullSecrets": [{"name": "theirs"}]})).await;
        it.password(site, "acr-pull-web", "").await;
        it.until_attached(site, "app", &["theirs", "acr-pull-web", "web-msi-acrpull-secret"]).await;

        site.patch(&new, &json!({"spec": {"serviceAccountName": "later"}})).await;
        until_error(site, &new, "ServiceAccount \"later\" does not exist").await;
        it.until_attached(site, "app", &["theirs", "web-msi-acrpull-secret"]).await;
        site.create(&it.path("serviceaccounts"), &json!({"metadata": {"name": "later"}})).await;
        it.until_attached(site, "later", &["acr-pull-web"]).await;
        until_served(site, &new).await;

        site.delete(&old).await;
        site.until_gone(&old).await;
        it.until_attached(site, "app", &["theirs"]).await;
        assert_eq!(
            [site.get(&it.path("secrets/web-msi-acrpull-secret")).await.code, site.get(&path).await.code],
            [404, 200]
        );
    }
    assert_eq!(
        [it.azure.calls("imds"), it.azure.calls("exchange"), it.azure.calls("token")],
        [2, 2, 1],
        "both clusters share them"
    );

    let before = it.hub.get(&it.path("secrets/acr-pull-web")).await.ok();
    restart(&mut it.daemon).await;
    // Each of the two bindings that are left gets its series at the end of its turn.
    it.daemon.until_series("flagship_acr_token_expiry_timestamp_seconds", 2).await;
    assert_eq!((it.hub.get(&it.path("secrets/acr-pull-web")).await.ok(), it.azure.state().calls.len()), (before, 5));
}

#[tokio::test]
async fn upstreams_secrets_are_taken_over_as_they_are() {
    let it = Registry::start(&[ANY_IDENTITY]).await;
    let member = it.fill(&format!("{MEMBERS}/$east"));
    it.hub.patch(&member, &json!({"metadata": {"labels": {"off": ""}}})).await;
    eventually("the daemon to see the label", async || {
        let members = overview(&it.daemon, "").await["members"].take();
        expect(members[0]["name"] == *it.east.name && members[0]["labels"]["off"] == "", members)
    })
    .await;
    let (password, time) = (jwt(&json!({"exp": now() + 9000})), |offset| {
        jiff::Timestamp::from_second(now() + offset).unwrap().to_string()
    });
    let mut taken = Vec::new();
    for (mut binding, name, inputs, labels) in [
        (
            binding("web"),
            "acr-pull-web",
            "2grnisnv7v185jji1wy3xt17dsllbervrkdd0twr55bw",
            json!({"acr.microsoft.com/binding": "web"}),
        ),
        (old_binding("web"), "web-msi-acrpull-secret", "60yggb0dp0zrz3m14e1fklt1y3l7gt1dead22e357qd", json!({})),
    ] {
        binding["metadata"]["finalizers"] = json!([FINALIZER]);
        let path = it.bind(&it.east, binding.clone(), json!({})).await;
        let owner = json!({"apiVersion": binding["apiVersion"], "kind": "AcrPullBinding", "name": "web", "uid": it.east.get(&path).await.ok()["metadata"]["uid"], "controller": true});
        let annotations = json!({"acr.microsoft.com/token.refresh": time(-100), "acr.microsoft.com/token.expiry": time(8990), "acr.microsoft.com/token.inputs": inputs});
        let mut secret = json!({
            "metadata": {"name": name, "labels": labels, "annotations": annotations, "ownerReferences": [owner]},
            "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": docker_config(&password).to_string()},
        });
        taken.push((path, it.east.create(&it.path("secrets"), &secret).await));
        secret["metadata"]["name"] = format!("a-former-{name}").into();
        secret["metadata"]["labels"] = json!({"acr.microsoft.com/binding": "web"});
        it.east.create(&it.path("secrets"), &secret).await;
    }
    assert!(it.east.get(&taken[0].0).await.ok()["status"].is_null(), "a member that is not selected is left alone");

    it.hub.patch(&member, &json!({"metadata": {"labels": {"off": null}}})).await;
    for (path, _) in &taken {
        until_served(&it.east, path).await;
    }
    let secrets = it.east.get(&it.path("secrets")).await.ok()["items"].take();
    assert_eq!(
        (secrets.as_array().unwrap().len(), &secrets[0]["metadata"], &secrets[1]["data"]),
        (2, &taken[0].1["metadata"], &taken[1].1["data"])
    );
    assert!(it.azure.state().calls.is_empty());
}

#[tokio::test]
async fn short_tokens_are_refreshed_in_time_and_an_outage_keeps_the_secret_and_holds_no_deletion() {
    let it = Registry::start(&[]).await;
    it.azure.state().lifetime = 8;
    let (path, doomed) =
        (it.bind(&it.hub, old_binding("web"), json!({})).await, it.bind(&it.hub, binding("doomed"), json!({})).await);
    let first = it.password(&it.hub, "web-msi-acrpull-secret", "").await;
    it.password(&it.hub, "web-msi-acrpull-secret", &first).await;
    until_served(&it.hub, &doomed).await;

    it.azure.state().outage = Some(503);
    let status = until_error(&it.hub, &path, "registry answered 503 outage").await;
    let secret = it.hub.get(&it.path("secrets/web-msi-acrpull-secret")).await.ok();
    assert_eq!(status["tokenExpirationTime"], secret["metadata"]["annotations"]["acr.microsoft.com/token.expiry"]);
    let series = it.fill("flagship_acr_token_expiry_timestamp_seconds{cluster=\"_hub\",namespace=\"$ns\",secret=\"web-msi-acrpull-secret\"}");
    it.daemon.until_metric(&series, claims(&password_in(&secret))["exp"].as_f64()).await;
    it.hub.delete(&doomed).await;
    it.hub.until_gone(&doomed).await;
    assert_eq!(version(&it.hub.get(&it.path("secrets/web-msi-acrpull-secret")).await.ok()), version(&secret));
    assert!(
        !(it.hub.event(&it.ns, "web", "Failed").await + &it.daemon.log() + &status.to_string()).contains("e30."),
        "a token leaked"
    );

    it.azure.state().outage = None;
    it.password(&it.hub, "web-msi-acrpull-secret", &password_in(&secret)).await;
    until_served(&it.hub, &path).await;
    assert!(it.azure.calls("imds") == 2 && it.azure.calls("exchange") < 40, "{:?}", it.azure.state().calls);
}

#[tokio::test]
async fn a_foreign_secret_is_never_touched_and_long_names_work() {
    let it = Registry::start(&[]).await;
    let foreign = it.hub.create(&it.path("secrets"), &json!({"metadata": {"name": "acr-pull-taken"}})).await;
    it.hub.patch(&it.path("serviceaccounts/app"), &json!({"imagePullSecrets": [{"name": "acr-pull-taken"}]})).await;
    let path = it.bind(&it.hub, binding("taken"), json!({})).await;
    until_error(&it.hub, &path, "is not this binding's").await;
    it.hub.delete(&path).await;
    it.hub.until_gone(&path).await;
    assert_eq!(it.hub.get(&it.path("secrets/acr-pull-taken")).await.ok(), foreign);
    it.until_attached(&it.hub, "app", &["acr-pull-taken"]).await;

    for length in [64, 253] {
        until_served(&it.hub, &it.bind(&it.hub, binding(&"a".repeat(length)), json!({})).await).await;
    }
}
