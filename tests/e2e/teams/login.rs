//! `proxy.auth.authentication_config`, with a real API server that has the same file as the oracle.
//!
//! One issuer is another API server, with its ServiceAccount tokens. The other is ours, so that it can sign anything.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
};

use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::{Value, json};
use testbed::{Ca, Client, Cluster, Etcd, FakeReply, FakeServer, Kubectl, Output, eventually, expect, now, scratch};

use crate::world::{World, flagship, text};

const ISSUER: &str = "https://login.invalid/realm";

struct Key {
    id: &'static str,
    algorithm: Algorithm,
    private: EncodingKey,
}

impl Key {
    fn elliptic(id: &'static str) -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self { id, algorithm: Algorithm::ES256, private: EncodingKey::from_ec_der(&pair.serialize_der()) }
    }

    fn rsa(id: &'static str) -> Self {
        let made = Command::new("openssl").args(["genrsa", "-traditional", "2048"]).output().unwrap();
        let private = EncodingKey::from_rsa_der(pem::parse(made.stdout).unwrap().contents());
        Self { id, algorithm: Algorithm::RS256, private }
    }

    fn public(&self) -> Value {
        let mut jwk = json!(Jwk::from_encoding_key(&self.private, self.algorithm).unwrap());
        jwk["kid"] = self.id.into();
        jwk
    }

    fn sign(&self, claims: &Value) -> String {
        let header = Header { kid: Some(self.id.to_owned()), ..Header::new(self.algorithm) };
        jsonwebtoken::encode(&header, claims, &self.private).unwrap()
    }
}

struct Issuer {
    server: FakeServer,
    /// The published keys, and how often they were read.
    keys: Arc<Mutex<(Vec<Value>, usize)>>,
}

impl Issuer {
    async fn start(keys: Vec<Value>) -> Self {
        let keys = Arc::new(Mutex::new((keys, 0)));
        let served = keys.clone();
        let ca = Ca::new("issuer");
        let server = FakeServer::start(Some((&ca, "http/1.1")), move |request, _| {
            let body = if request.uri.path() == "/keys" {
                let (keys, reads) = &mut *served.lock().unwrap();
                *reads += 1;
                json!({"keys": keys})
            } else {
                json!({"issuer": ISSUER, "jwks_uri": format!("https://{}/keys", request.headers["host"].to_str().unwrap())})
            };
            async move { FakeReply::new(200, body.to_string()) }
        });
        Self { server: server.await, keys }
    }

    fn entry(&self) -> Value {
        json!({
            "issuer": {
                "url": ISSUER, "discoveryURL": format!("{}/discovery", self.server.client.url()),
                "certificateAuthority": self.server.client.ca, "audiences": ["fleet", "ci"], "audienceMatchPolicy": "MatchAny",
            },
            "claimValidationRules": [{"claim": "repository", "requiredValue": "shop/web"}],
            "claimMappings": {"username": {"claim": "email", "prefix": ""}, "groups": {"claim": "groups", "prefix": ""}, "uid": {"claim": "sub"}},
        })
    }
}

fn good_claims() -> Value {
    json!({
        "iss": ISSUER, "aud": "fleet", "exp": now() + 3600, "sub": "1", "email": "ann@corp.example", "groups": ["team"],
        "repository": "shop/web",
    })
}

