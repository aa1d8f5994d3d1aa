//! Where members come from. A source builds the fleet and publishes it in the registry.

pub mod context_names;
pub mod hub;
pub mod kubeconfig;
