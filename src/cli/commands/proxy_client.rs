//! Reading through the proxy, as the caller.

use anyhow::Context;
use http::{StatusCode, header};
use kube::Client;
use serde::Deserialize;
use serde_json::Value;

use super::{build_client, contexts::ProxyRoute};
use crate::{api::VIEW_MEMBERS_PATH, k8s::kubeconfig::model::User, util::error::describe};

/// A client of the proxy. It sets no deadline, since the proxy has its own, and a login may take minutes.
pub struct ProxyClient {
    pub route: ProxyRoute,
    pub user: User,
    client: Client,
    user_agent: &'static str,
}

/// Why a GET gave no object.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ReadError {
    /// The `Status` of a refusal, and otherwise null.
    pub status: Value,
    message: String,
}

impl ReadError {
    pub fn has_code(&self, code: StatusCode) -> bool {
        self.status["code"] == code.as_u16()
    }

    fn unanswered(error: impl std::error::Error + 'static) -> Self {
        Self { status: Value::Null, message: describe(&error) }
    }
}

impl ProxyClient {
    pub async fn new(route: ProxyRoute, user: User, user_agent: &'static str) -> anyhow::Result<Self> {
        let client = build_client(&route.cluster, &user).await.context("cannot make a client for the proxy")?;
        Ok(Self { route, user, client, user_agent })
    }

    /// Reads `target`, a path and query, in `scope`.
    pub async fn get(&self, scope: &str, target: &str, accept: &str) -> Result<Value, ReadError> {
        let request = http::Request::get(format!("{}{target}", self.route.path(scope)));
        let request = request.header(header::ACCEPT, accept).header(header::USER_AGENT, self.user_agent);
        let request = request.body(kube::client::Body::empty()).map_err(ReadError::unanswered)?;
        let (head, body) = self.client.send(request).await.map_err(ReadError::unanswered)?.into_parts();
        let parsed = serde_json::from_slice(&body.collect_bytes().await.map_err(ReadError::unanswered)?);
        if head.status.is_success() {
            return parsed.map_err(ReadError::unanswered);
        }
        let status: Value = parsed.unwrap_or_default();
        let message = status["message"].as_str().map_or_else(|| head.status.to_string(), str::to_owned);
        Err(ReadError { status, message })
    }

    /// The names of the members in `scope` whose labels match `selector`.
    pub async fn members(&self, scope: &str, selector: &str) -> Result<Vec<String>, ReadError> {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("labelSelector", selector).finish();
        let reply = self.get(scope, &format!("{VIEW_MEMBERS_PATH}?{query}"), "application/json").await?;
        Vec::deserialize(&reply["members"]).map_err(ReadError::unanswered)
    }
}
