//! The status page. It is whole without its script, which only filters and refreshes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::LazyLock,
};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;

use super::{AgentRow, Expiry, MemberRow, ModuleRow, ObjectRow, Overview};
use crate::util::text::truncate;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
/// The most expiries on the page. There can be one for each Secret in the fleet.
const MAX_EXPIRIES: usize = 2000;
const MAX_TEXT_BYTES: usize = 600;

/// The Content-Security-Policy, which allows this very style and script, and fetching the page again.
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

/// A row of plain text. Only [`Table::html`] makes markup of them, so none can miss being escaped.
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
    max_shown: usize,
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
        let Self { id, title, verb, .. } = self;
        let all = self.rows.len();
        let fine = self.count(Level::Good) + self.count(Level::Warning);
        let worst = [Level::Bad, Level::Warning, Level::Unknown].into_iter().find(|&level| self.count(level) > 0);
        let class = worst.unwrap_or(Level::Good).class();
        let warning = self.rows.iter().find(|row| row.level == Level::Warning);
        let note = warning.map(|row| format!(", {} {}", self.count(Level::Warning), escape(&row.state).to_lowercase()));
        let note = note.unwrap_or_default();
        format!(
            "<a id=\"{id}-tile\" class=\"{class}\" href=\"#{id}\">{title}\
             <b>{fine} <small>of {all} {verb}{note}</small></b></a>"
        )
    }

    fn html(&self) -> String {
        let Self { id, title, .. } = self;
        let headings: String = self.headings.iter().map(|text| format!("<th scope=\"col\">{text}</th>")).collect();
        let row = |Row { name, level, state, cells }: &Row| {
            let cells: String = cells.iter().map(|text| format!("<td>{}</td>", escape(text))).collect();
            let class = level.class();
            let name = escape(name);
            let state = escape(state);
            format!("<tr class=\"{class}\"><th scope=\"row\">{name}</th><td class=\"state\">{state}</td>{cells}</tr>\n")
        };
        let rows: String = self.rows.iter().take(self.max_shown).map(row).collect();
        let rest = match self.rows.len().saturating_sub(self.max_shown) {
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

/// A time such as `in 3 days` or `5 min ago`.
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

fn module_row(module: &ModuleRow) -> Row {
    let (level, state, detail) = match (module.running, module.is_healthy()) {
        (false, _) => (Level::Bad, "Failed", module.last_failure.clone()),
        (true, false) => (Level::Bad, "Waiting", format!("for {}", module.waiting_for.join("; "))),
        (true, true) if module.restarts > 0 => (Level::Warning, "Restarted", module.last_failure.clone()),
        (true, true) => (Level::Good, "Running", String::new()),
    };
    Row { name: module.name.clone(), level, state: state.to_owned(), cells: vec![module.restarts.to_string(), detail] }
}

fn member_row(member: &MemberRow, now: Timestamp) -> Row {
    let level = member.ready.map_or(Level::Unknown, |is_ready| if is_ready { Level::Good } else { Level::Bad });
    let latency = member.latency_ms.map(|ms| format!("{ms:.*} ms", usize::from(ms < 10.0))).unwrap_or_default();
    let version = member.version.clone().unwrap_or_default();
    let problem = match member.down_since {
        Some(at) => format!("Down since {} ({}): {}", utc(at), relative(at, now), member.message),
        None => member.message.clone(),
    };
    let cells = vec![member.transport.clone(), version, latency, pairs(&member.labels), problem];
    Row { name: member.name.clone(), level, state: member.reason.clone(), cells }
}

/// The row of a view or a grant.
fn object_row(object: &ObjectRow) -> Row {
    let level = match object.ready {
        None => Level::Unknown,
        Some(false) => Level::Bad,
        Some(true) if object.message.is_empty() => Level::Good,
        Some(true) => Level::Warning,
    };
    let until = object.expires.map(|at| format!(", until {}", utc(at))).unwrap_or_default();
    let cells = vec![object.members.to_string(), object.summary.clone() + &until, object.message.clone()];
    Row { name: object.name.clone(), level, state: object.reason.clone(), cells }
}

fn agent_row(agent: &AgentRow, now: Timestamp) -> Row {
    let (level, state) = if agent.connected { (Level::Good, "Connected") } else { (Level::Bad, "Disconnected") };
    let since = agent.connected_at.map_or("never".to_owned(), |at| relative(at, now));
    let cells = vec![agent.mode.clone(), agent.version.clone(), agent.replica.clone(), since];
    Row { name: agent.name.clone(), level, state: state.to_owned(), cells }
}

fn expiry_row(expiry: &Expiry, now: Timestamp) -> Row {
    let (level, state) = match expiry.at.duration_since(now) {
        left if !left.is_positive() => (Level::Bad, "Expired"),
        _ if expiry.is_near(now) => (Level::Warning, "Expiring"),
        _ => (Level::Good, "Valid"),
    };
    let cells = vec![expiry.kind.replace('_', " "), relative(expiry.at, now), utc(expiry.at)];
    Row { name: expiry.title(), level, state: state.to_owned(), cells }
}

/// The tables that have rows, the ones with problems first.
fn tables(overview: &Overview) -> Vec<Table<'static>> {
    let now = overview.time;
    let table = |id, title, verb, headings, rows| Table { id, title, verb, headings, rows, max_shown: usize::MAX };
    let mut expiries: Vec<Row> = overview.expiries.iter().map(|expiry| expiry_row(expiry, now)).collect();
    expiries.sort_by_key(|row| row.level == Level::Good);
    let members = overview.members.iter().flatten().map(|member| member_row(member, now)).collect();
    let agents = overview.agents.iter().map(|agent| agent_row(agent, now)).collect();
    let modules = overview.modules.iter().map(module_row).collect();
    let objects = |rows: &[ObjectRow]| rows.iter().map(object_row).collect();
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
        table("views", "Views", "ready", &["Name", "State", "Members", "Serves", "Problem"], objects(&overview.views)),
        table(
            "grants",
            "Grants",
            "ready",
            &["Name", "State", "Members", "Gives", "Problem"],
            objects(&overview.grants),
        ),
        Table {
            max_shown: MAX_EXPIRIES,
            ..table("expiries", "Expiries", "valid", &["Of", "State", "Kind", "Expires", "At"], expiries)
        },
        table("modules", "Modules", "healthy", &["Name", "State", "Restarts", "Detail"], modules),
    ];
    tables.retain(|table| !table.rows.is_empty());
    // A module that fails may be the cause of everything else.
    tables.sort_by_key(|table| (table.count(Level::Bad) == 0, table.id != "modules" || table.count(Level::Bad) == 0));
    tables
}

