//! Terminals: Kubernetes' WebSocket protocol towards Argo CD, and a call of its own towards the agent.

use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, stream};
use http::{HeaderMap, HeaderValue, header};
use serde_json::{Value, json};
use tokio::{io::DuplexStream, sync::mpsc, time::timeout};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message as Frame,
        handshake::derive_accept_key,
        protocol::{Role, WebSocketConfig},
    },
};
use tonic::{Status, Streaming};

use super::{Answer, LiveView, REPLY_TIMEOUT, parse};
use crate::{
    api::AgentMode,
    link::{
        argocd::live::{Message, TerminalRequest},
        proto::terminalstreamapi::TerminalStreamData,
    },
    net::{
        kube_http::{ApiError, Request, headers},
        transport::Upgrade,
    },
    util::error::BoxError,
};

const SESSION_TIMEOUT: Duration = Duration::from_mins(30);
const PROTOCOLS: [&str; 4] = ["v5.channel.k8s.io", "v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io"];

/// Both directions of an agent's call.
pub struct Line(Box<Streaming<TerminalStreamData>>, mpsc::Sender<TerminalStreamData>);

/// A frame's first byte is its channel.
fn from_caller(frame: &Bytes) -> Option<TerminalStreamData> {
    match frame.split_first()? {
        (0, _) => {
            Some(TerminalStreamData { data: frame.slice(1..), stream_type: "stdin".to_owned(), ..Default::default() })
        }
        (4, size) => {
            let size: Value = serde_json::from_slice(size).ok()?;
            let [cols, rows] = ["Width", "Height"].map(|key| size[key].as_u64().unwrap_or_default() as u32);
            Some(TerminalStreamData { resize: true, cols, rows, ..Default::default() })
        }
        _ => None,
    }
}

async fn converse(io: DuplexStream, Line(mut call, input): Line, uuid: &str) -> Result<(), BoxError> {
    let limits = WebSocketConfig::default().max_message_size(Some(1 << 19)).max_frame_size(Some(1 << 19));
    let (mut sink, mut source) = WebSocketStream::from_raw_socket(io, Role::Server, Some(limits)).await.split();
    let type_in = async {
        while let Some(frame) = source.next().await.transpose()? {
            if let Some(data) = frame.is_binary().then(|| from_caller(&frame.into_data())).flatten() {
                // The agent may have ended its input while its last output is still on the way.
                drop(input.send(TerminalStreamData { request_uuid: uuid.to_owned(), ..data }).await);
            }
        }
        Ok(())
    };
    let show = async {
        let error = loop {
            let Ok(Some(piece)) = call.message().await else { break "the agent broke off".to_owned() };
            if !piece.data.is_empty() {
                sink.send(Frame::binary(
                    [&[if piece.stream_type == "stderr" { 2 } else { 1 }], &piece.data[..]].concat(),
                ))
                .await?;
            }
            if piece.eof || !piece.error.is_empty() {
                break piece.error;
            }
        };
        let status =
            json!({"metadata": {}, "status": if error.is_empty() { "Success" } else { "Failure" }, "message": error});
        sink.send(Frame::binary([&[3], status.to_string().as_bytes()].concat())).await?;
        Ok(sink.close().await?)
    };
    tokio::select! {
        ended = type_in => ended,
        ended = show => ended,
    }
}

impl LiveView {
    pub(super) async fn open_terminal(&self, request: Request) -> Result<Upgrade, ApiError> {
        let (head, _) = request.into_parts();
        let is_exec = |it: &crate::net::kube_http::Resource| {
            it.qualified_plural() == "pods" && it.subresource.as_deref() == Some("exec")
        };
        let api = parse(&Request::from_parts(head.clone(), Default::default()))?;
        let pod = api.resource.filter(|it| is_exec(it) && self.mode == AgentMode::Managed);
        let pod =
            pod.ok_or_else(|| ApiError::forbidden("the only upgrade here is exec into a pod of a managed agent"))?;
        let is_offered =
            |known: &&str| headers::items(&head.headers, &header::SEC_WEBSOCKET_PROTOCOL).any(|it| it == *known);
        let accept =
            head.headers.get(header::SEC_WEBSOCKET_KEY).and_then(|key| derive_accept_key(key.as_bytes()).parse().ok());
        let (accept, protocol) = accept
            .zip(PROTOCOLS.into_iter().find(is_offered))
            .ok_or_else(|| ApiError::bad_request("exec needs a WebSocket, not SPDY"))?;

        let (query, mut question) =
            (form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()), self.question_for_a_stream()?);
        let request = TerminalRequest {
            uuid: question.uuid.clone(),
            namespace: pod.namespace.unwrap_or_default(),
            pod_name: pod.name.unwrap_or_default(),
            container_name: api.query.get("container").to_owned(),
            command: Some(query.filter(|(key, _)| key == "command").map(|(_, word)| word.into_owned()).collect()),
            tty: true,
            stdin: true,
            stdout: true,
            stderr: true,
        };
        let pick = |answer| if let Answer::Terminal(it) = answer { Some(it) } else { None };
        let (line, (near, far)) = (question.ask(Message::Terminal(request), pick).await?, tokio::io::duplex(64 << 10));
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
            let question = question;
            drop(timeout(SESSION_TIMEOUT, converse(far, line, &question.uuid)).await);
        }));

        let protocol = HeaderValue::from_static(protocol);
        let mut agreed =
            HeaderMap::from_iter([(header::SEC_WEBSOCKET_ACCEPT, accept), (header::SEC_WEBSOCKET_PROTOCOL, protocol)]);
        headers::set_upgrade(&mut agreed, "websocket");
        Ok(Upgrade::Switched(agreed, Box::new(near)))
    }

    /// Returns what is to be sent to the agent.
    pub fn receive_terminal(
        &self,
        mut call: Streaming<TerminalStreamData>,
    ) -> impl Stream<Item = Result<TerminalStreamData, Status>> + use<> {
        let (view, (input, mut typed)) = (self.clone(), mpsc::channel(8));
        let hand_over = async move {
            let uuid = timeout(REPLY_TIMEOUT, call.message())
                .await
                .unwrap_or(Ok(None))
                .ok()
                .flatten()
                .unwrap_or_default()
                .request_uuid;
            let is_asked = view.answer(&uuid, Answer::Terminal(Line(call.into(), input)));
            stream::iter((!is_asked).then(|| Err(Status::not_found("this agent was asked for no such terminal"))))
        };
        stream::once(hand_over).flatten().chain(stream::poll_fn(move |cx| typed.poll_recv(cx)).map(Ok))
    }
}
