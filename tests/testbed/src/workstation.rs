//! A user's machine, on which the guides are followed: a copy of the manifests, and admin contexts for some clusters.

use std::{
    ops::RangeBounds,
    path::{Path, PathBuf},
};

use crate::{Cluster, Kubectl, Output, tool};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Workstation {
    home: Kubectl,
    /// The directories that come first on `PATH`.
    pub path: Vec<PathBuf>,
    /// What a guide asks its reader to choose.
    pub variables: Vec<(&'static str, String)>,
    /// Texts in a guide that only hold inside a cluster, and what stands for each here.
    pub replacements: Vec<(&'static str, String)>,
}

impl Workstation {
    /// The first context is the current one.
    pub async fn new(contexts: &[(&str, &Cluster)], flagship: &Path) -> Self {
        let contexts: Vec<_> = contexts.iter().map(|&(name, cluster)| (name, &**cluster)).collect();
        let it = Self {
            home: Kubectl::with_contexts(&contexts, "default"),
            path: [flagship, &tool("kubectl")].map(|program| program.parent().unwrap().to_owned()).into(),
            variables: vec![("IMAGE", "registry.example/flagship:0.1.0".to_owned())],
            replacements: Vec::new(),
        };
        it.shell(&format!("cp -r {ROOT}/manifests .")).await.stdout();
        it
    }

    pub async fn shell(&self, script: &str) -> Output {
        let mut shell = self.home.command("bash", "-euo pipefail -c \"$SCRIPT\"");
        let inherited = std::env::var_os("PATH").unwrap();
        let path = std::env::join_paths(self.path.iter().cloned().chain(std::env::split_paths(&inherited)));
        shell.env("SCRIPT", script).env("PATH", path.unwrap()).envs(self.variables.clone());
        Output::of(shell, "").await
    }

    /// Runs the `sh` blocks of a page under `docs/`, and returns what they print.
    pub async fn follow(&self, page: &str, blocks: impl RangeBounds<usize>) -> String {
        self.follow_as(&self.home.kubeconfig, page, blocks).await
    }

    /// The same, as somebody who has only `kubeconfig`.
    pub async fn follow_as(&self, kubeconfig: &Path, page: &str, blocks: impl RangeBounds<usize>) -> String {
        let text = std::fs::read_to_string(Path::new(ROOT).join("docs").join(page)).unwrap();
        let text = self.replacements.iter().fold(text, |text, (from, to)| text.replace(from, to));
        let mut printed = String::new();
        for (_, block) in text.split("```sh\n").skip(1).enumerate().filter(|(index, _)| blocks.contains(index)) {
            let script = block.split_once("```").unwrap().0;
            printed += &self.shell(&format!("KUBECONFIG={kubeconfig:?}\n{script}")).await.stdout();
        }
        printed
    }
}
