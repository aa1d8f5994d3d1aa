//! Bringing one member, and the copy of its credential, in line with the object that they come from.

use kube::Resource;

use super::{
    Importers,
    credential::{Access, NoCredential},
    feed::Feed,
    origin::{Origin, is_joined},
    sources::{Resources, Secrets},
};
use crate::{
    api::{API_VERSION, INVALID_KEY, UNSUPPORTED_KEY, is_dns_name},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        object_api::resource,
        store::Store,
        work_queue::RequeueAfter,
    },
    util::text::truncate,
};

const IN_CLUSTER_PROBLEM: &str = "it stands for the hub itself, which Argo CD reaches with its own account";

impl Importers {
    pub(super) async fn reconcile(&self, origin: Origin) -> Result<RequeueAfter, CallError> {
        // A feed enqueues everything of its own once it has synced. What no feed covers any more is left as it is.
        let feed = self.feeds.get(&(origin.tool, origin.key.namespace.clone()));
        let Some(feed) = feed.filter(|feed| feed.is_synced()) else { return Ok(None) };
        let outcome = match feed.objects().get(&origin.key).filter(|source| origin.tool.imports(source)) {
            None => self.remove(&origin, feed).await,
            Some(source) => {
                let outcome = self.import(&origin, feed, &source).await;
                if let Some(error) = outcome.as_ref().err().filter(|error| !error.is_transient()) {
                    feed.events().warn(&source, "NotImported", &error.to_string()).await;
                }
                outcome
            }
        };
        let failures = metrics::counter!("flagship_importer_failures_total", "importer" => origin.tool.name());
        failures.increment(outcome.is_err().into());
        outcome.map(|()| None)
    }

    fn keys(&self, origin: &Origin) -> (Key, Key) {
        (Key::new("", &origin.member_name()), Key::new(&self.namespace, &origin.secret_name()))
    }

    async fn import(&self, origin: &Origin, feed: &Feed, source: &Object) -> Result<(), CallError> {
        let (member_key, copy_key) = self.keys(origin);
        // Somebody else's member is not in the store.
        let member = match self.members.get(&member_key) {
            None => self.members.api().fetch(&member_key).await?,
            known => known,
        };
        self.check_owner(origin, "MemberCluster", member.as_deref())?;
        let is_new = member.is_none();
        let mut provider = None;
        match member.as_deref() {
            Some(member) if is_joined(member) => {
                let is_unused = member.text("/spec/secretRef/name") != copy_key.name;
                if let Some(copy) =
                    self.copies.get(&copy_key).filter(|copy| is_unused && origin.owns(copy, &self.namespace))
                {
                    self.copies.api().delete(&copy).await?;
                }
            }
            member => match self.credential(origin, feed, source) {
                Err(NoCredential::Absent(problem)) if is_new => {
                    feed.events().inform(source, "WaitingForSecret", &format!("not imported yet: {problem}")).await;
                    return Ok(());
                }
                Err(NoCredential::InCluster) if is_new => {
                    let message = format!("not imported: {IN_CLUSTER_PROBLEM}; `flagship join` makes the hub a member");
                    feed.events().inform(source, "NotImported", &message).await;
                    return Ok(());
                }
                Err(NoCredential::Absent(_)) if self.has_named_secret(origin, feed).await? => {}
                credential => {
                    let fill = |copy: &mut Object| fill_copy(copy, origin, &credential, member);
                    self.keep(origin, &self.copies, "Secret", &copy_key, fill).await?;
                    provider = Some(credential.ok().and_then(|access| access.provider));
                }
            },
        }
        let fill = |member: &mut Object| {
            origin.fill_member(member, source, &feed.rule);
            if let Some(provider) = provider.as_ref().filter(|_| !is_joined(member)) {
                set(&mut member.data, &["spec", "credentialProvider"], serde_json::json!(provider));
            }
        };
        self.keep(origin, &self.members, "MemberCluster", &member_key, fill).await?;
        if is_new {
            feed.events().inform(source, "Imported", &format!("it is the member {member_key}")).await;
        }
        Ok(())
    }

