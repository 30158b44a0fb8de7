//! The modules form layers, in the order of the table in docs/architecture.md.
//!
//! A crate for each layer would have the compiler check this, but all that the layers share would
//! then be public, and each crate would have to be published.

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

fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The layer of each module, and of each name that the root exports, which is its module's.
fn layers() -> HashMap<String, usize> {
    let page = fs::read_to_string(project().join("docs/architecture.md")).unwrap();
    let table = page.split("\n## ").nth(1).unwrap();
    let order = table.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let mut layers: HashMap<_, _> = order.map(String::from).zip(0..).collect();

    let root = fs::read_to_string(project().join("src/lib.rs")).unwrap();
    for export in root.split("\npub use ").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        let layer = layers.get(export.split("::").next().unwrap()).copied().unwrap_or(0);
        let items = export.rsplit("::").next().unwrap().split([',', '{', '}']);
        layers.extend(items.map(|item| (item.trim().into(), layer)));
    }
    layers
}

struct Source {
    /// The file's path under `src`.
    name: String,
    module: String,
    code: String,
}

/// The files of the modules, without their tests.
fn sources() -> Vec<Source> {
    let mut sources = Vec::new();
    for file in files_under(project().join("src")) {
        let name = file.strip_prefix(project().join("src")).unwrap().to_str().unwrap();
        let name = name.replace('\\', "/");
        let module = name.split(['/', '.']).next().unwrap().to_owned();
        if !name.contains("test") && module != "lib" && module != "main" {
            sources.push(Source { name, module, code: fs::read_to_string(&file).unwrap() });
        }
    }
    sources
}

#[test]
fn a_module_uses_only_those_before_it() {
    let layers = layers();
    for Source { name, module, code } in sources() {
        let layer = |used: &str| {
            *layers.get(used).unwrap_or_else(|| panic!("{name}: the table lacks {used}"))
        };
        let depth = name.split('/').filter(|part| *part != "mod.rs").count();
        for used in names_in(&code, depth) {
            assert!(layer(&used) <= layer(&module), "{name} uses {used}");
        }
    }
}

/// The names of the functions that this code defines.
fn functions(code: &str) -> impl Iterator<Item = &str> {
    code.split("fn ").skip(1).filter_map(|rest| rest.split(['(', '<']).next())
}

/// An upper module may add a method to a lower one's type, as `tools` adds `State::cast`. A call of
/// such a method names no module, so the test above cannot see it.
#[test]
fn a_module_calls_no_method_that_a_later_one_adds() {
    let (layers, sources) = (layers(), sources());
    let mut added = Vec::new();
    for Source { module, code, .. } in &sources {
        for block in code.split("\nimpl ").skip(1) {
            let (kind, body) = block.split("\n}").next().unwrap().split_once('{').unwrap();
            if layers.get(kind.trim()).is_some_and(|layer| *layer < layers[module]) {
                // The compiler already keeps the other methods from the modules below.
                let is_visible =
                    |line: &&str| line.contains("pub fn") || line.contains("(crate) fn");
                let methods = body.lines().filter(is_visible).flat_map(functions);
                added.extend(methods.map(|method| (method, layers[module])));
            }
        }
    }
    assert!(added.contains(&("dequantized", layers["interop"])));
    for (method, layer) in added {
        let below = || sources.iter().filter(|source| layers[&source.module] < layer);
        // A call may as well be of another function with this name, and only the compiler can tell.
        if below().any(|source| functions(&source.code).any(|name| name == method)) {
            continue;
        }
        for Source { name, code, .. } in below() {
            let mut lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
            let call = format!(".{method}(");
            assert!(!lines.any(|line| line.contains(&call)), "{name} calls {method}");
        }
    }
}
