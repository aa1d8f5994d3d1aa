//! The status page. It is whole without its script, which only filters and refreshes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::LazyLock,
};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;

use super::{AgentRow, Expiry, MemberRow, ModuleRow, Overview};
use crate::util::text::truncate;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
/// There can be one for each Secret in the fleet.
const MAX_EXPIRIES: usize = 2000;
const MAX_TEXT_BYTES: usize = 600;

/// Allows this very style and script, and fetching the page again.
pub static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Good,
    Unknown,
    Warning,
    Bad,
}

/// Cells are plain text. Only [`Table::html`] makes markup of them, so none can miss being escaped.
struct Row {
    name: String,
    level: Level,
    state: String,
    cells: Vec<String>,
}

struct Table<'a> {
    id: &'a str,
    title: &'a str,
    /// What the rows that are not bad are.
    verb: &'a str,
    headings: &'a [&'a str],
    rows: Vec<Row>,
    most_shown: usize,
}

fn escape(text: &str) -> String {
    let text = truncate(text, MAX_TEXT_BYTES);
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

impl Level {
    fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Unknown => "unknown",
            Self::Warning => "warning",
            Self::Bad => "bad",
        }
    }
}

impl Table<'_> {
    fn count(&self, level: Level) -> usize {
        self.rows.iter().filter(|row| row.level == level).count()
    }

    fn tile(&self) -> String {
        let (Self { id, title, verb, .. }, all) = (self, self.rows.len());
        let fine = self.count(Level::Good) + self.count(Level::Warning);
        let worst = [Level::Bad, Level::Warning, Level::Unknown].into_iter().find(|&level| self.count(level) > 0);
        let class = worst.unwrap_or(Level::Good).class();
        let warning = self.rows.iter().find(|row| row.level == Level::Warning);
        let note = warning.map(|row| format!(", {} {}", self.count(Level::Warning), escape(&row.state).to_lowercase()));
        let note = note.unwrap_or_default();
        format!(
            "<a id=\"{id}-tile\" class=\"{class}\" href=\"#{id}\">{title}<b>{fine} <small>of {all} {verb}{note}</small></b></a>"
        )
    }

    fn html(&self) -> String {
        let Self { id, title, .. } = self;
        let headings: String = self.headings.iter().map(|text| format!("<th scope=\"col\">{text}</th>")).collect();
        let row = |Row { name, level, state, cells }: &Row| {
            let cells: String = cells.iter().map(|text| format!("<td>{}</td>", escape(text))).collect();
            let (class, name, state) = (level.class(), escape(name), escape(state));
            format!("<tr class=\"{class}\"><th scope=\"row\">{name}</th><td class=\"state\">{state}</td>{cells}</tr>\n")
        };
        let rows: String = self.rows.iter().take(self.most_shown).map(row).collect();
        let rest = match self.rows.len().saturating_sub(self.most_shown) {
            0 => String::new(),
            rest => format!("<p>{rest} more are in <a href=\"status.json\">status.json</a>.</p>"),
        };
        format!(
            "<section id=\"{id}\"><h2 id=\"{id}-title\">{title}</h2>\
             <div class=\"rows\" role=\"group\" tabindex=\"0\" aria-labelledby=\"{id}-title\">\
             <table aria-labelledby=\"{id}-title\"><thead><tr>{headings}</tr></thead><tbody>\n{rows}</tbody></table>\
             </div>{rest}</section>\n"
        )
    }
}

fn pairs(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

/// Such as `in 3 days` or `5 min ago`.
fn relative(at: Timestamp, now: Timestamp) -> String {
    let span = match at.duration_since(now).as_secs().abs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    };
    if at > now { format!("in {span}") } else { format!("{span} ago") }
}

fn utc(at: Timestamp) -> String {
    at.strftime("%F %T UTC").to_string()
}

fn module(it: &ModuleRow) -> Row {
    let (level, state, detail) = match (it.running, it.is_healthy()) {
        (false, _) => (Level::Bad, "Failed", it.last_failure.clone()),
        (true, false) => (Level::Bad, "Waiting", format!("for {}", it.waiting_for.join("; "))),
        (true, true) if it.restarts > 0 => (Level::Warning, "Restarted", it.last_failure.clone()),
        (true, true) => (Level::Good, "Running", String::new()),
    };
    Row { name: it.name.clone(), level, state: state.to_owned(), cells: vec![it.restarts.to_string(), detail] }
}

fn member(it: &MemberRow) -> Row {
    let level = it.ready.map_or(Level::Unknown, |is_ready| if is_ready { Level::Good } else { Level::Bad });
    let latency = it.latency_ms.map(|ms| format!("{ms:.*} ms", usize::from(ms < 10.0))).unwrap_or_default();
    let version = it.version.clone().unwrap_or_default();
    let cells = vec![it.transport.clone(), version, latency, pairs(&it.labels), it.message.clone()];
    Row { name: it.name.clone(), level, state: it.reason.clone(), cells }
}

fn agent(it: &AgentRow, now: Timestamp) -> Row {
    let (level, state) = if it.connected { (Level::Good, "Connected") } else { (Level::Bad, "Disconnected") };
    let since = it.connected_at.map_or("never".to_owned(), |at| relative(at, now));
    let cells = vec![it.mode.clone(), it.version.clone(), it.replica.clone(), since];
    Row { name: it.name.clone(), level, state: state.to_owned(), cells }
}

