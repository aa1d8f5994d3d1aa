//! From a request to its reply: route, admit, dispatch, audit.

use std::sync::Arc;

use http::header;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use serde_json::json;

use super::{
    Proxy,
    access::Permission,
    audit::{Audit, name_list},
    call::{Call, Payload, RequestedUpgrade},
    forward::{self, forward},
    merge, reach, route,
    route::{API_SERVICE_PATH, GROUP, Scope},
    server::{ClientConnection, arrival_bytes},
};
use crate::{
    api::reach::REACH_PATH,
    net::{
        body::Metered,
        kube_http::{ApiError, ApiRequest, Body, Response, Verb, headers, reply},
        memory::{Class, Exhausted, Reservation},
    },
    util::text::truncate,
};

const MAX_WARNING_BYTES: usize = 1000;

/// Answers one request, and audits it.
pub async fn handle(
    proxy: Arc<Proxy>,
    connection: Arc<ClientConnection>,
    request: http::Request<Incoming>,
) -> Response {
    let mut audit = Audit::begin(&request, &connection.peer, &proxy.audit_sinks);
    let arrival_bytes = arrival_bytes(&request);
    let Ok(arrival) = connection.reserve_arrival(arrival_bytes) else { return refuse_arrival(audit) };
    let uri = request.uri().clone();
    let mut memory = RequestMemory { arrival_bytes, arrival };
    let mut response = answer(proxy, &connection, request, &mut memory, &mut audit).await.unwrap_or_else(|error| {
        // kubectl shows nothing of an error's body while it discovers.
        if starts_discovery(uri.path()) {
            audit.notes.warn(&truncate(&error.message, MAX_WARNING_BYTES));
        }
        audit.error = Some(error.message.clone());
        error.into_response()
    });
    for warning in audit.notes.take_warnings() {
        response.headers_mut().append(header::WARNING, warning);
    }
    audit.finish(response).map(|body| Metered::new(body, memory.arrival)).map(Body::new)
}

/// Whether `path` is one of those that kubectl asks for first, under whatever URL it was given.
fn starts_discovery(path: &str) -> bool {
    let on_members = route::split(path).ok().flatten().map(|(_, rest)| rest);
    let is_first = |path: &str| matches!(path.trim_end_matches('/'), "/api" | "/apis" | "/version");
    on_members.map_or_else(|| path.rfind('/').is_some_and(|last| is_first(&path[last..])), is_first)
}

/// The memory that a request takes by arriving. The connection pays for it until the caller is authorized.
struct RequestMemory {
    arrival_bytes: usize,
    arrival: Reservation,
}

/// The 429 for a request that there is no room even to look at. It has no body, which a client could leave unread.
fn refuse_arrival(mut audit: Audit) -> Response {
    metrics::counter!("flagship_memory_refusals_total").increment(1);
    let error = ApiError::from(Exhausted);
    let warning = headers::warning(&error.message);
    audit.error = Some(error.message.clone());
    let mut response = error.into_response().map(|_| Body::empty());
    response.headers_mut().insert(header::WARNING, warning);
    audit.finish(response)
}

async fn answer(
    proxy: Arc<Proxy>,
    connection: &ClientConnection,
    request: http::Request<Incoming>,
    memory: &mut RequestMemory,
    audit: &mut Audit,
) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let caller = proxy.access.authenticate(&connection.peer, &head.headers).await?;
    audit.caller = Some(caller.clone());

    let Some((scope, path)) = route::split(head.uri.path())? else { return answer_unscoped(head.uri.path()) };
    let api = ApiRequest::parse(&head.method, path, head.uri.query().unwrap_or_default())?;
    // Only a connection that can switch protocols has this extension.
    let on_upgrade = head.extensions.remove::<OnUpgrade>();
    let api = if on_upgrade.is_some() { api.with_upgrade(&head.headers) } else { api };
    let upgrade = api.upgrade.zip(on_upgrade).map(|(protocol, connection)| RequestedUpgrade { protocol, connection });
    audit.describe(&scope, &api);
    let permission = Permission::needed_for(scope, &api);
    // Before the admission, so that an expiry in between is not missed.
    let grants = proxy.grants_of(&caller);
    let asks_for_reach = permission.scope == Scope::Mine && api.verb == Verb::Get && api.path == REACH_PATH;
    if !asks_for_reach {
        audit.grants = name_list(proxy.admit(&caller, &permission).await?.iter().map(|grant| &grant.name), ",");
    }

    let account = connection.open_account(&caller, &proxy).await?;
    let mut arrival = account.try_reserve(Class::Arrival, memory.arrival_bytes)?;
    // The account keeps the bytes, since a call with its head may outlast its reply's body.
    memory.arrival = arrival.split(0);
    arrival.keep();

    let peer = connection.peer.clone();
    let (audit_id, notes) = (audit.id.clone(), audit.notes.clone());
    let call = Arc::new(Call { proxy, peer, caller, permission, grants, head, api, account, audit_id, notes });
    if asks_for_reach {
        return Box::pin(reach::answer(&call)).await;
    }
    let payload = Payload { body: audit.follow_write(&call, Body::new(body)).await?, upgrade };
    dispatch(call, payload).await
}

/// Relays an admitted call to its member, or has it merged.
async fn dispatch(call: Arc<Call>, payload: Payload) -> Result<Response, ApiError> {
    let Scope::Member(name) = &call.permission.scope else { return Box::pin(merge::answer(call, payload)).await };
    let member = call.fleet()?.get(name).cloned().ok_or_else(|| {
        ApiError::not_found(format!("there is no member {name:?}; `kubectl get memberclusters` on the hub lists them"))
    })?;
    let guard = &call.proxy.guard;
    guard.check(&call.permission.scope, &call.api)?;
    // A view of just this member makes these agree with the guard.
    if guard.is_set() && (call.api.is_self_review() || merge::is_discovery(&call.api)) {
        return Box::pin(merge::answer(call, payload)).await;
    }
    let target = match call.head.uri.query() {
        Some(query) => format!("{}?{query}", call.api.path),
        None => call.api.path.clone(),
    };
    call.charge(1, forward::memory(&call.api)).await?.keep();
    forward(&call, member, call.api.resource.as_ref(), target, payload).await
}

/// Answers a path outside every scope: what the hub's aggregation layer asks of an APIService, and health.
fn answer_unscoped(path: &str) -> Result<Response, ApiError> {
    let version = json!({"groupVersion": format!("{GROUP}/v1alpha1"), "version": "v1alpha1"});
    let group = json!({
        "kind": "APIGroup", "apiVersion": "v1", "name": GROUP, "versions": [version], "preferredVersion": version,
    });
    let document = match path.trim_end_matches('/') {
        "/healthz" | "/livez" | "/readyz" => return Ok(reply("text/plain", "ok")),
        "/apis/proxy.flagship.dev" => group,
        API_SERVICE_PATH => {
            let resource = |name: &str| {
                let verbs = ["create", "delete", "get", "patch", "update"];
                json!({"name": name, "singularName": "", "namespaced": false, "kind": "ProxyOptions", "verbs": verbs})
            };
            let resources = [resource("clusters/proxy"), resource("views/proxy"), resource("mine/proxy")];
            json!({
                "kind": "APIResourceList", "apiVersion": "v1", "groupVersion": version["groupVersion"],
                "resources": resources,
            })
        }
        _ => {
            return Err(ApiError::not_found(
                "this is flagship's proxy; end the server URL in /clusters/NAME, /clusters/*, /views/NAME or /mine",
            ));
        }
    };
    Ok(reply("application/json", document.to_string()))
}
