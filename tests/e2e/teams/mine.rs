//! `/mine`: the whole fleet, for somebody who has only some namespaces.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use testbed::{Client, eventually, expect};

use super::{may, with_grants};
use crate::world::{TABLE, World, change, text, until_code, version};

const SEEDS: u64 = 12;

impl World {
    /// Makes `count` namespaces on both members, each with some ConfigMaps.
    async fn namespaces(&self, count: usize) -> Vec<String> {
        let names: Vec<String> = (0..count).map(|index| format!("{}-{index}", self.ns)).collect();
        for site in [&self.east, &self.west] {
            for (index, name) in names.iter().enumerate() {
                site.create_namespace(name).await;
                for number in 0..index {
                    let metadata = json!({"name": format!("m{number}"), "labels": {"odd": (number % 2).to_string()}});
                    site.create(&format!("/api/v1/namespaces/{name}/configmaps"), &json!({"metadata": metadata})).await;
                }
            }
        }
        names
    }
}

/// Every item of a list, page by page, and the list's version. A page with a warning is an error.
async fn pages(client: &Client, path: &str, limit: usize) -> Result<(Vec<Value>, String), String> {
    let (mut items, mut token) = (Vec::new(), String::new());
    loop {
        let reply = client.get(&format!("{path}&limit={limit}&continue={token}")).await;
        expect(reply.code == 200 && reply.warnings().is_empty(), &reply)?;
        let page = reply.ok();
        items.extend(page["items"].as_array().unwrap().clone());
        match page["metadata"]["continue"].as_str() {
            Some(next) if !next.is_empty() => token = next.to_owned(),
            _ => return Ok((items, version(&page))),
        }
    }
}

fn uids(items: &[Value]) -> Vec<String> {
    let mut uids: Vec<String> = items.iter().map(|item| text(&item["metadata"]["uid"])).collect();
    uids.sort();
    uids
}

