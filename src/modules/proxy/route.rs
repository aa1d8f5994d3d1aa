//! The proxy's own part of a URL.

use std::fmt;

use crate::{
    api::reach::MINE,
    net::kube_http::{ApiError, decode_segment},
};

/// The API group in which callers hold their permissions, and under which the hub's API server can front the proxy.
pub const GROUP: &str = "proxy.flagship.dev";
pub const API_SERVICE_PATH: &str = "/apis/proxy.flagship.dev/v1alpha1";
const KARMADA_PATH: &str = "/apis/cluster.karmada.io/v1alpha1";

/// The members that a URL addresses.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    Member(String),
    AllMembers,
    View(String),
    /// What the caller's AccessGrants give.
    Mine,
}

impl Scope {
    /// The resource and name on which a caller needs a permission.
    pub fn resource_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Member(name) => ("clusters", name),
            Self::AllMembers => ("clusters", "*"),
            Self::View(name) => ("views", name),
            Self::Mine => (MINE, "*"),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (resource, name) = self.resource_and_name();
        if *self == Self::Mine { write!(out, "/{resource}") } else { write!(out, "/{resource}/{name}") }
    }
}

/// Splits a path into its scope and the path on the members. `None` if it addresses no scope.
pub fn split(path: &str) -> Result<Option<(Scope, &str)>, ApiError> {
    let under_api = path
        .strip_prefix(API_SERVICE_PATH)
        .or_else(|| path.strip_prefix(KARMADA_PATH).filter(|rest| rest.starts_with("/clusters/")));
    let Some((resource, rest)) = first_segment(under_api.unwrap_or(path)) else { return Ok(None) };
    if resource == MINE && under_api.is_none() {
        return Ok(Some((Scope::Mine, rest)));
    }
    let Some((name, mut rest)) = first_segment(rest).filter(|_| matches!(resource, "clusters" | "views" | MINE)) else {
        return Ok(None);
    };
    if under_api.is_some() {
        let Some(("proxy", inner)) = first_segment(rest) else { return Ok(None) };
        rest = inner;
    }
    let scope = match (resource, decode_segment(name)?.into_owned()) {
        ("views", name) => Scope::View(name),
        // The hub lets everybody through to `mine`, so its other names lead a grant's subjects to their members.
        (MINE, name) if name == "*" => Scope::Mine,
        (_, name) if name == "*" => Scope::AllMembers,
        (_, name) => Scope::Member(name),
    };
    Ok(Some((scope, rest)))
}

fn first_segment(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/').filter(|path| !path.is_empty())?;
    Some(path.split_at(path.find('/').unwrap_or(path.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_url_shape_names_the_same_scopes() {
        let read = |path| split(path).unwrap().map(|(scope, rest)| format!("{scope} {rest}"));
        for (path, expected) in [
            ("/clusters/east/api/v1", "/clusters/east /api/v1"),
            ("/mine/api", "/mine /api"),
            ("/apis/proxy.flagship.dev/v1alpha1/mine/*/proxy/api", "/mine /api"),
            ("/apis/proxy.flagship.dev/v1alpha1/mine/east/proxy/api", "/clusters/east /api"),
            ("/clusters/%2A", "/clusters/* "),
            ("/views/*/api", "/views/* /api"),
            ("/apis/cluster.karmada.io/v1alpha1/clusters/*/proxy/api", "/clusters/* /api"),
            ("/apis/proxy.flagship.dev/v1alpha1/views/prod/proxy/", "/views/prod /"),
        ] {
            assert_eq!(read(path).as_deref(), Some(expected));
        }
        for path in ["/", "/clusters/", "/api/v1", "/apis/proxy.flagship.dev/v1alpha1/clusters/east/proxyx"] {
            assert_eq!(read(path), None, "{path}");
        }
        assert!(["/clusters/../x", "/clusters//api", "/clusters/a%2Fb/api"].iter().all(|path| split(path).is_err()));
    }
}
