//! One HTTP/2 connection to a member.

mod flow_control;
pub mod frame;
mod inbox;
mod window;

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, Reason, SendStream, client::SendRequest};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

pub use self::window::{InitialWindow, ReadAhead, window_for};
use self::{
    flow_control::{Credits, FlowControlled, Registration},
    inbox::Inbox,
    window::Window,
};
use super::{
    dial::DialConfig,
    kube_http::{Body, Request, Response},
    load::AwaitedReply,
    transport::Io,
};
use tokio_util::task::AbortOnDropHandle;

/// The most requests on one connection, which is the API server's own default. Further requests get another connection
/// instead of waiting.
pub const MAX_STREAMS: u32 = 100;
/// The most requests on a tunnel. It is one connection, so it takes many more.
pub const MAX_TUNNELLED_STREAMS: u32 = 4000;

/// The windows as `h2` knows them. Those of [`flow_control`] are the ones that hold.
const NOMINAL_WINDOW: u32 = 1 << 30;
/// The most that `h2` may spend on keeping unread frames apart, beyond their content.
const MAX_FRAME_OVERHEAD_BYTES: usize = 12 << 20;
const MAX_FRAME_BYTES: u32 = 128 << 10;
const MAX_HEADER_BYTES: u32 = 512 << 10;

/// How many frames may stay in `h2` until the connection's task has another reason to run.
const MAX_UNCOPIED_FRAMES: usize = 4;
/// The most memory of one connection's buffers.
const CONNECTION_BYTES: usize = 256 << 10;

/// The inbox of each reply that has begun, by its stream.
type Inboxes = Arc<Mutex<HashMap<u32, Arc<Mutex<Inbox>>>>>;

pub struct Connection {
    credits: Credits,
    inboxes: Inboxes,
    sender: SendRequest<Bytes>,
    open_streams: AtomicUsize,
    max_streams: usize,
    /// When the last request ended.
    last_used: Mutex<Instant>,
    liveness: Arc<Liveness>,
}

#[derive(Default)]
struct Liveness {
    /// The shortest round trip of a ping.
    round_trip: Mutex<Duration>,
    is_closed: AtomicBool,
    has_delivered: AtomicBool,
}

/// One of a connection's streams, reserved until it is dropped.
pub struct StreamPermit(Arc<Connection>);

