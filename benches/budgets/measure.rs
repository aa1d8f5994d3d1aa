//! Time, CPU and memory, as Linux accounts for them.

use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use testbed::Connection;

#[derive(Clone, Copy)]
pub struct Cost {
    pub wall: Duration,
    /// The CPU time of the process that was named, and its children.
    pub cpu: Duration,
}

impl Cost {
    pub async fn of<T>(pid: Option<u32>, work: impl Future<Output = T>) -> (Self, T) {
        let cpu = || pid.map(cpu_time).unwrap_or_default();
        let cpu_before = cpu();
        let started = Instant::now();
        let output = work.await;
        (Self { wall: started.elapsed(), cpu: cpu().saturating_sub(cpu_before) }, output)
    }

    pub fn median(costs: &[Self]) -> Self {
        Self { wall: median(costs.iter().map(|cost| cost.wall)), cpu: median(costs.iter().map(|cost| cost.cpu)) }
    }

    pub fn per(self, count: usize) -> Self {
        Self { wall: self.wall / count as u32, cpu: self.cpu / count as u32 }
    }
}

pub fn median(durations: impl Iterator<Item = Duration>) -> Duration {
    let mut sorted: Vec<Duration> = durations.collect();
    sorted.sort();
    sorted[sorted.len() / 2]
}

/// The median time of each of several `ways` to do some `work`, over interleaved `rounds` after a warm-up.
pub async fn compare<T, const N: usize>(rounds: usize, ways: [T; N], work: impl AsyncFn(&T)) -> [Duration; N] {
    let mut taken = [(); N].map(|()| Vec::new());
    for _ in 0..=rounds {
        for (way, taken) in ways.iter().zip(&mut taken) {
            taken.push(Cost::of(None, work(way)).await.0.wall);
        }
    }
    taken.map(|taken| median(taken.into_iter().skip(1)))
}

fn family(pid: u32) -> Vec<u32> {
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split_whitespace().map(|child| child.parse().unwrap()).chain([pid]).collect()
}

/// CPU time by the scheduler's count, which is in nanoseconds where `stat` has only hundredths of a second.
fn cpu_time(pid: u32) -> Duration {
    let threads = family(pid).into_iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

/// Resident memory in MiB of a process and its children. `field` is `VmRSS` for now, or `VmHWM` for the peak.
pub fn resident_memory(pid: u32, field: &str) -> f64 {
    let kibibytes = |pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status
            .lines()
            .find(|line| line.starts_with(field))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    family(pid).into_iter().map(kibibytes).sum::<f64>() / 1024.0
}

/// Reads a whole reply without keeping it, and returns its size.
pub async fn download(connection: &Connection, path: &str) -> usize {
    let response = connection.open("GET", path, "").await;
    assert!(response.status() == 200 && !response.headers().contains_key("warning"), "{response:?}");
    let mut body = response.into_body();
    let mut size = 0;
    while let Some(frame) = body.frame().await {
        size += frame.unwrap().data_ref().map_or(0, |data| data.len());
    }
    size
}
