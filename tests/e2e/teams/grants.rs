//! A grant's life on the hub and on its members.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testbed::{eventually, expect};

use super::{GRANTS, RBAC, with_grants};
use crate::world::{MEMBERS, Site, World, keys, text, until_code};

impl World {
    /// The bindings that this daemon has made on a member.
    async fn bindings(&self, site: &Site) -> Vec<Value> {
        let mut all = Vec::new();
        for kind in ["rolebindings", "clusterrolebindings"] {
            let list = site.get(&format!("{RBAC}/{kind}?labelSelector=flagship.dev/granted-by={}", self.ns)).await.ok();
            all.extend(list["items"].as_array().unwrap().clone());
        }
        all
    }

    async fn until_bindings(&self, site: &Site, count: usize) -> Vec<Value> {
        eventually(&format!("{count} bindings"), async || {
            let bindings = self.bindings(site).await;
            expect(bindings.len() == count, &bindings).map(|()| bindings)
        })
        .await
    }
}

#[tokio::test]
async fn a_grant_alone_admits_its_subjects_follows_the_fleet_and_leaves_nothing() {
    let world = with_grants().await;
    let maps = world.path("configmaps");
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["a"]));
    let [mine, east, west] = ["/mine", "/clusters/$east", "/clusters/$west"].map(|scope| world.teammate(scope));
    world.assert_has(&mine.get(&maps).await.failure(403), "no live AccessGrant names the user \"ann\"");

    let label = async |site: &Site, env: &str| {
        world.hub.patch(&format!("{MEMBERS}/{}", site.name), &json!({"metadata": {"labels": {"env": env}}})).await;
    };
    label(&world.east, "prod").await;
    let grant = world.add_grant("shop", json!({"selector": {"matchLabels": {"env": "prod"}}})).await;
    assert_eq!(world.grant_status(&grant, "Bound").await["members"], json!([world.east.name]));
    until_code(&east, &maps, 200).await;
    east.create(&maps, &json!({"metadata": {"name": "b"}})).await;
    assert_eq!(keys(&mine.get(&maps).await.ok()), ["east/a", "east/b"]);
    east.get("/api/v1/namespaces/default/configmaps").await.failure(403);
    east.get(&world.path("secrets")).await.failure(403);
    assert!(west.get(&maps).await.failure(403).contains("on the hub"));
    world.teammate("/clusters/*").get(&maps).await.failure(403);
    world.daemon.logged(&world.fill("grant=\"shop-$ns\"")).await;

    label(&world.west, "prod").await;
    until_code(&west, &maps, 200).await;
    let binding = world.until_bindings(&world.west, 1).await.remove(0);
    let path = format!("{RBAC}/namespaces/{}/rolebindings/{}", world.ns, text(&binding["metadata"]["name"]));
    let tampered = json!({"subjects": [{"kind": "User", "name": "eve"}]});
    for damage in [tampered.clone(), json!({"metadata": {"labels": null}, "subjects": tampered["subjects"]})] {
        world.west.patch(&path, &damage).await;
        world.west.until(&path, |now| now["subjects"] == binding["subjects"]).await;
    }

    // The role of a binding cannot be edited.
    world.hub.patch(&grant, &json!({"spec": {"clusterRole": "reader"}})).await;
    world.grant_status(&grant, "Bound").await;
    until_code(&east, &maps, 200).await;
    east.send("DELETE", &format!("{maps}/b"), &json!({})).await.failure(403);
    assert_eq!(world.until_bindings(&world.east, 1).await[0]["roleRef"]["name"], "reader");

    label(&world.west, "dev").await;
    world.until_bindings(&world.west, 0).await;
    world.hub.delete(&grant).await;
    world.until_bindings(&world.east, 0).await;
    east.get(&maps).await.failure(403);
}

