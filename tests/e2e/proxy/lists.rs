//! Merged lists.

use std::io::Read;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{Client, FakeMember, FakeReply, workloads};

use crate::world::{TABLE, World, change, key, keys, text, version};

#[tokio::test]
async fn kubectl_lists_the_pods_of_both_members() {
    let world = World::start(&[]).await;
    workloads::running_pod(&world.east, &world.ns, "cart", &world.ns).await;
    workloads::running_pod(&world.west, &world.ns, "search", &world.ns).await;
    let kubectl = world.all.kubectl("default");
    let table = kubectl.run(&world.fill("get pods -A -l app=$ns")).await.stdout();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["NAMESPACE", "NAME", "READY", "STATUS", "RESTARTS", "AGE", "CLUSTER"]);
    let summary: Vec<String> = rows[1..].iter().map(|row| [&row[..5], &row[6..]].concat().join(" ")).collect();
    assert_eq!(summary.join("; "), world.fill("$ns cart 1/1 Running 0 $east; $ns search 1/1 Running 0 $west"));
    let sorted = kubectl.run(&world.fill("get pods -n $ns -o wide --sort-by .spec.containers[0].name")).await.stdout();
    assert!(sorted.contains("NOMINATED NODE") && sorted.lines().count() == 3, "{sorted}");
}

#[tokio::test]
async fn objects_gain_only_the_annotation_in_every_form() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a", "b"]), world.put(&world.west, &["a"]));
    let path = world.path("configmaps");
    let merged = world.all.get(&format!("{path}?labelSelector=name in (b)&pretty=true")).await.ok();
    let mut direct = world.east.get(&format!("{path}?labelSelector=name=b")).await.ok();
    direct["items"][0]["metadata"]["annotations"] = json!({"flagship.dev/cluster": world.east.name});
    assert_eq!((&merged["kind"], &merged["items"]), (&direct["kind"], &direct["items"]));
    let by_name = world.all.get(&format!("{path}?fieldSelector=metadata.name=a")).await.ok();
    assert_eq!(keys(&by_name), ["east/a", "west/a"]);

    let as_metadata = "as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
    let accept = format!("application/vnd.kubernetes.protobuf;{as_metadata},application/json;{as_metadata}");
    let metadata = world.all.with_header("accept", &accept).get(&path).await.ok();
    assert_eq!((keys(&metadata).len(), &metadata["kind"]), (3, &json!("PartialObjectMetadataList")));
    assert_eq!(metadata["items"][0]["data"], Value::Null);
    let bare = world.all.with_header("accept", TABLE).get(&format!("{path}?includeObject=None")).await.ok();
    assert_eq!((bare["rows"].as_array().unwrap().len(), &bare["rows"][0]["object"]), (3, &Value::Null));

    world.all.with_header("accept", "application/vnd.kubernetes.protobuf").get(&path).await.failure(406);
    assert!(world.all.get(&format!("{path}?fieldSelector=data.x=1")).await.failure(400).contains("data.x"));
    world.all.get(&format!("{path}?limit=many")).await.failure(400);
}

#[tokio::test]
async fn columns_are_aligned_by_name_and_a_missing_type_is_no_fault() {
    let world = World::start(&[]).await;
    let path = world.add_crd(&world.east, &["size", "colour"]).await;
    world.east.create(&path, &world.widget("a", json!({"size": "big", "colour": "red"}))).await;
    let reply = world.all.get(&path).await;
    assert_eq!((keys(&reply.ok()), reply.warnings()), (vec!["east/a".to_owned()], String::new()));
    assert_eq!(reply.ok()["kind"], "WidgetList");

    world.add_crd(&world.west, &["colour", "shape"]).await;
    world.west.create(&path, &world.widget("b", json!({"shape": "round", "colour": "blue"}))).await;
    let table = world.all.with_header("accept", TABLE).get(&format!("{path}?limit=500")).await.ok();
    let columns: Vec<String> =
        table["columnDefinitions"].as_array().unwrap().iter().map(|it| text(&it["name"])).collect();
    assert_eq!(columns, ["Name", "size", "colour", "shape", "Cluster"]);
    assert_eq!(table["rows"][0]["cells"], json!(["a", "big", "red", null, world.east.name]));
    assert_eq!(table["rows"][1]["cells"], json!(["b", null, "blue", "round", world.west.name]));
    world.all.get("/apis/nothing.example/v1/widgets").await.failure(404);
}

