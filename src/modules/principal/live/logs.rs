//! Pods' logs, which an agent delivers on a call of their own.

use futures::StreamExt;
use serde_json::Value;
use tokio::{sync::mpsc, time::timeout};
use tonic::{Status, Streaming};

use super::{Answer, LiveView, REPLY_TIMEOUT};
use crate::{
    link::{
        argocd::live::{LogRequest, Message},
        proto::logstreamapi::{LogStreamData, LogStreamResponse},
    },
    net::kube_http::{ApiError, ApiRequest, Body, Resource, Response, Verb, reply},
    util::text::truncate,
};

/// The pieces of a log, or why it broke off.
pub type Delivery = mpsc::Receiver<Result<bytes::Bytes, String>>;

/// A follow may have nothing to say for a long time, so an error is waited for only this long.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

fn options(api: &ApiRequest) -> impl Iterator<Item = (String, Value)> {
    let texts = ["container", "sinceTime"]
        .map(|key| (key, Some(api.query.get(key)).filter(|it| !it.is_empty()).map(Value::from)));
    let flags = ["follow", "timestamps", "previous"].map(|key| (key, api.query.flag(key).then_some(true.into())));
    let numbers = ["tailLines", "sinceSeconds", "limitBytes"]
        .map(|key| (key, api.query.get(key).parse::<i64>().ok().map(Value::from)));
    texts.into_iter().chain(flags).chain(numbers).filter_map(|(key, value)| Some((key.to_owned(), value?)))
}

impl LiveView {
    pub(super) async fn ask_for_logs(&self, api: &ApiRequest, pod: &Resource) -> Result<Response, ApiError> {
        if api.verb != Verb::Get || pod.qualified_plural() != "pods" {
            return Err(ApiError::forbidden("only pods' logs can be read"));
        }
        let mut question = self.question_for_a_stream()?;
        let request = LogRequest {
            uuid: question.uuid.clone(),
            namespace: pod.namespace.clone().unwrap_or_default(),
            pod_name: pod.name.clone().unwrap_or_default(),
            options: options(api).collect(),
        };
        let pick = |answer| if let Answer::Logs(it) = answer { Some(it) } else { None };
        let mut delivery = question.ask(Message::Logs(request), pick).await?;
        let first =
            timeout(PATIENCE, delivery.recv()).await.ok().flatten().transpose().map_err(ApiError::bad_request)?;
        let rest = futures::stream::poll_fn(move |cx| {
            let _counts_while_it_is_open = &question;
            delivery.poll_recv(cx)
        });
        Ok(reply("text/plain", Body::from_stream(futures::stream::iter(first.map(Ok)).chain(rest))))
    }

    /// NotFound and Canceled are what make a stock agent stop.
    pub async fn receive_logs(&self, mut call: Streaming<LogStreamData>) -> Result<LogStreamResponse, Status> {
        let first = timeout(REPLY_TIMEOUT, call.message()).await.unwrap_or(Ok(None))?;
        let ((pieces, delivery), mut piece) = (mpsc::channel(1), first.unwrap_or_default());
        let request_uuid = piece.request_uuid.clone();
        if !self.answer(&request_uuid, Answer::Logs(delivery)) {
            return Err(Status::not_found("this agent was asked for no such log"));
        }
        let relay = async {
            loop {
                if !piece.data.is_empty() {
                    drop(pieces.send(Ok(piece.data)).await);
                }
                if !piece.error.is_empty() {
                    return Err(truncate(&piece.error, 1024));
                } else if piece.eof {
                    return Ok(());
                }
                piece = call.message().await.ok().flatten().ok_or("the agent broke off")?;
            }
        };
        let outcome = tokio::select! {
            outcome = relay => outcome,
            () = self.closed.cancelled() => Err("the agent is gone".to_owned()),
            () = pieces.closed() => return Err(Status::cancelled("nobody reads the log any more")),
        };
        if let Err(problem) = outcome {
            drop(pieces.send(Err(problem)).await);
        }
        Ok(LogStreamResponse { request_uuid, status: 200, ..LogStreamResponse::default() })
    }
}
