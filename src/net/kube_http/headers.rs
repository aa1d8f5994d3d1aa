//! Headers with a meaning to Kubernetes, or to one hop only.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

pub const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");
pub const IMPERSONATE_GROUP: HeaderName = HeaderName::from_static("impersonate-group");
pub const IMPERSONATE_UID: HeaderName = HeaderName::from_static("impersonate-uid");
pub const IMPERSONATE_EXTRA: &str = "impersonate-extra-";
/// The prefix of a WebSocket subprotocol that carries a token, since browsers cannot set headers on a WebSocket.
pub const BEARER_SUBPROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
pub const WEBSOCKET: &str = "websocket";

/// The characters that are percent-encoded in the key of an extra attribute.
const EXTRA_KEY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// The items of a comma-separated header, over all its lines.
pub fn items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
    let items = lines.flat_map(|line| line.split(|&byte| byte == b','));
    items.filter_map(|item| str::from_utf8(item).ok()).map(str::trim).filter(|item| !item.is_empty())
}

/// The protocol that a request asks to switch to, if it is one that Kubernetes speaks. Others, `h2c` above all,
/// could turn a connection that carries flagship's credential into a channel for requests that it never sees.
pub fn upgrade_protocol(headers: &HeaderMap) -> Option<&'static str> {
    let known = known_protocol(headers.get(header::UPGRADE)?.as_bytes());
    known.filter(|_| items(headers, &header::CONNECTION).any(|item| item.eq_ignore_ascii_case("upgrade")))
}

/// The usual spelling of `name`, if it is a protocol that Kubernetes upgrades to.
pub fn known_protocol(name: &[u8]) -> Option<&'static str> {
    [WEBSOCKET, "SPDY/3.1"].into_iter().find(|protocol| protocol.as_bytes().eq_ignore_ascii_case(name))
}

/// Sets the two headers that ask for, or agree to, an upgrade to `protocol`.
pub fn set_upgrade(headers: &mut HeaderMap, protocol: &'static str) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static(protocol));
}

/// The token in the `Authorization` header, or else in a WebSocket subprotocol.
pub fn bearer_token(headers: &HeaderMap) -> Option<String> {
    let from_header = || {
        let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
    };
    let from_subprotocol = || {
        let encoded =
            items(headers, &header::SEC_WEBSOCKET_PROTOCOL).find_map(|name| name.strip_prefix(BEARER_SUBPROTOCOL))?;
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
    };
    from_header().or_else(from_subprotocol).filter(|token| !token.is_empty())
}

pub fn accepts_gzip(headers: &HeaderMap) -> bool {
    items(headers, &header::ACCEPT_ENCODING).any(|item| {
        let (coding, weight) = item.split_once(';').unwrap_or((item, ""));
        let is_refused = weight.trim().strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0_f32));
        coding.trim().eq_ignore_ascii_case("gzip") && !is_refused
    })
}

pub fn is_gzipped(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding == "gzip")
}

/// How long a reply asks to be left alone, which it may give in seconds or as a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    let until_date = || {
        let at = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(at.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
    };
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Removes every header for which `unwanted` holds.
pub fn remove_if(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let names: Vec<HeaderName> = headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

/// Removes the headers that are about one connection, and so must not be forwarded.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<String> = items(headers, &header::CONNECTION).map(str::to_ascii_lowercase).collect();
    remove_if(headers, |name| {
        matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
            || name.starts_with("proxy-")
            || named.iter().any(|hop| hop == name)
    });
}

/// The name of the header that impersonates the extra attribute `key`. Servers lower-case the name and then decode it,
/// so capitals survive only when encoded.
pub fn extra_header(key: &str) -> Option<HeaderName> {
    let mut name = IMPERSONATE_EXTRA.to_owned();
    for letter in key.chars() {
        match letter {
            'A'..='Z' => name += &format!("%{:02x}", u32::from(letter)),
            _ => name.extend(utf8_percent_encode(letter.encode_utf8(&mut [0; 4]), EXTRA_KEY)),
        }
    }
    name.parse().ok()
}

/// The key of an extra attribute, if `name` is `prefix` followed by one.
pub fn extra_key(name: &HeaderName, prefix: &str) -> Option<String> {
    Some(percent_decode_str(name.as_str().strip_prefix(prefix)?).decode_utf8_lossy().into_owned())
}

/// A `Warning` value that kubectl prints. Whatever `text` holds, it stays one line of printable ASCII.
pub fn warning(text: &str) -> HeaderValue {
    let printable: String =
        text.chars().map(|letter| if letter == ' ' || letter.is_ascii_graphic() { letter } else { '?' }).collect();
    let quoted = printable.replace('\\', "\\\\").replace('"', "\\\"");
    HeaderValue::try_from(format!("299 - \"{quoted}\"")).unwrap_or(HeaderValue::from_static("299 - \"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn extra_keys_survive_the_servers_lower_casing() {
        let name = extra_header("Example.com/100%").unwrap();
        assert_eq!(name, "impersonate-extra-%45xample.com%2f100%25");
        assert_eq!(extra_key(&name, IMPERSONATE_EXTRA).unwrap(), "Example.com/100%");
    }

    #[test]
    fn only_kubernetes_protocols_are_upgrades() {
        let asking = |protocol| upgrade_protocol(&map(&[("connection", "keep-alive, Upgrade"), ("upgrade", protocol)]));
        assert_eq!(
            (asking("WebSocket"), asking("spdy/3.1"), asking("h2c")),
            (Some("websocket"), Some("SPDY/3.1"), None)
        );
        assert_eq!(upgrade_protocol(&map(&[("upgrade", "websocket")])), None);
    }

    #[test]
    fn gzip_with_zero_weight_is_refused() {
        assert!(accepts_gzip(&map(&[("accept-encoding", "br, GZIP;q=0.5")])));
        assert!(!accepts_gzip(&map(&[("accept-encoding", "gzip; q=0")])));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let seconds = |text| retry_after(&map(&[("retry-after", text)])).map(|delay| delay.as_secs());
        assert_eq!(["60", "Wed, 21 Oct 2015 07:28:00 GMT", "-1", "soon"].map(seconds), [Some(60), Some(0), None, None]);
        assert!(seconds("Thu, 01 Jan 2099 00:00:00 GMT") > Some(86_400));
    }

    #[test]
    fn a_warning_stays_one_quoted_string() {
        assert_eq!(warning("a \"b\"\r\n\\é"), r#"299 - "a \"b\"??\\?""#);
    }
}
