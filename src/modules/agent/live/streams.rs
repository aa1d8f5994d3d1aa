//! Logs and terminals, each on a call of its own.

use bytes::Bytes;
use futures::{SinkExt, StreamExt, channel::mpsc};
use http::{Method, header};
use serde_json::{Value, json};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message as Frame, handshake::client::generate_key, protocol::Role},
};
use tonic::Streaming;

use super::{LiveView, tracking::path};
use crate::{
    link::{
        argocd::live::{LogRequest, TerminalRequest},
        proto::{
            logstreamapi::{LogStreamData, log_stream_service_client::LogStreamServiceClient},
            terminalstreamapi::{TerminalStreamData, terminal_stream_service_client::TerminalStreamServiceClient},
        },
    },
    net::{
        kube_http::{ApiError, Body, headers},
        transport::{Io, Upgrade},
    },
    util::error::BoxError,
};

const MAX_CHUNK_BYTES: usize = 64 << 10;

impl LiveView<'_> {
    async fn managed_pod(&self, namespace: &str, name: &str) -> Result<String, ApiError> {
        let pod = path("v1", namespace, "pods", name)?;
        self.managed(&pod).await.map(|_| pod)
    }

    pub async fn deliver_logs(&self, request: LogRequest) {
        let (mut pieces, outgoing) = mpsc::channel(1);
        let blank = LogStreamData { request_uuid: request.uuid.clone(), ..LogStreamData::default() };
        let produce = async move {
            pieces.send(blank.clone()).await?;
            let copy = async {
                let options = request
                    .options
                    .iter()
                    .map(|(key, value)| (key, value.as_str().map_or_else(|| value.to_string(), str::to_owned)));
                let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(options).finish();
                let target = format!("{}/log?{query}", self.managed_pod(&request.namespace, &request.pod_name).await?);
                let mut log =
                    self.call(Method::GET, &target, "text/plain", Vec::new()).await?.into_body().into_data_stream();
                while let Some(mut data) = log.next().await.transpose()? {
                    while !data.is_empty() {
                        pieces
                            .send(LogStreamData {
                                data: data.split_to(data.len().min(MAX_CHUNK_BYTES)),
                                ..blank.clone()
                            })
                            .await?;
                    }
                }
                Ok::<_, BoxError>(())
            };
            let error = copy.await.err().map(|error| error.to_string()).unwrap_or_default();
            pieces.send(LogStreamData { eof: error.is_empty(), error, ..blank }).await
        };
        let call = async {
            let mut hub = LogStreamServiceClient::with_origin(self.caller.channel.clone(), self.caller.url.clone());
            hub.stream_logs(self.caller.signed(outgoing).await?).await
        };
        // The call ends when the log has, or when nobody reads it any more.
        tokio::select! {
            _ = call => {}
            Err(_) = produce => {}
        }
    }

    pub async fn connect_terminal(&self, request: TerminalRequest) {
        let (mut output, outgoing) = mpsc::channel(1);
        let blank = TerminalStreamData { request_uuid: request.uuid.clone(), ..TerminalStreamData::default() };
        let session = async {
            output.send(blank.clone()).await?;
            let mut hub =
                TerminalStreamServiceClient::with_origin(self.caller.channel.clone(), self.caller.url.clone());
            let mut input = hub.stream_terminal(self.caller.signed(outgoing).await?).await?.into_inner();
            let ran = async { relay(self.exec(&request).await?, &mut input, &mut output, &blank).await }.await;
            let error = ran.err().map(|error| error.to_string()).unwrap_or_default();
            output.send(TerminalStreamData { eof: error.is_empty(), error, ..blank.clone() }).await?;
            output.close_channel();
            // Dropping the call would cancel it, and its last words with it.
            while input.message().await?.is_some() {}
            Ok::<_, BoxError>(())
        };
        session.await.unwrap_or_else(|error| tracing::debug!(%error, "a terminal ended badly"));
    }

    async fn exec(&self, request: &TerminalRequest) -> Result<Box<dyn Io>, BoxError> {
        if !self.agent.is_managed() {
            return Err("an autonomous agent opens no terminals".into());
        }
        let command =
            request.command.clone().filter(|words| !words.is_empty()).unwrap_or_else(|| vec!["sh".to_owned()]);
        let query = form_urlencoded::Serializer::new("stdin=true&stdout=true&tty=true".to_owned())
            .append_pair("container", &request.container_name)
            .extend_pairs(command.iter().map(|word| ("command", word)))
            .finish();
        let pod = self.managed_pod(&request.namespace, &request.pod_name).await?;
        tracing::info!(pod, "opening a terminal for the hub's Argo CD");
        let mut upgrade = http::Request::get(format!("{pod}/exec?{query}"))
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key())
            .header(header::SEC_WEBSOCKET_PROTOCOL, "v4.channel.k8s.io")
            .body(Body::empty())?;
        headers::set_upgrade(upgrade.headers_mut(), "websocket");
        match self.agent.cluster.upgrade(upgrade).await? {
            Upgrade::Switched(_, io) => Ok(io),
            Upgrade::Refused(response) => Err(ApiError::from_response(response).await.into()),
        }
    }
}

/// A frame's first byte is its channel.
async fn relay(
    io: Box<dyn Io>,
    input: &mut Streaming<TerminalStreamData>,
    output: &mut mpsc::Sender<TerminalStreamData>,
    blank: &TerminalStreamData,
) -> Result<(), BoxError> {
    let (mut sink, mut source) = WebSocketStream::from_raw_socket(io, Role::Client, None).await.split();
    let type_in = async {
        while let Some(piece) = input.message().await?.filter(|piece| !piece.eof) {
            let size = json!({"Width": piece.cols, "Height": piece.rows}).to_string();
            let frame = if piece.resize { [&[4], size.as_bytes()] } else { [&[0], &piece.data[..]] };
            // If the process has ended, the other direction is about to say how.
            drop(sink.send(Frame::binary(frame.concat())).await);
        }
        Ok(())
    };
    let show = async {
        while let Some(frame) = source.next().await.transpose()? {
            let frame = if frame.is_binary() { frame.into_data() } else { Bytes::new() };
            match frame.split_first() {
                Some((1 | 2, [_, ..])) => {
                    output
                        .send(TerminalStreamData {
                            data: frame.slice(1..),
                            stream_type: "stdout".to_owned(),
                            ..blank.clone()
                        })
                        .await?;
                }
                Some((3, status @ [_, ..])) => {
                    let status: Value = serde_json::from_slice(status)?;
                    return if status["status"] == "Success" {
                        Ok(())
                    } else {
                        Err(status["message"].as_str().unwrap_or("it failed").into())
                    };
                }
                _ => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = type_in => ended,
        ended = show => ended,
    }
}
