//! Reading and writing single objects of one kind.
//!
//! Objects are dynamic: fields that flagship does not know survive a write, and no object can fail to decode.

use std::sync::Arc;

use kube::{
    Api, Client,
    api::{
        ApiResource, DeleteParams, GroupVersionKind, ListParams, Patch, PatchParams, PostParams, Preconditions,
        TypeMeta,
    },
};
use serde_json::Value;

use super::{
    error::{CallError, call},
    object::{Key, Object, ObjectExt},
    store::Cache,
};

/// How often one write is decided again because the object had changed.
const MAX_CONFLICTS: usize = 5;

/// `api_version` is such as `v1` or `argoproj.io/v1alpha1`. The plural is the usual one.
pub fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// The API of one kind of object, in any namespace.
#[derive(Clone)]
pub struct ObjectApi {
    pub(super) client: Client,
    pub(super) resource: ApiResource,
    /// The cache of the store that this came from. Writes are decided against it, and show in it at once.
    pub(super) cache: Option<Arc<Cache<Object>>>,
}

impl ObjectApi {
    pub fn new(client: &Client, resource: ApiResource) -> Self {
        Self { client: client.clone(), resource, cache: None }
    }

    pub(super) fn api(&self, namespace: &str) -> Api<Object> {
        match namespace {
            "" => Api::all_with(self.client.clone(), &self.resource),
            namespace => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
        }
    }

    /// The API for a key that is safe to use. Keys often come from annotations or agents, and go into a URL.
    fn api_for(&self, key: &Key) -> Result<Api<Object>, CallError> {
        let is_safe = |text: &str| {
            text != "."
                && text != ".."
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:@".contains(&byte))
        };
        if !key.name.is_empty() && is_safe(&key.name) && is_safe(&key.namespace) {
            Ok(self.api(&key.namespace))
        } else {
            Err(CallError::refused(format!("{:?} is not the name of a {}", key.to_string(), self.resource.kind)))
        }
    }

    /// Reads from the API server, never from a cache.
    pub async fn fetch(&self, key: &Key) -> Result<Option<Arc<Object>>, CallError> {
        match call(self.api_for(key)?.get(&key.name)).await {
            Err(error) if error.is_not_found() => Ok(None),
            fetched => fetched.map(|object| Some(trimmed(object))),
        }
    }

    /// Lists from the API server, never from a cache.
    pub async fn search(&self, namespace: &str, labels: &str) -> Result<Vec<Object>, CallError> {
        Ok(call(self.api_for(&Key::new(namespace, "any"))?.list(&ListParams::default().labels(labels))).await?.items)
    }

    pub async fn replace_subresource(&self, subresource: &str, object: Object) -> Result<Arc<Object>, CallError> {
        let key = object.key();
        let api = self.api_for(&key)?;
        let object = self.addressed(object, &key);
        Ok(self.remember(call(api.replace_subresource(subresource, &key.name, &PostParams::default(), &object)).await?))
    }

    /// Writes what `decide` makes of the object, unless that is `None` or no change. If the object turns out to be
    /// other than it was shown, `decide` is asked again. Returns the object as it now is.
    pub async fn write(
        &self,
        key: &Key,
        mut decide: impl FnMut(Option<&Object>) -> Result<Option<Object>, CallError> + Send,
    ) -> Result<Option<Arc<Object>>, CallError> {
        let api = self.api_for(key)?;
        let mut conflicts = 0;
        let mut current = match self.cache.as_ref().filter(|cache| cache.is_filled()) {
            Some(cache) => cache.get(key),
            None => self.fetch(key).await?,
        };
        loop {
            let Some(wanted) = decide(current.as_deref())?.map(|wanted| self.addressed(wanted, key)) else {
                return Ok(current);
            };
            let written = match &current {
                Some(old) if (&old.metadata, &old.data) == (&wanted.metadata, &wanted.data) => return Ok(current),
                Some(_) => call(api.replace(&key.name, &PostParams::default(), &wanted)).await,
                None => call(api.create(&PostParams::default(), &wanted)).await,
            };
            let is_stale = |error: &CallError| error.is_conflict() || (error.is_not_found() && current.is_some());
            match written {
                Err(error) if is_stale(&error) && conflicts < MAX_CONFLICTS => conflicts += 1,
                written => return written.map(|object| Some(self.remember(object))),
            }
            current = self.fetch(key).await?;
        }
    }

