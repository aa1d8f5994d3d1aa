//! Doing each step of a job twice, with Argo CD alone and through flagship, and comparing what comes of it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{Output, scratch};

use crate::{
    git::{GitServer, LOGIN},
    jobs::{self, Job},
    sites::{Layout, Site},
};

/// How long a side may take to get to where a job waits for it.
const STEP_TIMEOUT: Duration = Duration::from_mins(1);

pub struct Comparison {
    git: GitServer,
    /// The oracle comes first.
    sites: [Site; 2],
}

impl Comparison {
    pub async fn start(layout: Layout) -> Self {
        let (git, alone, other) = tokio::join!(GitServer::start(), Site::start(Layout::Alone), Site::start(layout));
        Self { git, sites: [alone, other] }
    }

    /// Fails at the first step whose outcomes differ, or that Argo CD alone does not take as the job expects.
    pub async fn run(&self, job: &Job) -> Result<(), String> {
        for site in &self.sites {
            site.member().create_namespace(&job.name).await;
        }
        for step in &job.steps {
            if let Some(config_maps) = step.strip_prefix("git ") {
                self.git.commit(&job.name, config_maps).await;
            } else if let Some(name) = step.strip_prefix("git-files ") {
                self.git.commit_files(&job.name, jobs::files(name, &self.git.url(&job.name))).await;
            } else {
                let [alone, other] = self.sites.each_ref().map(|site| Side { site, job: &job.name, git: &self.git });
                let (expected, seen) = tokio::join!(alone.take(step), other.take(step));
                let expected = expected.map_err(|problem| format!("`{step}` with Argo CD alone: {problem}"))?;
                let seen = seen.map_err(|problem| format!("`{step}`: {problem}"))?;
                if seen != expected {
                    return Err(format!("`{step}` after {:?}\n  alone: {expected}\n  ours:  {seen}", job.steps));
                }
            }
        }
        Ok(())
    }
}

/// One job on one site.
struct Side<'a> {
    site: &'a Site,
    job: &'a str,
    git: &'a GitServer,
}

