//! A member's Redis as two requests: a value, and a subscription whose body has one byte for each notification.

use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, stream};
use http::StatusCode;
use tokio::time::{Instant, interval_at};

use super::{Answer, LiveView};
use crate::{
    link::{
        argocd::live::{
            Empty, MAX_PAYLOAD_BYTES, Message, RedisChannel, RedisKey, RedisMessage, RedisReply, RedisRequest,
        },
        tunnel::pipe,
        unique_id,
    },
    net::{
        kube_http::{ApiError, ApiRequest, Body, Request, Response, read_body},
        transport::Transport,
    },
};

pub const PREFIX: &str = "/cache/";
const PING_INTERVAL: Duration = Duration::from_mins(1);

fn reply_in(answer: Answer) -> Option<RedisReply> {
    if let Answer::Redis(it) = answer { Some(it) } else { None }
}

fn unless(error: &str) -> Result<(), ApiError> {
    if error.is_empty() { Ok(()) } else { Err(ApiError::bad_gateway(crate::util::text::truncate(error, 256))) }
}

impl LiveView {
    pub(super) async fn ask_cache(&self, api: &ApiRequest) -> Result<Response, ApiError> {
        let (mut question, key) = (self.question()?, api.query.get("key").to_owned());
        let connection_uuid = question.uuid.clone();
        let message = move |body| {
            Message::Redis(RedisMessage { uuid: unique_id(), connection_uuid: connection_uuid.clone(), body })
        };
        if api.path.ends_with("/value") {
            let request = message(RedisRequest { get: Some(RedisKey { key }), ..Default::default() });
            let value = question.ask(request, |answer| reply_in(answer)?.get).await?;
            unless(&value.error)?;
            let hit = value.bytes.unwrap_or_default().0;
            return if value.cache_hit { Ok(Response::new(hit.into())) } else { Err(ApiError::not_found("")) };
        }
        let request = message(RedisRequest { subscribe: Some(RedisChannel { channel: key }), ..Default::default() });
        unless(&question.ask(request, |answer| reply_in(answer)?.subscribe_response).await?.error)?;
        let (pings, link) = (interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL), self.link.clone());
        let state = (question, pings, link, message);
        Ok(Response::new(pipe::body(stream::unfold(state, |(mut question, mut pings, link, message)| async move {
            loop {
                tokio::select! {
                    answer = question.next() => if reply_in(answer?).is_some_and(|it| it.push_from_subscribe.is_some()) {
                        return Some((Bytes::from_static(b"."), (question, pings, link, message)));
                    },
                    _ = pings.tick() => link.send_unacked(message(RedisRequest { ping: Some(Empty {}), ..Default::default() })).await,
                }
            }
        }))))
    }
}

async fn call(view: &dyn Transport, what: &str, key: &str) -> Result<Option<Body>, String> {
    let target = format!("{PREFIX}{what}?{}", crate::net::rest_client::form(&[("key", key)]));
    let request: Request = http::Request::get(target).body(Body::empty()).map_err(|error| error.to_string())?;
    let response = view.send(request).await.map_err(|failure| failure.message)?;
    match response.status() {
        StatusCode::OK => Ok(Some(response.into_body())),
        StatusCode::NOT_FOUND => Ok(None),
        _ => Err(ApiError::from_response(response).await.message),
    }
}

pub async fn get(view: &dyn Transport, key: &str) -> Result<Option<Bytes>, String> {
    let Some(body) = call(view, "value", key).await? else { return Ok(None) };
    read_body(body, MAX_PAYLOAD_BYTES).await.map(Some).map_err(|error| error.to_string())
}

pub async fn subscribe(
    view: &dyn Transport,
    channel: &str,
) -> Result<impl Stream<Item = Result<Bytes, axum::Error>> + use<>, String> {
    Ok(call(view, "subscription", channel).await?.unwrap_or_default().into_data_stream())
}
