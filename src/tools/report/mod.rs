//! One HTML page about a run or a file, which needs no network and runs no script.

mod charts;
mod file;
mod findings;
mod heat;
mod html;
mod layers;
mod run;

use std::io::Write;
use std::path::Path;

use super::{Health, Series};
use crate::base::error::{IoContext, Result, err};
use crate::interop::Format;
use crate::locate::{Guard, Spared};
use html::Text;
use run::RunHistory;

impl Series {
    /// Writes a page with the metrics, each layer's norm and rate of change, where the bytes went,
    /// and the [health](Self::health), which it also returns. For one checkpoint, the page has its
    /// tree, sizes and histograms.
    ///
    /// # Errors
    /// Those of [`health`](Self::health) and of [writing](crate::ErrorKind#writing).
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is named as a checkpoint is, or
    /// is a file that one of the checkpoints reads.
    pub fn report(&self, path: impl AsRef<Path>) -> Result<Health> {
        let path = path.as_ref();
        if Format::from_extension(path).is_some() {
            return Err(
                err!(InvalidInput, "a report is a page; end its name in .html").in_file(path)
            );
        }
        // A path that cannot be written should not cost a pass over the run.
        let mut upload = Guard::new(&[Spared::files(self.files())]).create(path, true)?;
        let mut run = RunHistory::default();
        let mut tree = None;
        let health = self.survey(true, |visit| {
            if self.members.len() == 1 {
                tree = Some(file::describe(visit)?);
            }
            run.add(visit);
            Ok(())
        })?;
        let first = self.members[0].name();
        let title = match (&self.members[..], &self.members[0]) {
            ([_], _) => first.display().to_string(),
            (_, super::series::Member::Step(listed)) => listed.store().path().display().to_string(),
            (all, _) => format!("{} and {} more", first.display(), all.len() - 1),
        };
        let body = match tree {
            Some(tree) => format!("{}{}{tree}", findings::describe(&health), run.bytes_by_part()),
            None => run.describe(&health),
        };
        let page = format!(
            r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{0}</title><style>{1}</style></head>
<body><h1>{0}</h1><p class="quiet">{2}</p>{body}</body></html>
"#,
            Text(&title),
            include_str!("style.css"),
            run.summary()
        );
        let written = upload.write_all(page.as_bytes()).cannot("write");
        written.and_then(|()| upload.commit()).map_err(|error| error.in_file(path))?;
        Ok(health)
    }
}
