//! A real kube-apiserver on a real etcd, and real kubectl.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use rcgen::PublicKeyData;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{Ca, Client, PATIENCE, Process, eventually, expect, free_port, scratch, tool, unique};

pub struct Etcd {
    pub url: String,
    _process: Process,
    /// It takes 128 MiB from the start, which is too much to keep until the last test has ended.
    _data: TempDir,
}

impl Etcd {
    pub fn start() -> Arc<Self> {
        let [url, peers] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let mut etcd = Command::new(tool("etcd"));
        etcd.args([
            "--unsafe-no-fsync",
            "--listen-client-urls",
            &url,
            "--advertise-client-urls",
            &url,
            "--listen-peer-urls",
            &peers,
        ]);
        let data = TempDir::new_in(scratch("etcd")).unwrap();
        Arc::new(Self { _process: Process::spawn("etcd", etcd.arg("--data-dir").arg(data.path())), _data: data, url })
    }
}

/// Dereferences to a client that is in `system:masters`. Each cluster has its own CA, tokens and issuer, so that a
/// credential which strays to another one fails.
pub struct Cluster {
    pub ca: Ca,
    pub admin_token: String,
    /// The identity with which this API server fronts an APIService.
    pub front_proxy_ca: Ca,
    pub issuer: String,
    /// Signs ServiceAccount tokens, with ES256.
    pub account_key: Vec<u8>,
    pub process: Process,
    admin: Client,
    files: PathBuf,
    program: PathBuf,
    command: Vec<String>,
    _etcd: Arc<Etcd>,
}

impl Cluster {
    /// `flags` replace the usual ones of their names. In them, `$files` is the directory that holds `ca.crt`.
    pub async fn start(name: &str, etcd: &Arc<Etcd>, flags: &[&str]) -> Self {
        Self::start_program(&tool("kube-apiserver"), name, etcd, flags).await
    }

    /// The same, with another version of kube-apiserver.
    pub async fn start_program(program: &Path, name: &str, etcd: &Arc<Etcd>, flags: &[&str]) -> Self {
        let (name, port) = (unique(name), free_port());
        let (directory, ca, front_proxy_ca) = (scratch(&name), Ca::new(&name), Ca::new("front proxy"));
        ca.0.write(&directory, "ca");
        ca.server(&["127.0.0.1", "localhost", "api.internal", "10.96.0.1"]).write(&directory, "serving");
        front_proxy_ca.0.write(&directory, "front-proxy-ca");
        front_proxy_ca.client("front-proxy", "-").write(&directory, "front-proxy");
        let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let admin_token = format!("admin-{}", crate::base64(&signing_key.der_bytes()[1..19]));
        std::fs::write(directory.join("accounts.key"), signing_key.serialize_pem()).unwrap();
        std::fs::write(directory.join("accounts.pub"), signing_key.public_key_pem()).unwrap();
        std::fs::write(directory.join("tokens"), format!("{admin_token},admin,1,\"system:masters,fleet-admins\"\n"))
            .unwrap();

        let (etcd_url, files) = (&etcd.url, directory.display());
        let standard = format!(
            "--etcd-servers={etcd_url} --etcd-prefix=/{name} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
             --secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16
             --tls-cert-file={files}/serving.crt --tls-private-key-file={files}/serving.key
             --client-ca-file={files}/ca.crt --token-auth-file={files}/tokens --authorization-mode=Node,RBAC
             --service-account-issuer=https://{name}.invalid --service-account-key-file={files}/accounts.pub
             --service-account-signing-key-file={files}/accounts.key --disable-admission-plugins=ServiceAccount
             --kubelet-preferred-address-types=InternalIP
             --requestheader-client-ca-file={files}/front-proxy-ca.crt --requestheader-allowed-names=front-proxy
             --requestheader-username-headers=X-Remote-User,X-Custom-User --requestheader-group-headers=X-Remote-Group
             --requestheader-extra-headers-prefix=X-Remote-Extra-,X-Custom-Extra-
             --proxy-client-cert-file={files}/front-proxy.crt --proxy-client-key-file={files}/front-proxy.key"
        );
        let command: Vec<String> = standard
            .split_whitespace()
            .filter(|usual| flags.iter().all(|flag| flag.split('=').next() != usual.split('=').next()))
            .chain(flags.iter().copied())
            .map(|flag| flag.replace("$files", &files.to_string()))
            .collect();
        let admin = Client::new(port, ca.pem()).with_token(&admin_token);
        Self {
            process: run(program, &command, &admin).await,
            ca,
            admin_token,
            front_proxy_ca,
            issuer: format!("https://{name}.invalid"),
            account_key: signing_key.der_bytes().to_vec(),
            admin,
            files: directory,
            program: program.to_owned(),
            command,
            _etcd: etcd.clone(),
        }
    }