fn write_config(path: &Path, entries: &[Value]) {
    let config =
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthenticationConfiguration", "jwt": entries});
    std::fs::write(path.with_extension("new"), serde_saphyr::to_string(&config).unwrap()).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

fn config_file(entries: &[Value]) -> PathBuf {
    let path = scratch("login").join("authentication.yaml");
    write_config(&path, entries);
    path
}

/// The user and groups that the proxy takes `token` for, or else the status of its refusal.
async fn seen_by_proxy(proxy: &Client, token: &str) -> Result<(Value, Value), u16> {
    let reply = proxy.with_token(token).get("/mine/flagship/reach").await;
    if reply.code == 200 { Ok((reply.json()["user"].take(), reply.json()["groups"].take())) } else { Err(reply.code) }
}

async fn seen_by_oracle(oracle: &Client, token: &str) -> Result<(Value, Value), u16> {
    let reply =
        oracle.with_token(token).send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await;
    let mut user = if reply.code == 201 { reply.json()["status"]["userInfo"].take() } else { return Err(reply.code) };
    Ok((user["username"].take(), user["groups"].take()))
}

#[tokio::test]
async fn tokens_mean_what_they_mean_to_an_api_server_with_the_same_file() {
    let stage = crate::world::Stage::new().await;
    let real = &stage.west;
    real.bind(None, "system:service-account-issuer-discovery", "Group", "system:unauthenticated").await;
    real.create(&stage.path("serviceaccounts"), &json!({"metadata": {"name": "ci"}})).await;
    let issue = async |audience: &str| {
        let issued =
            real.create(&stage.path("serviceaccounts/ci/token"), &json!({"spec": {"audiences": [audience]}})).await;
        text(&issued["status"]["token"])
    };
    let real_entry = json!({
        "issuer": {
            "url": real.issuer, "discoveryURL": format!("{}/.well-known/openid-configuration", real.url()),
            "certificateAuthority": real.ca.pem(), "audiences": ["fleet"],
        },
        "claimMappings": {"username": {"claim": "sub", "prefix": "west:"}, "groups": {"claim": "aud", "prefix": "for:"}},
    });
    let (rsa, elliptic, unpublished) = (Key::rsa("r"), Key::elliptic("e"), Key::elliptic("e"));
    let issuer = Issuer::start(vec![rsa.public(), elliptic.public()]).await;
    let file = config_file(&[real_entry, issuer.entry()]);
    let oracle =
        Cluster::start("oracle", &Etcd::start(), &[&format!("--authentication-config={}", file.display())]).await;
    let daemon = stage.lead(&[format!("proxy.auth.authentication_config={}", file.display())]).await;
    let proxy = daemon.client(&stage.hub).await;

    let mut tokens = vec![issue("fleet").await, rsa.sign(&good_claims())];
    for token in &tokens {
        eventually("the oracle's keys", async || seen_by_oracle(&oracle, token).await.map_err(|code| code.to_string()))
            .await;
    }
    let public_as_secret = EncodingKey::from_secret(rsa.public().to_string().as_bytes()).unwrap();
    let good = tokens[1].clone();
    let (signed, _) = good.rsplit_once('.').unwrap();
    let (_, payload) = signed.split_once('.').unwrap();
    tokens.extend([
        format!("{signed}."),
        format!("eyJhbGciOiJub25lIn0.{payload}."),
        issue("other").await,
        unpublished.sign(&good_claims()),
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), &good_claims(), &public_as_secret).unwrap(),
        jsonwebtoken::encode(&Header::new(Algorithm::ES256), &good_claims(), &elliptic.private).unwrap(),
    ]);
    let changes = [
        ("aud", json!([["ci", "x"], ["x"], "x", [], 5])),
        ("exp", json!([now() - 2, now() as f64 + 999.5])),
        ("nbf", json!([now() + 30, now() + 250, now() - 5])),
        ("email", json!(["bob", 7, ["a"]])),
        ("email_verified", json!([true, false, "true", null])),
        ("groups", json!(["one", [], ["a", "b"], [1], {"a": 1}, null])),
        ("repository", json!(["shop/other", ["shop/web"]])),
        ("sub", json!(["2", 2])),
        ("iss", json!([format!("{ISSUER}/"), real.issuer])),
    ];
    let mut random = fastrand::Rng::with_seed(19);
    for _ in 0..150 {
        let mut claims = good_claims();
        let count = random.usize(1..3);
        for (name, values) in random.choose_multiple(&changes, count) {
            match values.get(random.usize(..=values.as_array().unwrap().len())) {
                Some(value) => claims[name] = value.clone(),
                None => drop(claims.as_object_mut().unwrap().remove(*name)),
            }
        }
        tokens.push(random.choice([&rsa, &elliptic]).unwrap().sign(&claims));
    }
    let mut accepted = 0;
    for token in &tokens {
        let expected = seen_by_oracle(&oracle, token).await;
        let claims = jsonwebtoken::dangerous::insecure_decode_claims::<Value>(token);
        assert_eq!(seen_by_proxy(&proxy, token).await, expected, "{claims:?}");
        accepted += usize::from(expected.is_ok());
    }
    assert!((20..tokens.len() - 20).contains(&accepted), "{accepted}");

    // Here flagship is stricter, since the hub would let these names do anything.
    for (claim, value) in
        [("groups", "system:masters"), ("groups", "kubeadm:cluster-admins"), ("email", "system:admin")]
    {
        let mut claims = good_claims();
        claims[claim] = value.into();
        assert!(proxy.with_token(&rsa.sign(&claims)).get("/clusters/*/api").await.failure(401).contains("reserves"));
    }
    assert!(!daemon.log().contains(payload));
}

