//! The `log` section of the config, and the subscriber that it sets up.

mod aliases;
mod fields;
mod queue;

use std::io::IsTerminal;

use serde::{Deserialize, Serialize};
use tracing_subscriber::EnvFilter;

use self::{
    fields::PlainFields,
    queue::{FlushGuard, LogQueue},
};
use crate::util::config::{Invalid, require};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub level: String,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { level: "info".to_owned(), format: LogFormat::Text }
    }
}

impl LogConfig {
    pub fn validate(&self) -> Result<(), Invalid> {
        // A bare word is a valid filter for a target of that name, so a mistyped level would silence the log.
        let names_a_level = |directive: &str| {
            let level = directive.rsplit('=').next().unwrap_or_default();
            !level.is_empty() && level.parse::<tracing::level_filters::LevelFilter>().is_ok()
        };
        require(
            self.level.split(',').all(names_a_level) && EnvFilter::try_new(&self.level).is_ok(),
            "log.level",
            "must be error, warn, info, debug or trace, optionally followed by overrides such as `,audit=off`",
        )
    }

    /// Sends logs to standard error. Keep the guard until the exit.
    pub fn install(&self) -> std::io::Result<FlushGuard> {
        let report = |lines: u64| tracing::error!(lines, "dropped log lines, as standard error was not read in time");
        let queue = LogQueue::start(std::io::stderr(), report)?;
        // These libraries log headers and bodies at their verbose levels, and with them credentials.
        let silenced = "h2=off,hyper=off,kube_client=off,tungstenite=off";
        let filter = EnvFilter::new(format!("{},{silenced}", aliases::expand(&self.level)));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(queue.clone());
        match self.format {
            LogFormat::Text if std::io::stderr().is_terminal() => logs.with_ansi(true).init(),
            LogFormat::Text => logs.with_ansi(false).fmt_fields(PlainFields).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
        // The usual hook writes to standard error itself, and would block.
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Ok(FlushGuard(queue))
    }
}
