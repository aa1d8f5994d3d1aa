//! Lending this cluster's API server to the hub.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::{STABLE_LINK, connect::Caller};
use crate::{
    link::{
        proto::flagship::{Chunk, tunnel_client::TunnelClient},
        tunnel,
        tunnel::pipe,
    },
    net::transport::Transport,
    util::{
        backoff::Backoff,
        error::{BoxError, describe},
    },
};

/// Over WebSocket each call is a connection of its own, and may take a few tries to reach the right replica.
pub async fn keep_open(caller: &Caller, cluster: &Arc<dyn Transport>) -> Infallible {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
    loop {
        let started = Instant::now();
        if let Err(error) = lend(caller, cluster.clone()).await {
            tracing::debug!(problem = describe(&*error), "the tunnel is closed");
        }
        if started.elapsed() >= STABLE_LINK {
            backoff.reset();
        }
        backoff.sleep().await;
    }
}

async fn lend(caller: &Caller, cluster: Arc<dyn Transport>) -> Result<(), BoxError> {
    let (writer, written) = pipe::channel_writer();
    let request = caller.signed(written.map(|data| Chunk { data })).await?;
    let incoming = TunnelClient::with_origin(caller.channel.clone(), caller.url.clone()).open(request).await?;
    let io = pipe::join(incoming.into_inner().map_ok(|chunk| chunk.data), writer);
    Ok(tunnel::serve(io, move |_| Ok(cluster.clone())).await?)
}
