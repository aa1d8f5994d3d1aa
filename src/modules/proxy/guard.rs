//! What a view takes away from everybody. Requests, discovery and access reviews all ask here, and so agree.

use std::{str::FromStr, sync::LazyLock};

use regex::Regex;

use crate::{
    api::DENIED_RESOURCE_PATTERN,
    net::kube_http::{ApiError, ApiRequest, Resource, Verb},
};

const READS: [&str; 3] = ["get", "list", "watch"];
const READ_ONLY: &str = "it is read-only";

/// A view's `readOnly` and `deny`. The default takes nothing away.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guard {
    pub is_read_only: bool,
    pub denied: Vec<DeniedResource>,
}

/// One entry of `deny`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeniedResource {
    name: String,
    /// What the rest of the entry may mean. Empty for every group.
    groups: Vec<String>,
    /// `None` for the resource and all of them.
    subresource: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("write a denied resource in lower case as NAME or NAME.GROUP, perhaps with /SUBRESOURCE")]
pub struct MalformedResource;

impl FromStr for DeniedResource {
    type Err = MalformedResource;

    fn from_str(text: &str) -> Result<Self, MalformedResource> {
        static PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(DENIED_RESOURCE_PATTERN).ok());
        PATTERN.as_ref().filter(|pattern| pattern.is_match(text)).ok_or(MalformedResource)?;
        let split = |text: &str, separator| match text.split_once(separator) {
            Some((first, rest)) => (first.to_owned(), Some(rest.to_owned())),
            None => (text.to_owned(), None),
        };
        let (resource, subresource) = split(text, '/');
        let (name, group) = split(&resource, '.');
        // kubectl also takes NAME.VERSION.GROUP.
        let without_version = group.as_deref().map(|group| split(group, '.')).and_then(|(first, rest)| {
            let is_version =
                first.strip_prefix('v').is_some_and(|number| number.starts_with(|digit: char| digit.is_ascii_digit()));
            (is_version || (first == "core" && rest.is_none())).then(|| rest.unwrap_or_default())
        });
        Ok(Self { name, groups: group.into_iter().chain(without_version).collect(), subresource })
    }
}

impl DeniedResource {
    /// A `*` in an access review stands for this too.
    fn covers(&self, action: &Action<'_>) -> bool {
        // A singular that denied nothing would look as if it did.
        let is_named = match action.plural.strip_prefix(&self.name) {
            Some(ending) => matches!(ending, "" | "s" | "es"),
            None => action.plural.strip_suffix("ies").is_some_and(|stem| self.name.strip_suffix('y') == Some(stem)),
        };
        // Two groups serve the same Events.
        let serves_events = |group: &str| action.plural == "events" && matches!(group, "" | "events.k8s.io");
        let is_in =
            |group: &str| [group, "*"].contains(&action.group) || (serves_events(group) && serves_events(action.group));
        (is_named || action.plural == "*")
            && (self.groups.is_empty() || self.groups.iter().any(|group| is_in(group)))
            && self.subresource.as_deref().is_none_or(|denied| [denied, "*"].contains(&action.subresource))
    }
}

/// A verb on a resource, in RBAC's words.
#[derive(Clone, Copy)]
pub struct Action<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub plural: &'a str,
    pub subresource: &'a str,
}

impl Guard {
    pub fn is_set(&self) -> bool {
        self.is_read_only || !self.denied.is_empty()
    }

    /// Why it refuses `action`, if it does.
    pub fn objection(&self, action: &Action<'_>) -> Option<&'static str> {
        let is_review = action.verb == "create" && Resource::is_self_review(action.group, action.plural);
        let is_shell = matches!(action.subresource, "exec" | "attach" | "portforward");
        if self.denied.iter().any(|denied| denied.covers(action)) {
            Some("it denies that resource")
        } else if self.is_set() && action.subresource == "proxy" {
            Some("what is behind a proxy could get around its limits")
        } else if is_review {
            None
        } else {
            self.objection_to_verb(if is_shell { "create" } else { action.verb })
        }
    }

    /// Why it refuses `verb` on anything, if it does. A dry run is a write: not every API honours one.
    pub fn objection_to_verb(&self, verb: &str) -> Option<&'static str> {
        (self.is_read_only && !READS.contains(&verb)).then_some(READ_ONLY)
    }

