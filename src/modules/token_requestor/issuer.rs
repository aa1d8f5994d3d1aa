//! The cluster on which a token is minted and checked.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::{authentication::v1::TokenReview, core::v1::ServiceAccount};
use kube::{Api, Client, api::PostParams};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::request::TokenRequest;
use crate::{
    k8s::{
        error::{CallError, call},
        hub::Hub,
        object::{Object, set},
        object_api::{ObjectApi, resource},
    },
    members::{Member, runner::HUB},
    util::jwt,
};

/// How long a member may take to say what its CA is.
const CA_TIMEOUT: Duration = Duration::from_secs(5);

/// One cluster, as one request needs it.
pub struct Issuer {
    client: Client,
    /// Its name and address, which a Secret records.
    pub id: String,
    /// Its CA as PEM. It is empty unless it is to be injected and is known.
    pub ca: String,
    /// Whether the token is what flagship itself reaches this member with.
    pub is_own_credential: bool,
    audiences: Vec<String>,
}

pub struct MintedToken {
    pub token: String,
    /// The lifetime that was granted, which may be less than was asked for.
    pub lifetime: Duration,
}

impl Issuer {
    pub fn hub(hub: &Hub, request: &TokenRequest, audiences: &[String]) -> Self {
        Self {
            client: hub.client.clone(),
            id: HUB.to_owned(),
            ca: if request.injects_ca { hub.ca.clone() } else { String::new() },
            is_own_credential: false,
            audiences: audiences.to_vec(),
        }
    }

    pub async fn member(
        member: &Member,
        request: &TokenRequest,
        audiences: &[String],
        is_own_credential: bool,
    ) -> Self {
        let mut ca = String::new();
        if request.injects_ca
            && let Ok(Ok(pem)) = timeout(CA_TIMEOUT, member.backend.ca()).await
        {
            ca = pem;
        }
        Self {
            client: member.backend.client(),
            id: format!("{} {}", member.name, member.backend.server()),
            ca,
            is_own_credential,
            audiences: if is_own_credential { Vec::new() } else { audiences.to_vec() },
        }
    }

    /// The API of this cluster's Secrets.
    pub fn secrets(&self) -> ObjectApi {
        ObjectApi::new(&self.client, resource("v1", "Secret"))
    }

    /// Whether the cluster accepts a token. Where flagship may not ask, it is taken to.
    pub async fn accepts(&self, token: &str) -> Result<bool, CallError> {
        let mut review = TokenReview::default();
        review.spec.token = token.to_owned().into();
        review.spec.audiences = Some(self.audiences.clone());
        match call(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await {
            Ok(review) => Ok(review.status.is_some_and(|status| status.authenticated == Some(true))),
            Err(error) if error.is_forbidden() => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Mints a token, after creating its ServiceAccount if need be.
    pub async fn mint(&self, request: &TokenRequest) -> Result<MintedToken, CallError> {
        if !self.is_own_credential {
            self.ensure_account(request).await?;
        }
        let seconds = request.lifetime(self.is_own_credential).as_secs();
        let body = json!({"spec": {"expirationSeconds": seconds, "audiences": self.audiences}});
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &request.account.namespace);
        let reply: Value =
            call(accounts.create_subresource("token", &request.account.name, &PostParams::default(), &body)).await?;
        MintedToken::read(&reply).ok_or_else(|| CallError::pending("the reply has no token or no expiry"))
    }

    async fn ensure_account(&self, request: &TokenRequest) -> Result<(), CallError> {
        let fill = |account: &mut Object| {
            set(&mut account.data, &["automountServiceAccountToken"], false);
            if let Some(labels) = &request.labels {
                account.metadata.labels = Some(labels.clone());
            }
        };
        match ObjectApi::new(&self.client, resource("v1", "ServiceAccount")).ensure(&request.account, fill).await {
            // Where flagship may only ask for tokens, the account is somebody else's to keep.
            Err(error) if error.is_forbidden() => Ok(()),
            ensured => ensured.map(drop),
        }
    }
}

impl MintedToken {
    fn read(reply: &Value) -> Option<Self> {
        let token = reply["status"]["token"].as_str().filter(|token| !token.is_empty())?;
        let expires: Timestamp = reply["status"]["expirationTimestamp"].as_str()?.parse().ok()?;
        // Both by the issuer's clock, if it says, so that a difference from ours does not count.
        let issued = jwt::claims(token)["iat"].as_i64().unwrap_or(Timestamp::now().as_second());
        let seconds = expires.as_second().saturating_sub(issued).max(0).unsigned_abs();
        Some(Self { token: token.to_owned(), lifetime: Duration::from_secs(seconds) })
    }
}
