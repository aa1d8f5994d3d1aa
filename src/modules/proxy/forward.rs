//! Relaying a request to one member, and its reply back, unchanged.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    call::{Call, Payload, RequestedUpgrade, exchange, from_member},
    proxied,
    slot::Slot,
    streams,
    streams::OpenStreamGuard,
};
use crate::{
    members::Member,
    net::{
        body::guarded,
        direct::ForApplication,
        kube_http::{ApiError, ApiRequest, Body, Resource, Response, Verb, headers},
        transport::Upgrade,
    },
};

/// How long a member may take to answer. It is a little over the API server's own limit, so that its more precise error
/// comes first.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);
/// How long a stream may go unread before it counts as a request too.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a watch may go unread before it is ended, as API servers do too. A log may wait in a pager for as long as
/// it likes.
const UNREAD_WATCH_TIMEOUT: Duration = Duration::from_mins(1);
/// The size of the buffer for each direction of an upgraded connection.
const COPY_BUFFER_BYTES: usize = 32 << 10;
/// The memory of an upgraded connection: those buffers, and a connection of its own to the member.
pub const UPGRADE_BYTES: usize = 192 << 10;

/// The slot for a member's reply to `api` that goes back unchanged.
pub fn slot(api: &ApiRequest) -> Slot {
    match api.verb {
        _ if api.is_long_running() => Slot::FORWARDED_STREAM,
        Verb::List => Slot::DOWNLOAD,
        _ => Slot::FORWARDED,
    }
}

/// The memory to reserve for relaying `api`.
pub fn memory(api: &ApiRequest) -> usize {
    if api.upgrade.is_some() { UPGRADE_BYTES } else { slot(api).bytes() }
}

/// Relays the call to `member`. `target` is the path and query on the member, and `resource` what they mean there.
pub async fn forward(
    call: &Arc<Call>,
    member: Arc<Member>,
    resource: Option<&Resource>,
    target: String,
    payload: Payload,
) -> Result<Response, ApiError> {
    call.notes.served_by([member.name.as_str()]);
    let relay = async {
        if let Some(requested) = payload.upgrade {
            return Box::pin(upgrade(call, &member, resource, target, requested)).await;
        }
        let mut request = call.forwarded_request(&member, target, payload.body)?;
        if resource.is_some_and(Resource::is_proxied) {
            request.extensions_mut().insert(ForApplication);
        }
        let mut response = if call.api.is_long_running() {
            let response = proxied::vet(call, &member, resource, member.backend.send(request).await?).await?;
            response.map(|body| while_allowed(call.clone(), member.clone(), resource.cloned(), body))
        } else {
            member.backend.log_in().await?;
            timeout(REQUEST_TIMEOUT, exchange(&member, request)).await.map_err(|_| no_answer(REQUEST_TIMEOUT))??
        };
        headers::remove_hop_by_hop(response.headers_mut());
        Ok(response)
    };
    relay.await.map_err(from_member(&member))
}

/// The 504 for a member that has not answered within `limit`.
pub fn no_answer(limit: Duration) -> ApiError {
    ApiError::timeout(format!("no answer within {limit:?}"))
}

/// Relays a long-running `body` for as long as the caller has access to it.
fn while_allowed(call: Arc<Call>, member: Arc<Member>, resource: Option<Resource>, mut body: Body) -> Body {
    streams::produce(|chunks| async move {
        let progress = watch::Sender::new(Progress::default());
        let relay = async {
            while let Some(frame) = body.frame().await {
                let chunk =
                    frame.map_err(|error| ApiError::bad_gateway(error.to_string()))?.into_data().unwrap_or_default();
                progress.send_modify(|progress| progress.received += 1);
                if chunks.send(guarded(chunk, CountSent(progress.clone()))).await.is_err() {
                    break;
                }
            }
            Ok(None)
        };
        // A watch that ends cleanly is resumed, and the retry learns why. A log that ends cleanly looks complete.
        let is_watch = call.api.verb == Verb::Watch;
        tokio::select! {
            biased;
            error = streams::access_lost(&call, &member, resource.as_ref()) => {
                if is_watch { Ok(None) } else { Err(error) }
            }
            () = call.proxy.draining.cancelled(), if is_watch => Ok(None),
            relayed = relay => relayed,
            Err(error) = charge_while_unread(&call, progress.subscribe()) => Err(error),
        }
    })
}

