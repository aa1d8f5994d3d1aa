//! Argo CD's live view. The tests make the requests that its API server would, on a replica that does not hold the agent.

use futures::{SinkExt, StreamExt};
use testbed::{
    Client, Node, base64, free_port,
    grpc::{Event, LOGS, Piece, TERMINAL},
    redis::{self, Redis},
    unbase64, workloads,
};
use tokio_tungstenite::tungstenite::{Message, client::IntoClientRequest};

use super::*;
use crate::world::until_code;

struct Live {
    fleet: Fleet,
    /// With the credential in east's cluster Secret.
    argo: Client,
    redis: Redis,
    redis_proxy: u16,
    _front: Daemon,
}

impl Deref for Live {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl Live {
    /// `connect` brings the agent, which gets the Application `web`.
    async fn start<A>(connect: impl AsyncFnOnce(&Fleet) -> A) -> (Self, A) {
        let (redis, [holder_port, port, redis_proxy]) = (Redis::start().await, [(); 3].map(|()| free_port()));
        let shared = redis.setting("principal.redis");
        let listen =
            |port| format!("principal.resource_proxy={{listen: '127.0.0.1:{port}', client_ca_file: $files/ca.crt}}");
        let fleet = Fleet::start("managed", &[&shared, &listen(holder_port)]).await;
        let (front, _) = fleet
            .replica(&[&shared, &listen(port), &format!("principal.redis_proxy_listen=127.0.0.1:{redis_proxy}")])
            .await;
        let agent = connect(&fleet).await;
        fleet.create_on_hub("web", json!({})).await;
        let argo = argo_client(&fleet, port).await;
        (Self { fleet, argo, redis, redis_proxy, _front: front }, agent)
    }

    async fn with_our_agent(settings: &[&str]) -> (Self, Daemon) {
        let (it, agent) = Self::start(async |fleet| fleet.our_agent(settings).await).await;
        it.east.bind(Some(&it.ns), "flagship-agent-live-view", "User", AGENT_ACCOUNT).await;
        it.east.until(&it.paths("web").1, |_| true).await;
        (it, agent)
    }

    fn key(&self) -> String {
        self.fill("app|resources-tree|$east_web|1.8.3.gz")
    }