#[tokio::test]
async fn nobody_can_claim_a_grants_group() {
    let world = with_grants().await;
    let grant = world.add_grant("shop", json!({})).await;
    world.grant_status(&grant, "Bound").await;
    let group = text(&world.bindings(&world.east).await[0]["subjects"][0]["name"]);
    let (east, maps) = (world.one(&world.east.name), world.path("configmaps"));
    until_code(&world.teammate("/clusters/$east"), &maps, 200).await;

    let (eve, _) = world.user("eve");
    world.grant(&eve, &world.fill("clusters/$east"), &["get"]).await;
    let by_login = east.with_certificate(world.hub.ca.client(&eve, &group));
    let by_flag = east.with_header("impersonate-user", &eve).with_header("impersonate-group", &group);
    for claiming in [by_login, by_flag] {
        assert!(claiming.get(&maps).await.failure(403).contains("cannot list resource"));
    }
    let mapping = json!({"spec": {"identity": {"groups": {"others": group}}}});
    world.hub.send("PATCH", &format!("{MEMBERS}/{}", world.east.name), &mapping).await.failure(422);
}

#[tokio::test]
async fn an_expiry_holds_to_the_second_while_nothing_can_be_cleaned_up() {
    let world = with_grants().await;
    let maps = world.path("configmaps");
    let lasting = world.add_grant("lasting", json!({"namespaces": ["kube-public"], "clusterRole": "reader"})).await;
    let grant = world.add_grant("shop", json!({})).await;
    tokio::join!(world.grant_status(&grant, "Bound"), world.grant_status(&lasting, "Bound"));
    let (mine, east) = (world.teammate("/mine"), world.teammate("/clusters/$east"));
    until_code(&east, &maps, 200).await;
    until_code(&world.teammate("/clusters/$west"), &maps, 200).await;
    let direct = east.watch(&format!("{maps}?watch=1&resourceVersion=0")).await;
    let merged = mine.watch(&format!("{maps}?watch=1")).await;
    let mut other =
        east.watch("/api/v1/namespaces/kube-public/configmaps?watch=1&resourceVersion=0&labelSelector=never").await;

    let end = Timestamp::from_second(testbed::now() + 8).unwrap();
    world.hub.patch(&grant, &json!({"spec": {"expires": end}})).await;
    world.grant_status(&grant, "Bound").await;
    world.west.relay.cut();
    let ended = async |watch: testbed::Events| (watch.rest().await, Timestamp::now());
    let ((_, direct_end), (events, merged_end)) = tokio::join!(ended(direct), ended(merged));
    assert!(direct_end >= end && merged_end >= end, "{direct_end} {merged_end} {end}");
    assert_eq!(events.last().unwrap()["object"]["code"], 410, "{events:?}");
    // The other grant still admits them, so this is the member's own refusal.
    assert!(east.get(&maps).await.failure(403).contains("cannot list resource"));
    let still_open = tokio::time::timeout(SignedDuration::from_millis(300).unsigned_abs(), other.try_next()).await;
    assert!(still_open.is_err(), "a stream in another grant's namespace goes on");

    world.grant_status(&grant, "Expired").await;
    world.until_bindings(&world.east, 1).await;
    assert_eq!(world.bindings(&world.west).await.len(), 2);
    world.regain(&world.west).await;
    world.until_bindings(&world.west, 1).await;
}

