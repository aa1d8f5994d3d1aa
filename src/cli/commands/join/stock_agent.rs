//! Joining a member that runs a stock argocd-agent: its declaration on the hub, and the two Secrets that it reads.
//!
//! A stock agent cannot enrol or renew, so its certificate is signed here, with the key of the hub's CA for agents.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use rcgen::{PublicKeyData, SubjectPublicKeyInfo};
use serde_json::{Value, json};

use super::{AgentOptions, Join};
use crate::{
    api::{AgentMode, Enrolment},
    k8s::object::{Key, Object, set},
    net::tls,
    runtime::certificates::authority::{Authority, reconcile_ca_secret},
    util::digest,
};

/// Where upstream's manifests put the agent.
const NAMESPACE: &str = "argocd";
const NOT_ISSUED: &str = "not issued in a dry run";

fn secret(name: &str, kind: &str, data: Value) -> Value {
    let metadata = json!({"name": name, "namespace": NAMESPACE});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "stringData": data})
}

/// What to tell the agent, in the words of upstream's ConfigMap.
fn settings_hint(mode: AgentMode, url: Option<&str>) -> String {
    let url = url.and_then(|url| url.parse::<http::Uri>().ok());
    let host = url.as_ref().and_then(http::Uri::host).unwrap_or("HOST");
    let port = url.as_ref().map_or("PORT".to_owned(), |url| url.port_u16().unwrap_or(443).to_string());
    format!(
        "in argocd-agent-params, set agent.creds to \"mtls:\", agent.mode to {}, agent.server.address to {host} and \
         agent.server.port to {port}; then restart the agent",
        mode.as_str()
    )
}

impl Join<'_> {
    /// Declares the agent on the hub, and gives the member a certificate that lasts for `lifetime`.
    pub(super) async fn certify_stock_agent(
        &mut self,
        options: &AgentOptions,
        lifetime: Duration,
    ) -> anyhow::Result<()> {
        let url = self.options.server.clone().or(self.principal()?.url.clone());
        let mode = self.agent_mode(options);
        let ends = Timestamp::now().checked_add(lifetime).context("--certificate-ttl is too long")?;
        let declare = |member: &mut Object| set(&mut member.data, &["spec", "agent", "mode"], mode.as_str());
        self.register(declare).await?;
        let trust = self.trust_bundle().await?;

        let (certificate, key) = if self.options.dry_run {
            (NOT_ISSUED.to_owned(), NOT_ISSUED.to_owned())
        } else {
            self.issue(lifetime).await?
        };
        let pair = json!({"tls.crt": certificate, "tls.key": key});
        let mut objects = vec![secret("argocd-agent-client-tls", "kubernetes.io/tls", pair)];
        if trust.ca.is_empty() {
            let warning = "the hub does not know its own CA; put that into the member's Secret argocd-agent-ca";
            self.outcome.warnings.push(warning.to_owned());
        } else {
            objects.push(secret("argocd-agent-ca", "Opaque", json!({"ca.crt": trust.ca})));
        }
        self.apply_objects(objects).await?;
        self.say(&format!("its certificate lasts until {ends:.0}; run this again before then"));
        self.say(&settings_hint(mode, url.as_deref()));
        Ok(())
    }

    /// A new certificate and its key, as PEM. Earlier ones stay good, unless the user asked to rotate.
    async fn issue(&mut self, lifetime: Duration) -> anyhow::Result<(String, String)> {
        let authority = self.agent_ca().await?;
        let key = tls::new_key()?;
        let public_key = key.subject_public_key_info();
        let id = match self.existing_enrolment().filter(|_| !self.options.rotate) {
            Some(enrolment) => enrolment.id.clone(),
            None => digest::random_id()?,
        };
        let certificate =
            authority.certify(&SubjectPublicKeyInfo::from_der(&public_key)?, &self.name, &id, lifetime)?;
        // No token has an empty hash.
        let (token_hash, expires) = (String::new(), format!("{:.0}", Timestamp::now()));
        let enrolment = Enrolment { id, token_hash, expires, key_hash: Some(digest::sha256(&public_key)) };
        self.register(|member| set(&mut member.data, &["spec", "agent", "enrolment"], json!(enrolment))).await?;
        Ok((certificate, key.serialize_pem()))
    }

    /// The hub's CA for agents. Like the principal, this makes it for the first agent, and never anew for a later one.
    async fn agent_ca(&self) -> anyhow::Result<Authority> {
        let key = Key::new(&self.hub.namespace, "flagship-agent-ca");
        let secrets = self.hub.secrets();
        let stored = secrets.fetch(&key).await.with_context(|| format!("cannot read the Secret {key}"))?;
        if let Some(stored) = stored {
            return Authority::from_secret(&stored);
        }
        let mut enrolments =
            self.known.iter().filter_map(|member| member.cluster.spec.agent.as_ref()?.enrolment.as_ref());
        ensure!(
            enrolments.all(|enrolment| enrolment.key_hash.is_none()),
            "the Secret {key} is missing, and members are enrolled with it; restore it"
        );
        let mut new = key.blank();
        reconcile_ca_secret(&mut new, "agent")?;
        let stored = secrets.write(&key, |existing| Ok(existing.is_none().then(|| new.clone()))).await;
        let stored = stored.with_context(|| format!("cannot create the Secret {key}"))?;
        Authority::from_secret(stored.as_deref().unwrap_or(&new))
    }
}
