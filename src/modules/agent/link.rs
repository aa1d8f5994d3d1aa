//! Staying connected, and what runs for as long as one link lasts.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::time::{Instant, timeout};
use tonic::Code;

use super::{
    Agent, STABLE_LINK,
    connect::{Caller, Credentials, Subscription},
    desired_state,
    live::LiveView,
    report::Reporter,
    tunnel,
};
use crate::{
    link::{argocd::Event, event_stream::EventStream, proto::eventstreamapi},
    runtime::health::Gate,
    util::{backoff::Backoff, config::Invalid, text::truncate},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the tunnel waits for Argo CD's objects, before it opens without them.
const PATIENCE_FOR_SYNC: Duration = Duration::from_secs(3);

/// Runs `work` if there is any, and otherwise waits for ever.
async fn if_any<T>(work: Option<impl Future<Output = T>>) -> T {
    match OptionFuture::from(work).await {
        Some(outcome) => outcome,
        None => pending().await,
    }
}

impl Agent {
    /// What the principal asks is answered from the stores, so it must not ask before they are whole.
    async fn until_able_to_sync(&self, report: impl Fn(&str)) {
        for &kind in self.kinds() {
            self.stores.of(kind).synced(&report).await;
        }
    }

    pub async fn stay_connected(&self, gate: &Gate) -> Infallible {
        if self.argocd().enabled {
            let patience = if self.config.tunnel.enabled { PATIENCE_FOR_SYNC } else { Duration::MAX };
            drop(timeout(patience, self.until_able_to_sync(|problem| gate.set(Some(problem.to_owned())))).await);
        }
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let connected = metrics::gauge!("flagship_agent_connected");
        let mut last_problem = String::new();
        loop {
            let ((link, outgoing), started) = (EventStream::new(None), Instant::now());
            let can_sync = self.argocd().enabled && self.stores.waiting_for(self.kinds()).is_none();
            let attempt = timeout(CONNECT_TIMEOUT, self.connect(can_sync, outgoing)).await;
            let problem = match attempt.unwrap_or_else(|_| Err(format!("no answer within {CONNECT_TIMEOUT:?}"))) {
                Ok((caller, subscription)) => {
                    tracing::info!(syncs = subscription.syncs, "connected to the principal");
                    last_problem.clear();
                    connected.set(1);
                    gate.open();
                    let becomes_able = (self.argocd().enabled && !can_sync).then(|| self.until_able_to_sync(|_| ()));
                    tokio::select! {
                        why = self.use_link(&link, &caller, subscription) => why,
                        () = if_any(becomes_able) => "connecting anew, to sync Argo CD's objects too".to_owned(),
                    }
                }
                Err(problem) => truncate(&problem, 512),
            };
            *self.reporter.lock() = None;
            connected.set(0);
            gate.set(Some(format!("the principal: {problem}")));
            if std::mem::replace(&mut last_problem, problem) != last_problem {
                tracing::warn!(problem = ?last_problem, "no link to the principal");
            }
            if started.elapsed() >= STABLE_LINK {
                backoff.reset();
            }
            backoff.sleep().await;
        }
    }

    async fn connect(
        &self,
        can_sync: bool,
        outgoing: impl futures::Stream<Item = eventstreamapi::Event> + Send + 'static,
    ) -> Result<(Caller, Subscription), String> {
        let mut credentials =
            Credentials::read(&self.config).map_err(|Invalid { key, problem }| format!("{key}: {problem}"))?;
        if let Some(identity) = &self.identity {
            identity.complete(&self.config, &mut credentials).await?;
        }
        let caller = Caller::connect(&self.config, &credentials).await?;
        match caller.subscribe(&self.config, can_sync, outgoing).await {
            Ok(subscription) => Ok((caller, subscription)),
            Err(status) => {
                self.identity.iter().filter(|_| status.code() == Code::Unauthenticated).for_each(|it| it.doubt());
                Err(status.message().to_owned())
            }
        }
    }

    /// Returns why the link ended.
    async fn use_link(&self, link: &EventStream, caller: &Caller, subscription: Subscription) -> String {
        let interval = self.config.principal.keepalive_interval;
        let lend = self.config.tunnel.enabled.then(|| tunnel::keep_open(caller, &self.cluster));
        let events = async {
            match subscription.syncs {
                true => self.sync(link, caller, subscription).await,
                false => link.receive(subscription.incoming, interval * 3, |_, _| Ok(())).await.to_string(),
            }
        };
        tokio::select! {
            why = events => why,
            why = if_any(self.identity.as_ref().map(|identity| identity.follow(caller))) => why,
            never = if_any(lend) => match never {},
            never = link.keep_alive(interval, Event::Ping) => match never {},
        }
    }

    async fn sync(&self, link: &EventStream, caller: &Caller, subscription: Subscription) -> String {
        // The principal is about to say everything again. What it leaves out, it no longer stands behind.
        self.wishes.lock().retain(|_, (wish, _)| wish.deletion.is_some());
        let reporter = Arc::new(Reporter::default());
        *self.reporter.lock() = Some(reporter.clone());
        self.introduce(&reporter);

        let Subscription { incoming, hub_namespace, name, .. } = subscription;
        let principal = desired_state::Principal { namespace: hub_namespace, calls_us: name };
        let (live, asked) = LiveView::new(self, link, caller, &principal);
        let note = |event, receipt: &mut _| match event {
            Event::Live(message) => live.note(*message),
            event => self.note(event, receipt, &principal, &reporter),
        };
        tokio::select! {
            why = link.receive(incoming, self.config.principal.keepalive_interval * 3, note) => why.to_string(),
            never = reporter.run(self, link) => match never {},
            never = live.run(asked) => match never {},
            never = link.send_until_acked(if self.is_managed() { Event::RequestList } else { Event::RequestResync }) => match never {},
        }
    }
}
