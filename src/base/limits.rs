//! Bounds on what a file may make us do.

use crate::base::error::{Result, ensure, err};

/// Bounds that keep a bad file from taking all time or memory. Writers obey them too, so what
/// is saved with the defaults opens with the defaults.
///
/// ```
/// let mut limits = parablob::Limits::default();
/// limits.rank = 64;
/// let options = parablob::OpenOptions::new().limits(limits);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The size of a file's index, and of all its blobs' flat names together. Default: 1 GiB.
    pub index_bytes: usize,
    /// The number of values, blobs, pieces or metadata entries in a file. Default: 2^24.
    pub entries: usize,
    /// The depth of the state tree. Default: 128. Each level takes stack space.
    pub nesting: usize,
    /// The number of a blob's axes. Default: 32.
    pub rank: usize,
    /// The bytes of values that a foreign file may describe without holding them, as broadcast
    /// views, overlapping views and sparse arrays do, over and above its own size. Default: 4 GiB.
    pub expansion_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Limits {
    pub(crate) const DEFAULT: Self = Self {
        index_bytes: 1 << 30,
        entries: 1 << 24,
        nesting: 128,
        rank: 32,
        expansion_bytes: 4 << 30,
    };

    /// Sets a limit by its field's name. Any other name is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput).
    pub fn set(&mut self, name: &str, value: usize) -> Result<()> {
        *match name {
            "index_bytes" => &mut self.index_bytes,
            "entries" => &mut self.entries,
            "nesting" => &mut self.nesting,
            "rank" => &mut self.rank,
            "expansion_bytes" => &mut self.expansion_bytes,
            _ => {
                return Err(err!(
                    InvalidInput,
                    "there is no limit \"{name}\"; they are index_bytes, entries, nesting, rank and expansion_bytes"
                ));
            }
        } = value;
        Ok(())
    }

    pub(crate) fn check_index_bytes(&self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.index_bytes,
            Limit,
            "{bytes} bytes of index or names are past the index_bytes limit of {}",
            self.index_bytes
        );
        Ok(())
    }

    pub(crate) fn check_entries(&self, count: usize) -> Result<()> {
        ensure!(
            count <= self.entries,
            Limit,
            "the number of entries is past the entries limit of {}",
            self.entries
        );
        Ok(())
    }

    pub(crate) fn check_nesting(&self, depth: usize) -> Result<()> {
        ensure!(
            depth <= self.nesting,
            Limit,
            "the tree is deeper than the nesting limit of {}",
            self.nesting
        );
        Ok(())
    }

    pub(crate) fn check_expansion(&self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.expansion_bytes,
            Limit,
            "the values are {bytes} bytes larger than what is stored, past the expansion_bytes limit of {}",
            self.expansion_bytes
        );
        Ok(())
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<()> {
        ensure!(
            rank <= self.rank,
            Limit,
            "a shape has more axes than the rank limit of {}",
            self.rank
        );
        Ok(())
    }
}
