//! The policy in kubectl's preferences that says which exec plugins a kubeconfig may run.

use std::path::PathBuf;

use serde::Deserialize;
use which::which;

use crate::util::text::read_file;

#[derive(Debug, thiserror::Error)]
#[error("is not run, because of {}: {problem}", file.display())]
pub struct Refusal {
    file: PathBuf,
    problem: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Preference {
    kind: String,
    credential_plugin_policy: Option<String>,
    credential_plugin_allowlist: Option<Vec<Allowed>>,
}

#[derive(Deserialize)]
struct Allowed {
    command: Option<String>,
    /// What kubectl 1.35 calls `command`.
    name: Option<String>,
}

/// Checks `command` against the user's policy. One that cannot be understood allows nothing.
pub fn permits(command: &str) -> Result<(), Refusal> {
    let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
    let chosen = variable("KUBERC");
    let is_off = chosen.as_ref().is_some_and(|path| path == "off")
        || variable("KUBECTL_KUBERC").is_some_and(|value| value.eq_ignore_ascii_case("false"));
    let usual = || std::env::home_dir().map(|home| home.join(".kube/kuberc")).filter(|path| path.exists());
    let Some(file) = chosen.map(PathBuf::from).or_else(usual).filter(|_| !is_off) else { return Ok(()) };
    let problem = match read_file(&file).map(|text| serde_saphyr::from_multiple::<Preference>(&text)) {
        Err(error) => Some(format!("it cannot be read ({error})")),
        Ok(Err(_)) => Some("it is not a valid kuberc; correct it, or set KUBERC=off".to_owned()),
        Ok(Ok(documents)) => {
            let preference = documents.iter().find(|document| document.kind == "Preference");
            preference.and_then(|preference| preference.objection(command)).map(str::to_owned)
        }
    };
    problem.map_or(Ok(()), |problem| Err(Refusal { file, problem }))
}

impl Preference {
    fn objection(&self, command: &str) -> Option<&'static str> {
        let is_same =
            |allowed: &String| allowed == command || which(allowed).is_ok_and(|path| which(command) == Ok(path));
        match (self.credential_plugin_policy.as_deref().unwrap_or_default(), &self.credential_plugin_allowlist) {
            ("" | "AllowAll", None) => None,
            ("DenyAll", _) => Some("its credentialPluginPolicy is DenyAll"),
            ("Allowlist", Some(list)) => {
                let mut allowed = list.iter().filter_map(|entry| entry.command.as_ref().or(entry.name.as_ref()));
                (!allowed.any(is_same)).then_some("add it to credentialPluginAllowlist if you trust it")
            }
            _ => Some("credentialPluginPolicy must be AllowAll, DenyAll, or Allowlist with credentialPluginAllowlist"),
        }
    }
}
