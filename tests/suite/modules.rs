//! The modules form layers, in the order of the table in docs/architecture.md.

use std::fs;
use std::path::{Path, PathBuf};

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn a_module_uses_only_those_before_it() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(project.join("docs/architecture.md")).unwrap();
    let table = page.split("\n## ").nth(1).unwrap();
    let cells = table.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let order: Vec<_> = cells.flat_map(|cell| cell.split('`').step_by(2)).collect();
    let layer = |name: &str| order.iter().position(|module| *module == name);

    for file in files_under(project.join("src")) {
        let name = file.strip_prefix(project.join("src")).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        let is_for_tests = name.contains("test") || name.contains("simulated");
        if is_for_tests || ["lib", "bin", "fuzzing"].contains(&module) {
            continue;
        }
        let own = layer(module).unwrap_or_else(|| panic!("the table lacks {module}"));
        let source = fs::read_to_string(&file).unwrap();
        let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
        for path in code.flat_map(|line| line.split("crate::").skip(1)) {
            let used = path.split(|c: char| !c.is_ascii_lowercase()).next().unwrap();
            assert!(layer(used).is_none_or(|used| used <= own), "{name} uses {used}");
        }
    }
}
