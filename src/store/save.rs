//! Writing a step's file.

use super::collect::Care;
use super::commit::{Commit, Draft};
use super::engine::Engine;
use super::{NewStep, Retention, Saved, names};
use crate::backend::Upload;
use crate::base::error::{Result, err};
use crate::flow::{distinct, total_bytes};
use crate::format::{Encoder, History, WriteSettings, Written};
use crate::state::State;

/// Each new try writes the whole state, so a folder that loses every file must not get many.
const MOST_WRITES: usize = 8;

impl Engine {
    pub fn save(&self, step: &NewStep, state: &State, threads: usize) -> Result<Saved> {
        let settings = WriteSettings { threads, ..self.write_settings(step) };
        for attempt in 0..MOST_WRITES {
            // A base that was pruned under us once could be again, so the second try has none.
            match self.try_to_save(step, state, &settings, attempt == 0) {
                Ok(Commit::Done(saved)) => return Ok(saved),
                Ok(Commit::WriteAgain) => {}
                Err(error) if error.is_disk_full() && attempt == 0 && self.frees_room() => {}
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

    /// Collects what dead writers left, which otherwise only a save that succeeds would.
    pub fn frees_room(&self) -> bool {
        let rules = Retention::new();
        let tidied = self.edit(false, &rules, |change| change.retain(&rules, Care::Glance));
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
        let label = entry.to_label(view.root.store_id);
        let written = self.write(&entry.file, label, state, settings, history)?;
        entry.info.added_bytes = written.bytes as u64;
        entry.is_all_finite = written.is_all_finite;
        self.commit(step, Draft { entry, needs: written.needs, replaces, _lock: written.sink })
    }

    /// Writes a durable file. It stays locked while its sink lives.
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
        write().map_err(|error| error.in_file(self.log.directory.locate(name.as_ref())))
    }
}