impl Side<'_> {
    /// Takes a step, and returns what is to be compared.
    async fn take(&self, step: &str) -> Result<Value, String> {
        let (verb, rest) = step.split_once(' ').unwrap_or((step, ""));
        let succeeded = |output: Output| output.succeeded().map(|()| output.out);
        match verb {
            "create" => self.create(rest).await,
            "status" => succeeded(self.cli("app get $app --refresh -o json").await).map(|app| summary(&app)),
            "kubectl" => succeeded(self.site.member().kubectl(self.job).run(rest).await).map(Value::from),
            "set" => {
                let file = scratch("set").join("set.json");
                std::fs::write(&file, self.fill(&jobs::application_set(self.job, rest))).unwrap();
                succeeded(self.cli(&format!("appset create --upsert {file:?}")).await).map(|_| Value::Null)
            }
            "until" => {
                let has_them = async || {
                    Some(self.config_maps().await).filter(|found| found == rest).ok_or(self.config_maps().await)
                };
                poll(has_them).await.map(Value::from)
            }
            "soon" => poll(async || succeeded(self.cli(rest).await)).await.map(|_| Value::Null),
            "gone" => poll(async || self.is_gone().await).await.map(|()| Value::Null),
            "same" => succeeded(self.cli(rest).await).map(Value::from),
            "fails" => match self.cli(rest).await {
                output if output.code == Some(0) => Err(format!("it succeeded: {}", output.out)),
                output => Ok(json!(output.code)),
            },
            "maybe" => Ok(json!([self.cli(rest).await.code, self.config_maps().await])),
            "start" => succeeded(self.cli(rest).await).map(|_| Value::Null),
            _ => {
                succeeded(self.cli(step).await)?;
                Ok(self.config_maps().await.into())
            }
        }
    }

    /// Creates the job's Application, and waits until its controller has looked at it.
    async fn create(&self, flags: &str) -> Result<Value, String> {
        let command = "app create $app --repo $repo --path . --dest-name $dest --dest-namespace $job";
        self.cli(&format!("{command} {flags}")).await.succeeded()?;
        let is_compared =
            async || self.cli("app get $app | grep -E '^Sync Status: +(Synced|OutOfSync)'").await.succeeded();
        poll(is_compared).await.map(|()| Value::Null)
    }

    async fn cli(&self, arguments: &str) -> Output {
        // An autonomous member's Applications are changed there, and only looked at and synced from the hub.
        let is_change = ["app create", "app set", "app delete"].iter().any(|start| arguments.starts_with(start));
        match &self.site.on_member {
            Some(own) if is_change && self.site.layout == Layout::Autonomous => {
                own.cli(&self.fill(&arguments.replace("$app", "$job").replace("$dest", "in-cluster"))).await
            }
            _ => self.site.argocd.cli(&self.fill(arguments)).await,
        }
    }

    fn hub_namespace(&self) -> &'static str {
        if matches!(self.site.layout, Layout::NamespaceMapping | Layout::Autonomous) { "east" } else { "argocd" }
    }

    fn fill(&self, text: &str) -> String {
        text.replace("$app", &format!("{}/$job", self.hub_namespace()))
            .replace("$job", self.job)
            .replace("$dest", if self.site.layout == Layout::Alone { "in-cluster" } else { "east" })
            .replace("$repo", &self.git.url(self.job))
            .replace("$directory", self.git.directory(self.job).to_str().unwrap())
            .replace("$login", LOGIN)
            // What a template written for the release 5ee49c0 lists. Nothing would remove it from Argo CD alone.
            .replace(
                r#""$finalizer","#,
                if self.site.layout == Layout::Alone { "" } else { r#""agent.flagship.dev/east","# },
            )
    }

    /// The ConfigMaps in the job's namespace on the member, as `NAME=VALUE ...`. One that only waits for the garbage
    /// collector counts as deleted.
    async fn config_maps(&self) -> String {
        let list = self.site.member().get(&format!("/api/v1/namespaces/{}/configmaps", self.job)).await.ok();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let entry =
            |object: &Value| format!("{}={}", text(&object["metadata"]["name"]), text(&object["data"]["value"]));
        let items = list["items"].as_array().unwrap().iter();
        items
            .filter(|object| object["metadata"]["deletionTimestamp"].is_null())
            .map(entry)
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Succeeds if no Application whose name begins with the job's is left, on the hub or the member.
    async fn is_gone(&self) -> Result<(), String> {
        for cluster in [self.site.hub(), self.site.member()] {
            let list = cluster.get("/apis/argoproj.io/v1alpha1/applications").await.ok();
            let mut names =
                list["items"].as_array().unwrap().iter().map(|app| app["metadata"]["name"].as_str().unwrap());
            let left = names.find(|name| name.starts_with(self.job));
            testbed::expect(left.is_none(), left)?;
        }
        Ok(())
    }
}

/// What users read from `app get`, without names of clusters, times and ids.
fn summary(app: &str) -> Value {
    let app: Value = serde_json::from_str(app).unwrap();
    let status = &app["status"];
    let each = |list: &Value, field: &str| -> BTreeMap<String, Value> {
        list.as_array().into_iter().flatten().map(|item| (item["name"].to_string(), item[field].clone())).collect()
    };
    let state = &status["operationState"];
    json!({
        "sync": status["sync"]["status"], "revision": status["sync"]["revision"], "health": status["health"]["status"],
        "resources": each(&status["resources"], "status"), "phase": state["phase"], "is_busy": app["operation"].is_object(),
        "results": each(&state["syncResult"]["resources"], "status"), "history": status["history"].as_array().map(Vec::len),
        "conditions": status["conditions"].as_array().map(|all| all.iter().map(|one| &one["type"]).collect::<Vec<_>>()),
    })
}

/// Like `eventually`, but a job that hangs leaves the others to finish.
async fn poll<T>(check: impl AsyncFn() -> Result<T, String>) -> Result<T, String> {
    let started = Instant::now();
    loop {
        match check().await {
            Err(_) if started.elapsed() < STEP_TIMEOUT => tokio::time::sleep(Duration::from_millis(500)).await,
            outcome => return outcome,
        }
    }
}
