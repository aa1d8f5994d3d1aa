//! Scripted servers on loopback. A fake member misbehaves on request or replays bytes, and proves nothing about Kubernetes.

use std::sync::{Arc, Mutex};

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
    _server: FakeServer,
}

impl FakeMember {
    /// Speaks `protocol`, `h2` or `http/1.1`. Health probes are answered here; `answer` gets all other requests.
    pub async fn start(protocol: &str, answer: impl Fn(&Parts) -> FakeReply + Send + Sync + 'static) -> Self {
        let requests = Arc::<Mutex<Vec<Parts>>>::default();
        let seen = requests.clone();
        let server = FakeServer::start(Some((&Ca::new("fake"), protocol)), move |head, _| {
            std::future::ready(match head.uri.path().rsplit('/').next() {
                Some("version") => FakeReply::new(200, r#"{"gitVersion":"v1.99.0"}"#),
                Some("kube-system") => FakeReply::new(403, "{}"),
                _ => {
                    seen.lock().unwrap().push(head.clone());
                    answer(&head)
                }
            })
        })
        .await;
        Self { client: server.client.clone(), requests, _server: server }
    }

    /// Every request so far, but for health probes.
    pub fn requests(&self) -> Vec<Parts> {
        self.requests.lock().unwrap().clone()
    }
}

pub struct FakeServer {
    pub client: Client,
    _task: JoinSet<()>,
}

impl FakeServer {
    /// With `tls`, it has a certificate from that CA and prefers that protocol.
    pub async fn start<F>(tls: Option<(&Ca, &str)>, answer: impl Fn(Parts, Bytes) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = FakeReply> + Send + 'static,
    {
        let (listener, answer) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(answer));
        let client = Client::new(listener.local_addr().unwrap().port(), tls.map_or("", |(ca, _)| ca.pem()));
        let acceptor = tls.map(|(ca, protocol)| {
            let (chain, key) = ca.server(&["127.0.0.1"]).der();
            let config = rustls::ServerConfig::builder_with_provider(crate::pki::provider())
                .with_safe_default_protocol_versions();
            let mut config = config.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
            config.alpn_protocols = vec![protocol.into(), "http/1.1".into()];
            TlsAcceptor::from(Arc::new(config))
        });
        let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let (answer, (head, body)) = (answer.clone(), request.into_parts());
            async move { Ok::<_, hyper::Error>(answer(head, body.collect().await?.to_bytes()).await.0) }
        });
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let (acceptor, service, http) =
                    (acceptor.clone(), service.clone(), auto::Builder::new(TokioExecutor::new()));
                connections.spawn(async move {
                    socket.set_nodelay(true)?;
                    match acceptor {
                        Some(acceptor) => {
                            http.serve_connection(TokioIo::new(acceptor.accept(socket).await?), service).await
                        }
                        None => http.serve_connection(TokioIo::new(socket), service).await,
                    }
                });
            }
        });
        Self { client, _task: task }
    }
}

/// The fields of a query or a form.
pub fn fields(encoded: &[u8]) -> std::collections::HashMap<String, String> {
    form_urlencoded::parse(encoded).into_owned().collect()
}
