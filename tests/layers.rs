//! Imports point down the list of layers only, and no module imports another.

use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the top. A layer may use itself and those after it.
const LAYERS: [&str; 10] = ["cli", "daemon", "modules", "link", "members", "runtime", "k8s", "net", "api", "util"];

/// A path from the crate's root, such as `["net", "tls", "Trust"]`.
type ItemPath = Vec<String>;

fn source_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}

/// The items that one path or `use` tree names, when it is read in `scope`.
fn resolve(mut scope: ItemPath, tokens: &[TokenTree]) -> Vec<ItemPath> {
    match tokens {
        [TokenTree::Ident(name), rest @ ..] => {
            match name.to_string().as_str() {
                "crate" => scope.clear(),
                "super" => drop(scope.pop()),
                "self" => {}
                name => scope.push(name.to_owned()),
            }
            match rest {
                [first, second, rest @ ..] if is_punct(first, ':') && is_punct(second, ':') => resolve(scope, rest),
                _ => vec![scope],
            }
        }
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            let trees = tokens.split(|token| is_punct(token, ',')).filter(|tree| !tree.is_empty());
            trees.flat_map(|tree| resolve(scope.clone(), tree)).collect()
        }
        _ => vec![scope],
    }
}

/// Every item that the code of `module` names by a path from `crate` or `super`, in imports, expressions and macros.
fn named_items(module: &ItemPath, code: TokenStream) -> Vec<ItemPath> {
    let tokens: Vec<_> = code.into_iter().collect();
    let mut items = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match (&tokens[..index], token) {
            ([.., TokenTree::Ident(keyword), TokenTree::Ident(name)], TokenTree::Group(body)) if keyword == "mod" => {
                let inner = [&module[..], &[name.to_string()]].concat();
                items.extend(named_items(&inner, body.stream()));
            }
            (_, TokenTree::Group(group)) => items.extend(named_items(module, group.stream())),
            // `pub(crate)` is no path, and the second `super` of two is not the start of one.
            (before, TokenTree::Ident(name)) if name == "crate" || name == "super" => {
                let is_path = tokens.get(index + 1).is_some_and(|next| is_punct(next, ':'));
                let is_start = !matches!(before, [.., a, b] if is_punct(a, ':') && is_punct(b, ':'));
                if is_path && is_start {
                    items.extend(resolve(module.clone(), &tokens[index..]));
                }
            }
            _ => {}
        }
    }
    items
}

fn rank(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|known| *known == layer)
}

/// What `code`, as the source of `module`, names and may not.
fn violations(module: &str, code: &str) -> Vec<String> {
    let module: ItemPath = module.split("::").map(str::to_owned).collect();
    let own_rank = rank(&module[0]).unwrap_or_else(|| panic!("`{}` is in no layer; move it into one", module[0]));
    let is_allowed = |item: &ItemPath| match item.first().map(String::as_str) {
        Some("modules") if module[0] == "modules" => item.get(1) == module.get(1),
        Some(layer) => rank(layer).is_some_and(|rank| rank >= own_rank),
        // A glob of the root would bring in every layer.
        None => false,
    };
    let items = named_items(&module, code.parse().unwrap());
    items.iter().filter(|item| !is_allowed(item)).map(|item| item.join("::")).collect()
}

#[test]
fn imports_point_down_and_no_module_imports_another() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut checked = 0;
    let mut found = Vec::new();
    for file in source_files(&root) {
        let module = file.strip_prefix(&root).unwrap().with_extension("").to_str().unwrap().replace('/', "::");
        // The two roots declare the layers, and are in none.
        if module != "lib" && module != "main" {
            let items = violations(&module, &std::fs::read_to_string(&file).unwrap());
            found.extend(items.iter().map(|item| format!("{module} uses {item}")));
            checked += 1;
        }
    }
    assert!(checked > LAYERS.len(), "the sources were not found");
    assert!(found.is_empty(), "move what is shared to a lower layer:\n{}", found.join("\n"));
}

#[test]
fn every_spelling_of_a_forbidden_import_is_found() {
    assert_eq!(violations("net::pool", "use crate::{api::A, k8s::{b::B, C}};"), ["k8s::b::B", "k8s::C"]);
    assert_eq!(violations("net::pool", "fn f(x: crate::cli::X) { g!(crate::daemon::y()) }"), ["cli::X", "daemon::y"]);
    assert_eq!(violations("net::pool", "use super::super::members::M;"), ["members::M"]);
    assert_eq!(violations("modules::proxy", "use super::agent::Config;"), ["modules::agent::Config"]);
    assert_eq!(violations("modules::proxy::call", "use crate::modules::*;"), ["modules"]);
    assert_eq!(violations("util", "use super::*;"), [""]);
    let allowed = "use crate::{modules::proxy::A, net::B}; pub(super) fn f() {} mod tests { use super::*; }";
    assert_eq!(violations("modules::proxy", allowed), [""; 0]);
}
