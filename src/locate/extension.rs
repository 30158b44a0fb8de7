//! The one rule by which a file's name decides its format.

use std::path::Path;

use crate::base::error::{Result, err};
use crate::interop::Format;

impl Format {
    /// The format that is written under this name when no other is asked for.
    ///
    /// An extension such as `.safetensors` or `.pt` is a promise to other tools, so the file is in
    /// that format. Under a name that promises none, it is a `.pblob` file.
    ///
    /// ```
    /// # use parablob::Format;
    /// assert_eq!(Format::for_output("model.bin")?, Format::Pytorch);
    /// assert_eq!(Format::for_output("latest")?, Format::Pblob);
    /// assert!(Format::for_output("model.gguf").is_err());
    /// # Ok::<(), parablob::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the name promises a format that is only read.
    pub fn for_output(path: impl AsRef<Path>) -> Result<Self> {
        let format = Self::from_extension(&path).unwrap_or(Self::Pblob);
        if format.can_be_written() {
            return Ok(format);
        }
        let error = err!(
            Unsupported,
            "the name promises {format}, which parablob reads and does not write; end it in .pblob, .safetensors or .pt"
        );
        Err(error.in_file(path))
    }
}
