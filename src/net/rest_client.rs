//! Small requests to services that are not API servers. Redirects are never followed, and errors never quote a reply.

use std::time::Duration;

use http::{StatusCode, Uri, header};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    dial::Protocol,
    endpoint::is_loopback,
    error::{Reason, TransportError},
    kube_http::{Body, headers::retry_after, read_body},
    pool::{handshake_http1, lost, origin_form},
    tls::Trust,
};

/// How long a request may take: longer than Proxmox takes to say that a credential is wrong.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 16 << 20;

pub struct Reply {
    pub code: StatusCode,
    /// Null if the body is not JSON.
    pub json: Value,
    pub retry_after: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("must be https://HOST[:PORT], with no path or user name")]
pub struct InvalidUrl;

/// Checks a configured URL. Plain HTTP is for loopback, unless `allows_plain`.
pub fn check_url(text: &str, allows_plain: bool) -> Result<(), InvalidUrl> {
    let is_usable = |url: &Uri| {
        let is_private = is_private_url(text) || (allows_plain && url.scheme_str() == Some("http"));
        is_private && url.path() == "/" && !text.contains(['@', '?', '#'])
    };
    text.parse().ok().filter(is_usable).map(drop).ok_or(InvalidUrl)
}

/// Whether a URL is of HTTPS or of loopback, and has no place for a credential, which a log would show.
pub fn is_private_url(text: &str) -> bool {
    let is_private =
        |url: Uri| url.scheme_str() == Some("https") || (url.scheme_str() == Some("http") && is_loopback(&url));
    text.parse().is_ok_and(is_private) && !text.contains(['@', '?', '#'])
}

pub fn form(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

/// A GET, or with a `form` a POST. HTTPS goes through the proxy that the environment names; plain HTTP never does.
pub async fn send(
    trust: &Trust,
    url: &str,
    headers: &[(&str, &str)],
    form: Option<String>,
) -> Result<Reply, TransportError> {
    send_body(trust, url, headers, form.map(|form| ("application/x-www-form-urlencoded", form))).await
}

/// Like [`send`], for a body of any media type.
pub async fn send_body(
    trust: &Trust,
    url: &str,
    headers: &[(&str, &str)],
    body: Option<(&'static str, String)>,
) -> Result<Reply, TransportError> {
    let mut request = http::Request::builder().uri(url).header(header::USER_AGENT, "flagship");
    if let Some((media_type, _)) = body {
        request = request.method("POST").header(header::CONTENT_TYPE, media_type);
    }
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let unusable =
        || TransportError::new(Reason::InvalidServer, "the URL or a credential has characters that cannot be sent");
    let request = request.body(body.map_or_else(Body::empty, |(_, text)| text.into())).map_err(|_| unusable())?;

    let exchange = async {
        let io = super::connect::connect(request.uri(), trust, None, Protocol::Http1).await?;
        let response = handshake_http1(io).await?.send_request(origin_form(request)).await.map_err(lost)?;
        let code = response.status();
        let retry_after = retry_after(response.headers());
        let body = read_body(Body::new(response.into_body()), MAX_REPLY_BYTES).await.map_err(lost)?;
        Ok(Reply { code, json: serde_json::from_slice(&body).unwrap_or_default(), retry_after })
    };
    timeout(REQUEST_TIMEOUT, exchange)
        .await
        .map_err(|_| TransportError::new(Reason::Unreachable, format!("no answer within {REQUEST_TIMEOUT:?}")))?
}
