//! Serving this cluster's API server to the hub.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{STABLE_AFTER, connect::PrincipalClient};
use crate::{
    link::{
        proto::flagship::{Chunk, tunnel_client::TunnelClient},
        tunnel::{self, pipe},
    },
    net::{memory::MemoryBudget, transport::Transport},
    util::{backoff::Backoff, error::describe},
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

/// Why a tunnel is closed.
#[derive(Debug, thiserror::Error)]
enum TunnelError {
    #[error("cannot open it")]
    Open(#[source] Status),
    #[error("its connection failed")]
    Serve(#[source] hyper::Error),
}

/// Opens the tunnel again whenever it closes. Over WebSocket each call is a connection of its own, and may take a few
/// tries to reach the right replica.
pub async fn keep_open(client: &PrincipalClient, cluster: &Arc<dyn Transport>, budget: &MemoryBudget) -> Infallible {
    let mut backoff = RETRY;
    loop {
        let started = Instant::now();
        if let Err(error) = serve(client, cluster.clone(), budget).await {
            tracing::debug!(problem = describe(&error), "the tunnel is closed");
        }
        if started.elapsed() >= STABLE_AFTER {
            backoff.reset();
        }
        backoff.sleep().await;
    }
}

async fn serve(
    client: &PrincipalClient,
    cluster: Arc<dyn Transport>,
    budget: &MemoryBudget,
) -> Result<(), TunnelError> {
    let (writer, written) = pipe::channel_writer();
    let request = client.request(written.map(|data| Chunk { data })).await.map_err(TunnelError::Open)?;
    let incoming = client.service(TunnelClient::with_origin).open(request).await.map_err(TunnelError::Open)?;
    let io = pipe::join(incoming.into_inner().map_ok(|chunk| chunk.data), writer);
    // The hub is the only owner, so nobody evicts it.
    let account = budget.account("hub", &CancellationToken::new());
    tunnel::serve(io, account, move |_| Ok(cluster.clone())).await.map_err(TunnelError::Serve)
}
