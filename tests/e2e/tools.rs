//! `scripts/tools.sh`, against a loopback server that is laid out like the official release sites.

use std::{path::Path, process::Command};

use testbed::{Output, scratch};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

const PUBLISH: &str = r#"
    arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    binaries=kubernetes/v1.34.3/bin/linux/$arch archive=etcd-v3.6.5-linux-$arch
    mkdir -p $binaries etcd/v3.6.5/$archive path
    for name in kube-apiserver kubectl; do
        echo "echo $name" >$binaries/$name
        sha256sum <$binaries/$name | cut -d' ' -f1 >$binaries/$name.sha256
    done
    # A PATH without conda.
    for name in sh curl cut grep gzip tar sha256sum uname mkdir mktemp mv rm chmod; do ln -s "$(command -v $name)" path; done
    cd etcd/v3.6.5
    echo "echo etcd" >$archive/etcd
    tar -czf $archive.tar.gz $archive
    sha256sum $archive.tar.gz >SHA256SUMS
"#;

async fn shell(directory: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(directory);
    Output::of(shell, "").await.stdout()
}

async fn serve_files(root: &Path, listener: TcpListener) -> std::io::Result<()> {
    loop {
        let (mut socket, mut head) = (BufReader::new(listener.accept().await?.0), String::new());
        while !head.ends_with("\r\n\r\n") && socket.read_line(&mut head).await? > 0 {}
        let body = std::fs::read(root.join(&head.split(' ').nth(1).unwrap()[1..]))?;
        socket.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat()).await?;
    }
}

#[tokio::test]
async fn releases_are_installed_only_if_their_checksums_match() {
    let (root, listener) = (scratch("releases"), TcpListener::bind("127.0.0.1:0").await.unwrap());
    shell(&root, PUBLISH).await;
    let (site, served) = (format!("http://{}", listener.local_addr().unwrap()), root.clone());
    tokio::spawn(async move { serve_files(&served, listener).await });
    let install = |cache: &str, assets: &str| {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/tools.sh"));
        command.env_clear().env("PATH", root.join("path")).env("FLAGSHIP_CACHE", root.join(cache));
        command.env("FLAGSHIP_KUBERNETES_URL", format!("{site}/kubernetes")).env("KUBEBUILDER_ASSETS", assets);
        command.env("FLAGSHIP_ETCD_URL", format!("{site}/etcd"));
        Output::of(command, "")
    };

    let installed = install("cache", "").await;
    assert!(installed.err.contains("Downloading"), "{installed:?}");
    let directory = installed.stdout().trim().to_owned();
    let ran = shell(Path::new(&directory), "./etcd; ./kubectl; ./kube-apiserver").await;
    assert_eq!(ran, "etcd\nkubectl\nkube-apiserver\n");
    assert_eq!(install("cache", "").await.err, "", "the second run uses the cache");
    assert_eq!(install("unused", &directory).await.stdout().trim(), directory);
    assert!(install("unused", "/").await.complaint().contains("KUBEBUILDER_ASSETS has no kube-apiserver"));

    for file in ["etcd/*/*.tar.gz", "kubernetes/*/bin/linux/*/kubectl"] {
        shell(&root, &format!("for file in {file}; do echo tampered >>$file; done")).await;
        assert!(install("other", "").await.complaint().contains("nothing was installed"));
        assert_eq!(shell(&root, "ls other").await, "");
    }
}
