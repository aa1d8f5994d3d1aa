//! Kubeconfigs, with kubectl as the oracle.

mod differential;
mod joining;
mod logins;
mod providers;
mod reported;

use std::{path::PathBuf, process::Command};

use serde_json::{Value, json};
use testbed::{Cluster, Etcd, Kubectl, Output, Process, Relay, base64, eventually, expect, free_port, scratch, tool};
use tokio::sync::OnceCell;

use crate::world::flagship;

const EXEC_V1: &str = "client.authentication.k8s.io/v1";
const WHO_AM_I: &str = "create --raw /apis/authentication.k8s.io/v1/selfsubjectreviews -f review.json";

/// Makes the certificates and keys that only openssl will. Each client is an admin, and is named after its files.
const PKI: &str = r#"
    issue() { name=$1; shift; openssl req -new -key $name.key -subj /O=system:masters/CN=$name |
        openssl x509 -req -CA ca.crt -CAkey ca.key -days 2 -out $name.crt "$@"; }
    echo extendedKeyUsage=clientAuth >client.ext
    openssl genrsa -traditional -out rsa.key 2048; issue rsa -extfile client.ext
    sed 's/RSA PRIVATE/PRIVATE/' rsa.key >mislabelled.key
    openssl pkcs8 -topk8 -nocrypt -in rsa.key -out pkcs8.key
    openssl pkcs8 -topk8 -passout pass:x -in rsa.key -out encrypted.key
    openssl genrsa -out weak.key 1024; issue weak -extfile client.ext
    openssl ecparam -genkey -name secp384r1 -out p384.key; issue p384 -extfile client.ext
    openssl ecparam -genkey -name secp521r1 -out p521.key; issue p521 -extfile client.ext
    openssl genpkey -algorithm ed25519 -out ed25519.key; issue ed25519 -extfile client.ext
    cp rsa.key v1.key; issue v1
    echo basicConstraints=CA:TRUE >ca.ext; cp rsa.key authority.key; issue authority -extfile ca.ext
    cat rsa.crt rsa.key >both.pem
"#;

/// An API server that is a hub too, with many ways to it.
pub struct Lab {
    cluster: Cluster,
    files: PathBuf,
    /// The port of a real `kubectl proxy`.
    plain_port: u16,
    _kubectl_proxy: Process,
}

async fn lab() -> &'static Lab {
    static LAB: OnceCell<Lab> = OnceCell::const_new();
    LAB.get_or_init(Lab::start).await
}

impl Lab {
    async fn start() -> Self {
        let files = scratch("lab");
        let shell = async |script: &str| {
            let mut command = Command::new("sh");
            command.args(["-ec", script]).current_dir(&files);
            Output::of(command, "").await.stdout();
        };
        // As Teleport's local proxy has: self-signed, and marked as a CA.
        shell(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout self.key -out self.crt -days 2 -subj /CN=self \
             -addext subjectAltName=DNS:self.test -addext basicConstraints=critical,CA:TRUE",
        )
        .await;
        let sni = format!("--tls-sni-cert-key={0}/self.crt,{0}/self.key", files.display());
        let cluster = Cluster::start("lab", &Etcd::start(), &[&sni]).await;
        cluster.ca.0.write(&files, "ca");
        shell(PKI).await;
        cluster.prepare_as_hub(flagship()).await;
        for name in ["filed", "plugged", "refreshed"] {
            cluster.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": name}})).await;
            cluster.bind(None, "cluster-admin", "User", &format!("system:serviceaccount:default:{name}")).await;
            std::fs::write(files.join(name), cluster.token("default", name, 7200).await + "\n").unwrap();
        }
        let plain_port = free_port();
        let kubectl_proxy = cluster.kubectl("default").spawn(&format!("proxy --port {plain_port} --accept-hosts ."));
        kubectl_proxy.logged("Starting to serve").await;
        Self { cluster, files, plain_port, _kubectl_proxy: kubectl_proxy }
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.files.join(name)).unwrap()
    }

    fn data(&self, name: &str) -> String {
        base64(self.read(name))
    }

    fn certificate(&self, certificate: &str, key: &str) -> Value {
        json!({"client-certificate-data": self.data(certificate), "client-key-data": self.data(key)})
    }

    /// A plugin that runs `script`, in which `$JSON` is a good ExecCredential and `$TOKEN` the token in that.
    fn plugin(&self, script: &str) -> Value {
        let token = self.read("plugged");
        let credential = json!({"apiVersion": EXEC_V1, "kind": "ExecCredential", "status": {"token": token.trim()}});
        let env = json!([{"name": "JSON", "value": credential.to_string()}, {"name": "TOKEN", "value": token.trim()}]);
        json!({"apiVersion": EXEC_V1, "command": "sh", "args": ["-ec", script], "env": env, "interactiveMode": "Never"})
    }

    /// The plainest kubeconfig for it, with no credential yet.
    fn case(&self) -> Case {
        Case {
            cluster: json!({"server": self.cluster.url(), "certificate-authority-data": self.data("ca.crt")}),
            user: json!({}),
            variables: Vec::new(),
            encode: String::into_bytes,
        }
    }

    fn admin_case(&self) -> Case {
        self.case().user(json!({"token": self.cluster.admin_token}))
    }

    #[track_caller]
    fn assert_discreet(&self, output: &Output) {
        let secrets =
            [self.cluster.admin_token.clone(), self.read("plugged"), self.read("filed"), self.read("refreshed")];
        let is_quoted = |secret: &String| output.err.contains(secret.trim());
        assert!(!secrets.iter().any(is_quoted) && !output.err.contains("panicked"), "{output:?}");
    }
}