    /// Starts the API server again after it was killed.
    pub async fn restart(&mut self) {
        self.process.exited().await;
        self.process = run(&self.program, &self.command, &self.admin).await;
    }

    /// Applies YAML, and waits until any CRDs in it are served.
    pub async fn apply(&self, yaml: &str) {
        let kubectl = self.kubectl("default");
        let applied = kubectl.run_with_input("apply --server-side -o name -f -", yaml).await.stdout();
        for crd in applied.lines().filter(|name| name.starts_with("customresourcedefinition")) {
            let wait = format!("wait --for=condition=Established {crd}");
            eventually(crd, async || kubectl.run(&wait).await.succeeded()).await;
        }
    }

    /// Installs another project's CRD: the published one in `FLAGSHIP_TEST_CRDS/FILE.yaml` if that is set, and otherwise
    /// one with no schema. `kind` is such as `argoproj.io/v1alpha1/Application`.
    pub async fn install_crd(&self, file: &str, kind: &str, scope: &str, has_status: bool) {
        if let Some(directory) = std::env::var_os("FLAGSHIP_TEST_CRDS") {
            return self
                .apply(&std::fs::read_to_string(Path::new(&directory).join(format!("{file}.yaml"))).unwrap())
                .await;
        }
        self.install_schemaless_crd(kind, scope, has_status).await;
    }

    pub async fn install_schemaless_crd(&self, kind: &str, scope: &str, has_status: bool) {
        let [group, versions, kind] = kind.split('/').collect::<Vec<_>>()[..] else { panic!("{kind} is not a kind") };
        let plural = format!("{}s", kind.to_lowercase());
        let version = |(index, version)| {
            json!({
                "name": version, "served": true, "storage": index == 0,
                "subresources": if has_status { json!({"status": {}}) } else { json!({}) },
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            })
        };
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": scope, "names": {"plural": plural, "kind": kind}, "versions": versions.split(',').enumerate().map(version).collect::<Value>()},
        });
        self.apply(&crd.to_string()).await;
    }

    /// Installs what a member needs, lets `fleet-admins` do anything, and returns the token for the hub to hold.
    pub async fn prepare_as_member(&self) -> String {
        self.apply(include_str!("../../../manifests/member/rbac.yaml")).await;
        self.bind(None, "cluster-admin", "Group", "fleet-admins").await;
        self.token("flagship-system", "flagship-hub", 86_400).await
    }

    /// Installs the CRDs and the daemon's RBAC, and returns the daemon's token.
    pub async fn prepare_as_hub(&self, flagship: &Path) -> String {
        self.apply(&String::from_utf8(Command::new(flagship).arg("crds").output().unwrap().stdout).unwrap()).await;
        self.apply(include_str!("../../../manifests/base/rbac.yaml")).await;
        self.token("flagship-system", "flagship", 86_400).await
    }

    /// On a hub: adds a MemberCluster and its Secret.
    pub async fn register(&self, namespace: &str, metadata: Value, server: &Client, token: &str) {
        let name = &metadata["name"];
        let secret =
            json!({"metadata": {"name": name}, "stringData": {"token": format!("{token}\n"), "ca.crt": server.ca}});
        self.create(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret).await;
        let spec = json!({"server": server.url(), "secretRef": {"name": name}});
        let member =
            json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": metadata, "spec": spec});
        self.create("/apis/flagship.dev/v1alpha1/memberclusters", &member).await;
    }

    /// Waits for an Event about an object that has `text` in its reason or message, and returns both.
    pub async fn event(&self, namespace: &str, name: &str, text: &str) -> String {
        let lines = |events: &Value| -> Vec<String> {
            events["items"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| format!("{}: {}", it["reason"].as_str().unwrap(), it["message"].as_str().unwrap()))
                .collect()
        };
        let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}");
        let events = self.until(&path, |events| lines(events).iter().any(|line| line.contains(text))).await;
        lines(&events).into_iter().find(|line| line.contains(text)).unwrap()
    }

    /// The real controller-manager, with only these controllers.
    pub fn run_controllers(&self, controllers: &str) -> Process {
        self.run_controllers_on(self, controllers)
    }

    /// The same, with `server` in place of this cluster.
    pub fn run_controllers_on(&self, server: &Client, controllers: &str) -> Process {
        let (kubectl, mut command) = (server.kubectl("default"), Command::new(tool("kube-controller-manager")));
        let (certificate, key) = self.ca.0.write(&kubectl.home, "ca");
        command
            .args(["--secure-port=0", "--leader-elect=false", "--controllers", controllers, "--kubeconfig"])
            .arg(kubectl.kubeconfig);
        command.arg("--root-ca-file").arg(&certificate);
        command.arg("--service-account-private-key-file").arg(self.files.join("accounts.key"));
        Process::spawn(
            "kube-controller-manager",
            command.arg("--cluster-signing-cert-file").arg(certificate).arg("--cluster-signing-key-file").arg(key),
        )
    }

    pub async fn create_namespace(&self, name: &str) {
        self.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await;
    }

    pub async fn token(&self, namespace: &str, account: &str, seconds: u32) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let issued = self.create(&path, &json!({"spec": {"expirationSeconds": seconds}})).await;
        issued["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Binds a ClusterRole to a `User` or `Group`, and returns the binding's path.
    pub async fn bind(&self, namespace: Option<&str>, role: &str, kind: &str, subject: &str) -> String {
        let path = match namespace {
            Some(namespace) => format!("{RBAC}/namespaces/{namespace}/rolebindings"),
            None => format!("{RBAC}/clusterrolebindings"),
        };
        let (name, role) = (unique("binding"), json!({"kind": "ClusterRole", "name": role}));
        self.create(
            &path,
            &json!({"metadata": {"name": name}, "roleRef": role, "subjects": [{"kind": kind, "name": subject}]}),
        )
        .await;
        // The authorizer reads from a cache, which a list at any version has to catch up with as well.
        let cached = format!("{path}/{name}?resourceVersion=0");
        eventually("the binding", async || expect(self.get(&cached).await.code == 200, "missing")).await;
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        format!("{path}/{name}")
    }

    /// Gives a user one RBAC rule, and returns the binding's path.
    pub async fn allow(&self, namespace: Option<&str>, user: &str, rule: Value) -> String {
        let role = unique("role");
        self.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": {"name": role}, "rules": [rule]})).await;
        self.bind(namespace, &role, "User", user).await
    }
}

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

