//! Probes, metrics and the Lease go on while the workers, the log or the way to the hub are stuck.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::Command,
};

use futures::{StreamExt, stream};
use testbed::{
    Daemon,
    argocd::Link,
    eventually, expect,
    grpc::{AuthRequest, Grpc, Wire},
    scratch,
};
use tokio::{io::AsyncWriteExt, net::TcpStream, task::spawn_blocking};

use crate::world::{MEMBERS, Stage, World, flagship, until_code};

fn named_pipe(directory: &Path) -> PathBuf {
    let path = directory.join("pipe");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    path
}

async fn until_lease_is_renewed(stage: &Stage) {
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/flagship", stage.ns);
    let before = stage.hub.get(&lease).await.ok()["spec"]["renewTime"].take();
    stage.hub.until(&lease, |lease| lease["spec"]["renewTime"] != before).await;
}

#[tokio::test]
async fn a_blocked_worker_holds_up_neither_probes_nor_the_lease() {
    let (stage, link) = (Stage::new().await, Link::default());
    let users = link.directory.join("users");
    std::fs::write(&users, "").unwrap();
    let own = [
        "principal.argocd_enabled=false".to_owned(),
        "principal.auth.method=userpass".to_owned(),
        format!("principal.auth.userpass_file={}", users.display()),
        "leader_election.lease_duration=4s".to_owned(),
    ];
    let daemon = stage.lead(&[link.principal_settings(), own.into()].concat()).await;

    // A login reads the file on the worker thread, which then waits for the pipe's content.
    std::fs::rename(named_pipe(&link.directory), &users).unwrap();
    let agent = Grpc(link.client("agent"), Wire::Http2);
    let log_in = eventually("a login to block", async || {
        Err::<(), _>(format!("{:?}", agent.log_in(AuthRequest::new("userpass", "managed")).await.err()))
    });
    let _unwritten = tokio::select! {
        () = log_in => unreachable!(),
        opened = spawn_blocking(move || File::create(users).unwrap()) => opened.unwrap(),
    };

    for _ in 0..3 {
        until_lease_is_renewed(&stage).await;
        assert_eq!(daemon.admin("/healthz", "").await.unwrap().0, 200);
        assert_eq!(daemon.admin("/readyz", "").await.unwrap().0, 200);
        assert_eq!(daemon.metric("flagship_leader").await, Some(1.0));
    }
}

#[tokio::test]
async fn a_log_that_nobody_reads_drops_lines_and_says_so_later() {
    let stage = Stage::new().await;
    let directory = scratch("log");
    let (pipe, wrapper) = (named_pipe(&directory), directory.join("flagship"));
    std::fs::write(directory.join("script"), format!("#!/bin/sh\nexec {:?} \"$@\" 2>{pipe:?}\n", flagship())).unwrap();
    // Copied by another process, since a file that this one has had open for writing may be too busy to run.
    assert!(Command::new("install").arg(directory.join("script")).arg(&wrapper).status().unwrap().success());
    let daemon = Daemon::spawn(&wrapper, &stage.hub.relayed(), &stage.ns, &[format!("hub.selector=test={}", stage.ns)]);
    let log = spawn_blocking(move || File::open(pipe).unwrap()).await.unwrap();
    daemon.ready().await;

    // Each of these is an audit line of over a kilobyte.
    let connection = daemon.client(&stage.hub).await.under("/clusters/*").connect().await;
    let path = format!("/healthz/{}", "a".repeat(1000));
    let request = async |_| assert_eq!(connection.send("GET", &path, "").await.code, 200);
    stream::iter(0..4000).for_each_concurrent(16, request).await;
    let dropped = daemon.metric("flagship_log_lines_dropped_total").await.unwrap();
    assert!(dropped > 0.0);
    assert_eq!(daemon.admin("/healthz", "").await.unwrap().0, 200);

    let find_report = move || BufReader::new(log).lines().map(Result::unwrap).find(|line| line.contains("dropped"));
    assert!(spawn_blocking(find_report).await.unwrap().unwrap().contains("ERROR"));
}

#[tokio::test]
async fn the_admin_port_keeps_few_connections_and_takes_small_headers() {
    let stage = Stage::new().await;
    let daemon = stage.spawn(&[]);
    daemon.ready().await;
    let mut unfinished = Vec::new();
    for _ in 0..400 {
        let mut socket = TcpStream::connect(("127.0.0.1", daemon.admin_port)).await.unwrap();
        socket.write_all(b"GET /healthz HTTP/1.1\r\nX-Slow: ").await.unwrap();
        unfinished.push(socket);
    }
    assert_eq!(daemon.admin("/healthz", "").await.unwrap().0, 200);
    eventually("the oldest to be closed", async || {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().count();
        expect(descriptors < 180, descriptors)
    })
    .await;
    // The refusal closes the connection over unread bytes, so a reset may overtake it.
    let padded = daemon.admin("/healthz", &format!("x-padding: {}\r\n", "a".repeat(100_000))).await;
    assert!(!padded.is_ok_and(|(code, _)| code != 431));
}

#[tokio::test]
async fn a_silent_connection_to_the_hub_is_replaced_and_a_stale_replica_says_so() {
    let world = World::start_without_tunnel(&[]).await;
    let west = world.one(&world.west.name);
    west.get("/version").await.ok();
    world.hub.relay.silence();
    world.hub.delete(&format!("{MEMBERS}/{}", world.west.name)).await;
    until_code(&west, "/version", 404).await;

    let is_reported = async || world.daemon.admin("/healthz", "").await.unwrap().1.contains("may be stale");
    world.hub.relay.cut();
    world.daemon.until_metric("flagship_hub_stale", Some(1.0)).await;
    assert!(is_reported().await);
    world.hub.relay.restore();
    world.daemon.until_metric("flagship_hub_stale", Some(0.0)).await;
    assert!(!is_reported().await);
}
