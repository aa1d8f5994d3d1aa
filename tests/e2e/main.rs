//! flagship's binary against real API servers. One test program, so that it links once and the servers start once.
//!
//! Tests that need the real kubelet are marked `ignore` and run by `make test-node`.

mod argocd;
mod cli;
mod daemon;
mod members;
mod proxy;
mod tools;
mod world;