#[tokio::test]
async fn gzip_is_used_on_both_sides_only_when_the_caller_accepts_it() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |_| FakeReply::new(200, r#"{"items":[]}"#)).await;
    world.add_fake("fake", &fake).await;
    let (path, large) = (world.path("configmaps"), "large enough for the member to compress ".repeat(10_000));
    world.east.create(&path, &json!({"metadata": {"name": "a"}, "data": {"x": large}})).await;

    let (plain, zipped) =
        (world.all.get(&path).await, world.all.with_header("accept-encoding", "gzip").get(&path).await);
    let mut unzipped = Vec::new();
    flate2::read::GzDecoder::new(&zipped.body[..]).read_to_end(&mut unzipped).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&unzipped).unwrap()["items"], plain.ok()["items"]);
    assert!(zipped.headers["content-encoding"] == "gzip" && zipped.body.len() < plain.body.len() / 10);
    let asked: Vec<_> = fake.requests().iter().map(|request| request.headers.contains_key("accept-encoding")).collect();
    assert_eq!(asked, [false, true]);
}

async fn page(client: &Client, path: &str, previous: &Value) -> testbed::Reply {
    client.get(&format!("{path}&continue={}", previous["metadata"]["continue"].as_str().unwrap_or_default())).await
}

#[tokio::test]
async fn pages_are_exact_share_one_version_and_work_on_any_replica() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a", "b", "c"]), world.put(&world.west, &["d", "e", "f", "g"]));
    let other = world.spawn(&[]);
    other.ready().await;
    world.until_east_is_up(&other).await;
    let replicas = [world.all.clone(), world.all.with_port(other.proxy_port)];
    let everything = keys(&world.all.get(&world.path("configmaps")).await.ok());

    for (limit, selector) in [(1, ""), (2, ""), (2, "name"), (3, "name"), (7, ""), (100, "")] {
        let path = world.path(&format!("configmaps?limit={limit}&labelSelector={selector}"));
        let mut pages = vec![page(&replicas[0], &path, &Value::Null).await.ok()];
        // Changes after the first page belong to no page.
        world.put(&world.west, &["late"]).await;
        while let Some(last) = pages.last().filter(|last| last["metadata"]["continue"].is_string()) {
            assert_eq!(keys(last).len(), limit);
            pages.push(page(&replicas[pages.len() % 2], &path, last).await.ok());
        }
        assert_eq!(pages.iter().flat_map(keys).collect::<Vec<_>>(), everything);
        assert!(pages.iter().all(|page| version(page) == version(&pages[0])));
        let remaining = pages[0]["metadata"]["remainingItemCount"].as_u64();
        assert_eq!(remaining, (limit < 7 && selector.is_empty()).then(|| 7 - limit as u64));
        world.west.delete(&world.path("configmaps/late")).await;
    }
    assert_eq!(world.all.kubectl(&world.ns).run("get cm --chunk-size 2").await.stdout().lines().count(), 8);
    world.all.get(&world.path("configmaps?limit=1&continue=nonsense")).await.failure(400);
}

#[tokio::test]
async fn page_one_fixes_the_members() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a", "b"]), world.put(&world.west, &["c"]));
    let path = world.path("configmaps?limit=2");
    let first = page(&world.all, &path, &Value::Null).await.ok();
    world.lose(&world.west).await;
    world.assert_has(&page(&world.all, &path, &first).await.failure(503), "member \"$west\"");

    let path = world.path("configmaps?limit=1");
    let first = page(&world.all, &path, &Value::Null).await.ok();
    world.regain(&world.west).await;
    let last = page(&world.all, &path, &first).await;
    world.assert_has(&last.warnings(), "member $west is left out");
    assert_eq!((key(&last.ok()["items"][0]), &last.ok()["metadata"]["continue"]), ("east/b".into(), &Value::Null));
    let mut watch =
        world.all.watch(&world.path(&format!("configmaps?watch=1&resourceVersion={}", version(&first)))).await;
    assert_eq!(change(&watch.next().await), "ADDED west/c", "the watch replays the member that was absent");
}

#[tokio::test]
async fn a_list_can_be_read_again_at_its_version() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let then = version(&world.all.get(&world.path("configmaps")).await.ok());
    world.put(&world.west, &["c"]).await;
    let at = async |query: &str| world.all.get(&world.path(&format!("configmaps?resourceVersion={query}"))).await;
    assert_eq!(keys(&at(&format!("{then}&resourceVersionMatch=Exact")).await.ok()), ["east/a", "west/b"]);
    assert!(keys(&at(&then).await.ok()).len() >= 2);
    at("12345").await.failure(410);
}

