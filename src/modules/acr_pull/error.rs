//! Why a binding has no current Secret. Every message is shown in its status.

use super::binding::MAX_SCOPE_BYTES;
use crate::{k8s::error::CallError, util::single_flight::CachedError};

#[derive(Debug, thiserror::Error)]
pub enum ProvideError {
    /// Only a change to the binding, its account or the config can help.
    #[error(transparent)]
    Unusable(#[from] UnusableBinding),
    #[error(transparent)]
    Azure(#[from] CachedError),
    #[error("Azure has not answered yet")]
    Pending,
    #[error(transparent)]
    Cluster(#[from] CallError),
}

/// What is wrong with a binding, or why the config does not allow it.
#[derive(Debug, thiserror::Error)]
pub enum UnusableBinding {
    #[error("it names no identity, and acr_pull.defaults has none")]
    NoIdentity,
    #[error("ServiceAccount {0:?} does not exist")]
    NoAccount(String),
    #[error("spec.acr.scope is empty; set it, such as to repository:web:pull")]
    NoScope,
    #[error("the scope is longer than {MAX_SCOPE_BYTES} bytes")]
    ScopeTooLong,
    #[error("the registry must be a bare host name, such as shop.azurecr.io")]
    InvalidRegistry,
    #[error("this environment needs spec.acr.cloudConfig, which msi-acrpull's CRD refuses; install flagship's")]
    NoCloudConfig,
    #[error(
        "set a valid clientID and tenantID, or annotate ServiceAccount {0} with azure.workload.identity/client-id \
         and /tenant-id"
    )]
    InvalidWorkloadIdentity(String),
    #[error("the registry {0} is not in acr_pull.allowed_registries")]
    RegistryNotAllowed(String),
    #[error("the authority {0} is not in acr_pull.allowed_authorities")]
    AuthorityNotAllowed(String),
    #[error("acr_pull.identities does not let this cluster and namespace use the managed identity {0}")]
    IdentityNotAllowed(String),
}
