//! argocd-agent's wire protocol, by hand: frames, the few messages that an agent uses, and nothing hidden.

use std::{
    collections::HashMap,
    convert::Infallible,
    io::{Read, Write},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::{Buf, Bytes, BytesMut};
use futures::{SinkExt, StreamExt, channel::mpsc};
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use serde_json::Value;
use tokio::{net::TcpStream, task::JoinSet, time::timeout};
use tokio_tungstenite::tungstenite::{self, client::IntoClientRequest};

use crate::{Client, PATIENCE};

pub const PERMISSION_DENIED: u32 = 7;
pub const RESOURCE_EXHAUSTED: u32 = 8;
pub const UNAVAILABLE: u32 = 14;
pub const UNAUTHENTICATED: u32 = 16;
pub const LOGS: &str = "/principal.apis.logstreamapi.LogStreamService/StreamLogs";
pub const TERMINAL: &str = "/terminalstreamapi.TerminalStreamService/StreamTerminal";
pub const SUBSCRIBE: &str = "/eventstreamapi.EventStream/Subscribe";
const TYPE_PREFIX: &str = "io.argoproj.argocd-agent.event.";

/// A code and its message, still percent-encoded. The end of a stream is code 0.
pub type Status = (u32, String);

#[derive(Clone, Message)]
pub struct AuthRequest {
    #[prost(string, tag = "1")]
    pub method: String,
    #[prost(map = "string, string", tag = "2")]
    pub credentials: HashMap<String, String>,
    #[prost(string, tag = "3")]
    pub mode: String,
    #[prost(string, tag = "4")]
    pub version: String,
    #[prost(string, tag = "5")]
    pub namespace: String,
}

impl AuthRequest {
    pub fn new(method: &str, mode: &str) -> Self {
        Self { method: method.into(), mode: mode.into(), version: "0.9.0".into(), ..Self::default() }
    }
}

#[derive(Message)]
pub struct Tokens {
    #[prost(string, tag = "1")]
    pub access: String,
    #[prost(string, tag = "2")]
    pub refresh: String,
    #[prost(string, tag = "4")]
    pub principal_namespace: String,
}

/// Any message with one string: a refresh request, a version, a health check.
#[derive(Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    pub text: String,
}

#[derive(Message)]
struct Wrapper {
    #[prost(message, optional, tag = "1")]
    event: Option<Event>,
}

#[derive(Clone, Message)]
pub struct Event {
    #[prost(string, tag = "3")]
    spec_version: String,
    #[prost(string, tag = "4")]
    kind: String,
    #[prost(map = "string, message", tag = "5")]
    attributes: HashMap<String, Attribute>,
    #[prost(bytes = "vec", optional, tag = "6")]
    pub data: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
struct Attribute {
    #[prost(string, optional, tag = "3")]
    string: Option<String>,
    #[prost(string, optional, tag = "5")]
    uri: Option<String>,
}

impl Event {
    /// `name` is such as `application/create`.
    pub fn new(name: &str, resource_id: &str, event_id: &str, payload: &Value) -> Self {
        let (schema, suffix) = name.split_once('/').unwrap();
        let string = |text: &str| Attribute { string: Some(text.into()), uri: None };
        let attributes = [
            ("dataschema", Attribute { string: None, uri: Some(schema.into()) }),
            ("resourceid", string(resource_id)),
            ("eventid", string(event_id)),
        ];
        Self {
            spec_version: "1.0".into(),
            kind: format!("{TYPE_PREFIX}{suffix}"),
            attributes: attributes.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            data: Some(if payload.is_null() { Vec::new() } else { payload.to_string().into() }),
        }
    }

    /// Panics on what would make a stock agent drop the event.
    pub fn name(&self) -> String {
        assert!(self.spec_version == "1.0" && self.data.is_some(), "{self:?}");
        format!(
            "{}/{}",
            self.attributes["dataschema"].uri.as_ref().unwrap(),
            self.kind
                .strip_prefix(TYPE_PREFIX)
                .or(["GET", "POST", "PATCH", "DELETE"].into_iter().find(|&it| it == self.kind))
                .unwrap()
        )
    }

    pub fn attribute(&self, name: &str) -> &str {
        self.attributes.get(name).and_then(|value| value.string.as_deref()).unwrap_or_default()
    }

    pub fn payload(&self) -> Value {
        serde_json::from_slice(self.data.as_ref().unwrap()).unwrap_or_default()
    }

