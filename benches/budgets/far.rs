//! Real members behind a relay that delays every byte, flow control included, by a round trip of 100 ms.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use testbed::{Client, Cluster, Connection, Relay};

use crate::{
    fleet::{Fleet, LIST, MEMBERS, pod, stop, token_without_uid, until_up},
    lists::{count_in_pages, count_unpaged},
    measure::{compare, download},
    report::{Baselines, Budget, Report},
    tunnel::Tunnel,
};

const ROUND_TRIP: Duration = Duration::from_millis(100);
const ROUNDS: usize = 5;
/// The rounds of a list of many members, which takes seconds.
const FLEET_ROUNDS: usize = 3;
const SMALL_MEMBERS: usize = 200;
const PODS_EACH: usize = 300;
/// How many members' lists one request has open at once.
const OPEN_LISTS: usize = 64;
/// The Secrets that make 4 MB of JSON, which gzip cannot shrink much.
const SECRETS: (usize, usize) = (200, 15_000);

pub async fn run(fleet: &Fleet, report: &mut Report) {
    large_lists(fleet, report).await;

    // An API server of its own, so that the standard load stays as it is.
    let server = Cluster::start("far", &fleet.etcd, &[]).await;
    server.prepare_as_member().await;
    fill(&server).await;
    let relay = Relay::distant(server.port, ROUND_TRIP).await;
    let (far, token) = (server.with_port(relay.port), token_without_uid(&server).await);
    let names = (0..SMALL_MEMBERS).map(|number| format!("far-{number:03}"));
    fleet.register_many(names, json!({"kind": "many"}), &far, &token).await;
    let (daemon, proxy) = fleet.daemon("many").await;
    until_up(&daemon, SMALL_MEMBERS).await;
    paging(&proxy.under("/clusters/*"), report).await;
    one_more_member(&proxy.under("/clusters/*"), report).await;
    stop(daemon).await;
    fleet.unregister("many").await;
}

async fn large_lists(fleet: &Fleet, report: &mut Report) {
    eprintln!("Listing from far away...");
    let relays = join_all(fleet.members.iter().map(|member| Relay::distant(member.port, ROUND_TRIP))).await;
    let far: Vec<Client> =
        fleet.direct.iter().zip(&relays).map(|(client, relay)| client.with_port(relay.port)).collect();
    for ((name, member), token) in MEMBERS.iter().zip(&far).zip(&fleet.tokens) {
        fleet.register(&format!("{name}-far"), "far", member, token).await;
    }
    let (daemon, proxy) = fleet.daemon("far").await;
    let tunnel = Tunnel::open(fleet, Some(ROUND_TRIP)).await;
    let one = proxy.under(&format!("/clusters/{}-far", MEMBERS[0]));
    let merged = proxy.under("/clusters/*");
    let connect = async |clients: &[Client]| join_all(clients.iter().map(Client::connect)).await;

    let ways = [connect(&far[..1]).await, connect(&[one]).await, connect(std::slice::from_ref(&tunnel.client)).await];
    let [direct, one, tunnelled] = compare(ROUNDS, ways, async |way| download_all(way).await).await;
    let mut add = |title: &str, direct, flagship| {
        report.ratio(&format!("Far, {title}"), Baselines::direct(direct), flagship, Budget::AtMost(1.2));
    };
    add("one member's large list", direct, one);
    add("the same through a tunnel", direct, tunnelled);
    let ways = [connect(&far).await, connect(std::slice::from_ref(&merged)).await];
    let [direct, flagship] = compare(ROUNDS, ways, async |way| download_all(way).await).await;
    add("merged list, whole and plain", direct, flagship);

    let with_gzip = |client: &Client| client.with_header("accept-encoding", "gzip");
    let ways = [connect(&far.iter().map(with_gzip).collect::<Vec<_>>()).await, connect(&[with_gzip(&merged)]).await];
    let in_pages = async |way: &Vec<Connection>| _ = join_all(way.iter().map(|one| count_in_pages(one, LIST))).await;
    let [direct, flagship] = compare(ROUNDS, ways, in_pages).await;
    add("merged list as kubectl asks", direct, flagship);
    tunnel.close(fleet).await;
    stop(daemon).await;
    fleet.unregister("far").await;
}

async fn download_all(connections: &[Connection]) {
    join_all(connections.iter().map(|connection| download(connection, LIST))).await;
}

async fn fill(server: &Cluster) {
    let (count, bytes) = SECRETS;
    let mut random = fastrand::Rng::with_seed(1);
    let secret = |number| {
        let data: Vec<u8> = (0..bytes).map(|_| random.u8(..)).collect();
        ("secrets", json!({"metadata": {"name": format!("secret-{number}")}, "data": {"a": testbed::base64(data)}}))
    };
    let objects = (0..count).map(secret).chain((0..PODS_EACH).map(|number| ("pods", pod(number))));
    let connection = server.connect().await;
    let create = async |(plural, object): (&str, serde_json::Value)| {
        connection.send("POST", &format!("/api/v1/namespaces/default/{plural}"), object.to_string()).await.ok();
    };
    stream::iter(objects).for_each_concurrent(4, create).await;
}

async fn paging(view: &Client, report: &mut Report) {
    eprintln!("Paging {SMALL_MEMBERS} members from far away...");
    let connection = view.with_header("accept-encoding", "gzip").connect().await;
    let list = async |&is_paged: &bool| {
        let count =
            if is_paged { count_in_pages(&connection, LIST).await } else { count_unpaged(&connection, LIST).await };
        assert_eq!(count, SMALL_MEMBERS * PODS_EACH);
    };
    let [unpaged, paged] = compare(FLEET_ROUNDS, [false, true], list).await;
    report.relative(&format!("Far, {SMALL_MEMBERS} members in pages"), ("unpaged", unpaged), paged, 1.5);
}

async fn one_more_member(view: &Client, report: &mut Report) {
    eprintln!("Listing {OPEN_LISTS} members and one more from far away...");
    let connection = view.connect().await;
    let list = async |&members: &usize| {
        let names: Vec<String> = (0..members).map(|number| format!("far-{number:03}")).collect();
        let path =
            format!("/api/v1/namespaces/default/secrets?labelSelector=flagship.dev/cluster in ({})", names.join(","));
        assert!(download(&connection, &path).await > members * 4_000_000);
    };
    let [fewer, more] = compare(FLEET_ROUNDS, [OPEN_LISTS, OPEN_LISTS + 1], list).await;
    let title = format!("Far, {} members with 4 MB each", OPEN_LISTS + 1);
    report.relative(&title, (&format!("{OPEN_LISTS} members"), fewer), more, 1.2);
}
