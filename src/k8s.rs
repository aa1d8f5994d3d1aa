//! Being a client of Kubernetes: kubeconfigs and logins, API calls, the cache, the controller, and Events.

pub mod client;
pub mod controller;
pub mod error;
pub mod events;
pub mod hub;
pub mod kubeconfig;
pub mod object;
pub mod object_api;
pub mod store;
pub mod work_queue;
