//! Everyday jobs. Each is a name and its steps, and has a repository, a namespace and an Application of that name.
//!
//! | Step | What it does | What is compared |
//! |---|---|---|
//! | `git CONFIGMAPS`, `git-files NAME` | Commits | |
//! | `create FLAGS`, `set KIND` | Creates the Application, or an ApplicationSet | |
//! | `ARGUMENTS` | Runs the CLI, which must succeed | The member's ConfigMaps |
//! | `same`, `fails`, `maybe` + `ARGUMENTS` | The same | Its output; its code; its code and the ConfigMaps |
//! | `start`, `soon` + `ARGUMENTS` | The same, once or until it succeeds | |
//! | `status` | Refreshes | The Application's status |
//! | `kubectl ARGUMENTS` | Runs kubectl on the member | Its output |
//! | `until CONFIGMAPS`, `gone` | Waits for those, or for the Applications to be deleted | |

use serde_json::{Value, json};
use testbed::argocd::PRUNING;

pub struct Job {
    pub name: String,
    pub steps: Vec<String>,
}

/// The jobs for every layout.
pub const BASIC_JOBS: &str = "
first: git a=1 b=1; create; status; app sync $app; status; same app manifests $app --source git | grep value:
  same app resources $app; same app get-resource $app --kind ConfigMap --resource-name a --filter-fields data.value -o json
prune: git a=1 b=1,sync-wave=1 c=1,sync-wave=1; create; app sync $app --prune; git a=2 b=2,sync-wave=1; status
  fails app sync $app; until a=2 b=2 c=1; status; app sync $app --prune; until a=2 b=2
selective: git a=1 b=1,sync-wave=1; create; app sync $app --resource :ConfigMap:a; status; app sync $app; until a=1 b=1; status
dry: git a=1 b=1,sync-wave=1; create; app sync $app --dry-run; status; app sync $app; until a=1 b=1; status
diff: git a=1; create; app sync $app; app diff $app; git a=2; fails app diff $app --refresh
  same app diff $app --exit-code=false; same app diff $app --hard-refresh --exit-code=false
cascade: git a=1; create; app sync $app; start app delete $app --yes; gone; until
spare: git a=1; create --set-finalizer; app sync $app; start app delete $app --yes --cascade=false; gone; until a=1
";

/// The further jobs of a hub that owns its Applications.
pub const APPLICATION_JOBS: &str = "
twice: git a=1; create; create; app sync $app
local: git a=1; create; git a=2; app sync $app --local $directory; git a=3; app sync $app; status; until a=3
rollback: git a=1; create; app sync $app; git a=2; app sync $app; app rollback $app 0; until a=1; status
  same app history $app -o id
options: git a=1; create; app sync $app --server-side; git a=2; app sync $app --replace; git a=3; app sync $app --force
  git a=4 b=1; app sync $app --apply-out-of-sync-only; status
serverdiff: git a=1; create; app sync $app; git a=2; same app diff $app --refresh --server-side-diff --exit-code=false
hooks: git a=1 early=1,hook=PreSync late=1,hook=PostSync; create; app sync $app; status
automatic: git a=1 b=1; create --sync-policy automated --auto-prune --self-heal; until a=1 b=1; git a=2
  start app get $app --refresh; until a=2; kubectl delete configmap a; until a=2
edit: git a=1; create; app sync $app; app patch-resource $app --kind ConfigMap --resource-name a --patch '{\"data\":{\"value\":\"9\"}}'
  until a=9; app delete-resource $app --kind ConfigMap --resource-name a; until
terminate: git a=1,sync-options=Prune=confirm; create; app sync $app; git c=1; start app sync $app --prune --async
  soon app get $app -o json | grep 'pruning confirmation'; soon app terminate-op $app; soon app wait $app --operation --timeout 5; status
confirm: git a=1,sync-options=Delete=confirm; create; app sync $app; start app delete $app --yes; until a=1
  start app confirm-deletion $app; gone; until
background: git a=1; create; app sync $app; start app delete $app --yes --propagation-policy background; gone; until
farewell: git a=1 bye=1,hook=PostDelete; create; app sync $app; status; start app delete $app --yes; gone; until bye=1
chart: git-files chart; create --helm-set value=7; app sync $app; until a=7; app set $app --helm-set value=8; app sync $app
  until a=8; app unset $app -p value; app sync $app; until a=1
project: git a=1; proj create $job --src $repo --dest '*,$job'; soon app create $app --project $job --repo $repo --path . --dest-name $dest --dest-namespace $job
  soon app sync $app; until a=1; proj deny-namespace-resource $job '' ConfigMap; git a=2; status; fails app sync $app; until a=1
  start app delete $app --yes --cascade=false; gone; proj delete $job
