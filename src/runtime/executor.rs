//! The runtime of the workers, which do everything that the [control plane](super::control) does not.

use serde::{Deserialize, Serialize};

use crate::util::config::{Invalid, require};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeConfig {
    /// Not the node's cores: a request passes through several tasks, and each handover between threads costs a wake-up.
    pub threads: usize,
}

impl Default for RuntimeConfig {
    fn default() -> Self {
        Self { threads: 1 }
    }
}

impl RuntimeConfig {
    pub fn validate(&self) -> Result<(), Invalid> {
        require((1..=256).contains(&self.threads), "runtime.threads", "must be from 1 to 256")
    }

    pub fn block_on<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(self.threads).enable_all().build()?;
        let outcome = runtime.block_on(work);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}
