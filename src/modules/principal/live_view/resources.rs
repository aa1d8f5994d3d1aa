//! Discovery, single objects, and their Events.

use std::sync::Arc;

use http::{Method, StatusCode, header};
use tokio::time::timeout;

use super::requests::{Answer, OpenRequests, REPLY_TIMEOUT};
use crate::{
    link::argocd::live::{METHODS, Message, PLAIN_SUBRESOURCES, ResourceRequest},
    net::{
        body::guarded,
        kube_http::{
            ApiError, ApiRequest, Body, BodyError, MAX_STATUS_TREE_BYTES, Request, Response, Verb, read_body_within,
            reply,
        },
        memory::{Account, Allowance},
    },
    util::tree::parse_json,
};

const MAX_BODY_BYTES: usize = 3 << 20;
/// How many times its size a body takes on its way to the agent: once as it came, and twice in base64.
const BODY_COPIES: usize = 4;

/// What an agent is asked, if this is a request that Argo CD makes.
fn translate(method: &Method, api: &ApiRequest, query: &str) -> Result<ResourceRequest, ApiError> {
    let mut request = ResourceRequest {
        method: METHODS.into_iter().find(|known| method == *known).ok_or_else(|| refused("that method"))?.to_owned(),
        params: Some(
            form_urlencoded::parse(query.as_bytes()).into_owned().filter(|(key, _)| key != "agentName").collect(),
        ),
        ..ResourceRequest::default()
    };
    let Some(resource) = api.resource.clone() else {
        let (group, version) = match api.path.trim_matches('/').split('/').collect::<Vec<_>>()[..] {
            _ if method != Method::GET => return Err(refused("that method")),
            ["apis"] => ("", ""),
            ["api", version] => ("", version),
            ["apis", group, version] => (group, version),
            _ => return Err(ApiError::bad_request("the live view serves no such path")),
        };
        return Ok(ResourceRequest { group: group.to_owned(), version: version.to_owned(), ..request });
    };
    request.subresource = resource.subresource.unwrap_or_default();
    match api.verb {
        _ if !PLAIN_SUBRESOURCES.contains(&&*request.subresource) || !resource.tail.is_empty() => {
            Err(refused("that subresource"))
        }
        Verb::Watch | Verb::DeleteCollection => Err(refused("that verb")),
        Verb::List if resource.plural != "events" => Err(refused("lists but of Events")),
        _ => Ok(ResourceRequest {
            group: resource.group,
            version: resource.version,
            resource: resource.plural,
            namespace: resource.namespace.unwrap_or_default(),
            name: resource.name.unwrap_or_default(),
            ..request
        }),
    }
}

fn refused(what: &str) -> ApiError {
    ApiError::forbidden(format!("the live view does not serve {what}; use the fleet's proxy for that"))
}

/// Reads a request's body, and leaves `memory` large enough to send it on.
async fn read_request_body(body: Body, memory: &mut Allowance) -> Result<Vec<u8>, ApiError> {
    let body = match timeout(REPLY_TIMEOUT, read_body_within(body, MAX_BODY_BYTES, memory, 0)).await {
        Ok(Ok(body)) => body,
        Ok(Err(BodyError::Exhausted(exhausted))) => return Err(exhausted.into()),
        Ok(Err(error)) => return Err(ApiError::too_large(error.to_string())),
        Err(_) => return Err(ApiError::timeout(format!("the request's body did not arrive within {REPLY_TIMEOUT:?}"))),
    };
    memory.cover(body.len() * BODY_COPIES).await?;
    Ok(body.into())
}

/// Has the agent make a request to its API server.
pub async fn ask(
    requests: &Arc<OpenRequests>,
    account: &Account,
    api: &ApiRequest,
    request: Request,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let mut asked = translate(&head.method, api, head.uri.query().unwrap_or_default())?;
    let mut body_memory = Allowance::new(account, 0);
    let body = read_request_body(body, &mut body_memory).await?;
    // Stock agents want options even where there are none.
    let body = if body.is_empty() && head.method == Method::DELETE { b"{}".to_vec() } else { body };
    asked.body = Some(k8s_openapi::ByteString(body)).filter(|body| !body.0.is_empty());
    if head.method == Method::PATCH
        && let Some(kind) = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok())
    {
        asked.params.get_or_insert_default().insert("content-type".to_owned(), kind.to_owned());
    }

    let mut request = requests.open(account)?;
    request.charge_message(body_memory);
    asked.uuid = request.uuid().to_owned();
    let pick = |answer| if let Answer::Resource(reply) = answer { Some(reply) } else { None };
    let (answer, memory) = match request.ask(Message::Resource(asked), pick).await {
        // Clients would repeat it after a 429.
        Err(error) if error.is_exhausted() && head.method != Method::GET => {
            return Err(ApiError::unavailable(format!("the write was sent, but its answer was dropped: {error}")));
        }
        answered => answered?,
    };
    match StatusCode::from_u16(answer.status).unwrap_or(StatusCode::BAD_GATEWAY) {
        code if code.is_success() => Ok(reply("application/json", guarded(answer.resource, memory))),
        code => {
            let status = parse_json(answer.resource.as_bytes(), MAX_STATUS_TREE_BYTES);
            Err(ApiError::from_status(code, status.unwrap_or_default()))
        }
    }
}

#[test]
fn only_what_argo_cd_asks_is_passed_on() {
    let code = |method: &str, target: &str| {
        let method = method.parse().unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        translate(&method, &ApiRequest::parse(&method, path, query).unwrap(), query)
            .map_or_else(|error| error.code.as_u16(), |_| 200)
    };
    for (method, target, expected) in [
        ("GET", "/apis/apps/v1", 200),
        ("GET", "/api/v1/namespaces/a/events?fieldSelector=x", 200),
        ("PATCH", "/apis/apps/v1/namespaces/a/deployments/b/scale", 200),
        ("GET", "/metrics", 400),
        ("GET", "/api/v1/secrets", 403),
        ("GET", "/api/v1/events?watch=1", 403),
        ("PUT", "/api/v1/namespaces/a/pods/b", 403),
        ("GET", "/api/v1/nodes/a/proxy/logs", 403),
        ("POST", "/api/v1/namespaces/a/serviceaccounts/b/token", 403),
    ] {
        assert_eq!(code(method, target), expected, "{method} {target}");
    }
}
