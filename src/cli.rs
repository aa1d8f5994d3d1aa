//! Arguments and output.

mod commands;
mod compare;
mod each;
mod inspect;
#[cfg(feature = "proxy")]
mod local;
mod membership;
mod output;

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, CommandFactory, Parser, Subcommand};

use self::{
    commands::HubClient,
    output::{Format, print},
};
use crate::{
    daemon,
    daemon::{
        Config,
        config::{ConfigError, Layers, Setting},
    },
    util::error::describe,
};

/// The exit status for wrong arguments or config, as opposed to a failure while running.
const USAGE_EXIT_CODE: u8 = 2;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    #[command(after_help = "Example:\n  flagship serve --config hub.yaml --set log.format=json")]
    Serve(ConfigSources),
    /// Run the agent, in a member cluster
    #[cfg(feature = "agent")]
    #[command(after_help = "Example:\n  flagship agent --config agent.yaml")]
    Agent(ConfigSources),
    /// Serve the contexts of your own kubeconfig as one cluster, with no hub
    #[cfg(feature = "proxy")]
    Local(local::LocalArguments),
    /// Add a cluster to the fleet, or repair its credential
    Join(Box<membership::JoinArguments>),
    /// Remove a cluster from the fleet, and flagship's account from it
    Leave(membership::LeaveArguments),
    /// Print contexts for the members and views, with your own hub credential
    Kubeconfig(inspect::KubeconfigArguments),
    /// Show modules, members, agents and credentials near their end
    #[command(after_help = "Example:\n  flagship status --context hub -o json")]
    Status(HubArguments),
    /// Check the installation and every member, and say how to mend what fails
    Doctor(inspect::DoctorArguments),
    /// Run a command once for each member, with a kubeconfig of only that member
    Each(each::EachArguments),
    /// Show where an object, or every object of a kind, differs between the members of a view
    Compare(compare::CompareArguments),
    /// Print the CustomResourceDefinitions that flagship owns
    #[command(after_help = "Example:\n  flagship crds | kubectl apply -f -")]
    Crds,
    /// Inspect a config without starting anything; one that sets principal.url is an agent's
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a script that completes flagship's arguments
    #[command(after_help = "Example:\n  source <(flagship completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct HubArguments {
    /// The kubeconfig that has the hub [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The hub's context [default: the current one]
    #[arg(long)]
    context: Option<String>,
    /// Where flagship runs on the hub
    #[arg(long, short, default_value = "flagship-system")]
    namespace: String,
    /// Print the result for programs
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

impl HubArguments {
    async fn open(&self) -> anyhow::Result<HubClient> {
        HubClient::open(self.kubeconfig.as_deref(), self.context.as_deref(), &self.namespace).await
    }
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Report the first unknown key or bad value
    Check(ConfigSources),
    /// Print every effective value and where it came from, with secrets hidden
    Show(ConfigSources),
}

/// Defaults, then each file, then FLAGSHIP_SECTION__KEY variables, then each --set.
#[derive(Args)]
struct ConfigSources {
    /// A YAML or TOML file; repeat it to layer several
    #[arg(long, short, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// One value, which overrides files and FLAGSHIP_SECTION__KEY variables
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
}

impl ConfigSources {
    fn layers(&self) -> Result<Layers, ConfigError> {
        let environment =
            std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
        Layers::read(&self.config, environment, &self.set)
    }

    /// Every effective value: an agent's if the config sets `principal.url`, and otherwise the daemon's.
    fn settings(&self) -> Result<Vec<Setting>, ConfigError> {
        let layers = self.layers()?;
        #[cfg(feature = "agent")]
        if layers.sets("principal.url") {
            return Ok(layers.settings(&daemon::agent::load(&layers)?));
        }
        Ok(layers.settings(&Config::load(&layers)?))
    }
}

/// Runs the command that the arguments name, and returns the exit status.
pub fn main() -> ExitCode {
    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("error: {}", describe(&*error));
        if error.is::<ConfigError>() { ExitCode::from(USAGE_EXIT_CODE) } else { ExitCode::FAILURE }
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(sources) => {
            let config = Config::load(&sources.layers()?)?;
            let _logs = config.log.install()?;
            config.runtime.clone().block_on(daemon::serve(config))?;
        }
        #[cfg(feature = "agent")]
        Command::Agent(sources) => {
            let config = daemon::agent::load(&sources.layers()?)?;
            let _logs = config.log.install()?;
            block_on(daemon::agent::run(config))?;
        }
        #[cfg(feature = "proxy")]
        Command::Local(arguments) => return local::run(arguments),
        Command::Join(arguments) => return membership::join(*arguments),
        Command::Leave(arguments) => return membership::leave(arguments),
        Command::Kubeconfig(arguments) => return inspect::kubeconfig(arguments),
        Command::Status(hub) => return inspect::status(&hub),
        Command::Doctor(arguments) => return inspect::doctor(arguments),
        Command::Each(arguments) => return each::run(arguments),
        Command::Compare(arguments) => return Ok(compare::run(arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "flagship", &mut script);
            print(&String::from_utf8_lossy(&script))?;
        }
        Command::Crds => print(&daemon::crds()?)?,
        Command::Config(ConfigCommand::Check(sources)) => {
            sources.settings()?;
            print("the config is valid\n")?;
        }
        Command::Config(ConfigCommand::Show(sources)) => {
            let line = |Setting { key, value, source, .. }| format!("{:<48} # {source}\n", format!("{key}: {value}"));
            print(&sources.settings()?.into_iter().map(line).collect::<String>())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Success, or the exit status 1.
fn exit_code(has_failed: bool) -> ExitCode {
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    crate::runtime::executor::RuntimeConfig::default().block_on(work)
}
