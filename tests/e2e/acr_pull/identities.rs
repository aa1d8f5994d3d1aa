//! Who may use which identity, and how Azure is asked.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;
use testbed::{
    azure::{CLIENT_ID, RESOURCE_ID, TENANT, binding},
    eventually, expect,
};

use super::*;
use crate::world::linger;

#[tokio::test]
async fn defaults_fill_blanks_but_never_override_a_resource_id() {
    let defaults = format!("acr_pull.defaults={{server: shop.azurecr.io, client_id: {CLIENT_ID}}}");
    let it = Registry::start(&[&defaults, "acr_pull.registry_audience_for=[locked.azurecr.io]"]).await;
    it.hub.create(&it.path("serviceaccounts"), &json!({"metadata": {"name": "default"}})).await;
    it.bind(
        &it.hub,
        old_binding("blank"),
        json!({"acrServer": "", "managedIdentityClientID": null, "serviceAccountName": null}),
    )
    .await;
    let own = json!({"managedIdentityClientID": null, "managedIdentityResourceID": format!("/{RESOURCE_ID}/"), "scope": "repository:a:pull repository:b:pull"});
    it.bind(&it.hub, old_binding("own"), own).await;
    it.bind(&it.hub, binding("locked"), json!({"acr": {"server": "locked.azurecr.io"}})).await;
    assert_eq!(it.rights(&it.hub, "blank-msi-acrpull-secret").await, format!("{CLIENT_ID} shop.azurecr.io "));
    assert_eq!(
        it.rights(&it.hub, "own-msi-acrpull-secret").await,
        format!("{RESOURCE_ID} shop.azurecr.io repository:a:pull repository:b:pull")
    );
    assert!(it.rights(&it.hub, "acr-pull-locked").await.contains("locked.azurecr.io"));
    it.until_attached(&it.hub, "default", &["blank-msi-acrpull-secret"]).await;
}

#[tokio::test]
async fn workload_identity_uses_the_referenced_account_of_its_own_cluster_in_any_cloud() {
    let it = Registry::start(&["acr_pull.allowed_authorities=[login.airgap.example]"]).await;
    let annotations =
        json!({"azure.workload.identity/client-id": "first", "azure.workload.identity/tenant-id": TENANT});
    for site in [&it.hub, &it.east] {
        site.create(
            &it.path("serviceaccounts"),
            &json!({"metadata": {"name": "federated", "annotations": annotations}}),
        )
        .await;
    }
    ["first", "second"].into_iter().for_each(|client| it.azure.federate(client, &it.east, &it.ns, "federated"));
    it.bind(&it.east, binding("web"), workload("federated")).await;
    assert_eq!(it.rights(&it.east, "acr-pull-web").await, "first shop.azurecr.io repository:web:pull");
    it.until_attached(&it.east, "app", &["theirs", "acr-pull-web"]).await;

    // The same names on another cluster are another identity, and get nothing from the cache.
    let refused = until_error(
        &it.hub,
        &it.bind(&it.hub, binding("web"), workload("federated")).await,
        "Entra answered 401 invalid_client AADSTS700213",
    )
    .await;
    assert!(!refused.to_string().contains("eyJ"));
    let first = it.password(&it.east, "acr-pull-web", "").await;
    it.east
        .patch(
            &it.path("serviceaccounts/federated"),
            &json!({"metadata": {"annotations": {"azure.workload.identity/client-id": "second"}}}),
        )
        .await;
    assert_eq!(claims(&it.password(&it.east, "acr-pull-web", &first).await)["sub"], "second");

    it.azure.federate("third", &it.hub, &it.ns, "app");
    let airgapped = json!({"entraAuthorityHost": "https://login.airgap.example/", "resourceManagerAudience": "https://arm.airgap.example"});
    for (name, acr) in [
        ("china", json!({"server": "shop.azurecr.cn", "environment": "ChinaCloud"})),
        ("airgap", json!({"server": "shop.airgap.example", "environment": "AirgappedCloud", "cloudConfig": airgapped})),
    ] {
        let mut spec = workload("app");
        merge(&mut spec, json!({"acr": acr, "auth": {"workloadIdentity": {"clientID": "third", "tenantID": TENANT}}}));
        spec["auth"]["managedIdentity"] = Value::Null;
        until_served(&it.hub, &it.bind(&it.hub, binding(name), spec).await).await;
    }
}

