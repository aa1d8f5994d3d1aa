//! An agent that behaves as upstream's is described to, quirks and gaps included, on a real API server.
//!
//! It uses namespace mapping. It is written from a description of the protocol, so it is not proof that upstream's
//! binary works.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Client, Reply, argocd,
    grpc::{AuthRequest, Call, Event, Grpc, SUBSCRIBE, Text, UNAUTHENTICATED, UNAVAILABLE, claims},
    unique,
};

const SOURCE_UID: &str = "argocd.argoproj.io/source-uid";
const REFRESH: &str = "argocd.argoproj.io/refresh";
/// Longer than the principal waits for the first acknowledgement.
const SLOW_RESYNC: Duration = Duration::from_secs(11);
const KINDS: [(&str, &str); 4] =
    [("application", "Application"), ("appproject", "AppProject"), ("repository", "Repository"), ("gpgkey", "GPGKey")];

pub struct StockAgent {
    received: Arc<Mutex<Vec<String>>>,
    task: JoinSet<()>,
}

impl StockAgent {
    /// Its Argo CD lives in `login.namespace` of `cluster`.
    pub fn start(principal: Grpc, login: AuthRequest, cluster: Client) -> Self {
        Self::spawn(move || principal.clone(), login, cluster, None)
    }

    /// One that also has the habits which depend on timing, at random: it acknowledges after later events, loses syncs
    /// that it has acknowledged, and takes long to resync. It asks `principal` for each connection.
    pub fn start_erratic(principal: impl Fn() -> Grpc + Send + 'static, login: AuthRequest, cluster: Client) -> Self {
        Self::spawn(principal, login, cluster, Some(Rng::with_seed(1)))
    }

    fn spawn(
        principal: impl Fn() -> Grpc + Send + 'static,
        login: AuthRequest,
        cluster: Client,
        habits: Option<Rng>,
    ) -> Self {
        let (received, mut task) = (Arc::<Mutex<Vec<String>>>::default(), JoinSet::new());
        let state = State {
            login,
            cluster,
            received: received.clone(),
            name: String::new(),
            seen: None,
            outbox: BTreeMap::new(),
            written: HashMap::new(),
            event_ids: HashSet::new(),
            habits,
            acknowledgements: Vec::new(),
            lost_on: HashSet::new(),
        };
        task.spawn(state.run(principal));
        Self { received, task }
    }

    /// Such as `application/create web`. Panics if the agent has met something that would have broken a real one.
    pub fn received(&mut self) -> Vec<String> {
        self.task.try_join_next().transpose().unwrap();
        self.received.lock().unwrap().clone()
    }
}

struct State {
    login: AuthRequest,
    cluster: Client,
    received: Arc<Mutex<Vec<String>>>,
    name: String,
    /// By schema and name.
    seen: Option<HashMap<(&'static str, String), Value>>,
    /// By resource id. Only the first of each is on the wire, until it is acknowledged.
    outbox: BTreeMap<String, (bool, VecDeque<Event>)>,
    /// The resourceVersion of its own last write, by name.
    written: HashMap<String, Value>,
    event_ids: HashSet<String>,
    habits: Option<Rng>,
    /// Those that wait for the next poll.
    acknowledgements: Vec<Event>,
    /// The Applications on which it has lost a sync. It loses one on each at most, so that runs end.
    lost_on: HashSet<String>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn source_uid(object: &Value) -> &Value {
    &object["metadata"]["annotations"][SOURCE_UID]
}

fn checksum(object: &Value) -> String {
    let mut content = object.get("spec").or(object.get("data")).cloned().unwrap_or(json!({}));
    content.as_object_mut().unwrap().remove("destination");
    let json = content.to_string().replace('<', r"\u003c").replace('>', r"\u003e").replace('&', r"\u0026");
    crate::base64(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, json.as_bytes()))
}

impl State {
    fn is_managed(&self) -> bool {
        self.login.mode == "managed"
    }

    fn collection(&self, schema: &str) -> String {
        let namespace = &self.login.namespace;
        match schema {
            "application" => argocd::applications(namespace),
            "appproject" => argocd::projects(namespace),
            "repository" => format!("/api/v1/namespaces/{namespace}/secrets"),
            _ => format!("/api/v1/namespaces/{namespace}/configmaps"),
        }
    }

