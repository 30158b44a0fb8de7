//! Saving a whole state, in our format or another.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Guard, Spared, shards};
use crate::backend;
use crate::base::error::{IoContext, Result, ensure};
use crate::base::limits::Limits;
use crate::base::listing::some_of;
use crate::base::progress::Progress;
use crate::base::warning::{Warning, print_warnings, warning};
use crate::checkpoint::Checkpoint;
use crate::flow::ReadSettings;
use crate::format::{WriteSettings, size_hint};
use crate::interop::{self, Format, Opening, Output};
use crate::state::State;

/// Saves all of a state, in the format that [the name asks for](Format::for_output).
///
/// `.pblob`, `.safetensors` and `.pt` files hold any state, and we read it back as it was, verified.
/// Other tools open the last two as their own. A format that would lose part of the state, as
/// `.npz` may, is [`Unsupported`](crate::ErrorKind::Unsupported): [`SaveOptions::export`] leaves
/// that part out.
///
/// The save is atomic and durable. Whenever the process or the machine stops, `path` holds all
/// of the old file or all of the new, and once this returns it holds the new one. An error leaves
/// the old file, unless its message says that it came later, as from syncing the folder.
///
/// ```
/// use parablob::{Blob, State};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.pblob");
///
/// let mut state = State::new();
/// state.insert("fc.weight", Blob::<f32>::zeros([784, 256])?)?;
/// state.insert("epoch", 3)?;
/// parablob::save(&state, &path)?;
/// assert_eq!(parablob::open(&path)?.get::<u32>("epoch")?, 3);
/// # Ok::<(), parablob::Error>(())
/// ```
pub fn save(state: &State, path: impl AsRef<Path>) -> Result<()> {
    SaveOptions::new().save(state, path)
}

/// How to save. In one release, a state and options give the same bytes on any number of threads.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    pub(crate) settings: WriteSettings,
    template: Option<PathBuf>,
    pub(crate) inputs: Vec<Spared>,
}

/// What became of a state in another format.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportReport {
    /// What the format could not hold: the flat names of plain values, then versions, strides and
    /// metadata.
    pub left_out: Vec<String>,
    /// The blobs of the [template](SaveOptions::template) for which the state had no new values.
    pub kept_from_template: Vec<String>,
    /// All that the user should be told, those two lists included.
    pub warnings: Vec<Warning>,
}

impl ExportReport {
    pub(super) fn new(
        format: Format,
        left_out: Vec<String>,
        kept_from_template: Vec<String>,
    ) -> Self {
        let mut warnings = Vec::from_iter(Self::warning_of_left_out(format, &left_out));
        if !kept_from_template.is_empty() {
            let names = some_of(&kept_from_template);
            warnings.push(warning!(LeftOut, "these keep the template's values: {names}"));
        }
        Self { left_out, kept_from_template, warnings }
    }

    pub(crate) fn warning_of_left_out(format: Format, names: &[String]) -> Option<Warning> {
        (!names.is_empty()).then(|| {
            warning!(
                LeftOut,
                "{format} cannot hold these, so they are left out: {}",
                some_of(names)
            )
        })
    }
}

impl SaveOptions {
    /// The defaults: uncompressed, durable, on this process's share of the cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to compress, without loss. Trained bf16 shrinks to about 67%, and f32 to 83%.
    /// Compressed blobs cannot be mapped. Only `.pblob` and `.npz` files have compression: a save
    /// in another format warns, and an export fails.
    pub fn compress(mut self, compress: bool) -> Self {
        self.settings.compress = compress;
        self
    }

    /// Whether to wait for the disk. Default: true. Without that, a save still survives the
    /// death of the process, but a power cut may lose both the new file and the old.
    pub fn durable(mut self, durable: bool) -> Self {
        self.settings.durable = durable;
        self
    }

