//! Serving HTTP/1.1 or HTTP/2 on an accepted connection, within limits.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::time::{sleep, timeout};

use super::{Accepted, ConnectionPermit, long_urls::ExplainLongUrls};
use crate::{net::body::Guarded, util::error::BoxError};

/// How often a connection that is not authorized is checked for use, and after how many checks it is asked to close.
const PRE_AUTH_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PRE_AUTH_CHECKS: u32 = 3;
/// How often an authorized connection is checked. Go's clients close theirs after 90 s.
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a connection that was asked to close for being idle may take.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_HTTP1_HEADERS: usize = 1000;
/// How much of each reply is taken ahead of the client's flow control.
const SEND_BUFFER_BYTES: usize = 128 << 10;

/// The settings in which listeners differ.
#[derive(Clone, Copy)]
pub struct HttpLimits {
    pub max_header_bytes: u32,
    pub max_streams: u32,
    /// How much of a request's body a client may send ahead of its reader.
    pub stream_window: u32,
    pub max_frame_bytes: u32,
    /// How long a silent connection goes without a ping, and how long that may then take.
    pub ping_interval: Duration,
    pub ping_timeout: Duration,
    /// How long open requests may take once the listener drains.
    pub drain_timeout: Duration,
}

impl Default for HttpLimits {
    fn default() -> Self {
        Self {
            max_header_bytes: 32 << 10,
            max_streams: 250,
            stream_window: 64 << 10,
            max_frame_bytes: 16 << 10,
            ping_interval: Duration::from_secs(30),
            ping_timeout: Duration::from_mins(1),
            drain_timeout: Duration::MAX,
        }
    }
}

impl HttpLimits {
    fn builder(&self) -> auto::Builder<TokioExecutor> {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .max_buf_size(self.max_header_bytes as usize)
            .max_headers(MAX_HTTP1_HEADERS);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(self.ping_interval)
            .keep_alive_timeout(self.ping_timeout)
            .max_header_list_size(self.max_header_bytes)
            .max_concurrent_streams(self.max_streams)
            .max_frame_size(self.max_frame_bytes)
            .max_send_buf_size(SEND_BUFFER_BYTES)
            .initial_stream_window_size(self.stream_window)
            // Room for every stream's window, so that a body that nobody reads cannot starve the others.
            .initial_connection_window_size(self.stream_window * self.max_streams);
        http
    }
}

impl Accepted {
    /// Answers requests with `answer` until the connection ends, is idle, or has drained.
    pub async fn serve_http<F, B>(
        self,
        limits: &HttpLimits,
        answer: impl Fn(Request<Incoming>) -> F,
    ) -> Result<(), BoxError>
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        // Each open request holds a handle.
        let was_used = Arc::new(AtomicBool::new(false));
        let service = service_fn(|request| {
            was_used.store(true, Relaxed);
            let open = was_used.clone();
            answer(request).map(|response| Ok::<_, Infallible>(response.map(|body| Guarded::new(body, open))))
        });
        let http = limits.builder();
        let io = TokioIo::new(ExplainLongUrls::new(self.stream));
        let mut connection = pin!(http.serve_connection_with_upgrades(io, service));
        let close_timeout = tokio::select! {
            biased;
            ended = &mut connection => return ended,
            () = self.draining.cancelled() => limits.drain_timeout,
            () = until_unneeded(&was_used, &self.permit) => CLOSE_TIMEOUT,
        };
        connection.as_mut().graceful_shutdown();
        loop {
            match timeout(close_timeout, &mut connection).await {
                // A request may have crossed with the notice.
                Err(_) if Arc::strong_count(&was_used) > 1 && !self.draining.is_cancelled() => {}
                closed => return closed?,
            }
        }
    }
}

/// Completes when no request was open between two checks, or when nobody has been authorized in time.
async fn until_unneeded(was_used: &Arc<AtomicBool>, permit: &ConnectionPermit) {
    let mut interval = PRE_AUTH_IDLE_TIMEOUT;
    for check in 1.. {
        sleep(interval).await;
        let is_in_use = Arc::strong_count(was_used) > 1;
        let is_idle = !was_used.swap(is_in_use, Relaxed) && !is_in_use;
        if permit.is_authorized() && interval != IDLE_TIMEOUT {
            interval = IDLE_TIMEOUT;
        } else if is_idle || (check >= MAX_PRE_AUTH_CHECKS && !permit.is_authorized()) {
            return;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_lasts_while_it_is_used_by_somebody_who_is_authorized() {
    let lifetime = async |is_authorized: bool, busy_seconds: u64| {
        let permit = super::pre_auth::tests::limiter(1, 0).acquire();
        if is_authorized {
            permit.authorize("user").await.unwrap();
        }
        let started = tokio::time::Instant::now();
        let was_used = Arc::new(AtomicBool::new(false));
        let open = was_used.clone();
        tokio::spawn(sleep(Duration::from_secs(busy_seconds)).map(|()| drop(open)));
        until_unneeded(&was_used, &permit).await;
        started.elapsed().as_secs()
    };
    assert_eq!([lifetime(false, 0).await, lifetime(false, 1000).await], [10, 30]);
    assert_eq!([lifetime(true, 0).await, lifetime(true, 1000).await], [130, 1210]);
}
