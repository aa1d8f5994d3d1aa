//! Input: a byte that chooses what follows, which is a request's target, its `Accept` header or its protobuf body.

#![no_main]

use flagship::fuzzing::{ApiRequest, Query, Resource, Verb, accept::JsonAccept, protobuf, split};
use http::{HeaderMap, HeaderValue, Method, header, uri::PathAndQuery};
use prost::Message;

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'a', rest @ ..] => accept(rest),
    [b'b', rest @ ..] => body(rest),
    [b'c', rest @ ..] => target(&Method::POST, rest),
    [b'd', rest @ ..] => target(&Method::DELETE, rest),
    [_, rest @ ..] => target(&Method::GET, rest),
    [] => {}
});

fn target(method: &Method, raw: &[u8]) {
    let Ok(target) = PathAndQuery::try_from(raw) else { return };
    let mut path = target.path();
    let raw_query = target.query().unwrap_or_default();
    let is_watch = query(raw_query);
    if let Ok(Some((scope, rest))) = split(path) {
        assert!(rest.is_empty() || rest.starts_with('/'));
        let (resource, name) = scope.resource_and_name();
        let before = segments(path.strip_suffix(rest).unwrap());
        let before: Vec<_> = before.iter().map(String::as_str).collect();
        assert!(matches!(before[..], [a, b] | ["apis", _, "v1alpha1", a, b, "proxy"] if (a, b) == (resource, name)));
        path = rest;
    }
    let Ok(request) = ApiRequest::parse(method, path, raw_query) else { return };
    assert!(!segments(path).iter().any(|segment| segment == "." || segment == ".."));
    let without_tail = request.resource.clone().map(|resource| Resource { tail: String::new(), ..resource });
    // Below a `/proxy/` prefix, only the aggregated API knows what a path means.
    if !without_tail.as_ref().is_some_and(|resource| resource.has_proxy_prefix) {
        assert_eq!((request.verb, without_tail), as_the_api_server_reads(method, path, is_watch));
    }
    if let Some(resource) = request.resource {
        let rebuilt = PathAndQuery::try_from(resource.path()).unwrap();
        assert_eq!(ApiRequest::parse(method, rebuilt.path(), "").ok().and_then(|again| again.resource), Some(resource));
    }
}

/// Decodes percent escapes, and also returns whether every escape was valid.
fn unescape(text: &str) -> (String, bool) {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    let mut is_valid = true;
    while let Some(&byte) = rest.split_off_first() {
        let digit = |at: usize| char::from(*rest.get(at)?).to_digit(16);
        if let (b'%', Some(high), Some(low)) = (byte, digit(0), digit(1)) {
            bytes.push((high * 16 + low) as u8);
            rest = &rest[2..];
        } else {
            is_valid &= byte != b'%';
            bytes.push(byte);
        }
    }
    (String::from_utf8_lossy(&bytes).into_owned(), is_valid)
}

/// The API server decodes a path first, and splits it then.
fn segments(path: &str) -> Vec<String> {
    unescape(path).0.trim_matches('/').split('/').map(str::to_owned).collect()
}

fn as_the_api_server_reads(method: &Method, path: &str, is_watch: bool) -> (Verb, Option<Resource>) {
    let verb = Verb::of(method).unwrap();
    let segments = segments(path);
    let segments: Vec<_> = segments.iter().map(String::as_str).collect();
    let (group, version, rest) = match segments[..] {
        ["api", version, _, ..] => ("", version, &segments[2..]),
        ["apis", group, version, _, ..] => (group, version, &segments[3..]),
        _ => return (verb, None),
    };
    let (verb, rest) = rest.strip_prefix(&["watch"]).map_or((verb, rest), |rest| (Verb::Watch, rest));
    let (namespace, rest) = match rest {
        ["namespaces", name, inner, ..] if !matches!(*inner, "status" | "finalize") => (Some(*name), &rest[2..]),
        _ => (None, rest),
    };
    let verb = match (verb, rest) {
        (Verb::Get, [_]) if is_watch => Verb::Watch,
        (Verb::Get, [_]) => Verb::List,
        (Verb::Delete, [_]) => Verb::DeleteCollection,
        _ => verb,
    };
    let resource = Resource {
        group: group.into(),
        version: version.into(),
        namespace: namespace.map(Into::into),
        plural: rest[0].into(),
        name: rest.get(1).copied().map(Into::into),
        subresource: rest.get(2).copied().map(Into::into),
        ..Resource::default()
    };
    (verb, Some(resource))
}

/// Compares with Go's reading, and returns whether that asks for a watch.
fn query(raw: &str) -> bool {
    let query = Query::parse(raw);
    assert_eq!(Query::parse(query.to_string().strip_prefix('?').unwrap_or_default()), query);
    let pair = |pair: &str| {
        let spaced = pair.replace('+', " ");
        let (key, value) = spaced.split_once('=').unwrap_or((&spaced, ""));
        (!pair.is_empty() && !pair.contains(';') && unescape(pair).1).then(|| (unescape(key).0, unescape(value).0))
    };
    let pairs: Vec<_> = raw.split('&').filter_map(pair).collect();
    let first = |wanted: &str| pairs.iter().find(|(key, _)| key == wanted).map(|(_, value)| value.as_str());
    for key in pairs.iter().map(|(key, _)| key.as_str()).chain(["watch", "limit"]) {
        assert_eq!(query.get(key), first(key).unwrap_or_default());
    }
    // Go folds case by Unicode's rules, under which the long s is an s.
    let is_watch =
        first("watch").is_some_and(|value| value != "0" && !value.replace('ſ', "s").eq_ignore_ascii_case("false"));
    assert_eq!(query.flag("watch"), is_watch);
    is_watch
}

fn accept(raw: &[u8]) {
    let negotiate = |value| JsonAccept::negotiate(&HeaderMap::from_iter([(header::ACCEPT, value)])).ok();
    let Some(json) = HeaderValue::from_bytes(raw).ok().and_then(negotiate) else { return };
    let mut choices = str::from_utf8(json.header.as_bytes()).unwrap().split(',');
    assert!(choices.all(|choice| choice.split(';').next() == Some("application/json")));
    let again = negotiate(json.header.clone()).unwrap();
    assert_eq!((again.header, again.form), (json.header, json.form));
}

/// Like the envelope, object and metadata of the Kubernetes API.
#[derive(Message, PartialEq)]
struct Outer {
    #[prost(bytes = "vec", repeated, tag = "1")]
    neighbours: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "2")]
    inner: Vec<Inner>,
}

#[derive(Message, PartialEq)]
struct Inner {
    #[prost(bytes = "vec", optional, tag = "1")]
    name: Option<Vec<u8>>,
    #[prost(uint64, tag = "2")]
    number: u64,
}

fn body(message: &[u8]) {
    let Ok(fields) = protobuf::fields(message) else { return };
    assert_eq!(fields.iter().map(|field| field.encoded).collect::<Vec<_>>().concat(), message);
    assert!(<()>::decode(message).is_ok(), "only what prost reads is taken");
    if let Ok(inner) = Inner::decode(message) {
        assert_eq!(protobuf::payload(message, 1), Ok(inner.name.as_deref()));
    }
    let longer = |name: &[u8]| [name, b"@east"].concat();
    if let Ok(mut outer) = Outer::decode(message)
        && let Ok(rewritten) = protobuf::rewrite(message, &[2, 1], &mut |name| Some(longer(name)))
    {
        for name in outer.inner.iter_mut().flat_map(|inner| &mut inner.name) {
            *name = longer(name);
        }
        assert_eq!(Outer::decode(&*rewritten), Ok(outer));
    }
}
