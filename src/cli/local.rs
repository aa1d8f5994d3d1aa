//! `local`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Args;

use super::ConfigSources;
use crate::{
    daemon::{Config, local, local::Options},
    members::sources::kubeconfig::LocalMember,
};

#[derive(Args)]
#[command(after_help = "Examples:
  flagship local -- kubectl get pods -A
  flagship local --context 'prod-*' -- k9s --context all-qualified
  flagship local --write-kubeconfig fleet.yaml")]
pub struct LocalArguments {
    /// The kubeconfig to read [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Serve only the contexts that match, with * and ?; may be repeated
    #[arg(long, value_name = "GLOB")]
    context: Vec<String>,
    /// Where to write the kubeconfig for the proxy [default: a temporary file]
    #[arg(long, value_name = "OUT")]
    write_kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    sources: ConfigSources,
    /// Run this with KUBECONFIG set, and exit with its status
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(
    LocalArguments { kubeconfig, context, write_kubeconfig, sources, command }: LocalArguments,
) -> anyhow::Result<ExitCode> {
    let layers = sources.layers()?;
    let config = Config::load(&layers)?;
    // The terminal belongs to the command, and problems with members reach it as warnings.
    let _logs = layers.sets("log.level").then(|| config.log.install()).transpose()?;
    let options = Options { kubeconfig, contexts: context, write_kubeconfig, command };
    config.runtime.block_on(local::run(&config, options, announce)).map(ExitCode::from)
}

/// Lists the members, and prints the shell command that selects `kubeconfig`.
fn announce(kubeconfig: &Path, members: &[LocalMember]) {
    let width = members.iter().map(|member| member.name.len()).fold("MEMBER".len(), usize::max);
    eprintln!("{:width$}   CONTEXT", "MEMBER");
    for member in members {
        eprintln!("{:width$}   {}", member.name, member.context);
    }
    eprintln!("\nServing until Ctrl-C. The contexts `all` and `all-qualified` merge these. In another terminal:\n");
    let quoted = kubeconfig.display().to_string().replace('\'', r"'\''");
    // Nobody is reading, if this fails.
    let _ = super::print(&format!("export KUBECONFIG='{quoted}'\n"));
}
