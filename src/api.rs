//! The objects that flagship owns, in `flagship.dev/v1alpha1`.

mod access_grant;
pub mod admins;
mod cluster_view;
mod condition;
mod enrolment;
pub mod installation;
pub mod keys;
pub mod lifetime;
mod member_cluster;
pub mod reach;

pub use access_grant::{
    AccessGrant, AccessGrantStatus, GRANT_GROUP_PREFIX, GrantBinding, GrantProblem, GrantProblemReason, SubjectKind,
};
pub use cluster_view::{
    ClusterView, ClusterViewSpec, ClusterViewStatus, DENIED_RESOURCE_PATTERN, InvalidSelector, MemberSelector, Names,
    OnMemberFailure,
};
pub use condition::ready_condition;
pub use enrolment::{Enrolment, EnrolmentToken};
use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use kube::core::{Selector, SelectorExt};
pub use member_cluster::{
    AgentMode, AgentStatus, ClusterIdentity, IdentityMapping, MemberCluster, MemberClusterSpec, MemberClusterStatus,
    ProviderRef,
};

pub const GROUP: &str = "flagship.dev";
pub const API_VERSION: &str = "flagship.dev/v1alpha1";

/// The name of the built-in view of all members with qualified names. A ClusterView of that name replaces it.
pub const QUALIFIED_VIEW: &str = "all-qualified";
/// The path, below a view's URL, that lists its members.
pub const VIEW_MEMBERS_PATH: &str = "/flagship/members";
/// The `User-Agent` of `flagship compare`, to which a view shows every name as the member has it.
pub const COMPARE_AGENT: &str = "flagship-compare";

/// Keys of a member's Secret under which an importer says why it has no credential to put there.
pub const UNSUPPORTED_KEY: &str = "unsupported";
pub const INVALID_KEY: &str = "invalid";

/// Names that carry privileges on a member by default. `hub:` is among them so that no hub name can pose as one that
/// was prefixed.
const RESERVED_PREFIXES: [&str; 4] = ["system:", "kubeadm:", "eks:", "hub:"];

/// What a member calls a user or group of the hub, unless its [`IdentityMapping`] says otherwise.
pub fn name_on_member<'a>(name: &'a str, more_reserved: &[String]) -> std::borrow::Cow<'a, str> {
    let mut reserved = RESERVED_PREFIXES.into_iter().chain(more_reserved.iter().map(String::as_str));
    if reserved.any(|prefix| name.starts_with(prefix)) { format!("hub:{name}").into() } else { name.into() }
}

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![MemberCluster::crd(), ClusterView::crd(), AccessGrant::crd()]
}

/// Whether `name` is an RFC 1123 subdomain, as the names of most objects are.
pub fn is_dns_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_name_part)
}

/// Whether `name` is an RFC 1123 label. Such names need no escaping in URLs, JSON or metrics.
pub fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && is_name_part(name)
}

/// Whether a user's `selector` picks a member, whose name counts as the label [`keys::CLUSTER_KEY`].
pub fn selects_member(selector: &Selector, name: &str, labels: &BTreeMap<String, String>) -> bool {
    let mut labels = labels.clone();
    labels.insert(keys::CLUSTER_KEY.to_owned(), name.to_owned());
    selector.matches(&labels)
}

/// Whether an object may have this label.
pub fn is_label(key: &str, value: &str) -> bool {
    let is_word = |word: &str| {
        word.len() <= 63
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && word.trim_matches(['-', '_', '.']) == word
    };
    let (has_valid_prefix, name) =
        key.split_once('/').map_or((true, key), |(prefix, name)| (is_dns_name(prefix), name));
    has_valid_prefix && !name.is_empty() && is_word(name) && is_word(value)
}

fn is_name_part(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !name.starts_with('-')
        && !name.ends_with('-')
}
