//! The proxy's connections: who pays for them, and their drain.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hyper::body::{Body, Incoming};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    Proxy,
    access::{Caller, TlsPeer},
    handler::handle,
    quota::QuotaPermit,
};
use crate::{
    net::{
        kube_http::ApiError,
        listener::{Accepted, ConnectionPermit, HttpLimits, Listener, PreAuthLimits},
        memory::{Account, Class, Exhausted, Reservation},
    },
    util::error::BoxError,
};

const MAX_PRE_AUTH_CONNECTIONS: usize = 512;
const MAX_HEADER_BYTES: u32 = 128 << 10;
/// Room for the largest head, and for what HTTP/2 sends before it.
const MAX_PRE_AUTH_BYTES: usize = MAX_HEADER_BYTES as usize + (32 << 10);
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// The memory of a request apart from its text, and that of each of its headers.
const REQUEST_STATE_BYTES: usize = 4 << 10;
const HEADER_STATE_BYTES: usize = 128;

/// One client's connection. It has no lasting place until a request on it has been authorized.
pub struct ClientConnection {
    pub peer: Arc<TlsPeer>,
    permit: Arc<ConnectionPermit>,
    quota: OnceLock<QuotaPermit>,
    was_used: AtomicBool,
}

impl ClientConnection {
    /// Charges a request of `bytes` to the connection, for as long as its caller is unknown.
    pub fn reserve_arrival(&self, bytes: usize) -> Result<Reservation, Exhausted> {
        // The first one was paid for with the connection, so a flood of strangers cannot keep a new caller out.
        let prepaid = if self.was_used.swap(true, Relaxed) { 0 } else { MAX_PRE_AUTH_BYTES };
        self.permit.account().try_reserve(Class::Arrival, bytes.saturating_sub(prepaid))
    }

    /// Opens the account of an authorized request. The connection is charged to the first caller who gets this far.
    pub async fn open_account(&self, caller: &Caller, proxy: &Proxy) -> Result<Account, ApiError> {
        let owner = format!("user:{}", caller.payer());
        if self.quota.get().is_none() {
            let quota = Box::pin(proxy.quotas.connections.acquire(caller, 1)).await?;
            Box::pin(self.permit.authorize(&owner)).await?;
            drop(self.quota.set(quota));
        }
        Ok(self.permit.open_account(&owner))
    }
}

/// The memory that a request takes by arriving: its head, its copy for a member, and as much of its body as the client
/// may send unasked.
pub fn arrival_bytes(request: &http::Request<Incoming>) -> usize {
    let headers = request.headers().iter().map(|(name, value)| HEADER_STATE_BYTES + name.as_str().len() + value.len());
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let body = request.body().size_hint().upper().unwrap_or(u64::MAX).min(STREAM_WINDOW_BYTES.into());
    REQUEST_STATE_BYTES + headers.sum::<usize>() + 2 * target + body as usize
}

/// Accepts connections until `draining` fires, and then waits for them to end.
pub async fn serve(
    proxy: Arc<Proxy>,
    listener: Listener,
    acceptor: TlsAcceptor,
    draining: CancellationToken,
) -> anyhow::Result<()> {
    let limits = PreAuthLimits {
        budget: proxy.budget.clone(),
        max_connections: MAX_PRE_AUTH_CONNECTIONS,
        max_bytes: MAX_PRE_AUTH_BYTES,
    };
    let serving = proxy.clone();
    let serve = move |accepted| serve_connection(serving.clone(), accepted);
    listener.serve(Some(acceptor), limits, &proxy.tasks, &draining, serve).await;
    proxy.draining.cancel();
    proxy.tasks.close();
    proxy.tasks.wait().await;
    Ok(())
}

async fn serve_connection(proxy: Arc<Proxy>, mut accepted: Accepted) -> Result<(), BoxError> {
    let client = Arc::new(ClientConnection {
        peer: Arc::new(TlsPeer::new(accepted.address, std::mem::take(&mut accepted.chain))),
        permit: accepted.permit.clone(),
        quota: OnceLock::new(),
        was_used: AtomicBool::new(false),
    });
    let limits =
        HttpLimits { max_header_bytes: MAX_HEADER_BYTES, stream_window: STREAM_WINDOW_BYTES, ..HttpLimits::default() };
    // Boxed, or its state would be copied several times on the way into a task.
    accepted.serve_http(&limits, move |request| Box::pin(handle(proxy.clone(), client.clone(), request))).await
}
