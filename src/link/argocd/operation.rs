//! Running each requested sync once.
//!
//! An Application's `operation` is a request that Argo CD removes when it has finished. On the hub it gets an id in its
//! `info`, which Argo CD carries into `status.operationState`. So a report says by itself whether it is about the
//! request that is pending, however late it comes, and no replica has to remember anything.

use serde_json::{Value, json};

use crate::{
    api::keys::{OPERATION_ID, OPERATION_REPORTED, STARTED_OPERATIONS},
    k8s::object::{Object, ObjectExt, set},
    link::unique_id,
};

/// How many ids of started operations an Application's annotation keeps.
const MAX_REMEMBERED_IDS: usize = 64;

fn info<'a>(operation: &'a Value, name: &str) -> Option<&'a str> {
    operation["info"].as_array()?.iter().find(|entry| entry["name"] == name)?["value"].as_str()
}

fn with_info(operation: &Value, name: &str, value: &str) -> Value {
    let others = operation["info"].as_array().into_iter().flatten().filter(|entry| entry["name"] != name);
    let mut operation = operation.clone();
    set(&mut operation, &["info"], others.cloned().chain([json!({"name": name, "value": value})]).collect::<Value>());
    operation
}

/// The id that the hub gave an operation.
pub fn id(operation: &Value) -> Option<&str> {
    info(operation, OPERATION_ID)
}

/// The state of the running or last operation.
pub fn state(app: &Object) -> &Value {
    &app.data["status"]["operationState"]
}

/// The operation that somebody has asked for on the hub.
pub fn requested(app: &Object) -> Option<&Value> {
    Some(&app.data["operation"])
        .filter(|operation| operation.is_object() && info(operation, OPERATION_REPORTED).is_none())
}

/// Whether `app` shows that the operation has begun on the member.
pub fn has_started(app: &Object, wanted: &str) -> bool {
    id(&state(app)["operation"]) == Some(wanted)
        || app.annotation(STARTED_OPERATIONS).is_some_and(|all| all.split(',').any(|id| id == wanted))
}

fn has_finished(app: &Object, wanted: &str) -> bool {
    id(&state(app)["operation"]) == Some(wanted)
        && matches!(state(app)["phase"].as_str(), Some("Succeeded" | "Failed" | "Error"))
}

/// Gives a request its id. A request is removed in the very write that shows it finished, so one that still has a
/// finished id was copied from the status, and is a new one.
pub fn stamp(app: &mut Object) {
    if let Some(operation) = requested(app)
        && id(operation).is_none_or(|id| has_finished(app, id))
    {
        let stamped = with_info(operation, OPERATION_ID, &unique_id());
        set(&mut app.data, &["operation"], stamped);
    }
}

/// Puts back the id of a request that has been written again without it, unless that request has finished meanwhile.
pub fn restore_id(app: &mut Object, earlier: &Value) {
    if let (Some(operation), Some(earlier_id)) = (requested(app), id(earlier))
        && id(operation).is_none()
        && !has_finished(app, earlier_id)
        && with_info(operation, OPERATION_ID, earlier_id) == *earlier
    {
        set(&mut app.data, &["operation"], earlier.clone());
    }
}

/// Whether a user has terminated a request that the member has not started. Argo CD then marks the last operation,
/// which has finished, and no controller would ever end that.
pub fn is_terminated_before_start(app: &Object) -> bool {
    let is_pending = requested(app).and_then(id).is_some_and(|id| !has_started(app, id));
    is_pending && state(app)["phase"] == "Terminating" && state(app)["finishedAt"].is_string()
}

/// Ends a request on the hub that the member will not run, as Argo CD's controller ends an operation.
pub fn abandon(app: &mut Object, phase: &str, message: &str) {
    let mut operation = app.data["operation"].take();
    // With its id, it would count as started.
    if let Some(info) = operation.get_mut("info").and_then(Value::as_array_mut) {
        info.retain(|entry| entry["name"] != OPERATION_ID);
    }
    let now = format!("{:.0}", jiff::Timestamp::now());
    let state =
        json!({"operation": operation, "phase": phase, "message": message, "startedAt": now, "finishedAt": now});
    set(&mut app.data, &["operation"], Value::Null);
    set(&mut app.data, &["status", "operationState"], state);
}

/// Takes the status and operation from a member's report, without undoing a request that the report predates.
pub fn absorb(app: &mut Object, report: &Object) {
    stamp(app);
    let running = Some(&report.data["operation"])
        .filter(|operation| operation.is_object() && !id(operation).is_some_and(|id| has_finished(report, id)));
    // Stock agents keep no list of ids, and may skip from one operation's start to the next one's.
    let is_later = state(report)["startedAt"].as_str() > state(app)["startedAt"].as_str();
    let is_answered = |wanted: &str| {
        (has_started(report, wanted) || (has_started(app, wanted) && is_later)) && running.and_then(id) != Some(wanted)
    };
    if requested(app).and_then(id).is_none_or(is_answered) {
        set(&mut app.data, &["operation"], running.map(|operation| with_info(operation, OPERATION_REPORTED, "true")));
    }
    let is_being_terminated = state(app)["phase"] == "Terminating" && is_running(report, &state(app)["startedAt"]);
    set(&mut app.data, &["status"], report.data["status"].clone());
    if is_being_terminated {
        terminate(app);
    }
}