/// One kubeconfig, and the environment in which it is used.
#[derive(Clone, Debug)]
struct Case {
    cluster: Value,
    user: Value,
    variables: Vec<(&'static str, String)>,
    encode: fn(String) -> Vec<u8>,
}

fn overlay(mut fields: Value, more: Value) -> Value {
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

impl Case {
    fn cluster(self, fields: Value) -> Self {
        Self { cluster: overlay(self.cluster, fields), ..self }
    }

    fn user(self, fields: Value) -> Self {
        Self { user: overlay(self.user, fields), ..self }
    }

    fn variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    fn encoded(self, encode: fn(String) -> Vec<u8>) -> Self {
        Self { encode, ..self }
    }

    /// Writes it in a new home directory, in which the lab's files are under `lab/`.
    fn write(&self, lab: &Lab) -> Home {
        let kubectl = Kubectl::new(&Value::Null);
        let text = format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: lab\nclusters:\n- name: lab\n  cluster: {}\nusers:\n- name: lab\n  user: {}\n\
             contexts:\n- name: lab\n  context: {{cluster: lab, user: lab}}\n",
            self.cluster, self.user
        );
        std::fs::write(&kubectl.kubeconfig, (self.encode)(text)).unwrap();
        std::os::unix::fs::symlink(&lab.files, kubectl.home.join("lab")).unwrap();
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        std::fs::write(kubectl.home.join("review.json"), review.to_string()).unwrap();
        Home { kubectl, variables: self.variables.clone() }
    }
}

struct Home {
    kubectl: Kubectl,
    variables: Vec<(&'static str, String)>,
}

impl Home {
    fn command(&self, program: &std::path::Path, arguments: &str) -> Command {
        let mut command = self.kubectl.command(program, arguments);
        command.envs(self.variables.clone());
        command
    }

    async fn flagship(&self, arguments: &str) -> Output {
        Output::of(self.command(flagship(), arguments), "").await
    }

    async fn ask_kubectl(&self) -> Output {
        Output::of(self.command(&tool("kubectl"), WHO_AM_I), "").await
    }

    async fn ask_local(&self) -> Output {
        self.flagship(&format!("local -- {} --context lab {WHO_AM_I}", tool("kubectl").display())).await
    }

    /// Whether a daemon with this as `hub.kubeconfig` becomes ready, or else how it ends.
    async fn serve(&self) -> Output {
        let port = free_port();
        let settings = format!(
            "hub.kubeconfig=kubeconfig --set admin.listen=127.0.0.1:{port} --set proxy.enabled=false --set hub.selector=none"
        );
        let daemon = Process::spawn("flagship", &mut self.command(flagship(), &format!("serve --set {settings}")));
        let is_ready = eventually("the daemon to be ready or to give up", async || {
            let is_ready = testbed::admin(port, "/readyz", "").await.is_ok_and(|(code, _)| code == 200);
            let has_failed = daemon.exit_status().is_some() || daemon.log().contains("exec plugin");
            expect(is_ready || has_failed, daemon.log()).map(|()| is_ready)
        })
        .await;
        Output { code: Some((!is_ready).into()), out: String::new(), err: daemon.log() }
    }
}

/// Whom the server took the caller for, if it answered.
fn username(output: &Output) -> Option<String> {
    let review: Value = serde_json::from_str(&output.out).ok()?;
    Some(review["status"]["userInfo"]["username"].as_str()?.to_owned())
}

fn proxy_url(scheme: &str, proxy: &Relay) -> String {
    format!("{scheme}://user:secret@127.0.0.1:{}", proxy.port)
}

/// An address of the lab that does not count as loopback, and so goes through `HTTPS_PROXY`, though it is this machine.
fn far_address(lab: &Lab) -> Value {
    json!({"server": format!("https://0.0.0.0:{}", lab.cluster.port), "tls-server-name": "localhost"})
}

fn utf16(text: String) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}
