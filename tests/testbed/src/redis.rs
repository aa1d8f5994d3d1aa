//! A real redis-server, and a client that shows replies as they are on the wire.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{PATIENCE, Process, free_port, scratch};

pub const PASSWORD: &str = "a-redis-password";

pub struct Redis {
    pub port: u16,
    password_file: PathBuf,
    _process: Process,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with(|port| format!("--port {port} --requirepass {PASSWORD}")).await
    }

    /// One that takes only TLS, and only the user `argo`. `files` has `serving.crt` and `serving.key`.
    pub async fn start_secured(files: &Path) -> Self {
        let tls = format!("--tls-cert-file {0}/serving.crt --tls-key-file {0}/serving.key", files.display());
        let users = format!("--user default off --user argo on >{PASSWORD} ~* &* +@all");
        Self::start_with(|port| format!("--port 0 --tls-port {port} --tls-auth-clients no {tls} {users}")).await
    }

    async fn start_with(flags: impl FnOnce(u16) -> String) -> Self {
        let (port, directory, mut command) = (free_port(), scratch("redis"), Command::new("redis-server"));
        std::fs::write(directory.join("password"), format!("{PASSWORD}\n")).unwrap();
        command.args(["--bind", "127.0.0.1", "--save", ""]).args(flags(port).split(' '));
        let process = Process::spawn("redis-server", command.current_dir(&directory));
        process.logged("Ready to accept connections").await;
        Self { port, password_file: directory.join("password"), _process: process }
    }

    /// For the config section of this name.
    pub fn setting(&self, section: &str) -> String {
        format!("{section}={{address: '127.0.0.1:{}', password_file: {:?}}}", self.port, self.password_file)
    }

    /// Runs redis-cli, and returns what it prints, through a shell pipe if `rest` has one.
    pub async fn cli(&self, rest: &str) -> String {
        cli(self.port, rest).await
    }
}

/// Like [`Redis::cli`], for whatever listens on `port`.
pub async fn cli(port: u16, rest: &str) -> String {
    let mut shell = Command::new("sh");
    shell.env("REDISCLI_AUTH", PASSWORD).args(["-c", &format!("redis-cli -p {port} {rest}")]);
    crate::Output::of(shell, "").await.stdout()
}

pub struct Wire(TcpStream);

impl Wire {
    pub async fn connect(port: u16) -> Self {
        Self(TcpStream::connect(("127.0.0.1", port)).await.unwrap())
    }

    /// Sends commands all at once. Words are separated by spaces.
    pub async fn send(&mut self, commands: &[&str]) {
        let encode = |command: &&str| {
            let words: Vec<String> = command.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
            format!("*{}\r\n{}", words.len(), words.concat())
        };
        self.0.write_all(commands.iter().map(encode).collect::<String>().as_bytes()).await.unwrap();
    }

    /// Everything up to and including `end`.
    pub async fn until(&mut self, end: &str) -> String {
        let mut seen = String::new();
        while !seen.ends_with(end) {
            let byte = timeout(PATIENCE, self.0.read_u8()).await.ok().and_then(Result::ok);
            seen.push(byte.unwrap_or_else(|| panic!("{end:?} did not follow {seen:?}")).into());
        }
        seen
    }
}