fn expiry(it: &Expiry, now: Timestamp) -> Row {
    let (level, state) = match it.at.duration_since(now) {
        left if !left.is_positive() => (Level::Bad, "Expired"),
        _ if it.is_near(now) => (Level::Warning, "Expiring"),
        _ => (Level::Good, "Valid"),
    };
    let cells = vec![it.kind.replace('_', " "), relative(it.at, now), utc(it.at)];
    Row { name: pairs(&it.subject), level, state: state.to_owned(), cells }
}

/// Those with rows, the ones with problems first.
fn tables(overview: &Overview) -> Vec<Table<'static>> {
    let now = overview.time;
    let table = |id, title, verb, headings, rows| Table { id, title, verb, headings, rows, most_shown: usize::MAX };
    let mut expiries: Vec<Row> = overview.expiries.iter().map(|it| expiry(it, now)).collect();
    expiries.sort_by_key(|row| row.level == Level::Good);
    let members = overview.members.iter().flatten().map(member).collect();
    let agents = overview.agents.iter().map(|it| agent(it, now)).collect();
    let modules = overview.modules.iter().map(module).collect();
    let mut tables = vec![
        table(
            "members",
            "Members",
            "ready",
            &["Name", "State", "Transport", "Version", "Latency", "Labels", "Problem"],
            members,
        ),
        table(
            "agents",
            "Agents",
            "connected",
            &["Name", "State", "Mode", "Version", "Replica", "Last connected"],
            agents,
        ),
        Table {
            most_shown: MAX_EXPIRIES,
            ..table("expiries", "Expiries", "valid", &["Of", "State", "Kind", "Expires", "At"], expiries)
        },
        table("modules", "Modules", "healthy", &["Name", "State", "Restarts", "Detail"], modules),
    ];
    tables.retain(|table| !table.rows.is_empty());
    // A module that fails may be the cause of everything else.
    tables.sort_by_key(|table| (table.count(Level::Bad) == 0, table.id != "modules" || table.count(Level::Bad) == 0));
    tables
}

/// An agent that is away is one problem, although its member shows it too.
fn count_problems(tables: &[Table]) -> usize {
    let mut clusters = HashSet::new();
    let rows = tables.iter().flat_map(|table| table.rows.iter().map(|row| (table.id, row)));
    let bad = rows.filter(|(_, row)| row.level == Level::Bad);
    bad.filter(|(id, row)| !matches!(*id, "members" | "agents") || clusters.insert(&row.name)).count()
}

pub fn render(overview: &Overview) -> String {
    let tables = tables(overview);
    let problems = overview.waiting_for.len() + count_problems(&tables);
    let (class, verdict) = match problems {
        0 => ("good", "No problems".to_owned()),
        1 => ("bad", "1 problem".to_owned()),
        _ => ("bad", format!("{problems} problems")),
    };
    let role = overview.leader.map_or("agent", |is_leader| if is_leader { "leader" } else { "follower" });
    let waiting =
        overview.waiting_for.iter().map(|it| format!("<p class=\"notice bad\">Not ready. {}</p>", escape(it)));
    let empty = overview.members.as_ref().filter(|members| members.is_empty());
    let empty =
        empty.map(|_| "<p class=\"notice\">No members yet. Add one with <code>flagship join</code>.</p>".into());
    format!(
        include_str!("page.html"),
        style = STYLE,
        script = SCRIPT,
        class = class,
        verdict = verdict,
        about = escape(&format!("{} · {role} · {}", overview.version, utc(overview.time))),
        notices = waiting.chain(empty).collect::<String>(),
        tiles = tables.iter().map(Table::tile).collect::<String>(),
        tables = tables.iter().map(Table::html).collect::<String>(),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn overview(value: serde_json::Value) -> Overview {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn no_field_becomes_markup() {
        let text = "<hostile a=\"&\">";
        let page = render(&overview(json!({
            "version": text, "waiting_for": [text],
            "modules": [{"name": text, "last_failure": text}, {"running": true, "waiting_for": [text]}],
            "members": [{"name": text, "reason": text, "message": text, "transport": text, "version": text, "labels": {text: text}}],
            "agents": [{"name": text, "mode": text, "version": text, "replica": text}],
            "expiries": [{"kind": text, "subject": {text: text}}],
        })));
        assert!(!page.contains("<hostile"));
        assert_eq!(page.matches("&lt;hostile a=&quot;&amp;&quot;&gt;").count(), 19);
    }

    #[test]
    fn tables_with_problems_come_first() {
        let order = |is_running: bool| {
            let (members, modules) = (json!([{"ready": true}]), json!([{"running": is_running}]));
            let all = overview(json!({"members": members, "agents": [{}], "modules": modules}));
            tables(&all).iter().map(|table| table.id).collect::<Vec<_>>()
        };
        assert_eq!([order(true), order(false)], [["agents", "members", "modules"], ["modules", "agents", "members"]]);
    }

    #[test]
    fn an_hour_is_soon_for_a_certificate_but_not_for_a_token() {
        let state = |kind: &str, second| {
            let it = Expiry { kind: kind.to_owned(), at: Timestamp::from_second(second).unwrap(), ..Expiry::default() };
            expiry(&it, Timestamp::UNIX_EPOCH).state
        };
        let states = [state("tls_certificate", 3600), state("acr_token", 3600), state("token", 60), state("token", 0)];
        assert_eq!(states, ["Expiring", "Valid", "Expiring", "Expired"]);
    }
}
