//! What the login to Proxmox lacks. No I/O happens here.

use serde_json::Value;

/// Any of these lets a login ask a VM's agent. The last is that of Proxmox VE 8 and earlier.
const AGENT_PRIVILEGES: [&str; 3] = ["VM.GuestAgent.Audit", "VM.GuestAgent.Unrestricted", "VM.Monitor"];

/// `granted` is the reply of `/access/permissions`: for each path, its privileges and whether they propagate.
pub fn missing(granted: &Value, pool: &str, asks_agents: bool) -> Vec<String> {
    let pool_path = format!("/pool/{pool}");
    let is_on_pool = |privilege: &str| {
        let mut above = pool_path.match_indices('/').map(|(end, _)| &pool_path[..end.max(1)]);
        !granted[&pool_path][privilege].is_null() || above.any(|path| granted[path][privilege] == 1)
    };
    // What a pool gives shows on each of its guests.
    let is_on_guests = |privilege: &str| {
        let mut paths = granted.as_object().into_iter().flatten();
        is_on_pool(privilege)
            || paths.any(|(path, privileges)| path.starts_with("/vms") && !privileges[privilege].is_null())
    };
    let guests = if pool.is_empty() { "/vms" } else { &pool_path };
    let lacks = [
        (!is_on_guests("VM.Audit")).then(|| format!("VM.Audit on {guests}")),
        (!pool.is_empty() && !is_on_pool("Pool.Audit")).then(|| format!("Pool.Audit on {pool_path}")),
        (asks_agents && !AGENT_PRIVILEGES.into_iter().any(is_on_guests))
            .then(|| format!("VM.GuestAgent.Audit, or before Proxmox VE 9 VM.Monitor, on {guests}")),
    ];
    lacks.into_iter().flatten().collect()
}

#[test]
fn a_privilege_counts_on_its_path_or_propagated_from_above() {
    let missing = |granted: Value| missing(&granted, "a/b", false);
    let both = serde_json::json!({"VM.Audit": 1, "Pool.Audit": 1});
    for path in ["/", "/pool", "/pool/a", "/pool/a/b"] {
        assert_eq!(missing(serde_json::json!({path: both})), [""; 0], "{path}");
    }
    let elsewhere = serde_json::json!({"/vms/100": both, "/pool/other": both, "/pool": {"Pool.Audit": 0}});
    assert_eq!(missing(elsewhere), ["Pool.Audit on /pool/a/b"]);
    assert_eq!(missing(serde_json::json!({})).len(), 2);
}
