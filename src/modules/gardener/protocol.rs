//! What Gardener asks of an Extension, and how it wants to be answered. No I/O happens here.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use strum::{Display, EnumString};

use crate::{
    api::keys::{GARDENER_OPERATION, GARDENER_TIMESTAMP},
    k8s::{
        error::CallError,
        object::{Object, ObjectExt},
    },
};

/// The start of the description of a wait that has become an error. Nothing else in a status records that.
const TIMED_OUT: &str = "timed out";

/// The values of `status.lastOperation.type`.
#[derive(Clone, Copy, Debug, Display, EnumString, PartialEq)]
pub enum Operation {
    Create,
    Reconcile,
    Delete,
    Migrate,
    Restore,
}

/// The values of `status.lastOperation.state` that an extension writes.
#[derive(Clone, Copy, Display, EnumString, PartialEq)]
enum OperationState {
    Processing,
    Succeeded,
    Error,
}

/// The values of the annotation by which Gardener asks for an operation.
#[derive(Clone, Copy, EnumString, PartialEq)]
#[strum(serialize_all = "kebab-case")]
enum RequestedOperation {
    Reconcile,
    Migrate,
    Restore,
    WaitForState,
}

/// How a shoot leaves this seed.
#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    Migration,
    Deletion,
    ForcedDeletion,
}

/// How far one reconcile has brought an operation.
pub enum OperationOutcome {
    Done,
    /// As far as Gardener is concerned it is done, and what is described follows by itself.
    DoneBut(String),
    /// It waits for the thing described, which a watch will announce.
    Waiting(String),
    /// Only a change to the shoot can help.
    Misconfigured(String),
    Failed(CallError),
}

impl OperationOutcome {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Done | Self::DoneBut(_))
    }

    /// Gardener's code for an error that is a person's to mend. It stops retrying a flow at the first of these.
    fn error_code(&self) -> Option<&'static str> {
        match self {
            Self::Misconfigured(_) => Some("ERR_CONFIGURATION_PROBLEM"),
            Self::Failed(error) if matches!(error.root(), CallError::Refused(_)) => {
                Some("ERR_RETRYABLE_CONFIGURATION_PROBLEM")
            }
            _ => None,
        }
    }
}

/// What to tell Gardener about an outcome.
pub struct StatusReport {
    /// The status to write, if it would say anything new.
    pub status: Option<Value>,
    /// How long waiting may still go on before it is an error.
    pub time_left: Option<Duration>,
}

/// An Extension's `status.lastOperation`.
struct LastOperation<'a> {
    operation: Option<Operation>,
    state: Option<OperationState>,
    description: &'a str,
    updated: Timestamp,
}

impl<'a> LastOperation<'a> {
    fn of(extension: &'a Object) -> Self {
        Self {
            operation: extension.text("/status/lastOperation/type").parse().ok(),
            state: extension.text("/status/lastOperation/state").parse().ok(),
            description: extension.text("/status/lastOperation/description"),
            updated: extension.text("/status/lastOperation/lastUpdateTime").parse().unwrap_or_default(),
        }
    }
}

fn requested(extension: &Object) -> Option<RequestedOperation> {
    extension.annotation(GARDENER_OPERATION)?.parse().ok()
}

pub fn asks_to_reconcile(extension: &Object) -> bool {
    requested(extension) == Some(RequestedOperation::Reconcile)
}

pub fn is_processing(extension: &Object) -> bool {
    LastOperation::of(extension).state == Some(OperationState::Processing)
}

/// The operation that is due. `None` if the Extension is to be left alone.
pub fn operation(extension: &Object) -> Option<Operation> {
    let last = LastOperation::of(extension);
    let has_succeeded = last.state == Some(OperationState::Succeeded);
    match (requested(extension), last.operation) {
        (Some(RequestedOperation::Migrate), _) => Some(Operation::Migrate),
        (Some(RequestedOperation::Restore), _) if !extension.is_terminating() => Some(Operation::Restore),
        // It now belongs to another seed, which must not lose the registration because this one is cleaned up.
        (_, Some(Operation::Migrate)) => (!has_succeeded || extension.is_terminating()).then_some(Operation::Migrate),
        _ if extension.is_terminating() => Some(Operation::Delete),
        (Some(RequestedOperation::WaitForState), _) => None,
        (_, None) => Some(Operation::Create),
        (_, Some(Operation::Create)) if !has_succeeded => Some(Operation::Create),
        _ => Some(Operation::Reconcile),
    }
}

fn status(extension: &Object, operation: Operation, state: OperationState, description: &str) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let percent = match state {
        OperationState::Processing => 1,
        OperationState::Error => 50,
        OperationState::Succeeded => 100,
    };
    let error = (state == OperationState::Error)
        .then(|| json!({"description": description, "codes": null, "lastUpdateTime": now}));
    json!({
        "observedGeneration": extension.metadata.generation,
        "lastOperation": {
            "type": operation.to_string(),
            "state": state.to_string(),
            "progress": percent,
            "description": description,
            "lastUpdateTime": now,
        },
        "lastError": error,
    })
}

/// The status that says that work has begun.
pub fn processing(extension: &Object, operation: Operation) -> Value {
    status(extension, operation, OperationState::Processing, "Working")
}

/// The report of an outcome. Waiting is reported as an error once it has gone on for `timeout`.
pub fn report(extension: &Object, operation: Operation, outcome: &OperationOutcome, timeout: Duration) -> StatusReport {
    let last = LastOperation::of(extension);
    let (state, description) = match outcome {
        OperationOutcome::Done => {
            (OperationState::Succeeded, "The shoot's access and registrations are as they should be".to_owned())
        }
        OperationOutcome::DoneBut(rest) => (OperationState::Succeeded, format!("Done, but {rest}")),
        OperationOutcome::Misconfigured(problem) => (OperationState::Error, problem.clone()),
        OperationOutcome::Failed(error) => (OperationState::Error, error.to_string()),
        OperationOutcome::Waiting(what) => {
            let is_processing = last.state == Some(OperationState::Processing);
            let has_timed_out = last.state == Some(OperationState::Error) && last.description.starts_with(TIMED_OUT);
            if !is_processing && !has_timed_out {
                let waiting = status(extension, operation, OperationState::Processing, &format!("Waiting for {what}"));
                return StatusReport { status: Some(waiting), time_left: Some(timeout) };
            }
            // A time in the future counts as now.
            let elapsed = Duration::try_from(Timestamp::now().duration_since(last.updated)).unwrap_or_default();
            let time_left = timeout.checked_sub(elapsed);
            if is_processing && time_left.is_some() {
                return StatusReport { status: None, time_left };
            }
            (OperationState::Error, format!("{TIMED_OUT} after {timeout:?}, and still waiting for {what}"))
        }
    };
    let is_current = last.state == Some(state)
        && last.description == description
        && extension.data["status"]["observedGeneration"] == json!(extension.metadata.generation)
        // Gardener's stamp has fractions of a second, and ours has none.
        && asked_at(extension).is_none_or(|at| at.as_second() <= last.updated.as_second())
        && (operation == Operation::Reconcile || last.operation == Some(operation));
    let mut status = status(extension, operation, state, &description);
    if let Some(code) = outcome.error_code() {
        status["lastError"]["codes"] = json!([code]);
    }
    StatusReport { status: (!is_current).then_some(status), time_left: None }
}

/// When Gardener last asked for an operation, unless that is in the future.
fn asked_at(extension: &Object) -> Option<Timestamp> {
    extension.annotation(GARDENER_TIMESTAMP)?.parse().ok().filter(|&at| at <= Timestamp::now())
}