    /// Whether a habit shows now, which it does once in `times`.
    fn slips(&mut self, times: u8) -> bool {
        self.habits.as_mut().is_some_and(|random| random.u8(..times) == 0)
    }

    /// Repeats a request for as long as the API server is away.
    async fn request(&self, method: &str, path: &str, body: &Value) -> Reply {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        loop {
            match timeout(Duration::from_secs(10), self.cluster.try_send(method, path, body.clone())).await {
                Ok(Ok(reply)) if !matches!(reply.code, 403 | 429 | 500..) => return reply,
                _ => sleep(Duration::from_millis(200)).await,
            }
        }
    }

    async fn local(&self, schema: &str, name: &str) -> Option<Value> {
        Some(self.request("GET", &format!("{}/{name}", self.collection(schema)), &Value::Null).await)
            .filter(|it| it.code == 200)
            .map(|it| it.json())
    }

    async fn run(mut self, dial: impl Fn() -> Grpc) {
        self.look_around().await;
        // Once in its life, not once for each connection.
        if self.is_managed() {
            self.request_updates();
            self.queue("resourceResync/request-synced-resource-list", json!({"checksum": null}));
        } else {
            self.queue("resourceResync/request-resource-resync", json!({}));
        }
        loop {
            sleep(Duration::from_millis(100)).await;
            self.look_around().await;
            let principal = dial();
            let mut login = self.login.clone();
            if login.version.as_str() < "0.9" {
                login.namespace.clear();
            }
            let tokens = match principal.log_in(login).await {
                Ok(tokens) => tokens,
                Err((1 | 3 | 9, message)) => panic!("it would retry without a pause: {message}"),
                Err(_) => continue,
            };
            assert!(claims(&tokens.refresh)["exp"].is_number());
            let subject: Value = serde_json::from_str(text(&claims(&tokens.access)["sub"])).unwrap();
            self.name = text(&subject["clientID"]).to_owned();
            if principal.unary::<Text>("/versionapi.Version/Version", "", ()).await.is_ok() {
                let (code, message) = self.stream(principal.call(SUBSCRIBE, &tokens.access)).await;
                assert!(matches!(code, 0 | 1 | UNAVAILABLE | UNAUTHENTICATED), "it would never reconnect: {message}");
            }
        }
    }

