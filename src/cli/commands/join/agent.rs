//! Joining a member that dials out: an enrolment on the hub, and an agent that has its token.

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{AgentOptions, Join, Module, POLL};
use crate::{
    api::{
        AgentMode, Enrolment, EnrolmentToken,
        installation::TrustBundle,
        keys::{AGENT_CONFIG_DIGEST, AGENT_IMAGE, AGENT_SERVER, RIGHTS},
    },
    cli::commands::{
        manifests,
        manifests::{AGENT_ACCOUNT, AGENT_DEPLOYMENT, NAMESPACE, Rights},
    },
    k8s::object::{Key, Object, ObjectExt, set},
    net::rest_client::check_url,
    util::digest,
};

const FILES: &str = "/etc/flagship";
const CA_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(45);

fn config(url: &str, voucher: &TrustBundle, mode: AgentMode, rights: &Rights) -> Value {
    let mut config = json!({
        "principal": {"url": url},
        "auth": {"enrolment": {"token_file": format!("{FILES}/token")}},
        "tunnel": {"enabled": true},
        "argocd": {"enabled": rights.modules.contains(&Module::Argocd), "mode": mode, "live_view": rights.modules.contains(&Module::LiveView)},
    });
    match &voucher.fingerprint {
        Some(fingerprint) => config["principal"]["ca_fingerprint"] = format!("sha256:{fingerprint}").into(),
        None if !voucher.ca.is_empty() => config["principal"]["ca_file"] = format!("{FILES}/ca.crt").into(),
        None => {}
    }
    config
}

fn core(kind: &str, name: &str, field: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": NAMESPACE}, field: data})
}

impl Join<'_> {
    pub(super) async fn enrol(
        &mut self,
        options: &AgentOptions,
        rights: &Rights,
        mut objects: Vec<Value>,
    ) -> anyhow::Result<()> {
        let installation = self.installation.filter(|installation| installation.has("principal"));
        let installation =
            installation.context("the hub runs no principal; add the component principal, or set principal.enabled")?;
        let earlier = |key| self.existing()?.annotation(key).map(str::to_owned);
        let (server, chosen_image) =
            (self.options.server.clone().or(earlier(AGENT_SERVER)), options.image.clone().or(earlier(AGENT_IMAGE)));
        let url = server.clone().or(installation.principal.url.clone());
        let url =
            url.context("the hub has no principal.public_url; set that, or say where agents reach it with --server")?;
        check_url(&url, true).map_err(|problem| anyhow::anyhow!("--server {problem}"))?;
        let image = match chosen_image.clone() {
            Some(image) => image,
            None => self.hub_image().await,
        };

        let declared = self.existing().map(|member| member.data["spec"]["agent"].clone()).unwrap_or_default();
        let mode = options.mode.or(serde_json::from_value(declared["mode"].clone()).ok()).unwrap_or_default();
        let declare = |member: &mut Object| {
            set(&mut member.data, &["spec", "agent", "mode"], mode.as_str());
            member.set_annotation(RIGHTS, Some(&json!(rights).to_string()));
            member.set_annotation(AGENT_SERVER, server.as_deref());
            member.set_annotation(AGENT_IMAGE, chosen_image.as_deref());
        };
        if self.existing().is_some_and(|member| member.data["spec"].get("secretRef").is_some()) {
            self.outcome.warnings.push(
                "it has spec.secretRef, so the hub goes on dialling it; remove that and spec.server to use the tunnel"
                    .to_owned(),
            );
        }
        // The hub makes its CA when the first agent is declared, and never while any has an enrolment.
        self.register(declare).await?;
        let voucher = self.voucher().await?;

        let config = crate::k8s::kubeconfig::document::yaml(&config(&url, &voucher, mode, rights));
        let mut files = json!({"agent.yaml": config});
        set(&mut files, &["ca.crt"], Some(&*voucher.ca).filter(|ca| voucher.fingerprint.is_none() && !ca.is_empty()));
        let mut deployment = manifests::parse(AGENT_DEPLOYMENT)?.remove(0);
        deployment["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
        objects.push(core("ConfigMap", AGENT_ACCOUNT, "data", files));

        let mut id = declared["enrolment"]["id"].as_str().unwrap_or_default().to_owned();
        if declared["enrolment"]["keyHash"].is_string() && !self.options.rotate {
            self.outcome.warnings.push(
                "it is enrolled already, so there is no new token; --rotate revokes its certificate and makes one"
                    .to_owned(),
            );
        } else {
            id = digest::random_id()?;
            let token = self.new_enrolment(&id, options).await?;
            objects.push(core("Secret", "flagship-agent-enrolment", "stringData", json!({"token": token})));
        }
        // A new pod sees a new config or token at once. A running one would wait for the kubelet.
        let revision = digest::sha256((config + &id).as_bytes());
        set(&mut deployment["spec"]["template"], &["metadata", "annotations", AGENT_CONFIG_DIGEST], &revision[..16]);
        objects.push(deployment);
        self.give(objects, rights).await
    }

    async fn new_enrolment(&mut self, id: &str, options: &AgentOptions) -> anyhow::Result<String> {
        if self.options.dry_run {
            return Ok("a token that works once".to_owned());
        }
        let token = EnrolmentToken {
            member: self.name.clone(),
            id: id.to_owned(),
            secret: digest::random_id()? + &digest::random_id()?,
        };
        let expires = format!("{:.0}", Timestamp::now().checked_add(options.token_lifetime)?);
        self.say(&format!("its enrolment token works once, until {expires}"));
        let enrolment = Enrolment {
            id: token.id.clone(),
            token_hash: digest::sha256(token.secret.as_bytes()),
            expires,
            key_hash: None,
        };
        self.register(|member| set(&mut member.data, &["spec", "agent", "enrolment"], json!(enrolment))).await?;
        Ok(token.to_string())
    }

    async fn hub_image(&self) -> String {
        let daemon =
            self.hub.connection.api("apps/v1", "Deployment").fetch(&Key::new(&self.hub.namespace, "flagship")).await;
        let running = daemon
            .ok()
            .flatten()
            .and_then(|it| Some(it.list("/spec/template/spec/containers").first()?["image"].as_str()?.to_owned()));
        running.unwrap_or_else(|| "flagship".to_owned())
    }

    async fn voucher(&self) -> anyhow::Result<TrustBundle> {
        let deadline = Instant::now() + CA_TIMEOUT;
        loop {
            match self.hub.installation().await?.and_then(|installation| installation.principal.trust) {
                Some(voucher) => return Ok(voucher),
                None if self.options.dry_run => return Ok(TrustBundle::default()),
                None => {
                    ensure!(Instant::now() < deadline, "the principal has no CA; `flagship doctor` or its log says why")
                }
            }
            sleep(POLL).await;
        }
    }
}
