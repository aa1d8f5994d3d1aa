//! Answering a [`Remote`](super::Remote)'s requests from a local transport.

use std::{convert::Infallible, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use http::{HeaderValue, Method, StatusCode, Uri, header};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio_util::{
    io::{ReaderStream, StreamReader},
    task::AbortOnDropHandle,
};

use super::{ASKS_FOR_CA, FAILURE, ROUTE, UPGRADE, remove_tunnel_headers};
use crate::net::{
    body::Metered,
    error::{Reason, TransportError},
    http2::{InitialWindow, MAX_TUNNELLED_STREAMS, ReadAhead},
    kube_http::{Body, Request, Response, headers},
    memory::{Account, Class},
    transport::{Io, Transport, Upgrade},
};

const STREAM_WINDOW: u32 = 256 << 10;
const MIN_REPLY_WINDOW: usize = 4 << 10;
const MAX_REPLY_WINDOW: usize = 16 << 20;
/// The memory of one request with its smallest window, and of one that is upgraded.
const EXCHANGE_BYTES: usize = 8 << 10;
const UPGRADE_BYTES: usize = 192 << 10;

/// Serves one connection until it ends. `find` is given each request's [`ROUTE`], and `account` pays for them all.
pub async fn serve(
    io: Box<dyn Io>,
    account: Account,
    find: impl Fn(&str) -> Result<Arc<dyn Transport>, TransportError> + Send + Sync + 'static,
) -> Result<(), hyper::Error> {
    let service = service_fn(move |request: http::Request<Incoming>| {
        let route = request.headers().get(ROUTE).and_then(|route| route.to_str().ok());
        let transport = find(route.unwrap_or_default());
        let account = account.clone();
        async move {
            let answered = async { answer_within(&account, &*transport?, request.map(Body::new)).await };
            Ok::<_, Infallible>(answered.await.unwrap_or_else(error_response))
        }
    });
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.max_concurrent_streams(MAX_TUNNELLED_STREAMS)
        // The client is trusted, and cancels in bursts when a client with many watches leaves.
        .max_pending_accept_reset_streams(MAX_TUNNELLED_STREAMS as usize)
        .max_header_list_size(512 << 10)
        .max_send_buf_size(STREAM_WINDOW as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream's full window, so that uploads that nobody reads cannot starve the others.
        .initial_connection_window_size(STREAM_WINDOW * (MAX_TUNNELLED_STREAMS + 1));
    http.serve_connection(TokioIo::new(io), service).await
}

/// The 502 by which the client learns of a [`TransportError`].
pub(super) fn error_response(error: TransportError) -> Response {
    let error = match error.reason {
        Reason::Exhausted => TransportError::new(Reason::Overloaded, "its tunnel has no memory for more requests"),
        _ => error,
    };
    let mut response = Response::new(error.message.into());
    *response.status_mut() = StatusCode::BAD_GATEWAY;
    response.headers_mut().insert(FAILURE, HeaderValue::from_static(error.reason.as_str()));
    response
}

/// The path and query of a request's target. The rest is dropped, so the client has no say in where a request goes.
fn confined(method: &Method, target: &Uri) -> Result<Uri, TransportError> {
    let decoded = percent_encoding::percent_decode_str(target.path()).decode_utf8_lossy();
    let has_parent_segment = decoded.split(['/', '\\']).any(|segment| segment == "..");
    let is_confined = method != Method::CONNECT && decoded.starts_with('/') && !has_parent_segment;
    let path = target.path_and_query().filter(|_| is_confined).cloned().map(Uri::from);
    path.ok_or_else(|| TransportError::new(Reason::Unreachable, "the tunnel carries only paths of the API server"))
}

/// Like [`answer`], with the exchange and its window charged to `account`.
async fn answer_within(
    account: &Account,
    transport: &dyn Transport,
    mut request: Request,
) -> Result<Response, TransportError> {
    let bytes = if request.headers().contains_key(UPGRADE) { UPGRADE_BYTES } else { EXCHANGE_BYTES };
    let memory = account.reserve(Class::Admission, bytes).await?;
    let is_watch = request.uri().query().is_some_and(|query| query.contains("watch="));
    let start = if is_watch { InitialWindow::Smallest } else { InitialWindow::WIDE };
    let read_ahead = ReadAhead { account: account.clone(), min: MIN_REPLY_WINDOW, max: MAX_REPLY_WINDOW, start };
    request.extensions_mut().insert(read_ahead);
    Ok(answer(transport, request).await?.map(|body| Body::new(Metered::new(body, memory))))
}

async fn answer(transport: &dyn Transport, mut request: Request) -> Result<Response, TransportError> {
    if request.headers().contains_key(ASKS_FOR_CA) {
        return Ok(Response::new(transport.ca().await?.into()));
    }
    let protocol = request.headers().get(UPGRADE).and_then(|asked| headers::known_protocol(asked.as_bytes()));
    *request.uri_mut() = confined(request.method(), request.uri())?;
    remove_tunnel_headers(request.headers_mut());
    request.headers_mut().remove(header::AUTHORIZATION);
    request.headers_mut().remove(header::HOST);

    let mut response = match protocol {
        None => transport.send(request).await?,
        Some(protocol) => {
            let (mut head, input) = request.into_parts();
            head.version = http::Version::HTTP_11;
            headers::set_upgrade(&mut head.headers, protocol);
            match transport.upgrade(Request::from_parts(head, Body::empty())).await? {
                Upgrade::Refused(response) => response,
                Upgrade::Switched(agreed, io) => return switched(agreed, io, input),
            }
        }
    };
    remove_tunnel_headers(response.headers_mut());
    headers::remove_hop_by_hop(response.headers_mut());
    Ok(response)
}

/// The reply to an upgrade that the API server accepted. `input` is copied to `io`, whose output is the reply's body.
fn switched(mut agreed: http::HeaderMap, io: Box<dyn Io>, input: Body) -> Result<Response, TransportError> {
    let protocol = headers::upgrade_protocol(&agreed);
    let protocol =
        protocol.ok_or_else(|| TransportError::new(Reason::Unhealthy, "it switched to an unknown protocol"))?;
    remove_tunnel_headers(&mut agreed);
    headers::remove_hop_by_hop(&mut agreed);
    agreed.remove(header::CONTENT_LENGTH);
    agreed.insert(UPGRADE, HeaderValue::from_static(protocol));

    let (reader, mut writer) = tokio::io::split(io);
    let uploading = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut input = StreamReader::new(input.into_data_stream().map_err(std::io::Error::other));
        tokio::io::copy_buf(&mut input, &mut writer).await.and(writer.shutdown().await)
    }));
    let output = ReaderStream::with_capacity(reader, 32 << 10).inspect(move |_| {
        let _lasts_as_long_as_the_reply = &uploading;
    });
    let mut response = Response::new(Body::from_stream(output));
    *response.headers_mut() = agreed;
    Ok(response)
}

#[test]
fn a_request_cannot_choose_its_host_or_leave_the_servers_path() {
    let confine = |method, target: &str| confined(&method, &target.parse().unwrap()).ok().map(|uri| uri.to_string());
    assert_eq!(confine(Method::GET, "https://elsewhere.example/api?a=b").as_deref(), Some("/api?a=b"));
    assert_eq!(confine(Method::GET, "/api/%2e%2e/x"), None);
    assert_eq!(confine(Method::CONNECT, "elsewhere.example:22"), None);
    assert_eq!(confine(Method::OPTIONS, "*"), None);
}