    /// Like [`write`](Self::write), for an object that is left alone if it does not exist.
    pub async fn edit(
        &self,
        key: &Key,
        mut edit: impl FnMut(&mut Object) + Send,
    ) -> Result<Option<Arc<Object>>, CallError> {
        let decide = |current: Option<&Object>| {
            let mut wanted = current.cloned();
            if let Some(object) = &mut wanted {
                edit(object);
            }
            Ok(wanted)
        };
        self.write(key, decide).await
    }

    /// Like [`edit`](Self::edit), but an object that does not exist is made from a blank one.
    pub async fn ensure(&self, key: &Key, mut edit: impl FnMut(&mut Object) + Send) -> Result<Arc<Object>, CallError> {
        let decide = |current: Option<&Object>| {
            let mut wanted = current.cloned().unwrap_or_else(|| key.blank());
            edit(&mut wanted);
            Ok(Some(wanted))
        };
        Ok(self.write(key, decide).await?.unwrap_or_else(|| key.blank().into()))
    }

    /// Creates an object without reading first, which may need a right of its own.
    pub async fn create(&self, object: Object) -> Result<(), CallError> {
        let key = object.key();
        let created = call(self.api_for(&key)?.create(&PostParams::default(), &self.addressed(object, &key))).await?;
        self.remember(created);
        Ok(())
    }

    /// A server-side apply, which takes over the fields that it sets.
    pub async fn apply(&self, object: &Object) -> Result<(), CallError> {
        let key = object.key();
        let params = PatchParams::apply("flagship").force();
        call(self.api_for(&key)?.patch(&key.name, &params, &Patch::Apply(object))).await.map(drop)
    }

    /// Merges `status` into the status subresource, provided that the object is still as it was read.
    pub async fn patch_status(&self, object: &Object, status: Value) -> Result<Arc<Object>, CallError> {
        let patch =
            serde_json::json!({"metadata": {"resourceVersion": object.metadata.resource_version}, "status": status});
        let key = object.key();
        let patched =
            call(self.api_for(&key)?.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await?;
        Ok(self.remember(patched))
    }

    /// Deletes this very object, and not a later one of the same name.
    pub async fn delete(&self, object: &Object) -> Result<(), CallError> {
        let key = object.key();
        let uid = object.metadata.uid.clone();
        let params = DeleteParams::background().preconditions(Preconditions { uid, resource_version: None });
        match call(self.api_for(&key)?.delete(&key.name, &params)).await {
            Err(error) if !error.is_stale() => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn addressed(&self, mut object: Object, key: &Key) -> Object {
        object.types =
            Some(TypeMeta { api_version: self.resource.api_version.clone(), kind: self.resource.kind.clone() });
        let metadata = &mut object.metadata;
        metadata.name = Some(key.name.clone());
        metadata.namespace = Some(key.namespace.clone()).filter(|namespace| !namespace.is_empty());
        // As the server would store them, so that no change compares as none.
        metadata.labels.take_if(|labels| labels.is_empty());
        metadata.annotations.take_if(|annotations| annotations.is_empty());
        metadata.finalizers.take_if(|finalizers| finalizers.is_empty());
        object
    }

    fn remember(&self, object: Object) -> Arc<Object> {
        let object = trimmed(object);
        if let Some(cache) = &self.cache {
            cache.remember_write(&object);
        }
        object
    }
}

/// The server keeps managed fields when a write leaves them out.
fn trimmed(mut object: Object) -> Arc<Object> {
    object.metadata.managed_fields = None;
    Arc::new(object)
}