#[tokio::test]
async fn it_shows_just_what_each_member_answers_that_person_directly() {
    let world = with_grants().await;
    let namespaces = world.namespaces(4).await;
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let (user, group) = (format!("user{seed}"), format!("group{seed}"));
        let mut given = BTreeSet::new();
        for number in 0..random.usize(1..4) {
            let subject = [("User", &*user), ("Group", &group), ("Group", "others")]
                [random.usize(..if number == 0 { 2 } else { 3 })];
            let sites = [vec![&world.east.name], vec![&world.west.name], vec![&world.east.name, &world.west.name]];
            let sites = random.choice(sites).unwrap();
            let count = random.usize(1..4);
            let granted = random.choose_multiple(&namespaces, count);
            let is_cluster_wide = random.u8(..5) == 0;
            let spec = json!({
                "subjects": [{"kind": subject.0, "name": subject.1}], "clusterRole": random.choice(["editor", "reader"]),
                "selector": {"matchExpressions": [{"key": "member", "operator": "In", "values": sites}]},
                "namespaces": (!is_cluster_wide).then_some(&granted),
            });
            let grant = world.add_grant(&format!("g{seed}-{number}"), spec).await;
            world.grant_status(&grant, "Bound").await;
            for site in sites.iter().filter(|_| subject.1 != "others") {
                let places = namespaces.iter().filter(|name| is_cluster_wide || granted.contains(name));
                given.extend(places.map(|name| format!("{name}@{site}")));
            }
        }

        let proxy = world.proxy.with_certificate(world.hub.ca.client(&user, &group));
        let selector = random.choice(["", "odd=1", "odd!=1"]).unwrap();
        let limit = random.choice([0, 1, 2, 500]).unwrap();
        // A member's authorizer may lag behind its bindings.
        eventually(&format!("seed {seed} to agree"), async || {
            let (mut direct_maps, mut direct_namespaces, mut allowed) = (Vec::new(), Vec::new(), BTreeSet::new());
            for site in [&world.east, &world.west] {
                let member = proxy.under(&format!("/clusters/{}", site.name));
                for name in &namespaces {
                    let maps =
                        member.get(&format!("/api/v1/namespaces/{name}/configmaps?labelSelector={selector}")).await;
                    if maps.code != 403 {
                        direct_maps.extend(maps.ok()["items"].as_array().unwrap().clone());
                        direct_namespaces.push(member.get(&format!("/api/v1/namespaces/{name}")).await.ok());
                        allowed.insert(format!("{name}@{}", site.name));
                    }
                }
            }
            expect(allowed == given, (&allowed, &given))?;

            // A grant for a whole member shows other tests' objects too.
            let mine = proxy.under("/mine");
            let is_ours = |name: &Value| text(name).starts_with(&world.fill("$ns-"));
            let names = namespaces.join(",");
            let (mut maps, _) =
                pages(&mine, format!("/api/v1/configmaps?labelSelector=odd,{selector}").trim_end_matches(','), limit)
                    .await?;
            maps.retain(|map| is_ours(&map["metadata"]["namespace"]));
            let (listed, _) = pages(
                &mine,
                &format!("/api/v1/namespaces?labelSelector=kubernetes.io/metadata.name+in+({names})"),
                limit,
            )
            .await?;
            assert_eq!((uids(&maps), uids(&listed)), (uids(&direct_maps), uids(&direct_namespaces)), "seed {seed}");
            assert!(maps.iter().all(|map| given.contains(&text(&map["metadata"]["namespace"]))), "seed {seed}");
            assert_eq!(listed.iter().map(|it| text(&it["metadata"]["name"])).collect::<BTreeSet<_>>(), given);
            for name in &namespaces {
                let has_it = given.iter().any(|place| place.starts_with(&format!("{name}@")));
                let code = mine.get(&format!("/api/v1/namespaces/{name}/configmaps")).await.code;
                let review = may(&mine, json!({"verb": "list", "resource": "configmaps", "namespace": name})).await;
                assert_eq!((code, review), (if has_it { 200 } else { 403 }, has_it), "seed {seed}, {name}");
            }
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn kubectl_lists_reviews_and_writes_across_namespaces() {
    let world = with_grants().await;
    let namespaces = world.namespaces(3).await;
    let grant = world.add_grant("shop", json!({"namespaces": namespaces[1..]})).await;
    world.grant_status(&grant, "Bound").await;
    let mine = world.teammate("/mine");
    eventually("all namespaces", async || pages(&mine, "/api/v1/configmaps?", 0).await).await;
    let kubectl = mine.kubectl("default");
    let run = async |arguments: &str| kubectl.run(&world.fill(arguments)).await;

    let all = run("get configmaps -A").await;
    assert!(all.err.is_empty() && all.out.lines().count() == 7, "{all:?}");
    world.assert_has(&all.out, "$ns-2@$west");
    let expected = "namespace/$ns-1@$east\nnamespace/$ns-2@$east\nnamespace/$ns-1@$west\nnamespace/$ns-2@$west\n";
    assert_eq!(run("get ns -o name").await.stdout(), world.fill(expected));
    assert_eq!(run("get ns --no-headers").await.stdout().matches(" Active ").count(), 4);
    assert_eq!(
        run("get ns -o name --field-selector metadata.name=$ns-2@$west").await.stdout(),
        world.fill("namespace/$ns-2@$west\n")
    );
    assert_eq!(run("get ns --field-selector status.phase=Terminating").await.stdout(), "");
    mine.get("/api/v1/namespaces?fieldSelector=spec.x=y").await.failure(400);
    let metadata_only = mine.with_header("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
    assert_eq!(metadata_only.get("/api/v1/namespaces").await.ok()["kind"], "PartialObjectMetadataList");

    assert!(run("get configmaps").await.complaint().contains("do not give you the namespace \"default\""));
    for forbidden in ["secrets -A", "nodes", "clusterroles"] {
        assert!(run(&format!("get {forbidden}")).await.complaint().contains("Forbidden"), "{forbidden}");
    }
    for (question, answer) in [
        ("list configmaps -A", "yes"),
        ("watch namespaces", "yes"),
        ("list namespaces", "yes"),
        ("create pods -n $ns-1", "yes"),
        ("create pods -n $ns-0", "no"),
        ("delete configmaps -A", "no"),
        ("list secrets -A", "no"),
        ("list nodes", "no"),
    ] {
        assert!(run(&format!("auth can-i {question}")).await.out.starts_with(answer), "{question}");
    }
    run("-n $ns-1@$west create configmap new").await.stdout();
    run("-n $ns-1 label configmap new a=b").await.stdout();
    assert_eq!(
        world.west.get(&world.fill("/api/v1/namespaces/$ns-1/configmaps/new")).await.ok()["metadata"]["labels"]["a"],
        "b"
    );
}

#[tokio::test]
async fn watches_resume_and_follow_the_grant() {
    let world = with_grants().await;
    let namespaces = world.namespaces(3).await;
    let grant = world.add_grant("shop", json!({"namespaces": namespaces[..2]})).await;
    world.grant_status(&grant, "Bound").await;
    let mine = world.teammate("/mine");
    let (_, listed) = eventually("the list", async || pages(&mine, "/api/v1/configmaps?", 1).await).await;
    let (_, namespaces_listed) = pages(&mine, "/api/v1/namespaces?", 0).await.unwrap();
    let put = async |site: &Client, index: usize, name: &str| {
        site.create(
            &format!("/api/v1/namespaces/{}/configmaps", namespaces[index]),
            &json!({"metadata": {"name": name}}),
        )
        .await
    };

    put(&world.east, 2, "hidden").await;
    put(&world.east, 0, "first").await;
    let first = mine.watch(&format!("/api/v1/configmaps?watch=1&resourceVersion={listed}")).await.next_change().await;
    assert_eq!(change(&first), "ADDED east/first");
    put(&world.west, 1, "second").await;
    let mut maps =
        mine.watch(&format!("/api/v1/configmaps?watch=1&resourceVersion={}", version(&first["object"]))).await;
    assert_eq!(change(&maps.next_change().await), "ADDED west/second");
    // An informer writes back the version that its event had.
    let path = world.fill("/api/v1/namespaces/$ns-0@$east/configmaps/first");
    let mut edited = first["object"].clone();
    edited["data"] = json!({"a": "b"});
    mine.send("PUT", &path, &edited).await.ok();
    mine.send("PUT", &path, &edited).await.failure(409);
    assert_eq!(change(&maps.next_change().await), "MODIFIED east/first");

    let mut spaces = mine.watch(&format!("/api/v1/namespaces?watch=1&resourceVersion={namespaces_listed}")).await;
    let namespace = format!("/api/v1/namespaces/{}", namespaces[1]);
    world.west.patch(&namespace, &json!({"metadata": {"labels": {"a": "b"}}})).await;
    let changed = spaces.next_change().await;
    assert_eq!(
        (&changed["object"]["metadata"]["labels"]["a"], &changed["object"]["metadata"]["name"]),
        (&json!("b"), &json!(world.fill("$ns-1@$west")))
    );
    // A change between a Namespace's initial event and the start of its watch gives a 410, and a client starts again.
    let row = eventually("a row for a change", async || {
        let mut table = mine.with_header("accept", TABLE).watch("/api/v1/namespaces?watch=1").await;
        for _ in 0..4 {
            assert_eq!(table.next_change().await["type"], "ADDED");
        }
        world.west.patch(&namespace, &json!({"metadata": {"labels": {"a": testbed::unique("b")}}})).await;
        let event = table.next_change().await;
        if event["object"]["code"] == 410 { Err(event.to_string()) } else { Ok(event) }
    })
    .await;
    assert_eq!(row["object"]["rows"][0]["cells"][0], world.fill("$ns-1@$west"), "{row}");

    world.hub.patch(&grant, &json!({"spec": {"namespaces": namespaces}})).await;
    let mut added = BTreeSet::new();
    while added.len() < 5 {
        added.insert(change(&maps.next_change().await));
    }
    assert!(added.contains("ADDED east/hidden"), "{added:?}");
    world.hub.patch(&grant, &json!({"spec": {"namespaces": namespaces[1..]}})).await;
    assert_eq!(maps.rest().await.last().unwrap()["object"]["code"], 410);
    let resumed = mine.watch(&format!("/api/v1/configmaps?watch=1&resourceVersion={listed}")).await.next().await;
    assert_eq!(resumed["object"]["code"], 410);

    // A member that keeps another namespace is still in the view.
    let in_one = world.fill("/api/v1/namespaces/$ns-1/configmaps");
    let both = version(&mine.get(&in_one).await.ok());
    world
        .add_grant(
            "east",
            json!({"selector": {"matchLabels": {"member": world.east.name}}, "namespaces": [namespaces[1]]}),
        )
        .await;
    world.hub.patch(&grant, &json!({"spec": {"namespaces": namespaces[2..]}})).await;
    world.grant_status(&grant, "Bound").await;
    assert_eq!(
        mine.watch(&format!("{in_one}?watch=1&resourceVersion={both}")).await.next().await["object"]["code"],
        410
    );
    world.hub.delete(&world.fill(&format!("{}/east-$ns", super::GRANTS))).await;
    world.hub.delete(&grant).await;
    until_code(&mine, "/api/v1/configmaps", 403).await;
}
