//! Exec plugins and OIDC refresh.

use std::{
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use testbed::{Ca, FakeReply, FakeServer, Kubectl, Output, base64, fields, tool};

use super::{Lab, lab, overlay, username};
use crate::world::flagship;

/// An OIDC issuer whose refresh tokens work once each, and that wants the client's secret in the form.
pub struct Issuer {
    server: FakeServer,
    refreshes: Arc<AtomicUsize>,
}

impl Issuer {
    pub async fn start(lab: &Lab) -> Self {
        let (refreshes, id_token) = (Arc::new(AtomicUsize::new(0)), lab.read("refreshed").trim().to_owned());
        let count = refreshes.clone();
        let server = FakeServer::start(Some((&Ca::new("issuer"), "http/1.1")), move |head, body| {
            let form = fields(&body);
            let has = |key: &str, value: &str| form.get(key).is_some_and(|given| given == value);
            let (code, reply) = if head.uri.path() == "/.well-known/openid-configuration" {
                (200, json!({"token_endpoint": format!("https://{}/token", head.headers["host"].to_str().unwrap())}))
            } else if !has("client_id", "cli") || !has("client_secret", "s&t") || !has("grant_type", "refresh_token") {
                (401, json!({"error": "invalid_client"}))
            } else if has("refresh_token", &format!("refresh-{}", count.load(Relaxed))) {
                let next = format!("refresh-{}", count.fetch_add(1, Relaxed) + 1);
                (200, json!({"access_token": "a", "token_type": "Bearer", "id_token": id_token, "refresh_token": next}))
            } else {
                (400, json!({"error": "invalid_grant", "error_description": form["refresh_token"]}))
            };
            std::future::ready(FakeReply::new(code, reply.to_string()))
        })
        .await;
        Self { server, refreshes }
    }

    /// A user with an expired ID token and the first refresh token.
    pub fn user(&self) -> Value {
        let config = json!({
            "idp-issuer-url": self.server.client.url(), "idp-certificate-authority-data": base64(&self.server.client.ca),
            "client-id": "cli", "client-secret": "s&t", "refresh-token": "refresh-0",
            "id-token": format!("e30.{}.x", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1000}"#)),
        });
        json!({"auth-provider": {"name": "oidc", "config": config}})
    }

    pub fn reset(&self) {
        self.refreshes.store(0, Relaxed);
    }
}

#[tokio::test]
async fn an_oidc_login_is_refreshed_and_saved_as_kubectl_does_it() {
    let lab = lab().await;
    let issuer = Issuer::start(lab).await;
    let case = lab.case().user(issuer.user());
    let theirs = case.write(lab);
    theirs.ask_kubectl().await.stdout();
    issuer.reset();

    let ours = case.write(lab);
    let (link, file) = (&ours.kubectl.kubeconfig, ours.kubectl.home.join("dotfile"));
    std::fs::rename(link, &file).and_then(|()| std::os::unix::fs::symlink(&file, link)).unwrap();
    std::fs::set_permissions(&file, std::fs::Permissions::from_mode(0o640)).unwrap();
    for _ in 0..2 {
        assert_eq!(username(&ours.ask_local().await).unwrap(), "system:serviceaccount:default:refreshed");
    }
    let saved = async |home: &super::Home| home.kubectl.run("config view --raw").await.stdout();
    assert_eq!(saved(&ours).await, saved(&theirs).await);
    assert!(saved(&ours).await.contains("refresh-1") && issuer.refreshes.load(Relaxed) == 1);
    assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == 0o640);
    assert!(!link.with_extension("lock").exists());

    let stale = case.write(lab).flagship("status").await.complaint();
    assert!(
        stale.contains("refuses the refresh-token (invalid_grant); log in again") && !stale.contains("refresh-0"),
        "{stale}"
    );
}

