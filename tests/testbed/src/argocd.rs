//! Clusters that have Argo CD's CRDs but not its controllers, and the credentials of a link between two of them.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{Ca, Client, Cluster, free_port, scratch};

pub const PRUNING: &str = "resources-finalizer.argocd.argoproj.io";

pub fn applications(namespace: &str) -> String {
    format!("/apis/argoproj.io/v1alpha1/namespaces/{namespace}/applications")
}

pub fn projects(namespace: &str) -> String {
    format!("/apis/argoproj.io/v1alpha1/namespaces/{namespace}/appprojects")
}

pub fn application(name: &str) -> Value {
    let source = json!({"repoURL": "https://git.example/shop.git?a=<b>&c", "path": name, "targetRevision": "main"});
    json!({
        "apiVersion": "argoproj.io/v1alpha1", "kind": "Application", "metadata": {"name": name},
        "spec": {"project": "default", "source": source, "destination": {"name": "somewhere", "namespace": "shop"}},
    })
}

pub fn project(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject", "metadata": {"name": name}, "spec": spec})
}

/// Adds the namespace `argocd` and the CRDs.
pub async fn install_crds(cluster: &Cluster) {
    tokio::join!(
        cluster.apply("apiVersion: v1\nkind: Namespace\nmetadata: {name: argocd}"),
        cluster.install_crd("argocd-application", "argoproj.io/v1alpha1/Application", "Namespaced", false),
        cluster.install_crd("argocd-appproject", "argoproj.io/v1alpha1/AppProject", "Namespaced", false),
    );
}

pub async fn prepare_hub(hub: &Cluster) {
    install_crds(hub).await;
    hub.apply(include_str!("../../../manifests/components/principal/rbac.yaml")).await;
    hub.apply(include_str!("../../../manifests/components/argocd/rbac.yaml")).await;
}

/// Returns the agent's token.
pub async fn prepare_member(member: &Cluster) -> String {
    install_crds(member).await;
    // The live view's role is left unbound, as it would hide any right that the others lack.
    let live_view =
        include_str!("../../../manifests/agent/components/live-view/rbac.yaml").split_once("---").unwrap().0;
    let all = [
        include_str!("../../../manifests/agent/base/rbac.yaml"),
        include_str!("../../../manifests/agent/components/argocd/rbac.yaml"),
        include_str!("../../../manifests/agent/components/tunnel/rbac.yaml"),
        live_view,
    ];
    member.apply(&all.join("---\n")).await;
    member.token("flagship-system", "flagship-agent", 86_400).await
}

/// A port for a principal, and a CA for both ends.
pub struct Link {
    pub port: u16,
    pub ca: Ca,
    pub directory: PathBuf,
}

impl Default for Link {
    fn default() -> Self {
        let (ca, directory) = (Ca::new("link"), scratch("link"));
        ca.0.write(&directory, "ca");
        ca.server(&["127.0.0.1"]).write(&directory, "serving");
        Self { port: free_port(), ca, directory }
    }
}

impl Link {
    fn files(&self, settings: &[(&str, &str)]) -> Vec<String> {
        settings.iter().map(|(key, file)| format!("{key}={}", self.directory.join(file).display())).collect()
    }

    pub fn principal_settings(&self) -> Vec<String> {
        let files = [
            ("principal.tls.cert_file", "serving.crt"),
            ("principal.tls.key_file", "serving.key"),
            ("principal.tls.client_ca_file", "ca.crt"),
        ];
        [
            self.files(&files),
            vec![
                "principal.enabled=true".into(),
                format!("principal.listen=127.0.0.1:{}", self.port),
                format!("principal.peer_listen=127.0.0.1:{}", free_port()),
            ],
        ]
        .concat()
    }

    /// `port` is the principal's, or that of a relay to it.
    pub fn agent_settings(&self, name: &str, port: u16) -> Vec<String> {
        self.ca.client(name, "agents").write(&self.directory, name);
        let (certificate, key) = (format!("{name}.crt"), format!("{name}.key"));
        let files = [("principal.ca_file", "ca.crt"), ("auth.cert_file", &certificate), ("auth.key_file", &key)];
        [self.files(&files), vec![format!("principal.url=https://127.0.0.1:{port}")]].concat()
    }

    /// Reaches the principal with an agent's certificate.
    pub fn client(&self, name: &str) -> Client {
        Client::new(self.port, self.ca.pem()).with_certificate(self.ca.client(name, "agents"))
    }
}
