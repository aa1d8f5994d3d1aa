//! Reading the user's kubeconfig files as forgivingly as kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use kube::config::Kubeconfig;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::util::text::read_file;

/// `chosen`, else the files in `KUBECONFIG` that exist, else `~/.kube/config`. The first entry of a name wins.
pub fn read_kubeconfig(chosen: Option<&Path>) -> anyhow::Result<Kubeconfig> {
    let paths: Vec<PathBuf> = match (chosen, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.to_owned()],
        (None, Some(list)) => std::env::split_paths(&list).filter(|path| path.exists()).collect(),
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    };
    let mut merged = Kubeconfig::default();
    for path in paths {
        let mut file = read(&path).with_context(|| format!("cannot read the kubeconfig {}", path.display()))?;
        let directory = std::path::absolute(&path)?.parent().map(Path::to_owned).unwrap_or_default();
        let current = file["current-context"].as_str().filter(|name| !name.is_empty());
        merged.current_context = merged.current_context.or(current.map(str::to_owned));
        merged.clusters.extend(entries(&mut file["clusters"], &directory));
        merged.auth_infos.extend(entries(&mut file["users"], &directory));
        merged.contexts.extend(entries(&mut file["contexts"], &directory));
    }
    Ok(merged)
}

/// The namespace of the context called `name`, if it has one.
pub fn context_namespace<'a>(kubeconfig: &'a Kubeconfig, name: &str) -> Option<&'a str> {
    let context = kubeconfig.contexts.iter().find(|context| context.name == name)?;
    context.context.as_ref()?.namespace.as_deref().filter(|namespace| !namespace.is_empty())
}

fn read(path: &Path) -> anyhow::Result<Value> {
    let text = read_file(path)?;
    // The parser's own message quotes the file, which holds credentials.
    let file = serde_saphyr::from_str::<Value>(&text).ok();
    file.filter(|file| file.is_object() || file.is_null())
        .ok_or_else(|| anyhow!("it is not valid; `kubectl config view` shows why"))
}

/// An entry that does not decode keeps only its name, or is dropped, and fails just the contexts that need it.
fn entries<T: DeserializeOwned>(section: &mut Value, directory: &Path) -> Vec<T> {
    let decode = |entry: &mut Value| {
        let paths = [
            "/cluster/certificate-authority",
            "/user/client-certificate",
            "/user/client-key",
            "/user/tokenFile",
            "/user/exec/command",
        ];
        for pointer in paths {
            // A command without a slash is looked for on PATH.
            if let Some(Value::String(path)) = entry.pointer_mut(pointer)
                && !path.is_empty()
                && (path.contains('/') || !pointer.ends_with("command"))
            {
                *path = directory.join(&*path).display().to_string();
            }
        }
        let name_only = entry.get("context").map(|_| serde_json::json!({"name": entry["name"]}));
        serde_json::from_value(entry.take()).ok().or_else(|| serde_json::from_value(name_only?).ok())
    };
    section.as_array_mut().into_iter().flatten().filter_map(decode).collect()
}
