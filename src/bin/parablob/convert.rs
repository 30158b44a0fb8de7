use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};

use parablob::{
    DType, Error, ErrorKind, Format, Overflows, Progress, Result, SaveOptions, State, escape,
};

use crate::bar::with_bar;
use crate::model_folder::ModelFolder;
use crate::patterns::Patterns;
use crate::source::{Reading, total_bytes};
use crate::{Outcome, text};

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
            None => Error::new(error.kind(), format!("{}: {error}", self.src.display())),
        }
    }

    /// The cast comes first, since it tells counts and scales by the names that they came with.
    fn changed(&self, state: State) -> Result<(State, Overflows)> {
        let (state, overflows) = match self.dtype {
            Some(dtype) => state.cast(dtype)?,
            None => (state, Default::default()),
        };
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
        let options = SaveOptions::new().limits(crate::limits::chosen());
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
        let format = format.ok_or_else(|| {
            usage(format!(
                "{}: the extension names no format; end it in .pblob, or give --to",
                self.dst.display()
            ))
        })?;
        if self.shard_size.is_some() && (to_stdout || format != Format::Safetensors) {
            return Err(usage("only safetensors files are written in shards".into()));
        }
        let source = self.reading.open(&self.src, &Progress::new())?;
        let whole = source.blobs().len();
        let replaces_source = self.shard_size.is_none() && is_index_of(source.path(), &self.dst);
        let (state, lost) =
            if self.salvage { source.salvage()? } else { (source.into_state(), Vec::new()) };
        let state = match &self.key {
            Some(key) => part_of(&state, key).map_err(|error| self.in_source(&error))?,
            None => state,
        };
        lost.iter().for_each(|error| text::note(format_args!("left out: {error}")));
        if !lost.is_empty() {
            if state.blobs().is_empty() {
                return Err(usage(format!("{}: no blob is whole", self.src.display())));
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
        if replaces_source && (self.dtype.is_some() || state.blobs().len() < whole) {
            return Err(usage(format!(
                "{}: this would remove the shards that it is made from; write it elsewhere",
                self.dst.display()
            )));
        }
        let progress = Progress::new();
        let options = SaveOptions::new()
            .limits(crate::limits::chosen())
            .compress(self.compress)
            .progress(&progress);
        let options = self.template.into_iter().fold(options, SaveOptions::template);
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
        note_overflows(&overflows);
        note_list(&format!("{format} cannot hold these, so they are left out"), &report.left_out);
        note_list("these keep the template's values", &report.kept_from_template);
        Ok(Outcome::default())
    }
}

/// The value of this name, or else those whose names start with it, as in a flat file.
fn part_of(state: &State, key: &str) -> Result<State> {
    let mut part = match state.value(key) {
        Ok(value) => State::from_root(value.clone()),
        Err(missing) => {
            let mut part = State::new();
            for (name, blob) in state.blobs() {
                if let Some(rest) = name.strip_prefix(key).and_then(|rest| rest.strip_prefix('.')) {
                    part.insert(rest, blob.clone())?;
                }
            }
            if part.blobs().is_empty() {
                return Err(missing);
            }
            part
        }
    };
    part.metadata_mut().clone_from(state.metadata());
    Ok(part)
}

fn is_index_of(source: &Path, single: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
    real(source) == real(&single.with_extension("safetensors.index.json"))
}

fn note_overflows(overflows: &Overflows) {
    overflows.warnings().iter().for_each(|warning| text::note(format_args!("warning: {warning}")));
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
