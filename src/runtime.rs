//! What every process of flagship runs on: the supervisor, election, the admin server, metrics, logs and certificates.

pub mod admin;
pub mod certificates;
pub mod control;
pub mod election;
pub mod executor;
pub mod health;
pub mod leadership;
pub mod logging;
pub mod memory;
pub mod metrics;
pub mod supervisor;