/// Whether the operation that began at `started_at` is still running.
pub fn is_running(app: &Object, started_at: &Value) -> bool {
    state(app)["phase"] == "Running" && state(app)["startedAt"] == *started_at
}

/// Asks Argo CD to stop the running operation.
pub fn terminate(app: &mut Object) {
    set(&mut app.data, &["status", "operationState", "phase"], "Terminating");
}

/// Starts an operation on a member, unless it has been started before. Returns false if it has to wait for another,
/// whose end would erase it.
pub fn start(app: &mut Object, operation: &Value) -> bool {
    if id(operation).is_some_and(|id| has_started(app, id)) {
        return true;
    }
    if app.data["operation"].is_object() {
        return app.data["operation"] == *operation;
    }
    let earlier = app.annotation(STARTED_OPERATIONS).unwrap_or_default().split_terminator(',');
    let started: Vec<&str> = earlier.chain(id(operation)).collect();
    let started = started[started.len().saturating_sub(MAX_REMEMBERED_IDS)..].join(",");
    app.set_annotation(STARTED_OPERATIONS, Some(&*started).filter(|ids| !ids.is_empty()));
    set(&mut app.data, &["operation"], operation.clone());
    // As Argo CD's API does. Its controller merges the new state into the old, whose `prune` would otherwise survive.
    set(&mut app.data, &["status", "operationState"], Value::Null);
    true
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::k8s::object::Key;

    #[test]
    fn a_request_copied_from_the_status_is_a_new_one() {
        let mut app = Key::new("n", "a").blank();
        let spent = with_info(&json!({"sync": {}}), OPERATION_ID, "1");
        app.data =
            json!({"operation": spent, "status": {"operationState": {"phase": "Succeeded", "operation": spent}}});
        stamp(&mut app);
        assert!(id(&app.data["operation"]).is_some_and(|id| id != "1"));
    }

    #[test]
    fn a_request_that_is_written_again_keeps_its_id_until_it_has_finished() {
        let request = json!({"sync": {}, "info": [{"name": "Reason", "value": "RollingSync"}]});
        let earlier = with_info(&request, OPERATION_ID, "1");
        let id_after = |request: &Value, phase: &str| {
            let status = json!({"operationState": {"phase": phase, "operation": earlier}});
            let mut app = Key::new("n", "a").blank().data(json!({"operation": request, "status": status}));
            restore_id(&mut app, &earlier);
            id(&app.data["operation"]).map(str::to_owned)
        };
        assert_eq!(id_after(&request, "Running").as_deref(), Some("1"));
        assert_eq!(
            [id_after(&request, "Succeeded"), id_after(&json!({"sync": {"prune": true}}), "Running")],
            [None, None]
        );
    }

    #[test]
    fn a_sync_inherits_nothing_from_the_last_one() {
        let mut app = Key::new("n", "a").blank();
        let last = json!({"phase": "Succeeded", "operation": {"sync": {"prune": true}}});
        app.data = json!({"status": {"operationState": last, "history": []}});
        assert!(start(&mut app, &json!({"sync": {}})));
        assert_eq!(app.data, json!({"operation": {"sync": {}}, "status": {"history": []}}));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        /// Requests are sent any number of times, and reports come late and in any order.
        #[test]
        fn every_request_runs_exactly_once(
            steps in prop::collection::vec((0..6u8, any::<prop::sample::Index>()), 0..60),
        ) {
            let mut hub = Key::new("n", "a").blank();
            let mut member = hub.clone();
            let mut requests = 0;
            let mut runs = Vec::new();
            let mut reports = vec![member.clone()];
            let settle = [3, 4, 2, 3, 4, 6].map(|step| (step, None));
            for (step, pick) in steps.into_iter().map(|(step, pick)| (step, Some(pick))).chain(settle) {
                let running = member.data["operation"].clone();
                match step {
                    0 if requested(&hub).is_none() => {
                        hub.data["operation"] = json!({"sync": {"revision": requests}});
                        requests += 1;
                    }
                    1 if running.is_null() => member.data["operation"] = json!({"initiatedBy": {"automated": true}}),
                    2 => {
                        stamp(&mut hub);
                        if let Some(operation) = requested(&hub) {
                            start(&mut member, operation);
                        }
                    }
                    3 if running.is_object() => {
                        member.data["status"] = json!({"operationState": {"phase": "Running", "operation": running}});
                    }
                    4 if running.is_object() => {
                        runs.extend(running["sync"]["revision"].as_u64());
                        let state = json!({"phase": "Succeeded", "operation": running});
                        member.data = json!({"status": {"operationState": state}});
                    }
                    5 => absorb(&mut hub, pick.unwrap().get(&reports)),
                    6 => absorb(&mut hub, &member),
                    _ => {}
                }
                reports.push(member.clone());
            }
            prop_assert_eq!(runs, (0..requests).collect::<Vec<_>>());
            prop_assert_eq!(&hub.data["operation"], &Value::Null);
        }
    }
}
