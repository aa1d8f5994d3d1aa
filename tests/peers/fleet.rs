//! Rancher Fleet's controllers and agent, as processes.

use std::{convert::Infallible, path::Path, time::Duration};

use serde_json::{Value, json};
use testbed::{Cluster, Kubectl, Process, base64, free_port};

use crate::peers;

const SYSTEM: &str = "cattle-fleet-system";
pub const API: &str = "/apis/fleet.cattle.io/v1alpha1";

pub struct FleetManager {
    _processes: Vec<Process>,
}

impl FleetManager {
    /// Its Clusters are in the namespace `clusters`.
    pub async fn start(cluster: &Cluster) -> Self {
        let crds = Path::new(&std::env::var_os("FLAGSHIP_TEST_CRDS").unwrap()).join("fleet-all.yaml");
        cluster.apply(&std::fs::read_to_string(crds).unwrap()).await;
        tokio::join!(cluster.create_namespace(SYSTEM), cluster.create_namespace("clusters"));
        let config =
            json!({"apiServerURL": cluster.url(), "apiServerCA": base64(cluster.ca.pem()), "agentTLSMode": "strict"});
        let config = json!({"metadata": {"name": "fleet-controller"}, "data": {"config": config.to_string()}});
        cluster.create(&format!("/api/v1/namespaces/{SYSTEM}/configmaps"), &config).await;

        let kubectl = cluster.kubectl(SYSTEM);
        let mut processes =
            vec![cluster.run_controllers("garbagecollector,namespace,serviceaccount,serviceaccount-token")];
        for arguments in ["", "agentmanagement --disable-bootstrap", "cleanup"] {
            processes.push(spawn(&kubectl, "fleetcontroller", arguments, &[]));
        }
        Self { _processes: processes }
    }
}

fn spawn(kubectl: &Kubectl, program: &str, arguments: &str, variables: &[(&str, &str)]) -> Process {
    let mut command = kubectl.command(peers().join(program), arguments);
    command.env("NAMESPACE", SYSTEM);
    for prefix in ["CATTLE", "FLEET_AGENT"] {
        for (setting, value) in [("LEASE_DURATION", "6s"), ("RENEW_DEADLINE", "5s"), ("RETRY_PERIOD", "1s")] {
            command.env(format!("{prefix}_ELECTION_{setting}"), value);
        }
    }
    for listener in ["METRICS", "HEALTHPROBE", "AGENT_METRICS", "AGENT_PROBE"] {
        command.env(format!("FLEET_{listener}_BIND_ADDRESS"), format!("127.0.0.1:{}", free_port()));
    }
    Process::spawn(program, command.envs(variables.iter().copied()))
}

/// In place of a kubelet: runs the agent while its Deployment exists, and anew when that changes or it exits.
pub async fn run_agent(shoot: &Cluster) -> Infallible {
    let kubectl = shoot.kubectl(SYSTEM);
    let mut running: Option<(Value, Process)> = None;
    loop {
        let deployment = shoot.get(&format!("/apis/apps/v1/namespaces/{SYSTEM}/deployments/fleet-agent")).await.json();
        let pod = &deployment["spec"]["template"]["spec"];
        let wanted = json!([deployment["metadata"]["uid"], pod]);
        running.take_if(|(started, process)| *started != wanted || process.exit_status().is_some());
        if let Some(variables) = pod["containers"][0]["env"].as_array().filter(|_| running.is_none()) {
            let variables: Vec<_> =
                variables.iter().filter_map(|it| it["name"].as_str().zip(it["value"].as_str())).collect();
            running = Some((wanted, spawn(&kubectl, "fleetagent", "", &variables)));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
