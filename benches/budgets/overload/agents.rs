//! What the agents of each overload do, and Argo CD towards their live view.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{
    Client, Cluster, Connection, Daemon,
    argocd::{Link, application, applications},
    base64, eventually, expect, free_port,
    grpc::{AuthRequest, Call, Event, Grpc, LOGS, Piece, SUBSCRIBE, Wire},
    redis::{self, Redis},
    unbase64,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::loads::{HOLD, Outcome, connections, failed, hold_unread, judge, open_unread};
use crate::fleet::{agent_member, flagship};

/// The label of the members that these loads use.
pub const LABEL: &str = "with-agents";
/// The member whose agent is flagship's own, and carries a tunnel to a light member.
pub const TUNNELLED: &str = "tunnelled";
/// The member whose agent is played here.
const HOSTILE: &str = "hostile-agent";
const MAX_AUTONOMOUS_AGENTS: usize = 20;
const OBJECTS_EACH: usize = 32;
const RESEND_INTERVAL: Duration = Duration::from_secs(10);
const MAX_SENDS: usize = 6;
const POD: &str = "/api/v1/namespaces/a/pods/a";

/// Which replica a load asks, seen from the one that agents are connected to.
#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    SameReplica,
    OtherReplica,
}

/// The ports of one replica's live view.
pub struct LiveView {
    resource_port: u16,
    redis_port: u16,
}

pub struct Agents<'a> {
    pub hub: &'a Cluster,
    pub link: &'a Link,
    /// That of the replica which is asked.
    pub live_view: &'a LiveView,
}

fn autonomous(number: usize) -> String {
    format!("autonomous-{number}")
}

pub async fn register(hub: &Cluster) {
    let names = [TUNNELLED, HOSTILE].map(|name| (name.to_owned(), "managed"));
    for (name, mode) in
        names.into_iter().chain((0..MAX_AUTONOMOUS_AGENTS).map(|number| (autonomous(number), "autonomous")))
    {
        let mut member = agent_member(&json!({"name": name, "labels": {LABEL: ""}}));
        member["spec"]["agent"]["mode"] = mode.into();
        hub.create("/apis/flagship.dev/v1alpha1/memberclusters", &member).await;
        hub.create_namespace(&name).await;
    }
    hub.create(&applications(HOSTILE), &application("web")).await;
}

/// Starts the agent of [`TUNNELLED`].
pub fn start_tunnel(link: &Link, member: &Client) -> Daemon {
    let own = vec!["tunnel.enabled=true".into(), "argocd.enabled=false".into()];
    Daemon::agent(flagship(), member, &[link.agent_settings(TUNNELLED, link.port), own].concat())
}

impl LiveView {
    pub fn on_free_ports() -> Self {
        Self { resource_port: free_port(), redis_port: free_port() }
    }

    pub fn settings(&self, redis: &Redis) -> Vec<String> {
        vec![
            format!("principal.resource_proxy.listen=127.0.0.1:{}", self.resource_port),
            format!("principal.redis_proxy_listen=127.0.0.1:{}", self.redis_port),
            format!("principal.allowed_namespaces=[{HOSTILE}, 'autonomous-*']"),
            redis.setting("principal.redis"),
        ]
    }
}

