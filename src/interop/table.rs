//! The table of formats. A new one is a module with a `Handler`, and a line here.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use super::handler::{self, Handler, Writing};
use super::protobuf::{caffe, onnx, singa};
use super::{gguf, mxnet, numpy, pytorch, safetensors};
use crate::base::error::{Error, Result, err};

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $extensions:expr, $handler:expr;)+) => {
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

            pub(super) const fn handler(self) -> &'static Handler {
                match self { $(Self::$variant => &$handler,)+ }
            }

            const fn extensions(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &$extensions,)+ }
            }
        }
    };
}

formats! {
    /// Our own file.
    Pblob = "pblob", ["pblob"], handler::PBLOB;
    /// A safetensors file, or the `index.json` of a sharded model.
    Safetensors = "safetensors", ["safetensors"], safetensors::HANDLER;
    /// A lone `BlobProto` of Apache SINGA 0.1 to 0.3.
    SingaBlob = "blobproto", ["blobproto"], singa::LONE_BLOB;
    /// A checkpoint of SINGA 0.1 to 0.3.
    SingaCheckpoint = "blobprotos", ["blobprotos", "singa"], singa::CHECKPOINT;
    /// A snapshot of SINGA 1.0 and later. It is only read.
    SingaSnapshot = "singa-snapshot", [], singa::SNAPSHOT;
    /// Caffe's weights. Writing them needs a [template](crate::SaveOptions::template).
    CaffeModel = "caffemodel", ["caffemodel", "caffe"], caffe::MODEL;
    /// A lone `BlobProto` of Caffe.
    CaffeBlob = "binaryproto", ["binaryproto"], caffe::BLOB;
    /// Caffe's optimizer state. It is only read.
    CaffeSolver = "solverstate", ["solverstate"], caffe::SOLVER;
    /// MXNet's list of arrays.
    Mxnet = "mxnet", ["params", "nd"], mxnet::HANDLER;
    /// One NumPy array.
    Npy = "npy", ["npy"], numpy::NPY;
    /// A zip archive of NumPy arrays.
    Npz = "npz", ["npz"], numpy::NPZ;
    /// What `torch.save` writes.
    Pytorch = "pytorch", ["pt", "pth", "bin", "ckpt", "torch"], pytorch::HANDLER;
    /// An ONNX model's weights. They are only read.
    Onnx = "onnx", ["onnx"], onnx::HANDLER;
    /// A TorchScript module's state dict. It is only read.
    TorchScript = "torchscript", [], pytorch::script::HANDLER;
    /// The state dict in an archive of `torch.export`. It is only read.
    TorchExport = "pt2", [], pytorch::exported::HANDLER;
    /// A zip archive of `torch.save`'s files. It is only read.
    TorchZip = "torch-zip", [], pytorch::bundle::HANDLER;
    /// A folder of `torch.distributed.checkpoint`. It is only read.
    TorchDistributed = "dcp", [], pytorch::distributed::HANDLER;
    /// A folder of DeepSpeed's ZeRO. It is only read.
    DeepSpeed = "zero", [], pytorch::zero::HANDLER;
    /// A plain pickle, or a file of `torch.save` with its modules as they were pickled. It is only read.
    Pickle = "pickle", [], pytorch::plain::HANDLER;
    /// A GGUF file, or all of a split one. It is only read.
    Gguf = "gguf", ["gguf"], gguf::HANDLER;
}

impl Format {
    /// The format that a file's extension suggests. Readers go by the contents instead.
    pub fn from_extension(path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        // torch's own examples name its files so, though they are no tar archives.
        if path.as_os_str().as_encoded_bytes().ends_with(b".pth.tar") {
            return Some(Self::Pytorch);
        }
        let extension = path.extension()?;
        Self::ALL.iter().copied().find(|format| {
            format.extensions().iter().any(|known| extension.eq_ignore_ascii_case(known))
        })
    }

    /// Whether the format holds numbers, strings and other plain values, and not only blobs.
    pub fn holds_plain_values(self) -> bool {
        self.handler().holds_plain_values
    }

    /// The format that a folder with these names is in, and the file to start from.
    pub(crate) fn of_folder(names: &[String]) -> Option<(Self, &String)> {
        Self::ALL.iter().find_map(|&format| Some((format, (format.handler().in_folder)(names)?)))
    }

    pub(crate) fn can_be_written(self) -> bool {
        !matches!(self.handler().write, Writing::No)
    }

    pub(crate) fn compresses(self) -> bool {
        self.handler().compresses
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