impl Deref for Cluster {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.admin
    }
}

async fn run(program: &Path, flags: &[String], admin: &Client) -> Process {
    let process = Process::spawn("kube-apiserver", Command::new(program).args(flags));
    for path in [
        "/readyz",
        "/api/v1/namespaces/default",
        "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication",
    ] {
        eventually("an API server", async || {
            assert_eq!(process.exit_status(), None, "kube-apiserver exited");
            admin.try_send("GET", path, "").await.and_then(|reply| expect(reply.code == 200, reply))
        })
        .await;
    }
    process
}

/// kubectl, or another client, with a home directory of its own.
pub struct Kubectl {
    pub home: PathBuf,
    pub kubeconfig: PathBuf,
}

impl Kubectl {
    pub fn new(kubeconfig: &Value) -> Self {
        let home = scratch("home");
        std::fs::write(home.join("kubeconfig"), format!("{kubeconfig:#}")).unwrap();
        Self { kubeconfig: home.join("kubeconfig"), home }
    }

    /// With a context for each client, all in `namespace`. The first is the current one.
    pub fn with_contexts(contexts: &[(&str, &Client)], namespace: &str) -> Self {
        let mut kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "current-context": contexts[0].0});
        for (section, field) in [("clusters", "cluster"), ("users", "user"), ("contexts", "context")] {
            let entry = |&(name, client): &(&str, &Client)| {
                let own = if field == "context" {
                    json!({"cluster": name, "user": name, "namespace": namespace})
                } else {
                    client.kubeconfig()[section][0][field].take()
                };
                json!({"name": name, field: own})
            };
            kubeconfig[section] = contexts.iter().map(entry).collect();
        }
        Self::new(&kubeconfig)
    }

    /// `arguments` are for a shell, so they may have quotes. The command runs in the home directory.
    pub fn command(&self, program: impl AsRef<Path>, arguments: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec \"$0\" {arguments}")]).arg(program.as_ref()).current_dir(&self.home);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", &self.home).env("TMPDIR", &self.home).env("KUBECONFIG", &self.kubeconfig);
        command
    }

    pub async fn run(&self, arguments: &str) -> Output {
        self.run_with_input(arguments, "").await
    }

    pub async fn run_with_input(&self, arguments: &str, input: &str) -> Output {
        Output::of(self.command(tool("kubectl"), arguments), input).await
    }

    pub fn spawn(&self, arguments: &str) -> Process {
        Process::spawn("kubectl", &mut self.command(tool("kubectl"), arguments))
    }
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Output {
    pub async fn of(command: Command, input: &str) -> Self {
        let (description, mut command) = (format!("{command:?}"), tokio::process::Command::from(command));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.take().unwrap();
        // The program may exit without reading.
        let feed = async move { drop(stdin.write_all(input.as_bytes()).await) };
        let finished = timeout(PATIENCE, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
        let output = finished.unwrap_or_else(|_| panic!("{description} did not finish")).unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
    }

    pub fn succeeded(&self) -> Result<(), String> {
        expect(self.code == Some(0), self)
    }

    /// What a successful command printed.
    #[track_caller]
    pub fn stdout(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.out
    }

    /// What a failed command complained of.
    #[track_caller]
    pub fn complaint(self) -> String {
        assert_ne!(self.code, Some(0), "{self:?}");
        self.err
    }
}
