//! The admin server: metrics, health and the status page.

mod overview;
mod page;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, StatusCode, header};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
pub use overview::{AgentRow, Expiry, MemberRow, ModuleRow, Overview, samples};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::health::Health;
use crate::{
    net::listener::Listener,
    util::{
        config,
        config::{Hidden, Invalid, require},
    },
};

const LATENCY_BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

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

/// Renders series at scrape time.
pub type Collector = Box<dyn Fn() -> String + Send + Sync>;

/// Adds to an overview what lies above this layer. It is also given the text of `/metrics`.
pub type Reporter = Box<dyn Fn(&mut Overview, &str) + Send + Sync>;

pub struct Admin {
    health: Health,
    token: Option<Hidden>,
    recorder: PrometheusHandle,
    collectors: Vec<Collector>,
    reporter: OnceLock<Reporter>,
}

impl Admin {
    /// Installs the process's metrics recorder.
    pub fn install(config: &Config, health: Health, collectors: Vec<Collector>) -> anyhow::Result<Arc<Self>> {
        let recorder = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.install_recorder()?;
        metrics::gauge!("flagship_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        Ok(Arc::new(Self { health, token: config.token.clone(), recorder, collectors, reporter: OnceLock::new() }))
    }

    /// Without one, as on an agent, the status page shows only modules and expiries.
    pub fn report_with(&self, reporter: Reporter) {
        self.reporter.get_or_init(|| reporter);
    }

    fn metrics(&self) -> String {
        let tasks = tokio::runtime::Handle::try_current().map_or(0, |runtime| runtime.metrics().num_alive_tasks());
        metrics::gauge!("flagship_runtime_tasks").set(tasks as f64);
        self.collectors
            .iter()
            .fold(self.recorder.render() + &super::metrics::render(), |text, collect| text + &collect())
    }

    pub fn overview(&self) -> Overview {
        let metrics = self.metrics();
        let module = |name: &str, running, restarts, last_failure: &str| ModuleRow {
            name: name.to_owned(),
            running,
            restarts,
            last_failure: last_failure.to_owned(),
            waiting_for: Vec::new(),
        };
        let mut overview = Overview {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            time: jiff::Timestamp::now(),
            waiting_for: self.health.waiting_for(),
            modules: self.health.map_tasks(module),
            expiries: overview::expiries(&metrics),
            ..Overview::default()
        };
        self.reporter.get().inspect(|report| report(&mut overview, &metrics));
        overview.sort();
        overview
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
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new());
        let mut connections = JoinSet::new();
        let mut upkeep = tokio::time::interval(Duration::from_secs(5));
        loop {
            tokio::select! {
                (socket, _) = listener.accept() => {
                    connections.spawn(http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone())));
                }
                Some(_) = connections.join_next() => {}
                _ = upkeep.tick() => self.recorder.run_upkeep(),
            }
        }
    }
}

/// A bearer token, or the password of any user, which is the only form that a browser asks for.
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
        let (challenge, advice) = (
            "Basic realm=\"flagship\"",
            "send the value of admin.token as a bearer token, or as any user's password\n",
        );
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)], advice).into_response();
    }
    let headers = [
        (header::CONTENT_SECURITY_POLICY, page::POLICY.as_str()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, next.run(request).await).into_response()
}

async fn status_page(State(admin): State<Arc<Admin>>) -> Html<String> {
    Html(page::render(&admin.overview()))
}

async fn status_json(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, StatusCode> {
    let json = serde_json::to_string(&admin.overview()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json))
}

async fn metrics(State(admin): State<Arc<Admin>>) -> String {
    admin.metrics()
}

/// Stays 200 while a module is failing: restarting the process would take the healthy ones down too.
async fn healthz(State(admin): State<Arc<Admin>>) -> String {
    admin.health.tasks()
}

async fn readyz(State(admin): State<Arc<Admin>>) -> (StatusCode, String) {
    match admin.health.waiting_for().as_slice() {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        closed => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for\n  {}\n", closed.join("\n  "))),
    }
}
