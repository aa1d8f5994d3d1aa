//! `local`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::ensure;
use clap::Args;

use super::{
    ConfigSources,
    commands::each::Target,
    each::Pacing,
    output::{Format, printable},
};
use crate::{
    daemon::{
        Config, Signals,
        local::{LocalProxy, Options, run_command},
    },
    members::sources::kubeconfig::LocalMember,
    modules::proxy::{DeniedResource, Guard},
};

#[derive(Args)]
#[command(after_help = "Examples:
  flagship local -- kubectl get pods -A
  flagship local --context 'prod-*' -- k9s --context all-qualified
  flagship local --exclude 'kind-*' --each -- kubectl apply -f app.yaml
  flagship local --read-only --deny secrets -- k9s
  flagship local --write-kubeconfig fleet.yaml")]
pub struct LocalArguments {
    /// The kubeconfig to read [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Serve only the contexts that match, by their own or their member's name, with * and ?; may be repeated
    #[arg(long, value_name = "GLOB")]
    context: Vec<String>,
    /// Leave out the contexts that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Refuse writes, shells and proxies in every context
    #[arg(long)]
    read_only: bool,
    /// Refuse this resource in every context, as NAME[.GROUP][/SUBRESOURCE]; may be repeated
    #[arg(long, value_name = "RESOURCE", value_delimiter = ',')]
    deny: Vec<DeniedResource>,
    /// Run the command once for each member, with a kubeconfig of only that member
    #[arg(long, requires = "command")]
    each: bool,
    #[command(flatten, next_help_heading = "With --each")]
    pacing: Pacing,
    /// Print each member's result and output for programs
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    /// Where to write the kubeconfig for the proxy [default: a temporary file]
    #[arg(long, value_name = "OUT", help_heading = None)]
    write_kubeconfig: Option<PathBuf>,
    #[command(flatten, next_help_heading = None)]
    sources: ConfigSources,
    /// Run this with KUBECONFIG set, and exit with its status
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: LocalArguments) -> anyhow::Result<ExitCode> {
    let guard = Guard { is_read_only: arguments.read_only, denied: arguments.deny };
    let LocalArguments {
        kubeconfig, context, exclude, write_kubeconfig, each, pacing, output, sources, command, ..
    } = arguments;
    ensure!(
        each || (pacing.is_unset() && output.is_none()),
        "--parallel, --canary, --fail-fast and --output need --each"
    );
    let layers = sources.layers()?;
    let config = Config::load(&layers)?;
    // The terminal belongs to the command, and problems with members reach it as warnings.
    let _logs = layers.sets("log.level").then(|| config.log.install()).transpose()?;
    let options = Options { kubeconfig, contexts: context, excluded: exclude, write_kubeconfig, guard };
    config.runtime.block_on(async {
        let mut signals = Signals::listen()?.and_hangup()?;
        let proxy = LocalProxy::start(&config, options).await?;
        let status = match command.split_first() {
            Some(_) if each => {
                let target = Target { kubeconfig: Some(proxy.kubeconfig()), ..Target::default() };
                let job = pacing.job(command.clone(), vec![proxy.cache_variable()]);
                super::each::run_on(&target, &job, output, &mut signals).await
            }
            Some((program, arguments)) => {
                run_command(&proxy, program, arguments, &mut signals).await.map(ExitCode::from)
            }
            None => {
                announce(proxy.kubeconfig(), &proxy.members);
                signals.next().await;
                Ok(ExitCode::SUCCESS)
            }
        };
        proxy.stop().await;
        status
    })
}

/// Lists the members, and prints the shell command that selects `kubeconfig`.
fn announce(kubeconfig: &Path, members: &[LocalMember]) {
    let width = members.iter().map(|member| member.name.len()).fold("MEMBER".len(), usize::max);
    eprintln!("{:width$}   CONTEXT", "MEMBER");
    for member in members {
        eprintln!("{:width$}   {}", member.name, printable(&member.context));
    }
    eprintln!("\nServing until Ctrl-C. The contexts `all` and `all-qualified` merge these. In another terminal:\n");
    let quoted = kubeconfig.display().to_string().replace('\'', r"'\''");
    // Nobody is reading, if this fails.
    let _ = super::print(&format!("export KUBECONFIG='{quoted}'\n"));
}
