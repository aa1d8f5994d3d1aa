//! What `/healthz` and `/readyz` report.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

/// The state of every task, and the gates that readiness waits for.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    tasks: BTreeMap<&'static str, TaskState>,
    gates: BTreeMap<&'static str, GateState>,
    checks: Vec<Check>,
    draining: bool,
}

/// Says what is wrong, if anything, with something that neither a restart nor another replica would put right.
type Check = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// How one supervised task has fared.
#[derive(Clone, Default)]
pub struct TaskState {
    pub running: bool,
    pub failures: u64,
    pub last_failure: String,
}

struct GateState {
    task: &'static str,
    waiting_for: Option<String>,
}

/// A named condition for readiness. It is opened explicitly, and closes again when its task fails.
#[derive(Clone)]
pub struct Gate {
    health: Health,
    name: &'static str,
}

impl Gate {
    pub fn open(&self) {
        self.set(None);
    }

    /// Closes the gate with what it waits for, or opens it.
    pub fn set(&self, waiting_for: Option<String>) {
        self.health.0.lock().gates.entry(self.name).and_modify(|gate| gate.waiting_for = waiting_for);
    }
}

impl Health {
    /// Adds a closed gate that belongs to `task`.
    pub fn gate(&self, task: &'static str, name: &'static str) -> Gate {
        self.0.lock().gates.insert(name, GateState { task, waiting_for: Some("starting".to_owned()) });
        Gate { health: self.clone(), name }
    }

    /// What each closed gate is waiting for. Empty when the replica is ready.
    pub fn waiting_for(&self) -> Vec<String> {
        let state = self.0.lock();
        let closed =
            state.gates.iter().filter_map(|(name, gate)| Some(format!("{name}: {}", gate.waiting_for.as_ref()?)));
        closed.chain(state.draining.then(|| "shutdown: open requests to drain".to_owned())).collect()
    }

    /// Adds a check, whose problem shows in `/healthz` and leaves the replica alive and ready.
    pub fn add_check(&self, check: impl Fn() -> Option<String> + Send + Sync + 'static) {
        self.0.lock().checks.push(Arc::new(check));
    }

    /// The problems that the checks find.
    pub fn warnings(&self) -> Vec<String> {
        let checks = self.0.lock().checks.clone();
        checks.iter().filter_map(|check| check()).collect()
    }

    /// One line for each task.
    pub fn tasks(&self) -> String {
        let line =
            |(name, TaskState { running, failures, last_failure }): (&&str, &TaskState)| match (running, failures) {
                (true, 0) => format!("[+] {name} running\n"),
                (true, _) => format!("[+] {name} running (restarts: {failures}, last failure: {last_failure})\n"),
                (false, _) => format!("[-] {name} failed and is restarting: {last_failure}\n"),
            };
        self.0.lock().tasks.iter().map(line).collect()
    }

    /// Each task by its name.
    pub fn task_states(&self) -> BTreeMap<&'static str, TaskState> {
        self.0.lock().tasks.clone()
    }

    pub(super) fn task_started(&self, name: &'static str) {
        self.0.lock().tasks.entry(name).or_default().running = true;
        metrics::gauge!("flagship_module_up", "module" => name).set(1);
        metrics::counter!("flagship_module_restarts_total", "module" => name).increment(0);
    }

    pub(super) fn task_failed(&self, name: &'static str, problem: String) {
        let mut state = self.0.lock();
        for gate in state.gates.values_mut().filter(|gate| gate.task == name) {
            gate.waiting_for = Some(format!("{name} to restart after: {problem}"));
        }
        let task = state.tasks.entry(name).or_default();
        *task = TaskState { running: false, failures: task.failures + 1, last_failure: problem };
        metrics::gauge!("flagship_module_up", "module" => name).set(0);
        metrics::counter!("flagship_module_restarts_total", "module" => name).increment(1);
    }

    pub(super) fn set_draining(&self) {
        self.0.lock().draining = true;
    }
}
