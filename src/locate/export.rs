//! A step of a store, as a file that stands alone.

use std::path::Path;

use super::SaveOptions;
use super::extension::{misnamed, other_format};
use crate::base::error::Result;
use crate::base::listing::some_of;
use crate::base::warning::{Warning, print_warnings, warning};
use crate::interop::Format;
use crate::store::Store;

impl Store {
    /// Writes a step as a file that stands alone, in the format that the extension names, or else
    /// as a `.pblob` file. It is compressed if this store compresses and the format can.
    ///
    /// What the format cannot hold is left out. That, and our format under the extension of one
    /// that is only read, is said on standard error.
    ///
    /// # Errors
    /// [`Missing`](crate::ErrorKind::Missing) if there is no such step, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a blob that the format cannot hold.
    /// Otherwise those of [reading](crate::ErrorKind#reading) and [writing](crate::ErrorKind#writing).
    pub fn export(&self, step: u64, path: impl AsRef<Path>) -> Result<()> {
        self.export_with_warnings(step, path).map(print_warnings)
    }

    /// As [`export`](Self::export), but returns the warnings instead of printing them.
    ///
    /// # Errors
    /// Those of [`export`](Self::export).
    pub fn export_with_warnings(&self, step: u64, path: impl AsRef<Path>) -> Result<Vec<Warning>> {
        let path = path.as_ref();
        let checkpoint = self.peek_step(step)?;
        let mut warnings = checkpoint.warnings().to_vec();
        let mut options = SaveOptions::new();
        options.settings = self.writing().clone();
        let format = match other_format(path) {
            Some(format) if format.can_be_written() => {
                options.settings.compress &= format.compresses();
                format
            }
            Some(format) => {
                warnings.push(misnamed(path, format, "parablob does not write it from a step"));
                Format::Pblob
            }
            None => Format::Pblob,
        };
        let left_out = options.export(&checkpoint, path, format)?.left_out;
        if !left_out.is_empty() {
            warnings.push(warning!(
                LeftOut,
                "{}: {format} cannot hold these, so they are left out: {}",
                path.display(),
                some_of(&left_out)
            ));
        }
        Ok(warnings)
    }
}