impl Agents<'_> {
    async fn call(&self, agent: &str, mode: &str, wire: Wire, method: &str) -> Call {
        let grpc = Grpc(self.link.client(agent), wire);
        grpc.call(method, &grpc.log_in(AuthRequest::new("mtls", mode)).await.unwrap().access)
    }

    /// Connects the hostile agent. Returns its stream, and Argo CD's client for it once that gets through.
    async fn connect(&self) -> (Call, Client) {
        let call = self.call(HOSTILE, "managed", Wire::Http2, SUBSCRIBE).await;
        let argo = eventually("the live view", async || {
            let secret =
                self.hub.until(&format!("/api/v1/namespaces/argocd/secrets/cluster-{HOSTILE}"), |_| true).await;
            let config: Value = unbase64(&secret["data"]["config"]).parse().unwrap();
            let argo = Client::new(self.live_view.resource_port, &unbase64(&config["tlsClientConfig"]["caData"]))
                .with_token(config["bearerToken"].as_str().unwrap_or_default());
            // The agent's session refuses a list without asking the agent.
            let reply = argo.try_send("GET", "/api/v1/pods", "").await?;
            expect(reply.code == 403, reply).map(|()| argo)
        });
        (call, argo.await)
    }

    pub async fn gzip_bombs(&self, count: usize) -> Vec<Outcome> {
        let mut call = self.call(HOSTILE, "managed", Wire::Gzip, SUBSCRIBE).await;
        for size in [200 << 20, 60 << 20].repeat(count) {
            call.send_bytes(&vec![0; size]);
            // Its acknowledgement shows that the session has got past the message.
            call.tell("heartbeat/ping", &json!({})).await;
        }
        vec![Outcome::Refused; 2 * count]
    }

    pub async fn unread_replies(&self, count: usize) -> Vec<Outcome> {
        let (call, argo) = self.connect().await;
        let resource = "a".repeat(2_000_000);
        let answer = async |call: &Call, request: Value| {
            let mut reply = Event::new("resource/response", "", "", &Value::Null);
            reply.data = Some(format!(r#"{{"uuid":{},"status":200,"resource":"{resource}"}}"#, request["uuid"]).into());
            call.send(reply);
        };
        let load = async { hold_unread(open_unread(&argo, count, POD).await).await };
        while_answering(call, "resource/GET", answer, load).await
    }

    pub async fn unread_logs(&self, count: usize) -> Vec<Outcome> {
        let (call, argo) = self.connect().await;
        let grpc = Grpc(self.link.client(HOSTILE), Wire::Http2);
        let token = grpc.log_in(AuthRequest::new("mtls", "managed")).await.unwrap().access;
        let mut logs = Vec::new();
        let answer = async |_: &Call, request: Value| {
            let log = grpc.call(LOGS, &token);
            let uuid = request["uuid"].as_str().unwrap().to_owned();
            for _ in 0..8 {
                log.send_piece(Piece { uuid: uuid.clone(), data: vec![b'a'; 1_000_000], ..Piece::default() });
            }
            logs.push(log);
        };
        let load = async {
            let connections = connections(&argo, count, 1024).await;
            let path = format!("{POD}/log");
            let open = async |connection: &Connection| match timeout(HOLD, connection.try_open("GET", &path, "")).await
            {
                // It is the agent's call that was refused, and this agent does not try again.
                Err(_) | Ok(Err(_)) => Err(Outcome::Refused),
                Ok(response) => judge(response),
            };
            hold_unread(join_all(connections.iter().cycle().take(count).map(open)).await).await
        };
        while_answering(call, "containerlog/GET", answer, load).await
    }

    pub async fn unread_values(&self, count: usize) -> Vec<Outcome> {
        let (call, _) = self.connect().await;
        let value = base64("a".repeat(8_000_000));
        let answer = async |call: &Call, request: Value| {
            let body = format!(r#"{{"get":{{"cacheHit":true,"bytes":"{value}"}}}}"#);
            let mut reply = Event::new("redis/redis-response", "", "", &Value::Null);
            reply.data = Some(format!(r#"{{"connectionUuid":{},"body":{body}}}"#, request["connectionUuid"]).into());
            call.send(reply);
        };
        let key = format!("app|resources-tree|{HOSTILE}_web|1.8.3.gz");
        let commands = format!("AUTH {}\r\n*2\r\n$3\r\nGET\r\n${}\r\n{key}\r\n", redis::PASSWORD, key.len());
        let get = async |_| {
            let mut socket = TcpStream::connect(("127.0.0.1", self.live_view.redis_port)).await.unwrap();
            let mut start = [0; 6];
            socket.write_all(commands.as_bytes()).await.unwrap();
            let outcome = match (socket.read_exact(&mut start).await, &start) {
                (Ok(_), b"+OK\r\n$") => Outcome::Served,
                (Ok(_), b"+OK\r\n-") | (Err(_), _) => Outcome::Refused,
                (Ok(_), other) => failed(other.escape_ascii().to_string()),
            };
            (outcome, socket)
        };
        let load = async {
            let held = join_all((0..count).map(get)).await;
            sleep(HOLD).await;
            held.into_iter().map(|(outcome, _)| outcome).collect()
        };
        while_answering(call, "redis/redis-request", answer, load).await
    }

    pub async fn unanswered_writes(&self, count: usize) -> Vec<Outcome> {
        let (_call, argo) = self.connect().await;
        let body = Bytes::from(vec![b' '; 3_000_000]);
        let connections = connections(&argo, count, 1024).await;
        let patch = async |connection: &Connection| match timeout(HOLD, connection.try_open("PATCH", POD, body.clone()))
            .await
        {
            Err(_) => Outcome::Served,
            Ok(Err(_)) => Outcome::Refused,
            Ok(response) => judge(response).map_or_else(|outcome| outcome, failed),
        };
        join_all(connections.iter().cycle().take(count).map(patch)).await
    }

    /// The objects that reach the hub count as served, and are deleted afterwards.
    pub async fn large_objects(&self, count: usize) -> Vec<Outcome> {
        let statuses = [
            json!({"health": {"message": "a".repeat(1_000_000)}}),
            json!({"resources": vec![json!({"name": "a"}); 5500]}),
        ];
        let report = async |number: usize| {
            let agent = autonomous(number);
            let mut call = self.call(&agent, "autonomous", Wire::Http2, SUBSCRIBE).await;
            for (index, status) in statuses.iter().cycle().take(OBJECTS_EACH).enumerate() {
                let mut app = application(&format!("app-{index}"));
                app["status"] = status.clone();
                // As agents do, since an event is not acknowledged if it was skipped or the hub was slow.
                for _ in 0..MAX_SENDS {
                    if timeout(RESEND_INTERVAL, call.tell("application/create", &app)).await.is_ok() {
                        break;
                    }
                }
            }
            call
        };
        let calls = join_all((0..count).map(report)).await;
        sleep(HOLD).await;
        drop(calls);
        let mut served = 0;
        for path in (0..count).map(|number| applications(&autonomous(number))) {
            let deleted = self.hub.send("DELETE", &path, &Value::Null).await.ok();
            served += deleted["items"].as_array().unwrap().len();
        }
        let outcome = |index| if index < served { Outcome::Served } else { Outcome::Refused };
        (0..count * OBJECTS_EACH).map(outcome).collect()
    }
}

/// Runs `load`, while the agent on `call` passes the payload of each event of this `name` to `answer`.
async fn while_answering(
    mut call: Call,
    name: &str,
    mut answer: impl AsyncFnMut(&Call, Value),
    load: impl Future<Output = Vec<Outcome>>,
) -> Vec<Outcome> {
    let serve = async {
        // The session is closed if its memory is taken back.
        while let Ok(event) = call.next().await {
            if event.name() == name {
                answer(&call, event.payload()).await;
                // One large answer at a time, so that this process keeps up with the load's other work.
                tokio::task::yield_now().await;
            }
        }
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        outcomes = load => outcomes,
        never = serve => match never {},
    }
}
