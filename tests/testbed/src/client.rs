//! A plain HTTPS client that hides nothing: no retries, no redirects, no decompression.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{KeyPair, Kubectl, PATIENCE, base64, eventually, expect, pki::provider};

/// A server on loopback, a path prefix, and the headers and credentials to send.
#[derive(Clone)]
pub struct Client {
    pub port: u16,
    pub ca: String,
    prefix: String,
    pub(crate) headers: Vec<(String, String)>,
    certificate: Option<KeyPair>,
}

impl Client {
    pub fn new(port: u16, ca: &str) -> Self {
        Self { port, ca: ca.to_owned(), prefix: String::new(), headers: Vec::new(), certificate: None }
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}{}", self.port, self.prefix)
    }

    pub fn under(&self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self.clone() }
    }

    pub fn with_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    pub fn with_header(&self, name: &str, value: &str) -> Self {
        Self { headers: [self.headers.clone(), vec![(name.to_owned(), value.to_owned())]].concat(), ..self.clone() }
    }

    pub fn anonymous(&self) -> Self {
        let headers = self.headers.iter().filter(|(name, _)| name != "authorization").cloned().collect();
        Self { headers, certificate: None, ..self.clone() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.anonymous().with_header("authorization", &format!("Bearer {token}"))
    }

    pub fn with_certificate(&self, certificate: KeyPair) -> Self {
        Self { certificate: Some(certificate), ..self.anonymous() }
    }

    pub fn kubeconfig(&self) -> Value {
        let token = self.headers.iter().find_map(|(_, value)| value.strip_prefix("Bearer "));
        let user = match &self.certificate {
            Some(pair) => {
                json!({"client-certificate-data": base64(&pair.certificate), "client-key-data": base64(&pair.key)})
            }
            None => json!({"token": token}),
        };
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "default",
            "clusters": [{"name": "default", "cluster": {"server": self.url(), "certificate-authority-data": base64(&self.ca)}}],
            "users": [{"name": "default", "user": user}],
            "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        })
    }

    pub fn kubectl(&self, namespace: &str) -> Kubectl {
        let mut kubeconfig = self.kubeconfig();
        kubeconfig["contexts"][0]["context"]["namespace"] = namespace.into();
        Kubectl::new(&kubeconfig)
    }

    /// A connection for speaking HTTP/1.1 by hand, or `h2`.
    pub async fn tls(&self, protocol: &str) -> std::io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(self.ca.as_bytes()).flatten());
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let mut config = match &self.certificate {
            Some(pair) => {
                let (chain, key) = pair.der();
                builder.with_client_auth_cert(chain, key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        let socket = TcpStream::connect(("127.0.0.1", self.port)).await?;
        socket.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect("127.0.0.1".try_into().unwrap(), socket).await
    }

    /// An HTTP/2 connection for many requests.
    pub async fn connect(&self) -> Connection {
        // The window that Go clients offer.
        self.connect_with_window(4 << 20).await.unwrap()
    }

    /// A connection on which the server may send only `window` bytes of a reply that is not read.
    pub async fn connect_with_window(&self, window: u32) -> std::io::Result<Connection> {
        let io = TokioIo::new(self.tls("h2").await?);
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(window)
            .initial_connection_window_size(1 << 30)
            .max_header_list_size(1 << 20);
        let (sender, connection) = builder.handshake(io).await.map_err(std::io::Error::other)?;
        tokio::spawn(connection);
        Ok(Connection { client: self.clone(), sender })
    }

    fn request(&self, method: &str, uri: String, body: Bytes) -> Request<Full<Bytes>> {
        let mut request =
            Request::builder().method(method).uri(uri.replace(' ', "%20")).header("user-agent", "testbed");
        if !body.is_empty() && self.headers.iter().all(|(name, _)| name != "content-type") {
            request = request.header(
                "content-type",
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            );
        }
        self.headers
            .iter()
            .fold(request, |request, (name, value)| request.header(name, value))
            .body(Full::new(body))
            .unwrap()
    }

    /// Sends one request over HTTP/1.1, on a connection of its own, and returns as soon as the headers are in.
    pub async fn open(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Result<Response<Incoming>, String> {
        let exchange = async {
            let (mut sender, connection) = http1::handshake(TokioIo::new(self.tls("http/1.1").await?)).await?;
            tokio::spawn(connection.with_upgrades());
            let request =
                self.with_header("host", "127.0.0.1").request(method, format!("{}{path}", self.prefix), body.into());
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(sender.send_request(request).await?)
        };
        timeout(PATIENCE, exchange).await.expect("no reply").map_err(|error| format!("{method} {path}: {error}"))
    }

    pub async fn try_send(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Result<Reply, String> {
        Reply::read(self.open(method, path, body).await?).await
    }

    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Reply {
        self.try_send(method, path, if body.is_null() { String::new() } else { body.to_string() }).await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &Value::Null).await
    }

    pub async fn create(&self, path: &str, object: &Value) -> Value {
        self.send("POST", path, object).await.ok()
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Value {
        self.send("PATCH", path, patch).await.ok()
    }

    pub async fn delete(&self, path: &str) {
        self.send("DELETE", path, &Value::Null).await.ok();
    }

    /// Waits until an object exists and `holds` for it, and returns it.
    pub async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(path, async || {
            let reply = self.get(path).await;
            expect(reply.code == 200 && holds(&reply.json()), &reply).map(|()| reply.json())
        })
        .await
    }

    pub async fn until_gone(&self, path: &str) {
        eventually(&format!("{path} to go"), async || {
            let reply = self.get(path).await;
            expect(reply.code == 404, reply)
        })
        .await;
    }

    /// A reply of JSON lines, which must be a 200.
    pub async fn watch(&self, path: &str) -> Events {
        let response = self.open("GET", path, "").await.unwrap();
        assert!(response.status() == 200, "{:?}", Reply::read(response).await);
        let (head, body) = response.into_parts();
        Events { headers: head.headers, body, buffer: Vec::new() }
    }
}

impl KeyPair {
    pub(crate) fn der(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let chain = CertificateDer::pem_slice_iter(self.certificate.as_bytes()).flatten().collect();
        (chain, PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap())
    }
}

#[derive(Clone)]
pub struct Connection {
    client: Client,
    sender: http2::SendRequest<Full<Bytes>>,
}

impl Connection {
    pub async fn open(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Response<Incoming> {
        self.try_open(method, path, body).await.unwrap()
    }

    pub async fn try_open(
        &self,
        method: &str,
        path: &str,
        body: impl Into<Bytes>,
    ) -> hyper::Result<Response<Incoming>> {
        let request = self.client.request(method, format!("{}{path}", self.client.url()), body.into());
        timeout(PATIENCE, self.sender.clone().send_request(request)).await.expect("no reply")
    }

    pub async fn send(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Reply {
        Reply::read(self.open(method, path, body).await).await.unwrap()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> Result<Self, String> {
        let (head, body) = response.into_parts();
        let body = timeout(PATIENCE, body.collect()).await.expect("the body did not end");
        Ok(Self {
            code: head.status.as_u16(),
            headers: head.headers,
            body: body.map_err(|it| it.to_string())?.to_bytes(),
        })
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The body of a successful reply.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.code), "{self:?}");
        self.json()
    }

    /// The message of a well-formed `Status` with this code.
    #[track_caller]
    pub fn failure(&self, code: u16) -> String {
        let status = self.json();
        let is_status = status["kind"] == "Status" && status["status"] == "Failure" && status["code"] == code;
        assert!(
            self.code == code && is_status && self.headers["content-type"] == "application/json",
            "not {code}: {self:?}"
        );
        status["message"].as_str().unwrap().to_owned()
    }

    /// All `Warning` headers, one to a line.
    pub fn warnings(&self) -> String {
        self.headers.get_all("warning").iter().map(|value| format!("{}\n", value.to_str().unwrap())).collect()
    }
}

pub struct Events {
    pub headers: HeaderMap,
    body: Incoming,
    buffer: Vec<u8>,
}

impl Events {
    /// `None` once the stream has ended or broken.
    pub async fn try_next(&mut self) -> Option<Value> {
        Some(serde_json::from_slice(&self.next_line().await?).unwrap())
    }

    pub async fn next_line(&mut self) -> Option<Vec<u8>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                return Some(self.buffer.drain(..=end).collect());
            }
            let frame = timeout(PATIENCE, self.body.frame()).await.expect("no event came");
            self.buffer.extend_from_slice(&frame?.ok()?.into_data().unwrap_or_default());
        }
    }

    pub async fn next(&mut self) -> Value {
        self.try_next().await.expect("the watch ended")
    }

    /// The next event that is not a bookmark.
    pub async fn next_change(&mut self) -> Value {
        loop {
            let event = self.next().await;
            if event["type"] != "BOOKMARK" {
                return event;
            }
        }
    }

    /// Every event until the stream ends.
    pub async fn rest(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.try_next().await {
            events.push(event);
        }
        events
    }
}
