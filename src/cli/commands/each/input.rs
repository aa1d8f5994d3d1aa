//! Standard input, which every member's command gets in full, as `kubectl apply -f -` needs it.

use std::io::{IsTerminal, Read};

use tokio::{io::AsyncWriteExt, process::ChildStdin, sync::watch};

const MAX_INPUT_BYTES: usize = 64 << 20;
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum InputError {
    #[error("standard input is longer than 64 MiB; put it in a file")]
    TooLong,
    #[error("cannot read standard input: {0}")]
    Unreadable(std::io::ErrorKind),
}

/// What has been read so far. Nothing waits for its end, since a pipe that was merely inherited may have none.
pub struct SharedInput(watch::Receiver<Recording>);

#[derive(Default)]
struct Recording {
    bytes: Vec<u8>,
    end: Option<Result<(), InputError>>,
}

impl SharedInput {
    /// A terminal counts as empty, since several commands cannot share one.
    pub fn from_stdin() -> Self {
        let (sender, receiver) = watch::channel(Recording::default());
        std::thread::spawn(move || {
            let end = if std::io::stdin().is_terminal() { Ok(()) } else { record(std::io::stdin(), &sender) };
            sender.send_modify(|recording| recording.end = Some(end));
        });
        Self(receiver)
    }

    /// Copies the input to `stdin`, which is left open after an error, so that a part never looks like the whole.
    pub async fn feed(&self, stdin: &mut Option<ChildStdin>) -> Result<(), InputError> {
        let mut recording = self.0.clone();
        let mut sent = 0;
        while let Some(pipe) = stdin {
            let has_news = |recording: &Recording| recording.bytes.len() > sent || recording.end.is_some();
            let news = recording.wait_for(has_news).await.map(|recording| {
                let chunk: Vec<u8> = recording.bytes[sent..].iter().take(CHUNK_BYTES).copied().collect();
                (chunk, recording.end.clone())
            });
            match news.unwrap_or_default() {
                (chunk, Some(Err(error))) if chunk.is_empty() => return Err(error),
                // A command need not read its input.
                (chunk, _) => {
                    sent += chunk.len();
                    if chunk.is_empty() || pipe.write_all(&chunk).await.is_err() {
                        *stdin = None;
                    }
                }
            }
        }
        Ok(())
    }
}

fn record(mut input: impl Read, sender: &watch::Sender<Recording>) -> Result<(), InputError> {
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        match input.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Ok(length) if sender.borrow().bytes.len() + length > MAX_INPUT_BYTES => return Err(InputError::TooLong),
            Ok(length) => sender.send_modify(|recording| recording.bytes.extend_from_slice(&chunk[..length])),
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(InputError::Unreadable(error.kind())),
        }
    }
}
