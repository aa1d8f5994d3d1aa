//! What the proxy tells a caller that they may use. It needs no right on the hub's objects.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The scope that merges what the caller's grants give.
pub const MINE: &str = "mine";
/// The path, below that scope, of a [`Reach`].
pub const REACH_PATH: &str = "/flagship/reach";

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reach {
    pub user: String,
    pub groups: Vec<String>,
    /// The caller's live grants.
    pub grants: Vec<HeldGrant>,
    /// The members that a grant or the hub's RBAC admits the caller to, with `*` for the view of all.
    pub members: Vec<String>,
    pub views: Vec<String>,
    /// Whether there were too many members and views to ask the hub about each.
    pub is_incomplete: bool,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldGrant {
    pub name: String,
    pub cluster_role: String,
    /// `None` for the whole cluster.
    pub namespaces: Option<Vec<String>>,
    pub expires: Option<Timestamp>,
    pub members: Vec<String>,
}
