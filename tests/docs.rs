//! The manual holds together: its links resolve, the README lists every page, other files cite pages that exist, and
//! the README and the chart show the performance page's figures.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

/// Directories that hold nothing written by hand.
const GENERATED: [&str; 4] = [".git", "target", "corpus", "artifacts"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).canonicalize().unwrap()
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        if kind.is_file() {
            files.push(entry.path());
        } else if kind.is_dir() && !GENERATED.iter().any(|name| entry.file_name() == *name) {
            files.extend(files_under(&entry.path()));
        }
    }
    files
}

fn pages() -> Vec<PathBuf> {
    let mut pages = files_under(&root().join("docs"));
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    assert!(!pages.is_empty());
    pages
}

/// The first group of each match.
fn captures(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn without_code_blocks(markdown: &str) -> String {
    markdown.split("```").step_by(2).collect()
}

fn relative_links(markdown: &str) -> Vec<String> {
    let mut links = captures(r"\]\(([^)\s]+)\)", &without_code_blocks(markdown));
    links.retain(|link| !link.contains("://"));
    links
}

/// The anchors that GitHub gives to the headings.
fn anchors(markdown: &str) -> Vec<String> {
    let anchor = |heading: &String| {
        heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    captures(r"(?m)^#+ (.+)$", &without_code_blocks(markdown)).iter().map(anchor).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists()
        && (anchor.is_empty() || anchors(&fs::read_to_string(target).unwrap()).iter().any(|known| known == anchor))
}

/// A table row's cells by column.
type Row<'a> = BTreeMap<&'a str, &'a str>;

/// The rows of the benchmark's table of real API servers, or of the README's excerpt.
fn figures(markdown: &str) -> Vec<Row<'_>> {
    let table = markdown.lines().skip_while(|line| !line.starts_with("| Work |"));
    let mut lines = table.map_while(|line| Some(line.strip_prefix('|')?.strip_suffix('|')?.split('|').map(str::trim)));
    let header = lines.next().expect("there is no table of figures");
    let rows: Vec<Row> = lines.skip(1).map(|cells| header.clone().zip(cells).collect()).collect();
    assert!(!rows.is_empty());
    rows
}

fn read(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

#[test]
fn the_readme_quotes_the_performance_page() {
    let readme = read("README.md");
    let page = read("docs/reference/performance.md");
    let measured = figures(&page);
    for quoted in figures(&readme) {
        let is_source = |row: &Row| quoted.iter().all(|(column, cell)| row.get(column) == Some(cell));
        assert!(measured.iter().any(is_source), "{quoted:?} is not on the performance page; run scripts/figures.py");
    }
}

#[test]
fn the_readme_has_no_measured_figure_outside_its_table() {
    let readme = read("README.md");
    let (_, section) = readme.split_once("\n## Performance\n").expect("the README has no figures");
    for line in section.lines().take_while(|line| !line.starts_with("## ")).filter(|line| !line.starts_with('|')) {
        let stray = captures(r"([\d.]+ ?(?:×|%|(?:[KMG]iB|[mµ]?s)\b))", line);
        assert!(stray.is_empty(), "nothing keeps {stray:?} current");
    }
}

#[test]
fn the_chart_shows_the_performance_page() {
    let page = read("docs/reference/performance.md");
    let mut expected = Vec::new();
    for row in figures(&page) {
        if row["Budget"].starts_with("at most") && row["Budget"].contains('×') {
            let verdict = if row["Budget"].ends_with(": met") { "met" } else { "missed" };
            expected.push(format!("{}, {verdict}", row["Compared"]));
        }
    }
    assert!(!expected.is_empty());
    let drawn = captures(r">([^<>]+, (?:met|missed))<", &read("docs/reference/performance.svg"));
    assert_eq!(drawn, expected, "run scripts/figures.py");
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages().into_iter().chain([root().join("README.md")]) {
        for link in relative_links(&fs::read_to_string(&page).unwrap()) {
            if !resolves(&page, &link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_indexes_every_page() {
    let readme = read("README.md");
    let (_, index) = readme.split_once("\n## Documentation\n").expect("the README has no index");
    let indexed: BTreeSet<PathBuf> = relative_links(index).iter().map(|link| root().join(link)).collect();
    let missing: Vec<PathBuf> = pages().into_iter().filter(|page| !indexed.contains(page)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn every_page_that_a_file_cites_exists() {
    let mut cited = Vec::new();
    for file in files_under(&root()) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        // The start of the pattern leaves out the paths in other sites' URLs.
        for path in captures(r"(?:^|[^\w/]|\./)(docs/[\w/-]+\.\w+(?:#[\w-]+)?)", &text) {
            cited.push((file.clone(), path));
        }
    }
    assert!(!cited.is_empty());
    cited.retain(|(_, path)| !resolves(&root().join("README.md"), path));
    assert!(cited.is_empty(), "{cited:#?}");
}

#[test]
fn a_missing_page_or_heading_is_noticed() {
    let directory = tempfile::tempdir().unwrap();
    let page = directory.path().join("page.md");
    let text = "# The hub's `join`, again\n```sh\n# comment [a](in-code.md)\n```\n\
                [a](#the-hubs-join-again) [b](page.md) [c](https://example.com) [d](gone.md) [e](page.md#comment)";
    fs::write(&page, text).unwrap();
    let broken: Vec<String> = relative_links(text).into_iter().filter(|link| !resolves(&page, link)).collect();
    assert_eq!(broken, ["gone.md", "page.md#comment"]);
}
