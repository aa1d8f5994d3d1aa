//! Terminals: Kubernetes' WebSocket protocol towards Argo CD, and a call of its own towards the agent.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, TryStreamExt, stream};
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
use tonic::Status;

use super::{
    parse, payer,
    requests::{Answer, OpenRequests, REPLY_TIMEOUT},
};
use crate::{
    api::AgentMode,
    link::{
        argocd::live::{Message, TerminalRequest},
        proto::terminalstreamapi::TerminalStreamData,
    },
    modules::principal::grpc::Messages,
    net::{
        kube_http::{ApiError, Request, Resource, headers},
        memory::Class,
        transport::Upgrade,
    },
    util::{error::BoxError, text::truncate, tree::parse_json},
};

const SESSION_TIMEOUT: Duration = Duration::from_mins(30);
const PROTOCOLS: [&str; 4] = ["v5.channel.k8s.io", "v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io"];
const MAX_ERROR_BYTES: usize = 1024;
const MAX_SIZE_TREE_BYTES: usize = 4 << 10;
const MAX_FRAME_BYTES: usize = 512 << 10;
const BUFFER_BYTES: usize = 64 << 10;
/// The memory of a terminal: its buffers, and the frames that are being read, queued and sent to the agent.
const TERMINAL_BYTES: usize = 3 * BUFFER_BYTES + 3 * MAX_FRAME_BYTES;

// A frame's first byte is its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;

/// Both directions of an agent's call.
pub struct TerminalCall {
    output: Messages<TerminalStreamData>,
    input: mpsc::Sender<TerminalStreamData>,
}

/// What the agent is sent for one of the caller's frames.
fn from_caller(frame: &Bytes) -> Option<TerminalStreamData> {
    match frame.split_first()? {
        (&STDIN, _) => {
            Some(TerminalStreamData { data: frame.slice(1..), stream_type: "stdin".to_owned(), ..Default::default() })
        }
        (&RESIZE, size) => {
            let size: Value = parse_json(size, MAX_SIZE_TREE_BYTES).ok()?;
            let [cols, rows] = ["Width", "Height"].map(|key| size[key].as_u64().unwrap_or_default() as u32);
            Some(TerminalStreamData { resize: true, cols, rows, ..Default::default() })
        }
        _ => None,
    }
}

async fn relay(io: DuplexStream, call: TerminalCall, uuid: &str) -> Result<(), BoxError> {
    let TerminalCall { mut output, input } = call;
    let limits =
        WebSocketConfig::default().max_message_size(Some(MAX_FRAME_BYTES)).max_frame_size(Some(MAX_FRAME_BYTES));
    let (mut sink, mut source) = WebSocketStream::from_raw_socket(io, Role::Server, Some(limits)).await.split();
    let relay_input = async {
        while let Some(frame) = source.next().await.transpose()? {
            if let Some(data) = frame.is_binary().then(|| from_caller(&frame.into_data())).flatten() {
                // The agent may have ended its input while its last output is still on the way.
                drop(input.send(TerminalStreamData { request_uuid: uuid.to_owned(), ..data }).await);
            }
        }
        Ok(())
    };
    let relay_output = async {
        let error = loop {
            let Ok(Some(piece)) = output.try_next().await else { break "the agent broke off".to_owned() };
            let channel = if piece.stream_type == "stderr" { STDERR } else { STDOUT };
            // The sink keeps a buffer as large as its largest frame.
            for part in piece.data.chunks(BUFFER_BYTES) {
                sink.send(Frame::binary([&[channel], part].concat())).await?;
            }
            if piece.eof || !piece.error.is_empty() {
                break truncate(&piece.error, MAX_ERROR_BYTES);
            }
        };
        let status =
            json!({"metadata": {}, "status": if error.is_empty() { "Success" } else { "Failure" }, "message": error});
        sink.send(Frame::binary([&[STATUS], status.to_string().as_bytes()].concat())).await?;
        Ok(sink.close().await?)
    };
    tokio::select! {
        ended = relay_input => ended,
        ended = relay_output => ended,
    }
}

/// Has the agent open a terminal, and returns the caller's end of it.
pub async fn open(requests: &Arc<OpenRequests>, mode: AgentMode, exec: Request) -> Result<Upgrade, ApiError> {
    let api = parse(&exec)?;
    let account = payer(&exec)?;
    let (head, _) = exec.into_parts();
    let is_exec = |pod: &Resource| pod.qualified_plural() == "pods" && pod.subresource.as_deref() == Some("exec");
    let Some(pod) = api.resource.filter(|pod| is_exec(pod) && mode == AgentMode::Managed) else {
        return Err(ApiError::forbidden("the only upgrade here is exec into a pod of a managed agent"));
    };
    let agreed =
        accept_websocket(&head.headers).ok_or_else(|| ApiError::bad_request("exec needs a WebSocket, not SPDY"))?;

    let mut request = requests.open_stream(&account)?;
    let memory = account.reserve(Class::Admission, TERMINAL_BYTES).await?;
    let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let message = Message::Terminal(TerminalRequest {
        uuid: request.uuid().to_owned(),
        namespace: pod.namespace.unwrap_or_default(),
        pod_name: pod.name.unwrap_or_default(),
        container_name: api.query.get("container").to_owned(),
        command: Some(query.filter(|(key, _)| key == "command").map(|(_, word)| word.into_owned()).collect()),
        tty: true,
        stdin: true,
        stdout: true,
        stderr: true,
    });
    let pick = |answer| if let Answer::Terminal(call) = answer { Some(call) } else { None };
    let (call, _) = request.ask(message, pick).await?;
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    let session = async move {
        let _lasts_as_long_as_the_terminal = memory;
        timeout(SESSION_TIMEOUT, relay(far, call, request.uuid())).await
    };
    tokio::spawn(requests.session_closed().clone().run_until_cancelled_owned(session));
    Ok(Upgrade::Switched(agreed, Box::new(near)))
}

/// The headers that accept a WebSocket, if the caller offers one of the [`PROTOCOLS`].
fn accept_websocket(offer: &HeaderMap) -> Option<HeaderMap> {
    let is_offered = |known: &&str| headers::items(offer, &header::SEC_WEBSOCKET_PROTOCOL).any(|name| name == *known);
    let protocol = HeaderValue::from_static(PROTOCOLS.into_iter().find(is_offered)?);
    let accept = derive_accept_key(offer.get(header::SEC_WEBSOCKET_KEY)?.as_bytes()).parse().ok()?;
    let mut agreed =
        HeaderMap::from_iter([(header::SEC_WEBSOCKET_ACCEPT, accept), (header::SEC_WEBSOCKET_PROTOCOL, protocol)]);
    headers::set_upgrade(&mut agreed, "websocket");
    Some(agreed)
}

/// Hands the agent's call to the request that it answers. Returns what is to be sent to the agent.
pub fn receive(
    requests: Arc<OpenRequests>,
    mut call: Messages<TerminalStreamData>,
) -> impl Stream<Item = Result<TerminalStreamData, Status>> {
    let (input, mut typed) = mpsc::channel(1);
    let hand_over = async move {
        let uuid = match timeout(REPLY_TIMEOUT, call.try_next()).await {
            Ok(Ok(Some(first))) => first.request_uuid,
            _ => String::new(),
        };
        let is_asked = requests.answer(&uuid, Answer::Terminal(TerminalCall { output: call, input }));
        stream::iter((!is_asked).then(|| Err(Status::not_found("this agent was asked for no such terminal"))))
    };
    stream::once(hand_over).flatten().chain(stream::poll_fn(move |cx| typed.poll_recv(cx)).map(Ok))
}
