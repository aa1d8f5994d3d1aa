//! The flagship binary, running.

use std::{ops::Deref, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{Client, Cluster, Kubectl, Process, eventually, expect, free_port};

pub struct Daemon {
    pub proxy_port: u16,
    pub admin_port: u16,
    namespace: String,
    command: Command,
    process: Process,
}

impl Daemon {
    /// `hub` is how the daemon reaches the hub, and `settings` are `key=value` pairs, or `VARIABLE=value`. Does not wait for readiness.
    pub fn spawn(binary: &Path, hub: &Client, namespace: &str, settings: &[impl AsRef<str>]) -> Self {
        let (proxy_port, admin_port) = (free_port(), free_port());
        let Kubectl { home, kubeconfig } = hub.kubectl(namespace);
        let config = format!(
            "hub: {{kubeconfig: {kubeconfig:?}, namespace: {namespace}}}\n\
             admin: {{listen: '127.0.0.1:{admin_port}'}}\n\
             proxy: {{listen: '127.0.0.1:{proxy_port}'}}\n"
        );
        Self {
            proxy_port,
            namespace: namespace.to_owned(),
            ..Self::run(binary, "serve", &home, &config, admin_port, settings)
        }
    }

    /// `flagship agent`, in the cluster that `member` reaches.
    pub fn agent(binary: &Path, member: &Client, settings: &[impl AsRef<str>]) -> Self {
        let (Kubectl { home, kubeconfig }, admin_port) = (member.kubectl("default"), free_port());
        let config = format!("{{kubeconfig: {kubeconfig:?}, admin: {{listen: '127.0.0.1:{admin_port}'}}}}");
        Self::run(binary, "agent", &home, &config, admin_port, settings)
    }

    fn run(
        binary: &Path,
        verb: &str,
        home: &Path,
        config: &str,
        admin_port: u16,
        settings: &[impl AsRef<str>],
    ) -> Self {
        std::fs::write(home.join("flagship.yaml"), config).unwrap();
        let mut command = Command::new(binary);
        command.env_clear().args([verb, "--config"]).arg(home.join("flagship.yaml"));
        for setting in settings.iter().map(AsRef::as_ref) {
            match setting.split_once('=') {
                Some((name, value)) if name == name.to_uppercase() => command.env(name, value),
                _ => command.args(["--set", setting]),
            };
        }
        Self {
            proxy_port: 0,
            admin_port,
            namespace: String::new(),
            process: Process::spawn("flagship", &mut command),
            command,
        }
    }

    /// Kills the process, if it still runs, and starts it again on the same ports.
    pub async fn restart(&mut self) {
        if self.exit_status().is_none() {
            self.signal("KILL");
        }
        self.exited().await;
        self.process = Process::spawn("flagship", &mut self.command);
        self.ready().await;
    }

    pub async fn ready(&self) {
        eventually("flagship to be ready", async || {
            assert_eq!(self.exit_status(), None, "flagship exited");
            self.admin("/readyz", "").await.and_then(|reply| expect(reply.0 == 200, reply))
        })
        .await;
    }

    /// The status and body of a GET on the admin port. `headers` are whole lines.
    pub async fn admin(&self, path: &str, headers: &str) -> Result<(u16, String), String> {
        admin(self.admin_port, path, headers).await
    }

    /// The value of a series, given with its labels.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let (_, text) = self.admin("/metrics", "").await.unwrap();
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Waits until a series has this value, or with `None` is gone.
    pub async fn until_metric(&self, series: &str, wanted: Option<f64>) {
        eventually(series, async || {
            let value = self.metric(series).await;
            expect(value == wanted, value)
        })
        .await;
    }

    /// Waits until a counter has grown by at least `amount`. One that is not served yet counts as zero.
    pub async fn until_counted(&self, series: &str, amount: f64) {
        let wanted = self.metric(series).await.unwrap_or_default() + amount;
        eventually(series, async || {
            let value = self.metric(series).await.unwrap_or_default();
            expect(value >= wanted, value)
        })
        .await;
    }

    /// Waits until a metric has this many series.
    pub async fn until_series(&self, metric: &str, wanted: usize) {
        eventually(metric, async || {
            let count = self.admin("/metrics", "").await?.1.matches(&format!("\n{metric}{{")).count();
            expect(count == wanted, count)
        })
        .await;
    }

    /// A client for the proxy that trusts the daemon's own CA and is the hub's admin.
    pub async fn client(&self, hub: &Cluster) -> Client {
        let secret = hub.get(&format!("/api/v1/namespaces/{}/secrets/flagship-proxy-ca", self.namespace)).await.ok();
        let ca = BASE64_STANDARD.decode(secret["data"]["ca.crt"].as_str().unwrap()).unwrap();
        Client::new(self.proxy_port, &String::from_utf8(ca).unwrap()).with_token(&hub.admin_token)
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

pub async fn admin(port: u16, path: &str, headers: &str) -> Result<(u16, String), String> {
    let mut reply = String::new();
    let exchange = async {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes()).await?;
        socket.read_to_string(&mut reply).await
    };
    exchange.await.map_err(|error| error.to_string())?;
    let (head, body) = reply.split_once("\r\n\r\n").ok_or("no reply")?;
    Ok((head[9..12].parse().unwrap(), body.to_owned()))
}
