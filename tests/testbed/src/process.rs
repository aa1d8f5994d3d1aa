//! Child processes and files that cannot outlive this process, however it ends.

use std::{
    fs::File,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use crate::{eventually, unique};

/// Two shells that wait for a pipe from this process to close. The first then kills the process group that it leads,
/// which holds only our children. The second waits for that, and removes the files.
struct Janitor {
    directory: PathBuf,
    group: i32,
    shells: Mutex<(Child, Child)>,
}

static JANITOR: LazyLock<Janitor> = LazyLock::new(|| {
    let made = Command::new("mktemp").arg("-d").arg(std::env::temp_dir().join("flagship.XXXXXX")).output().unwrap();
    let directory = PathBuf::from(String::from_utf8(made.stdout).unwrap().trim());
    assert!(made.status.success(), "cannot make a temporary directory");
    let shell = |script: &str, input: Stdio| {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).arg(&directory).stdin(input).stdout(Stdio::piped()).stderr(Stdio::null());
        shell.process_group(0).spawn().unwrap()
    };
    let mut killer = shell("trap '' HUP; read _; kill -KILL 0", Stdio::piped());
    let sweeper = shell("read _; sleep 0.3; rm -rf \"$0\"", killer.stdout.take().unwrap().into());
    Janitor { group: killer.id() as i32, shells: Mutex::new((killer, sweeper)), directory }
});

/// Does now, and waits for, what would otherwise happen just after the exit.
pub fn clean_up() {
    let (killer, sweeper) = &mut *JANITOR.shells.lock().unwrap();
    killer.wait().and_then(|_| sweeper.wait()).unwrap();
}

/// A new, empty directory.
pub fn scratch(name: &str) -> PathBuf {
    let path = JANITOR.directory.join(unique(name));
    std::fs::create_dir(&path).unwrap();
    path
}

/// A port below the range that outgoing connections take theirs from, so that it stays free until it is bound.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(10_000 + (std::process::id() % 20) as u16 * 1000));
    std::iter::repeat_with(|| NEXT.fetch_add(1, Relaxed))
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// The path of a Kubernetes program, which is fetched on first use.
pub fn tool(name: &str) -> PathBuf {
    fn fetch(set: &str) -> PathBuf {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/tools.sh");
        let output = Command::new(script).arg(set).stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success(), "scripts/tools.sh {set} failed");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }
    static CONTROL_PLANE: LazyLock<PathBuf> = LazyLock::new(|| fetch("control-plane"));
    static NODE: LazyLock<PathBuf> = LazyLock::new(|| fetch("node"));
    static AWS: LazyLock<PathBuf> = LazyLock::new(|| fetch("aws"));
    match name {
        "kube-apiserver" | "kube-controller-manager" | "etcd" | "kubectl" => &CONTROL_PLANE,
        "aws" => &AWS,
        _ => &NODE,
    }
    .join(name)
}

/// Killed when dropped. If that is because a test is failing, the end of its log is shown.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let log = JANITOR.directory.join(unique(name)).with_extension("log");
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).process_group(JANITOR.group);
        Self { child: Mutex::new(command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"))), log }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// `signal` is a name such as `TERM` or `STOP`.
    pub fn signal(&self, signal: &str) {
        assert_eq!(self.exit_status(), None, "it has already exited");
        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", self.id())]).status().unwrap().success());
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    pub async fn exited(&self) -> ExitStatus {
        eventually("a process to exit", async || self.exit_status().ok_or_else(|| "it is running".to_owned())).await
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits for `text` to appear in the log.
    pub async fn logged(&self, text: &str) {
        eventually(text, async || crate::expect(self.log().contains(text), "not in the log")).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut().unwrap();
        let _ = child.kill().and_then(|()| child.wait());
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<&str> = log.lines().rev().take(20).collect();
            eprintln!("--- the end of {}", self.log.display());
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
