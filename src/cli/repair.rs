use std::path::PathBuf;

use crate::{RepairReport, Result, escape};
use serde_json::json;

use super::{limits, text};

/// Adopt the whole steps that no root lists, and forget those whose files are missing
///
/// This mends a store that was copied in part, lost a root, or had another run copied over it. It
/// verifies every step, and deletes nothing.
#[derive(clap::Args)]
pub struct Repair {
    /// The store's folder
    store: PathBuf,
    /// Of several runs in the folder, go on with the one that has this root, and not with the one that saved last
    #[arg(long, value_name = "N")]
    root: Option<u64>,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Repair {
    pub fn run(self) -> Result<String> {
        let repair = crate::Repair::new().limits(limits::chosen()).dry_run(self.dry_run);
        let report = match self.root {
            Some(number) => repair.root(number).run(&self.store),
            None => repair.run(&self.store),
        }?;
        Ok(if self.json { as_json(&report) } else { describe(&report, self.dry_run) })
    }
}

fn as_json(report: &RepairReport) -> String {
    let set_aside = report
        .set_aside
        .iter()
        .map(|(file, reason)| json!({"file": file.to_string_lossy(), "reason": reason}));
    text::json(&json!({
        "root": report.root,
        "other_roots": report.other_roots,
        "adopted": report.adopted.iter().map(|step| step.step).collect::<Vec<_>>(),
        "forgotten": report.forgotten,
        "off_branch": report.off_branch,
        "damaged": report.damaged,
        "set_aside": set_aside.collect::<Vec<_>>(),
    }))
}

fn describe(report: &RepairReport, dry_run: bool) -> String {
    let [adopted, forgot, set_aside] = match dry_run {
        true => ["would adopt", "would forget", "would set aside"],
        false => ["adopted", "forgot", "set aside"],
    };
    let mut lines = Vec::new();
    for other in &report.other_roots {
        lines.push(format!(
            "the folder holds another run; to go on with that one, give --root {other}"
        ));
    }
    lines.extend(
        report.forgotten.iter().map(|step| format!("{forgot} step {step}: a file is missing")),
    );
    lines.extend(report.adopted.iter().map(|step| format!("{adopted} step {}", step.step)));
    for step in &report.off_branch {
        lines.push(format!(
            "{set_aside} step {step}: the run went back from it, and saving that number again replaces it"
        ));
    }
    lines.extend(
        report.damaged.iter().map(|step| format!("step {step} is damaged, and stays listed")),
    );
    for (file, reason) in &report.set_aside {
        lines.push(format!("{set_aside} {}: {}", text::path(file), escape(reason)));
    }
    if lines.is_empty() {
        lines.push("nothing to repair".into());
    }
    lines.join("\n") + "\n"
}