    pub fn acknowledgement(&self) -> Self {
        Self::new("eventProcessed/processed", self.attribute("resourceid"), self.attribute("eventid"), &Value::Null)
    }
}

/// A token's claims, unverified, as a stock agent reads them.
/// Part of a terminal. The first two fields are also those of part of a log.
#[derive(Clone, Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub uuid: String,
    #[prost(bytes, tag = "2")]
    pub data: Vec<u8>,
    #[prost(string, tag = "3")]
    pub stream_type: String,
    #[prost(bool, tag = "4")]
    pub resize: bool,
    #[prost(uint32, tag = "5")]
    pub rows: u32,
    #[prost(uint32, tag = "6")]
    pub cols: u32,
}

pub fn claims(token: &str) -> Value {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wire {
    Http2,
    Gzip,
    Plaintext,
    WebSocket,
}

#[derive(Clone)]
pub struct Grpc(pub Client, pub Wire);

pub struct Call {
    frames: Option<mpsc::UnboundedSender<Bytes>>,
    replies: mpsc::UnboundedReceiver<Result<Bytes, Status>>,
    compresses: bool,
    _task: JoinSet<()>,
}

type Failure = Box<dyn std::error::Error + Send + Sync>;
type Replies = mpsc::UnboundedSender<Result<Bytes, Status>>;

impl Grpc {
    pub fn call(&self, method: &str, token: &str) -> Call {
        let ((frames, unsent), (replied, replies), mut task) = (mpsc::unbounded(), mpsc::unbounded(), JoinSet::new());
        let (Self(client, wire), method) = (self.clone(), method.to_owned());
        let mut client = client.with_header("authorization", token).with_header("content-type", "application/grpc");
        if wire == Wire::Gzip {
            client = client.with_header("grpc-encoding", "gzip").with_header("grpc-accept-encoding", "gzip");
        }
        task.spawn(async move {
            let trailers = match wire {
                Wire::WebSocket => over_websocket(&client, &method, unsent, &replied).await,
                _ => over_http2(&client, wire, &method, unsent, &replied).await,
            };
            let text = |trailers: &HeaderMap, name| trailers.get(name).map_or("", |it| it.to_str().unwrap()).to_owned();
            let status = trailers.map(|it| (text(&it, "grpc-status").parse().unwrap(), text(&it, "grpc-message")));
            drop(replied.unbounded_send(Err(status.unwrap_or_else(|error| (UNAVAILABLE, error.to_string())))));
        });
        Call { frames: Some(frames), replies, compresses: self.1 == Wire::Gzip, _task: task }
    }

    pub async fn unary<Reply: Message + Default>(
        &self,
        method: &str,
        token: &str,
        request: impl Message,
    ) -> Result<Reply, Status> {
        let mut call = self.call(method, token);
        call.send_bytes(&request.encode_to_vec());
        call.half_close();
        let reply = Reply::decode(call.next_bytes().await?).unwrap();
        assert_eq!(call.next_bytes().await.unwrap_err().0, 0);
        Ok(reply)
    }

    pub async fn log_in(&self, request: AuthRequest) -> Result<Tokens, Status> {
        self.unary("/authapi.Authentication/Authenticate", "", request).await
    }
}

impl Call {
    pub fn send_bytes(&self, message: &[u8]) {
        let mut body = message.to_vec();
        if self.compresses {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(message).unwrap();
            body = encoder.finish().unwrap();
        }
        let frame = [&[u8::from(self.compresses)][..], &(body.len() as u32).to_be_bytes(), &body].concat();
        drop(self.frames.as_ref().unwrap().unbounded_send(frame.into()));
    }

    pub fn half_close(&mut self) {
        self.frames = None;
    }

    pub fn send(&self, event: Event) {
        self.send_bytes(&Wrapper { event: Some(event) }.encode_to_vec());
    }

    pub fn send_piece(&self, piece: Piece) {
        self.send_bytes(&piece.encode_to_vec());
    }

    pub async fn next_piece(&mut self) -> Piece {
        Piece::decode(self.next_bytes().await.unwrap()).unwrap()
    }

    pub async fn next_bytes(&mut self) -> Result<Bytes, Status> {
        let frame =
            timeout(PATIENCE, self.replies.next()).await.expect("no message came").expect("the call has ended")?;
        assert_eq!(frame.len() - 5, (&frame[1..5]).get_u32() as usize, "one frame to a message");
        let mut unzipped = Vec::new();
        if frame[0] == 1 {
            flate2::read::GzDecoder::new(&frame[5..]).read_to_end(&mut unzipped).unwrap();
        }
        Ok(if frame[0] == 1 { unzipped.into() } else { frame.slice(5..) })
    }

    pub async fn next(&mut self) -> Result<Event, Status> {
        Ok(Wrapper::decode(self.next_bytes().await?).unwrap().event.unwrap())
    }

    /// Skips to the first event that is `wanted`.
    pub async fn until(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        let skip = async {
            loop {
                match self.next().await.unwrap() {
                    event if wanted(&event) => return event,
                    event if event.name() != "eventProcessed/processed" => self.send(event.acknowledgement()),
                    _ => {}
                }
            }
        };
        // Keepalives never stop coming, so the wait for one message is no bound.
        timeout(PATIENCE, skip).await.expect("the wanted event did not come")
    }

    /// Sends an event, and waits for its acknowledgement.
    pub async fn tell(&mut self, name: &str, payload: &Value) {
        let id = crate::unique("event");
        self.send(Event::new(name, "resource", &id, payload));
        let acknowledgement = self.until(|event| event.attribute("eventid") == id).await;
        assert_eq!(
            (&*acknowledgement.name(), acknowledgement.attribute("resourceid")),
            ("eventProcessed/processed", "resource")
        );
    }

    pub async fn ending(mut self) -> Status {
        loop {
            if let Err(status) = self.next_bytes().await {
                return status;
            }
        }
    }
}

async fn over_http2(
    client: &Client,
    wire: Wire,
    method: &str,
    unsent: mpsc::UnboundedReceiver<Bytes>,
    replied: &Replies,
) -> Result<HeaderMap, Failure> {
    trait Io: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}
    impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Io for T {}
    let io: Box<dyn Io> = match wire {
        Wire::Plaintext => Box::new(TcpStream::connect(("127.0.0.1", client.port)).await?),
        _ => Box::new(client.tls("h2").await?),
    };
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(io)).await?;
    tokio::spawn(connection);
    let request = client
        .headers
        .iter()
        .fold(http::Request::post(client.url() + method), |request, (name, value)| request.header(name, value));
    let body = StreamBody::new(unsent.map(|frame| Ok::<_, Infallible>(Frame::data(frame))));
    let (head, mut body) = sender.send_request(request.body(body)?).await?.into_parts();
    let mut unread = BytesMut::new();
    while let Some(frame) = body.frame().await {
        match frame?.into_data() {
            Ok(data) => unread.extend_from_slice(&data),
            Err(trailers) => return Ok(trailers.into_trailers().unwrap()),
        }
        while let Some(length) =
            unread.get(1..5).map(|mut it| 5 + it.get_u32() as usize).filter(|&it| it <= unread.len())
        {
            replied.unbounded_send(Ok(unread.split_to(length).freeze()))?;
        }
    }
    Ok(head.headers)
}

