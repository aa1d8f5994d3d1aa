//! Requests about one object: find the member that has it, and pass the request on.

use bytes::Bytes;
use http::{Method, header};
use tokio::time::timeout;

use super::{
    Merge,
    document::{Document, MAX_BODY_BYTES},
    fanout::MemberAnswer,
    list::ListWriter,
    owner::{find_owner, metadata, needs_a_member},
    reader::ListReader,
    references,
    tools::helm_refusal,
    version::{MemberOrigin, MergedVersion},
    writes,
    writes::Destination,
};
use crate::{
    modules::proxy::{
        call::{Payload, exchange, from_member, read_reply},
        forward::{REQUEST_TIMEOUT, forward, no_answer},
        json::{Cursor, MAX_OBJECT_BYTES, Splice, Stamp},
        views::ViewMember,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, MAX_STATUS_TREE_BYTES, Query, Response, Verb, accept::JsonAccept, headers},
        memory::Allowance,
    },
    util::tree::parse_json,
};

const HELM_RELEASE_PREFIX: &str = "sh.helm.release.v1.";

/// Answers a request that goes to exactly one member.
pub async fn answer(mut merge: Merge, payload: Payload) -> Result<Response, ApiError> {
    if merge.call.api.is_long_running() {
        let member = find_owner(&merge).await?.member;
        let resource = &merge.address.resource;
        let query = merge.call.head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        return forward(&merge.call, member.member, Some(resource), resource.path() + &query, payload).await;
    }

    let accept = merge.accept()?;
    let (document, allowance) = Document::read(&merge.call, payload.body, MAX_BODY_BYTES).await?;
    if merge.address.resource.name.is_none() {
        take_member_from_body(&mut merge, &document)?;
    }
    let MemberAnswer { member, origin, .. } = find_owner(&merge).await?;
    merge.call.notes.served_by([member.name.as_str()]);
    let relay = async {
        let response = send(&merge, &member, origin, &accept, document, allowance).await?;
        let code = response.status();
        rewrite_reply(&merge, &member, &accept, response).await.map_err(|error| {
            // Clients repeat a request after a 429.
            if error.is_exhausted() && merge.call.api.verb != Verb::Get {
                ApiError::unavailable(format!("the member answered {code}, but its reply was lost: {error}"))
            } else {
                error
            }
        })
    };
    timeout(REQUEST_TIMEOUT, relay).await.unwrap_or_else(|_| Err(from_member(&member)(no_answer(REQUEST_TIMEOUT))))
}

/// Narrows a request that names no object to the member that its body names.
fn take_member_from_body(merge: &mut Merge, document: &Document) -> Result<(), ApiError> {
    let Merge { address, view, call, .. } = merge;
    if call.api.verb == Verb::Create {
        let name = document.get(&writes::NAME)?;
        address.has_qualified_name = address.take_member(&name, &view.fleet)?.1;
        // An Event belongs where its subject is.
        for subject in references::event_subject(&address.resource) {
            address.take_member(&document.get(subject)?, &view.fleet)?;
        }
        // Programs that embed Helm go by other names.
        if name.starts_with(HELM_RELEASE_PREFIX) {
            return Err(helm_refusal(address.member.as_deref()));
        }
    }
    match (&address.member, call.api.verb) {
        (Some(_), _) => Ok(()),
        (None, Verb::DeleteCollection) => Err(needs_a_member(merge, "delete a collection")),
        (None, verb) => Err(needs_a_member(merge, verb.as_str())),
    }
}

/// Sends the request to `member`, with native names and versions.
async fn send(
    merge: &Merge,
    member: &ViewMember,
    origin: MemberOrigin,
    accept: &JsonAccept,
    mut document: Document,
    mut allowance: Allowance,
) -> Result<Response, ApiError> {
    let call = &merge.call;
    let resource = &merge.address.resource;
    let destination = Destination { member: &member.name, origin, resource, fleet: &merge.view.fleet };
    destination.translate(call.api.verb, &mut document)?;
    if writes::assumes_annotations(&document)
        && let Ok(current) = metadata(merge, member).await
        && Cursor::new(&current).find(&["metadata", "annotations"])?.is_none()
    {
        writes::create_annotations_first(&mut document);
    }

    let mut query: Query = merge.address.query_for(&member.name);
    if MergedVersion::is_ours(query.get("resourceVersion")) {
        // On a read it means "no older than", which the latest version always is.
        let native = if call.api.verb == Verb::Get {
            String::new()
        } else {
            destination.native_version(query.get("resourceVersion"))?
        };
        query.set("resourceVersion", &native);
    }
    let body = document.to_bytes();
    drop(document);
    allowance.shrink_to(body.len());
    let body = guarded(body, allowance).into();
    let mut request = call.forwarded_request(member, format!("{}{query}", resource.path()), body)?;
    if call.api.method == Method::HEAD {
        *request.method_mut() = Method::GET;
    }
    request.headers_mut().insert(header::ACCEPT, accept.header.clone());
    headers::remove_if(request.headers_mut(), |name| {
        matches!(name, "accept-encoding" | "content-length" | "if-none-match")
    });
    exchange(member, request).await.map_err(from_member(member))
}

