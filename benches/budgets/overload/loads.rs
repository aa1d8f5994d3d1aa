//! The list of overloads, and what their callers and members do.

use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream,
};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;
use testbed::{Client, Cluster, Connection};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{
    agents::{Agents, Via},
    members::{AGGREGATED, LARGE_OBJECTS_EACH, Members},
};

const LARGE: &str = "/api/v1/namespaces/a/configmaps";
const LARGE_OBJECT: &str = "/api/v1/namespaces/a/configmaps/large@light-000";
const TUNNELLED_OBJECT: &str = "/api/v1/namespaces/a/configmaps/large@tunnelled";
const TUNNELLED_PODS: &str = "/clusters/tunnelled/api/v1/pods";
pub const SMALL_OBJECT: &str = "/api/v1/namespaces/a/pods/a@light-000";
const PODS: &str = "/api/v1/pods";
const STREAMS_PER_CONNECTION: usize = 128;
/// How long what is unread or unfinished is kept so.
pub const HOLD: Duration = Duration::from_secs(3);
/// How many of a flood's connections this process keeps. The daemon has closed the older ones by then.
const MAX_HELD_CONNECTIONS: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Served,
    /// With a 429 and `Retry-After`, a 429 event on a watch, or a 413. For a stranger or an upload, also by closing the
    /// connection.
    Refused,
    Failed,
}

pub struct Target<'a> {
    pub hub: &'a Cluster,
    pub members: &'a Members,
    /// The view of all members, as the hub's admin.
    pub proxy: Client,
    pub agents: &'a Agents<'a>,
    pub admin_port: u16,
}

pub struct Load {
    pub title: &'static str,
    pub members: usize,
    /// How the load reaches agents, if it does.
    pub via: Option<Via>,
    /// The number that the title starts with. The larger size multiplies it.
    pub count: usize,
    /// Whether all of it has to be served at its own size.
    pub is_legitimate: bool,
    pub run: for<'a> fn(&'a Target<'a>, usize) -> LocalBoxFuture<'a, Vec<Outcome>>,
}

macro_rules! loads {
    (@via) => { None };
    (@via $via:ident) => { Some(Via::$via) };
    ($($count:literal $title:literal, $members:literal $(via $via:ident)?, $is_legitimate:literal, |$target:ident, $times:ident| $run:expr;)*) => {
        pub const LOADS: &[Load] = &[$(Load {
            title: concat!($count, " ", $title),
            members: $members,
            via: loads!(@via $($via)?),
            count: $count,
            is_legitimate: $is_legitimate,
            run: |$target, $times| $run.boxed_local(),
        }),*];
    };
}

