//! A bounded queue of log lines, so that a reader who stops reading cannot stop the daemon.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

const MAX_QUEUED_BYTES: usize = 2 << 20;
/// The pause after each write, which lets a busy daemon's lines share the next.
const WRITE_INTERVAL: Duration = Duration::from_millis(25);
/// How long the last lines may hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The lines that a thread of its own has yet to write. A line that does not fit is dropped whole, and counted.
#[derive(Default)]
pub struct LogQueue {
    state: Mutex<QueueState>,
    has_lines: Condvar,
    is_flushed: Condvar,
}

#[derive(Default)]
struct QueueState {
    lines: Vec<u8>,
    /// How many lines were dropped and not yet reported.
    dropped: u64,
    is_writing: bool,
}

/// Writes what is left in the queue when dropped.
pub struct FlushGuard(pub(super) Arc<LogQueue>);

impl LogQueue {
    /// Starts the thread that writes to `output`. It tells `report` how many lines were dropped once there is room.
    pub fn start(
        mut output: impl Write + Send + 'static,
        report: impl Fn(u64) + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let shared = queue.clone();
        std::thread::Builder::new().name("log".to_owned()).spawn(move || {
            loop {
                let (lines, dropped) = shared.take();
                if dropped > 0 {
                    report(dropped);
                }
                // There is nowhere left to say that this failed.
                drop(output.write_all(&lines));
                std::thread::sleep(WRITE_INTERVAL);
            }
        })?;
        Ok(queue)
    }

    /// Waits for lines, and takes them with the count of those that were dropped after them.
    fn take(&self) -> (Vec<u8>, u64) {
        let mut state = self.state.lock();
        state.is_writing = false;
        self.is_flushed.notify_all();
        self.has_lines.wait_while(&mut state, |state| state.lines.is_empty());
        state.is_writing = true;
        (std::mem::take(&mut state.lines), std::mem::take(&mut state.dropped))
    }
}

/// Each write is one whole line.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.lines.len() + line.len() > MAX_QUEUED_BYTES {
            state.dropped += 1;
            metrics::counter!("flagship_log_lines_dropped_total").increment(1);
        } else {
            state.lines.extend_from_slice(line);
            self.has_lines.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        let is_pending = |state: &mut QueueState| state.is_writing || !state.lines.is_empty();
        self.0.is_flushed.wait_while_for(&mut self.0.state.lock(), is_pending, FLUSH_TIMEOUT);
    }
}

#[test]
fn while_nobody_reads_lines_are_dropped_whole_and_all_are_accounted_for() {
    use std::io::BufRead;

    const LINES: u64 = 10_000;
    let (reader, writer) = io::pipe().unwrap();
    let (sender, reports) = std::sync::mpsc::channel();
    let queue = LogQueue::start(writer, move |dropped| sender.send(dropped).unwrap()).unwrap();
    let line = "x".repeat(999);
    for _ in 0..LINES {
        (&*queue).write_all(format!("{line}\n").as_bytes()).unwrap();
    }
    let mut lines = io::BufReader::new(reader).lines();
    let mut written = 0;
    let mut dropped = 0;
    while written + dropped < LINES {
        assert_eq!(lines.next().unwrap().unwrap(), line);
        written += 1;
        dropped += reports.try_iter().sum::<u64>();
    }
    assert!(written + dropped == LINES && dropped > LINES / 2, "{written} {dropped}");
}
