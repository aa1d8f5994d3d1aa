//! Asking members in parallel, and deciding what their failures mean for the whole.

use std::{pin::pin, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{MAX_OPEN_LISTS, version::MemberOrigin};
use crate::{
    api::OnMemberFailure,
    members::Health,
    modules::proxy::{
        audit::name_list,
        call::{Call, from_member},
        forward::no_answer,
        slot::Slot,
        views::ViewMember,
    },
    net::{
        kube_http::{ApiError, StatusCause},
        memory::{Class, Exhausted, Reservation, WAIT_TIMEOUT},
    },
    util::text::truncate,
};

/// How many members that are left out get a warning of their own. The rest share one.
const MAX_EXPLAINED_MEMBERS: usize = 10;
const MAX_EXPLANATION_BYTES: usize = 400;
/// The pause after a 429 that names none, and the shortest.
const MIN_RETRY_AFTER: Duration = Duration::from_secs(1);
/// The memory of what is kept of one member's answer or failure.
const OUTCOME_BYTES: usize = 1 << 10;

/// What one member answered, and which cluster it was at the time.
pub struct MemberAnswer<T> {
    pub member: ViewMember,
    pub origin: MemberOrigin,
    pub value: T,
}

/// Why one member gave no answer.
pub struct MemberFailure {
    pub member: ViewMember,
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

/// Runs `ask` within the member timeout, or fails at once if the member is known to be down. It asks again if the
/// member says to and there is time, so `ask` must change nothing.
pub async fn ask_member<T, F>(
    call: &Call,
    member: &ViewMember,
    ask: impl Fn(MemberOrigin) -> F,
) -> Result<MemberAnswer<T>, ApiError>
where
    F: Future<Output = Result<T, ApiError>>,
{
    // A person may take minutes to log in, and that is not the member being slow.
    member.backend.log_in().await?;
    let limit = call.proxy.config.member_timeout;
    let started = Instant::now();
    let attempt = async {
        loop {
            let origin = origin(member, member.backend.known_health().await)?;
            let error = match ask(origin).await {
                Ok(value) => return Ok(MemberAnswer { member: member.clone(), origin, value }),
                Err(error) => error,
            };
            let pause = requested_pause(&error).filter(|&pause| started.elapsed() + pause < limit).ok_or(error)?;
            sleep(pause).await;
        }
    };
    let mut attempt = pin!(attempt);
    loop {
        let period_started = Instant::now();
        match timeout(limit, &mut attempt).await {
            Ok(outcome) => return outcome,
            // Nor is a reply that we have no memory to read.
            Err(_) if call.account.has_waited_since(period_started) => {
                if started.elapsed() >= WAIT_TIMEOUT {
                    return Err(Exhausted.into());
                }
            }
            Err(_) => {
                member.backend.request_probe();
                return Err(no_answer(limit));
            }
        }
    }
}

/// How long a member that is shedding load wants to be left alone.
pub fn requested_pause(error: &ApiError) -> Option<Duration> {
    let pause = match error.code {
        _ if error.is_exhausted() => return None,
        StatusCode::TOO_MANY_REQUESTS => error.retry_after().unwrap_or_default(),
        StatusCode::SERVICE_UNAVAILABLE => error.retry_after()?,
        _ => return None,
    };
    Some(pause.max(MIN_RETRY_AFTER))
}

/// The longest pause that any of these members has asked for.
pub fn retry_after(failures: &[&MemberFailure]) -> Option<Duration> {
    failures.iter().filter_map(|failure| requested_pause(&failure.error)).max()
}

/// Which cluster a member is, if it is up.
pub fn origin(member: &ViewMember, health: Health) -> Result<MemberOrigin, ApiError> {
    match health {
        Health::Ready { cluster_uid, .. } => {
            Ok(MemberOrigin::new(&member.id(), cluster_uid.as_deref().unwrap_or(member.backend.server())))
        }
        Health::Down(failure) => Err(failure.into()),
        Health::Unknown => Err(ApiError::unavailable("it has not been probed yet")),
    }
}

/// The memory to reserve for asking this many `members`, with a `slot` for each open reply.
pub fn gather_bytes(call: &Call, members: usize, slot: Slot) -> usize {
    members * OUTCOME_BYTES + members.min(MAX_OPEN_LISTS) * (slot.bytes() + call.copied_bytes())
}

/// Runs `ask` for all `members`, each through [`ask_member`]. The call has slots for [`MAX_OPEN_LISTS`] of them. More
/// are asked at once while there is memory to spare, so with more, `ask` must make do with [`Slot::SMALL`].
///
/// It fails only for lack of memory, which is no reason to leave a member out.
pub async fn gather<T, F>(
    call: &Call,
    members: &[ViewMember],
    ask: impl Fn(ViewMember, MemberOrigin) -> F,
) -> Result<Gathered<T>, ApiError>
where
    F: Future<Output = Result<T, ApiError>>,
{
    let ask = &ask;
    gather_with(call, members, |member| ask_member(call, member, move |origin| ask(member.clone(), origin))).await
}

/// Like [`gather`], for an `ask` that calls [`ask_member`] itself, and goes on after the member timeout.
pub async fn gather_with<'a, T, F>(
    call: &Call,
    members: &'a [ViewMember],
    ask: impl Fn(&'a ViewMember) -> F,
) -> Result<Gathered<T>, ApiError>
where
    F: Future<Output = Result<MemberAnswer<T>, ApiError>>,
{
    let (spare_slots, _memory) = reserve_spare_slots(call, members.len().saturating_sub(MAX_OPEN_LISTS)).unzip();
    let ask = &ask;
    let ask_at = |index: usize| async move {
        match ask(&members[index]).await {
            Err(error) if error.is_exhausted() => Err(error),
            outcome => Ok((index, outcome)),
        }
    };
    let width = MAX_OPEN_LISTS + spare_slots.unwrap_or(0);
    let mut outcomes: Vec<_> = stream::iter(0..members.len()).map(ask_at).buffer_unordered(width).try_collect().await?;
    outcomes.sort_unstable_by_key(|&(index, _)| index);

    let mut gathered = Gathered { answers: Vec::new(), failures: Vec::new() };
    for (index, outcome) in outcomes {
        match outcome {
            Ok(answer) => gathered.answers.push(answer),
            Err(error) => gathered.failures.push(MemberFailure { member: members[index].clone(), error }),
        }
    }
    Ok(gathered)
}

/// Reserves as many of the `wanted` small slots as there is room for, and says how many that is.
fn reserve_spare_slots(call: &Call, wanted: usize) -> Option<(usize, Reservation)> {
    let slot_bytes = Slot::SMALL.bytes() + call.copied_bytes();
    let mut counts = std::iter::successors(Some(wanted), |count| Some(count / 2)).take_while(|&count| count > 0);
    counts.find_map(|count| Some((count, call.account.try_reserve(Class::ReadAhead, count * slot_bytes).ok()?)))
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
        let has_position = !matches!(call.api.query.get("resourceVersion"), "" | "0");
        if let Some(failure) = left_out.iter().find(|failure| has_position && is_about_version(&failure.error)) {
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
            return Err(incomplete(&explain(&left_out)).with_retry_after(retry_after(&left_out)));
        }
        warn_about(call, &left_out);
        Ok(())
    }
}

/// The error for a request that no member answered, of which those in `left_out` could have the resource.
fn total_failure(left_out: &[&MemberFailure], policy: OnMemberFailure) -> ApiError {
    let errors = || left_out.iter().map(|failure| &failure.error);
    if errors().all(|error| error.cause == Some(StatusCause::OtherApiVersion)) {
        if policy == OnMemberFailure::Fail {
            return incomplete(&explain(left_out));
        }
        return ApiError::not_found(explain(left_out)).with_details(json!({"causes": [{"reason": "OtherVersion"}]}));
    }
    let unanimous = errors().next().filter(|first| errors().all(|error| error.code == first.code));
    let error = match unanimous {
        Some(first) if policy == OnMemberFailure::Warn || first.code.is_client_error() => {
            ApiError { message: explain(left_out), ..first.clone() }
        }
        _ => ApiError::unavailable(format!("no member could answer: {}", explain(left_out))),
    };
    error.with_retry_after(retry_after(left_out))
}

/// The 503 of a view that allows no member to be left out.
pub fn incomplete(explanation: &str) -> ApiError {
    ApiError::unavailable(format!(
        "with onMemberFailure: Fail, and for kubectl wait and rollout status, every member has to answer: {explanation}"
    ))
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
        call.notes.warn(&format!("member {member} is left out: {}", truncate(&error.message, MAX_EXPLANATION_BYTES)));
    }
    if !others.is_empty() {
        let names = name_list(others.iter().map(|failure| failure.member.to_string()), ", ");
        call.notes.warn(&format!("{} more members are left out: {names}", others.len()));
    }
    metrics::counter!("flagship_proxy_members_left_out_total").increment(left_out.len() as u64);
}