loads! {
    8 "discoveries on 1,000 members", 1000, true, |it, count| read_all(it.proxy.with_header("accept", AGGREGATED), count, "/apis");
    4 "OpenAPI requests on 1,000 equal members", 1000, true, |it, count| read_all(it.proxy.clone(), count, "/openapi/v2");
    32 "OpenAPI requests on 3 members that differ", 3, true, |it, count| it.differing_openapi(count);
    1 "OpenAPI request on 100 members that differ", 100, true, |it, count| it.differing_openapi(count);
    4 "discoveries with one crafted reply", 3, true, |it, count| it.crafted_discovery(count);
    20 "lists of 1,000 pods on each of 64 members", 64, true, |it, count| read_all(it.proxy.clone(), count, PODS);
    4 "lists of 1 MB objects on 50 members", 50, true, |it, count| read_all(it.proxy.clone(), count, LARGE);
    1 "page of ten 1 MB objects on 500 members", 500, true, |it, count| read_all(it.proxy.clone(), count, "/api/v1/configmaps?limit=10");
    4 "watches that replay 1 MB objects of 50 members", 50, true, |it, count| it.initial_events(count, 50);
    5 "watches with a 1 MB update on each of 100 members", 100, true, |it, count| it.updates(count, 100);
    1 "Table watch with ever new columns", 3, true, |it, count| it.new_columns(count);
    2000 "idle watches of one member", 1, true, |it, count| idle_watches(it.proxy.under("/clusters/light-000"), count);
    4 "idle watches of 1,000 members", 1000, true, |it, count| idle_watches(it.proxy.clone(), count);
    512 "unread GETs of 1 MB", 1, false, |it, count| it.unread(1, count, LARGE_OBJECT);
    3 "users with 8 unread lists on 64 members", 64, false, |it, count| it.unread(count, 8, PODS);
    2 "users with 512 unread lists", 1, false, |it, count| it.unread(count, 512, PODS);
    2 "crafted bodies of 3 MiB, and as many just within the limit", 1, false, |it, count| it.crafted_bodies(count);
    200 "unfinished uploads of 3 MiB", 1, false, |it, count| it.unfinished_uploads(count);
    500 "idle connections of users with a grant", 1, true, |it, count| it.granted_connections(count);
    4096 "connections of users without a grant", 1, false, |it, count| it.ungranted_connections(count);
    1300 "unfinished requests to the admin port", 1, false, |it, count| it.admin_flood(count);
    2 "gzip messages of 200 MiB from an agent, and as many of 60 MiB", 1 via SameReplica, false, |it, count| it.agents.gzip_bombs(count);
    512 "unread GETs of 1 MB through a tunnel", 1 via SameReplica, false, |it, count| it.unread(1, count, TUNNELLED_OBJECT);
    512 "unread GETs of 1 MB through another replica's tunnel", 1 via OtherReplica, false, |it, count| it.unread(1, count, TUNNELLED_OBJECT);
    50 "lists of 1,000 pods through another replica's tunnel", 1 via OtherReplica, true, |it, count| read_all(it.proxy.under(""), count, TUNNELLED_PODS);
    100 "unread live-view replies of 2 MB", 1 via SameReplica, false, |it, count| it.agents.unread_replies(count);
    100 "unread live-view replies of 2 MB through another replica", 1 via OtherReplica, false, |it, count| it.agents.unread_replies(count);
    32 "unread live-view logs of 8 MB", 1 via SameReplica, false, |it, count| it.agents.unread_logs(count);
    20 "unread Redis values of 8 MB", 1 via SameReplica, false, |it, count| it.agents.unread_values(count);
    50 "live-view writes of 3 MB that the agent never answers", 1 via SameReplica, false, |it, count| it.agents.unanswered_writes(count);
    2 "autonomous agents with 16 texts of 1 MB and 16 trees of 4 MB each", 1 via OtherReplica, false, |it, count| it.agents.large_objects(count);
}

pub fn judge(response: hyper::Result<Response<Incoming>>) -> Result<Incoming, Outcome> {
    match response {
        Ok(response) if response.status() == 200 => Ok(response.into_body()),
        Ok(response) if response.status() == 413 => Err(Outcome::Refused),
        Ok(response) if response.status() == 429 && response.headers().contains_key("retry-after") => {
            Err(Outcome::Refused)
        }
        other => Err(failed(other)),
    }
}

pub fn failed(what: impl std::fmt::Debug) -> Outcome {
    eprintln!("  failed: {:.300}", format!("{what:?}"));
    Outcome::Failed
}

/// Reads `body` to its end, or until it has had this many `lines`.
async fn read(body: Result<Incoming, Outcome>, mut lines: Option<usize>) -> Outcome {
    let mut body = match body {
        Ok(body) => body,
        Err(outcome) => return outcome,
    };
    while lines != Some(0) {
        let data = match body.frame().await {
            Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
            None if lines.is_none() => break,
            other => return failed(other),
        };
        if data.starts_with(br#"{"type":"ERROR""#) {
            let is_refusal = serde_json::from_slice::<Value>(&data).is_ok_and(|event| event["object"]["code"] == 429);
            return if is_refusal { Outcome::Refused } else { failed(data) };
        }
        lines = lines.map(|lines| lines.saturating_sub(memchr::memchr_iter(b'\n', &data).count()));
    }
    Outcome::Served
}

