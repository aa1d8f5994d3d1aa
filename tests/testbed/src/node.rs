//! A real kubelet on real containerd. It runs only inside `scripts/sandbox.sh`.

use std::{path::Path, process::Command};

use serde_json::{Value, json};

use crate::{Cluster, Output, Process, eventually, expect, scratch, tool};

pub const NAME: &str = "node";
pub const ADDRESS: &str = "192.0.2.10";
pub const IMAGE: &str = "localhost/busybox:test";

/// Images are made from the host's files, since no registry is in reach.
const BUSYBOX: &str = r#"
mkdir -p root/bin root/tmp
cp "$(command -v busybox)" root/bin/
for applet in sh sleep cat echo tar httpd sha256sum mkdir test; do ln -s busybox root/bin/$applet; done
config='"Cmd":["sleep","86400"]'
"#;
const PROGRAM: &str = r#"
mkdir -p root/bin
cp "$1" root/bin/program
cp --parents --dereference $(ldd "$1" | grep -o '/[^ ]*') root
config='"Entrypoint":["/bin/program"],"User":"'$user'"'
"#;
const IMPORT: &str = r#"
tar -C root -cf layer.tar .
layer=$(sha256sum layer.tar | cut -d' ' -f1)
arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
echo '{"architecture":"'$arch'","os":"linux","config":{"Env":["PATH=/bin"],'$config'},
       "rootfs":{"type":"layers","diff_ids":["sha256:'$layer'"]}}' >config.json
echo '[{"Config":"config.json","RepoTags":["'$0'"],"Layers":["layer.tar"]}]' >manifest.json
tar -cf image.tar config.json manifest.json layer.tar
ctr -n k8s.io images import --snapshotter native image.tar
"#;

async fn import(image: &str, contents: &str, argument: &Path) {
    let mut build = Command::new("sh");
    build.args(["-ec", &format!("{contents}{IMPORT}"), image]).arg(argument).current_dir(scratch("image"));
    Output::of(build, "").await.stdout();
}

pub struct Node {
    _kubelet: Process,
    _containerd: Process,
}

impl Node {
    /// If it `asks_for_certificate`, it serves nothing until a request of its own is approved and signed.
    pub async fn start(cluster: &Cluster, asks_for_certificate: bool) -> Self {
        assert_eq!(std::env::var("FLAGSHIP_SANDBOX").as_deref(), Ok("inside"), "run this test with `make test-node`");
        let directory = scratch("node");
        let runtime = format!(
            r#"version = 2
               [plugins."io.containerd.grpc.v1.cri"]
               sandbox_image = "{IMAGE}"
               disable_cgroup = true
               disable_apparmor = true
               disable_hugetlb_controller = true
               restrict_oom_score_adj = true
               containerd.snapshotter = "native"
               cni.conf_dir = {directory:?}
            registry.config_path = "/run/registries""#
        );
        std::fs::write(directory.join("containerd.toml"), runtime).unwrap();
        let containerd =
            Process::spawn("containerd", Command::new("containerd").arg("-c").arg(directory.join("containerd.toml")));
        containerd.logged("containerd successfully booted").await;
        import(IMAGE, BUSYBOX, Path::new("")).await;

        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "serverTLSBootstrap": asks_for_certificate,
            "featureGates": {"KubeletInUserNamespace": true},
            "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false, "resolvConf": "",
            "localStorageCapacityIsolation": false, "makeIPTablesUtilChains": false,
            "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "1Mi"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "volumePluginDir": directory.join("volumes"),
            // Nothing but the test can reach this network namespace.
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
        });
        std::fs::write(directory.join("kubelet.yaml"), config.to_string()).unwrap();
        let identity = cluster.with_certificate(cluster.ca.client(&format!("system:node:{NAME}"), "system:nodes"));
        let mut kubelet = Command::new(tool("kubelet"));
        kubelet
            .args(["--hostname-override", NAME, "--node-ip", ADDRESS, "--config"])
            .arg(directory.join("kubelet.yaml"));
        let kubelet =
            Process::spawn("kubelet", kubelet.arg("--kubeconfig").arg(identity.kubectl("default").kubeconfig));
        kubelet.logged("Successfully registered node").await;
        Self { _kubelet: kubelet, _containerd: containerd }
    }

    /// Makes an image of a program and its libraries.
    pub async fn import_program(&self, image: &str, program: &Path) {
        // The manifests name no user, so the image has the one that the real image has.
        let user = include_str!("../../../Dockerfile").lines().find_map(|line| line.strip_prefix("USER ")).unwrap();
        import(image, &format!("user={user}{PROGRAM}"), program).await;
    }

    /// Runs a shell script as a pod, and waits until it has started.
    pub async fn run(&self, cluster: &Cluster, namespace: &str, metadata: Value, script: &str) {
        self.run_pod(cluster, namespace, metadata, Self::pod_spec(script)).await;
    }

    /// A shell script on the host's network.
    pub fn pod_spec(script: &str) -> Value {
        let container = json!({"name": "main", "image": IMAGE, "imagePullPolicy": "Never", "stdin": true, "command": ["sh", "-c", script]});
        json!({"nodeName": NAME, "hostNetwork": true, "terminationGracePeriodSeconds": 0, "containers": [container]})
    }

    pub async fn run_pod(&self, cluster: &Cluster, namespace: &str, metadata: Value, spec: Value) {
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        cluster.create(&pods, &json!({"metadata": metadata, "spec": spec})).await;
        eventually("the pod to run", async || {
            let status =
                cluster.get(&format!("{pods}/{}", metadata["name"].as_str().unwrap())).await.ok()["status"].take();
            expect(status["phase"] == "Running", status)
        })
        .await;
    }
}
