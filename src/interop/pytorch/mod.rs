//! The formats of PyTorch, and the pickles that they are made of.

pub(super) mod bundle;
mod counting;
pub(super) mod distributed;
pub(super) mod exported;
mod keys;
mod legacy;
mod literals;
mod objects;
mod opcodes;
mod pickle;
pub(super) mod plain;
mod record;
pub(super) mod script;
mod shares;
mod tensors;
mod values;
mod views;
mod writer;
pub(super) mod zero;
mod zipped;

pub(super) use zipped::top_folder;

use super::detect::Probe;
use super::import::Importer;
use super::{Imported, Opening};
use crate::backend::Input;
use crate::base::error::{Result, err};
use crate::base::warning::warning;
use crate::format::check_limits;
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::state::State;
use legacy::is_legacy;
use pickle::{Id, Pickle};
use tensors::Tensors;
use values::Converter;
use views::Views;
use zipped::Archive;

/// What `torch.save` writes.
pub(super) const HANDLER: Handler = Handler {
    write: Writing::AnyState(writer::write),
    ..Handler::of_trees(KnownBy::Contents(is_own), read)
};

fn is_own(probe: &Probe<'_>) -> Result<bool> {
    Ok(is_legacy(&probe.head)
        || probe.zip_names()?.is_some_and(|names| top_folder(names.iter()).is_some())
            && !script::is_own(probe)?)
}

struct Unpickled {
    pickle: Pickle,
    views: Views,
    has_checksums: bool,
}

#[derive(Clone, Copy)]
enum Modules {
    AsStateDicts,
    AsPickled,
}

impl Unpickled {
    fn of_torch_save(importer: &mut Importer<'_>, verify: bool) -> Result<Self> {
        match &importer.input.read_vec(0, importer.input.len().min(32))?[..] {
            head if is_legacy(head) => legacy::read(importer),
            [b'P', b'K', ..] => {
                let archive = Archive::open(importer, verify, "data.pkl")?;
                archive.unpickle("data", &importer.limits)
            }
            _ => Err(err!(Foreign, "this is not what torch.save writes")),
        }
    }

    fn state(self, root: Id, importer: &mut Importer<'_>, modules: Modules) -> Result<State> {
        counting::check_values(&self.pickle, root, &importer.limits)?;
        let tensors = Tensors::new(&self.pickle, self.views);
        let mut converter = Converter::new(&self.pickle, importer, tensors);
        let state = match modules {
            Modules::AsStateDicts => converter.state(root)?,
            Modules::AsPickled => State::from_root(converter.value(root)?),
        };
        check_limits(&state, &importer.limits)?;
        shares::warn_of(&state, importer);
        Ok(state)
    }

    fn import(self, mut importer: Importer<'_>, modules: Modules) -> Result<Imported> {
        let has_checksums = self.has_checksums;
        let root = self.pickle.root;
        let state = self.state(root, &mut importer, modules)?;
        Ok(Imported { has_checksums, ..importer.finish_with(state) })
    }
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut imported = read_saved(opening)?;
    // A `.distcp` file with several tensors is several archives in a row, and is refused as such.
    // One with a single tensor opens, and would pass for a whole checkpoint.
    if opening.input.path().extension().is_some_and(|extension| extension == "distcp") {
        let warning =
            "this is one part of a distributed checkpoint; open its folder to read the others";
        imported.warnings.insert(0, warning!(NotRead, "{warning}"));
    }
    Ok(imported)
}

fn read_saved(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let verify = opening.settings.verify;
    if !opening.input.read_vec(0, opening.input.len().min(2))?.starts_with(b"PK") {
        return Unpickled::of_torch_save(&mut importer, verify)?
            .import(importer, Modules::AsStateDicts);
    }
    let archive = Archive::open(&mut importer, verify, "data.pkl")?;
    match record::read(&mut importer, &archive)? {
        Some(state) => {
            Ok(Imported { has_checksums: archive.has_checksums, ..importer.finish_with(state) })
        }
        None => archive.unpickle("data", &importer.limits)?.import(importer, Modules::AsStateDicts),
    }
}

/// Reads what `torch.save` wrote inside or beside the file that is being opened.
fn read_other(opening: &Opening<'_>, input: &Input) -> Result<Imported> {
    read_saved(&opening.of(input)).map_err(|error| input.add_location(error))
}
