//! A member that misbehaves on request, or replays recorded bytes. It proves nothing about Kubernetes.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{Response, request::Parts};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Frame, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::{Ca, Client};

pub struct FakeReply(Response<UnsyncBoxBody<Bytes, std::io::Error>>);

impl FakeReply {
    pub fn new(code: u16, body: impl Into<Bytes>) -> Self {
        Self::streaming(code, stream::iter([Ok(body.into())]))
    }

    /// An error in `chunks` breaks the reply off.
    pub fn streaming(code: u16, chunks: impl Stream<Item = std::io::Result<Bytes>> + Send + 'static) -> Self {
        let body = StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))).boxed_unsync();
        Self(Response::builder().status(code).header("content-type", "application/json").body(body).unwrap())
    }

    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.0.headers_mut().append(name, value.parse().unwrap());
        self
    }
}

pub struct FakeMember {
    pub client: Client,
    requests: Arc<Mutex<Vec<Parts>>>,
    _task: JoinSet<()>,
}

impl FakeMember {
    /// Speaks `protocol`, `h2` or `http/1.1`. Health probes are answered here; `answer` gets all other requests.
    pub async fn start(protocol: &str, answer: impl Fn(&Parts) -> FakeReply + Send + Sync + 'static) -> Self {
        let (ca, listener) = (Ca::new("fake"), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (chain, key) = ca.server(&["127.0.0.1"]).der();
        let tls =
            rustls::ServerConfig::builder_with_provider(crate::pki::provider()).with_safe_default_protocol_versions();
        let mut tls = tls.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        tls.alpn_protocols = vec![protocol.into(), "http/1.1".into()];
        let (acceptor, requests) = (TlsAcceptor::from(Arc::new(tls)), Arc::<Mutex<Vec<Parts>>>::default());
        let (client, seen, answer) =
            (Client::new(listener.local_addr().unwrap().port(), ca.pem()), requests.clone(), Arc::new(answer));
        let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let (head, _) = request.into_parts();
            let reply = match head.uri.path().rsplit('/').next() {
                Some("version") => FakeReply::new(200, r#"{"gitVersion":"v1.99.0"}"#),
                Some("kube-system") => FakeReply::new(403, "{}"),
                _ => {
                    seen.lock().unwrap().push(head.clone());
                    answer(&head)
                }
            };
            async { Ok::<_, Infallible>(reply.0) }
        });
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let (accepting, service) =
                    (socket.set_nodelay(true).map(|()| acceptor.accept(socket)), service.clone());
                connections.spawn(async move {
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(accepting?.await?), service)
                        .await
                });
            }
        });
        Self { client, requests, _task: task }
    }

    /// Every request so far, but for health probes.
    pub fn requests(&self) -> Vec<Parts> {
        self.requests.lock().unwrap().clone()
    }
}
