//! Joining a member that the hub dials: a token of its account, in a Secret that renews itself.

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{ResourceExt, config::Cluster};
use serde_json::{Value, json};

use super::Join;
use crate::{
    api::keys::{
        GARDENER_ACCOUNT_NAME, GARDENER_ACCOUNT_NAMESPACE, GARDENER_CLASS, GARDENER_PURPOSE, GARDENER_RENEW_AT, JOINED,
        MANAGED_BY, MINT_ON,
    },
    cli::commands::{
        ask, contexts,
        manifests::{DIRECT_ACCOUNT, NAMESPACE, Rights},
    },
    k8s::object::{Key, Object, ObjectExt, set},
};

const LIFETIME_SECONDS: u64 = 30 * 24 * 3600;

pub fn secret_name(member: &str) -> String {
    format!("member-{member}")
}

/// The way to the member, with nothing in it that only this machine has.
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

fn fill(secret: &mut Object, member: &str, cluster: &Cluster, token: &str) {
    let labels = [(MANAGED_BY, "flagship"), (GARDENER_PURPOSE, "token-requestor"), (GARDENER_CLASS, "flagship")];
    secret.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    secret.set_annotation(MINT_ON, Some(member));
    secret.set_annotation(GARDENER_ACCOUNT_NAME, Some(DIRECT_ACCOUNT));
    secret.set_annotation(GARDENER_ACCOUNT_NAMESPACE, Some(NAMESPACE));
    // The first renewal then comes at once, while somebody is watching.
    secret.set_annotation(GARDENER_RENEW_AT, None);
    set(&mut secret.data, &["data"], Value::Null);
    if cluster.tls_server_name.is_some()
        || cluster.proxy_url.is_some()
        || cluster.insecure_skip_tls_verify == Some(true)
    {
        let user = kube::config::AuthInfo { token: Some(token.into()), ..Default::default() };
        secret.set_secret(
            "kubeconfig",
            crate::k8s::kubeconfig::document::yaml(&contexts::kubeconfig(
                [(member.to_owned(), cluster.clone())],
                DIRECT_ACCOUNT,
                &user,
            )),
        );
    } else {
        secret.set_secret("token", token);
        set(
            &mut secret.data,
            &["data", "ca.crt"],
            cluster.certificate_authority_data.as_ref().map(|it| it.split_whitespace().collect::<String>()),
        );
    }
}

impl Join<'_> {
    pub(super) async fn connect_directly(&mut self, objects: Vec<Value>, rights: &Rights) -> anyhow::Result<()> {
        let member = self.member.as_ref().context("name the member's context with --member-context")?;
        // Somebody who gave --server the first time need not repeat it.
        let earlier =
            self.existing().filter(|it| it.annotation(JOINED).is_some()).map(|it| it.text("/spec/server").to_owned());
        let earlier = earlier.filter(|server| !server.is_empty() && Some(server) != member.cluster.server.as_ref());
        let cluster = portable(&member.cluster, self.options.server.as_ref().or(earlier.as_ref()))?;
        let (client, accounts) = (member.client.clone(), member.api("v1", "ServiceAccount"));
        let key = Key::new(&self.hub.namespace, &secret_name(&self.name));
        let held =
            self.hub.secrets().fetch(&key).await.with_context(|| format!("cannot read the Secret {key} on the hub"))?;
        ensure!(
            held.is_none_or(|it| it.label(MANAGED_BY) == Some("flagship")),
            "the Secret {key} is somebody else's; delete it, or choose another name"
        );
        if cluster.insecure_skip_tls_verify == Some(true) {
            self.outcome.warnings.push("its context skips TLS verification, and so will the hub".to_owned());
        }

        if self.options.dry_run {
            self.give(objects, rights).await?;
            let mut secret = key.blank();
            fill(&mut secret, &self.name, &cluster, "a token that lasts 30 days");
            self.outcome.objects.push(
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": secret.metadata, "data": secret.data["data"]}),
            );
        } else {
            if let Some(account) =
                accounts.fetch(&Key::new(NAMESPACE, DIRECT_ACCOUNT)).await?.filter(|_| self.options.rotate)
            {
                self.say("replacing its account, which revokes every earlier token");
                accounts.delete(&account).await?;
            }
            self.give(objects, rights).await?;
            let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{DIRECT_ACCOUNT}/token");
            let issued =
                ask(&client, &path, Some(json!({"spec": {"expirationSeconds": LIFETIME_SECONDS}})), None).await;
            let issued = issued.context("cannot get a token for its account")?;
            let token = issued["status"]["token"].as_str().context("the member issued no token")?;
            let written = self.hub.secrets().ensure(&key, |secret| fill(secret, &self.name, &cluster, token)).await;
            written.with_context(|| format!("cannot write the Secret {key} on the hub"))?;
        }
        self.register(|member| {
            set(&mut member.data, &["spec", "server"], cluster.server.clone());
            set(&mut member.data, &["spec", "secretRef", "name"], &*key.name);
        })
        .await
    }
}
