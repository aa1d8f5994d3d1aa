//! What can be switched on and off. Each module owns its config, errors, metrics and foreign API types, and never
//! imports another.

#[cfg(feature = "access")]
pub mod access;
#[cfg(feature = "acr_pull")]
pub mod acr_pull;
#[cfg(feature = "agent")]
pub mod agent;
#[cfg(feature = "csr_approver")]
pub mod csr_approver;
#[cfg(feature = "gardener")]
pub mod gardener;
#[cfg(feature = "importers")]
pub mod importers;
#[cfg(feature = "principal")]
pub mod principal;
#[cfg(feature = "proxy")]
pub mod proxy;
#[cfg(feature = "token_requestor")]
pub mod token_requestor;
