//! flagship beside other projects' real programs, run by `make test-peers`. For Argo CD, Argo CD alone is the oracle.

mod argocd;
mod comparison;
mod fleet;
mod gardener;
mod git;
mod guide;
mod jobs;
mod operator;
mod pods;
mod random;
mod read_only;
mod sites;

use futures::{StreamExt, stream};
use serde_json::Value;
use testbed::{argocd::applications, eventually, expect};

use self::{
    comparison::Comparison,
    jobs::{APPLICATION_JOBS, BASIC_JOBS, FLEET_JOBS, Job},
    sites::Layout,
};

const SEEDS: u64 = 20;
/// Jobs mostly wait, so several run at once.
const CONCURRENT_JOBS: usize = 4;

/// The folder with other projects' programs.
fn peers() -> std::path::PathBuf {
    std::env::var_os("FLAGSHIP_PEERS").expect("FLAGSHIP_PEERS is not set").into()
}

/// Runs all of `jobs`, or those whose name has the text in `FLAGSHIP_TEST_JOB`, and fails with every difference.
async fn compare(comparison: &Comparison, jobs: impl IntoIterator<Item = Job>) {
    let wanted = std::env::var("FLAGSHIP_TEST_JOB").unwrap_or_default();
    let run = async |job: Job| comparison.run(&job).await.err().map(|problem| format!("{}: {problem}", job.name));
    let jobs = jobs.into_iter().filter(|job| wanted.split(',').any(|text| job.name.contains(text)));
    let outcomes: Vec<_> = stream::iter(jobs).map(run).buffer_unordered(CONCURRENT_JOBS).collect().await;
    assert!(!outcomes.is_empty(), "no job matches FLAGSHIP_TEST_JOB");
    let differences: Vec<String> = outcomes.into_iter().flatten().collect();
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn destination_mapping() {
    let comparison = Comparison::start(Layout::DestinationMapping).await;
    compare(&comparison, jobs::parse(&[BASIC_JOBS, APPLICATION_JOBS, FLEET_JOBS])).await;
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn namespace_mapping() {
    compare(&Comparison::start(Layout::NamespaceMapping).await, jobs::parse(&[BASIC_JOBS])).await;
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn autonomous_mode() {
    compare(&Comparison::start(Layout::Autonomous).await, jobs::parse(&[BASIC_JOBS])).await;
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn one_central_argo_cd_set_up_as_its_guide_says() {
    compare(&Comparison::start(Layout::Central).await, jobs::parse(&[BASIC_JOBS])).await;
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn random_jobs_in_sequence() {
    compare(&Comparison::start(Layout::DestinationMapping).await, (1..=SEEDS).map(random::job)).await;
}

#[tokio::test]
#[ignore = "needs the real Argo CD: make test-peers"]
async fn a_settled_set_of_a_hundred_applications_causes_no_write() {
    // A periodic reconciliation changes the status, which flagship has to write.
    let site = sites::Site::with_resync(Layout::DestinationMapping, std::time::Duration::from_hours(1));
    let (git, site) = tokio::join!(git::GitServer::start(), site);
    let url = git.commit("hundred", "a=1").await;
    site.hub().apply(&jobs::list_set("hundred", 100).replace("$repo", &url).replace("$dest", "east")).await;
    let list = async |cluster: &testbed::Client| cluster.get(&applications("argocd")).await.ok()["items"].take();
    eventually("every Application's status", async || {
        let apps = list(site.hub()).await;
        let reported = apps.as_array().unwrap().iter().filter(|app| app["status"]["sync"]["status"] == "OutOfSync");
        let count = reported.count();
        expect(count == 100, count)
    })
    .await;

    // Any write to an Application or an inventory, on either side, would show in its version.
    let versions = async || {
        let inventories = site.hub().get("/api/v1/namespaces/argocd/configmaps").await.ok()["items"].take();
        let lists = [list(site.hub()).await, list(site.member()).await, inventories];
        let objects = lists.iter().flat_map(|list| list.as_array().unwrap());
        objects.map(|object| object["metadata"]["resourceVersion"].clone()).collect::<Vec<Value>>()
    };
    eventually("ten seconds without a write", async || {
        let before = versions().await;
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        expect(versions().await == before, "writes")
    })
    .await;
}
