//! What `torch.save` wrote before 1.6: five pickles, and then the storages in a row.

use std::collections::HashMap;

use super::Unpickled;
use super::opcodes;
use super::pickle::{self, Object, Pickle};
use super::tensors::StorageId;
use super::views::Views;
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::interop::cursor::Cursor;
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::types::dtype::DType;

/// The first pickle of a legacy file is this number. Protocols 4 and 5 put a frame before it.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) fn is_legacy(head: &[u8]) -> bool {
    head.starts_with(&[opcodes::PROTO])
        && [2, 11]
            .iter()
            .any(|&at| head.get(at..).is_some_and(|rest| rest.starts_with(LEGACY_MAGIC)))
}

pub(super) fn read(importer: &mut Importer<'_>) -> Result<Unpickled> {
    let (pickle, storages) = parts(importer.input, importer)?;
    // These files are little-endian, whatever machine wrote them.
    let mut views = Views::default();
    storages.into_iter().for_each(|(key, (_, data))| views.add_storage(&key, data));
    Ok(Unpickled { pickle, views, has_checksums: false })
}

/// The values of a file that holds one storage.
pub(super) fn lone_storage(input: &Input, importer: &mut Importer<'_>) -> Result<(DType, Data)> {
    let (pickle, storages) = parts(input, importer)?;
    ensure!(storages.len() == 1, Damaged, "a pickled storage is not one storage");
    let (dtype, data) = storages.into_values().next().expect("there is one");
    let StorageId { offset, count, .. } = StorageId::parse(&pickle, pickle.root)?;
    Ok((dtype, data.part(dtype.bytes_for(offset)?, dtype.bytes_for(count)?)?))
}

type Storages = HashMap<String, (DType, Data)>;

fn parts(input: &Input, importer: &mut Importer<'_>) -> Result<(Pickle, Storages)> {
    let cursor = &mut Cursor::new(input);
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
        storages.insert(key.to_owned(), (*dtype, Data::raw(input, bytes.start, bytes.len())?));
    }
    if let extra @ 1.. = cursor.left() {
        importer.warn(format!("{extra} bytes follow the saved object, and are not read"));
    }
    Ok((pickle, storages))
}
