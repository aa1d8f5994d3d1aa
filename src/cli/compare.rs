//! `compare`, and how its report is shown.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use serde_json::Value;

use super::{
    block_on,
    commands::compare::{self, CompareOptions, CompareReport, Comparison, Difference, Group},
    output::{Format, print, printable, say},
};
use crate::util::{
    error::describe,
    text::{first_few, truncate},
};

const DRIFT_EXIT_CODE: u8 = 1;
const UNKNOWN_EXIT_CODE: u8 = 2;
const MAX_SHOWN_VALUE_BYTES: usize = 120;
/// How much of what two long values start with is shown.
const SHOWN_PREFIX_BYTES: usize = 30;

#[derive(Args)]
#[command(after_help = "It ignores status and what servers assign, and never prints a Secret's values. \
Exits with 0 if all members are alike, 1 if some differ, and 2 if it cannot tell.

Examples:
  flagship compare deploy/web -n shop --context all
  flagship local -- flagship compare configmaps -n shop")]
pub struct CompareArguments {
    #[arg(value_name = "KIND[/NAME]")]
    subject: String,
    /// The objects' namespace [default: the context's]
    #[arg(long, short)]
    namespace: Option<String>,
    /// Compare the objects of every namespace
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Compare only the objects with these labels
    #[arg(long, short = 'l')]
    selector: Option<String>,
    /// The kubeconfig that has the view [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The view's context [default: the current one]
    #[arg(long)]
    context: Option<String>,
    /// Print the result for programs
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

pub fn run(arguments: CompareArguments) -> ExitCode {
    report(&arguments).unwrap_or_else(|error| {
        say(&format!("error: {}", describe(&*error)));
        UNKNOWN_EXIT_CODE.into()
    })
}

fn report(arguments: &CompareArguments) -> anyhow::Result<ExitCode> {
    let options = CompareOptions {
        kubeconfig: arguments.kubeconfig.as_deref(),
        context: arguments.context.as_deref(),
        subject: &arguments.subject,
        namespace: arguments.namespace.as_deref(),
        all_namespaces: arguments.all_namespaces,
        selector: arguments.selector.as_deref().unwrap_or_default(),
    };
    let report = block_on(compare::run(&options))?;
    match arguments.output {
        Some(format) => format.print(&report)?,
        None => print(
            &lines(&report, arguments.all_namespaces).iter().map(|line| printable(line) + "\n").collect::<String>(),
        )?,
    }
    for (member, problem) in &report.unreadable {
        say(&format!("error: cannot read {member}: {problem}"));
    }
    Ok(match (report.objects.iter().all(Comparison::is_alike), report.unreadable.is_empty()) {
        (false, _) => DRIFT_EXIT_CODE.into(),
        (true, false) => UNKNOWN_EXIT_CODE.into(),
        (true, true) => ExitCode::SUCCESS,
    })
}

fn lines(CompareReport { resource, objects, .. }: &CompareReport, shows_namespace: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for object in objects.iter().filter(|object| objects.len() == 1 || !object.is_alike()) {
        let Some((usual, others)) = object.groups.split_first() else { continue };
        let place = if shows_namespace && !object.namespace.is_empty() {
            format!(" in {}", object.namespace)
        } else {
            String::new()
        };
        let title = format!("{resource}/{}{place}", object.name);
        lines.push(format!("{title}: {} alike ({})", usual.members.len(), first_few(&usual.members, ", ")));
        for Group { members, differences } in others {
            match differences.as_slice() {
                [only] => lines.push(format!("  {}: {}", members.join(", "), sentence(only))),
                _ => {
                    lines.push(format!("  {}:", members.join(", ")));
                    lines.extend(differences.iter().map(|difference| format!("    {}", sentence(difference))));
                }
            }
        }
        lines.extend((!object.missing.is_empty()).then(|| format!("  {}: missing", object.missing.join(", "))));
    }
    if objects.len() > 1 {
        let alike = objects.iter().filter(|object| object.is_alike()).count();
        lines.push(format!("{alike} of {} {resource} are alike on every member that was read", objects.len()));
    }
    lines
}

fn sentence(Difference { field, value, usual, hidden }: &Difference) -> String {
    let text =
        |value: &Value| value.as_str().filter(|text| !text.is_empty()).map_or_else(|| value.to_string(), str::to_owned);
    match (value, usual) {
        (Some(_), Some(_)) if *hidden => format!("{field} differs"),
        (Some(value), Some(usual)) => {
            // A number and a string may read the same.
            let texts = if text(value) == text(usual) {
                [value, usual].map(Value::to_string)
            } else {
                [value, usual].map(text)
            };
            let [value, usual] = from_first_difference(&texts);
            format!("{field} is {value}, not {usual}")
        }
        (Some(value), None) => format!("{field} is {}, not unset", truncate(&text(value), MAX_SHOWN_VALUE_BYTES)),
        (None, usual) => {
            format!(
                "{field} is unset, not {}",
                truncate(&usual.as_ref().map(text).unwrap_or_default(), MAX_SHOWN_VALUE_BYTES)
            )
        }
    }
}

/// Two texts, which if they are long are cut to the place where they part.
fn from_first_difference([left, right]: &[String; 2]) -> [String; 2] {
    let common = left.bytes().zip(right.bytes()).take_while(|(left, right)| left == right).count();
    let is_long = left.len().max(right.len()) > MAX_SHOWN_VALUE_BYTES;
    let start = if is_long { left.floor_char_boundary(common.saturating_sub(SHOWN_PREFIX_BYTES)) } else { 0 };
    let ellipsis = if start > 0 { "..." } else { "" };
    [left, right]
        .map(|text| format!("{ellipsis}{}", truncate(&text[start..], MAX_SHOWN_VALUE_BYTES)).replace('\n', "\\n"))
}

#[test]
fn long_values_are_shown_from_where_they_part() {
    let text = |end: &str| format!("{}\nlevel: {end}", "é".repeat(200));
    let [left, right] = from_first_difference(&[text("info"), text("debug")]);
    assert_eq!([left, right], ["info", "debug"].map(|end| format!("...{}\\nlevel: {end}", "é".repeat(11))));
}
