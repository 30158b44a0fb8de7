//! Other people's formats.

mod archive;
mod cursor;
mod detect;
mod flat;
mod import;
mod mxnet;
mod numpy;
mod protobuf;
mod pytorch;
mod readers;
mod safetensors;
mod tags;

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::str::FromStr;

pub(crate) use detect::detect;
pub(crate) use flat::Flat;
pub(crate) use import::{Imported, Opening};

use crate::error::{Error, Result, ensure, err};
use crate::format::WriteSettings;
use protobuf::{caffe, onnx, singa};

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $extensions:expr;)+) => {
        /// A file format. It prints and parses as the name that the command line uses.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$doc])* #[doc = concat!("Named `", $name, "`.")] $variant,)+
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Format] = &[$(Self::$variant),+];

            /// The name, such as `safetensors`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            const fn extensions(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &$extensions,)+ }
            }
        }
    };
}

formats! {
    /// Our own file.
    Pblob = "pblob", ["pblob"];
    /// A safetensors file, or the `index.json` of a sharded model.
    Safetensors = "safetensors", ["safetensors"];
    /// A lone `BlobProto` of Apache SINGA 0.1 to 0.3.
    SingaBlob = "blobproto", ["blobproto"];
    /// A checkpoint of SINGA 0.1 to 0.3.
    SingaCheckpoint = "blobprotos", ["blobprotos", "singa"];
    /// A snapshot of SINGA 1.0 and later. It is only read.
    SingaSnapshot = "singa-snapshot", [];
    /// Caffe's weights. Writing them needs a [template](crate::SaveOptions::template).
    CaffeModel = "caffemodel", ["caffemodel", "caffe"];
    /// A lone `BlobProto` of Caffe.
    CaffeBlob = "binaryproto", ["binaryproto"];
    /// Caffe's optimizer state. It is only read.
    CaffeSolver = "solverstate", ["solverstate"];
    /// MXNet's list of arrays.
    Mxnet = "mxnet", ["params", "nd"];
    /// One NumPy array.
    Npy = "npy", ["npy"];
    /// A zip archive of NumPy arrays.
    Npz = "npz", ["npz"];
    /// What `torch.save` writes. It is only read.
    Pytorch = "pytorch", ["pt", "pth", "ckpt", "torch"];
    /// An ONNX model's weights. They are only read.
    Onnx = "onnx", ["onnx"];
}

impl Format {
    /// The format that a file's extension suggests. Readers go by the contents instead.
    pub fn from_extension(path: impl AsRef<Path>) -> Option<Self> {
        let extension = path.as_ref().extension()?;
        Self::ALL.iter().copied().find(|format| {
            format.extensions().iter().any(|known| extension.eq_ignore_ascii_case(known))
        })
    }

    /// Whether the format holds numbers, strings and other plain values, and not only blobs.
    pub fn holds_plain_values(self) -> bool {
        matches!(self, Self::Pblob | Self::Pytorch | Self::CaffeSolver)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |format: &Self| {
            format
                .extensions()
                .iter()
                .chain([&format.name()])
                .any(|known| name.eq_ignore_ascii_case(known))
        };
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
            err!(InvalidInput, "unknown format \"{name}\"; the formats are {}", names.join(", "))
        })
    }
}

pub(crate) fn read(format: Format, opening: &Opening<'_>) -> Result<Imported> {
    let read = match format {
        Format::Pblob => unreachable!("our own format is not an import"),
        Format::Safetensors => safetensors::read,
        Format::SingaBlob => singa::read_blob,
        Format::SingaCheckpoint => singa::read_checkpoint,
        Format::SingaSnapshot => singa::read_snapshot,
        Format::CaffeModel => caffe::read_model,
        Format::CaffeBlob => caffe::read_blob,
        Format::CaffeSolver => caffe::read_solver,
        Format::Mxnet => mxnet::read,
        Format::Npy => numpy::read_npy,
        Format::Npz => numpy::read_npz,
        Format::Pytorch => pytorch::read,
        Format::Onnx => onnx::read,
    };
    read(opening).map_err(|error| match error.kind() {
        crate::ErrorKind::AlreadyExists => error.with_kind(crate::ErrorKind::Damaged),
        _ => error,
    })
}

/// Writes blobs in a foreign format. Returns the template's blobs that kept their values.
pub(crate) fn write(
    format: Format,
    flat: &Flat<'_>,
    template: Option<&Opening<'_>>,
    out: &mut dyn Write,
    settings: &WriteSettings,
) -> Result<Vec<String>> {
    ensure!(
        !settings.compress || format == Format::Npz,
        Unsupported,
        "{format} has no compression"
    );
    let write = match format {
        Format::Safetensors => safetensors::write,
        Format::SingaBlob => singa::write_blob,
        Format::SingaCheckpoint => singa::write_checkpoint,
        Format::CaffeBlob => caffe::write_blob,
        Format::Mxnet => mxnet::write,
        Format::Npy => numpy::write_npy,
        Format::Npz => numpy::write_npz,
        Format::CaffeModel => {
            let template = template.ok_or_else(|| {
                err!(
                    InvalidInput,
                    "a .caffemodel also describes its layers, so writing one needs a template"
                )
            })?;
            return caffe::write_model(flat, template, out, settings);
        }
        _ => return Err(err!(Unsupported, "parablob reads {format}, but does not write it")),
    };
    write(flat, out, settings).map(|()| Vec::new())
}
