//! flagship's binary against real API servers. One test program, so that it links once and the servers start once.
//!
//! Tests marked `ignore` need more: `make test-node` gives them a real kubelet, and `make test-upgrade` the release.

mod acr_pull;
mod argocd;
mod cli;
mod compare;
mod compatibility;
mod control_plane;
mod csr_approver;
mod daemon;
mod each;
mod gardener;
mod importers;
mod install;
mod kubeconfigs;
mod members;
mod monitoring;
mod proxy;
mod status_page;
mod teams;
mod token_requestor;
mod tools;
mod tunnel;
mod upgrade;
mod world;
