//! The components of one real Argo CD, as processes beside its cluster's API server.

use std::{os::unix::fs::PermissionsExt, process::Command, time::Duration};

use testbed::{
    Cluster, Kubectl, Output, Process, argocd, eventually, free_port,
    redis::{PASSWORD, Redis},
    tool,
};

use crate::peers;

/// About one `argocd app sync` in a hundred returns only at the next periodic reconciliation, also without flagship.
pub const QUICK_RESYNC: Duration = Duration::from_secs(20);

pub struct ArgoCd {
    pub redis: Redis,
    kubectl: Kubectl,
    repo_server_port: u16,
    pub server_port: u16,
    processes: Vec<Process>,
}

impl ArgoCd {
    /// Installs the CRDs and settings, and starts what every installation has: Redis and a repo server.
    pub async fn start(cluster: &Cluster) -> Self {
        argocd::install_crds(cluster).await;
        cluster.install_crd("argocd-applicationset", "argoproj.io/v1alpha1/ApplicationSet", "Namespaced", true).await;
        let labels = "labels: {app.kubernetes.io/part-of: argocd}";
        let settings = format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: argocd-cm, namespace: argocd, {labels}}}, \
              data: {{exec.enabled: 'true'}}}}\n---\n\
             {{apiVersion: v1, kind: Secret, metadata: {{name: argocd-secret, namespace: argocd, {labels}}}, \
              stringData: {{server.secretkey: for-tests}}}}\n---\n\
             {{apiVersion: v1, kind: Secret, metadata: {{name: argocd-redis, namespace: argocd}}, \
              stringData: {{auth: {PASSWORD}}}}}"
        );
        cluster.apply(&settings).await;

        let kubectl = cluster.kubectl("argocd");
        let wrapper = kubectl.home.join("git-verify-wrapper.sh");
        std::fs::write(&wrapper, "#!/bin/sh\n").unwrap();
        std::fs::set_permissions(wrapper, std::fs::Permissions::from_mode(0o755)).unwrap();
        let (repo_server_port, server_port) = (free_port(), free_port());
        let mut it =
            Self { redis: Redis::start().await, kubectl, repo_server_port, server_port, processes: Vec::new() };
        it.collect_garbage_in(cluster);
        let flags =
            format!("--port {repo_server_port} --metrics-port {} --disable-tls --client-ca-path=''", free_port());
        it.run("repo-server", &format!("{flags} --redis 127.0.0.1:{}", it.redis.port));
        let is_listening = async || tokio::net::TcpStream::connect(("127.0.0.1", repo_server_port)).await;
        eventually("Argo CD's repo server", async || is_listening().await.map_err(|error| error.to_string())).await;
        it
    }

    /// Starts the garbage collector, which pruning needs in every cluster that it deploys to.
    pub fn collect_garbage_in(&mut self, cluster: &Cluster) {
        self.processes.push(cluster.run_controllers("garbagecollector"));
    }

    /// Starts the application controller, which looks at every Application again after `resync`.
    pub fn run_controller(&mut self, resync: Duration) {
        let flags = format!("--metrics-port {} --redis 127.0.0.1:{}", free_port(), self.redis.port);
        let flags = format!("{flags} --app-resync {} --app-resync-jitter 0", resync.as_secs());
        self.run("application-controller", &format!("{flags} {}", self.repo_server_flags("repo-server")));
    }

    pub fn run_set_controller(&mut self) {
        let ports = ["metrics", "probe", "webhook"].map(|name| format!("--{name}-addr :{}", free_port())).join(" ");
        let repo_server = self.repo_server_flags("argocd-repo-server");
        self.run("applicationset-controller", &format!("{ports} {repo_server} --enable-progressive-syncs"));
    }

    /// Starts the API server, with its Redis on `redis_port`.
    pub async fn run_server(&mut self, redis_port: u16) {
        let ports =
            format!("--port {} --metrics-port {} --redis 127.0.0.1:{redis_port}", self.server_port, free_port());
        let repo_server = self.repo_server_flags("repo-server");
        self.run("server", &format!("{ports} {repo_server} --insecure --disable-auth --application-namespaces east"));
        eventually("Argo CD's API server", async || self.cli("proj get default").await.succeeded()).await;
    }

    /// Runs the CLI. `arguments` are for a shell.
    pub async fn cli(&self, arguments: &str) -> Output {
        let mut command = self.command("argocd", arguments);
        command.envs(self.cli_variables());
        Output::of(command, "").await
    }

    /// What stands for a login with the CLI.
    pub fn cli_variables(&self) -> [(&'static str, String); 2] {
        [("ARGOCD_SERVER", format!("127.0.0.1:{}", self.server_port)), ("ARGOCD_OPTS", "--plaintext".to_owned())]
    }

    fn repo_server_flags(&self, name: &str) -> String {
        format!("--{name} 127.0.0.1:{} --repo-server-plaintext", self.repo_server_port)
    }

    fn run(&mut self, component: &str, flags: &str) {
        let name = format!("argocd-{component}");
        self.processes.push(Process::spawn(&name, &mut self.command(&name, &format!("{flags} --loglevel warn"))));
    }

    fn command(&self, name: &str, arguments: &str) -> Command {
        let program = peers().join("argocd");
        let home = &self.kubectl.home;
        // git asks `argocd` for passwords.
        let first = [home.clone(), peers(), tool("helm").parent().unwrap().to_owned()];
        let inherited = std::env::var_os("PATH").unwrap();
        let path = std::env::join_paths(first.into_iter().chain(std::env::split_paths(&inherited))).unwrap();
        let mut command = self.kubectl.command(program, arguments);
        command.env("PATH", path).env("TMPDIR", home).env("ARGOCD_ASK_PASS_SOCK", home.join("askpass"));
        command.envs([
            ("ARGOCD_BINARY_NAME", name),
            ("ARGOCD_FAKE_IN_CLUSTER", "true"),
            ("ARGOCD_GPG_ENABLED", "false"),
            ("ARGOCD_SYNC_WAVE_DELAY", "0"),
            ("REDIS_PASSWORD", PASSWORD),
        ]);
        command
    }
}
