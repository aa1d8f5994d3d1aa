//! The proxy's own part of a URL.

use std::fmt;

use crate::net::kube_http::{ApiError, decode_segment};

/// The API group in which callers hold their grants, and under which the hub's API server can front the proxy.
pub const GROUP: &str = "proxy.flagship.dev";
pub const API_SERVICE_PATH: &str = "/apis/proxy.flagship.dev/v1alpha1";
const KARMADA_PATH: &str = "/apis/cluster.karmada.io/v1alpha1";

/// The members that a URL addresses.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    Member(String),
    AllMembers,
    View(String),
}

impl Scope {
    /// The resource and name on which a caller needs a grant.
    pub fn resource_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Member(name) => ("clusters", name),
            Self::AllMembers => ("clusters", "*"),
            Self::View(name) => ("views", name),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (resource, name) = self.resource_and_name();
        write!(out, "/{resource}/{name}")
    }
}

/// Splits a path into its scope and the path on the members. `None` if it addresses no scope.
pub fn split(path: &str) -> Result<Option<(Scope, &str)>, ApiError> {
    let under_api = path
        .strip_prefix(API_SERVICE_PATH)
        .or_else(|| path.strip_prefix(KARMADA_PATH).filter(|rest| rest.starts_with("/clusters/")));
    let Some((resource, rest)) = first_segment(under_api.unwrap_or(path)) else { return Ok(None) };
    let Some((name, mut rest)) = first_segment(rest).filter(|_| matches!(resource, "clusters" | "views")) else {
        return Ok(None);
    };
    if under_api.is_some() {
        let Some(("proxy", inner)) = first_segment(rest) else { return Ok(None) };
        rest = inner;
    }
    let scope = match (resource, decode_segment(name)?.into_owned()) {
        ("views", name) => Scope::View(name),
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
