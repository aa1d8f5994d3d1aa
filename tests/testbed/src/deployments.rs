//! A stand-in for the controllers and the kubelet: it runs flagship's Deployments as processes on this machine, each with
//! its own arguments, variables, files and ServiceAccount.

use std::{collections::HashMap, convert::Infallible, path::Path, process::Command, time::Duration};

use serde_json::{Value, json};

use crate::{Cluster, Process, free_port, scratch, unbase64};

const CORE: &str = "/api/v1/namespaces/flagship-system";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/flagship-system/deployments";

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The volume, or the mount, with the config. No other is provided.
fn config_entry(list: &Value) -> &Value {
    items(list).iter().find(|it| it["name"] == "config").unwrap()
}

/// `binary_in` gives the program that an image holds. `settings` are added to the daemon's, to give it free ports.
pub async fn run(cluster: &Cluster, binary_in: fn(&str) -> &'static Path, settings: &[String]) -> Infallible {
    let mut running = HashMap::<String, (Value, Process, u16)>::new();
    loop {
        let list = cluster.get(DEPLOYMENTS).await.ok();
        running.retain(|name, _| items(&list["items"]).iter().any(|it| it["metadata"]["name"] == **name));
        for deployment in items(&list["items"]) {
            let (name, pod) = (text(&deployment["metadata"]["name"]), &deployment["spec"]["template"]["spec"]);
            let wanted = json!([pod, files(cluster, config_entry(&pod["volumes"])).await]);
            if running.get(name).is_none_or(|(started, ..)| *started != wanted) {
                running.remove(name);
                let binary = binary_in(text(&pod["containers"][0]["image"]));
                let (process, port) = start(cluster, binary, pod, &wanted[1], settings).await;
                running.insert(name.to_owned(), (wanted, process, port));
            }
            let (_, process, port) = &running[name];
            assert_eq!(process.exit_status(), None, "{name} has exited");
            let is_ready = crate::daemon::admin(*port, "/readyz", "").await.is_ok_and(|(code, _)| code == 200);
            let (all, generation) = (&deployment["spec"]["replicas"], &deployment["metadata"]["generation"]);
            let ready = if is_ready { all.clone() } else { 0.into() };
            let status = json!({"observedGeneration": generation, "replicas": all, "updatedReplicas": all, "readyReplicas": ready, "availableReplicas": ready});
            cluster.send("PATCH", &format!("{DEPLOYMENTS}/{name}/status"), &json!({"status": status})).await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

async fn files(cluster: &Cluster, volume: &Value) -> Value {
    let mut files = json!({});
    for source in items(&volume["projected"]["sources"]).iter().chain([volume]) {
        for (key, plural) in [("configMap", "configmaps"), ("secret", "secrets")] {
            let Some(name) = source[key]["name"].as_str() else { continue };
            let object = cluster.get(&format!("{CORE}/{plural}/{name}")).await.json();
            for (file, content) in object["data"].as_object().into_iter().flatten() {
                files[file] = if key == "secret" { unbase64(content).into() } else { content.clone() };
            }
        }
    }
    files
}

async fn start(cluster: &Cluster, binary: &Path, pod: &Value, files: &Value, settings: &[String]) -> (Process, u16) {
    let (container, directory, port) = (&pod["containers"][0], scratch("volume"), free_port());
    let moved = |value: &Value| {
        text(value).replace(text(&config_entry(&container["volumeMounts"])["mountPath"]), directory.to_str().unwrap())
    };
    files
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, content)| std::fs::write(directory.join(name), moved(content)).unwrap());

    let token = cluster.token("flagship-system", text(&pod["serviceAccountName"]), 86_400).await;
    let kubeconfig = cluster.with_token(&token).kubectl("flagship-system").kubeconfig;
    let mut command = Command::new(binary);
    command.env_clear().env("KUBECONFIG", kubeconfig).args(items(&container["args"]).iter().map(moved));
    for source in items(&container["envFrom"]) {
        let settings =
            cluster.get(&format!("{CORE}/configmaps/{}", text(&source["configMapRef"]["name"]))).await.json();
        command.envs(settings["data"].as_object().into_iter().flatten().map(|(name, value)| (name, text(value))));
    }
    // A pod would have its ports to itself.
    let variable = |it: &Value| {
        let value = it["value"].as_str()?;
        let local = if value.starts_with("0.0.0.0:") { format!("127.0.0.1:{}", free_port()) } else { value.to_owned() };
        Some((text(&it["name"]).to_owned(), local))
    };
    command.envs(items(&container["env"]).iter().filter_map(variable));
    command.arg(format!("--set=admin.listen=127.0.0.1:{port}")).args(settings.iter().map(|it| format!("--set={it}")));
    (Process::spawn("flagship", &mut command), port)
}
