//! Joining a member that the hub dials: a token of its account, in a Secret that renews itself.

use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    Client, ResourceExt,
    config::{AuthInfo, Cluster},
};
use serde_json::{Value, json};

use super::Join;
use crate::{
    api::keys::{
        GARDENER_ACCOUNT_NAME, GARDENER_ACCOUNT_NAMESPACE, GARDENER_CLASS, GARDENER_PURPOSE, GARDENER_RENEW_AT, JOINED,
        LAST_APPLIED, MANAGED_BY, MINT_ON,
    },
    cli::commands::{
        build_client, contexts,
        manifests::{MemberAccount, NAMESPACE, Rights},
        request_json,
    },
    k8s::{
        error::call,
        kubeconfig::document::yaml,
        object::{Key, Object, ObjectExt, set},
    },
};

const ACCOUNT: &str = MemberAccount::Direct.name();
const TOKEN_LIFETIME_SECONDS: u64 = 30 * 24 * 3600;

/// The name of the Secret on the hub that holds a member's credential.
pub fn secret_name(member: &str) -> String {
    format!("member-{member}")
}

/// `cluster` with nothing in it that only this machine has, and at `server` if there is one.
fn portable(cluster: &Cluster, server: Option<&String>) -> anyhow::Result<Cluster> {
    let mut cluster =
        Cluster { server: server.or(cluster.server.as_ref()).cloned(), extensions: None, ..cluster.clone() };
    if let Some(path) = cluster.certificate_authority.take().filter(|_| cluster.certificate_authority_data.is_none()) {
        let pem = std::fs::read(&path).with_context(|| format!("cannot read {path}"))?;
        cluster.certificate_authority_data = Some(BASE64_STANDARD.encode(pem));
    }
    // The proxy was the way to the other address.
    cluster.proxy_url.take_if(|_| server.is_some());
    Ok(cluster)
}

/// Puts the credential in `secret`, with the labels and annotations that have the token requestor renew it.
fn fill_secret(secret: &mut Object, member: &str, cluster: &Cluster, token: &str) {
    let labels = [(MANAGED_BY, "flagship"), (GARDENER_PURPOSE, "token-requestor"), (GARDENER_CLASS, "flagship")];
    secret.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    secret.set_annotation(MINT_ON, Some(member));
    secret.set_annotation(GARDENER_ACCOUNT_NAME, Some(ACCOUNT));
    secret.set_annotation(GARDENER_ACCOUNT_NAMESPACE, Some(NAMESPACE));
    // The first renewal then comes at once, while somebody is watching.
    secret.set_annotation(GARDENER_RENEW_AT, None);
    set(&mut secret.data, &["data"], Value::Null);
    // A token and a CA cannot say these.
    let needs_kubeconfig = cluster.tls_server_name.is_some()
        || cluster.proxy_url.is_some()
        || cluster.insecure_skip_tls_verify == Some(true);
    if needs_kubeconfig {
        let user = AuthInfo { token: Some(token.into()), ..AuthInfo::default() };
        let kubeconfig = contexts::kubeconfig([(member.to_owned(), cluster.clone())], ACCOUNT, &user, None);
        secret.set_secret("kubeconfig", yaml(&kubeconfig));
    } else {
        secret.set_secret("token", token);
        let ca = cluster.certificate_authority_data.as_ref().map(|ca| ca.split_whitespace().collect::<String>());
        set(&mut secret.data, &["data", "ca.crt"], ca);
    }
}

/// Asks the member for a token of flagship's account.
async fn request_token(member: &Client) -> anyhow::Result<String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{ACCOUNT}/token");
    let request = json!({"spec": {"expirationSeconds": TOKEN_LIFETIME_SECONDS}});
    let issued =
        request_json(member, &path, Some(request), None).await.context("cannot get a token for its account")?;
    Ok(issued["status"]["token"].as_str().context("the member issued no token")?.to_owned())
}

impl Join<'_> {
    /// Applies `objects` to the member, stores a token of its account on the hub, and registers it.
    pub(super) async fn connect_directly(&mut self, objects: Vec<Value>, rights: &Rights) -> anyhow::Result<()> {
        let member = self.member.as_ref().context("name the member's context with --member-context")?;
        // Somebody who gave --server the first time need not repeat it.
        let joined = self.existing().filter(|existing| existing.object.annotation(JOINED).is_some());
        let earlier = joined.and_then(|joined| joined.cluster.spec.server.as_ref());
        let earlier = earlier.filter(|&server| !server.is_empty() && Some(server) != member.endpoint.server.as_ref());
        let cluster = portable(&member.endpoint, self.options.server.as_ref().or(earlier))?;
        let client = member.client.clone();
        let working = self.existing().filter(|existing| existing.readiness().is_ready);
        if let Some(old) = working.and_then(|working| working.cluster.spec.server.as_ref())
            && Some(old) != cluster.server.as_ref()
        {
            let reached = async {
                Ok::<_, anyhow::Error>(call(build_client(&cluster, &member.user).await?.apiserver_version()).await?)
            };
            reached.await.with_context(|| {
                format!(
                    "it works at {old}, and the new address does not answer from here, so nothing was changed; if only \
                     the hub can reach that, set spec.server with `kubectl edit membercluster {}`",
                    self.name
                )
            })?;
        }
        let accounts = member.api("v1", "ServiceAccount");
        let key = Key::new(&self.hub.namespace, &secret_name(&self.name));
        let existing =
            self.hub.secrets().fetch(&key).await.with_context(|| format!("cannot read the Secret {key} on the hub"))?;
        ensure!(
            existing.as_ref().is_none_or(|secret| secret.label(MANAGED_BY) == Some("flagship")),
            "the Secret {key} is somebody else's; delete it, or choose another name"
        );
        if cluster.insecure_skip_tls_verify == Some(true) {
            self.outcome.warnings.push("its context skips TLS verification, and so will the hub".to_owned());
        }

        if self.options.dry_run {
            self.apply_to_member(objects, rights).await?;
            let mut secret = existing.map_or_else(|| key.blank(), Arc::unwrap_or_clone);
            fill_secret(&mut secret, &self.name, &cluster, "");
            // A made-up token would replace the real one, if this were applied.
            set(&mut secret.data, &["data", "token"], Value::Null);
            set(&mut secret.data, &["data", "kubeconfig"], Value::Null);
            secret.set_annotation(LAST_APPLIED, None);
            let metadata = json!({
                "name": key.name, "namespace": key.namespace, "labels": secret.labels(), "annotations": secret.annotations(),
            });
            self.outcome
                .hub_objects
                .push(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": secret.data["data"]}));
        } else {
            let account = accounts.fetch(&Key::new(NAMESPACE, ACCOUNT)).await?;
            if let Some(account) = account.filter(|_| self.options.rotate) {
                self.say("replacing its account, which revokes every earlier token");
                accounts.delete(&account).await?;
            }
            self.apply_to_member(objects, rights).await?;
            let token = request_token(&client).await?;
            let fill = |secret: &mut Object| fill_secret(secret, &self.name, &cluster, &token);
            let written = self.hub.secrets().ensure(&key, fill).await;
            written.with_context(|| format!("cannot write the Secret {key} on the hub"))?;
        }
        self.register(|member| {
            set(&mut member.data, &["spec", "server"], cluster.server.clone());
            set(&mut member.data, &["spec", "secretRef", "name"], &*key.name);
        })
        .await
    }
}