    /// The most threads that hash and compress. The default, 0, is this process's share of the
    /// cores. As many again may wait for the disk.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = threads;
        self
    }

    /// Replaces the default limits. A file that needs higher ones must be opened with them too.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Counts the bytes of values saved, and lets the save be cancelled.
    pub fn progress(mut self, progress: &Progress) -> Self {
        self.settings.progress = Some(progress.clone());
        self
    }

    /// For writing a `.caffemodel`: the model that is copied, with the state's values in place
    /// of its own. Each blob must have a counterpart there, of its name, type and shape.
    pub fn template(mut self, path: impl Into<PathBuf>) -> Self {
        self.template = Some(path.into());
        self
    }

    /// Names a checkpoint that the state was made from. No file that it reads is then replaced or
    /// removed, unless the output holds all its blobs and values as they are. Such an output is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), and nothing is written.
    ///
    /// Without this, only the files of the state's own blobs are known, and they are guarded only
    /// against what the format would leave out.
    pub fn sparing(mut self, source: &Checkpoint) -> Self {
        self.inputs.push(Spared::checkpoint(source));
        self
    }

    /// As [`save`], with these options.
    pub fn save(&self, state: &State, path: impl AsRef<Path>) -> Result<()> {
        self.save_with_warnings(state, path).map(print_warnings)
    }

    /// As [`save`](Self::save), but returns the warnings instead of printing them.
    ///
    /// # Errors
    /// Those of [writing](crate::ErrorKind#writing), and of [reading](crate::ErrorKind#reading)
    /// the blobs.
    pub fn save_with_warnings(
        &self,
        state: &State,
        path: impl AsRef<Path>,
    ) -> Result<Vec<Warning>> {
        let path = path.as_ref();
        self.save_as(state, path, |options, format| {
            Ok(options.write_file(state, Vec::new(), path, format)?.warnings)
        })
    }

    /// As [`save_with_warnings`](Self::save_with_warnings), front to back into any sink. `name`
    /// only chooses the format, and is named in errors.
    pub fn save_to(
        &self,
        state: &State,
        mut sink: impl Write,
        name: impl AsRef<Path>,
    ) -> Result<Vec<Warning>> {
        self.save_as(state, name.as_ref(), |options, format| {
            options.write(state, &mut Output::Stream(&mut sink), format).map(|_| Vec::new())
        })
    }

    /// Calls `write` with the format that the name asks for, if that can hold all of the state.
    fn save_as(
        &self,
        state: &State,
        path: &Path,
        write: impl FnOnce(&Self, Format) -> Result<Vec<Warning>>,
    ) -> Result<Vec<Warning>> {
        let format = Format::for_output(path)?;
        let mut options = self.clone();
        let mut warnings = Vec::new();
        if self.settings.compress && !format.compresses() {
            options.settings.compress = false;
            warnings.push(warning!(
                LeftOut,
                "{} is not compressed, since {format} has no compression; end the name in .pblob for that",
                path.display()
            ));
        }
        let written = interop::expect_no_loss(state, format, &self.settings)
            .and_then(|()| write(&options, format));
        warnings.extend(written.map_err(|error| error.in_file(path))?);
        Ok(warnings)
    }

    /// Saves what other tools see of a state, in any format that can be written, as atomically as
    /// [`save`].
    ///
    /// A flat format gets each blob under its flat name, tied ones under each of theirs. Other
    /// values are left out and reported, even from a safetensors file, since people publish those.
    /// A blob that the format cannot hold is an error, never a cast.
    ///
    /// After writing `NAME.safetensors`, it removes the index and the shards of an earlier
    /// [sharded export](Self::export_shards) under that name, unless the state is read from them.
    pub fn export(
        &self,
        state: &State,
        path: impl AsRef<Path>,
        format: Format,
    ) -> Result<ExportReport> {
        let path = path.as_ref();
        let as_partial = Guard::of_state(&self.inputs, state, true);
        if as_partial.is_read(path) && interop::is_flattened_by(format, state, &self.settings) {
            as_partial.expect_dispensable(path)?;
        }
        interop::for_export(format, state, &self.settings)
            .and_then(|(held, left_out)| self.write_file(&held, left_out, path, format))
            .map_err(|error| error.in_file(path))
    }

    /// As [`export`](Self::export), front to back into any sink, such as a pipe.
    pub fn export_to(
        &self,
        state: &State,
        mut sink: impl Write,
        format: Format,
    ) -> Result<ExportReport> {
        let (held, left_out) = interop::for_export(format, state, &self.settings)?;
        let kept = self.write(&held, &mut Output::Stream(&mut sink), format)?;
        Ok(ExportReport::new(format, left_out, kept))
    }

    /// `left_out` is what the caller knows that the file will lack.
    fn write_file(
        &self,
        state: &State,
        left_out: Vec<String>,
        path: &Path,
        format: Format,
    ) -> Result<ExportReport> {
        let guard = Guard::of_state(&self.inputs, state, !left_out.is_empty());
        let mut upload = guard.create(path, self.settings.durable)?;
        upload.expect(&|| size_hint(state, &self.settings.limits));
        let kept = self.write(state, &mut Output::File(&mut *upload), format)?;
        upload.commit()?;
        let mut report = ExportReport::new(format, left_out, kept);
        if format == Format::Safetensors {
            let spared = shards::remove_those_of(path, &guard)
                .map_err(|error| error.context("it is saved, but its old shards remain"))?;
            report.warnings.extend(spared);
        }
        Ok(report)
    }

    /// Returns the template's blobs that kept their values.
    pub(super) fn write(
        &self,
        state: &State,
        out: &mut Output<'_>,
        format: Format,
    ) -> Result<Vec<String>> {
        ensure!(
            self.template.is_none() || format == Format::CaffeModel,
            InvalidInput,
            "only a .caffemodel is written from a template"
        );
        let template = self
            .template
            .as_deref()
            .map(|path| backend::resolve(path).and_then(|(directory, name)| directory.open(&name)))
            .transpose()?;
        let settings = ReadSettings { limits: self.settings.limits, ..ReadSettings::DEFAULT };
        let template =
            template.as_ref().map(|input| Opening { input, settings: &settings, directory: None });
        let kept = interop::write(format, state, template.as_ref(), out, &self.settings)?;
        out.flush().cannot("write")?;
        Ok(kept)
    }
}
