//! Checking every byte of a checkpoint.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Checkpoint;
use crate::base::error::{Error, Result, ensure};
use crate::base::sync::lock;
use crate::flow::{self, Named};

use crate::state::{State, Value};

/// What [`Checkpoint::verify`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "damage is reported in this, and is no error until `into_result`"]
pub struct Verification {
    /// The number of blobs read, counting tied ones once.
    pub blobs: usize,
    /// Their size, uncompressed.
    pub bytes: u64,
    /// Whether the format has checksums. Without them, only its structure can be checked.
    pub has_checksums: bool,
    /// One error for each damaged blob, and one for damage between them. Empty if all is well.
    pub damage: Vec<Error>,
}

impl Verification {
    /// Fails with the first damage, if there is any: `file.verify()?.into_result()?`.
    pub fn into_result(self) -> Result<()> {
        self.damage.into_iter().next().map_or(Ok(()), Err)
    }
}

/// Reads all the blobs, and returns an error for each damaged one, by its position.
pub(crate) fn damaged_blobs(blobs: &[Named<'_>], threads: usize) -> Result<BTreeMap<usize, Error>> {
    let damage = Mutex::new(BTreeMap::new());
    flow::visit_unordered(blobs, threads, |blob, values| match values {
        Err(error) if error.is_loss() || error.is_bad_sector() => {
            lock(&damage).entry(blob).or_insert(error);
            Ok(())
        }
        other => other.map(drop),
    })?;
    Ok(std::mem::take(&mut lock(&damage)))
}

impl Checkpoint {
    /// Reads and checks every blob, in bounded memory. In a `.pblob` file the framing and the
    /// padding are checked too, and in a sealed safetensors file the header was checked when it was
    /// opened, so no byte of either goes unchecked.
    ///
    /// Damage, and a sector that the disk cannot read, are reported in the result. An error means
    /// that the check could not be made.
    pub fn verify(&self) -> Result<Verification> {
        ensure!(
            self.settings.verify,
            InvalidInput,
            "the checkpoint was opened with verification off"
        );
        let (blobs, _) = flow::distinct(self.blobs());
        let bytes = flow::total_bytes(&blobs);
        let mut damage = match &self.pblob {
            Some(file) => {
                let mut damage = file.verify(bytes)?;
                if damage.is_empty() {
                    let check = |name: &String| {
                        file.open_sibling(name).map_err(Error::foreign_as_damage)?.verify_framing()
                    };
                    damage = Error::faults(self.parts.iter().try_for_each(check))?;
                }
                damage
            }
            None => damaged_blobs(&blobs, self.settings.threads)?.into_values().collect(),
        };
        damage.extend(self.damage.iter().cloned());
        Ok(Verification {
            blobs: blobs.len(),
            bytes: bytes as u64,
            has_checksums: self.imported.has_checksums,
            damage,
        })
    }

    /// Reads every blob, and returns the state without those that are damaged, with an error for
    /// each of those. A file whose index is damaged does not open, so it cannot be salvaged.
    pub fn salvage(&self) -> Result<(State, Vec<Error>)> {
        ensure!(
            self.settings.verify,
            InvalidInput,
            "the checkpoint was opened with verification off"
        );
        let (storages, ties) = flow::distinct(self.blobs());
        let damage = damaged_blobs(&storages, self.settings.threads)?;
        let mut ties = ties.into_iter();
        let mut lost = Vec::new();
        let whole = self.select(|name, value| {
            if !matches!(value.untagged(), Value::Blob(_)) {
                return true;
            }
            // `select` visits the blobs in the order in which `ties` gives their storages.
            let Some(error) = ties.next().and_then(|storage| damage.get(&storage)) else {
                return true;
            };
            lost.push(error.clone().in_blob(name));
            false
        });
        Ok((whole, lost))
    }
}
