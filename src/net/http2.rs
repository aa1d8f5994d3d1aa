//! One HTTP/2 connection to a member.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, Reason, RecvStream, SendStream, client::SendRequest};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{
    dial::DialConfig,
    kube_http::{Body, Request, Response},
    transport::Io,
};

/// The most requests on one connection, which is the API server's own default. Further requests get another connection
/// instead of waiting.
pub const MAX_STREAMS: u32 = 100;
/// The most requests on a tunnel. It is one connection, so it takes many more, within the largest window of HTTP/2.
pub const MAX_TUNNELLED_STREAMS: u32 = 4000;

/// The most that a member can send of a reply that nobody reads. It is the same for a whole connection.
///
/// A request asks for a narrow one by having it as an extension. Tunnels and HTTP/1 take no notice.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Window {
    #[default]
    Wide = 256 * 1024,
    Narrow = 24 * 1024,
}

pub struct Connection {
    pub window: Window,
    sender: SendRequest<Bytes>,
    open_streams: AtomicUsize,
    max_streams: usize,
    /// When the last request ended.
    last_used: Mutex<Instant>,
    liveness: Arc<Liveness>,
}

#[derive(Default)]
struct Liveness {
    is_closed: AtomicBool,
    has_delivered: AtomicBool,
}

/// One of a connection's streams, reserved until it is dropped.
pub struct StreamPermit(Arc<Connection>);

impl Connection {
    pub async fn handshake(
        io: Box<dyn Io>,
        config: &DialConfig,
        max_streams: u32,
        window: Window,
    ) -> Result<Arc<Self>, h2::Error> {
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(window as u32)
            // Room for every stream's full window, so that unread replies can never starve the others.
            .initial_connection_window_size(window as u32 * (max_streams + 1))
            .max_frame_size(128 * 1024)
            .max_header_list_size(512 * 1024)
            .enable_push(false)
            .handshake(io)
            .await?;
        let mut pings = connection.ping_pong().ok_or(Reason::INTERNAL_ERROR)?;
        // The server's settings come before its first pong, so its stream limit is known from here on.
        tokio::select! {
            ended = &mut connection => return Err(ended.err().unwrap_or(Reason::NO_ERROR.into())),
            pong = pings.ping(Ping::opaque()) => pong?,
        };
        let liveness = Arc::new(Liveness::default());
        let watched = liveness.clone();
        let DialConfig { ping_interval: interval, timeout: limit, .. } = *config;
        // Ends by itself once the last handle to the connection is gone.
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut connection => {}
                () = until_silent(pings, &watched.has_delivered, interval, limit) => {}
            }
            watched.is_closed.store(true, Relaxed);
        });
        Ok(Arc::new(Self {
            window,
            sender,
            open_streams: AtomicUsize::new(0),
            max_streams: max_streams as usize,
            last_used: Mutex::new(Instant::now()),
            liveness,
        }))
    }

    pub fn is_closed(&self) -> bool {
        self.liveness.is_closed.load(Relaxed)
    }

    /// Whether no request is open, and none has been for `duration`.
    pub fn has_been_idle_for(&self, duration: Duration) -> bool {
        self.open_streams.load(Relaxed) == 0 && self.last_used.lock().elapsed() >= duration
    }

    pub fn reserve(self: &Arc<Self>) -> Option<StreamPermit> {
        let limit = self.sender.current_max_send_streams().min(self.max_streams);
        self.open_streams.fetch_update(Relaxed, Relaxed, |open| (open < limit).then_some(open + 1)).ok()?;
        Some(StreamPermit(self.clone()))
    }
}

/// Pings the server, and completes once it neither answers nor delivers anything else.
async fn until_silent(mut pings: PingPong, has_delivered: &AtomicBool, interval: Duration, limit: Duration) {
    loop {
        sleep(interval).await;
        has_delivered.store(false, Relaxed);
        let mut pong = std::pin::pin!(pings.ping(Ping::opaque()));
        loop {
            match timeout(limit, &mut pong).await {
                Ok(Ok(_)) => break,
                // The connection is closing by itself; let it deliver what it has.
                Ok(Err(_)) => return sleep(limit).await,
                // On a slow line, the pong waits behind replies that are still arriving.
                Err(_) if has_delivered.swap(false, Relaxed) => {}
                Err(_) => return,
            }
        }
    }
}

pub enum SendError {
    /// The connection was already going away. The body is untouched, so another connection may take the request.
    Unsent(h2::Error, Body),
    Failed(h2::Error),
}

impl StreamPermit {
    pub async fn send(self, request: Request) -> Result<Response, SendError> {
        let (head, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        let (reply, stream) = match self.0.sender.clone().send_request(http::Request::from_parts(head, ()), !has_body) {
            Ok(sent) => sent,
            Err(error) => {
                self.0.liveness.is_closed.store(true, Relaxed);
                return Err(SendError::Unsent(error, body));
            }
        };
        if has_body {
            tokio::spawn(upload(body, stream));
        }
        let response = reply.await.map_err(SendError::Failed)?;
        Ok(response.map(|stream| Body::new(Download { stream, permit: self })))
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        *self.0.last_used.lock() = Instant::now();
        self.0.open_streams.fetch_sub(1, Relaxed);
    }
}

/// Sends a request's body no faster than the member reads it.
async fn upload(mut body: Body, mut stream: SendStream<Bytes>) -> Result<(), h2::Error> {
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            _ = std::future::poll_fn(|cx| stream.poll_reset(cx)) => return Ok(()),
        };
        let mut data = match frame {
            Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
            None => return stream.send_data(Bytes::new(), true),
            // A body that broke off must not look complete to the member.
            Some(Err(_)) => {
                stream.send_reset(Reason::CANCEL);
                return Ok(());
            }
        };
        while !data.is_empty() {
            stream.reserve_capacity(data.len());
            if stream.capacity() == 0 {
                std::future::poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or(Reason::CANCEL)??;
            }
            stream.send_data(data.split_to(stream.capacity().min(data.len())), false)?;
        }
    }
}

struct Download {
    stream: RecvStream,
    permit: StreamPermit,
}

impl hyper::body::Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let data = ready!(self.stream.poll_data(cx));
        Poll::Ready(data.map(|data| {
            let data = data?;
            self.permit.0.liveness.has_delivered.store(true, Relaxed);
            self.stream.flow_control().release_capacity(data.len())?;
            Ok(Frame::data(data))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }
}