private: git a=1; repo add $repo $login --project default; create; soon app sync $app; until a=1
  same repo get $repo --project default -o url; repo rm $repo --project default
cluster: soon cluster get $dest -o json | grep 'serverVersion.*1\\.34'; soon cluster list | grep Successful
";

/// The jobs with several Applications.
pub const FLEET_JOBS: &str = "
listed: git a=1; set list; until a=1; same appset get $job -o json | grep -c ApplicationSetUpToDate; start appset delete $job --yes; gone; until
released: git a=1; set released; until a=1; start appset delete $job --yes; gone; until
labelled: git a=1; set clusters; until a=1; start appset delete $job --yes; gone; until
parent: git-files parent; create; start app sync $app; until a=1; status; start app delete $app --yes; gone; until
rolling: git-files halves; set rolling; until first=1 second=1; soon app wait $job-second --operation --sync --timeout 5
  soon appset get $job -o json | grep RolloutComplete; start appset delete $job --yes; gone; until
";

/// A job begins at the start of a line, and its steps are separated by `;` or lines.
pub fn parse(texts: &[&str]) -> Vec<Job> {
    let job = |line: &str| {
        let (name, steps) = line.split_once(": ").unwrap();
        Job { name: name.to_owned(), steps: steps.split(';').map(|step| step.trim().to_owned()).collect() }
    };
    texts.concat().replace("\n  ", "; ").lines().filter(|line| !line.is_empty()).map(job).collect()
}

fn config_map(name: &str, value: &str) -> String {
    format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{value: '{value}'}}}}")
}

/// The files of a repository that is more than ConfigMaps.
pub fn files(name: &str, url: &str) -> Vec<(String, String)> {
    let files = match name {
        "chart" => vec![
            ("Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0, kubeVersion: '>=1.30.0-0'}".to_owned()),
            ("values.yaml", "value: 1".to_owned()),
            ("templates/a.yaml", format!("---\n{}", config_map("a", "{{ .Values.value }}"))),
        ],
        "parent" => {
            let spec = json!({
                "project": "default", "source": {"repoURL": url, "path": "child"}, "syncPolicy": {"automated": {}},
                "destination": {"name": "in-cluster", "namespace": "parent"},
            });
            let metadata = json!({"name": "parent-child", "namespace": "argocd", "finalizers": [PRUNING]});
            let child = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Application", "metadata": metadata, "spec": spec});
            vec![("child.json", child.to_string()), ("child/a.yml", config_map("a", "1"))]
        }
        "halves" => vec![("first/a.yml", config_map("first", "1")), ("second/a.yml", config_map("second", "1"))],
        other => panic!("there are no files {other}"),
    };
    files.into_iter().map(|(path, text)| (path.to_owned(), text)).collect()
}

fn set_of(name: &str, generator: Value) -> Value {
    let spec = json!({
        "project": "default", "source": {"repoURL": "$repo", "path": "."},
        "destination": {"name": "$dest", "namespace": name},
    });
    json!({
        "apiVersion": "argoproj.io/v1alpha1", "kind": "ApplicationSet", "metadata": {"name": name, "namespace": "argocd"},
        "spec": {"generators": [generator], "template": {"metadata": {"name": format!("{name}-{{{{name}}}}")}, "spec": spec}},
    })
}

fn list_of(names: impl IntoIterator<Item = String>) -> Value {
    json!({"list": {"elements": names.into_iter().map(|name| json!({"name": name})).collect::<Value>()}})
}

/// An ordinary ApplicationSet of `count` Applications.
pub fn list_set(name: &str, count: usize) -> String {
    set_of(name, list_of((0..count).map(|number| number.to_string()))).to_string()
}

/// The ApplicationSet of a job's step `set KIND`.
pub fn application_set(name: &str, kind: &str) -> String {
    let generator = match kind {
        "clusters" => json!({"clusters": {"selector": {"matchLabels": {"env": "prod"}}}}),
        "rolling" => list_of(["first", "second"].map(String::from)),
        _ => list_of(["only".to_owned()]),
    };
    let mut set = set_of(name, generator);
    let spec = &mut set["spec"];
    spec["template"]["spec"]["syncPolicy"] = json!({"automated": {}});
    if kind == "released" {
        spec["template"]["metadata"]["finalizers"] = json!(["$finalizer", PRUNING]);
    } else if kind == "rolling" {
        let step = |half: &str| json!({"matchExpressions": [{"key": "half", "operator": "In", "values": [half]}]});
        spec["strategy"] = json!({"type": "RollingSync", "rollingSync": {"steps": [step("first"), step("second")]}});
        spec["template"]["metadata"]["labels"] = json!({"half": "{{name}}"});
        spec["template"]["spec"]["source"]["path"] = "{{name}}".into();
    }
    set.to_string()
}