    async fn stream(&mut self, mut call: Call) -> (u32, String) {
        self.outbox.values_mut().for_each(|(is_sent, _)| *is_sent = false);
        self.acknowledgements.clear();
        let mut poll = tokio::time::interval(Duration::from_millis(100));
        poll.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                event = call.next() => match event {
                    Ok(event) => self.receive(&call, event).await,
                    Err(status) => return status,
                },
                _ = poll.tick() => {
                    self.look_around().await;
                    self.send_due(&call);
                }
            }
        }
    }

    fn send_due(&mut self, call: &Call) {
        let mut due = std::mem::take(&mut self.acknowledgements);
        for (is_sent, events) in self.outbox.values_mut() {
            due.extend(events.front().filter(|_| !std::mem::replace(is_sent, true)).cloned());
        }
        if let Some(random) = &mut self.habits {
            random.shuffle(&mut due);
        }
        due.into_iter().for_each(|event| call.send(event));
    }

    fn queue(&mut self, name: &str, payload: Value) {
        let metadata = &payload["metadata"];
        let resource = metadata["uid"]
            .as_str()
            .map_or_else(|| unique("request"), |uid| format!("{}_{uid}", text(&metadata["name"])));
        let event =
            Event::new(name, &resource, &format!("{resource}_{}", text(&metadata["resourceVersion"])), &payload);
        self.outbox.entry(resource).or_default().1.push_back(event);
    }

    /// In place of an informer.
    async fn look_around(&mut self) {
        let mut now = HashMap::new();
        for (schema, _) in &KINDS[..if self.is_managed() { 4 } else { 2 }] {
            let list = self.request("GET", &self.collection(schema), &Value::Null).await;
            // An API server that has just started does not serve its CRDs yet.
            if list.code == 404 && self.seen.is_some() {
                return;
            }
            for item in list.ok()["items"].as_array().unwrap() {
                now.insert((*schema, text(&item["metadata"]["name"]).to_owned()), item.clone());
            }
        }
        let before = self.seen.replace(now.clone());
        // A managed agent sends no snapshot when it starts.
        let Some(mut before) = before.or((!self.is_managed()).then(HashMap::new)) else { return };
        let is_reported = |schema: &str, object: &Value, is_managed: bool| {
            !is_managed || (schema == "application" && !source_uid(object).is_null())
        };
        for (key, object) in now {
            let action = match before.remove(&key) {
                Some(old) if old == object => continue,
                _ if self.is_managed() => "status-update",
                Some(_) => "spec-update",
                None => "create",
            };
            if is_reported(key.0, &object, self.is_managed()) {
                self.queue(&format!("{}/{action}", key.0), object);
            }
        }
        for ((schema, _), object) in before {
            if is_reported(schema, &object, self.is_managed()) {
                self.queue(&format!("{schema}/delete"), object);
            }
        }
    }

    fn request_updates(&mut self) {
        for ((schema, name), copy) in self.seen.clone().unwrap().into_iter().filter(|(_, it)| !source_uid(it).is_null())
        {
            self.request_update(KINDS.iter().find(|kind| kind.0 == schema).unwrap().1, &name, Some(&copy));
        }
    }

    fn request_update(&mut self, kind: &str, name: &str, copy: Option<&Value>) {
        let uid = copy.map_or("", |copy| text(source_uid(copy)));
        let request = json!({"kind": kind, "name": name, "namespace": self.login.namespace, "uid": uid, "checksum": copy.map(checksum)});
        self.queue("resourceResync/request-update", request);
    }

    async fn receive(&mut self, call: &Call, event: Event) {
        let (name, payload) = (event.name(), event.payload());
        let (schema, action) = name.split_once('/').unwrap();
        if schema == "eventProcessed" {
            if let Some((is_sent, events)) = self.outbox.get_mut(event.attribute("resourceid")) {
                *is_sent &=
                    events.pop_front_if(|sent| sent.attribute("eventid") == event.attribute("eventid")).is_none();
            }
            return;
        }
        assert!(
            self.event_ids.insert(event.attribute("eventid").to_owned()) && !event.attribute("resourceid").is_empty()
        );
        let subject = text(payload.pointer("/metadata/name").unwrap_or(&payload["name"])).to_owned();
        self.received.lock().unwrap().push(format!("{name} {subject}"));
        if schema == "resourceResync" {
            if action == "request-resource-resync" && self.slips(4) {
                sleep(SLOW_RESYNC).await;
            }
            self.resync(action, &payload).await;
        } else if !(action == "set-operation" && self.slips(4) && self.lost_on.insert(subject.clone())) {
            assert!(schema != "application" || !event.attribute("principaluid").is_empty());
            // A conflict is one of the errors that it tries again.
            while !self.apply(schema, action, &subject, payload.clone()).await {}
        }
        match self.habits {
            Some(_) => self.acknowledgements.push(event.acknowledgement()),
            None => call.send(event.acknowledgement()),
        }
    }

    async fn resync(&mut self, action: &str, request: &Value) {
        let (kind, name) = (text(&request["kind"]), text(&request["name"]));
        let schema = KINDS.iter().find(|it| it.1 == kind).map_or("", |it| it.0);
        match action {
            "request-resource-resync" => self.request_updates(),
            "response-synced-resource" => {
                // It looks only in the namespace that it is asked about, and says nothing of what is not a copy.
                let copy = self.local(schema, name).await.filter(|_| request["namespace"] == *self.login.namespace);
                if copy.as_ref().is_none_or(|copy| !source_uid(copy).is_null()) {
                    self.request_update(kind, name, copy.as_ref());
                }
            }
            "request-synced-resource-list" => {
                for ((schema, name), object) in self.seen.clone().unwrap() {
                    let kind = KINDS.iter().find(|kind| kind.0 == schema).unwrap().1;
                    self.queue(
                        "resourceResync/response-synced-resource",
                        json!({"kind": kind, "name": name, "uid": object["metadata"]["uid"]}),
                    );
                }
            }
            _ => {
                let name = if schema == "appproject" {
                    name.strip_prefix(&format!("{}-", self.name)).unwrap_or(name)
                } else {
                    name
                };
                // The answer goes through the filter that is meant for managed agents' projects.
                let passes = |it: &Value| schema != "appproject" || it["spec"]["destinations"][0]["name"] == *self.name;
                match self.local(schema, name).await.filter(passes) {
                    Some(object) if checksum(&object) == request["checksum"] => {}
                    Some(object) => self.queue(&format!("{schema}/spec-update"), object),
                    None => self
                        .queue(&format!("{schema}/delete"), json!({"metadata": {"name": name, "uid": request["uid"]}})),
                }
            }
        }
    }

    /// False after a conflict.
    async fn apply(&mut self, schema: &str, action: &str, name: &str, mut sent: Value) -> bool {
        let (path, is_app) = (format!("{}/{name}", self.collection(schema)), schema == "application");
        let uid = source_uid(&sent).as_str().or(sent["metadata"]["uid"].as_str()).unwrap_or_default().to_owned();
        let recreates = sent["metadata"]["annotations"]["argocd.argoproj.io/source-uid-mismatch-policy"] != "upsert";
        let local = self.local(schema, name).await;
        let is_other =
            self.is_managed() && local.as_ref().is_some_and(|it| source_uid(it).is_string() && *source_uid(it) != *uid);
        // By name, whatever the UID, and in either mode.
        if action == "delete" || (is_other && recreates) {
            self.request("DELETE", &path, &Value::Null).await;
            return action == "delete";
        }
        if self.written.get(name) == Some(&sent["metadata"]["resourceVersion"]) {
            return true;
        }
        let is_deletion = !sent["metadata"]["deletionTimestamp"].is_null();
        let (method, path, object) = match (action, local) {
            ("set-operation", _) if self.login.version.as_str() < "0.9" => return true,
            ("set-operation", Some(mut local)) if !is_other => {
                local["operation"] = sent["operation"].take();
                ("PUT", path, local)
            }
            ("terminate-operation", Some(mut local)) => {
                local["status"]["operationState"]["phase"] = "Terminating".into();
                ("PUT", path, local)
            }
            ("create" | "spec-update", Some(mut local)) if !self.is_managed() => {
                keep(&mut local, &sent, "/metadata/annotations", REFRESH);
                keep(&mut local, &sent, "", "operation");
                ("PUT", path, local)
            }
            ("create" | "spec-update", Some(local))
                if source_uid(&local).is_null()
                    && (schema == "repository" || (is_app && !may_adopt(action, &local))) =>
            {
                return true;
            }
            ("create" | "spec-update", local) if self.is_managed() => {
                let metadata = sent["metadata"].take();
                sent["metadata"] = local.as_ref().map_or(json!({"name": name}), |local| local["metadata"].clone());
                ["labels", "annotations", "finalizers"]
                    .iter()
                    .for_each(|&field| sent["metadata"][field] = metadata[field].clone());
                sent["metadata"]["annotations"][SOURCE_UID] = uid.into();
                if is_app {
                    sent["spec"]["destination"]["name"] = "in-cluster".into();
                }
                let Some(local) = local else { return self.write("POST", &self.collection(schema), name, &sent).await };
                keep(&mut sent, &local, "", "status");
                keep(&mut sent, &local, "/metadata/annotations", REFRESH);
                if sent["operation"].is_null() {
                    keep(&mut sent, &local, "", "operation");
                }
                ("PUT", path, sent)
            }
            _ => return true,
        };
        let is_written = self.write(method, &path, name, &object).await;
        if is_written && is_deletion {
            self.request("DELETE", &path, &Value::Null).await;
        }
        is_written
    }

    async fn write(&mut self, method: &str, path: &str, name: &str, object: &Value) -> bool {
        let reply = self.request(method, path, object).await;
        let is_stale = matches!(reply.code, 404 | 409);
        if !is_stale {
            self.written.insert(name.to_owned(), reply.ok()["metadata"]["resourceVersion"].take());
        }
        !is_stale
    }
}

fn may_adopt(action: &str, local: &Value) -> bool {
    action == "create" && local["metadata"]["annotations"]["argocd.argoproj.io/adoption-policy"] != "never"
}

/// Copies a field, if `from` has it. `holder` is the metadata's annotations or the object itself.
fn keep(into: &mut Value, from: &Value, holder: &str, field: &str) {
    if let Some(value) = from.pointer(holder).and_then(|holder| holder.get(field)) {
        let into = if holder.is_empty() { into } else { &mut into["metadata"]["annotations"] };
        into[field] = value.clone();
    }
}
