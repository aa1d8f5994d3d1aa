//! Replies of an application that a member's API server proxies, such as a pod or a service. Its 401s and redirects are
//! its own, and say nothing about flagship's credential.

use http::{HeaderValue, StatusCode, Uri, header};
use percent_encoding::percent_decode_str;

use super::call::{Call, exchange, reject_unsafe_response};
use crate::{
    members::Member,
    net::kube_http::{ApiError, Body, Request, Resource, Response},
    util::text::truncate,
};

const MAX_SHOWN_LOCATION_BYTES: usize = 200;

/// The member's `response` for `resource`, if it is safe to pass on.
pub async fn vet(
    call: &Call,
    member: &Member,
    resource: Option<&Resource>,
    mut response: Response,
) -> Result<Response, ApiError> {
    let Some(resource) = resource.filter(|resource| resource.is_proxied()) else {
        return reject_unsafe_response(response);
    };
    match response.status() {
        StatusCode::UNAUTHORIZED => {
            // Only the API server itself would refuse this too.
            let mut probe = Request::new(Body::empty());
            *probe.uri_mut() = Uri::from_static("/version");
            Box::pin(exchange(member, probe)).await.map(|_| response)
        }
        code if code.is_redirection() && code != StatusCode::NOT_MODIFIED => {
            let Some(location) = response.headers().get(header::LOCATION) else { return Ok(response) };
            let location = String::from_utf8_lossy(location.as_bytes()).into_owned();
            let on_member = Resource { tail: String::new(), ..resource.clone() }.path();
            let on_proxy = call.head.uri.path().strip_suffix(&resource.tail);
            let rewritten = on_proxy.zip(within_application(&location, &on_member, &resource.tail));
            let rewritten = rewritten.and_then(|(root, rest)| HeaderValue::try_from(format!("{root}{rest}")).ok());
            // Clients would follow any other, with their hub credential, to wherever the application likes.
            let rewritten = rewritten.ok_or_else(|| {
                let target = truncate(location.split('?').next().unwrap_or_default(), MAX_SHOWN_LOCATION_BYTES);
                ApiError::bad_gateway(format!(
                    "it answered with a redirect to {target:?}, outside the application; use kubectl port-forward"
                ))
            })?;
            response.headers_mut().insert(header::LOCATION, rewritten);
            Ok(response)
        }
        _ => reject_unsafe_response(response),
    }
}

/// Where `location` leads from the page `current`, both below the application's `root`. `None` if it leads elsewhere.
fn within_application(location: &str, root: &str, current: &str) -> Option<String> {
    let (path, suffix) = location.split_at(location.find(['?', '#']).unwrap_or(location.len()));
    let has_scheme = path.split('/').next()?.contains(':');
    let absolute = match path.split_once("//") {
        // The host is dropped, so it does not matter by which name the member knows itself.
        Some(("" | "http:" | "https:", rest)) => rest[rest.find('/')?..].to_owned(),
        _ if has_scheme => return None,
        _ if path.starts_with('/') => path.to_owned(),
        _ if path.is_empty() => format!("{root}{current}"),
        _ => format!("{}/{path}", format!("{root}{current}").rsplit_once('/')?.0),
    };
    let mut segments = Vec::new();
    for segment in absolute.split('/') {
        match segment {
            "." => {}
            ".." => _ = segments.pop()?,
            _ => segments.push(segment),
        }
    }
    if absolute.ends_with("/.") || absolute.ends_with("/..") {
        segments.push("");
    }
    let resolved = segments.join("/");
    let rest = resolved.strip_prefix(root).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
    // Browsers see dot segments in more spellings, and skip tabs.
    let climbs = percent_decode_str(rest).decode_utf8_lossy().split(['/', '\\']).any(|part| matches!(part, "." | ".."));
    (!climbs && !location.contains(char::is_control)).then(|| format!("{rest}{suffix}"))
}

#[test]
fn only_a_redirect_that_stays_within_the_application_is_passed_on() {
    let resolve = |location| within_application(location, "/pods/p/proxy", "/a/b");
    for (location, expected) in [
        ("/pods/p/proxy/", "/"),
        ("/pods/p/proxy/login?next=//x#y", "/login?next=//x#y"),
        ("https://10.0.0.1:6443/pods/p/proxy/x", "/x"),
        ("c", "/a/c"),
        ("../c/.", "/c/"),
        ("?page=2", "/a/b?page=2"),
    ] {
        assert_eq!(resolve(location).as_deref(), Some(expected), "{location}");
    }
    for location in [
        "https://elsewhere.example/",
        "//elsewhere.example",
        "javascript:x",
        "/",
        "/pods/p/proxy2",
        "../../secrets",
        "/pods/p/proxy/%2e%2e/exec",
        "/pods/p/proxy/..\\exec",
        "/pods/p/proxy/.\t./exec",
    ] {
        assert_eq!(resolve(location), None, "{location}");
    }
}
