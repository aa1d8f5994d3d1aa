//! Joining a member that dials out: an enrolment on the hub, and an agent that has its token.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{AgentOptions, Join, Module, POLL_INTERVAL};
use crate::{
    api::{
        AgentMode, Enrolment, EnrolmentToken,
        installation::{PublicEndpoint, TrustBundle},
        keys::{AGENT_CONFIG_DIGEST, AGENT_IMAGE, AGENT_SERVER, RIGHTS},
    },
    cli::commands::{
        manifests,
        manifests::{AGENT_DEPLOYMENT, MemberAccount, NAMESPACE, Rights},
    },
    k8s::{
        kubeconfig::document::yaml,
        object::{Key, Object, ObjectExt, set},
    },
    net::rest_client::check_url,
    util::digest,
};

/// Where the agent's Deployment mounts its ConfigMap and its token.
const CONFIG_DIRECTORY: &str = "/etc/flagship";
/// How long the principal may take to publish its CA.
const CA_TIMEOUT: Duration = Duration::from_secs(45);

fn agent_config(url: &str, trust: &TrustBundle, mode: AgentMode, rights: &Rights) -> Value {
    let has = |module| rights.modules.contains(&module);
    let mut config = json!({
        "principal": {"url": url},
        "auth": {"enrolment": {"token_file": format!("{CONFIG_DIRECTORY}/token")}},
        "tunnel": {"enabled": true},
        "argocd": {"enabled": has(Module::Argocd), "mode": mode, "live_view": has(Module::LiveView)},
    });
    match &trust.fingerprint {
        Some(fingerprint) => config["principal"]["ca_fingerprint"] = format!("sha256:{fingerprint}").into(),
        None if !trust.ca.is_empty() => config["principal"]["ca_file"] = format!("{CONFIG_DIRECTORY}/ca.crt").into(),
        None => {}
    }
    config
}

/// A ConfigMap or Secret in flagship's namespace, with `data` in `field`.
fn data_object(kind: &str, name: &str, field: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": NAMESPACE}, field: data})
}

impl Join<'_> {
    /// Declares the agent on the hub, and applies it to the member along with `objects`.
    pub(super) async fn enrol(
        &mut self,
        options: &AgentOptions,
        rights: &Rights,
        mut objects: Vec<Value>,
    ) -> anyhow::Result<()> {
        let earlier = |key| self.existing()?.object.annotation(key).map(str::to_owned);
        let server = self.options.server.clone().or(earlier(AGENT_SERVER));
        let chosen_image = options.image.clone().or(earlier(AGENT_IMAGE));
        let url = server.clone().or(self.principal()?.url.clone());
        let url =
            url.context("the hub has no principal.public_url; set that, or say where agents reach it with --server")?;
        check_url(&url, true).map_err(|problem| anyhow::anyhow!("--server {problem}"))?;
        let image = match chosen_image.clone() {
            Some(image) => image,
            None => self.hub_image().await,
        };

        let mode = self.agent_mode(options);
        let declare = |member: &mut Object| {
            set(&mut member.data, &["spec", "agent", "mode"], mode.as_str());
            member.set_annotation(RIGHTS, Some(&json!(rights).to_string()));
            member.set_annotation(AGENT_SERVER, server.as_deref());
            member.set_annotation(AGENT_IMAGE, chosen_image.as_deref());
        };
        if self
            .existing()
            .is_some_and(|member| member.cluster.spec.secret_ref.is_some() || member.cluster.spec.server.is_some())
        {
            self.outcome.warnings.push(
                "it has spec.secretRef or spec.server, so the hub goes on dialling it; remove both to use the tunnel"
                    .to_owned(),
            );
        }
        // The hub makes its CA when the first agent is declared, and never while any has an enrolment.
        self.register(declare).await?;
        let trust = self.trust_bundle().await?;

        let config = yaml(&agent_config(&url, &trust, mode, rights));
        let mut files = json!({"agent.yaml": config});
        set(&mut files, &["ca.crt"], Some(&*trust.ca).filter(|ca| trust.fingerprint.is_none() && !ca.is_empty()));
        let mut deployment = manifests::parse(AGENT_DEPLOYMENT)?.remove(0);
        deployment["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
        objects.push(data_object("ConfigMap", MemberAccount::Agent.name(), "data", files));

        let kept = self.existing_enrolment().filter(|enrolment| enrolment.key_hash.is_some() && !self.options.rotate);
        let id = if let Some(id) = kept.map(|enrolment| enrolment.id.clone()) {
            self.outcome.warnings.push(
                "it is enrolled already, so there is no new token; --rotate revokes its certificate and makes one"
                    .to_owned(),
            );
            id
        } else {
            let id = digest::random_id()?;
            let data = if self.options.dry_run {
                json!({})
            } else {
                json!({"token": self.new_enrolment(&id, options).await?})
            };
            objects.push(data_object("Secret", "flagship-agent-enrolment", "stringData", data));
            id
        };
        // A new pod sees a new config or token at once. A running one would wait for the kubelet.
        let revision = digest::sha256((config + &id).as_bytes());
        set(&mut deployment["spec"]["template"], &["metadata", "annotations", AGENT_CONFIG_DIGEST], &revision[..16]);
        objects.push(deployment);
        self.apply_to_member(objects, rights).await
    }

    pub(super) fn principal(&self) -> anyhow::Result<&PublicEndpoint> {
        let installation = self.installation.filter(|installation| installation.has("principal"));
        let installation =
            installation.context("the hub runs no principal; add the component principal, or set principal.enabled")?;
        Ok(&installation.principal)
    }

    /// The mode that was asked for, or else that of an earlier join.
    pub(super) fn agent_mode(&self, options: &AgentOptions) -> AgentMode {
        let earlier = self.existing().and_then(|member| Some(member.cluster.spec.agent.as_ref()?.mode));
        options.mode.or(earlier).unwrap_or_default()
    }

    /// Writes a new enrolment to the MemberCluster, and returns its token.
    async fn new_enrolment(&mut self, id: &str, options: &AgentOptions) -> anyhow::Result<String> {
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

    /// The image that the hub's daemon runs, or else the one that the shipped manifests name.
    async fn hub_image(&self) -> String {
        let daemon =
            self.hub.cluster.api("apps/v1", "Deployment").fetch(&Key::new(&self.hub.namespace, "flagship")).await;
        let running = daemon.ok().flatten().and_then(|daemon| {
            Some(daemon.list("/spec/template/spec/containers").first()?["image"].as_str()?.to_owned())
        });
        running.unwrap_or_else(|| "flagship".to_owned())
    }

    /// Waits for the principal to publish its CA. A dry run does not wait.
    pub(super) async fn trust_bundle(&self) -> anyhow::Result<TrustBundle> {
        let deadline = Instant::now() + CA_TIMEOUT;
        loop {
            match self.hub.installation().await?.and_then(|installation| installation.principal.trust) {
                Some(trust) => return Ok(trust),
                None if self.options.dry_run => return Ok(TrustBundle::default()),
                None => {
                    ensure!(
                        Instant::now() < deadline,
                        "the principal has no CA; `flagship doctor` or its log says why"
                    );
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