/// Makes the member's reply look like the view's, with the name as it was asked.
async fn rewrite_reply(
    merge: &Merge,
    member: &ViewMember,
    accept: &JsonAccept,
    response: Response,
) -> Result<Response, ApiError> {
    let (mut head, body) = response.into_parts();
    let mut allowance = Allowance::new(&merge.call.account, 0);
    let body = read_reply(body, MAX_OBJECT_BYTES, &mut allowance, 0).await.map_err(from_member(member))?;
    let has_qualified_name = merge.address.has_qualified_name;
    // What a nameless request returns is named as it would be in a list.
    let mut stamp = merge.stamp();
    if merge.address.resource.name.is_some() {
        stamp.keeps_name = !has_qualified_name;
        stamp.qualifies_namespace = merge.address.has_qualified_namespace || merge.tool.looks_for_pods();
    }
    let text = |key| Cursor::new(&body).find_text(&[key]).unwrap_or_default();

    let rewritten = async {
        Ok(match (text("apiVersion").as_str(), text("kind").as_str()) {
            ("v1", "Status") if has_qualified_name => qualify_status(&body, &member.name),
            ("v1", "Status") => body.clone(),
            _ if !head.status.is_success() => return Err(ApiError::from_status(head.status, serde_json::Value::Null)),
            (version, kind)
                if (version.starts_with("meta.k8s.io/") && kind == "Table")
                    || merge.call.api.verb == Verb::DeleteCollection =>
            {
                as_list(member, accept, stamp, body.clone(), &mut allowance).await?
            }
            _ => {
                let mut out = Vec::with_capacity(body.len() + 128);
                let mut json = Splice::new(&body, &mut out);
                Stamp { member: &member.name, adds_label: false, ..stamp }.object(&mut json)?;
                json.finish();
                out.into()
            }
        })
    };
    let rewritten: Bytes = rewritten.await.map_err(from_member(member))?;
    headers::remove_hop_by_hop(&mut head.headers);
    headers::remove_if(&mut head.headers, |name| matches!(name, "content-length" | "content-encoding" | "etag"));
    drop(body);
    allowance.shrink_to(rewritten.len());
    Ok(Response::from_parts(head, guarded(rewritten, allowance).into()))
}

async fn as_list(
    member: &ViewMember,
    accept: &JsonAccept,
    stamp: Stamp<'static>,
    body: Bytes,
    allowance: &mut Allowance,
) -> Result<Bytes, ApiError> {
    let length = body.len();
    let reader = ListReader::open(Response::new(body.into()), Allowance::new(allowance.account(), 0)).await?;
    let mut writer = ListWriter::new(&accept.form, [reader.envelope()]);
    let mut out = writer.head().to_vec();
    let mut part = writer.part(member.clone(), reader, stamp);
    while let (1.., items) = part.read(u64::MAX).await? {
        if out.len() + items.len() > 2 * MAX_OBJECT_BYTES {
            return Err(ApiError::bad_gateway("its reply has too many items"));
        }
        allowance.cover(length + out.len() + items.len()).await?;
        out.extend_from_slice(&writer.items(items));
    }
    writer.learn(&part.reader.envelope().type_meta);
    out.extend_from_slice(&writer.tail(part.reader.version(), None, None));
    Ok(out.into())
}

fn qualify_status(body: &Bytes, member: &str) -> Bytes {
    let Ok(mut status) = parse_json::<serde_json::Value>(body, MAX_STATUS_TREE_BYTES) else { return body.clone() };
    if let Some(name) = status["details"]["name"].as_str().map(str::to_owned) {
        status["details"]["name"] = format!("{name}@{member}").into();
        if let Some(message) = status["message"].as_str() {
            status["message"] = message.replacen(&format!("\"{name}\""), &format!("\"{name}@{member}\""), 1).into();
        }
    }
    status.to_string().into()
}
