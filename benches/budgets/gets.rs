//! Many small GETs of one member. h2load makes them, so that the client takes little of the shared CPU.

use std::process::Command;

use testbed::{Client, Output};

use crate::{
    fleet::{Fleet, IMPERSONATION, MEMBERS, stop},
    measure::Cost,
    report::{Baselines, Budget, Report},
};

const ROUNDS: usize = 5;
const CONNECTIONS: usize = 16;
/// The requests in each round: enough that the TLS handshakes hardly count.
const REQUESTS: usize = 4800;

pub async fn run(fleet: &Fleet, report: &mut Report) {
    eprintln!("Getting single pods...");
    let has_h2load = Command::new("h2load").arg("--version").output().is_ok();
    assert!(has_h2load, "this part needs h2load, from nghttp2; install it and put it on PATH");
    let (daemon, proxy) = fleet.daemon("real").await;
    let through_flagship = proxy.under(&format!("/clusters/{}", MEMBERS[0]));
    let routes = [
        (&fleet.direct[0], &IMPERSONATION[..], None),
        (&fleet.through_nginx[0], &[], Some(fleet.nginx.id())),
        (&through_flagship, &[], Some(daemon.id())),
    ];

    let mut costs = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..=ROUNDS {
        for ((client, headers, pid), costs) in routes.into_iter().zip(&mut costs) {
            costs.push(Cost::of(pid, h2load(client, headers)).await.0);
        }
    }
    // The first round only warms up.
    let [direct, nginx, flagship] = costs.map(|costs| Cost::median(&costs[1..]).per(REQUESTS));
    let title = format!("One member's GET at {CONNECTIONS} HTTP/2 connections");
    report.ratio(&format!("{title}: time"), Baselines::both(direct.wall, nginx.wall), flagship.wall, Budget::Unset);
    report.ratio(&format!("{title}: CPU"), Baselines::nginx(nginx.cpu), flagship.cpu, Budget::AtMost(1.1));
    stop(daemon).await;
}

async fn h2load(client: &Client, headers: &[(&str, &str)]) {
    let mut command = Command::new("h2load");
    command.args([format!("--clients={CONNECTIONS}"), format!("--requests={REQUESTS}")]);
    command.args(headers.iter().map(|(name, value)| format!("--header={name}: {value}")));
    if let Some(token) = client.kubeconfig()["users"][0]["user"]["token"].as_str() {
        command.arg(format!("--header=authorization: Bearer {token}"));
    }
    command.arg(format!("{}/api/v1/namespaces/default/pods/pod-0", client.url()));
    // h2load exits with 0 even if every request fails.
    let summary = Output::of(command, "").await.stdout();
    assert!(summary.contains("Application protocol: h2"), "{summary}");
    assert!(summary.contains(&format!("status codes: {REQUESTS} 2xx")), "{summary}");
}
