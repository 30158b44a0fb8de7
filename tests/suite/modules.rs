//! The modules form layers, in the order of the table in docs/architecture.md.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

fn is_word(token: Option<&TokenTree>, word: &str) -> bool {
    matches!(token, Some(TokenTree::Ident(ident)) if ident == word)
}

/// The first name of each path that starts at the crate's root, however it gets there.
/// `depth` is the number of modules between the code and the root.
fn names_at_root(code: TokenStream, depth: usize, found: &mut Vec<String>) {
    let is_colon =
        |token: &TokenTree| matches!(token, TokenTree::Punct(punct) if punct.as_char() == ':');
    let tokens: Vec<_> = code.into_iter().filter(|token| !is_colon(token)).collect();
    let mut supers = 0;
    for (at, token) in tokens.iter().enumerate() {
        let before = |back: usize| at.checked_sub(back).map(|at| &tokens[at]);
        let is_at_root = is_word(before(1), "crate") || supers >= depth;
        match token {
            TokenTree::Group(group) if is_at_root => {
                let items: Vec<_> = group.stream().into_iter().collect();
                let paths = items.split(
                    |token| matches!(token, TokenTree::Punct(punct) if punct.as_char() == ','),
                );
                found.extend(paths.filter_map(|path| Some(path.first()?.to_string())));
            }
            TokenTree::Group(group) => {
                let is_module = group.delimiter() == Delimiter::Brace && is_word(before(2), "mod");
                if !(is_module && is_word(before(1), "tests")) {
                    names_at_root(group.stream(), depth + usize::from(is_module) - supers, found);
                }
            }
            name if is_at_root => found.push(name.to_string()),
            _ => {}
        }
        supers = if is_word(Some(token), "super") { supers + 1 } else { 0 };
    }
}

fn names_in(code: &str, depth: usize) -> Vec<String> {
    let mut found = Vec::new();
    names_at_root(code.parse().unwrap(), depth, &mut found);
    found
}

#[test]
fn every_way_to_name_another_module_is_seen() {
    let code = "use crate::{a::{x, y}, b}; use super::super::c::z; use super::{own, super::d};
        pub(crate) fn f() -> crate::E { super::own() } mod inner { use super::super::super::*; }";
    assert_eq!(names_in(code, 2), ["a", "b", "c", "d", "E", "*"]);
}

#[test]
fn a_module_uses_only_those_before_it() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(project.join("docs/architecture.md")).unwrap();
    let table = page.split("\n## ").nth(1).unwrap();
    let order = table.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let mut layers: HashMap<_, _> = order.zip(0..).collect();

    // What the root exports is in the layer that it comes from.
    let root = fs::read_to_string(project.join("src/lib.rs")).unwrap();
    for export in root.split("\npub use ").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        let layer = layers.get(export.split("::").next().unwrap()).copied().unwrap_or(0);
        let items = export.rsplit("::").next().unwrap().split([',', '{', '}']);
        layers.extend(items.map(|item| (item.trim(), layer)));
    }

    for file in files_under(project.join("src")) {
        let name = file.strip_prefix(project.join("src")).unwrap().to_str().unwrap();
        let name = name.replace('\\', "/");
        let module = name.split(['/', '.']).next().unwrap();
        if name.contains("test") || ["lib", "main"].contains(&module) {
            continue;
        }
        let layer = |name: &str| {
            *layers.get(name).unwrap_or_else(|| panic!("{file:?}: the table lacks {name}"))
        };
        let depth = name.split('/').filter(|part| *part != "mod.rs").count();
        for used in names_in(&fs::read_to_string(&file).unwrap(), depth) {
            assert!(layer(&used) <= layer(module), "{name} uses {used}");
        }
    }
}
