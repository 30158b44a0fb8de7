//! A zip archive of `torch.save`'s files, as Stable-Baselines3 saves an agent.

use super::read_other;
use crate::base::error::Result;
use crate::format::check_limits;
use crate::interop::detect::Probe;
use crate::interop::handler::{Handler, KnownBy};
use crate::interop::import::Importer;
use crate::interop::{Imported, Opening, archive, json};
use crate::state::Map;

pub(in crate::interop) const HANDLER: Handler = Handler::of_trees(KnownBy::Contents(is_own), read);

/// The name without its extension, for a file of torch's. The Finder adds entries of its own.
fn stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.').filter(|_| !name.starts_with("__MACOSX/"))?;
    ["pth", "pt", "ckpt"].contains(&extension).then_some(stem)
}

fn is_own(probe: &Probe<'_>) -> Result<bool> {
    Ok(probe.zip_names()?.is_some_and(|names| names.iter().any(|name| stem(name).is_some())))
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let mut root = Map::new();
    let mut has_checksums = true;
    let mut unread = Vec::new();
    for (name, entry) in archive::entries(&mut importer, opening.settings.verify)? {
        if let Some(stem) = stem(&name) {
            let input = entry.open(&mut importer)?;
            let imported = read_other(opening, &input).map_err(|error| error.context(&name))?;
            has_checksums &= imported.has_checksums;
            let key = if root.get(stem).is_some() { &name } else { stem };
            root.insert(key, importer.adopt(&name, imported))?;
        } else if name == "data" || name.ends_with(".json") {
            importer.expand(entry.len)?;
            match json::parse(&entry.read(&importer.limits).map_err(|error| error.context(&name))?)
            {
                Ok(value) => root.insert(name.trim_end_matches(".json"), value)?,
                Err(_) => unread.push(name),
            }
        } else if !["system_info.txt", "_stable_baselines3_version"].contains(&&name[..]) {
            unread.push(name);
        }
    }
    if !unread.is_empty() {
        importer.warn(format!(
            "these entries are not read: {}",
            crate::base::listing::some_of(&unread)
        ));
    }
    let imported = Imported { has_checksums, ..importer.finish(root) };
    check_limits(&imported.state, &opening.settings.limits).map(|()| imported)
}
