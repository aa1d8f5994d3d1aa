//! Reading a request the way the API server does.
//!
//! What flagship authorizes and what a member serves must be the same thing, so a path that two servers could read
//! differently is refused rather than cleaned up.

use std::borrow::Cow;

use http::{HeaderMap, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{ApiError, Query, headers};

/// The characters that are percent-encoded in a path segment.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':').remove(b'@');

/// A Kubernetes API verb, as RBAC names it.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

impl Verb {
    /// The verb for `method` on a single object. Fails with 405 for a method that Kubernetes does not use.
    pub fn of(method: &Method) -> Result<Self, ApiError> {
        match *method {
            Method::GET | Method::HEAD => Ok(Self::Get),
            Method::POST => Ok(Self::Create),
            Method::PUT => Ok(Self::Update),
            Method::PATCH => Ok(Self::Patch),
            Method::DELETE => Ok(Self::Delete),
            _ => Err(ApiError::method_not_allowed("use GET, HEAD, POST, PUT, PATCH or DELETE")),
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
        }
    }
}

/// The collection, object or subresource that a path names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resource {
    pub group: String,
    pub version: String,
    /// The namespace in the path. `None` for a Namespace object itself.
    pub namespace: Option<String>,
    pub plural: String,
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// Whatever follows the subresource, still encoded.
    pub tail: String,
    /// Whether `proxy` comes before the resource, as some aggregated APIs have it, and not after its name.
    pub has_proxy_prefix: bool,
}

/// What a request asks for. The proxy authorizes, charges, logs and forwards this, and does not read the request again.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiRequest {
    pub method: Method,
    pub verb: Verb,
    /// The protocol to switch to. `None` for a request that cannot be upgraded, whatever its headers ask.
    pub upgrade: Option<&'static str>,
    /// The path as it was sent, still encoded.
    pub path: String,
    pub query: Query,
    /// What the path names. `None` for discovery, health and the like.
    pub resource: Option<Resource>,
}

impl ApiRequest {
    /// Reads a request from its method and its encoded path and query.
    pub fn parse(method: &Method, path: &str, query: &str) -> Result<Self, ApiError> {
        let is_options = method == Method::OPTIONS;
        let mut verb = if is_options { Verb::Get } else { Verb::of(method)? };
        let query = Query::parse(query);
        let mut segments = Segments(path);
        let mut resource = None;
        if let Some((group, version)) = segments.group_version()? {
            let mut plural = segments.next()?;
            if !group.is_empty() && plural.take_if(|first| first == "proxy").is_some() {
                resource = Some(segments.proxied_resource(&group, &version)?);
            } else if let Some(legacy_verb @ ("watch" | "proxy")) = plural.as_deref() {
                if legacy_verb == "proxy" || verb != Verb::Get || segments.is_empty() {
                    return Err(ApiError::not_found(format!("the /{legacy_verb}/ path prefix is not served here")));
                }
                verb = Verb::Watch;
                plural = segments.next()?;
                // A path rebuilt from this resource would start with a verb, and mean another resource.
                if let Some(plural @ ("watch" | "proxy")) = plural.as_deref() {
                    return Err(ApiError::not_found(format!("no resource is called {plural}")));
                }
            }
            if let Some(plural) = plural {
                resource = Some(segments.resource(group, version, plural)?);
            }
        }
        // Only a proxied application may give `//` and `%2F` a meaning. Nothing may climb out with `..`.
        if resource.as_ref().is_some_and(Resource::is_proxied) {
            let decoded = percent_decode_str(segments.0).decode_utf8_lossy();
            if decoded.split(['/', '\\']).any(|segment| segment == "." || segment == "..") {
                return Err(ambiguous_path());
            }
        } else {
            // Nor has any other a use for OPTIONS.
            Verb::of(method)?;
            while segments.next()?.is_some() {}
        }
        if resource.as_ref().is_some_and(|resource| resource.name.is_none()) {
            verb = match verb {
                Verb::Get if query.flag("watch") => Verb::Watch,
                Verb::Get => Verb::List,
                Verb::Delete => Verb::DeleteCollection,
                other => other,
            };
        }
        let path = if path.is_empty() { "/" } else { path }.to_owned();
        Ok(Self { method: method.clone(), verb, upgrade: None, path, query, resource })
    }

    /// Takes up the upgrade that `headers` ask for, if an API server would. Otherwise this stays an ordinary request.
    pub fn with_upgrade(self, headers: &HeaderMap) -> Self {
        let upgrade = headers::upgrade_protocol(headers).filter(|protocol| self.can_switch_to(protocol));
        Self { upgrade, ..self }
    }

    fn can_switch_to(&self, protocol: &str) -> bool {
        let Some(resource) = &self.resource else { return false };
        let is_get = self.method == Method::GET;
        if self.verb == Verb::Watch {
            return is_get && protocol == headers::WEBSOCKET;
        }
        match resource.subresource.as_deref() {
            Some("exec" | "attach" | "portforward" | "proxy") => is_get || self.method == Method::POST,
            Some("log") => is_get && protocol == headers::WEBSOCKET,
            None | Some("status" | "scale" | "approval") => false,
            // Aggregated APIs have streams of their own, such as KubeVirt's `console`.
            Some(_) => is_get && !resource.group.is_empty(),
        }
    }