    fn credential(&self, origin: &Origin, feed: &Feed, source: &Object) -> Result<Access, NoCredential> {
        self.named_secrets.lock().remove(origin);
        let get = |key: &Key| {
            self.named_secrets.lock().entry(origin.clone()).or_default().push(key.clone());
            feed.secrets.get(&key.namespace)?.get(key)
        };
        let secrets =
            Secrets { own_namespace: &feed.namespace, other_namespaces: &feed.rule.secret_namespaces, get: &get };
        origin
            .tool
            .access(source, &Resources { secrets, providers: &feed.rule.credential_providers, hub_ca: &self.hub_ca })
    }

    /// Whether a Secret that the object names exists. It asks the API server, since a watch that lags must not cost a
    /// member its credential.
    async fn has_named_secret(&self, origin: &Origin, feed: &Feed) -> Result<bool, CallError> {
        let keys = self.named_secrets.lock().get(origin).cloned().unwrap_or_default();
        for key in keys.iter().filter(|key| is_dns_name(&key.name)) {
            if let Some(store) = feed.secrets.get(&key.namespace)
                && store.api().fetch(key).await?.is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn check_owner(&self, origin: &Origin, kind: &str, object: Option<&Object>) -> Result<(), CallError> {
        match object.filter(|object| !origin.owns(object, &self.namespace)) {
            None => Ok(()),
            Some(other) => Err(CallError::refused(format!(
                "the {kind} {} exists and was not imported from this object, so it is left alone",
                other.key()
            ))),
        }
    }

    async fn keep(
        &self,
        origin: &Origin,
        store: &Store,
        kind: &str,
        key: &Key,
        fill: impl Fn(&mut Object) + Sync,
    ) -> Result<(), CallError> {
        let decide = |current: Option<&Object>| {
            self.check_owner(origin, kind, current)?;
            let mut object = current.cloned().unwrap_or_else(|| key.blank());
            fill(&mut object);
            origin.claim(&mut object, &self.namespace);
            Ok(Some(object))
        };
        store.api().write(key, decide).await.map(drop)
    }

    async fn remove(&self, origin: &Origin, feed: &Feed) -> Result<(), CallError> {
        self.named_secrets.lock().remove(origin);
        let (member_key, copy_key) = self.keys(origin);
        if self.members.get(&member_key).is_none() && self.copies.get(&copy_key).is_none() {
            return Ok(());
        }
        // The stores may lag, so every reason to delete comes from the API server.
        if feed.objects().api().fetch(&origin.key).await?.is_some_and(|source| origin.tool.imports(&source)) {
            return Ok(());
        }
        for (store, key) in [(&self.members, &member_key), (&self.copies, &copy_key)] {
            match store.api().fetch(key).await? {
                // Whoever took the member over still needs its credential.
                Some(object) if !origin.owns(&object, &self.namespace) => break,
                Some(object) => {
                    store.api().delete(&object).await?;
                    tracing::info!(%origin, %key, "deleted, as its source is gone");
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// In place of a credential, the copy says why there is none. The registry shows that in the member's status.
fn fill_copy(copy: &mut Object, origin: &Origin, credential: &Result<Access, NoCredential>, member: Option<&Object>) {
    let explain =
        |problem: &str| format!("{origin} has no credential that flagship can use: {}", truncate(problem, 400));
    let needs_join = |problem: &str| {
        format!("{}; run `flagship join {} --member-context CONTEXT`", explain(problem), origin.member_name())
    };
    let (key, value) = match credential {
        Ok(access) => ("kubeconfig", access.kubeconfig.clone()),
        Err(NoCredential::Invalid(problem) | NoCredential::Absent(problem)) => (INVALID_KEY, explain(problem)),
        Err(NoCredential::Unsupported(problem)) => (UNSUPPORTED_KEY, needs_join(problem)),
        Err(NoCredential::InCluster) => (UNSUPPORTED_KEY, needs_join(IN_CLUSTER_PROBLEM)),
    };
    set(&mut copy.data, &["data"], serde_json::Value::Null);
    copy.set_secret(key, value);
    // So that it goes with a member that is deleted while no importer runs.
    let kind = resource(API_VERSION, "MemberCluster");
    copy.metadata.owner_references = member.and_then(|member| member.owner_ref(&kind)).map(|owner| vec![owner]);
}