#[tokio::test]
async fn the_keys_and_the_file_reload_and_a_failed_token_never_reaches_the_hub() {
    let (old, new) = (Key::elliptic("old"), Key::elliptic("new"));
    let issuer = Issuer::start(vec![json!({"kty": "future"}), old.public()]).await;
    let file = config_file(&[issuer.entry()]);
    let world = World::start(&[&format!("proxy.auth.authentication_config={}", file.display())]).await;
    let proxy = &world.proxy;
    let until = async |key: &Key, wanted: Result<&str, u16>| {
        eventually("the answer to change", async || {
            let seen = seen_by_proxy(proxy, &key.sign(&good_claims())).await.map(|(user, _)| user);
            expect(seen == wanted.map(Value::from), seen)
        })
        .await;
    };
    until(&old, Ok("ann@corp.example")).await;

    // They have no login on the hub, and get their contexts from the proxy.
    let view = world.view("all", json!({})).await;
    world.grant("ann@corp.example", &world.fill("views/all-$ns"), &["get"]).await;
    let home: Kubectl = view.with_token(&old.sign(&good_claims())).kubectl("default");
    eventually("a context", async || {
        let printed = Output::of(home.command(flagship(), "kubeconfig"), "").await;
        expect(printed.out.contains(&world.fill("current-context: views/all-$ns")), printed)
    })
    .await;

    let reviews = async || world.daemon.metric("flagship_proxy_hub_reviews_total{kind=\"TokenReview\"}").await;
    let (before, reads, started) = (reviews().await, issuer.keys.lock().unwrap().1, std::time::Instant::now());
    for _ in 0..50 {
        assert_eq!(seen_by_proxy(proxy, &new.sign(&good_claims())).await, Err(401));
    }
    assert_eq!(reviews().await, before);
    assert!((issuer.keys.lock().unwrap().1 - reads) as u64 <= 1 + started.elapsed().as_secs() / 2);

    issuer.keys.lock().unwrap().0 = vec![new.public()];
    until(&new, Ok("ann@corp.example")).await;
    until(&old, Err(401)).await;

    let mut entry = issuer.entry();
    entry["claimMappings"]["username"]["prefix"] = "sso:".into();
    write_config(&file, &[entry.clone()]);
    until(&new, Ok("sso:ann@corp.example")).await;
    entry["claimMappings"]["username"] = json!({"expression": "claims.email"});
    write_config(&file, &[entry]);
    world.daemon.logged("claimMappings.username.expression: flagship does not evaluate CEL").await;
    until(&new, Ok("sso:ann@corp.example")).await;
    let check = format!("config check --set proxy.auth.authentication_config={}", file.display());
    assert!(Output::of(home.command(flagship(), &check), "").await.complaint().contains("does not evaluate CEL"));

    // An issuer that is away is no reason for a client to drop its token.
    let mut away = issuer.entry();
    away["issuer"]["discoveryURL"] = format!("https://127.0.0.1:{}/discovery", testbed::free_port()).into();
    write_config(&file, &[away]);
    until(&new, Err(503)).await;
}
