//! A kubeconfig's `auth-provider: oidc`: an ID token, and the refresh token that gets the next one.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    document::find_entry,
    embedded::decode,
    files, invalid,
    login::embed,
    model::{AuthProvider, User},
    renewal::Fetched,
};
use crate::{
    k8s::object::set,
    net::{
        endpoint::Credential,
        error::{Reason, TransportError},
        rest_client::{form, send},
        tls::{self, Trust},
    },
    util::{error::describe, jwt},
};

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";
const ISSUER: &str = "idp-issuer-url";
const CLIENT_ID: &str = "client-id";
/// How long before its end an ID token counts as expired.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// The errors of RFC 6749 that are worth showing. Other text from an issuer might repeat a token.
const KNOWN_ERRORS: [&str; 4] = ["invalid_grant", "invalid_client", "invalid_request", "unauthorized_client"];

#[derive(Clone, Default)]
struct Settings(BTreeMap<String, String>);

impl Settings {
    fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    fn usable_until(&self) -> Timestamp {
        jwt::expiry(self.get(ID_TOKEN)).and_then(|at| at.checked_sub(EXPIRY_MARGIN).ok()).unwrap_or(Timestamp::MIN)
    }
}

pub struct Oidc {
    user: Box<User>,
    /// The newest that this process has had, which the file lacks if they could not be saved.
    settings: Mutex<Settings>,
}

impl Oidc {
    pub(super) fn new(provider: &AuthProvider, user: &User) -> Result<Self, TransportError> {
        if provider.name != "oidc" {
            let name = &provider.name;
            let problem = format!("auth-provider {name} is not supported; switch this user to an exec plugin");
            return Err(TransportError::new(Reason::UnsupportedCredential, problem));
        }
        let settings = Settings(provider.config.clone());
        match [ISSUER, CLIENT_ID].into_iter().find(|key| settings.get(key).is_empty()) {
            Some(key) => Err(invalid(format!("auth-provider oidc needs {key} in its config"))),
            None => Ok(Self { user: Box::new(user.clone()), settings: Mutex::new(settings) }),
        }
    }

    pub(super) fn key(&self) -> String {
        json!(self.user.origin).to_string()
    }

    pub(super) async fn fetch(&self) -> Result<Fetched, TransportError> {
        let settings = self.current().await.map_err(|error| {
            TransportError::new(Reason::LoginFailed, format!("its OIDC login failed: {}", describe(&*error)))
        })?;
        let credential = Credential::from_token(settings.get(ID_TOKEN))?;
        Ok(Fetched { credential, expires: Some(settings.usable_until()) })
    }

    async fn current(&self) -> anyhow::Result<Settings> {
        // kubectl may have used up our refresh token meanwhile.
        let saved = Settings(self.user.with_saved_tokens().auth_provider.unwrap_or_default().config);
        let held = self.settings.lock().clone();
        let mut settings = if saved.usable_until() < held.usable_until() { held } else { saved };
        if settings.usable_until() > Timestamp::now() {
            return Ok(settings);
        }
        ensure!(
            !settings.get(REFRESH_TOKEN).is_empty(),
            "there is no valid id-token and no refresh-token; log in again"
        );
        let reply = refresh(&settings).await?;
        let token = |field: &str| reply[field].as_str().filter(|token| !token.is_empty()).map(str::to_owned);
        let id_token = token("id_token").context("the issuer sent no id_token; log in again, with the scope openid")?;
        settings.0.insert(ID_TOKEN.to_owned(), id_token);
        settings.0.extend(token("refresh_token").map(|token| (REFRESH_TOKEN.to_owned(), token)));
        *self.settings.lock() = settings.clone();
        self.save(&settings).await?;
        Ok(settings)
    }

    async fn save(&self, settings: &Settings) -> anyhow::Result<()> {
        let Some(origin) = &self.user.origin else { return Ok(()) };
        let change = |document: &mut Value| {
            let index = find_entry(document, "users", &json!(origin.name)).context("its user is gone")?;
            for key in [ID_TOKEN, REFRESH_TOKEN] {
                set(&mut document["users"][index], &["user", "auth-provider", "config", key], settings.get(key));
            }
            Ok(())
        };
        let saved = files::edit(&origin.file, change).await;
        saved.with_context(|| format!("cannot save the new tokens in {}", origin.file.display()))
    }
}

/// Trades the refresh token for the issuer's reply.
async fn refresh(settings: &Settings) -> anyhow::Result<Value> {
    let ca = match settings.get("idp-certificate-authority-data") {
        "" => embed(settings.get("idp-certificate-authority"), "")?,
        data => data.to_owned(),
    };
    let trust = match decode("idp-certificate-authority-data", &ca)? {
        Some(pem) => Trust::Roots(tls::bundle(&pem).context("the issuer's CA")?),
        None => Trust::System,
    };
    let discovery = format!("{}/.well-known/openid-configuration", settings.get(ISSUER).trim_end_matches('/'));
    let metadata = send(&trust, &discovery, &[], None).await.context("cannot reach the issuer")?;
    let endpoint = metadata.json["token_endpoint"].as_str();
    let endpoint =
        endpoint.with_context(|| format!("the issuer names no token_endpoint ({}); check {ISSUER}", metadata.code))?;

    // An issuer takes the client's secret in a header or in the form, and does not say which.
    let (id, secret) = (settings.get(CLIENT_ID), settings.get("client-secret"));
    let escape = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", escape(id), escape(secret))));
    let mut fields = vec![("grant_type", "refresh_token"), ("refresh_token", settings.get(REFRESH_TOKEN))];
    let mut reply = send(&trust, endpoint, &[("authorization", &basic)], Some(form(&fields))).await?;
    if !reply.code.is_success() {
        fields
            .extend([("client_id", id), ("client_secret", secret)].into_iter().filter(|(_, value)| !value.is_empty()));
        reply = send(&trust, endpoint, &[], Some(form(&fields))).await?;
    }
    if reply.code.is_success() {
        return Ok(reply.json);
    }
    let known = KNOWN_ERRORS.into_iter().find(|error| reply.json["error"] == *error);
    Err(anyhow!("the issuer refuses the refresh-token ({}); log in again", known.unwrap_or(reply.code.as_str())))
}