    /// Whether the reply may go on for as long as the caller likes.
    pub fn is_long_running(&self) -> bool {
        self.verb == Verb::Watch
            || self.upgrade.is_some()
            || self.resource.as_ref().is_some_and(Resource::is_raw_stream)
    }

    /// Whether this is one of the nameless POSTs with which callers ask about themselves.
    pub fn is_self_review(&self) -> bool {
        let is_review = |resource: &Resource| Resource::is_self_review(&resource.group, &resource.plural);
        self.verb == Verb::Create
            && self.resource.as_ref().is_some_and(|resource| resource.name.is_none() && is_review(resource))
    }
}

impl Resource {
    /// Whether this names one of the reviews with which callers ask about themselves.
    pub fn is_self_review(group: &str, plural: &str) -> bool {
        matches!(
            (group, plural),
            ("authorization.k8s.io", "selfsubjectaccessreviews" | "selfsubjectrulesreviews")
                | ("authentication.k8s.io", "selfsubjectreviews")
        )
    }

    /// Whether it is the Namespaces themselves, or one of them.
    pub fn is_namespaces(&self) -> bool {
        self.group.is_empty() && self.plural == "namespaces"
    }

    /// The namespace in which it is authorized. For a Namespace, that is itself.
    pub fn authorized_in(&self) -> Option<&str> {
        self.namespace.as_deref().or(self.name.as_deref().filter(|_| self.is_namespaces()))
    }

    /// Such as `deployments.apps/scale`.
    pub fn qualified_with_subresource(&self) -> String {
        let mut text = self.qualified_plural();
        text.extend(self.subresource.iter().flat_map(|subresource| ["/", subresource]));
        text
    }

    /// Whether the subresource carries something other than an API object.
    pub fn is_raw_stream(&self) -> bool {
        matches!(self.subresource.as_deref(), Some("log" | "exec" | "attach" | "portforward" | "proxy"))
    }

    /// Whether the API server passes the request on to an application, such as a pod or a service.
    pub fn is_proxied(&self) -> bool {
        self.subresource.as_deref() == Some("proxy")
    }

    pub fn group_version_path(&self) -> String {
        let version = utf8_percent_encode(&self.version, SEGMENT);
        match self.group.as_str() {
            "" => format!("/api/{version}"),
            group => format!("/apis/{}/{version}", utf8_percent_encode(group, SEGMENT)),
        }
    }

    /// The encoded path that names this resource.
    pub fn path(&self) -> String {
        let namespace = self.namespace.as_deref();
        let subresource = self.subresource.as_deref();
        let segments = [
            subresource.filter(|_| self.has_proxy_prefix),
            namespace.and(Some("namespaces")),
            namespace,
            Some(&self.plural),
            self.name.as_deref(),
            subresource.filter(|_| !self.has_proxy_prefix),
        ];
        let mut path = self.group_version_path();
        for segment in segments.into_iter().flatten() {
            path.push('/');
            path.extend(utf8_percent_encode(segment, SEGMENT));
        }
        path + &self.tail
    }

    /// The name that RBAC and error messages use, such as `deployments.apps`.
    pub fn qualified_plural(&self) -> String {
        if self.group.is_empty() { self.plural.clone() } else { format!("{}.{}", self.plural, self.group) }
    }
}

/// Decodes one path segment, refusing any that could change the path's shape on its way to a member.
pub fn decode_segment(raw: &str) -> Result<Cow<'_, str>, ApiError> {
    match percent_decode_str(raw).decode_utf8() {
        Ok(segment) if !matches!(&*segment, "" | "." | "..") && !segment.contains('/') => Ok(segment),
        _ => Err(ambiguous_path()),
    }
}

fn ambiguous_path() -> ApiError {
    ApiError::bad_request("the path has an empty, `.` or `..` segment, an encoded slash, or invalid UTF-8; remove it")
}

/// The unread rest of a path, which is empty or starts with a slash.
struct Segments<'a>(&'a str);

