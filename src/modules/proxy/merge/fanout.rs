//! Asking members in parallel, and deciding what their failures mean for the whole.

use std::sync::Arc;

use futures::future::join_all;
use http::StatusCode;
use tokio::time::timeout;

use super::version::Origin;
use crate::{
    api::OnMemberFailure,
    members::{Health, Member},
    modules::proxy::{
        audit::name_list,
        call::{Call, OTHER_VERSION, from_member},
        forward::no_answer,
    },
    net::kube_http::ApiError,
};

/// Beyond these, members that are left out share one warning.
const MAX_EXPLAINED: usize = 10;

pub struct Answer<T> {
    pub member: Arc<Member>,
    pub origin: Origin,
    pub value: T,
}

/// Both in the order in which the members were given.
pub struct Gathered<T> {
    pub answers: Vec<Answer<T>>,
    pub failures: Vec<(Arc<Member>, ApiError)>,
}

/// Runs `ask` within the member timeout, or fails at once if the member is known to be down.
pub async fn reach<T, F>(
    call: &Call,
    member: &Arc<Member>,
    ask: impl FnOnce(Origin) -> F,
) -> Result<Answer<T>, ApiError>
where
    F: Future<Output = Result<T, ApiError>>,
{
    // A person may take minutes to log in, and that is not the member being slow.
    member.backend.log_in().await?;
    let attempt = async {
        let origin = origin(member, member.backend.known_health().await)?;
        Ok(Answer { member: member.clone(), origin, value: ask(origin).await? })
    };
    let limit = call.proxy.config.member_timeout;
    timeout(limit, attempt).await.unwrap_or_else(|_| {
        member.backend.request_probe();
        Err(no_answer(limit))
    })
}

/// Which cluster a member is, if it is up.
pub fn origin(member: &Member, health: Health) -> Result<Origin, ApiError> {
    match health {
        Health::Ready { cluster_uid, .. } => {
            Ok(Origin::new(&member.name, cluster_uid.as_deref().unwrap_or(member.backend.server())))
        }
        Health::Down(failure) => Err(failure.into()),
        Health::Unknown => Err(ApiError::unavailable("it has not been probed yet")),
    }
}

pub async fn gather<T, F>(call: &Call, members: &[Arc<Member>], ask: impl Fn(Arc<Member>, Origin) -> F) -> Gathered<T>
where
    F: Future<Output = Result<T, ApiError>>,
{
    let ask = &ask;
    let outcomes =
        join_all(members.iter().map(|member| reach(call, member, move |origin| ask(member.clone(), origin)))).await;
    let mut gathered = Gathered { answers: Vec::new(), failures: Vec::new() };
    for (member, outcome) in members.iter().zip(outcomes) {
        match outcome {
            Ok(answer) => gathered.answers.push(answer),
            Err(error) => gathered.failures.push((member.clone(), error)),
        }
    }
    gathered
}

impl<T> Gathered<T> {
    /// The failures that make a reply partial. A member that lacks the resource has nothing to miss.
    pub fn left_out(&self) -> impl Iterator<Item = &(Arc<Member>, ApiError)> {
        self.failures.iter().filter(|(_, error)| error.code != StatusCode::NOT_FOUND)
    }

    /// Decides whether a reply can be made from the answers, and warns about what it will lack.
    pub fn settle(&self, call: &Call, policy: OnMemberFailure) -> Result<(), ApiError> {
        let left_out: Vec<_> = self.left_out().collect();
        call.notes.served_by(self.answers.iter().map(|answer| answer.member.name.as_str()));
        left_out.iter().for_each(|(member, _)| call.notes.left_out(&member.name));
        // Only starting over helps with a position that is gone or yet to come, so the caller has to be told.
        if let Some((member, error)) = left_out.iter().find(|(_, error)| is_about_version(error)) {
            return Err(from_member(member)(error.clone()));
        }
        if self.answers.is_empty() && !self.failures.is_empty() {
            let first = &left_out.first().copied().unwrap_or(&self.failures[0]).1;
            return Err(match left_out.iter().all(|(_, error)| error.code == first.code) {
                _ if left_out.is_empty() => first.clone(),
                _ if left_out.iter().all(|(_, error)| error.reason == OTHER_VERSION) => {
                    ApiError::not_found(explain(&left_out))
                }
                true if policy == OnMemberFailure::Warn || first.code.is_client_error() => {
                    ApiError { message: explain(&left_out), ..first.clone() }
                }
                _ => ApiError::unavailable(format!("no member could answer: {}", explain(&left_out))),
            });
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

pub fn incomplete(explanation: &str) -> ApiError {
    ApiError::unavailable(format!("this view answers only with all its members (onMemberFailure: Fail): {explanation}"))
}

pub fn is_about_version(error: &ApiError) -> bool {
    let causes = error.details.as_ref().and_then(|details| details["causes"].as_array());
    error.code == StatusCode::GONE
        || causes.is_some_and(|all| all.iter().any(|it| it["reason"] == "ResourceVersionTooLarge"))
}

pub fn explain(failures: &[&(Arc<Member>, ApiError)]) -> String {
    name_list(failures.iter().map(|(member, error)| from_member(member)(error.clone()).message), "; ")
}

pub fn warn_about(call: &Call, left_out: &[&(Arc<Member>, ApiError)]) {
    left_out.iter().for_each(|(member, _)| call.notes.left_out(&member.name));
    let (explained, others) = left_out.split_at(left_out.len().min(MAX_EXPLAINED));
    for (member, error) in explained {
        call.notes.warn(&format!(
            "member {} is left out: {}",
            member.name,
            crate::util::text::truncate(&error.message, 400)
        ));
    }
    if !others.is_empty() {
        let names = name_list(others.iter().map(|(member, _)| &member.name), ", ");
        call.notes.warn(&format!("{} more members are left out: {names}", others.len()));
    }
    metrics::counter!("flagship_proxy_members_left_out_total").increment(left_out.len() as u64);
}
