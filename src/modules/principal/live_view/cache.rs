//! A member's Redis as two requests: a value, and a subscription whose body has one byte for each notification.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, stream};
use http::StatusCode;
use tokio::time::{Instant, Interval, interval_at};

use super::{
    charge_to,
    requests::{Answer, OpenRequest, OpenRequests},
};
use crate::{
    link::{
        argocd::live::{
            Empty, MAX_PAYLOAD_BYTES, Message, RedisChannel, RedisKey, RedisMessage, RedisReply, RedisRequest,
        },
        tunnel::pipe,
        unique_id,
    },
    net::{
        body::guarded,
        error::TransportError,
        kube_http::{ApiError, ApiRequest, Body, BodyError, Request, Response, read_body_within},
        memory::{Account, Allowance},
        rest_client::form,
        transport::Transport,
    },
    util::text::truncate,
};

pub const PREFIX: &str = "/cache/";
const VALUE_PATH: &str = "/cache/value";
const SUBSCRIPTION_PATH: &str = "/cache/subscription";
/// An agent keeps a subscription for as long as its connection is pinged.
const PING_INTERVAL: Duration = Duration::from_mins(1);
const MAX_ERROR_BYTES: usize = 256;

/// Why a member's cache could not be read.
#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error(transparent)]
    InvalidKey(#[from] http::Error),
    #[error(transparent)]
    Unreachable(#[from] TransportError),
    /// The message of the agent, or of the replica that holds its session.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Body(#[from] BodyError),
}

/// The value of a key, through the live view `view`. For as long as it is kept, `account` pays for it and for one copy.
pub async fn get(view: &dyn Transport, account: &Account, key: &str) -> Result<Option<Bytes>, CacheError> {
    let Some(body) = call(view, account, VALUE_PATH, key).await? else { return Ok(None) };
    let mut memory = Allowance::new(account, 0);
    let value = read_body_within(body, MAX_PAYLOAD_BYTES, &mut memory, 0).await?;
    Ok(Some(guarded(value, memory)))
}

/// The notifications on a channel, through the live view `view`.
pub async fn subscribe(
    view: &dyn Transport,
    account: &Account,
    channel: &str,
) -> Result<impl Stream<Item = Result<Bytes, axum::Error>> + use<>, CacheError> {
    Ok(call(view, account, SUBSCRIPTION_PATH, channel).await?.unwrap_or_default().into_data_stream())
}

async fn call(view: &dyn Transport, account: &Account, path: &str, key: &str) -> Result<Option<Body>, CacheError> {
    let request: Request = http::Request::get(format!("{path}?{}", form(&[("key", key)]))).body(Body::empty())?;
    let response = view.send(charge_to(account, request)).await?;
    match response.status() {
        StatusCode::OK => Ok(Some(response.into_body())),
        StatusCode::NOT_FOUND => Ok(None),
        _ => Err(CacheError::Refused(ApiError::from_response(response).await.message)),
    }
}

/// Answers a request of [`get`] or [`subscribe`] by asking the agent.
pub async fn ask(requests: &Arc<OpenRequests>, account: &Account, api: &ApiRequest) -> Result<Response, ApiError> {
    let request = requests.open(account)?;
    let key = api.query.get("key").to_owned();
    if api.path == VALUE_PATH { ask_for_value(request, key).await } else { ask_for_subscription(request, key).await }
}

async fn ask_for_value(mut request: OpenRequest, key: String) -> Result<Response, ApiError> {
    let get = message(&request, RedisRequest { get: Some(RedisKey { key }), ..Default::default() });
    let (value, memory) = request.ask(get, |answer| redis_reply(answer)?.get).await?;
    check(&value.error)?;
    if !value.cache_hit {
        return Err(ApiError::not_found(""));
    }
    Ok(Response::new(guarded(value.bytes.unwrap_or_default().0, memory).into()))
}

async fn ask_for_subscription(mut request: OpenRequest, channel: String) -> Result<Response, ApiError> {
    let subscribe = message(&request, RedisRequest { subscribe: Some(RedisChannel { channel }), ..Default::default() });
    let (outcome, _) = request.ask(subscribe, |answer| redis_reply(answer)?.subscribe_response).await?;
    check(&outcome.error)?;
    let pings = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
    let notifications = stream::unfold((request, pings), |(mut request, mut pings)| async move {
        next_notification(&mut request, &mut pings).await?;
        Some((Bytes::from_static(b"."), (request, pings)))
    });
    Ok(Response::new(pipe::body(notifications)))
}

/// Waits for a push, and pings meanwhile. `None` once the session has closed.
async fn next_notification(request: &mut OpenRequest, pings: &mut Interval) -> Option<()> {
    loop {
        tokio::select! {
            delivery = request.next() => {
                // One that there was no room for may have been a push.
                let Ok((answer, _)) = delivery? else { return Some(()) };
                if redis_reply(answer).is_some_and(|reply| reply.push_from_subscribe.is_some()) {
                    return Some(());
                }
            }
            _ = pings.tick() => {
                let ping = message(request, RedisRequest { ping: Some(Empty {}), ..Default::default() });
                request.send(ping).await;
            }
        }
    }
}

fn message(request: &OpenRequest, body: RedisRequest) -> Message {
    Message::Redis(RedisMessage { uuid: unique_id(), connection_uuid: request.uuid().to_owned(), body })
}

fn redis_reply(answer: Answer) -> Option<RedisReply> {
    if let Answer::Redis(reply) = answer { Some(reply) } else { None }
}

/// Fails with the agent's error, unless that is empty.
fn check(error: &str) -> Result<(), ApiError> {
    if error.is_empty() { Ok(()) } else { Err(ApiError::bad_gateway(truncate(error, MAX_ERROR_BYTES))) }
}
