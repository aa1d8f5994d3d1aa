//! The daemon's own certificate authorities, and the certificates that it serves.

pub mod authority;
pub mod serving;
pub mod shared_ca;
