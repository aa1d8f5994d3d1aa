//! Joining a member that the hub dials: a token of its account, in a Secret that renews itself.

use std::sync::Arc;

use anyhow::{Context, ensure};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::{Join, address::Address, proof::Proof};
use crate::{
    api::{
        keys::{
            GARDENER_ACCOUNT_NAME, GARDENER_ACCOUNT_NAMESPACE, GARDENER_CLASS, GARDENER_PURPOSE, GARDENER_RENEW_AT,
            IMPORTER, LAST_APPLIED, MANAGED_BY, MINT_ON, TOKEN_LIFETIME,
        },
        lifetime,
    },
    cli::commands::{
        ContextClient, contexts,
        manifests::{MemberAccount, NAMESPACE, Rights},
        request_json,
    },
    k8s::{
        kubeconfig::{
            document::yaml,
            model::{Cluster, User},
        },
        object::{Key, Object, ObjectExt, set},
        object_api::ObjectApi,
    },
    util::jwt,
};

const ACCOUNT: &str = MemberAccount::Direct.name();

/// The name of the Secret on the hub that holds a member's credential.
pub fn secret_name(member: &str) -> String {
    format!("member-{member}")
}

/// Puts the credential in `secret`, with the labels and annotations that have the token requestor renew it.
fn fill_secret(secret: &mut Object, member: &str, cluster: &Cluster, token: &str) {
    let labels = [(MANAGED_BY, "flagship"), (GARDENER_PURPOSE, "token-requestor"), (GARDENER_CLASS, "flagship")];
    secret.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    secret.set_annotation(MINT_ON, Some(member));
    secret.set_annotation(GARDENER_ACCOUNT_NAME, Some(ACCOUNT));
    secret.set_annotation(GARDENER_ACCOUNT_NAMESPACE, Some(NAMESPACE));
    if let Some(granted) = jwt::lifetime(token) {
        secret.set_annotation(TOKEN_LIFETIME, Some(&lifetime::shown(granted)));
    }
    // The first renewal then comes at once, while somebody is watching.
    secret.set_annotation(GARDENER_RENEW_AT, None);
    set(&mut secret.data, &["data"], Value::Null);
    // A token and a CA cannot say these.
    if !cluster.tls_server_name.is_empty() || !cluster.proxy_url.is_empty() || cluster.insecure_skip_tls_verify {
        let user = User { token: token.into(), ..User::default() };
        let kubeconfig = contexts::kubeconfig([(member.to_owned(), cluster.clone())], ACCOUNT, &user, None);
        secret.set_secret("kubeconfig", yaml(&kubeconfig));
    } else {
        secret.set_secret("token", token);
        let ca: String = cluster.certificate_authority_data.split_whitespace().collect();
        set(&mut secret.data, &["data", "ca.crt"], Some(ca).filter(|ca| !ca.is_empty()));
    }
}

/// Asks the member for a token of flagship's account.
async fn request_token(member: &Client) -> anyhow::Result<String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{ACCOUNT}/token");
    let request = json!({"spec": {"expirationSeconds": lifetime::WANTED.as_secs()}});
    let issued =
        request_json(member, &path, Some(request), None).await.context("cannot get a token for its account")?;
    Ok(issued["status"]["token"].as_str().context("the member issued no token")?.to_owned())
}