    async fn terminal(
        &self,
        target: &str,
    ) -> impl SinkExt<Message, Error: std::fmt::Debug>
    + StreamExt<Item = Result<Message, tokio_tungstenite::tungstenite::Error>>
    + use<> {
        let mut request = format!("wss://127.0.0.1{}", self.path(target)).into_client_request().unwrap();
        let token = self.argo.kubeconfig()["users"][0]["user"]["token"].take();
        request.headers_mut().insert("authorization", format!("Bearer {}", token.as_str().unwrap()).parse().unwrap());
        request.headers_mut().insert("sec-websocket-protocol", "v5.channel.k8s.io".parse().unwrap());
        tokio_tungstenite::client_async(request, self.argo.tls("http/1.1").await.unwrap()).await.unwrap().0
    }
}

/// A client for the resource proxy on `port`, with the credential in east's cluster Secret, once that reaches the agent.
async fn argo_client(fleet: &Fleet, port: u16) -> Client {
    let secret = fleet.hub.until(&fleet.fill(&fleet.in_argo("secrets/cluster-$east")), |_| true).await;
    let config: Value = unbase64(&secret["data"]["config"]).parse().unwrap();
    let argo = Client::new(port, &unbase64(&config["tlsClientConfig"]["caData"]))
        .with_token(config["bearerToken"].as_str().unwrap());
    // The agent's session refuses a list without asking the agent, so this shows that the way to it is open.
    until_code(&argo, &fleet.path("configmaps"), 403).await;
    argo
}

fn tracked(name: &str) -> Value {
    json!({"name": name, "annotations": {"argocd.argoproj.io/tracking-id": format!("web:apps/Deployment:any/{name}")}})
}

fn owned_by(owner: &Value) -> Value {
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"]}])
}

#[tokio::test]
async fn our_agent_shows_and_changes_only_what_its_applications_manage() {
    let (it, agent) = Live::with_our_agent(&[]).await;
    let (deployments, mut deployment) =
        (it.fill("/apis/apps/v1/namespaces/$ns/deployments"), workloads::deployment("web"));
    deployment["metadata"] = tracked("web");
    let deployment = it.east.create(&deployments, &deployment).await;
    for (name, metadata) in [
        ("owned", json!({"ownerReferences": owned_by(&deployment)})),
        ("helm", json!({"labels": {"app.kubernetes.io/instance": "another"}})),
        ("stray", json!({})),
    ] {
        let mut object = json!({"metadata": metadata});
        object["metadata"]["name"] = name.into();
        let created = it.east.create(&it.path("configmaps"), &object).await;
        let mut subject = owned_by(&created)[0].take();
        subject["namespace"] = it.ns.clone().into();
        it.east.create(&it.path("events"), &json!({"metadata": {"name": name}, "involvedObject": subject})).await;
    }

    let kubectl = it.argo.kubectl(&it.ns);
    assert_eq!(kubectl.run("get deployment web -o name").await.stdout(), "deployment.apps/web\n");
    assert_eq!(kubectl.run("get events -o name").await.stdout(), "event/owned\n");
    kubectl.run(r#"patch deployment web -p '{"spec":{"replicas":7}}'"#).await.stdout();
    assert_eq!(it.east.get(&format!("{deployments}/web")).await.ok()["spec"]["replicas"], 7);
    for (method, path, body, code) in [
        ("GET", "configmaps/helm", json!(null), 403),
        ("DELETE", "configmaps/stray", json!(null), 403),
        ("PATCH", "configmaps/stray", json!({"metadata": tracked("stray")}), 403),
        ("GET", "configmaps/missing", json!(null), 404),
        ("GET", "configmaps", json!(null), 403),
        ("POST", "configmaps", json!({"metadata": tracked("new")}), 403),
        ("POST", "configmaps", json!({"metadata": {"name": "new", "ownerReferences": owned_by(&deployment)}}), 200),
        ("DELETE", "configmaps/owned", json!(null), 200),
    ] {
        assert_eq!(it.argo.send(method, &it.path(path), &body).await.code, code, "{method} {path}");
    }
    it.east.until_gone(&it.path("configmaps/owned")).await;

    assert_eq!(it.argo.get("/version").await.ok(), it.east.get("/version").await.ok());
    let protobuf = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";
    let schema = it.argo.with_header("accept", protobuf).get("/openapi/v2").await;
    assert!(schema.code == 200 && schema.body.starts_with(b"\n\x032.0"), "{}", schema.code);
    assert!(it.argo.get("/openapi/v3/apis/apps/v1").await.ok()["paths"].is_object());
    it.argo.get("/openapi/other").await.failure(400);

    let settings = json!({"metadata": {"name": "argocd-cm"}, "data": {"application.instanceLabelKey": "owner"}});
    it.east.create(&it.path("configmaps"), &json!({"metadata": {"name": "keyed", "labels": {"owner": "web"}}})).await;
    it.argo.get(&it.path("configmaps/keyed")).await.failure(403);
    it.east.create(&it.path("configmaps"), &settings).await;
    it.argo.get(&it.path("configmaps/keyed")).await.ok();

    let access_token = Grpc(it.link.client(&it.east.name), Wire::Http2)
        .log_in(AuthRequest::new("mtls", "managed"))
        .await
        .unwrap()
        .access;
    for stranger in [
        it.argo.anonymous(),
        it.argo.with_token(&access_token),
        it.argo.with_certificate(it.hub.ca.client(&it.east.name, "-")),
    ] {
        stranger.get(&it.fill("/apis?agentName=$east")).await.failure(401);
    }
    it.argo.with_certificate(it.link.ca.client(&it.east.name, "-")).get("/apis?agentName=another").await.ok();
    it.argo.get("/cache/value?key=a").await.failure(400);
    drop(agent);
    until_code(&it.argo, "/apis", 502).await;
    it.hub.delete(&it.member()).await;
    it.create_own(MEMBERS, "MemberCluster", &it.east.name, json!({"agent": {}})).await;
    until_code(&it.argo, "/apis", 401).await;
}

#[tokio::test]
async fn the_redis_proxy_fetches_trees_from_the_members_redis_behind_the_hubs_password() {
    let on_member = Redis::start().await;
    let (it, agent) = Live::with_our_agent(&[&on_member.setting("argocd.redis")]).await;
    let (key, local) = (it.key(), "app|resources-tree|web|1.8.3.gz");
    on_member.cli(&format!("set '{local}' tree")).await;

    let (mut argo, get) = (redis::Wire::connect(it.redis_proxy).await, format!("GET {key}"));
    argo.send(&[&get]).await;
    assert!(argo.until("\r\n").await.starts_with("-NOAUTH"));
    let miss = get.replace("resources-tree", "managed-resources");
    argo.send(&[&format!("AUTH {}", redis::PASSWORD), "SET own 1", &get, &miss, "GET own", "PING"]).await;
    assert_eq!(argo.until("PONG\r\n").await, "+OK\r\n+OK\r\n$4\r\ntree\r\n$-1\r\n$1\r\n1\r\n+PONG\r\n");

    argo.send(&["HELLO 3", &miss, &format!("SUBSCRIBE {key}")]).await;
    let channel = format!("${}\r\n{key}\r\n", key.len());
    assert!(
        argo.until(&format!("{channel}:1\r\n"))
            .await
            .ends_with(&format!("_\r\n>3\r\n$9\r\nsubscribe\r\n{channel}:1\r\n"))
    );
    let push = format!(">3\r\n$7\r\nmessage\r\n{channel}$0\r\n\r\n");
    on_member.cli(&format!("publish '{local}' ''")).await;
    assert_eq!(argo.until(&push).await, push);
    it.network.reset();
    assert_eq!(argo.until(&push).await, push, "a gap counts as a change");

    let read = it.fill(
        "get 'cluster|info|https://flagship.$ns.svc:9090?agentName=$east|1.8.3.gz' | head -c -1 | gunzip || true",
    );
    let until_info = async |wanted: &str| {
        testbed::eventually(wanted, async || {
            Some(it.redis.cli(&read).await).filter(|info| info.contains(wanted)).ok_or_else(String::new)
        })
        .await
    };
    assert!(until_info(r#""applicationsCount":1"#).await.contains(r#""status":"Successful""#));
    drop(agent);
    until_info(r#""status":"Failed""#).await;
}

#[tokio::test]
async fn redis_is_used_over_tls_as_a_user_and_with_argo_cds_own_spelling_of_keys() {
    let (link, [port, proxy]) = (argocd::Link::default(), [free_port(), free_port()]);
    let (on_hub, on_member) =
        tokio::join!(Redis::start_secured(&link.directory), Redis::start_secured(&link.directory));
    let secured = |section: &str, prefix: &str| {
        format!(
            "{section}={{tls: true, ca_file: $files/ca.crt, username: argo, compression: none, key_prefix: {prefix}}}"
        )
    };
    let settings = [
        &*on_hub.setting("principal.redis"),
        &secured("principal.redis", "hub-"),
        &format!("principal={{redis_proxy_listen: '127.0.0.1:{proxy}', redis_proxy_tls: true}}"),
        &format!("principal.resource_proxy.listen=127.0.0.1:{port}"),
        "principal.resource_proxy.tls={cert_file: $files/serving.crt, key_file: $files/serving.key}",
    ];
    let flags = format!("--tls --cacert {}/ca.crt --user argo", link.directory.display());
    let cli = async |port: u16, command: &str| redis::cli(port, &format!("{flags} {command}")).await;
    let fleet = Fleet::with_link(link, "managed", &settings).await;
    cli(on_member.port, "set 'east-app|resources-tree|web|1.8.3' tree").await;
    cli(on_member.port, r#"set 'east-cluster|info|https://kubernetes.default.svc|1.8.3' '{"serverVersion":"7.7"}'"#)
        .await;
    let _agent = fleet.our_agent(&[&on_member.setting("argocd.redis"), &secured("argocd.redis", "east-")]).await;
    fleet.synced("web", json!({})).await;

    assert_eq!(cli(proxy, &fleet.fill("get 'hub-app|resources-tree|$east_web|1.8.3'")).await, "tree\n");
    let read = fleet.fill("get 'hub-cluster|info|https://flagship.$ns.svc:9090?agentName=$east|1.8.3'");
    testbed::eventually("the cluster's state", async || {
        let info = cli(proxy, &read).await;
        testbed::expect(info.contains(r#""serverVersion":"7.7""#), info)
    })
    .await;

    drop(on_hub);
    let status = fleet.path("configmaps/flagship-status");
    fleet.hub.until(&status, |status| status["data"].to_string().contains("cannot use Redis")).await;
}

#[tokio::test]
async fn without_the_live_view_argo_cd_still_learns_what_it_needs_and_adding_that_strands_no_application() {
    let port = free_port();
    let listen = format!("principal.resource_proxy.listen=127.0.0.1:{port}");
    let mut fleet = Fleet::start("managed", &[&listen]).await;
    let _agent = fleet.our_agent(&["argocd.live_view=false"]).await;
    let argo = argo_client(&fleet, port).await;
    assert_eq!(argo.get("/version").await.ok(), fleet.east.get("/version").await.ok());
    assert!(argo.kubectl(&fleet.ns).run("api-resources").await.stdout().contains("deployments"));
    for path in [fleet.path("configmaps/any"), fleet.path("events")] {
        assert!(argo.get(&path).await.failure(403).contains("live_view off"), "{path}");
    }

    argo.get("/openapi/v2").await.failure(404);

    let (secret, (app, _)) =
        (fleet.fill(&fleet.in_argo("secrets/cluster-$east")), fleet.synced("web", json!({})).await);
    let server = |secret: &Value| unbase64(&secret["data"]["server"]);
    let first = server(&fleet.hub.get(&secret).await.ok());
    fleet.hub.patch(&app, &json!({"spec": {"destination": {"name": null, "server": first}}})).await;
    fleet.daemon.signal("KILL");
    fleet.daemon.exited().await;
    fleet.daemon =
        principal(&fleet, &fleet.link, &[&listen, "principal.resource_proxy.url=https://live.example"]).await;
    let relabelled = async |value: &str| {
        fleet.hub.patch(&fleet.member(), &json!({"metadata": {"labels": {"round": value}}})).await;
        server(&fleet.hub.until(&secret, |secret| secret["metadata"]["labels"]["round"] == value).await)
    };
    assert_eq!(relabelled("1").await, first);
    fleet.hub.delete(&app).await;
    fleet.pass_sentinel().await;
    assert!(relabelled("2").await.starts_with("https://live.example?"));
}

/// Waits for a request, and checks what a stock agent relies on.
async fn asked(call: &mut Call, name: &str) -> Value {
    let event = call.until(|event| event.name() == name).await;
    let payload = event.payload();
    assert_eq!([event.attribute("eventid"), event.attribute("resourceid")], [payload["uuid"].as_str().unwrap(); 2]);
    call.send(event.acknowledgement());
    payload
}

#[tokio::test]
async fn a_stock_agent_is_asked_in_its_own_terms_and_nobody_can_answer_for_it() {
    let (it, mut east) = Live::start(async |fleet| fleet.subscribe(&fleet.east.name, "managed").await).await;
    it.create_own(MEMBERS, "MemberCluster", &it.west.name, json!({"agent": {}})).await;
    let mut west = it.subscribe(&it.west.name, "managed").await;
    let open = async |agent: &str, method: &str, uuid: &Value| {
        let grpc = Grpc(it.link.client(agent), Wire::Http2);
        let call = grpc.call(method, &grpc.log_in(AuthRequest::new("mtls", "managed")).await.unwrap().access);
        call.send_piece(Piece { uuid: uuid.as_str().unwrap().into(), ..Piece::default() });
        call
    };

    assert_eq!(it.argo.get("/version").await.ok()["gitVersion"], "v1.28.0");
    let (pod, answer) = (it.path("pods/web"), async {
        let request = asked(&mut east, "resource/DELETE").await;
        assert_eq!(
            [&request["resource"], &request["name"], &request["version"], &request["body"]],
            ["pods", "web", "v1", &base64("{}")]
        );
        west.tell("resource/response", &json!({"uuid": request["uuid"], "status": 200, "resource": "\"west\""})).await;
        east.tell("resource/response", &json!({"uuid": request["uuid"], "status": 200, "resource": "\"east\""})).await;
    });
    assert_eq!(tokio::join!(it.argo.send("DELETE", &pod, &Value::Null), answer).0.ok(), "east");

    let (log, answer) = (it.path("pods/web/log?container=main&tailLines=5&follow=true"), async {
        let request = asked(&mut east, "containerlog/GET").await;
        assert_eq!(
            [&request["podName"], &request["tailLines"], &request["follow"]],
            [&json!("web"), &json!(5), &json!(true)]
        );
        assert_eq!(open(&it.west.name, LOGS, &request["uuid"]).await.ending().await.0, 5);
        let call = open(&it.east.name, LOGS, &request["uuid"]).await;
        call.send_piece(Piece { data: b"a line\n".into(), ..Piece::default() });
        call.send_bytes(&[3 << 3, 1]);
        assert_eq!(call.ending().await.0, 0);
    });
    assert_eq!(tokio::join!(it.argo.get(&log), answer).0.body, "a line\n");

    let (mut terminal, mut call) =
        tokio::join!(it.terminal("pods/web/exec?container=main&command=sh&command=-l"), async {
            let request = asked(&mut east, "terminal/terminal-request").await;
            assert_eq!(
                [&request["containerName"], &request["command"], &request["tty"]],
                [&json!("main"), &json!(["sh", "-l"]), &json!(true)]
            );
            assert_eq!(open(&it.west.name, TERMINAL, &request["uuid"]).await.ending().await.0, 5);
            open(&it.east.name, TERMINAL, &request["uuid"]).await
        });
    terminal.send(Message::binary(&b"\0ls\n"[..])).await.unwrap();
    terminal.send(Message::binary(&b"\x04{\"Width\":80,\"Height\":24}"[..])).await.unwrap();
    let (typed, resized) = (call.next_piece().await, call.next_piece().await);
    assert_eq!(
        (&*typed.data, &*typed.stream_type, resized.resize, resized.rows, resized.cols),
        (&b"ls\n"[..], "stdin", true, 24, 80)
    );
    call.send_piece(Piece { data: b"bin".into(), stream_type: "stdout".into(), ..Piece::default() });
    assert_eq!(terminal.next().await.unwrap().unwrap().into_data(), "\x01bin");

    let mut argo = redis::Wire::connect(it.redis_proxy).await;
    argo.send(&[&format!("AUTH {}", redis::PASSWORD), &format!("GET {}", it.key())]).await;
    let mut reply = asked(&mut east, "redis/redis-request").await;
    assert_eq!(reply["body"], json!({"get": {"key": it.key()}}));
    reply["body"] = json!({"get": {"bytes": base64("tree"), "cacheHit": true, "error": ""}, "pong": null});
    east.send(Event::new("redis/redis-response", "fresh", reply["uuid"].as_str().unwrap(), &reply));
    assert_eq!(argo.until("tree\r\n").await, "+OK\r\n$4\r\ntree\r\n");
}

#[tokio::test]
async fn replies_that_nobody_reads_are_charged_to_whoever_asked() {
    const REPLY_BYTES: usize = 3 << 20;
    let port = free_port();
    let listen = format!("principal.resource_proxy.listen=127.0.0.1:{port}");
    let fleet = Fleet::start("managed", &[&listen, "memory.budget=64Mi"]).await;
    let mut agent = fleet.subscribe(&fleet.east.name, "managed").await;
    let argo = argo_client(&fleet, port).await;
    let mut answer = async |status: u16, resource: String| {
        let request = asked(&mut agent, "resource/GET").await;
        agent
            .tell("resource/response", &json!({"uuid": request["uuid"], "status": status, "resource": resource}))
            .await;
    };

    let (pod, connection) = (fleet.path("pods/web"), argo.connect_with_window(1024).await.unwrap());
    let mut replies = Vec::new();
    for _ in 0..14 {
        replies.push(tokio::join!(connection.open("GET", &pod, ""), answer(200, "a".repeat(REPLY_BYTES))).0);
    }
    let served = replies.iter().take_while(|reply| reply.status() == 200).count();
    assert!((4..=10).contains(&served), "{served}");
    assert!(replies.iter().all(|reply| reply.status() == 200 || reply.headers().contains_key("retry-after")));
    let reserved = async || fleet.daemon.metric("flagship_memory_reserved_bytes").await.unwrap() as usize;
    assert!(reserved().await > served * REPLY_BYTES);
    assert_eq!(tokio::join!(argo.get(&pod), answer(200, "\"small\"".to_owned())).0.ok(), "small");

    // A Status with a huge tree is not parsed.
    let crafted = json!({"message": "parsed", "padding": vec![json!({"": 0}); 20_000]});
    assert_eq!(tokio::join!(argo.get(&pod), answer(409, crafted.to_string())).0.failure(409), "Conflict");

    drop((replies, connection));
    testbed::eventually("the memory to return", async || {
        let bytes = reserved().await;
        testbed::expect(bytes < REPLY_BYTES, bytes)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the real kubelet: make test-node"]
async fn logs_and_terminals_reach_a_real_kubelet() {
    let (it, _agent) = Live::with_our_agent(&[]).await;
    let node = Node::start(&it.east, false).await;
    node.run(&it.east, &it.ns, tracked("web"), "echo started; sleep 600").await;
    node.run(&it.east, &it.ns, json!({"name": "stray"}), "echo private; sleep 600").await;

    assert_eq!(it.argo.get(&it.path("pods/web/log")).await.body, "started\n");
    assert_eq!(
        it.argo.watch(&it.path("pods/web/log?follow=true")).await.next_line().await.unwrap().trim_ascii(),
        b"started"
    );
    assert!(it.argo.get(&it.path("pods/stray/log")).await.failure(400).contains("no Application of this agent"));

    for (pod, expected) in
        [("web", ["\n42\r\n", "exit code 3"]), ("stray", ["Failure", "no Application of this agent"])]
    {
        let (mut terminal, mut shown) =
            (it.terminal(&format!("pods/{pod}/exec?container=main&command=sh")).await, String::new());
        drop(terminal.send(Message::binary(&b"\0echo; echo $((6 * 7)); exit 3\n"[..])).await);
        while let Some(Ok(frame)) = terminal.next().await {
            shown += &String::from_utf8_lossy(frame.into_data().get(1..).unwrap_or_default());
        }
        assert!(expected.iter().all(|text| shown.contains(text)), "{shown:?}");
    }
}
