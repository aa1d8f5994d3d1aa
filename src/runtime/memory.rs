//! The `memory` section of the config, and the size of the [`MemoryBudget`] that follows from it.

use std::path::Path;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::{admin::Collector, metrics::Series};
use crate::{
    net::memory::MemoryBudget,
    util::config::{Invalid, require},
};

/// The budget of a process that has no memory limit. It is that of the shipped pod.
const DEFAULT_BUDGET: ByteSize = ByteSize::mib(256);
/// The smallest budget, in which a list of 64 members and the largest object still fit.
const MIN_BUDGET: ByteSize = ByteSize::mib(64);
/// The largest number that is taken for a limit. cgroup v1 shows "no limit" as a number near 2^63.
const MAX_CGROUP_LIMIT: u64 = 1 << 60;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryConfig {
    /// The bytes for all buffers together. The default is half of the cgroup's limit, which leaves the other half to
    /// caches, connections to members and the allocator.
    pub budget: Option<ByteSize>,
}

impl MemoryConfig {
    pub fn validate(&self) -> Result<(), Invalid> {
        require(self.budget.is_none_or(|budget| budget >= MIN_BUDGET), "memory.budget", "must be at least 64Mi")
    }

    pub fn budget(&self) -> MemoryBudget {
        let from_cgroup = || {
            let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
            Some(ByteSize(cgroup_limit(&groups, Path::new("/sys/fs/cgroup"))? / 2).max(MIN_BUDGET))
        };
        let size = self.budget.or_else(from_cgroup).unwrap_or(DEFAULT_BUDGET);
        tracing::info!(%size, "set the memory budget");
        MemoryBudget::new(size.as_u64().try_into().unwrap_or(usize::MAX))
    }
}

/// Reads the gauges of `budget` at each scrape.
pub fn collector(budget: &MemoryBudget) -> Collector {
    let budget = budget.clone();
    Box::new(move || {
        vec![
            Series::new("flagship_memory_budget_bytes", &[], budget.limit() as f64),
            Series::new("flagship_memory_reserved_bytes", &[], budget.reserved() as f64),
        ]
    })
}

/// The lowest memory limit of the cgroups in `groups`, which is the text of `/proc/self/cgroup`, and of those above
/// them. In a container, the top of `mount` is the container's own group.
fn cgroup_limit(groups: &str, mount: &Path) -> Option<u64> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (hierarchy, group, file) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.to_owned(), group, "memory.max"),
            [_, "memory", group] => (mount.join("memory"), group, "memory.limit_in_bytes"),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = std::fs::read_to_string(hierarchy.join(group).join(file)).unwrap_or_default();
            limits.extend(text.trim().parse::<u64>());
        }
    }
    limits.into_iter().min().filter(|&limit| limit <= MAX_CGROUP_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        cgroup_limit(groups, mount.path())
    }

    #[test]
    fn the_lowest_limit_of_either_cgroup_version_counts() {
        assert_eq!(limit("0::/\n", &[("memory.max", "536870912")]), Some(512 << 20));
        assert_eq!(limit("0::/pod/app\n", &[("pod/app/memory.max", "max"), ("pod/memory.max", "7")]), Some(7));
        assert_eq!(limit("4:memory:/on/the/host\n0::/\n", &[("memory/memory.limit_in_bytes", "9")]), Some(9));
        assert_eq!(limit("4:memory:/\n", &[("memory/memory.limit_in_bytes", "9223372036854771712")]), None);
        assert_eq!(limit("0::/\n", &[("memory.max", "max")]), None);
    }

    #[test]
    fn a_budget_is_written_as_in_a_pods_limits() {
        let read = |text: &str| serde_json::from_value::<MemoryConfig>(serde_json::json!({"budget": text})).unwrap();
        assert_eq!(read("1Gi").budget().limit(), 1 << 30);
        assert_eq!(read("500M").budget().limit(), 500_000_000);
        assert!(read("256").validate().is_err());
    }
}