/// How many of a stream's chunks have come from the member, and how many of those have gone to the caller.
#[derive(Clone, Copy, Default)]
struct Progress {
    received: u64,
    sent: u64,
}

/// Counts its chunk as sent when that is dropped.
struct CountSent(watch::Sender<Progress>);

impl Drop for CountSent {
    fn drop(&mut self) {
        self.0.send_modify(|progress| progress.sent += 1);
    }
}

/// Counts a stream as a request whenever its caller leaves it unread. Fails when the stream has to end for that.
async fn charge_while_unread(call: &Call, mut progress: watch::Receiver<Progress>) -> Result<(), ApiError> {
    let limit = if call.api.verb == Verb::Watch { UNREAD_WATCH_TIMEOUT } else { Duration::MAX };
    while let Ok(before) = progress.wait_for(|now| now.received > now.sent).await.map(|now| *now) {
        sleep(STALL_TIMEOUT).await;
        if progress.borrow().sent == before.sent {
            let _permit = call.proxy.quotas.requests.acquire(&call.caller, 1).await?;
            let resumed = progress.wait_for(|now| now.sent > before.sent).map(drop);
            timeout(limit, resumed).await.map_err(|_| ApiError::timeout("the caller has stopped reading"))?;
        }
    }
    Ok(())
}

/// Relays an upgrade, and then bytes in both directions. The caller's bytes reach the member only after the member's
/// 101, and only on a connection of their own.
async fn upgrade(
    call: &Arc<Call>,
    member: &Arc<Member>,
    resource: Option<&Resource>,
    target: String,
    requested: RequestedUpgrade,
) -> Result<Response, ApiError> {
    let protocol = requested.protocol;
    let mut request = call.forwarded_request(member, target, Body::empty())?;
    request.headers_mut().remove(http::header::CONTENT_LENGTH);
    headers::set_upgrade(request.headers_mut(), protocol);
    member.backend.log_in().await?;
    let upgraded =
        timeout(REQUEST_TIMEOUT, member.backend.upgrade(request)).await.map_err(|_| no_answer(REQUEST_TIMEOUT))?;
    let (mut agreed, mut member_side) = match upgraded? {
        Upgrade::Switched(agreed, io) => (agreed, io),
        // That is the reply to an ordinary request, which was neither authorized nor logged.
        Upgrade::Refused(response) if response.status().is_success() => {
            return Err(ApiError::bad_gateway(format!(
                "it did not switch to {protocol}; ask without an Upgrade header"
            )));
        }
        Upgrade::Refused(response) => {
            let mut response = proxied::vet(call, member, resource, response).await?;
            headers::remove_hop_by_hop(response.headers_mut());
            // The API server's own refusal holds nothing to check access to.
            let application = resource.filter(|resource| resource.is_proxied()).cloned();
            return Ok(response.map(|body| while_allowed(call.clone(), member.clone(), application, body)));
        }
    };
    if headers::upgrade_protocol(&agreed) != Some(protocol) {
        return Err(ApiError::bad_gateway(format!("it switched to another protocol than {protocol}")));
    }

    let call = call.clone();
    let member = member.clone();
    let resource = resource.cloned();
    call.proxy.tasks.clone().spawn(async move {
        let _open = OpenStreamGuard::enter();
        let splice = async {
            let mut caller_side = TokioIo::new(requested.connection.await.ok()?);
            tokio::io::copy_bidirectional_with_sizes(
                &mut caller_side,
                &mut member_side,
                COPY_BUFFER_BYTES,
                COPY_BUFFER_BYTES,
            )
            .await
            .ok()
        };
        tokio::select! {
            _ = splice => {}
            () = call.account.evicted() => {}
            _ = streams::access_lost(&call, &member, resource.as_ref()) => {}
            () = call.proxy.draining.cancelled(), if call.api.verb == Verb::Watch => {}
        }
    });
    headers::remove_hop_by_hop(&mut agreed);
    Ok(switching_protocols(agreed, protocol))
}

/// A 101 reply with the `agreed` headers.
pub fn switching_protocols(agreed: http::HeaderMap, protocol: &'static str) -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    *response.headers_mut() = agreed;
    headers::set_upgrade(response.headers_mut(), protocol);
    response
}