/// Enough connections for `count` requests at once.
pub async fn connections(client: &Client, count: usize, window: u32) -> Vec<Connection> {
    let connect = async |_| client.connect_with_window(window).await.unwrap();
    join_all((0..count.div_ceil(STREAMS_PER_CONNECTION)).map(connect)).await
}

/// Sends `count` GETs at once, and passes each reply to `then`.
async fn get_each<T>(
    client: &Client,
    count: usize,
    path: &str,
    then: impl AsyncFn(Result<Incoming, Outcome>) -> T,
) -> Vec<T> {
    let connections = connections(client, count, 1 << 20).await;
    let get = async |connection: &Connection| then(judge(connection.try_open("GET", path, "").await)).await;
    join_all(connections.iter().cycle().take(count).map(get)).await
}

async fn read_all(client: Client, count: usize, path: &str) -> Vec<Outcome> {
    get_each(&client, count, path, async |body| read(body, None).await).await
}

/// Sends `count` GETs at once, on connections whose windows let next to nothing of the replies through.
pub async fn open_unread(client: &Client, count: usize, path: &str) -> Vec<Result<Incoming, Outcome>> {
    let connections = connections(client, count, 1024).await;
    let open = async |connection: &Connection| match connection.try_open("GET", path, "").await {
        // The connection was closed to take its memory back.
        Err(_) => Err(Outcome::Refused),
        response => judge(response),
    };
    join_all(connections.iter().cycle().take(count).map(open)).await
}

pub async fn hold_unread(bodies: Vec<Result<Incoming, Outcome>>) -> Vec<Outcome> {
    sleep(HOLD).await;
    bodies.into_iter().map(|body| body.err().unwrap_or(Outcome::Served)).collect()
}

async fn idle_watches(client: Client, count: usize) -> Vec<Outcome> {
    let path = "/api/v1/secrets?watch=1&sendInitialEvents=false&resourceVersionMatch=NotOlderThan";
    hold_unread(get_each(&client, count, path, async |body| body).await).await
}

