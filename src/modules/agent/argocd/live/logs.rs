//! Containers' logs, each on a call of its own.

use futures::{SinkExt, StreamExt, channel::mpsc};
use http::Method;

use super::{api_server::LocalApiServer, tracking::Tracker};
use crate::{
    link::{
        argocd::live::LogRequest,
        proto::logstreamapi::{LogStreamData, log_stream_service_client::LogStreamServiceClient},
    },
    modules::agent::connect::PrincipalClient,
    net::kube_http::ApiError,
};

const MAX_CHUNK_BYTES: usize = 64 << 10;

/// Why a log was not sent to its end. The hub's Argo CD shows the message.
#[derive(Debug, thiserror::Error)]
enum SendLogError {
    #[error(transparent)]
    Open(#[from] ApiError),
    #[error(transparent)]
    Read(#[from] axum::Error),
    #[error(transparent)]
    Send(#[from] mpsc::SendError),
}

/// Streams logs to the principal.
pub struct LogSender<'a> {
    api: LocalApiServer<'a>,
    tracker: Tracker<'a>,
    client: &'a PrincipalClient,
}

impl<'a> LogSender<'a> {
    pub fn new(api: LocalApiServer<'a>, tracker: Tracker<'a>, client: &'a PrincipalClient) -> Self {
        Self { api, tracker, client }
    }

    /// Sends a log until it ends, or until nobody reads it any more.
    pub async fn answer(&self, request: LogRequest) {
        let (mut output, outgoing) = mpsc::channel(1);
        let produce = async move {
            // The first message tells the principal which request this call is for.
            output.send(empty_message(&request)).await?;
            let copied = self.copy(&request, &mut output).await;
            let error = copied.err().map(|error| error.to_string()).unwrap_or_default();
            output.send(LogStreamData { eof: error.is_empty(), error, ..empty_message(&request) }).await
        };
        let call = async {
            let mut service = self.client.service(LogStreamServiceClient::with_origin);
            service.stream_logs(self.client.request(outgoing).await?).await
        };
        tokio::select! {
            _ = call => {}
            Err(_) = produce => {}
        }
    }

    async fn copy(&self, request: &LogRequest, output: &mut mpsc::Sender<LogStreamData>) -> Result<(), SendLogError> {
        let pod = self.tracker.tracked_pod_path(&request.namespace, &request.pod_name).await?;
        let target = format!("{pod}/log?{}", query(request));
        let response = self.api.call(Method::GET, &target, "text/plain", Vec::new()).await?;
        let mut log = response.into_body().into_data_stream();
        while let Some(mut unsent) = log.next().await.transpose()? {
            while !unsent.is_empty() {
                let data = unsent.split_to(unsent.len().min(MAX_CHUNK_BYTES));
                output.send(LogStreamData { data, ..empty_message(request) }).await?;
            }
        }
        Ok(())
    }
}

fn empty_message(request: &LogRequest) -> LogStreamData {
    LogStreamData { request_uuid: request.uuid.clone(), ..LogStreamData::default() }
}

fn query(request: &LogRequest) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (key, value) in &request.options {
        query.append_pair(key, &value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    }
    query.finish()
}
