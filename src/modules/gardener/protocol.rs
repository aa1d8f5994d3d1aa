//! What Gardener asks of an Extension, and how it wants to be answered. No I/O happens here.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::keys::{GARDENER_OPERATION, GARDENER_TIMESTAMP},
    k8s::object::{Object, ObjectExt},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Create,
    Reconcile,
    Delete,
    Migrate,
    Restore,
}

pub enum Progress {
    Done,
    /// For something that a watch will announce.
    Waiting(String),
    Failed(String),
}

/// `None` if the Extension is to be left alone.
pub fn operation(extension: &Object) -> Option<Operation> {
    let last = |field| extension.text(&format!("/status/lastOperation/{field}")).to_owned();
    match (extension.annotation(GARDENER_OPERATION), last("type").as_str(), last("state") == "Succeeded") {
        (Some("migrate"), ..) => Some(Operation::Migrate),
        (Some("restore"), ..) if !extension.is_terminating() => Some(Operation::Restore),
        // It now belongs to another seed, which must not lose the registration because this one is cleaned up.
        (_, "Migrate", has_succeeded) => (!has_succeeded || extension.is_terminating()).then_some(Operation::Migrate),
        _ if extension.is_terminating() => Some(Operation::Delete),
        (Some("wait-for-state"), ..) => None,
        (_, "", _) | (_, "Create", false) => Some(Operation::Create),
        _ => Some(Operation::Reconcile),
    }
}

fn status(extension: &Object, operation: Operation, state: &str, description: &str) -> Value {
    let (now, progress) = (
        format!("{:.0}", Timestamp::now()),
        [("Processing", 1), ("Error", 50)].iter().find(|it| it.0 == state).map_or(100, |it| it.1),
    );
    json!({
        "observedGeneration": extension.metadata.generation,
        "lastOperation": {"type": format!("{operation:?}"), "state": state, "progress": progress, "description": description, "lastUpdateTime": now},
        "lastError": (state == "Error").then(|| json!({"description": description, "lastUpdateTime": now})),
    })
}

pub fn processing(extension: &Object, operation: Operation) -> Value {
    status(extension, operation, "Processing", "Working")
}

/// The status to write, if it would say anything new, and how long waiting may still go on before it is an error.
pub fn report(
    extension: &Object,
    operation: Operation,
    progress: &Progress,
    timeout: Duration,
) -> (Option<Value>, Option<Duration>) {
    let last = &extension.data["status"]["lastOperation"];
    let updated = last["lastUpdateTime"].as_str().and_then(|text| text.parse::<Timestamp>().ok()).unwrap_or_default();
    let (state, description) = match progress {
        Progress::Done => ("Succeeded", "The shoot's access and registrations are as they should be".to_owned()),
        Progress::Failed(problem) => ("Error", problem.clone()),
        Progress::Waiting(what) => {
            let left = Duration::try_from((updated + timeout).duration_since(Timestamp::now())).ok();
            let timed_out = format!("timed out after {timeout:?}, and still waiting for {what}");
            match last["state"].as_str() {
                Some("Processing") if left.is_some() => return (None, left),
                Some("Processing") => ("Error", timed_out),
                Some("Error") if last["description"].as_str().is_some_and(|it| it.starts_with("timed out")) => {
                    ("Error", timed_out)
                }
                _ => {
                    return (
                        Some(status(extension, operation, "Processing", &format!("Waiting for {what}"))),
                        Some(timeout),
                    );
                }
            }
        }
    };
    // Gardener's stamp has fractions of a second, and ours has none.
    let asked_at = extension
        .annotation(GARDENER_TIMESTAMP)
        .and_then(|text| text.parse::<Timestamp>().ok())
        .filter(|&at| at <= Timestamp::now());
    let is_current = last["state"] == state
        && last["description"] == description
        && extension.data["status"]["observedGeneration"] == json!(extension.metadata.generation)
        && asked_at.is_none_or(|at| at.as_second() <= updated.as_second())
        && (operation == Operation::Reconcile || last["type"] == format!("{operation:?}"));
    ((!is_current).then(|| status(extension, operation, state, &description)), None)
}
