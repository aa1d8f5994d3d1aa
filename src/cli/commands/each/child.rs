//! One member's command, in a process group of its own so that a signal reaches all that it has started.

use std::{io::Write, os::unix::process::ExitStatusExt, pin::pin, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::Command,
    sync::watch,
    task::coop::unconstrained,
    time::{sleep, timeout},
};

use super::{Job, input::SharedInput};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// How long output is waited for after the command has exited. Something that it has left behind may hold its pipes.
const LEFTOVER_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// With these, helm would ignore the kubeconfig's only context.
const OVERRIDING_VARIABLES: [&str; 3] = ["HELM_KUBECONTEXT", "HELM_KUBEAPISERVER", "HELM_KUBETOKEN"];

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Whether the commands have to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    No,
    With(Signal),
}

pub enum Exit {
    Code(i32),
    Signal(i32),
}

pub async fn run(
    job: &Job,
    member: &str,
    kubeconfig: &str,
    input: &SharedInput,
    on_line: &impl Fn(Stream, &[u8]),
    mut stop: watch::Receiver<Stop>,
) -> anyhow::Result<Exit> {
    let mut file = NamedTempFile::with_prefix("flagship-kubeconfig-").context("cannot write its kubeconfig")?;
    file.write_all(kubeconfig.as_bytes()).context("cannot write its kubeconfig")?;
    let (program, arguments) = job.command.split_first().context("there is no command")?;
    let mut command = Command::new(program);
    command.args(arguments).env("KUBECONFIG", file.path()).env("FLAGSHIP_MEMBER", member).envs(job.variables.clone());
    for variable in OVERRIDING_VARIABLES {
        command.env_remove(variable);
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).context("it has no process ID")?;
    // The group may be gone already.
    let signal = |signal| _ = kill_process_group(group, signal);

    let mut stdin = child.stdin.take();
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let mut output = pin!(futures::future::maybe_done(async {
        tokio::join!(relay(stdout, Stream::Stdout, on_line), relay(stderr, Stream::Stderr, on_line))
    }));
    let forward_signals = async {
        while stop.changed().await.is_ok() {
            if let Stop::With(wanted) = *stop.borrow_and_update() {
                signal(wanted);
            }
        }
    };
    let meanwhile = async {
        let others = async { Ok(tokio::join!(&mut output, forward_signals)) };
        tokio::try_join!(input.feed(&mut stdin), others)
    };
    let status = tokio::select! {
        status = child.wait() => status?,
        () = stopped_for_terminal(group) => {
            signal(Signal::KILL);
            bail!("it has asked for the terminal, which the commands cannot share; log in or answer its prompt beforehand");
        }
        Err(error) = meanwhile => {
            signal(Signal::KILL);
            return Err(error.into());
        }
    };
    // A shell's background jobs ignore an interrupt.
    if *stop.borrow() != Stop::No {
        signal(Signal::KILL);
    }
    // What is in the pipes is read whatever the time, since whoever reads our own output may be slow.
    drop(timeout(LEFTOVER_OUTPUT_TIMEOUT, unconstrained(output)).await);
    Ok(status.code().map_or_else(|| Exit::Signal(status.signal().unwrap_or_default()), Exit::Code))
}

/// Waits until the kernel has stopped `child` for using the terminal from the background.
async fn stopped_for_terminal(child: Pid) {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let stopping_signal = || Signal::from_named_raw(waitid(WaitId::Pid(child), options).ok()??.stopping_signal()?);
    while !stopping_signal().is_some_and(|signal| [Signal::TTIN, Signal::TTOU].contains(&signal)) {
        sleep(STOP_CHECK_INTERVAL).await;
    }
}

async fn relay(pipe: Option<impl AsyncRead + Unpin>, stream: Stream, on_line: &impl Fn(Stream, &[u8])) {
    let Some(mut reader) = pipe.map(BufReader::new) else { return };
    let mut line = Vec::new();
    while let Ok(1..) = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        on_line(stream, &line);
        line.clear();
    }
}
