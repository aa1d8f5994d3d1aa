//! The benchmark's verdicts. They are tested here because the benchmark has no test harness of its own.

#[path = "../benches/budgets/report.rs"]
mod report;

use std::time::Duration;

use report::{Baselines, Budget, Growth, Report, Size};

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// The rows of a printed table, without their padding.
fn rows(table: &impl ToString) -> Vec<String> {
    table.to_string().lines().skip(2).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_time_is_judged_against_the_faster_of_direct_access_and_nginx() {
    let mut report = Report::default();
    report.ratio("a", Baselines::both(ms(700), ms(400)), ms(720), Budget::AtMost(1.2));
    report.ratio("b", Baselines::both(ms(400), ms(700)), ms(440), Budget::AtMost(1.2));
    report.added_delay("c", Baselines::both(ms(30), ms(20)), ms(30), ms(1));
    report.added_delay("d", Baselines::direct(ms(30)), ms(31), ms(1));
    report.relative("e", ("unpaged", ms(100)), ms(160), 1.5);
    assert_eq!(
        rows(&report),
        [
            "| a | 700 ms | 400 ms | 720 ms | 1.80× nginx | at most 1.2×: MISSED |",
            "| b | 400 ms | 700 ms | 440 ms | 1.10× direct | at most 1.2×: met |",
            "| c | 30 ms | 20 ms | 30 ms | nginx + 10.00 ms | at most 1 ms more: MISSED |",
            "| d | 30 ms | | 31 ms | direct + 1.00 ms | at most 1 ms more: met |",
            "| e | | | 160 ms | 1.60× unpaged (100 ms) | at most 1.5×: MISSED |",
        ]
    );
    assert_eq!(report.missed().collect::<Vec<_>>(), ["a", "c", "e"]);
}

#[test]
fn a_rate_has_a_floor_and_says_so() {
    let mut report = Report::default();
    report.rate("fast enough", 300, ms(750), ms(1000), 0.7);
    report.rate("too slow", 300, ms(600), ms(1000), 0.7);
    assert_eq!(
        rows(&report),
        [
            "| fast enough | 400/s | | 300/s | 0.75× the direct rate | at least 0.7×: met |",
            "| too slow | 500/s | | 300/s | 0.60× the direct rate | at least 0.7×: MISSED |",
        ]
    );
}

#[test]
fn neither_rounding_nor_a_failed_measurement_meets_a_budget() {
    let mut report = Report::default();
    report.ratio("ratio", Baselines::nginx(ms(1000)), ms(1201), Budget::AtMost(1.2));
    report.ratio("nothing measured", Baselines::nginx(ms(0)), ms(0), Budget::AtMost(1.2));
    report.memory("memory", None, 30.1, 30.0);
    report.count("count at the limit", 5, 5);
    report.count("count", 6, 5);
    assert_eq!(report.missed().collect::<Vec<_>>(), ["ratio", "nothing measured", "memory", "count"]);
}

#[test]
fn a_miss_at_either_size_is_a_miss() {
    let mut growth = Growth::default();
    for (load, tenth, whole) in [("tenth", 1626.0, 38.0), ("whole", 38.0, 1626.0), ("neither", 38.0, 38.0)] {
        growth.column(Size::Tenth).add(load, "B", tenth, Budget::AtMost(1024.0));
        growth.column(Size::Whole).add(load, "B", whole, Budget::AtMost(1024.0));
    }
    growth.column(Size::Tenth).add("no budget", "B", 1626.0, Budget::Unset);
    growth.column(Size::Whole).add("one size", "B", 1626.0, Budget::AtMost(1024.0));
    assert_eq!(
        rows(&growth),
        [
            "| tenth | 1626 B | 38 B | at most 1024 B: MISSED |",
            "| whole | 38 B | 1626 B | at most 1024 B: MISSED |",
            "| neither | 38 B | 38 B | at most 1024 B: met |",
            "| no budget | 1626 B | | none |",
            "| one size | | 1626 B | at most 1024 B: MISSED |",
        ]
    );
    assert_eq!(growth.missed().collect::<Vec<_>>(), ["tenth", "whole", "one size"]);
}

#[test]
fn an_overload_is_missed_by_memory_by_a_probe_or_by_any_fault_at_either_size() {
    use report::{Overloads, Strain};

    let strain = |peak_mebibytes, milliseconds, faults: &[&str]| Strain {
        peak_mebibytes,
        slowest_probe: Duration::from_millis(milliseconds),
        served: 1,
        refused: 0,
        faults: faults.iter().map(ToString::to_string).collect(),
    };
    let mut overloads = Overloads::default();
    overloads.add("met", &[strain(400.0, 250, &[]), strain(1.0, 1, &[])]);
    overloads.add("memory", &[strain(1.0, 1, &[]), strain(400.1, 1, &[])]);
    overloads.add("probe", &[strain(1.0, 251, &[]), strain(1.0, 1, &[])]);
    overloads.add("fault", &[strain(1.0, 1, &[]), strain(1.0, 1, &["1 failed"])]);
    assert_eq!(overloads.missed().collect::<Vec<_>>(), ["memory", "probe", "fault"]);
    assert_eq!(overloads.to_string().matches("MISSED").count(), 3);
}
