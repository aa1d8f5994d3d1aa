//! The admin server: metrics, health and the status page.

mod overview;
mod page;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use http::{HeaderMap, StatusCode, header};
pub use overview::{AgentRow, Expiry, MemberRow, ModuleRow, ObjectRow, Overview};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tower::ServiceExt;

use super::{
    control::ControlPlane,
    health::{Health, TaskState},
    metrics::Series,
};
use crate::{
    net::{
        listener::{Accepted, HttpLimits, Listener, PreAuthLimits},
        memory::MemoryBudget,
    },
    util::{
        config,
        config::{Hidden, Invalid, require},
    },
};

/// Probes have no credential, so no connection has a lasting place here.
const MAX_CONNECTIONS: usize = 128;
const MAX_BYTES_PER_CONNECTION: usize = 256 << 10;
/// Room for a browser's cookies. A probe waits for every earlier connection's head to be scanned.
const MAX_HEADER_BYTES: u32 = 16 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 4;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "config::address::deserialize")]
    pub listen: SocketAddr,
    /// If set, `/metrics` and the status page need it, since they name the members.
    pub token: Option<Hidden>,
}

impl Default for Config {
    fn default() -> Self {
        Self { listen: ([0, 0, 0, 0], 8080).into(), token: None }
    }
}

impl Config {
    pub fn validate(&self) -> Result<(), Invalid> {
        let is_usable = self.token.as_ref().is_none_or(|token| !token.expose().is_empty());
        require(is_usable, "admin.token", "is empty, which would let everybody in; give it a value or remove it")
    }
}

/// Makes the series whose values are read at each scrape. They last for that scrape.
pub type Collector = Box<dyn Fn() -> Vec<Series> + Send + Sync>;

/// Adds to an overview what lies above this layer.
pub type Reporter = Box<dyn Fn(&mut Overview) + Send + Sync>;

/// The server behind `admin.listen`.
pub struct Admin {
    health: Health,
    token: Option<Hidden>,
    collectors: Vec<Collector>,
    reporter: OnceLock<Reporter>,
    control: ControlPlane,
    /// Held while a page is rendered.
    rendering: Arc<Mutex<()>>,
}

impl Admin {
    /// Makes the server, and installs the process's metrics recorder.
    pub fn install(
        config: &Config,
        health: Health,
        collectors: Vec<Collector>,
        control: &ControlPlane,
    ) -> anyhow::Result<Arc<Self>> {
        super::metrics::install()?;
        Ok(Arc::new(Self {
            health,
            token: config.token.clone(),
            collectors,
            reporter: OnceLock::new(),
            control: control.clone(),
            rendering: Arc::default(),
        }))
    }

    /// Sets the reporter. Without one, as on an agent, the status page shows only modules and expiries.
    pub fn report_with(&self, reporter: Reporter) {
        self.reporter.get_or_init(|| reporter);
    }

    fn collect(&self) -> Vec<Series> {
        self.collectors.iter().flat_map(|collect| collect()).collect()
    }

    fn metrics(&self) -> String {
        let tasks = self.control.workers.metrics().num_alive_tasks();
        metrics::gauge!("flagship_runtime_tasks").set(tasks as f64);
        let _collected = self.collect();
        super::metrics::render()
    }

    /// What the status page shows right now.
    pub fn overview(&self) -> Overview {
        let _collected = self.collect();
        let module = |(name, task): (&str, TaskState)| ModuleRow {
            name: name.to_owned(),
            running: task.running,
            restarts: task.failures,
            last_failure: task.last_failure,
            waiting_for: Vec::new(),
        };
        let mut overview = Overview {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            time: jiff::Timestamp::now(),
            waiting_for: self.health.waiting_for(),
            warnings: self.health.warnings(),
            modules: self.health.task_states().into_iter().map(module).collect(),
            expiries: overview::expiries(),
            ..Overview::default()
        };
        if let Some(report) = self.reporter.get() {
            report(&mut overview);
        }
        overview.sort();
        overview
    }

    /// Renders one page at a time, on another thread: with a large fleet that takes longer than a probe should wait.
    async fn render<T: Send + 'static>(self: Arc<Self>, page: fn(&Self) -> T) -> Result<T, StatusCode> {
        let turn = self.rendering.clone().lock_owned().await;
        let rendered = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            page(&self)
        });
        rendered.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub async fn serve(self: Arc<Self>, listener: Listener) -> anyhow::Result<Infallible> {
        let router = Router::new()
            .route("/", get(status_page))
            .route("/status.json", get(status_json))
            .route("/metrics", get(metrics))
            .route_layer(from_fn_with_state(self.clone(), guard))
            .route("/healthz", get(healthz))
            .route("/readyz", get(readyz))
            .with_state(self.clone());
        let http = HttpLimits {
            max_header_bytes: MAX_HEADER_BYTES,
            max_streams: MAX_STREAMS_PER_CONNECTION,
            ..HttpLimits::default()
        };
        let serve = move |connection: Accepted| {
            let router = router.clone();
            async move {
                connection.serve_http(&http, |request| router.clone().oneshot(request).map(|Ok(reply)| reply)).await
            }
        };
        // A budget of its own that never binds, so that no load on the workers can keep a probe out.
        let budget = MemoryBudget::new(usize::MAX);
        let limits = PreAuthLimits { budget, max_connections: MAX_CONNECTIONS, max_bytes: MAX_BYTES_PER_CONNECTION };
        Ok(listener.serve_forever(None, limits, serve).await)
    }
}

/// The token of a request: a bearer token, or the password of any user, which is the only form that a browser asks for.
fn presented_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    if let Some(token) = value.strip_prefix(b"Bearer ") {
        return Some(token.to_vec());
    }
    let pair = BASE64_STANDARD.decode(value.strip_prefix(b"Basic ")?).ok()?;
    pair.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
}

async fn guard(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let presented = presented_token(request.headers()).unwrap_or_default();
    let differs = |token: &Hidden| {
        aws_lc_rs::constant_time::verify_slices_are_equal(&presented, token.expose().as_bytes()).is_err()
    };
    if admin.token.as_ref().is_some_and(differs) {
        let challenge = "Basic realm=\"flagship\"";
        let advice = "send the value of admin.token as a bearer token, or as any user's password\n";
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)], advice).into_response();
    }
    let headers = [
        (header::CONTENT_SECURITY_POLICY, page::POLICY.as_str()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, next.run(request).await).into_response()
}

async fn status_page(State(admin): State<Arc<Admin>>) -> Result<Html<String>, StatusCode> {
    admin.render(|admin| Html(page::render(&admin.overview()))).await
}

async fn status_json(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, StatusCode> {
    let json = admin
        .render(|admin| serde_json::to_string(&admin.overview()))
        .await?
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json))
}

async fn metrics(State(admin): State<Arc<Admin>>) -> Result<String, StatusCode> {
    admin.render(Admin::metrics).await
}

/// Liveness. It stays 200 while a module is failing: restarting the process would take the healthy ones down too.
async fn healthz(State(admin): State<Arc<Admin>>) -> (StatusCode, String) {
    if admin.control.have_workers_stalled() {
        return (StatusCode::INTERNAL_SERVER_ERROR, "[-] the worker threads are stuck\n".to_owned());
    }
    let warnings: String = admin.health.warnings().iter().map(|problem| format!("[!] {problem}\n")).collect();
    (StatusCode::OK, admin.health.tasks() + &warnings)
}

async fn readyz(State(admin): State<Arc<Admin>>) -> (StatusCode, String) {
    match admin.health.waiting_for().as_slice() {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        closed => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for\n  {}\n", closed.join("\n  "))),
    }
}
