//! Writing audit Events to a file or a webhook. A sink that falls behind loses Events, and never holds up a request.

use std::{
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::TaskTracker;

use crate::{
    net::{rest_client, tls::Trust},
    runtime::supervisor::Supervisor,
    util::{
        backoff::Backoff,
        config::{Invalid, invalid, require},
        error::describe,
        text::read_file,
    },
};

/// How much waits for each sink.
const MAX_QUEUED_BYTES: usize = 4 << 20;
const MAX_BATCH_EVENTS: usize = 400;
/// How long a batch is gathered.
const BATCH_DELAY: Duration = Duration::from_millis(200);
const MAX_ATTEMPTS: u32 = 8;
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(15));

/// The settings under `proxy.audit`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A file to append Events to, one on each line.
    file: Option<PathBuf>,
    webhook: WebhookConfig,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct WebhookConfig {
    /// Where to POST EventLists.
    url: Option<String>,
    ca_file: Option<PathBuf>,
    /// A file with a bearer token.
    token_file: Option<PathBuf>,
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let WebhookConfig { url, ca_file, token_file } = &self.webhook;
        require(
            url.as_deref().is_none_or(rest_client::is_private_url),
            &format!("{section}.webhook.url"),
            "must be an https URL with no user name or query; put a credential in token_file",
        )?;
        Trust::from_file(ca_file.as_deref()).map_err(invalid(format!("{section}.webhook.ca_file")))?;
        require(
            token_file.as_deref().is_none_or(Path::exists),
            &format!("{section}.webhook.token_file"),
            "there is no such file",
        )
    }
}

/// The queues of the sinks that are configured.
#[derive(Clone, Default)]
pub struct Sinks(Arc<[Queue]>);

struct Queue {
    name: &'static str,
    events: mpsc::UnboundedSender<Queued>,
    /// One permit for each byte that may wait.
    room: Arc<Semaphore>,
}

struct Queued {
    json: Arc<str>,
    _room: OwnedSemaphorePermit,
}

enum Sink {
    File(PathBuf),
    Webhook { url: String, trust: Trust, token_file: Option<PathBuf> },
}

impl Sinks {
    /// Starts the sinks. Each goes on until the proxy's `requests` have drained, and their Events are written.
    pub fn spawn(config: &Config, requests: &TaskTracker, supervisor: &mut Supervisor) -> anyhow::Result<Self> {
        let mut sinks = Vec::new();
        if let Some(path) = &config.file {
            append(path, "").context("proxy.audit.file")?;
            sinks.push(("audit-file", Sink::File(path.clone())));
        }
        if let WebhookConfig { url: Some(url), ca_file, token_file } = config.webhook.clone() {
            sinks.push((
                "audit-webhook",
                Sink::Webhook { url, trust: Trust::from_file(ca_file.as_deref())?, token_file },
            ));
        }
        let start = |(name, sink): (&'static str, Sink)| {
            let (events, queued) = mpsc::unbounded_channel();
            let (sink, queued, requests) = (Arc::new(sink), Arc::new(Mutex::new(queued)), requests.clone());
            supervisor.spawn_server(name, move |_| {
                let (sink, queued, requests) = (sink.clone(), queued.clone(), requests.clone());
                async move { sink.drain(name, &mut *queued.lock().await, &requests).await }
            });
            count_dropped(name, 0);
            Queue { name, events, room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)) }
        };
        Ok(Self(sinks.into_iter().map(start).collect()))
    }

    /// Queues an Event, which is made only if there is a sink.
    pub fn send(&self, event: impl FnOnce() -> Value) {
        if self.0.is_empty() {
            return;
        }
        let json: Arc<str> = event().to_string().into();
        for Queue { name, events, room } in &*self.0 {
            let room = room.clone().try_acquire_many_owned(json.len().try_into().unwrap_or(u32::MAX));
            if !room.is_ok_and(|room| events.send(Queued { json: json.clone(), _room: room }).is_ok()) {
                count_dropped(name, 1);
            }
        }
    }
}

fn count_dropped(sink: &'static str, events: usize) {
    metrics::counter!("flagship_audit_events_dropped_total", "sink" => sink).increment(events as u64);
}

impl Sink {
    async fn drain(
        &self,
        name: &'static str,
        queued: &mut mpsc::UnboundedReceiver<Queued>,
        requests: &TaskTracker,
    ) -> anyhow::Result<()> {
        loop {
            let mut batch = Vec::new();
            tokio::select! {
                biased;
                1.. = queued.recv_many(&mut batch, MAX_BATCH_EVENTS) => {}
                () = requests.wait() => return Ok(()),
            }
            let mut backoff = RETRY;
            for attempt in 1.. {
                let Err(error) = self.write(&batch).await else { break };
                tracing::warn!(sink = name, problem = describe(&*error), "cannot write audit Events");
                if attempt == MAX_ATTEMPTS {
                    count_dropped(name, batch.len());
                    break;
                }
                backoff.sleep().await;
            }
            if batch.len() < MAX_BATCH_EVENTS {
                tokio::time::sleep(BATCH_DELAY).await;
            }
        }
    }

    async fn write(&self, batch: &[Queued]) -> anyhow::Result<()> {
        let events: Vec<&str> = batch.iter().map(|event| &*event.json).collect();
        match self {
            Self::File(path) => {
                let (path, lines) = (path.clone(), events.join("\n") + "\n");
                tokio::task::spawn_blocking(move || append(&path, &lines)).await?
            }
            Self::Webhook { url, trust, token_file } => {
                let token = token_file.as_deref().map(read_file).transpose().context("cannot read token_file")?;
                let bearer = token.map(|token| format!("Bearer {}", token.trim()));
                let headers = Vec::from_iter(bearer.as_deref().map(|bearer| ("authorization", bearer)));
                let items = events.join(",");
                let list = format!(
                    r#"{{"kind":"EventList","apiVersion":"audit.k8s.io/v1","metadata":{{}},"items":[{items}]}}"#
                );
                let reply = rest_client::send_body(trust, url, &headers, Some(("application/json", list))).await?;
                ensure!(reply.code.is_success(), "the webhook answered {}", reply.code);
                Ok(())
            }
        }
    }
}

/// The file is opened for each batch, so it can be rotated by moving it.
fn append(path: &Path, text: &str) -> anyhow::Result<()> {
    let file = std::fs::File::options().create(true).append(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}
