//! Replies that stay open, and what ends them.

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, StatusCode, header};
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    admission::grant_ended,
    call::{Call, JSON},
    route::Scope,
    slot::Slot,
    views::View,
};
use crate::{
    members::Member,
    net::{
        kube_http::{ApiError, Body, Resource, Verb},
        memory::{Class, Exhausted},
    },
    util::selector::selected_name,
};

/// How many times less often members are rechecked than the hub, since a merged watch asks every one of them.
const MEMBER_RECHECK_FACTOR: u32 = 3;

/// A guard that counts in the gauge of open streams until it is dropped.
pub struct OpenStreamGuard(metrics::Gauge);

impl OpenStreamGuard {
    pub fn enter() -> Self {
        let gauge = metrics::gauge!("flagship_proxy_open_streams");
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for OpenStreamGuard {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

/// A body that a task of its own writes, so that it can be ended even while the caller is not reading. The task's
/// result is a last chunk, or an error that aborts the reply.
pub fn produce<F>(producer: impl FnOnce(mpsc::Sender<Bytes>) -> F) -> Body
where
    F: Future<Output = Result<Option<Bytes>, ApiError>> + Send + 'static,
{
    let (sender, mut chunks) = mpsc::channel(1);
    let producing = producer(sender);
    let task = AbortOnDropHandle::new(tokio::spawn(async {
        let _open = OpenStreamGuard::enter();
        producing.await
    }));
    let last = stream::once(task).filter_map(|ended| async {
        ended.unwrap_or_else(|_| Err(ApiError::unavailable("the stream failed"))).transpose()
    });
    Body::from_stream(stream::poll_fn(move |cx| chunks.poll_recv(cx)).map(Ok).chain(last))
}

/// Completes when a stream to one member has to end.
pub async fn access_lost(call: &Call, member: &Member, resource: Option<&Resource>) -> ApiError {
    let is_served_by = |view: &View| view.guard.check("", &call.api).is_ok() && view.has(&member.name);
    let left_the_view = async {
        while matches!(call.permission.scope, Scope::Member(_)) || call.view().is_ok_and(|view| is_served_by(&view)) {
            sleep(call.proxy.recheck_interval()).await;
        }
    };
    tokio::select! {
        error = hub_refuses(call) => error,
        error = member_refuses(call, member, resource) => error,
        () = grant_ended(call, resource.and_then(Resource::authorized_in), |used| used.name == member.name) => {
            ApiError::forbidden("an AccessGrant of the caller's has ended or changed")
        }
        () = left_the_view => ApiError::forbidden("the view no longer has the member, or no longer allows this"),
        () = member.backend.closed() => ApiError::unavailable("the member was removed"),
    }
}

/// Completes when the hub would no longer admit the request. A hub that cannot be asked ends nothing.
pub async fn hub_refuses(call: &Call) -> ApiError {
    let access = &call.proxy.access;
    loop {
        sleep(call.proxy.recheck_interval()).await;
        let admitted = match access.authenticate(&call.peer, &call.head.headers).await {
            Ok(caller) if caller != call.caller => {
                Err(ApiError::forbidden("the caller's identity has changed; reconnect"))
            }
            Ok(caller) => call.proxy.admit(&caller, &call.permission).await.map(drop),
            Err(error) => Err(error),
        };
        if let Err(error) = admitted
            && matches!(error.code, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        {
            return error;
        }
    }
}

/// Completes when `member` says that it would no longer allow the request. API servers never check that again.
pub async fn member_refuses(call: &Call, member: &Member, resource: Option<&Resource>) -> ApiError {
    // A local user's own credentials are as good as they would be without flagship.
    let Some(resource) = resource.filter(|_| call.caller.identity().is_some()) else {
        return std::future::pending().await;
    };
    let mut verbs = vec![if resource.has_proxy_prefix { "proxy" } else { call.api.verb.as_str() }];
    // A shell over WebSocket is a GET. Since Kubernetes 1.35 it needs `create` too, and before that only `get`.
    let is_shell = matches!(resource.subresource.as_deref(), Some("exec" | "attach" | "portforward"));
    if is_shell
        && call.api.upgrade.is_some()
        && call.api.verb == Verb::Get
        && allows(call, member, resource, "create").await != Ok(Some(false))
    {
        verbs.push("create");
    }
    loop {
        sleep(call.proxy.recheck_interval() * MEMBER_RECHECK_FACTOR).await;
        for verb in &verbs {
            match allows(call, member, resource, verb).await {
                // A stream that cannot be checked ends, or using up their own memory would keep a caller's access.
                Err(error) => return error.into(),
                Ok(Some(false)) => {
                    return ApiError::forbidden(format!("the caller may no longer {verb} {}", resource.plural));
                }
                Ok(_) => {}
            }
        }
    }
}

/// Whether `member` allows the call with `verb`, if it answers in time.
async fn allows(call: &Call, member: &Member, resource: &Resource, verb: &str) -> Result<Option<bool>, Exhausted> {
    let _memory = call.account.reserve(Class::Backlog, Slot::SMALL.bytes()).await?;
    Ok(timeout(call.proxy.config.member_timeout, Box::pin(review(call, member, resource, verb))).await.ok().flatten())
}

/// Asks by a SelfSubjectAccessReview.
async fn review(call: &Call, member: &Member, resource: &Resource, verb: &str) -> Option<bool> {
    let fleet = call.fleet().ok()?;
    let selected = selected_name(call.api.query.get("fieldSelector"));
    let selected = selected.map(|name| match call.permission.scope {
        Scope::Member(_) => name,
        _ => super::merge::split_name(name, &fleet).0,
    });
    let name = resource.name.as_deref().or(selected);
    let namespace = resource.authorized_in();
    let subresource = resource.subresource.as_ref().filter(|_| !resource.has_proxy_prefix);
    let attributes = json!({
        "verb": verb, "group": resource.group, "version": resource.version,
        "resource": resource.plural, "subresource": subresource, "name": name, "namespace": namespace,
    });
    let target = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews".to_owned();
    // The member as it is now, since its identity mapping may have changed.
    let member = fleet.get(&member.name)?;
    let mut request = call.new_request(member, Method::POST, target, &JSON).ok()?;
    request.headers_mut().insert(header::CONTENT_TYPE, JSON);
    *request.body_mut() = json!({"spec": {"resourceAttributes": attributes}}).to_string().into();
    call.fetch_object(member, request).await.ok()?["status"]["allowed"].as_bool()
}