async fn over_websocket(
    client: &Client,
    method: &str,
    unsent: mpsc::UnboundedReceiver<Bytes>,
    replied: &Replies,
) -> Result<HeaderMap, Failure> {
    // A stock agent first shakes hands to see whether the server speaks HTTP/2, and hangs up.
    assert_eq!(client.tls("h2").await?.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
    let mut request = format!("wss://127.0.0.1{method}").into_client_request()?;
    for (name, value) in &client.with_header("sec-websocket-protocol", "grpc-ws").headers {
        request.headers_mut().append(name.parse::<http::HeaderName>()?, value.parse()?);
    }
    let (mut sink, mut source) =
        tokio_tungstenite::client_async(request, client.tls("http/1.1").await?).await?.0.split();
    let mut unsent = unsent.chain(futures::stream::iter([Bytes::from_static(&[0x80, 0, 0, 0, 0])])).fuse();
    let mut has_headers = false;
    let trailers = loop {
        tokio::select! {
            Some(frame) = unsent.next() => drop(sink.send(tungstenite::Message::Binary(frame)).await),
            message = source.next() => if let tungstenite::Message::Binary(frame) = message.ok_or("no trailers")?? {
                if frame[0] != 0x80 {
                    assert!(has_headers);
                    replied.unbounded_send(Ok(frame))?;
                } else if std::mem::replace(&mut has_headers, true) {
                    let lines = str::from_utf8(&frame[5..])?.split_terminator("\r\n").map(|line| line.split_once(": ").unwrap());
                    break lines.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
                }
            },
        }
    };
    // A stock agent discards the trailers unless a regular close follows them.
    loop {
        match source.next().await.ok_or("no close")?? {
            tungstenite::Message::Close(Some(close)) if matches!(close.code.into(), 1000_u16 | 1001) => {
                return Ok(trailers);
            }
            tungstenite::Message::Ping(_) => {}
            other => return Err(format!("non-EOF error while reading response body: {other:?}").into()),
        }
    }
}
