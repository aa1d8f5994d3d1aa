//! flagship's binary against real API servers. One test program, so that it links once and the servers start once.
//!
//! Tests that need the real kubelet are marked `ignore` and run by `make test-node`.

mod acr_pull;
mod argocd;
mod cli;
mod csr_approver;
mod daemon;
mod gardener;
mod importers;
mod install;
mod members;
mod monitoring;
mod proxy;
mod status_page;
mod token_requestor;
mod tools;
mod tunnel;
mod world;
