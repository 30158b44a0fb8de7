//! PyTorch's zip archives, whose entries all lie in one folder of any name.

use indexmap::IndexMap;

use super::views::Views;
use super::{Unpickled, pickle};
use crate::backend::Input;
use crate::base::error::{Result, err};
use crate::base::limits::Limits;
use crate::interop::archive::{self, Entry};
use crate::interop::cursor::Cursor;
use crate::interop::import::Importer;

/// The folder of `data.pkl`, if these are the entries of PyTorch's archive.
pub(in crate::interop) fn top_folder<'a>(
    names: impl Iterator<Item = &'a String>,
) -> Option<&'a str> {
    folder_of("data.pkl", names)
}

/// With its slash.
pub(super) fn folder_of<'a>(
    file: &str,
    mut names: impl Iterator<Item = &'a String>,
) -> Option<&'a str> {
    names.find_map(|name| {
        name.strip_suffix(file)
            .filter(|folder| folder.ends_with('/') && folder.matches('/').count() == 1)
    })
}

pub(super) struct Archive {
    /// By their names within the folder.
    pub entries: IndexMap<String, Entry>,
    pub has_checksums: bool,
}

impl Archive {
    /// `landmark` is a file by which the folder is found.
    pub fn open(importer: &mut Importer<'_>, verify: bool, landmark: &str) -> Result<Self> {
        let all = archive::entries(importer, verify)?;
        let folder = folder_of(landmark, all.keys()).ok_or_else(|| {
            err!(Foreign, "the archive has no {landmark}, so it is not PyTorch's")
        })?;
        // PyTorch can be told to leave its CRCs at zero.
        let has_checksums = all.values().any(|entry| entry.crc != Some(0));
        let inside = |(name, entry): (&String, &Entry)| {
            let mut entry = entry.clone();
            entry.crc = entry.crc.filter(|_| has_checksums);
            Some((name.strip_prefix(folder)?.to_owned(), entry))
        };
        Ok(Self { entries: all.iter().filter_map(inside).collect(), has_checksums })
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| err!(Damaged, "the archive has no \"{name}\""))
    }

    pub fn read(&self, name: &str, limits: &Limits) -> Result<Vec<u8>> {
        self.entry(name)?.read(limits).map_err(|error| error.context(name))
    }

    /// The entries of a folder, as storages.
    pub fn storages(&self, folder: &str, limits: &Limits) -> Result<Views> {
        let mut views = Views::default();
        views.is_big_endian =
            self.entries.contains_key("byteorder") && self.read("byteorder", limits)? == b"big";
        for (name, entry) in &self.entries {
            if let Some(key) = name.strip_prefix(folder).and_then(|rest| rest.strip_prefix('/')) {
                views.add_storage(key, entry.data(0));
            }
        }
        Ok(views)
    }

    /// A pickle, with the storages in the folder of its name.
    pub fn unpickle(&self, stem: &str, limits: &Limits) -> Result<Unpickled> {
        let name = format!("{stem}.pkl");
        let pickled =
            Input::from_bytes(self.read(&name, limits)?.into(), self.entry(&name)?.input.path());
        Ok(Unpickled {
            pickle: pickle::read(&mut Cursor::new(&pickled), limits)?,
            views: self.storages(stem, limits)?,
            has_checksums: self.has_checksums,
        })
    }
}
