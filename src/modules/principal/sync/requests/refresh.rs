//! One refresh on its way. It has no id, so whether a report is from before or after it has to be worked out.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    api::keys::ARGOCD_REFRESH,
    k8s::object::{Object, ObjectExt},
};

/// How long a refresh is waited for that the member is known to have, and one of which a stock agent says nothing.
const TIMEOUT: Duration = Duration::from_mins(3);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stock agent's report that may be older than the refresh is doubted.
const STALE_REPORT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Refresh {
    pub kind: String,
    pub acknowledged: CancellationToken,
    /// Whether the agent acknowledges after its write, and never reports an older state after that, as ours does.
    reports_in_order: bool,
    reconciled_before: Value,
    /// Whether a report has shown the request on the member.
    has_arrived: bool,
    started: Instant,
    /// Whether a report has shown its result.
    is_done: bool,
    deadline: Instant,
}

impl Refresh {
    pub fn new(app: &Object, kind: &str, reports_in_order: bool) -> Self {
        let started = Instant::now();
        Self {
            kind: kind.to_owned(),
            acknowledged: CancellationToken::new(),
            reports_in_order,
            reconciled_before: app.data["status"]["reconciledAt"].clone(),
            has_arrived: false,
            started,
            is_done: false,
            deadline: started + if reports_in_order { TIMEOUT } else { SILENCE_TIMEOUT },
        }
    }

    /// Takes in a report. It must see every one, in the order of arrival.
    pub fn observe(&mut self, report: &Object) {
        let reconciled = &report.data["status"]["reconciledAt"];
        let is_acknowledged = self.acknowledged.is_cancelled();
        if report.annotation(ARGOCD_REFRESH).is_some() {
            self.has_arrived = true;
            self.deadline = self.started + TIMEOUT;
        } else if self.has_arrived
            || (is_acknowledged && (self.reports_in_order || *reconciled != self.reconciled_before))
        {
            self.is_done = true;
        } else if !self.reports_in_order {
            // It may overtake the acknowledgement, and `reconciledAt` stays after a spec error or within one second.
            self.reconciled_before = reconciled.clone();
            self.deadline = self.deadline.min(Instant::now() + STALE_REPORT_TIMEOUT);
        }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn has_expired(&self) -> bool {
        self.time_left().is_zero()
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

#[tokio::test(start_paused = true)]
async fn every_refresh_ends_and_sooner_the_more_the_reports_show() {
    let report = |reconciled: u8, is_pending: bool| {
        let status = serde_json::json!({"status": {"reconciledAt": reconciled}});
        let mut app = crate::k8s::object::Key::new("n", "a").blank().data(status);
        app.set_annotation(ARGOCD_REFRESH, is_pending.then_some("normal"));
        app
    };
    let seconds_left = |is_ours: bool, is_acknowledged: bool, reports: &[(u8, bool)]| {
        let mut refresh = Refresh::new(&report(1, true), "normal", is_ours);
        if is_acknowledged {
            refresh.acknowledged.cancel();
        }
        for &(reconciled, is_pending) in reports {
            refresh.observe(&report(reconciled, is_pending));
        }
        if refresh.is_done() { 0 } else { refresh.time_left().as_secs() }
    };
    assert_eq!([true, false].map(|is_ours| seconds_left(is_ours, true, &[])), [180, 30]);
    assert_eq!([true, false].map(|is_ours| seconds_left(is_ours, true, &[(1, false)])), [0, 5]);
    assert_eq!([true, false].map(|is_ours| seconds_left(is_ours, false, &[(2, false)])), [180, 5]);
    assert_eq!(seconds_left(false, true, &[(2, false)]), 0);
    assert_eq!(seconds_left(false, true, &[(1, false), (1, true)]), 180);
    assert_eq!(seconds_left(false, true, &[(1, true), (1, false)]), 0);
}
