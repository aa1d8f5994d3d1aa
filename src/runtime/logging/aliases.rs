//! Earlier names of tracing targets. A target is a module's path, so moving a file must not break a `log.level`.

/// Each path that a release has logged under, and where that code is now. Paths are within `flagship::`.
const ALIASES: &[(&str, &str)] = &[
    ("acr_pull", "modules::acr_pull"),
    ("agent", "modules::agent"),
    ("agent::live::streams", "modules::agent::argocd::live::terminal"),
    ("argocd::link", "link::event_stream"),
    ("csr_approver", "modules::csr_approver"),
    ("gardener", "modules::gardener"),
    ("hub", "k8s::hub"),
    ("hub::mirror", "k8s::store"),
    ("importers", "modules::importers"),
    ("listener", "net::listener"),
    ("members::from_hub", "members::sources::hub"),
    ("principal", "modules::principal"),
    ("principal::enrolment", "modules::principal::auth::enrolment"),
    ("principal::janitor", "modules::principal::replicas::liveness"),
    ("principal::live::redis_proxy", "net::listener"),
    ("principal::live::resource_proxy", "net::listener"),
    ("principal::live", "modules::principal::live_view"),
    ("principal::peers", "net::listener"),
    ("principal::server", "net::listener"),
    ("principal::services", "modules::principal::grpc::services"),
    ("principal::session", "modules::principal::sync"),
    ("principal::websocket", "modules::principal::grpc::websocket"),
    ("proxy", "modules::proxy"),
    ("proxy::access::hub_gate", "modules::proxy::access::delegated"),
    ("proxy::server", "net::listener"),
    ("setting::reloaded", "util::config::reloaded"),
    ("store", "k8s::store"),
    ("store::events", "k8s::events"),
    ("supervisor", "runtime::supervisor"),
    ("supervisor::lease", "runtime::election"),
    ("tls::serving", "runtime::certificates::serving"),
    ("token_requestor", "modules::token_requestor"),
    ("work", "k8s::controller"),
    ("work", "k8s::work_queue"),
];

/// `filter` with a further directive for each place that one of its targets has moved to.
pub fn expand(filter: &str) -> String {
    let mut directives: Vec<_> = filter.split(',').map(split_target).collect();
    // Of two directives for the same target the later one holds, and that must be the more specific one.
    directives.sort_by_key(|(target, _)| target.len());
    let moved = directives.into_iter().flat_map(|(target, rest)| {
        let path = target.trim().strip_prefix("flagship::");
        path.into_iter().flat_map(current_paths).map(move |path| format!("flagship::{path}{rest}"))
    });
    moved.chain([filter.to_owned()]).collect::<Vec<_>>().join(",")
}

/// Splits `target[span]=level` after the target.
fn split_target(directive: &str) -> (&str, &str) {
    directive.split_at(directive.find(['[', '=']).unwrap_or(directive.len()))
}

/// Where the code is that `path` once matched. As in a directive, a path matches every target that starts with it.
fn current_paths(path: &str) -> impl Iterator<Item = String> {
    ALIASES.iter().filter_map(move |&(old, new)| match path.strip_prefix(old) {
        Some(rest) => Some(format!("{new}{rest}")),
        None => old.starts_with(path).then(|| new.to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use tracing::Level;
    use tracing_subscriber::filter::Targets;

    use super::*;

    fn shows_debug(filter: &str, path: &str) -> bool {
        expand(filter).parse::<Targets>().unwrap().would_enable(&format!("flagship::{path}"), &Level::DEBUG)
    }

    #[test]
    fn an_earlier_target_reaches_its_code_and_no_other() {
        assert!(shows_debug("info,flagship::proxy=debug", "modules::proxy::server"));
        assert!(shows_debug("info,flagship::proxy::server=debug", "modules::proxy::server"));
        assert!(!shows_debug("info,flagship::proxy::server=debug", "modules::proxy::audit"));
        assert!(!shows_debug("debug,flagship::supervisor=warn", "runtime::election"));
        assert_eq!(expand("info,audit=off,flagship=debug"), "info,audit=off,flagship=debug");
    }

    #[test]
    fn the_more_specific_of_two_earlier_targets_holds_in_either_order() {
        for filter in [
            "flagship::supervisor::lease=debug,flagship::supervisor=off",
            "flagship::supervisor=off,flagship::supervisor::lease=debug",
        ] {
            assert!(shows_debug(filter, "runtime::election") && !shows_debug(filter, "runtime::supervisor"));
        }
    }

    #[test]
    fn every_alias_leads_to_a_module() {
        for (_, new) in ALIASES {
            let file = format!("{}/src/{}.rs", env!("CARGO_MANIFEST_DIR"), new.replace("::", "/"));
            assert!(std::path::Path::new(&file).exists(), "{new} has moved; correct its aliases");
        }
    }
}
