//! Terminals in containers, each on a call of its own.

use futures::{SinkExt, StreamExt, channel::mpsc};
use http::header;
use serde_json::{Value, json};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message as Frame, handshake::client::generate_key, protocol::Role},
};
use tonic::{Status, Streaming};

use super::{api_server::LocalApiServer, tracking::Tracker};
use crate::{
    api::AgentMode,
    link::{
        argocd::live::TerminalRequest,
        proto::terminalstreamapi::{TerminalStreamData, terminal_stream_service_client::TerminalStreamServiceClient},
    },
    modules::agent::connect::PrincipalClient,
    net::{
        error::TransportError,
        kube_http::{ApiError, Body, headers},
        transport::{Io, Upgrade},
    },
};

/// The protocol of `exec`, in which a frame's first byte is one of the channels below.
const EXEC_PROTOCOL: &str = "v4.channel.k8s.io";
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const EXIT_STATUS: u8 = 3;
const RESIZE: u8 = 4;

/// Why a terminal did not end well. The hub's Argo CD shows the message.
#[derive(Debug, thiserror::Error)]
enum TerminalError {
    #[error("an autonomous agent opens no terminals")]
    Autonomous,
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error(transparent)]
    BuildRequest(#[from] http::Error),
    #[error(transparent)]
    Upgrade(#[from] TransportError),
    #[error(transparent)]
    CallPrincipal(#[from] Status),
    #[error(transparent)]
    SendOutput(#[from] mpsc::SendError),
    #[error(transparent)]
    ReadOutput(#[from] tungstenite::Error),
    #[error(transparent)]
    ParseExitStatus(#[from] serde_json::Error),
    /// The command failed, and the API server said this.
    #[error("{0}")]
    CommandFailed(String),
}

/// Relays terminals between the principal and the API server.
pub struct TerminalRelay<'a> {
    api: LocalApiServer<'a>,
    tracker: Tracker<'a>,
    client: &'a PrincipalClient,
    mode: AgentMode,
}

impl<'a> TerminalRelay<'a> {
    pub fn new(api: LocalApiServer<'a>, tracker: Tracker<'a>, client: &'a PrincipalClient, mode: AgentMode) -> Self {
        Self { api, tracker, client, mode }
    }

    /// Runs a terminal until either side ends it.
    pub async fn answer(&self, request: TerminalRequest) {
        if let Err(error) = self.run_call(&request).await {
            tracing::debug!(%error, "a terminal ended badly");
        }
    }

    /// Makes the call to the principal, and ends it with the terminal's outcome.
    async fn run_call(&self, request: &TerminalRequest) -> Result<(), TerminalError> {
        let (mut output, outgoing) = mpsc::channel(1);
        // The first message tells the principal which request this call is for.
        output.send(empty_message(request)).await?;
        let mut service = self.client.service(TerminalStreamServiceClient::with_origin);
        let mut input = service.stream_terminal(self.client.request(outgoing).await?).await?.into_inner();
        let outcome = match self.exec(request).await {
            Ok(io) => relay(request, io, &mut input, &mut output).await,
            Err(error) => Err(error),
        };
        let error = outcome.err().map(|error| error.to_string()).unwrap_or_default();
        output.send(TerminalStreamData { eof: error.is_empty(), error, ..empty_message(request) }).await?;
        output.close_channel();
        // Dropping the call would cancel it, and the last message with it.
        while input.message().await?.is_some() {}
        Ok(())
    }

    /// Starts the command, and returns its WebSocket connection.
    async fn exec(&self, request: &TerminalRequest) -> Result<Box<dyn Io>, TerminalError> {
        if self.mode != AgentMode::Managed {
            return Err(TerminalError::Autonomous);
        }
        let command =
            request.command.clone().filter(|words| !words.is_empty()).unwrap_or_else(|| vec!["sh".to_owned()]);
        let query = form_urlencoded::Serializer::new("stdin=true&stdout=true&tty=true".to_owned())
            .append_pair("container", &request.container_name)
            .extend_pairs(command.iter().map(|word| ("command", word)))
            .finish();
        let pod = self.tracker.tracked_pod_path(&request.namespace, &request.pod_name).await?;
        tracing::info!(pod, "opening a terminal for the hub's Argo CD");
        let mut upgrade = http::Request::get(format!("{pod}/exec?{query}"))
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key())
            .header(header::SEC_WEBSOCKET_PROTOCOL, EXEC_PROTOCOL)
            .body(Body::empty())?;
        headers::set_upgrade(upgrade.headers_mut(), "websocket");
        match self.api.upgrade(upgrade).await? {
            Upgrade::Switched(_, io) => Ok(io),
            Upgrade::Refused(response) => Err(ApiError::from_response(response).await.into()),
        }
    }
}

fn empty_message(request: &TerminalRequest) -> TerminalStreamData {
    TerminalStreamData { request_uuid: request.uuid.clone(), ..TerminalStreamData::default() }
}

/// Copies both directions until one ends.
async fn relay(
    request: &TerminalRequest,
    io: Box<dyn Io>,
    input: &mut Streaming<TerminalStreamData>,
    output: &mut mpsc::Sender<TerminalStreamData>,
) -> Result<(), TerminalError> {
    let (mut sink, mut source) = WebSocketStream::from_raw_socket(io, Role::Client, None).await.split();
    let copy_input = async {
        while let Some(message) = input.message().await?.filter(|message| !message.eof) {
            // If the process has ended, the other direction is about to say how.
            drop(sink.send(input_frame(&message)).await);
        }
        Ok(())
    };
    let copy_output = async {
        while let Some(frame) = source.next().await.transpose()? {
            let Frame::Binary(frame) = frame else { continue };
            match frame[..] {
                [STDOUT | STDERR, _, ..] => {
                    let data = frame.slice(1..);
                    let stream_type = "stdout".to_owned();
                    output.send(TerminalStreamData { data, stream_type, ..empty_message(request) }).await?;
                }
                [EXIT_STATUS, _, ..] => return check_exit_status(&frame[1..]),
                _ => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = copy_input => ended,
        ended = copy_output => ended,
    }
}

fn input_frame(message: &TerminalStreamData) -> Frame {
    if message.resize {
        let size = json!({"Width": message.cols, "Height": message.rows}).to_string();
        Frame::binary([&[RESIZE], size.as_bytes()].concat())
    } else {
        Frame::binary([&[STDIN], &message.data[..]].concat())
    }
}

fn check_exit_status(status: &[u8]) -> Result<(), TerminalError> {
    let status: Value = serde_json::from_slice(status)?;
    if status["status"] == "Success" {
        return Ok(());
    }
    Err(TerminalError::CommandFailed(status["message"].as_str().unwrap_or("it failed").to_owned()))
}
