//! The status page, as JSON and in Chromium.

mod browser;

use std::future::ready;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{Ca, Daemon, FakeReply, FakeServer, Relay, azure::jwt, base64, eventually, expect, now};

use self::browser::Browser;
use crate::world::{MEMBERS, Stage, World, text};

const HOSTILE: &str = "</td><img src=x onerror=\"window.hacked=1\"><script>window.hacked=1</script>";
const SHOWN: &str = "[...document.querySelectorAll('#members tbody tr')].filter(row => row.checkVisibility())";

pub async fn overview(daemon: &Daemon, headers: &str) -> Value {
    serde_json::from_str(&daemon.admin("/status.json", headers).await.unwrap().1).unwrap()
}

#[tokio::test]
async fn it_needs_the_admin_token_and_shows_no_credential() {
    let (world, proxy) = (World::start(&["admin.token=open:sesame"]).await, Relay::connect_proxy().await);
    let mut kubeconfig = world.west.relayed().kubeconfig();
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = format!("http://user:secret@127.0.0.1:{}", proxy.port).into();
    let twin = world.add_member("within-reach", json!({}), json!({"kubeconfig": kubeconfig.to_string()})).await;
    world.reason(&twin, "Duplicate").await;

    let bearer = "Authorization: Bearer open:sesame\r\n";
    let basic = |pair| format!("Authorization: Basic {}\r\n", base64(pair));
    for path in ["/", "/status.json"] {
        for refused in ["", "Authorization: Bearer open\r\n", &basic("open:sesame")] {
            assert_eq!(world.daemon.admin(path, refused).await.unwrap().0, 401, "{refused}");
        }
        for accepted in [bearer, &basic("anybody:open:sesame")] {
            let (code, body) = world.daemon.admin(path, accepted).await.unwrap();
            assert!(code == 200 && body.contains(&world.east.name), "{body}");
            assert!([world.east.token, world.west.token, "secret@", "sesame"].iter().all(|it| !body.contains(it)));
        }
    }

    let overview = overview(&world.daemon, bearer).await;
    let (first, second) = (&overview["members"][0], &overview["members"][1]);
    assert_eq!(json!([first["name"], first["reason"], first["transport"]]), json!([twin, "Duplicate", "proxy"]));
    assert_eq!(json!([second["name"], second["ready"], second["transport"]]), json!([world.east.name, true, "direct"]));
    assert!(text(&second["version"]).starts_with("v1.") && second["latency_ms"].as_f64() > Some(0.0), "{second}");
    let kinds: Vec<String> = overview["expiries"].as_array().unwrap().iter().map(|it| text(&it["kind"])).collect();
    assert_eq!(kinds, ["member_credential", "member_credential", "tls_certificate"]);
    assert!(
        overview["leader"] == true && overview["modules"].as_array().unwrap().iter().all(|it| it["running"] == true)
    );

    let mut browser = Browser::start().await;
    browser.open(&format!("http://anybody:open%3Asesame@127.0.0.1:{}/?q=duplicate", world.daemon.admin_port)).await;
    assert_eq!(browser.eval(&format!("{SHOWN}.map(row => row.cells[0].textContent)")).await, json!([twin]));
    world.hub.delete(&format!("{MEMBERS}/{twin}")).await;
    browser.until("document.title === 'No problems · flagship'").await;
}

/// Answers as the cluster `N` under `/N`. Cluster 500 fails, and 501 is cluster 1 again.
async fn clusters() -> FakeServer {
    FakeServer::start(Some((&Ca::new("fleet"), "h2")), |head, _| {
        let number: u32 = head.uri.path().split('/').nth(1).unwrap().parse().unwrap();
        let (version, uid) = (format!("v1.3{}.2", number % 5), if number == 501 { 1 } else { number });
        ready(match number {
            500 => FakeReply::new(500, json!({"kind": "Status", "code": 500, "message": HOSTILE}).to_string()),
            _ => FakeReply::new(200, json!({"gitVersion": version, "metadata": {"uid": uid.to_string()}}).to_string()),
        })
    })
    .await
}

