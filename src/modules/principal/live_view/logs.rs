//! Pods' logs, which an agent delivers on a call of their own.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::{sync::mpsc, time::timeout};
use tonic::Status;

use super::requests::{Answer, OpenRequests, REPLY_TIMEOUT};
use crate::{
    link::{
        argocd::live::{LogRequest, Message},
        proto::logstreamapi::{LogStreamData, LogStreamResponse},
    },
    modules::principal::grpc::Messages,
    net::{
        kube_http::{ApiError, ApiRequest, Body, Resource, Response, Verb, reply},
        memory::Account,
    },
    util::text::truncate,
};

/// How long the reply waits for an error. A follow may have nothing to say for a long time.
const FIRST_CHUNK_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ERROR_BYTES: usize = 1024;

/// The pieces of a log, or why it broke off.
pub type LogChunks = mpsc::Receiver<Result<Bytes, LogError>>;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// The agent's own message.
    #[error("{0}")]
    Reported(String),
    #[error("the agent broke off")]
    CallEnded,
    #[error("the agent is gone")]
    SessionClosed,
}

/// The query's parameters, each with the JSON type that `PodLogOptions` gives it.
fn options(api: &ApiRequest) -> impl Iterator<Item = (String, Value)> {
    let text = |key| Some(api.query.get(key)).filter(|value| !value.is_empty()).map(Value::from);
    let texts = ["container", "sinceTime"].map(|key| (key, text(key)));
    let flags = ["follow", "timestamps", "previous"].map(|key| (key, api.query.flag(key).then_some(true.into())));
    let numbers = ["tailLines", "sinceSeconds", "limitBytes"]
        .map(|key| (key, api.query.get(key).parse::<i64>().ok().map(Value::from)));
    texts.into_iter().chain(flags).chain(numbers).filter_map(|(key, value)| Some((key.to_owned(), value?)))
}

/// Asks the agent for a pod's log, and streams it.
pub async fn ask(
    requests: &Arc<OpenRequests>,
    account: &Account,
    api: &ApiRequest,
    pod: &Resource,
) -> Result<Response, ApiError> {
    if api.verb != Verb::Get || pod.qualified_plural() != "pods" {
        return Err(ApiError::forbidden("only pods' logs can be read"));
    }
    let mut request = requests.open_stream(account)?;
    let message = Message::Logs(LogRequest {
        uuid: request.uuid().to_owned(),
        namespace: pod.namespace.clone().unwrap_or_default(),
        pod_name: pod.name.clone().unwrap_or_default(),
        options: options(api).collect(),
    });
    let pick = |answer| if let Answer::Logs(chunks) = answer { Some(chunks) } else { None };
    let (mut chunks, _) = request.ask(message, pick).await?;
    let first = timeout(FIRST_CHUNK_TIMEOUT, chunks.recv()).await.ok().flatten();
    let first = first.transpose().map_err(|error| ApiError::bad_request(error.to_string()))?;
    let rest = stream::poll_fn(move |cx| {
        let _counts_while_it_is_open = &request;
        chunks.poll_recv(cx)
    });
    Ok(reply("text/plain", Body::from_stream(stream::iter(first.map(Ok)).chain(rest))))
}

/// Relays the agent's call to the request that it answers. NotFound and Canceled are what make a stock agent stop.
pub async fn receive(requests: &OpenRequests, mut call: Messages<LogStreamData>) -> Result<LogStreamResponse, Status> {
    let mut piece = timeout(REPLY_TIMEOUT, call.try_next()).await.unwrap_or(Ok(None))?.unwrap_or_default();
    let request_uuid = piece.request_uuid.clone();
    let (sender, chunks) = mpsc::channel(1);
    if !requests.answer(&request_uuid, Answer::Logs(chunks)) {
        return Err(Status::not_found("this agent was asked for no such log"));
    }
    let relay = async {
        loop {
            if !piece.data.is_empty() {
                drop(sender.send(Ok(piece.data)).await);
            }
            if !piece.error.is_empty() {
                return Err(LogError::Reported(truncate(&piece.error, MAX_ERROR_BYTES)));
            } else if piece.eof {
                return Ok(());
            }
            piece = call.try_next().await.ok().flatten().ok_or(LogError::CallEnded)?;
        }
    };
    let outcome = tokio::select! {
        outcome = relay => outcome,
        () = requests.session_closed().cancelled() => Err(LogError::SessionClosed),
        () = sender.closed() => return Err(Status::cancelled("nobody reads the log any more")),
    };
    if let Err(error) = outcome {
        drop(sender.send(Err(error)).await);
    }
    Ok(LogStreamResponse { request_uuid, status: 200, ..LogStreamResponse::default() })
}
