use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};

use crate::backend::shown;
use crate::locate::is_sharded_form_of;
use crate::{
    DType, Error, ErrorKind, Format, Overflows, Progress, Result, SaveOptions, State, escape,
};

use super::bar::with_bar;
use super::model_folder::ModelFolder;
use super::patterns::Patterns;
use super::source::{Reading, total_bytes};
use super::{Outcome, text};

/// Write a checkpoint again, in another format or compressed
#[derive(clap::Args)]
pub struct Convert {
    /// The checkpoint to read
    src: PathBuf,
    /// The file to write, or - for standard output. Its extension picks the format, and it is replaced atomically
    dst: PathBuf,
    /// Compress without loss
    #[arg(long)]
    compress: bool,
    #[command(flatten)]
    reading: Reading,
    /// Write this format, whatever the extension. With transformers, DST is a folder for from_pretrained
    #[arg(long, value_name = "FORMAT", value_parser = parse_target)]
    to: Option<Target>,
    /// Take only this part, such as model
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Cast every float blob to this type, rounding to the nearest
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    #[command(flatten)]
    patterns: Patterns,
    /// Write safetensors shards of at most this size, such as 5GB, and their index
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text).map_err(|cause| cause.to_string()))]
    shard_size: Option<u64>,
    /// For a .caffemodel: the model to copy, with the new values in place of its own
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
    /// Write the blobs that are whole, and list those that are damaged
    #[arg(long)]
    salvage: bool,
}

#[derive(Clone, Copy)]
enum Target {
    File(Format),
    Transformers,
}

fn parse_target(text: &str) -> Result<Target> {
    if text == "transformers" { Ok(Target::Transformers) } else { text.parse().map(Target::File) }
}

fn usage(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub fn named_format(path: &Path) -> Result<Format> {
    Format::from_extension(path).ok_or_else(|| no_format(path, ""))
}

fn no_format(path: &Path, remedy: &str) -> Error {
    usage(format!("{}: the extension names no format; end it in .pblob{remedy}", path.display()))
}

impl Convert {
    pub fn run(self) -> Result<Outcome> {
        match self.to {
            Some(Target::Transformers) => self.write_folder(),
            Some(Target::File(format)) => self.write_file(Some(format)),
            None => self.write_file(None),
        }
    }

    fn in_source(&self, error: &Error) -> Error {
        match error.file() {
            Some(_) => Error::new(error.kind(), error.to_string()),
            None => Error::new(error.kind(), format!("{}: {error}", shown(&self.src).display())),
        }
    }

    /// The cast comes first, since it tells counts and scales by the names that they came with.
    fn changed(&self, state: State) -> Result<(State, Overflows)> {
        let cast = |state: State| match self.dtype {
            Some(dtype) => state.cast(dtype),
            None => Ok((state, Default::default())),
        };
        // GGUF has neither, and a blob that is left out may be one that cannot be cast.
        if !state.quantized_blobs().is_empty() {
            return cast(self.patterns.apply(state)?);
        }
        let (state, overflows) = cast(state)?;
        Ok((self.patterns.apply(state)?, overflows))
    }

    fn write_folder(self) -> Result<Outcome> {
        if self.compress || self.salvage || self.template.is_some() || self.key.is_some() {
            return Err(usage(
                "--to transformers takes no --compress, --salvage, --template or --key".into(),
            ));
        }
        let step = self.reading.open(&self.src, &Progress::new())?.into_state();
        let mut plan =
            ModelFolder::plan(&step, &self.dst).map_err(|error| self.in_source(&error))?;
        if let Some(dtype) = self.dtype {
            plan.declare(dtype);
        }
        let options = SaveOptions::new().limits(super::limits::chosen());
        let mut overflows = Vec::new();
        plan.write(&self.dst, self.shard_size, &options, |state| {
            let (state, each) = self.changed(state)?;
            overflows.push(each);
            Ok(state)
        })?;
        overflows.iter().for_each(note_overflows);
        Ok(Outcome::default())
    }

    fn write_file(self, format: Option<Format>) -> Result<Outcome> {
        let to_stdout = self.dst.as_os_str() == "-";
        if to_stdout && io::stdout().is_terminal() {
            return Err(usage("a checkpoint is not for a terminal; redirect the output".into()));
        }
        let format =
            format.or(Format::from_extension(&self.dst)).or(to_stdout.then_some(Format::Pblob));
        let format = format.ok_or_else(|| no_format(&self.dst, ", or give --to"))?;
        if self.shard_size.is_some() && (to_stdout || format != Format::Safetensors) {
            return Err(usage("only safetensors files are written in shards".into()));
        }
        let source = self.patterns.open(&self.reading, &self.src)?;
        let keeps_shards =
            self.shard_size.is_none() && is_sharded_form_of(&self.dst, source.path());
        let (state, lost) =
            if self.salvage { source.salvage()? } else { (source.into_state(), Vec::new()) };
        let state = match &self.key {
            Some(key) => state.subtree(key).map_err(|error| self.in_source(&error))?,
            None => state,
        };
        lost.iter().for_each(|error| text::note(format_args!("left out: {error}")));
        if !lost.is_empty() {
            if state.blobs().is_empty() {
                return Err(usage(format!("{}: no blob is whole", shown(&self.src).display())));
            }
            if self
                .dst
                .canonicalize()
                .is_ok_and(|dst| self.src.canonicalize().is_ok_and(|src| src == dst))
            {
                return Err(usage(format!(
                    "{}: salvage into another file, and keep this one",
                    self.dst.display()
                )));
            }
        }
        let (state, overflows) = self.changed(state)?;
        let progress = Progress::new();
        let options = SaveOptions::new()
            .limits(super::limits::chosen())
            .compress(self.compress)
            .progress(&progress);
        let mut options = self.template.into_iter().fold(options, SaveOptions::template);
        options.keeps_shards = keeps_shards;
        let report =
            with_bar(&progress, total_bytes(&state, format == Format::Pblob), || {
                match self.shard_size {
                    Some(size) => options.export_shards(&state, &self.dst, size as usize),
                    None if to_stdout => {
                        options.export_to(&state, BufWriter::new(io::stdout().lock()), format)
                    }
                    None => options.export(&state, &self.dst, format),
                }
            })?;
        if keeps_shards {
            text::note(format_args!(
                "warning: the source's shards are kept, and readers of the folder prefer {}",
                text::path(&self.dst)
            ));
        }
        note_overflows(&overflows);
        note_left_out(format, &report.left_out);
        note_list("these keep the template's values", &report.kept_from_template);
        Ok(Outcome::default())
    }
}

fn note_overflows(overflows: &Overflows) {
    overflows.warnings().iter().for_each(|warning| text::note(format_args!("warning: {warning}")));
}

pub fn note_left_out(format: Format, names: &[String]) {
    note_list(&format!("{format} cannot hold these, so they are left out"), names);
}

fn note_list(heading: &str, names: &[String]) {
    const SHOWN: usize = 20;
    if !names.is_empty() {
        let shown: Vec<_> = names.iter().take(SHOWN).map(|name| escape(name).to_string()).collect();
        let more = if names.len() > SHOWN {
            format!(" and {} more", names.len() - SHOWN)
        } else {
            String::new()
        };
        text::note(format_args!("warning: {heading}: {}{more}", shown.join(", ")));
    }
}