/// The number of bad rows. An agent that is away is one problem, although its member shows it too.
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
        overview.waiting_for.iter().map(|gate| format!("<p class=\"notice bad\">Not ready. {}</p>", escape(gate)));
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
            "members": [{
                "name": text, "reason": text, "message": text, "transport": text, "version": text,
                "labels": {text: text},
            }],
            "agents": [{"name": text, "mode": text, "version": text, "replica": text}],
            "views": [{"name": text, "reason": text, "message": text, "summary": text}],
            "grants": [{"name": text, "reason": text, "message": text, "summary": text}],
            "expiries": [{"kind": text, "subject": {text: text}}],
        })));
        assert!(!page.contains("<hostile"));
        assert_eq!(page.matches("&lt;hostile a=&quot;&amp;&quot;&gt;").count(), 26);
    }

    #[test]
    fn tables_with_problems_come_first() {
        let order = |is_running: bool| {
            let members = json!([{"ready": true}]);
            let modules = json!([{"running": is_running}]);
            let all = overview(json!({"members": members, "agents": [{}], "modules": modules}));
            tables(&all).iter().map(|table| table.id).collect::<Vec<_>>()
        };
        assert_eq!([order(true), order(false)], [["agents", "members", "modules"], ["modules", "agents", "members"]]);
    }

    #[test]
    fn an_hour_is_soon_for_a_certificate_but_not_for_a_token() {
        let state = |kind: &str, second| {
            let expiry =
                Expiry { kind: kind.to_owned(), at: Timestamp::from_second(second).unwrap(), ..Expiry::default() };
            expiry_row(&expiry, Timestamp::UNIX_EPOCH).state
        };
        let states = [state("tls_certificate", 3600), state("acr_token", 3600), state("token", 60), state("token", 0)];
        assert_eq!(states, ["Expiring", "Valid", "Expiring", "Expired"]);
    }
}