impl Target<'_> {
    /// A hub user who may do everything.
    pub fn user(&self, name: &str) -> Client {
        self.proxy.with_certificate(self.hub.ca.client(name, "system:masters"))
    }

    async fn differing_openapi(&self, count: usize) -> Vec<Outcome> {
        self.members.state.differs.store(true, Relaxed);
        read_all(self.proxy.clone(), count, "/openapi/v2").await
    }

    async fn crafted_discovery(&self, count: usize) -> Vec<Outcome> {
        self.members.state.is_hostile.store(true, Relaxed);
        read_all(self.proxy.with_header("accept", AGGREGATED), count, "/apis").await
    }

    async fn initial_events(&self, count: usize, members: usize) -> Vec<Outcome> {
        let path = format!("{LARGE}?watch=1");
        get_each(&self.proxy, count, &path, async |body| read(body, Some(members * LARGE_OBJECTS_EACH)).await).await
    }

    async fn updates(&self, count: usize, members: usize) -> Vec<Outcome> {
        let path = format!("{LARGE}?watch=1&sendInitialEvents=false&resourceVersionMatch=NotOlderThan");
        let bodies = get_each(&self.proxy, count, &path, async |body| body).await;
        self.members.state.updates.send_replace(1);
        join_all(bodies.into_iter().map(|body| read(body, Some(members)))).await
    }

    async fn new_columns(&self, count: usize) -> Vec<Outcome> {
        let client = self.proxy.with_header("accept", "application/json;as=Table;v=v1;g=meta.k8s.io");
        get_each(&client, count, "/apis/a.example/v1/widgets?watch=1", async |body| read(body, Some(1000)).await).await
    }

    async fn unread(&self, users: usize, count: usize, path: &str) -> Vec<Outcome> {
        let open_all = async |number: usize| open_unread(&self.user(&format!("user-{number}")), count, path).await;
        hold_unread(join_all((0..users).map(open_all)).await.into_iter().flatten().collect()).await
    }

    async fn crafted_bodies(&self, count: usize) -> Vec<Outcome> {
        let bodies = [449_000, 70_000].map(|objects| Bytes::from(format!("[{}0]", r#"{"":0},"#.repeat(objects))));
        let connection = self.proxy.connect().await;
        let patch = async |body: &Bytes| {
            read(judge(connection.try_open("PATCH", LARGE_OBJECT, body.clone()).await), None).await
        };
        join_all(bodies.iter().cycle().take(2 * count).map(patch)).await
    }

    async fn unfinished_uploads(&self, count: usize) -> Vec<Outcome> {
        let head = format!(
            "PUT /clusters/*{LARGE_OBJECT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {}\r\nContent-Length: 3145728\r\n\r\n",
            self.hub.admin_token
        );
        let request = [head.as_bytes(), &vec![b' '; 3_100_000]].concat();
        let upload = async |_| {
            let mut socket = self.proxy.tls("http/1.1").await?;
            socket.write_all(&request).await?;
            match timeout(HOLD, socket.read(&mut [0])).await {
                Err(_) => Ok(socket),
                Ok(_) => Err(std::io::Error::other("it was answered")),
            }
        };
        let held: Vec<_> = stream::iter(0..count).map(upload).buffer_unordered(400).collect().await;
        held.iter().map(|socket| if socket.is_ok() { Outcome::Served } else { Outcome::Refused }).collect()
    }

    async fn granted_connections(&self, count: usize) -> Vec<Outcome> {
        let users: Vec<Client> = (0..4).map(|number| self.user(&format!("user-{number}"))).collect();
        let open = async |user: &Client| {
            let connection = user.connect_with_window(1 << 20).await.ok()?;
            let outcome = read(judge(connection.try_open("GET", SMALL_OBJECT, "").await), None).await;
            (outcome == Outcome::Served).then_some(connection)
        };
        hold(stream::iter(users.iter().cycle().take(count)).map(open).buffer_unordered(128)).await
    }

    async fn ungranted_connections(&self, count: usize) -> Vec<Outcome> {
        let tenant = |number: usize| {
            self.proxy.under("").with_certificate(self.hub.ca.client(&format!("tenant-{number}"), "tenants"))
        };
        let tenants: Vec<Client> = (0..4).map(tenant).collect();
        let open = async |tenant: &Client| {
            let connection = tenant.connect_with_window(1024).await.ok()?;
            connection.try_open("GET", "/healthz", "").await.ok().map(|_| connection)
        };
        hold(stream::iter(tenants.iter().cycle().take(count)).map(open).buffer_unordered(32)).await
    }

    async fn admin_flood(&self, count: usize) -> Vec<Outcome> {
        // Just within the limit.
        let head = format!("GET /healthz HTTP/1.1\r\nX-Padding: {}", "a".repeat(16_000));
        let open = async |_| {
            let mut socket = TcpStream::connect(("127.0.0.1", self.admin_port)).await.ok()?;
            socket.write_all(head.as_bytes()).await.ok().map(|()| socket)
        };
        hold(stream::iter(0..count).then(open)).await
    }
}

/// Keeps the newest of `connections` open, and counts those that could be opened.
async fn hold<T>(connections: impl futures::Stream<Item = Option<T>>) -> Vec<Outcome> {
    let mut held = VecDeque::new();
    let keep = |connection: Option<T>| {
        let outcome = if connection.is_some() { Outcome::Served } else { Outcome::Refused };
        held.truncate(MAX_HELD_CONNECTIONS - 1);
        held.push_front(connection);
        outcome
    };
    let outcomes = connections.map(keep).collect().await;
    sleep(HOLD).await;
    outcomes
}