#[tokio::test]
async fn status_names_each_member_that_is_not_in_step_and_why() {
    let world = with_grants().await;
    let extra = format!("{}-extra", world.ns);
    world.east.create_namespace(&extra).await;
    let problems = |status: Value| -> Vec<String> {
        let line = |it: &Value| format!("{} {}: {}", text(&it["member"]), text(&it["reason"]), text(&it["message"]));
        status["problems"].as_array().unwrap().iter().map(line).collect()
    };

    let grant = world.add_grant("wide", json!({"namespaces": [world.ns, extra]})).await;
    let missing = world.fill("$west NamespaceNotFound: it has no namespace $ns-extra; create it there");
    assert_eq!(problems(world.grant_status(&grant, "NamespaceNotFound").await), [missing]);
    world.daemon.until_metric(&world.fill("flagship_access_members_out_of_step{grant=\"wide-$ns\"}"), Some(1.0)).await;
    eventually("a list without a warning", async || {
        let listed = world.teammate("/mine").get("/api/v1/configmaps").await;
        expect(listed.code == 200 && listed.warnings().is_empty(), listed)
    })
    .await;
    world.west.create_namespace(&extra).await;
    world.grant_status(&grant, "Bound").await;

    let absent = world.add_grant("absent", json!({"clusterRole": "absent"})).await;
    let found = problems(world.grant_status(&absent, "RoleNotFound").await);
    assert!(found.len() == 2 && found[1].contains("it has no ClusterRole absent"), "{found:?}");
    let root = world.add_grant("root", json!({"clusterRole": "cluster-admin", "namespaces": null})).await;
    world.assert_has(&problems(world.grant_status(&root, "Forbidden").await)[0], "--bind-role cluster-admin");
    // Kubernetes would let it bind a role whose rights it holds.
    let own = world.add_grant("own", json!({"clusterRole": "flagship-hub", "namespaces": null})).await;
    world.grant_status(&own, "Forbidden").await;
    let nowhere = world.add_grant("nowhere", json!({"selector": {"matchLabels": {"env": "none"}}})).await;
    world.grant_status(&nowhere, "NoMembers").await;
    world.lose(&world.west).await;
    world.assert_has(&problems(world.grant_status(&grant, "Unreachable").await)[0], "$west Unreachable");

    let (_, page) = world.daemon.admin("/", "").await.unwrap();
    for shown in ["<h2 id=\"grants-title\">", "editor in $ns, $ns-extra for team", "Down since 20"] {
        world.assert_has(&page, shown);
    }
}

#[tokio::test]
async fn a_slip_in_a_grant_never_widens_it() {
    let world = with_grants().await;
    let team = json!([{"kind": "Group", "name": "team"}]);
    let submit = async |spec: Value| {
        let metadata = world.metadata(&world.fill("slip-$ns"));
        let grant =
            json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "AccessGrant", "metadata": metadata, "spec": spec});
        world.hub.send("POST", GRANTS, &grant).await
    };
    for spec in [
        json!({"subjects": team, "clusterRole": "editor", "namespaces": []}),
        json!({"subjects": team, "clusterRole": "editor", "namespaces": [""]}),
        json!({"subjects": team, "clusterRole": "editor", "namespaces": ["*"]}),
        json!({"subjects": team, "clusterRole": "editor", "expires": "tomorrow"}),
        json!({"subjects": team, "clusterRole": "editor\n"}),
        json!({"subjects": [{"kind": "ServiceAccount", "name": "ci"}], "clusterRole": "editor"}),
        json!({"subjects": [], "clusterRole": "editor"}),
    ] {
        submit(spec).await.failure(422);
    }
    submit(json!({"subjects": team, "clusterRole": "editor", "namespaces": null})).await.ok();
    world.grant_status(&world.fill(&format!("{GRANTS}/slip-$ns")), "Invalid").await;
    world.teammate("/mine").get("/api").await.failure(403);
}

#[tokio::test]
async fn a_replica_that_has_lost_the_hub_stops_believing_its_grants() {
    let world = with_grants().await;
    let grant = world.add_grant("shop", json!({})).await;
    let (east, maps) = (world.teammate("/clusters/$east"), world.path("configmaps"));
    until_code(&east, &maps, 200).await;
    world.hub.relay.cut();
    world.hub.delete(&grant).await;
    assert!(until_code(&east, &maps, 503).await.failure(503).contains("grants cannot be read"));
    world.hub.relay.restore();
    until_code(&east, &maps, 403).await;
}
