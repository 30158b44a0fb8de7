//! What `torch.save` writes: a zip archive or, before 1.6, pickles and storages in a row.

mod keys;
mod opcodes;
mod pickle;
mod tensors;
mod values;

use std::collections::HashMap;

use super::archive;
use super::cursor::Cursor;
use super::detect::Probe;
use super::import::Importer;
use super::readers::Data;
use super::{Imported, Opening};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::format::check_limits;
use crate::interop::handler::{Handler, KnownBy, Writing};
use pickle::{Object, Pickle};
use tensors::{StorageId, Tensors};
use values::Converter;

pub(super) const HANDLER: Handler = Handler {
    holds_plain_values: true,
    ..Handler::new(KnownBy::Contents(is_own), read, Writing::No)
};

fn is_own(probe: &Probe<'_>) -> Result<bool> {
    Ok(is_legacy(&probe.head)
        || probe.zip_names()?.is_some_and(|names| top_folder(names.iter()).is_some()))
}

/// The first pickle of a legacy file is this number. Protocols 4 and 5 put a frame before it.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

fn is_legacy(head: &[u8]) -> bool {
    head.starts_with(&[opcodes::PROTO])
        && [2, 11]
            .iter()
            .any(|&at| head.get(at..).is_some_and(|rest| rest.starts_with(LEGACY_MAGIC)))
}

/// The folder of `data.pkl`, if these are the entries of PyTorch's archive.
pub(super) fn top_folder<'a>(mut names: impl Iterator<Item = &'a String>) -> Option<&'a str> {
    names.find_map(|name| {
        name.strip_suffix("data.pkl")
            .filter(|folder| folder.ends_with('/') && folder.matches('/').count() == 1)
    })
}

struct Contents {
    pickle: Pickle,
    storages: HashMap<String, Data>,
    is_big_endian: bool,
    has_checksums: bool,
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    // One with several tensors is refused as an archive. This catches a part with a single one.
    if opening.input.path().extension().is_some_and(|extension| extension == "distcp") {
        importer
            .warn("this is one part of a distributed checkpoint; the others are not read".into());
    }
    let mut cursor = Cursor::new(opening.input);
    let Contents { pickle, storages, is_big_endian, has_checksums } = match cursor.peek(32)? {
        head if is_legacy(head) => legacy(&mut cursor, &mut importer)?,
        [b'P', b'K', ..] => zipped(&mut importer, opening.settings.verify)?,
        _ => return Err(err!(Foreign, "this is not what torch.save writes")),
    };
    let root =
        Converter::new(&pickle, &mut importer, Tensors::new(&pickle, storages, is_big_endian))
            .value(pickle.root)?;
    let imported = Imported { has_checksums, ..importer.finish(root) };
    check_limits(&imported.state, &opening.settings.limits).map(|()| imported)
}

fn zipped(importer: &mut Importer<'_>, verify: bool) -> Result<Contents> {
    let mut entries = archive::entries(importer, verify)?;
    // PyTorch can be told to leave its CRCs at zero.
    let has_checksums = entries.values().any(|entry| entry.crc != Some(0));
    entries.values_mut().filter(|_| !has_checksums).for_each(|entry| entry.crc = None);
    let folder = top_folder(entries.keys())
        .ok_or_else(|| err!(Foreign, "the archive has no data.pkl, so it is not PyTorch's"))?;
    let entry = |name: &str| entries.get(&format!("{folder}{name}"));
    ensure!(
        entry("constants.pkl").is_none(),
        Unsupported,
        "this is TorchScript, which parablob does not read; save the module's state_dict"
    );
    let whole = |name: &str| {
        let data = entry(name).map(|entry| entry.data(0));
        let read = |data: Data| {
            importer.limits.check_index_bytes(data.len).and_then(|()| data.read(0..data.len))
        };
        data.map_or(Ok(Vec::new()), read).map_err(|error| error.context(name))
    };
    let is_big_endian = whole("byteorder")? == b"big";
    let pickled = Input::from_bytes(whole("data.pkl")?.into(), importer.input.path());
    let prefix = format!("{folder}data/");
    let storages = entries
        .iter()
        .filter_map(|(name, entry)| Some((name.strip_prefix(&prefix)?.to_owned(), entry.data(0))))
        .collect();
    Ok(Contents {
        pickle: pickle::read(&mut Cursor::new(&pickled), &importer.limits)?,
        storages,
        is_big_endian,
        has_checksums,
    })
}

fn legacy(cursor: &mut Cursor<'_>, importer: &mut Importer<'_>) -> Result<Contents> {
    let mut next = || pickle::read(cursor, &importer.limits);
    let _magic = next()?;
    let _protocol = next()?;
    let _system = next()?;
    let pickle = next()?;
    let keys = next()?;
    // The storages that follow do not say how wide their elements are.
    let references =
        (0..pickle.objects.len()).filter(|&id| matches!(pickle.objects[id], Object::Persistent(_)));
    let dtypes: HashMap<_, _> = references
        .filter_map(|id| StorageId::parse(&pickle, id).ok())
        .map(|storage| (storage.key, storage.dtype))
        .collect();
    let mut storages = HashMap::new();
    for &key in keys.sequence(keys.root)? {
        let key = keys.text(key)?;
        let dtype = dtypes
            .get(key)
            .ok_or_else(|| err!(Damaged, "no tensor of a known type uses the storage \"{key}\""))?;
        let bytes = cursor
            .usize()
            .and_then(|count| dtype.bytes_for(count))
            .and_then(|len| cursor.skip(len))?;
        storages.insert(key.to_owned(), Data::raw(cursor.input, bytes.start, bytes.len())?);
    }
    if let extra @ 1.. = cursor.left() {
        importer.warn(format!("{extra} bytes follow the saved object, and are not read"));
    }
    // These files are little-endian, whatever machine wrote them.
    Ok(Contents { pickle, storages, is_big_endian: false, has_checksums: false })
}
