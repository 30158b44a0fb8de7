//! A step of a store, as a file that stands alone.

use std::path::Path;

use super::SaveOptions;
use crate::base::error::Result;
use crate::base::warning::{Warning, print_warnings};
use crate::interop::Format;
use crate::store::Store;

impl Store {
    /// [Exports](SaveOptions::export) a step as a file that stands alone, in the format that
    /// [the name asks for](Format::for_output). It is compressed if this store compresses and the
    /// format can. What the format cannot hold is left out, and named on standard error.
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
        let format = Format::for_output(path)?;
        let checkpoint = self.peek_step(step)?;
        let mut options = SaveOptions::new();
        options.settings = self.writing().clone();
        options.settings.compress &= format.compresses();
        let mut warnings = checkpoint.warnings().to_vec();
        let report = options.export(&checkpoint, path, format)?;
        warnings.extend(report.warnings.iter().map(|warning| warning.context(path.display())));
        Ok(warnings)
    }
}
