//! A member's version and OpenAPI, with which the hub's Argo CD renders charts and diffs. Only our agent serves them.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, header};

use super::requests::{Answer, OpenRequests};
use crate::{
    link::argocd::live::{DOCUMENT, Message, ResourceRequest},
    net::{
        body::guarded,
        kube_http::{ApiError, Response, reply},
        memory::Account,
    },
};

pub async fn ask(
    requests: &Arc<OpenRequests>,
    account: &Account,
    path: &str,
    headers: &HeaderMap,
) -> Result<Response, ApiError> {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or("application/json");
    let mut request = requests.open(account)?;
    let message = Message::Resource(ResourceRequest {
        uuid: request.uuid().to_owned(),
        method: "GET".to_owned(),
        resource: DOCUMENT.to_owned(),
        name: path.to_owned(),
        params: Some([("accept".to_owned(), accept.to_owned())].into()),
        ..ResourceRequest::default()
    });
    let pick = |answer| if let Answer::Resource(reply) = answer { Some(reply) } else { None };
    let (answer, memory) = request.ask(message, pick).await?;
    let document = BASE64_STANDARD.decode(answer.resource).ok().filter(|_| answer.status == 200);
    let missing = || {
        ApiError::not_found(format!(
            "the agent does not serve {path}; it may be older than the hub, or have argocd.live_view off"
        ))
    };
    let media_type = if accept.contains("protobuf") { "application/octet-stream" } else { "application/json" };
    Ok(reply(media_type, guarded(document.ok_or_else(missing)?, memory)))
}
