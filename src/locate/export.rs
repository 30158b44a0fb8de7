//! A step of a store, as a file that stands alone.

use std::path::Path;

use super::SaveOptions;
use crate::base::error::Result;
use crate::store::Store;

impl Store {
    /// Writes a step as a `.pblob` file that stands alone, compressed if this store compresses.
    pub fn export(&self, step: u64, path: impl AsRef<Path>) -> Result<()> {
        let mut options = SaveOptions::new();
        options.settings = self.writing().clone();
        options.save(&*self.open_step(step)?, path)
    }
}