impl Join<'_> {
    /// Applies `objects` to the member, stores a token of its account on the hub, and registers it.
    pub(super) async fn connect_directly(&mut self, objects: Vec<Value>, rights: &Rights) -> anyhow::Result<()> {
        let member = self.member.clone().context("name the member's context with --member-context")?;
        let key = Key::new(&self.hub.namespace, &secret_name(&self.name));
        let existing =
            self.hub.secrets().fetch(&key).await.with_context(|| format!("cannot read the Secret {key} on the hub"))?;
        ensure!(
            existing.as_ref().is_none_or(|secret| secret.label(MANAGED_BY) == Some("flagship")),
            "the Secret {key} is somebody else's; delete it, or choose another name"
        );
        let address = self.address(&member, existing.as_deref()).await?;
        let cluster = &address.cluster;
        self.warn_about_address(&address, &key);

        if self.options.dry_run {
            self.apply_to_member(objects, rights).await?;
            self.describe_secret(existing.map_or_else(|| key.blank(), Arc::unwrap_or_clone), cluster);
        } else {
            let token = self.proven_token(&member, &address, objects, rights).await?;
            let fill = |secret: &mut Object| fill_secret(secret, &self.name, cluster, &token);
            let written = self.hub.secrets().ensure(&key, fill).await;
            written.with_context(|| format!("cannot write the Secret {key} on the hub"))?;
            self.report_lifetime(&token);
        }
        self.register(|member| {
            set(&mut member.data, &["spec", "server"], &*cluster.server);
            set(&mut member.data, &["spec", "secretRef", "name"], &*key.name);
            set(&mut member.data, &["spec", "credentialProvider"], Value::Null);
        })
        .await
    }

    /// Applies `objects`, and returns a token that has been seen to work. If none does, a member that was joined keeps
    /// its token, and a new one is left as it was.
    async fn proven_token(
        &mut self,
        member: &ContextClient,
        address: &Address,
        objects: Vec<Value>,
        rights: &Rights,
    ) -> anyhow::Result<String> {
        let proof = |token: &str| {
            let mut secret = Key::new("", "").blank();
            fill_secret(&mut secret, ACCOUNT, &address.cluster, token);
            address.answers_here.then(|| Proof::new(&address.cluster.server, &secret)).transpose()
        };
        let accounts = member.api("v1", "ServiceAccount");
        let account = accounts.fetch(&Key::new(NAMESPACE, ACCOUNT)).await?;
        let mut new_objects = Vec::new();
        if account.is_none() {
            new_objects = absent(member, &objects).await?;
        } else if let Some(proof) = proof(&request_token(&member.client).await?)? {
            proof.authenticates().await.context("nothing was changed")?;
        }
        let new_account = objects.iter().filter(|object| object["kind"] == "ServiceAccount").cloned().collect();
        self.apply_to_member(objects, rights).await?;
        let token = request_token(&member.client).await?;
        if let Some(proof) = proof(&token)?
            && let Err(failure) = proof.works(&member.cluster_uid().await?).await
        {
            for (api, key) in new_objects.iter().rev() {
                if let Some(object) = api.fetch(key).await? {
                    api.delete(&object).await?;
                }
            }
            return Err(failure);
        }
        // Only now, since it cannot be undone. Bindings name the account, so they hold for the new one too.
        let Some(account) = account.filter(|_| self.options.rotate) else { return Ok(token) };
        self.say("replacing its account, which revokes every earlier token");
        accounts.delete(&account).await?;
        self.apply_objects(new_account).await?;
        request_token(&member.client).await
    }

    fn warn_about_address(&mut self, Address { cluster, answers_here }: &Address, secret: &Key) {
        let existing = self.existing().filter(|existing| existing.object.label(IMPORTER).is_none());
        let replaced = existing.and_then(|existing| Some(existing.cluster.spec.secret_ref.as_ref()?.name.clone()));
        let warnings = [
            cluster
                .insecure_skip_tls_verify
                .then(|| "its context skips TLS verification, and so will the hub".to_owned()),
            (!answers_here)
                .then(|| format!("{} does not answer from here, so its token is not tried there", cluster.server)),
            replaced.filter(|name| *name != secret.name).map(|name| {
                format!(
                    "it no longer uses the Secret {}/{name}; delete that, unless something else does",
                    secret.namespace
                )
            }),
        ];
        self.outcome.warnings.extend(warnings.into_iter().flatten());
    }

    fn report_lifetime(&mut self, token: &str) {
        let Some(granted) = jwt::lifetime(token) else { return };
        let outage = lifetime::survivable_outage(granted);
        self.outcome.token_lifetime_seconds = Some(granted.as_secs());
        self.outcome.survivable_outage_seconds = Some(outage.as_secs());
        let (granted, outage) = (lifetime::shown(granted), lifetime::shown(outage));
        self.say(&format!(
            "its tokens last {granted}; if the hub is down for over {outage}, it may have to be joined again"
        ));
    }

    /// Adds the Secret to the objects of a dry run.
    fn describe_secret(&mut self, mut secret: Object, cluster: &Cluster) {
        fill_secret(&mut secret, &self.name, cluster, "");
        // A made-up token would replace the real one, if this were applied.
        set(&mut secret.data, &["data", "token"], Value::Null);
        set(&mut secret.data, &["data", "kubeconfig"], Value::Null);
        secret.set_annotation(LAST_APPLIED, None);
        secret.set_annotation(TOKEN_LIFETIME, None);
        let Key { namespace, name } = secret.key();
        let metadata = json!({"name": name, "namespace": namespace, "labels": secret.labels(), "annotations": secret.annotations()});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": secret.data["data"]});
        self.outcome.hub_objects.push(secret);
    }
}

/// Those of `objects` that the member lacks. A namespace does not count, since one that is going would block a new try.
async fn absent(member: &ContextClient, objects: &[Value]) -> anyhow::Result<Vec<(ObjectApi, Key)>> {
    let mut absent = Vec::new();
    for object in objects.iter().filter(|object| object["kind"] != "Namespace") {
        let object: Object = serde_json::from_value(object.clone())?;
        let types = object.types.clone().unwrap_or_default();
        let api = member.api(&types.api_version, &types.kind);
        if api.fetch(&object.key()).await?.is_none() {
            absent.push((api, object.key()));
        }
    }
    Ok(absent)
}
