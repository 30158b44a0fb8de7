//! Writing a step's file.

use super::change::Check;
use super::commit::{Commit, Draft};
use super::engine::Engine;
use super::{NewStep, Retention, Saved, names};
use crate::backend::Upload;
use crate::base::error::{Result, err};
use crate::flow::{distinct, total_bytes};
use crate::format::{Encoder, History, WriteSettings, Written};
use crate::state::State;

/// How often a save writes its file again after losing it to a collector. Each try writes the whole
/// state, so a folder that loses every file must not get many.
const MOST_WRITES: usize = 8;

impl Engine {
    pub fn save(&self, step: &NewStep, state: &State, threads: usize) -> Result<Saved> {
        let settings = WriteSettings { threads, ..self.write_settings(step) };
        for attempt in 0..MOST_WRITES {
            // Only the first try leans on an earlier step. If that step was pruned during the
            // write, the next one could be too.
            match self.try_to_save(step, state, &settings, attempt == 0) {
                Ok(Commit::Done(saved)) => return Ok(saved),
                Ok(Commit::WriteAgain) => {}
                Err(error) if error.is_disk_full() && attempt == 0 && self.free_room() => {}
                Err(error) => return Err(error),
            }
        }
        Err(err!(
            Busy,
            "the step's file was deleted before its commit, {MOST_WRITES} times in a row"
        )
        .in_file(&self.log.path))
    }

    pub fn write_settings(&self, step: &NewStep) -> WriteSettings {
        let progress = step.progress.clone();
        WriteSettings { progress, counts_non_finite: true, ..self.options.writing.clone() }
    }

    /// Deletes what dead writers left, and returns whether there was any such file. Otherwise only
    /// a save that succeeds would delete them, and on a full disk none does.
    pub fn free_room(&self) -> bool {
        let rules = Retention::new();
        let tidied =
            self.edit(false, &rules, |change| change.apply_rules(&rules, Check::Structure));
        tidied.is_ok_and(|report| report.files > 0)
    }

    fn try_to_save(
        &self,
        step: &NewStep,
        state: &State,
        settings: &WriteSettings,
        may_lean: bool,
    ) -> Result<Commit> {
        let view = self.log.view_or_create()?;
        let replaces = self.check_vacant(step, &view)?;
        let name = names::step(step.step, self.log.directory.new_id());
        let mut entry = step.entry(name, Vec::new(), view.next_number());
        entry.info.bytes = total_bytes(&distinct(state.blobs()).0) as u64;
        let history =
            if may_lean { self.history(&view, step, |base| base.file.clone()) } else { None };
        let label = self.label(&entry, &view.root).encode();
        let written = self.write(&entry.file, label, state, settings, history)?;
        entry.info.added_bytes = written.bytes as u64;
        entry.is_all_finite = written.is_all_finite;
        self.commit(step, Draft { entry, needs: written.needs, replaces, _lock: written.sink })
    }

    /// Writes a step's or a part's file durably. The file stays locked until the returned sink is
    /// dropped, which tells collectors that its writer is alive.
    pub fn write(
        &self,
        name: &str,
        label: Vec<u8>,
        state: &State,
        settings: &WriteSettings,
        history: Option<History>,
    ) -> Result<Written<Box<dyn Upload>>> {
        let write = || {
            let mut sink = self.log.directory.create(name)?;
            sink.expect(&|| crate::format::size_hint(state, &settings.limits));
            let encoder =
                Encoder::new(sink, settings)?.handing_over(|sink, block| sink.write_block(block));
            let mut written = encoder.labelled(label).write_state(state, history.as_ref())?;
            written.sink.commit().map(|()| written)
        };
        write().map_err(|error| error.in_file(self.log.directory.path_of(name.as_ref())))
    }
}