#[tokio::test]
async fn what_is_not_allowed_is_refused_before_any_token_is_fetched() {
    let grant = format!(
        "acr_pull.identities=[{{ids: [{CLIENT_ID}], clusters: {{hub: true}}, namespaces: [$ns]}}, {{ids: ['*'], clusters: {{selector: ''}}, namespaces: [other]}}]"
    );
    let it = Registry::start(&[&grant]).await;
    let mut elsewhere = workload("app");
    elsewhere["auth"]["workloadIdentity"] = json!({"serviceAccountRef": "app", "clientID": "a", "tenantID": TENANT});
    elsewhere["acr"] = json!({"environment": "AirgappedCloud", "cloudConfig": {"entraAuthorityHost": "127.0.0.1:1", "resourceManagerAudience": "a"}});
    for (site, binding, spec, expected) in [
        (&it.east, binding("member"), json!({}), "acr_pull.identities"),
        (
            &it.hub,
            binding("identity"),
            json!({"auth": {"managedIdentity": {"clientID": null, "resourceID": RESOURCE_ID}}}),
            "acr_pull.identities",
        ),
        (&it.hub, binding("registry"), json!({"acr": {"server": "localhost"}}), "acr_pull.allowed_registries"),
        (&it.hub, old_binding("path"), json!({"acrServer": "localhost/.shop.azurecr.io"}), "bare host name"),
        (&it.hub, old_binding("nobody"), json!({"managedIdentityClientID": null}), "names no identity"),
        (&it.hub, binding("authority"), elsewhere, "acr_pull.allowed_authorities"),
        (&it.hub, binding("unannotated"), workload("app"), "annotate ServiceAccount app"),
    ] {
        until_error(site, &it.bind(site, binding, spec).await, expected).await;
    }
    assert!(it.azure.state().calls.is_empty());

    // With a member down and another without the CRDs, the hub is still served.
    it.lose(&it.east).await;
    until_served(&it.hub, &it.bind(&it.hub, binding("granted"), json!({})).await).await;

    let by_default = Registry::start(&[]).await;
    until_error(
        &by_default.east,
        &by_default.bind(&by_default.east, binding("web"), json!({})).await,
        "acr_pull.identities",
    )
    .await;
}

#[tokio::test]
async fn imds_is_asked_within_its_rate_and_retried_by_its_rules() {
    let it = Registry::start(&[]).await;
    let with_id = |id: String| json!({"auth": {"managedIdentity": {"clientID": id}}});
    let paths = join_all((0..30).map(async |number| {
        it.bind(&it.hub, binding(&format!("b{number}")), with_id(format!("{}{number:06}", &CLIENT_ID[..30]))).await
    }))
    .await;
    join_all(paths.iter().map(|path| until_served(&it.hub, path))).await;
    let times: Vec<_> = it.azure.state().calls.iter().filter(|call| call.0 == "imds").map(|call| call.1).collect();
    assert!(times.len() == 30 && times[29] - times[0] > Duration::from_secs(1), "{times:?}");

    until_error(
        &it.hub,
        &it.bind(&it.hub, binding("unassigned"), with_id("other".into())).await,
        "IMDS answered 400 invalid_request",
    )
    .await;
    it.azure.state().outage = Some(302);
    until_error(&it.hub, &it.bind(&it.hub, old_binding("redirected"), json!({})).await, "redirects are not followed")
        .await;
    it.azure.state().outage = Some(429);
    let throttled = it.bind(&it.hub, binding("throttled"), json!({})).await;
    eventually("a second try", async || expect(it.azure.calls("imds") >= 34, it.azure.calls("imds"))).await;
    it.azure.state().outage = None;
    until_served(&it.hub, &throttled).await;
    linger().await;
    let calls: Vec<_> =
        it.azure.state().calls.iter().filter(|call| call.0 == "imds").skip(32).map(|call| call.1).collect();
    assert!(
        calls.len() == 3
            && calls[1] - calls[0] >= Duration::from_secs(2)
            && calls[2] - calls[1] >= Duration::from_secs(6),
        "{calls:?}"
    );
}

#[tokio::test]
async fn a_registrys_retry_after_holds_for_every_binding() {
    let it = Registry::start(&[]).await;
    it.azure.state().retry_after = Some(5);
    let first = it.bind(&it.hub, binding("first"), json!({})).await;
    until_error(&it.hub, &first, "429").await;
    let second = it.bind(&it.hub, binding("second"), json!({"acr": {"scope": "repository:other:pull"}})).await;
    tokio::join!(until_served(&it.hub, &first), until_served(&it.hub, &second));
    let calls: Vec<_> = it.azure.state().calls.iter().filter(|call| call.0 == "exchange").map(|call| call.1).collect();
    assert!(calls[1] - calls[0] >= Duration::from_secs(5), "{calls:?}");
}