#[tokio::test]
#[ignore = "mounts a file; run `make test-node`"]
async fn a_refreshed_login_is_saved_in_a_kubeconfig_that_is_mounted_by_itself() {
    assert_eq!(std::env::var("FLAGSHIP_SANDBOX").as_deref(), Ok("inside"), "run this test with `make test-node`");
    let lab = lab().await;
    let issuer = Issuer::start(lab).await;
    let home = lab.case().user(issuer.user()).write(lab);
    // As in a container that is given only this file, which no rename can then replace.
    let mount = home.kubectl.command("mount", r#"--bind "$KUBECONFIG" "$KUBECONFIG""#);
    Output::of(mount, "").await.stdout();
    for _ in 0..2 {
        assert_eq!(username(&home.ask_local().await).unwrap(), "system:serviceaccount:default:refreshed");
    }
    assert!(home.kubectl.run("config view --raw").await.stdout().contains("refresh-1"));
    assert_eq!(issuer.refreshes.load(Relaxed), 1);
}

/// Logs in to `count` contexts on a terminal, and returns the most plugins that ran at once, and how many ran.
async fn log_in_on_a_terminal(lab: &Lab, count: usize, mode: &str, script: &str) -> (i32, usize) {
    let script = format!("{script}; echo $JSON");
    let section =
        |entry: &dyn Fn(String) -> Value| (0..count).map(|index| entry(format!("c{index}"))).collect::<Value>();
    let plugin = |name: &str| overlay(lab.plugin(""), json!({"args": ["-ec", script, name], "interactiveMode": mode}));
    let user = Kubectl::new(&json!({
        "clusters": [{"name": "lab", "cluster": lab.case().cluster}],
        "users": section(&|name| json!({"name": name, "user": {"exec": plugin(&name)}})),
        "contexts": section(&|name| json!({"name": name, "context": {"cluster": "lab", "user": name}})),
    }));
    let local = format!("{} local -- {} get namespace default", flagship().display(), tool("kubectl").display());
    let printed = Output::of(user.command("script", &format!("-qec '{local}' /dev/null")), "").await.stdout();
    assert!(printed.contains("Active") && !printed.contains("left out"), "{printed}");
    let log = std::fs::read_to_string(user.home.join("ran")).unwrap();
    let running = log.lines().scan(0, |running, line| {
        *running += if line == "+" { 1 } else { -1 };
        Some(*running)
    });
    (running.max().unwrap(), log.lines().count() / 2)
}

#[tokio::test]
async fn plugins_run_together_unless_they_really_need_the_terminal() {
    let lab = lab().await;
    // After the first, each waits until sixteen have started.
    let together =
        "echo + >>ran; while [ $(grep -c + ran) -gt 1 -a $(grep -c + ran) -lt 17 ]; do sleep 0.1; done; echo - >>ran";
    assert_eq!(log_in_on_a_terminal(lab, 40, "IfAvailable", together).await, (16, 40));
    let prompts = "[ -t 0 ]; echo + >>ran; sleep 0.2; echo - >>ran";
    for mode in ["IfAvailable", "Always"] {
        assert_eq!(log_in_on_a_terminal(lab, 4, mode, prompts).await, (1, 4), "{mode}");
    }
}

#[tokio::test]
async fn kubercs_plugin_policy_is_honoured() {
    let lab = lab().await;
    let allowlist = |entry: &str| format!("credentialPluginPolicy: Allowlist\ncredentialPluginAllowlist: [{entry}]");
    let on_path = Output::of(Kubectl::new(&Value::Null).command("sh", "-c 'command -v sh'"), "").await.stdout();
    for (policy, variable, refusal) in [
        ("credentialPluginPolicy: AllowAll".to_owned(), None, ""),
        ("credentialPluginPolicy: DenyAll".to_owned(), None, "DenyAll"),
        ("credentialPluginPolicy: DenyAll".to_owned(), Some(("KUBERC", "off")), ""),
        ("credentialPluginPolicy: DenyAll".to_owned(), Some(("KUBECTL_KUBERC", "false")), ""),
        (String::new(), Some(("KUBERC", "missing")), "cannot be read"),
        ("credentialPluginPolicy: Denyall".to_owned(), None, "must be AllowAll"),
        (allowlist("{command: sh}"), None, ""),
        (allowlist(&format!("{{name: {}}}", on_path.trim())), None, ""),
        (allowlist("{command: aws}, {command: /elsewhere/sh}"), None, "add it to credentialPluginAllowlist"),
    ] {
        let case = lab.case().user(json!({"exec": lab.plugin("touch ran; echo $JSON")}));
        let home = variable.into_iter().fold(case, |case, (name, value)| case.variable(name, value)).write(lab);
        std::fs::create_dir(home.kubectl.home.join(".kube")).unwrap();
        let kuberc = format!("apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\n{policy}\n");
        std::fs::write(home.kubectl.home.join(".kube/kuberc"), kuberc).unwrap();
        let output = home.flagship("status").await;
        let has_run = home.kubectl.home.join("ran").exists();
        assert!(has_run == refusal.is_empty() && output.err.contains(refusal), "{policy}: {output:?}");
    }
}
