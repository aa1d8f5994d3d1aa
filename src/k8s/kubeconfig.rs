//! Kubeconfigs, from files and from Secrets, and the logins that they describe. kubectl decides what one means.
//!
//! There is one way from a kubeconfig to a connection: [`document`] parses it, [`model`] picks a context, and
//! [`login::connect`] makes a transport. A Secret takes only the part of that way in [`embedded`], which reads no file
//! and runs no program.

pub mod document;
pub mod embedded;
pub mod exec_plugin;
pub mod files;
mod kuberc;
pub mod login;
pub mod model;
mod oidc;
pub mod renewal;
mod validation;

use crate::net::error::{Reason, TransportError};

fn invalid(message: impl Into<String>) -> TransportError {
    TransportError::new(Reason::InvalidCredential, message)
}
