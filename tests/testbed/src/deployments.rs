//! A stand-in for the controllers and the kubelet: it runs flagship's Deployments as processes on this machine, each with
//! its own arguments, variables, files and ServiceAccount.

use std::{collections::HashMap, convert::Infallible, path::Path, process::Command, time::Duration};

use serde_json::{Value, json};

use crate::{Cluster, Process, free_port, scratch, unbase64};

/// Only the volumes below this are provided.
const CONFIG: &str = "/etc/flagship";

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// `binary_in` gives the program that an image holds. `settings` are added to the daemon's, to give it free ports.
pub async fn run(cluster: &Cluster, binary_in: fn(&str) -> &'static Path, settings: &[String]) -> Infallible {
    let mut running = HashMap::<String, (Value, Process, u16)>::new();
    loop {
        let list = cluster.get("/apis/apps/v1/deployments").await.ok();
        running.retain(|name, _| items(&list["items"]).iter().any(|it| it["metadata"]["name"] == **name));
        for deployment in
            items(&list["items"]).iter().filter(|it| text(&it["metadata"]["name"]).starts_with("flagship"))
        {
            let (name, pod) = (text(&deployment["metadata"]["name"]), &deployment["spec"]["template"]["spec"]);
            let namespace = text(&deployment["metadata"]["namespace"]);
            let wanted = json!([pod, files(cluster, namespace, pod).await]);
            if running.get(name).is_none_or(|(started, ..)| *started != wanted) {
                running.remove(name);
                let binary = binary_in(text(&pod["containers"][0]["image"]));
                let (process, port) = start(cluster, namespace, binary, pod, &wanted[1], settings).await;
                running.insert(name.to_owned(), (wanted, process, port));
            }
            let (_, process, port) = &running[name];
            assert_eq!(process.exit_status(), None, "{name} has exited");
            let is_ready = crate::daemon::admin(*port, "/readyz", "").await.is_ok_and(|(code, _)| code == 200);
            let (all, generation) = (&deployment["spec"]["replicas"], &deployment["metadata"]["generation"]);
            let ready = if is_ready { all.clone() } else { 0.into() };
            let status = json!({"observedGeneration": generation, "replicas": all, "updatedReplicas": all, "readyReplicas": ready, "availableReplicas": ready});
            let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}/status");
            cluster.send("PATCH", &path, &json!({"status": status})).await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

/// The contents of a pod's files, by path.
async fn files(cluster: &Cluster, namespace: &str, pod: &Value) -> Value {
    let mut files = json!({});
    for mount in
        items(&pod["containers"][0]["volumeMounts"]).iter().filter(|it| text(&it["mountPath"]).starts_with(CONFIG))
    {
        let volume = items(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"]).unwrap();
        for source in items(&volume["projected"]["sources"]).iter().chain([volume]) {
            for (key, plural) in [("configMap", "configmaps"), ("secret", "secrets")] {
                let Some(name) = source[key]["name"].as_str().or(source[key]["secretName"].as_str()) else { continue };
                let object = cluster.get(&format!("/api/v1/namespaces/{namespace}/{plural}/{name}")).await.json();
                for (file, content) in object["data"].as_object().into_iter().flatten() {
                    files[format!("{}/{file}", text(&mount["mountPath"]))] =
                        if key == "secret" { unbase64(content).into() } else { content.clone() };
                }
            }
        }
    }
    files
}

async fn start(
    cluster: &Cluster,
    namespace: &str,
    binary: &Path,
    pod: &Value,
    files: &Value,
    settings: &[String],
) -> (Process, u16) {
    let (container, root, port) = (&pod["containers"][0], scratch("volumes"), free_port());
    let moved = |value: &Value| text(value).replace(CONFIG, &format!("{}{CONFIG}", root.display()));
    for (path, content) in files.as_object().unwrap() {
        let path = root.join(path.trim_start_matches('/'));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, moved(content)).unwrap();
    }

    let token = cluster.token(namespace, text(&pod["serviceAccountName"]), 86_400).await;
    let kubeconfig = cluster.with_token(&token).kubectl(namespace).kubeconfig;
    let mut command = Command::new(binary);
    command.env_clear().env("KUBECONFIG", kubeconfig).args(items(&container["args"]).iter().map(moved));
    for source in items(&container["envFrom"]) {
        let settings = cluster
            .get(&format!("/api/v1/namespaces/{namespace}/configmaps/{}", text(&source["configMapRef"]["name"])))
            .await
            .json();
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
