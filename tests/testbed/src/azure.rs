//! IMDS, Entra and a container registry on loopback, as strict as their documentation says.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::request::Parts;
use serde_json::{Value, json};

use crate::{Ca, Cluster, FakeReply, FakeServer, fake::fields, grpc::claims, now, scratch, unique};

pub const CLIENT_ID: &str = "11111111-1111-1111-1111-111111111111";
pub const RESOURCE_ID: &str =
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.ManagedIdentity/userAssignedIdentities/puller";
pub const TENANT: &str = "22222222-2222-2222-2222-222222222222";
const REGISTRY_AUDIENCE: &str = "https://containerregistry.azure.net";
/// Each with the audiences of Resource Manager that it takes. `locked` takes none.
const REGISTRIES: [(&str, &[&str]); 4] = [
    ("shop.azurecr.io", &["https://management.azure.com/", "https://management.core.windows.net/"]),
    ("locked.azurecr.io", &[]),
    ("shop.azurecr.cn", &["https://management.core.chinacloudapi.cn"]),
    ("shop.airgap.example", &["https://arm.airgap.example"]),
];
const AUTHORITIES: [&str; 3] = ["login.microsoftonline.com", "login.chinacloudapi.cn", "login.airgap.example"];

#[derive(Default)]
pub struct State {
    /// How long the registry's tokens last, in seconds.
    pub lifetime: i64,
    /// A status with which everything is answered.
    pub outage: Option<u16>,
    /// The seconds for which the next request to a registry is told to pause.
    pub retry_after: Option<u64>,
    /// `imds`, `entra`, `exchange` or `token`, and when.
    pub calls: Vec<(&'static str, Instant)>,
    /// Client ID, issuer, subject, and the issuer's key.
    federated: Vec<(String, String, String, Vec<u8>)>,
    /// The claims of each token that was handed out.
    issued: HashMap<String, Value>,
}

pub struct Azure {
    state: Arc<Mutex<State>>,
    imds: FakeServer,
    https: FakeServer,
}

impl Azure {
    pub async fn start() -> Self {
        let state = Arc::new(Mutex::new(State { lifetime: 4500, ..State::default() }));
        let answer = |state: Arc<Mutex<State>>, is_imds: bool| {
            move |head: Parts, body: bytes::Bytes| {
                let mut state = state.lock().unwrap();
                let (code, body) = state.answer(is_imds, &head, &body);
                let reply = match state.retry_after.take_if(|_| head.uri.path().starts_with("/oauth2/")) {
                    Some(seconds) => FakeReply::new(429, "{}").with_header("retry-after", &seconds.to_string()),
                    None => FakeReply::new(code, body.to_string()).with_header("location", "https://127.0.0.1:1/"),
                };
                std::future::ready(reply)
            }
        };
        let imds = FakeServer::start(None, answer(state.clone(), true)).await;
        Self {
            imds,
            https: FakeServer::start(Some((&Ca::new("azure"), "http/1.1")), answer(state.clone(), false)).await,
            state,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn calls(&self, service: &str) -> usize {
        self.state().calls.iter().filter(|call| call.0 == service).count()
    }

    /// Every token that was handed out.
    pub fn tokens(&self) -> Vec<String> {
        self.state().issued.keys().cloned().collect()
    }

    pub fn federate(&self, client: &str, cluster: &Cluster, namespace: &str, account: &str) {
        let subject = format!("system:serviceaccount:{namespace}:{account}");
        self.state().federated.push((client.to_owned(), cluster.issuer.clone(), subject, cluster.account_key.clone()));
    }

    /// Points every address that the module could use at this fake.
    pub fn settings(&self) -> Vec<String> {
        let (ca_file, url) = (scratch("azure").join("ca.crt"), self.https.client.url());
        std::fs::write(&ca_file, &self.https.client.ca).unwrap();
        let urls = |hosts: &[&str]| hosts.iter().map(|&host| (host, url.clone())).collect::<Value>();
        vec![
            "acr_pull.enabled=true".into(),
            format!("acr_pull.imds_url=http://127.0.0.1:{}", self.imds.client.port),
            format!("acr_pull.ca_file={}", ca_file.display()),
            format!("acr_pull.allowed_registries={}", json!(REGISTRIES.map(|it| it.0))),
            format!("acr_pull.registry_urls={}", urls(&REGISTRIES.map(|it| it.0))),
            format!("acr_pull.authority_urls={}", urls(&[&AUTHORITIES[..], &["login.microsoftonline.us"]].concat())),
        ]
    }
}

pub fn jwt(claims: &Value) -> String {
    format!("e30.{}.{}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()), unique("signature"))
}

impl State {
    fn issue(&mut self, claims: Value) -> String {
        let token = jwt(&claims);
        self.issued.insert(token.clone(), claims);
        token
    }

    fn answer(&mut self, is_imds: bool, head: &Parts, body: &[u8]) -> (u16, Value) {
        let is_form = head.method == "POST"
            && head.headers.get("content-type").is_some_and(|it| it == "application/x-www-form-urlencoded");
        let form = fields(if is_imds { head.uri.query().unwrap_or_default().as_bytes() } else { body });
        let get = |name: &str| form.get(name).map_or("", String::as_str);
        let service = match head.uri.path() {
            "/metadata/identity/oauth2/token" if is_imds && head.method == "GET" => "imds",
            "/oauth2/exchange" if is_form => "exchange",
            "/oauth2/token" if is_form => "token",
            path if is_form && path == format!("/{TENANT}/oauth2/v2.0/token") => "entra",
            _ => return (404, Value::Null),
        };
        self.calls.push((service, Instant::now()));
        // Descriptions quote the request, tokens and all, so that passing one on shows.
        let refusal = |code, error: &str| {
            (
                code,
                json!({"error": error, "error_description": format!("{form:?}"), "errors": [{"code": error, "message": format!("{form:?}")}]}),
            )
        };
        if let Some(code) = self.outage {
            return refusal(code, "outage");
        }
        match service {
            "imds" if head.headers.get("metadata").is_none_or(|it| it != "true") => refusal(400, "bad_request_102"),
            "imds"
                if get("api-version") != "2018-02-01"
                    || form.len() != 3
                    || !get("resource").starts_with("https://") =>
            {
                refusal(400, "invalid_resource")
            }
            "imds" => match (get("client_id"), get("msi_res_id")) {
                (id, "") | ("", id) if id.starts_with(&CLIENT_ID[..30]) || id == RESOURCE_ID => {
                    let token = self.issue(json!({"kind": "entra", "sub": id, "aud": get("resource")}));
                    (
                        200,
                        json!({"access_token": token, "refresh_token": "", "expires_in": "86400", "expires_on": (now() + 3600).to_string()}),
                    )
                }
                _ => refusal(400, "invalid_request"),
            },
            "entra" => {
                let is_well_formed = get("grant_type") == "client_credentials"
                    && get("client_assertion_type") == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
                match get("scope").strip_suffix("/.default") {
                    Some(audience) if is_well_formed && self.trusts(get("client_id"), get("client_assertion")) => (
                        200,
                        json!({"access_token": self.issue(json!({"kind": "entra", "sub": get("client_id"), "aud": audience})), "expires_in": 3599}),
                    ),
                    _ => (
                        401,
                        json!({"error": "invalid_client", "error_codes": [700213], "error_description": get("client_assertion")}),
                    ),
                }
            }
            _ => {
                let (grant, needs, gives) = if service == "exchange" {
                    ("access_token", "entra", "refresh_token")
                } else {
                    ("refresh_token", "refresh_token", "access_token")
                };
                let presented = self.issued.get(get(grant)).cloned().unwrap_or_default();
                let audiences = REGISTRIES
                    .iter()
                    .find(|it| it.0 == get("service"))
                    .map(|it| [it.1, &[REGISTRY_AUDIENCE, it.0]].concat());
                let is_scoped = service == "exchange"
                    || get("scope").split(' ').all(|it| it.starts_with("repository:") && it.ends_with(":pull"));
                if get("grant_type") != grant
                    || presented["kind"] != needs
                    || !is_scoped
                    || !audiences.is_some_and(|all| all.iter().any(|&it| presented["aud"] == it))
                {
                    return refusal(401, "UNAUTHORIZED");
                }
                let claims = json!({"kind": gives, "sub": presented["sub"], "aud": get("service"), "scope": get("scope"), "exp": now() + self.lifetime});
                (200, json!({gives: self.issue(claims)}))
            }
        }
    }

    fn trusts(&self, client: &str, assertion: &str) -> bool {
        let (claims, (signed, signature)) = (claims(assertion), assertion.rsplit_once('.').unwrap());
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).unwrap();
        self.federated.iter().any(|(id, issuer, subject, key)| {
            let matches = id == client
                && claims["iss"] == **issuer
                && claims["sub"] == **subject
                && claims["aud"] == json!(["api://AzureCRTokenExchange"]);
            matches
                && claims["exp"].as_i64() > Some(now())
                && UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key).verify(signed.as_bytes(), &signature).is_ok()
        })
    }
}

/// A v1beta2 binding for the account `app`, with the fake's managed identity.
pub fn binding(name: &str) -> Value {
    let acr = json!({"server": "shop.azurecr.io", "scope": "repository:web:pull", "environment": "PublicCloud"});
    json!({
        "apiVersion": "acrpull.microsoft.com/v1beta2", "kind": "AcrPullBinding", "metadata": {"name": name},
        "spec": {"serviceAccountName": "app", "acr": acr, "auth": {"managedIdentity": {"clientID": CLIENT_ID}}},
    })
}