    /// Fails with 403 unless `api` may pass. `scope` is the URL that it came to.
    pub fn check(&self, scope: impl std::fmt::Display, api: &ApiRequest) -> Result<(), ApiError> {
        if !self.is_set() {
            return Ok(());
        }
        let refuse =
            |verb: &str, what: &str, why| ApiError::forbidden(format!("{scope} lets nobody {verb} {what}: {why}"));
        let Some(resource) = &api.resource else {
            let verb = api.verb.as_str();
            return self.objection_to_verb(verb).map_or(Ok(()), |why| Err(refuse(verb, &api.path, why)));
        };
        let subresource = resource.subresource.as_deref().unwrap_or_default();
        // Any other upgrade can carry input, as an aggregated API's console does.
        let is_interactive = api.upgrade.is_some() && api.verb != Verb::Watch && subresource != "log";
        let verb = if is_interactive { "connect to" } else { api.verb.as_str() };
        let [group, plural, subresource] = [&resource.group, &resource.plural, subresource].map(str::to_lowercase);
        match self.objection(&Action { verb, group: &group, plural: &plural, subresource: &subresource }) {
            Some(why) => Err(refuse(verb, &resource.qualified_with_subresource(), why)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(guard: &Guard, request: &str) -> bool {
        let (method, target) = request.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let api = ApiRequest::parse(&method.replace("WS", "GET").parse().unwrap(), path, query).unwrap();
        let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")].iter().filter(|_| method == "WS");
        let headers = upgrade.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        guard.check("/views/v", &api.with_upgrade(&headers)).is_ok()
    }

    #[test]
    fn read_only_passes_reads_and_reviews_alone() {
        let guard = Guard { is_read_only: true, denied: Vec::new() };
        for (request, is_allowed) in [
            ("GET /api/v1/namespaces/a/pods/p/log", true),
            ("WS /api/v1/namespaces/a/pods/p/log", true),
            ("WS /api/v1/pods?watch=1", true),
            ("GET /version", true),
            ("POST /apis/authorization.k8s.io/v1/selfsubjectaccessreviews", true),
            ("POST /apis/example.com/v1/selfsubjectaccessreviews", false),
            ("DELETE /api/v1/namespaces/a/pods/p?dryRun=All", false),
            ("GET /api/v1/namespaces/a/pods/p/exec", false),
            ("WS /api/v1/namespaces/a/pods/p/portforward", false),
            ("GET /api/v1/nodes/n/proxy/pods", false),
            ("GET /apis/tools.example/v1/proxy/targets/t", false),
            ("WS /apis/kubevirt.example/v1/namespaces/a/vms/v/console", false),
            ("PUT /debug/flags/v", false),
        ] {
            assert_eq!(passes(&guard, request), is_allowed, "{request}");
        }
    }

    #[test]
    fn deny_holds_on_every_path_to_a_resource() {
        let denied =
            ["secrets", "networkpolicy", "deployments.v1.apps", "limitranges.v1", "pods/exec", "events.events.k8s.io"];
        let guard = Guard { is_read_only: false, denied: denied.map(|entry| entry.parse().unwrap()).into() };
        for (request, is_allowed) in [
            ("GET /api/v1/watch/namespaces/a/%73ecrets/s", false),
            ("WS /api/v1/secrets?watch=1", false),
            ("GET /apis/vault.example/v1/Secrets", false),
            ("GET /apis/networking.k8s.io/v1/networkpolicies", false),
            ("PUT /apis/apps/v1/namespaces/a/deployments/d/scale", false),
            ("GET /api/v1/events", false),
            ("GET /api/v1/limitranges", false),
            ("WS /api/v1/namespaces/a/pods/p/exec", false),
            ("GET /api/v1/namespaces/default/services/https:kubernetes:/proxy/api/v1/secrets", false),
            ("GET /apis/other.example/v1/deployments", true),
            ("GET /apis/vault.example/v1/secretstores", true),
            ("DELETE /api/v1/namespaces/secrets/pods/secrets", true),
        ] {
            assert_eq!(passes(&guard, request), is_allowed, "{request}");
        }
        assert!(["Secrets", "*", "", "a b", "pods/"].iter().all(|entry| entry.parse::<DeniedResource>().is_err()));
    }
}