impl Segments<'_> {
    fn is_empty(&self) -> bool {
        matches!(self.0, "" | "/")
    }

    fn next(&mut self) -> Result<Option<String>, ApiError> {
        if self.is_empty() {
            return Ok(None);
        }
        let rest = self.0.strip_prefix('/').ok_or_else(ambiguous_path)?;
        let (raw, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        self.0 = rest;
        Ok(Some(decode_segment(raw)?.into_owned()))
    }

    fn group_version(&mut self) -> Result<Option<(String, String)>, ApiError> {
        let group = match self.next()?.as_deref() {
            Some("api") => Some(String::new()),
            Some("apis") => self.next()?,
            _ => None,
        };
        Ok(group.zip(self.next()?))
    }

    fn resource(&mut self, group: String, version: String, mut plural: String) -> Result<Resource, ApiError> {
        let mut namespace = None;
        let mut name = self.next()?;
        let mut subresource = self.next()?;
        if plural == "namespaces"
            && let Some(inner) = subresource.take_if(|third| third != "status" && third != "finalize")
        {
            namespace = name;
            plural = inner;
            name = self.next()?;
            subresource = self.next()?;
        }
        let tail = if subresource.is_some() { self.0.to_owned() } else { String::new() };
        Ok(Resource { group, version, namespace, plural, name, subresource, tail, has_proxy_prefix: false })
    }

    /// What follows a `/proxy/` prefix.
    fn proxied_resource(&mut self, group: &str, version: &str) -> Result<Resource, ApiError> {
        let pair = |segments: &mut Self| {
            let (plural, name) = (segments.next()?, segments.next()?);
            plural.zip(name).ok_or_else(|| ApiError::not_found("a resource and a name have to follow /proxy/"))
        };
        let (namespace, (plural, name)) = match pair(self)? {
            (plural, namespace) if plural == "namespaces" => (Some(namespace), pair(self)?),
            cluster_scoped => (None, cluster_scoped),
        };
        Ok(Resource {
            group: group.to_owned(),
            version: version.to_owned(),
            namespace,
            plural,
            name: Some(name),
            subresource: Some("proxy".to_owned()),
            tail: self.0.to_owned(),
            has_proxy_prefix: true,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(method: &str, target: &str) -> Result<String, u16> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = ApiRequest::parse(&method.parse().unwrap(), path, query).map_err(|error| error.code.as_u16())?;
        let verb = request.verb.as_str();
        let Some(resource) = request.resource else { return Ok(format!("{verb} -")) };
        let [namespace, name, subresource] =
            [&resource.namespace, &resource.name, &resource.subresource].map(|part| part.as_deref().unwrap_or("-"));
        Ok(format!("{verb} {namespace} {} {name} {subresource}{}", resource.qualified_plural(), resource.tail))
    }

    #[test]
    fn requests_read_as_the_api_server_reads_them() {
        for (method, target, expected) in [
            ("GET", "/apis/apps/v1/", "get -"),
            ("GET", "/version", "get -"),
            ("GET", "/api/v1/pods/", "list - pods - -"),
            ("HEAD", "/api/v1/namespaces/a", "get - namespaces a -"),
            ("PUT", "/api/v1/namespaces/a/finalize", "update - namespaces a finalize"),
            ("GET", "/api/v1/namespaces/a/pods?watch", "watch a pods - -"),
            ("GET", "/api/v1/pods?watch=FALSE&watch=1", "list - pods - -"),
            ("GET", "/api/v1/pods?watch=0", "list - pods - -"),
            ("GET", "/api/v1/pods?watch=1;x", "list - pods - -"),
            ("GET", "/api/v1/watch/namespaces/a/pods/p", "watch a pods p -"),
            ("GET", "/api/v1/nodes/n%40east?watch=1", "get - nodes n@east -"),
            ("DELETE", "/apis/apps/v1/namespaces/a/deployments", "deletecollection a deployments.apps - -"),
            ("POST", "/api/v1/namespaces/a/pods/p/proxy/x%2Fy//z/", "create a pods p proxy/x%2Fy//z/"),
            ("OPTIONS", "/api/v1/nodes/n/proxy/", "get - nodes n proxy/"),
            ("PUT", "/apis/g/v1/proxy/namespaces/a/targets/t/x//y", "update a targets.g t proxy/x//y"),
        ] {
            assert_eq!(read(method, target).as_deref(), Ok(expected), "{method} {target}");
        }
    }

    #[test]
    fn paths_that_could_be_read_two_ways_are_refused() {
        for path in [
            "//api/v1/pods",
            "/api//v1/pods",
            "/api/v1/pods//",
            "/healthz/../api/v1/pods",
            "/api/v1/namespaces/a/pods/%2e%2E",
            "/api/v1/namespaces/a%2Fpods",
            "/api/v1/namespaces/a/pods/p/log/../exec",
            "/api/v1/nodes/n/proxy/..%2F..%2Fsecrets",
            "/api/v1/nodes/%ff",
        ] {
            assert_eq!(read("GET", path), Err(400), "{path}");
        }
        assert_eq!(read("GET", "/apis/g/v1/proxy/targets/t/../../../secrets"), Err(400));
        assert_eq!([read("TRACE", "/api"), read("OPTIONS", "/api/v1/pods")], [Err(405), Err(405)]);
    }

    #[test]
    fn a_legacy_verb_is_not_taken_for_a_resource() {
        assert_eq!(read("GET", "/api/v1/watch/watch/secrets"), Err(404));
        assert_eq!(read("GET", "/api/v1/watch/proxy/nodes"), Err(404));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_rebuilt_path_means_the_same(
            path in "/api(s/g)?/v1(/(namespaces|watch|status|proxy|%2[0-9eEF]|[a.@%?é]{0,3})){0,7}",
        ) {
            if let Ok(ApiRequest { resource: Some(resource), .. }) = ApiRequest::parse(&Method::GET, &path, "")
            {
                let again = ApiRequest::parse(&Method::GET, &resource.path(), "").unwrap();
                prop_assert_eq!(again.resource, Some(resource));
            }
        }
    }
}
