use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

/// The `Ready` condition. It keeps the transition time of `previous` while the status stays the same, so that an
/// unchanged state compares equal and is not written again.
pub fn ready_condition(
    previous: &[Condition],
    generation: Option<i64>,
    ready: bool,
    reason: &str,
    message: &str,
) -> Condition {
    let status = if ready { "True" } else { "False" };
    let unchanged = previous.iter().find(|condition| condition.type_ == "Ready" && condition.status == status);
    Condition {
        type_: "Ready".to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: message.to_owned(),
        observed_generation: generation,
        last_transition_time: unchanged
            .map_or_else(|| Time(jiff::Timestamp::now()), |condition| condition.last_transition_time.clone()),
    }
}
