//! Asking members in parallel, and deciding what their failures mean for the whole.

use std::sync::Arc;

use futures::future::join_all;
use http::StatusCode;
use tokio::time::timeout;

use super::version::MemberOrigin;
use crate::{
    api::OnMemberFailure,
    members::{Health, Member},
    modules::proxy::{
        audit::name_list,
        call::{Call, from_member},
        forward::no_answer,
    },
    net::kube_http::{ApiError, StatusCause},
    util::text::truncate,
};

/// How many members that are left out get a warning of their own. The rest share one.
const MAX_EXPLAINED_MEMBERS: usize = 10;
const MAX_EXPLANATION_BYTES: usize = 400;

/// What one member answered, and which cluster it was at the time.
pub struct MemberAnswer<T> {
    pub member: Arc<Member>,
    pub origin: MemberOrigin,
    pub value: T,
}

/// Why one member gave no answer.
pub struct MemberFailure {
    pub member: Arc<Member>,
    pub error: ApiError,
}

impl MemberFailure {
    /// The error, with the member's name before its message.
    fn named_error(&self) -> ApiError {
        from_member(&self.member)(self.error.clone())
    }
}

/// The outcomes of asking several members, each list in the order in which they were given.
pub struct Gathered<T> {
    pub answers: Vec<MemberAnswer<T>>,
    pub failures: Vec<MemberFailure>,
}

/// Runs `ask` within the member timeout, or fails at once if the member is known to be down.
pub async fn ask_member<T, F>(
    call: &Call,
    member: &Arc<Member>,
    ask: impl FnOnce(MemberOrigin) -> F,
) -> Result<MemberAnswer<T>, ApiError>
where
    F: Future<Output = Result<T, ApiError>>,
{
    // A person may take minutes to log in, and that is not the member being slow.
    member.backend.log_in().await?;
    let attempt = async {
        let origin = origin(member, member.backend.known_health().await)?;
        Ok(MemberAnswer { member: member.clone(), origin, value: ask(origin).await? })
    };
    let limit = call.proxy.config.member_timeout;
    timeout(limit, attempt).await.unwrap_or_else(|_| {
        member.backend.request_probe();
        Err(no_answer(limit))
    })
}

/// Which cluster a member is, if it is up.
pub fn origin(member: &Member, health: Health) -> Result<MemberOrigin, ApiError> {
    match health {
        Health::Ready { cluster_uid, .. } => {
            Ok(MemberOrigin::new(&member.name, cluster_uid.as_deref().unwrap_or(member.backend.server())))
        }
        Health::Down(failure) => Err(failure.into()),
        Health::Unknown => Err(ApiError::unavailable("it has not been probed yet")),
    }
}

/// Runs `ask` for all `members` at once, each through [`ask_member`].
pub async fn gather<T, F>(
    call: &Call,
    members: &[Arc<Member>],
    ask: impl Fn(Arc<Member>, MemberOrigin) -> F,
) -> Gathered<T>
where
    F: Future<Output = Result<T, ApiError>>,
{
    let ask = &ask;
    let outcomes =
        join_all(members.iter().map(|member| ask_member(call, member, move |origin| ask(member.clone(), origin))))
            .await;
    let mut gathered = Gathered { answers: Vec::new(), failures: Vec::new() };
    for (member, outcome) in members.iter().zip(outcomes) {
        match outcome {
            Ok(answer) => gathered.answers.push(answer),
            Err(error) => gathered.failures.push(MemberFailure { member: member.clone(), error }),
        }
    }
    gathered
}

impl<T> Gathered<T> {
    /// The failures that make a reply partial. A member that lacks the resource has nothing to miss.
    pub fn left_out(&self) -> impl Iterator<Item = &MemberFailure> {
        self.failures.iter().filter(|failure| failure.error.code != StatusCode::NOT_FOUND)
    }

    /// Decides whether a reply can be made from the answers, and warns about what it will lack.
    pub fn enforce_policy(&self, call: &Call, policy: OnMemberFailure) -> Result<(), ApiError> {
        let left_out: Vec<_> = self.left_out().collect();
        call.notes.served_by(self.answers.iter().map(|answer| answer.member.name.as_str()));
        for failure in &left_out {
            call.notes.left_out(&failure.member.name);
        }
        // Only starting over helps with a position that is gone or yet to come, so the caller has to be told.
        if let Some(failure) = left_out.iter().find(|failure| is_about_version(&failure.error)) {
            return Err(failure.named_error());
        }
        if self.answers.is_empty()
            && let Some(first) = self.failures.first()
        {
            return Err(if left_out.is_empty() { first.error.clone() } else { total_failure(&left_out, policy) });
        }
        self.allow_partial(call, policy)
    }

    /// Warns about the members that are left out, or fails if the view allows none to be.
    pub fn allow_partial(&self, call: &Call, policy: OnMemberFailure) -> Result<(), ApiError> {
        let left_out: Vec<_> = self.left_out().collect();
        if policy == OnMemberFailure::Fail && !left_out.is_empty() {
            return Err(incomplete(&explain(&left_out)));
        }
        warn_about(call, &left_out);
        Ok(())
    }
}

/// The error for a request that no member answered, of which those in `left_out` could have the resource.
fn total_failure(left_out: &[&MemberFailure], policy: OnMemberFailure) -> ApiError {
    let errors = || left_out.iter().map(|failure| &failure.error);
    if errors().all(|error| error.cause == Some(StatusCause::OtherApiVersion)) {
        return ApiError::not_found(explain(left_out));
    }
    let unanimous = errors().next().filter(|first| errors().all(|error| error.code == first.code));
    match unanimous {
        Some(first) if policy == OnMemberFailure::Warn || first.code.is_client_error() => {
            ApiError { message: explain(left_out), ..first.clone() }
        }
        _ => ApiError::unavailable(format!("no member could answer: {}", explain(left_out))),
    }
}

/// The 503 of a view that allows no member to be left out.
pub fn incomplete(explanation: &str) -> ApiError {
    ApiError::unavailable(format!("this view answers only with all its members (onMemberFailure: Fail): {explanation}"))
}

/// Whether the resourceVersion that was asked for is gone, or yet to come.
pub fn is_about_version(error: &ApiError) -> bool {
    error.code == StatusCode::GONE || error.cause == Some(StatusCause::ResourceVersionTooLarge)
}

/// The failures in one line, each with its member's name.
pub fn explain(failures: &[&MemberFailure]) -> String {
    name_list(failures.iter().map(|failure| failure.named_error().message), "; ")
}

/// Names the members that are left out in warnings and in the audit log, and counts them.
pub fn warn_about(call: &Call, left_out: &[&MemberFailure]) {
    for failure in left_out {
        call.notes.left_out(&failure.member.name);
    }
    let (explained, others) = left_out.split_at(left_out.len().min(MAX_EXPLAINED_MEMBERS));
    for MemberFailure { member, error } in explained {
        call.notes.warn(&format!(
            "member {} is left out: {}",
            member.name,
            truncate(&error.message, MAX_EXPLANATION_BYTES)
        ));
    }
    if !others.is_empty() {
        let names = name_list(others.iter().map(|failure| &failure.member.name), ", ");
        call.notes.warn(&format!("{} more members are left out: {names}", others.len()));
    }
    metrics::counter!("flagship_proxy_members_left_out_total").increment(left_out.len() as u64);
}
