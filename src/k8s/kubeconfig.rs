//! Kubeconfigs, from files and from Secrets, and the logins that they describe.

pub mod document;
pub mod embedded;
pub mod exec_plugin;
pub mod files;
pub mod login;