impl Connection {
    pub async fn handshake(io: Box<dyn Io>, config: &DialConfig, max_streams: u32) -> Result<Arc<Self>, h2::Error> {
        let credits = Credits::default();
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(NOMINAL_WINDOW)
            .initial_connection_window_size(NOMINAL_WINDOW)
            .data_frame_budget(MAX_FRAME_OVERHEAD_BYTES)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_header_list_size(MAX_HEADER_BYTES)
            .enable_push(false)
            .handshake(FlowControlled::new(io, &credits))
            .await?;
        let mut pings = connection.ping_pong().ok_or(Reason::INTERNAL_ERROR)?;
        let pinged_at = Instant::now();
        // The server's settings come before its first pong, so its stream limit is known from here on.
        tokio::select! {
            ended = &mut connection => return Err(ended.err().unwrap_or(Reason::NO_ERROR.into())),
            pong = pings.ping(Ping::opaque()) => pong?,
        };
        let liveness = Arc::new(Liveness { round_trip: pinged_at.elapsed().into(), ..Liveness::default() });
        let watched = liveness.clone();
        let DialConfig { ping_interval: interval, timeout: limit, .. } = *config;
        let inboxes = Inboxes::default();
        let driver = drive(connection, credits.clone(), inboxes.clone());
        // Ends by itself once the last handle to the connection is gone.
        tokio::spawn(async move {
            tokio::select! {
                () = driver => {}
                () = until_silent(pings, &watched, interval, limit) => {}
            }
            watched.is_closed.store(true, Relaxed);
        });
        Ok(Arc::new(Self {
            credits,
            inboxes,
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

    fn stream_limit(&self) -> usize {
        self.sender.current_max_send_streams().min(self.max_streams)
    }

    pub fn reserve(self: &Arc<Self>) -> Option<StreamPermit> {
        let limit = self.stream_limit();
        self.open_streams.fetch_update(Relaxed, Relaxed, |open| (open < limit).then_some(open + 1)).ok()?;
        Some(StreamPermit(self.clone()))
    }
}

/// Runs `connection`. Before it reads more, it copies out whatever the replies' readers have left since its last turn.
async fn drive(mut connection: impl Future + Unpin, credits: Credits, inboxes: Inboxes) {
    let turn = |cx: &mut Context<'_>| {
        for stream in credits.take_arrivals() {
            let inbox = inboxes.lock().get(&stream).cloned();
            if let Some(inbox) = inbox {
                inbox.lock().copy_all();
            }
        }
        let ended = Pin::new(&mut connection).poll(cx);
        if credits.arrival_count() > MAX_UNCOPIED_FRAMES {
            cx.waker().wake_by_ref();
        }
        ended.map(drop)
    };
    std::future::poll_fn(turn).await;
}

/// Pings the server, and completes once it neither answers nor delivers anything else.
async fn until_silent(mut pings: PingPong, liveness: &Liveness, interval: Duration, limit: Duration) {
    let Liveness { has_delivered, round_trip, .. } = liveness;
    loop {
        sleep(interval).await;
        has_delivered.store(false, Relaxed);
        let pinged_at = Instant::now();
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
        let mut shortest = round_trip.lock();
        *shortest = pinged_at.elapsed().min(*shortest);
    }
}

pub enum SendError {
    /// The server has processed nothing, so another connection may take the request.
    Unprocessed(h2::Error),
    Failed(h2::Error),
}

impl StreamPermit {
    /// The request's share of its connection's memory, if a server that allows few streams makes that worth counting.
    pub fn connection_bytes(&self) -> Option<usize> {
        let limit = self.0.stream_limit().max(1);
        (limit < MAX_STREAMS as usize).then(|| CONNECTION_BYTES / limit)
    }

    pub async fn send(self, request: Request) -> Result<Response, SendError> {
        let (mut head, body) = request.into_parts();
        let read_ahead = head.extensions.remove();
        let has_body = !body.is_end_stream();
        let (reply, stream) = match self.0.sender.clone().send_request(http::Request::from_parts(head, ()), !has_body) {
            Ok(sent) => sent,
            Err(error) => {
                self.0.liveness.is_closed.store(true, Relaxed);
                return Err(SendError::Unprocessed(error));
            }
        };
        let id = stream.stream_id().as_u32();
        let registration = self.0.credits.register(id);
        let window = Window::open(&self.0.credits, id, read_ahead, *self.0.liveness.round_trip.lock());
        let upload = has_body.then(|| AbortOnDropHandle::new(tokio::spawn(upload(body, stream))));
        let _awaited = AwaitedReply::enter();
        let response = match reply.await {
            // `h2` gives a GOAWAY only to streams past the last one that the server has promised to process.
            Err(error)
                if error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM)) =>
            {
                self.0.liveness.is_closed.store(true, Relaxed);
                return Err(SendError::Unprocessed(error));
            }
            response => response.map_err(SendError::Failed)?,
        };
        Ok(response.map(|stream| {
            let inbox = Arc::new(Mutex::new(Inbox::new(stream)));
            self.0.inboxes.lock().insert(id, inbox.clone());
            Body::new(Download { id, inbox, window, permit: self, _registration: registration, _upload: upload })
        }))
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
    id: u32,
    inbox: Arc<Mutex<Inbox>>,
    window: Arc<Window>,
    _registration: Registration,
    /// The request's body ends with the reply, since `h2` would otherwise keep what more comes for the stream.
    _upload: Option<AbortOnDropHandle<Result<(), h2::Error>>>,
    permit: StreamPermit,
}

impl Drop for Download {
    fn drop(&mut self) {
        self.permit.0.inboxes.lock().remove(&self.id);
    }
}

impl hyper::body::Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let data = ready!(self.inbox.lock().poll_chunk(cx));
        Poll::Ready(data.map(|data| {
            let data = data?;
            self.permit.0.liveness.has_delivered.store(true, Relaxed);
            Ok(Frame::data(self.window.deliver(data)))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.inbox.lock().is_end_stream()
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_crosses_a_goaway_may_be_sent_on_another_connection() {
    const SECOND: Duration = Duration::from_secs(1);
    let (near, far) = tokio::io::duplex(64 << 10);
    let go_away_without_reading = async {
        let mut server = h2::server::handshake(far).await.unwrap();
        assert!(timeout(SECOND, server.accept()).await.is_err());
        sleep(2 * SECOND).await;
        server.abrupt_shutdown(Reason::NO_ERROR);
        drop(server.accept().await);
        server
    };
    let ask = async {
        let connection = Connection::handshake(Box::new(near), &DialConfig::default(), 1).await.unwrap();
        sleep(2 * SECOND).await;
        let request = http::Request::get("https://member.invalid/").body(Body::empty()).unwrap();
        assert!(matches!(connection.reserve().unwrap().send(request).await, Err(SendError::Unprocessed(_))));
        assert!(connection.is_closed());
    };
    drop(tokio::join!(go_away_without_reading, ask));
}

#[tokio::test]
async fn only_a_refused_stream_counts_as_unprocessed() {
    for (reason, is_unprocessed) in [(Reason::REFUSED_STREAM, true), (Reason::INTERNAL_ERROR, false)] {
        let (near, far) = tokio::io::duplex(64 << 10);
        tokio::spawn(async move {
            let mut server = h2::server::handshake(far).await.unwrap();
            while let Some(Ok((_, mut reply))) = server.accept().await {
                reply.send_reset(reason);
            }
        });
        let connection = Connection::handshake(Box::new(near), &DialConfig::default(), 1).await.unwrap();
        let request = http::Request::post("https://member.invalid/").body("{}".into()).unwrap();
        let outcome = connection.reserve().unwrap().send(request).await;
        assert_eq!(matches!(outcome, Err(SendError::Unprocessed(_))), is_unprocessed);
        assert_eq!(connection.is_closed(), is_unprocessed);
    }
}
