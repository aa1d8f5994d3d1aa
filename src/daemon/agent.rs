//! `flagship agent`: the same supervisor and admin port, around one module.

use super::{
    Signals,
    config::{ConfigError, Layers},
};
use crate::{
    k8s::{client::client_from_path, kubeconfig::login::own_cluster},
    modules::agent::{self, Config},
    net::{dial::DialConfig, listener::Listener},
    runtime::{admin::Admin, control::ControlPlane, memory, supervisor::Supervisor},
};

/// The agent's config, validated.
pub fn load(layers: &Layers) -> Result<Config, ConfigError> {
    layers.extract(Config::validate)
}

/// Runs the agent until it is told to stop. An error means that it could not start.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let mut supervisor = Supervisor::default();
    let client = client_from_path(config.kubeconfig.as_deref(), "kubeconfig")?;
    let budget = config.memory.budget();
    let control = ControlPlane::start()?;
    let admin = Admin::install(&config.admin, supervisor.health().clone(), vec![memory::collector(&budget)], &control)?;
    let listener = control.run(Listener::bind("admin.listen", config.admin.listen)).await?;
    let cluster = own_cluster(config.kubeconfig.as_deref(), DialConfig::default())?;
    agent::spawn(&config, &client, cluster, &budget, &mut supervisor);
    super::run_until_stopped(supervisor, &control, admin, listener, signals, &Default::default()).await;
    Ok(())
}
