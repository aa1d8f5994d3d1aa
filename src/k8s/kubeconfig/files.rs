//! Finding, reading and rewriting the user's kubeconfig files as kubectl does.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{MetadataExt, fchown},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};

use super::{
    document::{parse_document, yaml},
    model::{Kubeconfig, User},
};

/// How long another program may hold a file's lock, which it does only while it writes.
const LOCK_ATTEMPTS: u32 = 40;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

/// `chosen`, else the files in `KUBECONFIG` that exist, else `~/.kube/config`.
pub fn read_kubeconfig(chosen: Option<&Path>) -> anyhow::Result<Kubeconfig> {
    let paths: Vec<PathBuf> = match (chosen, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.to_owned()],
        (None, Some(list)) => std::env::split_paths(&list).filter(|path| path.exists()).collect(),
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    };
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        let document = read(path).with_context(|| format!("cannot read the kubeconfig {}", path.display()))?;
        Ok(merged.merge(Kubeconfig::new(&document, Some(&std::path::absolute(path)?))))
    })
}

fn read(path: &Path) -> anyhow::Result<Value> {
    Ok(parse_document(&fs::read(path)?)?)
}

impl User {
    /// This user with the tokens that have been saved to its file since it was read.
    pub fn with_saved_tokens(&self) -> Self {
        let saved = self.origin.as_ref().filter(|_| self.auth_provider.is_some());
        let saved = saved.and_then(|origin| read_kubeconfig(Some(&origin.file)).ok()?.user(&origin.name).ok());
        Self {
            auth_provider: saved.and_then(|saved| saved.auth_provider).or(self.auth_provider.clone()),
            ..self.clone()
        }
    }
}

/// Changes a file under the lock that kubectl takes too. If it can be replaced, no reader sees a part of it.
pub async fn edit(path: &Path, change: impl FnOnce(&mut Value) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let _lock = lock(path).await?;
    let mut document = read(path)?;
    change(&mut document)?;
    // A symbolic link stays one.
    let (target, text) = (fs::canonicalize(path)?, yaml(&document));
    let original = File::options().write(true).open(&target)?.metadata()?;
    let mut replacement = NamedTempFile::new_in(target.parent().unwrap_or(&target))?;
    replacement.as_file().set_permissions(original.permissions())?;
    replacement.write_all(text.as_bytes())?;
    replacement.as_file().sync_all()?;
    // Somebody else's file, or one that is mounted by itself, can only be written in place.
    if fchown(&replacement, Some(original.uid()), Some(original.gid())).is_err()
        || replacement.persist(&target).is_err()
    {
        fs::write(target, text)?;
    }
    Ok(())
}

async fn lock(path: &Path) -> anyhow::Result<TempPath> {
    let lock = path.with_added_extension("lock");
    let mut attempts = 1..LOCK_ATTEMPTS;
    while let Err(error) = File::create_new(&lock) {
        if error.kind() != std::io::ErrorKind::AlreadyExists || attempts.next().is_none() {
            return Err(error).with_context(|| format!("cannot create the lock {}", lock.display()));
        }
        tokio::time::sleep(LOCK_PAUSE).await;
    }
    Ok(TempPath::try_from_path(lock)?)
}