/// 900 that are dialled, and 100 agents, of which the last is away.
async fn add_thousand(stage: &Stage, server: &FakeServer) {
    for (name, seconds) in [("lasting", 30 * 86_400), ("ending", 2 * 86_400)] {
        let keys = json!({"token": jwt(&json!({"exp": now() + seconds})), "ca.crt": server.client.ca});
        stage.hub.create(&stage.path("secrets"), &json!({"metadata": {"name": name}, "stringData": keys})).await;
    }
    let hub = stage.hub.connect().await;
    let add = async |number: usize| {
        let (name, secret) = (format!("shop-{number:03}-{}", stage.ns), if number == 7 { "ending" } else { "lasting" });
        let labels = json!({"test": stage.ns, "env": (["prod", "staging"][number % 2])});
        let spec = match number {
            ..900 => json!({"server": format!("{}/{number}", server.client.url()), "secretRef": {"name": secret}}),
            _ => json!({"agent": {"mode": "managed"}}),
        };
        let metadata = json!({"name": name, "labels": labels});
        let member =
            json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": metadata, "spec": spec});
        hub.send("POST", MEMBERS, member.to_string()).await.ok();
        if (900..999).contains(&number) {
            let (version, at) = (if number == 900 { HOSTILE } else { "0.1.0" }, jiff::Timestamp::now());
            let agent = json!({"connected": true, "version": version, "replica": "flagship-0", "connectedAt": at});
            let status = json!({"status": {"agent": agent}});
            hub.send("PATCH", &format!("{MEMBERS}/{name}/status"), status.to_string()).await.ok();
        }
    };
    stream::iter(0..1000).for_each_concurrent(8, add).await;
}

#[tokio::test]
async fn a_thousand_members_and_a_hostile_message_in_chromium() {
    let (stage, server) = (Stage::new().await, clusters().await);
    add_thousand(&stage, &server).await;
    let daemon = stage.spawn(&["members.probe_interval=1m", "members.probe_timeout=1m"]);
    daemon.ready().await;
    eventually("every member to be probed", async || {
        let members = overview(&daemon, "").await["members"].as_array().cloned().unwrap();
        let count = |is_ready: bool| members.iter().filter(|member| member["ready"] == is_ready).count();
        expect((count(true), count(false)) == (997, 3), (count(true), count(false)))
    })
    .await;

    let (mut browser, url) = (Browser::start().await, format!("http://127.0.0.1:{}/", daemon.admin_port));
    browser.open(&url).await;
    assert_eq!(browser.eval(&format!("{SHOWN}.length")).await, 1000);
    let states = browser.eval(&format!("{SHOWN}.slice(0, 4).map(row => row.cells[1].textContent)")).await;
    assert_eq!(states, json!(["Unhealthy", "Duplicate", "AgentDisconnected", "Connected"]));
    assert!(text(&browser.eval(&format!("{SHOWN}[0].textContent")).await).contains(HOSTILE));
    assert_eq!(browser.eval("document.title").await, "3 problems · flagship");
    let mut backgrounds = Vec::new();
    for (name, width, scheme) in [("narrow", 400, "light"), ("dark", 1400, "dark"), ("light", 1400, "light")] {
        browser.emulate(width, scheme).await;
        assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth").await, true, "{name}");
        backgrounds.push(browser.eval("getComputedStyle(document.body).backgroundColor").await);
        browser.screenshot(name).await;
    }
    assert_ne!(backgrounds[1], backgrounds[2]);

    browser.eval("document.getElementById('filter').focus()").await;
    browser.call("Input.insertText", json!({"text": "SHOP-12 env=prod"})).await;
    assert_eq!(browser.eval(&format!("{SHOWN}.length")).await, 5);
    stage.hub.delete(&stage.fill(&format!("{MEMBERS}/shop-120-$ns"))).await;
    browser.until(&format!("{SHOWN}.length === 4 && document.activeElement.id === 'filter'")).await;

    assert_eq!(browser.eval("[window.hacked ?? 0, document.images.length]").await, json!([0, 0]));
    for event in &browser.events {
        let is_foreign = event["method"] == "Network.requestWillBeSent"
            && !text(&event["params"]["request"]["url"]).starts_with(&url);
        let is_complaint =
            event["method"] == "Runtime.exceptionThrown" || event["params"]["entry"]["source"] == "security";
        assert!(!is_foreign && !is_complaint, "{event}");
    }
    let injected = "document.body.append(Object.assign(document.createElement('script'), {text: 'window.hacked = 1'}))";
    assert_eq!(browser.eval(&format!("{injected}; window.hacked ?? 0")).await, 0, "the policy is a second guard");

    drop(daemon);
    browser.until("document.getElementById('stale').checkVisibility()").await;
    stage.hub.delete(&stage.fill(&format!("{MEMBERS}?labelSelector=test=$ns"))).await;
}
