//! Repositories behind git's own smart HTTP. Those whose name begins with `private` need a password.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;
use testbed::{FakeReply, FakeServer, Output, base64, scratch};
use tokio::io::AsyncWriteExt;

pub const LOGIN: &str = "--username reader --password letmein";

pub struct GitServer {
    root: PathBuf,
    server: FakeServer,
}

impl GitServer {
    pub async fn start() -> Self {
        let root = scratch("git");
        let served = root.clone();
        let answer = move |head: http::request::Parts, body: bytes::Bytes| {
            let root = served.clone();
            async move {
                let name = head.uri.path().split('/').nth(1).unwrap_or_default();
                let login = format!("Basic {}", base64("reader:letmein"));
                if name.starts_with("private") && head.headers.get("authorization").is_none_or(|given| *given != login)
                {
                    return FakeReply::new(401, "").with_header("www-authenticate", "Basic realm=git");
                }
                let (kind, start, flags): (_, &[u8], &[&str]) = match head.method.as_str() {
                    "GET" => ("advertisement", b"001e# service=git-upload-pack\n0000", &["--advertise-refs"]),
                    _ => ("result", b"", &[]),
                };
                let reply = [start, &upload_pack(&root.join(name), flags, &body).await].concat();
                FakeReply::new(200, reply).with_header("content-type", &format!("application/x-git-upload-pack-{kind}"))
            }
        };
        Self { root, server: FakeServer::start(None, answer).await }
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://127.0.0.1:{}/{name}", self.server.client.port)
    }

    pub fn directory(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Makes a repository hold exactly these ConfigMaps, each written `NAME=VALUE[,ANNOTATION=VALUE]...`, and returns
    /// its URL. The annotations are Argo CD's.
    pub async fn commit(&self, name: &str, config_maps: &str) -> String {
        let file = |text: &str| {
            let mut pairs = text.split(',').map(|pair| pair.split_once('=').unwrap());
            let (name, value) = pairs.next().unwrap();
            let annotations: serde_json::Value =
                pairs.map(|(key, value)| (format!("argocd.argoproj.io/{key}"), value)).collect();
            let metadata = json!({"name": name, "annotations": annotations});
            let object =
                json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": value}});
            (format!("{name}.json"), object.to_string())
        };
        self.commit_files(name, config_maps.split_whitespace().map(file).collect()).await
    }

    pub async fn commit_files(&self, name: &str, files: Vec<(String, String)>) -> String {
        let directory = self.directory(name);
        shell(&self.root, &format!("git init -q -b main {name} && rm -rf {name}/*")).await;
        for (path, text) in files {
            std::fs::create_dir_all(directory.join(&path).parent().unwrap()).unwrap();
            std::fs::write(directory.join(path), text).unwrap();
        }
        shell(
            &directory,
            "git add -A && git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m change",
        )
        .await;
        self.url(name)
    }
}

async fn shell(directory: &Path, script: &str) {
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(directory).env("GIT_CONFIG_GLOBAL", "/dev/null");
    Output::of(command, "").await.stdout();
}

async fn upload_pack(repository: &Path, flags: &[&str], input: &[u8]) -> Vec<u8> {
    let mut git = tokio::process::Command::new("git");
    git.args(["upload-pack", "--stateless-rpc"]).args(flags).arg(repository);
    let mut child = git.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).await.unwrap();
    child.wait_with_output().await.unwrap().stdout
}