#[tokio::test]
async fn a_member_that_stalls_or_is_down_is_left_out_and_named() {
    let world =
        World::start(&["proxy.member_timeout=4s", "members.probe_interval=5m", "members.probe_timeout=1m"]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let path = world.path("configmaps");
    world.west.relay.stall();
    let reply = world.all.get(&path).await;
    assert_eq!(keys(&reply.ok()), ["east/a"]);
    assert_eq!(reply.warnings(), world.fill("299 - \"member $west is left out: no answer within 4s\"\n"));

    world.lose(&world.west).await;
    // Stalled again, so a request that was tried would run into the timeout instead of giving the known reason.
    world.west.relay.stall();
    let warnings = world.all.get(&path).await.warnings();
    assert!(warnings.contains(&world.west.name) && !warnings.contains("within 4s"), "{warnings}");

    world.east.relay.cut();
    let refusal = world.all.get(&path).await.failure(503);
    assert!(refusal.contains(&world.east.name) && refusal.contains(&world.west.name), "{refusal}");
}

#[tokio::test]
async fn a_member_that_dies_in_mid_body_never_gives_a_short_list() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |request| {
        let (query, item) = (request.uri.query().unwrap(), r#"{"metadata":{"name":"a"}},"#);
        let body = format!(
            r#"{{"items":[{}"#,
            item.repeat(if query.contains("large") {
                50_000
            } else if query.contains("small") {
                1500
            } else {
                3
            })
        );
        let breaks = query.contains("reset");
        let ending = stream::once(tokio::time::sleep(std::time::Duration::from_millis(500)))
            .map(move |()| if breaks { Err(std::io::ErrorKind::Other.into()) } else { Ok("".into()) });
        FakeReply::streaming(200, stream::iter([Ok(body.into())]).chain(ending))
    })
    .await;
    let name = world.add_fake("dying", &fake).await;
    for (ending, code) in [("reset", 503), ("eof", 502)] {
        let early = world.all.get(&world.path(&format!("configmaps?labelSelector={ending}"))).await;
        assert!(early.warnings().contains(&name) && early.ok()["items"] == json!([]));
        let small = world.all.get(&world.path(&format!("configmaps?labelSelector={ending},small"))).await;
        assert!(small.failure(code).contains(&name));
        for encoding in ["identity", "gzip"] {
            let client = world.all.with_header("accept-encoding", encoding);
            let large =
                client.try_send("GET", &world.path(&format!("configmaps?labelSelector={ending},large")), "").await;
            assert!(large.is_err(), "the transfer must fail");
        }
    }
}

#[tokio::test]
async fn a_member_that_has_the_type_at_another_version_is_not_passed_over_quietly() {
    let world = World::start(&[]).await;
    let (path, _) = tokio::join!(world.add_crd(&world.east, &["size"]), world.add_crd(&world.west, &["size"]));
    world.east.create(&path, &world.widget("a", json!({}))).await;
    let crd = world.fill("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.$ns.example");
    let old = world.west.get(&crd).await.ok()["spec"]["versions"][0].clone();
    let (mut retired, mut new) = (old.clone(), old);
    (retired["served"], new["name"], new["storage"]) = (false.into(), "v2".into(), false.into());
    world.west.patch(&crd, &json!({"spec": {"versions": [retired, new]}})).await;
    crate::world::until_code(&world.west, &path, 404).await;
    crate::world::until_code(&world.west, &world.fill("/apis/$ns.example/v2"), 200).await;

    world.assert_has(&world.all.get(&path).await.warnings(), "$west is left out: it serves widgets.$ns.example as v2");
    world.all.send("DELETE", &format!("{path}/a"), &Value::Null).await.failure(503);
    world.all.get(&path.replace("/v1/", "/v9/")).await.failure(404);
}

#[tokio::test]
async fn a_member_that_has_the_type_in_another_scope_is_not_passed_over_quietly() {
    let world = World::start(&[]).await;
    let path = world.add_crd(&world.east, &["size"]).await;
    let crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    let mut crd = world.east.get(&world.fill(&format!("{crds}/widgets.$ns.example"))).await.ok();
    (crd["metadata"], crd["spec"]["scope"]) = (json!({"name": crd["metadata"]["name"]}), "Cluster".into());
    world.west.create(crds, &crd).await;
    crate::world::until_code(&world.west, &world.fill("/apis/$ns.example/v1"), 200).await;
    world.east.create(&path, &world.widget("a", json!({}))).await;
    world.west.create(&world.fill("/apis/$ns.example/v1/widgets"), &world.widget("b", json!({}))).await;

    let kubectl = world.all.kubectl(&world.ns);
    let listed = kubectl.run(&world.fill("get widgets.$ns.example")).await;
    world.assert_has(&listed.err, "member $west is left out: its widgets.$ns.example are cluster-scoped");
    assert_eq!(kubectl.run(&world.fill("get widgets.$ns.example -A -o name")).await.stdout().lines().count(), 2);
    world.view("strict", json!({"onMemberFailure": "Fail"})).await.get(&path).await.failure(503);
}
